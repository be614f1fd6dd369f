"""Reads the formats with one label file per image into a source: labelme, Pascal VOC and YOLO."""

from functools import partial
from pathlib import Path

from fcformer_io.annotations import yolo
from fcformer_io.annotations.image_paths import ImageFinder, get_base_name
from fcformer_io.annotations.instance import Instance
from fcformer_io.annotations.json_documents import Document
from fcformer_io.annotations.labelme import parse_labelme, read_embedded_image
from fcformer_io.annotations.voc import read_voc
from fcformer_io.annotations.yolo_config import is_config_file
from fcformer_io.directories import MAX_SEARCH_DEPTH, walk_files
from fcformer_io.errors import InputError
from fcformer_io.filenames import IMAGE_SUFFIXES
from fcformer_io.images import read_header
from oil.candidates import BAD_BOX, BAD_IMAGE, BAD_MASK, Rejection, SourceImage
from oil.source import Source
from oil.source_images import reject_image_on_error
from oil.sources.coco import create_no_masks_error

_MAX_DEPTH = MAX_SEARCH_DEPTH + 1  # YOLO nests one level deeper, as in labels/train


def add_labelme(source: Source, file: Path, document: Document, image_root: Path, finder: ImageFinder) -> None:
    """Add the objects of the labelme `document`, parsed from `file`, to `source`.

    The image search starts at `image_root`, and falls back to the image embedded in `file`.
    """
    labels = parse_labelme(file, document)
    path = labels.locate_image(image_root, finder)
    instances = labels.instances + [Instance(None, label) for label in labels.point_labels]  # counted as rejections
    image = SourceImage(get_base_name(labels.image_name) or file.name, path, *labels.image_size, instances)
    if path is None and labels.has_embedded_image:
        # Reading it on demand avoids holding every image of the data set in memory.
        image.fetch = partial(_fetch_embedded_image, file)
    source.add_image(image)


def add_voc(source: Source, file: Path, image_root: Path, finder: ImageFinder) -> None:
    """Add the boxes of the Pascal VOC `file` to `source`. The image search starts at `image_root`."""
    labels = read_voc(file)
    path = labels.locate_image(image_root, finder)
    name = get_base_name(path or labels.image_name or file.stem)
    source.add_image(SourceImage(name, path, *labels.declared_size, labels.instances))


def add_yolo(source: Source, path: Path, image_root: Path | None) -> bool:
    """Add the YOLO labels of the directory or configuration file `path` to `source`. Return whether any exist.

    Images are searched for under `image_root`, or else beside the labels. Invalid files and rows are recorded as
    rejections. Raises `InputError` if there are no class names, or only boxes and no segmenter.
    """
    if not path.is_dir() and not is_config_file(path.name):
        return False
    root = (path if path.is_dir() else path.parent).absolute()
    files = list(walk_files(root, _MAX_DEPTH))
    candidates = walk_files(image_root.absolute(), _MAX_DEPTH) if image_root else files
    images = [file for file in candidates if file.name.lower().endswith(IMAGE_SUFFIXES)]
    matches = dict(yolo.match_images(files, images, root, image_root.absolute() if image_root else root))
    label_files = [file for file in matches if yolo.is_in_label_directory(file, root)]
    # Without a class list, text files next to the images are more likely captions.
    if not label_files and any(is_config_file(file.name) and file.parent == root for file in files):
        label_files = list(matches)
    lines = {}
    for file in label_files:
        try:
            lines[file] = yolo.read_lines(file)
        except InputError as error:
            source.rejections.record(Rejection(BAD_MASK, str(error)))
    for dataset in yolo.read_datasets(lines, root, None if path.is_dir() else path, quadrilateral_task="segment"):
        if not dataset.config.names:
            raise InputError(
                f"{root} has YOLO labels but no class names. List them as `names` in {dataset.config.file}."
            )
        converted = (_convert_yolo_labels(source, labels, matches[labels.file]) for labels in dataset.labels)
        records = [record for record in converted if record]
        instances = [instance for record in records for instance in record.annotations]
        if instances and not source.has_segmenter and not any(instance.has_mask for instance in instances):
            raise create_no_masks_error(root, len(instances))
        source.add_images(records, dataset.config.names)
    return bool(label_files)


def _convert_yolo_labels(source: Source, labels: yolo.YoloLabels, images: list[Path]) -> SourceImage | None:
    """Return the image annotated with `labels`, or None if it is unreadable. Record invalid input in `source`.

    `images` are the files that match the label file. Unless there is exactly one, the result has no path or size.
    """
    try:
        size = read_header(images[0]).upright_size if len(images) == 1 else (0, 0)
    except InputError as error:
        source.rejections.record(Rejection(BAD_IMAGE, str(error)))
        return None
    instances = []
    for line in labels.lines:
        try:
            instances.append(labels.parse_row(line, *size))
        except InputError as error:
            reason = BAD_MASK if labels.layout.task == "segment" else BAD_BOX
            name = (images[0] if images else labels.file).name
            source.rejections.record(Rejection(reason, f"An object in {name} is skipped: {error}"))
    if len(images) == 1:
        return SourceImage(images[0].name, str(images[0]), *size, instances)
    return SourceImage(f"the image of {labels.file}", None, *size, instances)


def _fetch_embedded_image(file: Path) -> bytes:
    """Return the encoded image embedded in the labelme `file`. Raise `UnusableError` if it cannot be read."""
    with reject_image_on_error():
        return read_embedded_image(file)
