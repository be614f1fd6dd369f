"""Finding the label files of each format among a data set's files, and the image that each one labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from fcformer_io.annotations import coco, yolo
from fcformer_io.annotations.coco_writer import CocoWriter
from fcformer_io.annotations.image_paths import ImageFinder, get_image_root
from fcformer_io.annotations.instance import Key
from fcformer_io.annotations.json_documents import Document, parse_document, read_content
from fcformer_io.annotations.labelme import LabelmeLabels, parse_labelme
from fcformer_io.annotations.voc import VocLabels, is_voc_file, read_voc
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.logs import logger
from fcformer_io.text_files import to_searchable_bytes
from oia.annotations.annotated_image import LabelSource
from oia.annotations.class_mapping import map_classes
from oil.classes import ClassTable

_COCO_KEYS = ("category_id", "images")
_LABELME_KEYS = ("shapes", "imagePath")


class LabelFiles:
    """Reads the COCO, labelme, VOC and YOLO labels among `files`, which are below `root`, and groups them by image.

    Each file's categories are mapped to the classes of `table`. YOLO files are matched to `images`.

    Attributes:
        sources: The labels of each image, by its path.
        coco_writers: One for each COCO file.
    """

    def __init__(self, root: Path, files: Collection[Path], images: Collection[Path], table: ClassTable) -> None:
        self._root = root
        self._table = table
        self._finder = ImageFinder(root)
        self.sources: dict[Path, list[LabelSource]] = defaultdict(list)
        self.coco_writers: list[CocoWriter] = []
        labelme_files = []
        for file in sorted(file for file in files if file.suffix.lower() == ".json"):
            content = read_content(file)
            if _has_keys(content, _LABELME_KEYS) or _has_keys(content, _COCO_KEYS):
                document = parse_document(content, file)
                if isinstance(document, Document) and document.shapes is not None:
                    labelme_files.append(parse_labelme(file, document))
                elif isinstance(document, Document):
                    self._add_coco(file, content, document)
        self._add_named_labels(labelme_files)
        self._add_named_labels([read_voc(file) for file in sorted(filter(is_voc_file, files))])
        self._add_yolo(files, images)

    def _add_coco(self, file: Path, content: bytes | memoryview, document: Document) -> None:
        """Add each image of the COCO `file` to `sources`, and its writer to `coco_writers`.

        A file with no boxes or masks, such as COCO's captions, is ignored. Annotated images that are missing are
        logged. Raises `InputError` if all boxes are invalid, or one image has annotations under a second ID.
        """
        instances = document.annotations or []
        if not any(instance.box or instance.has_mask for instance in instances):
            if any(instance.bbox for instance in instances):
                raise InputError(f"{file} has no usable bbox. Each must be a left, top, width and height in pixels.")
            return
        # Roboflow lists a class twice, and uses only one of the two IDs.
        counts = Counter(str(instance.category_id) for instance in instances)
        names = dict(sorted(coco.read_class_names(file, document).items(), key=lambda item: -counts[str(item[0])]))
        classes = map_classes(names, self._table)._replace(names=coco.with_both_key_types(names))
        writer = CocoWriter(file, content, document, classes.names)
        self.coco_writers.append(writer)
        images = list(coco.iter_images(file, document, include_empty=True))
        paths = coco.locate_images(
            [image.path for image in images if image.path], file, get_image_root(file), self._finder
        )
        missing = []
        visited = set()
        for image in images:
            path = paths.get(image.path or "")
            if path and path not in visited:
                visited.add(path)
                self.sources[Path(path)].append(LabelSource(writer.create_labels(image), classes, writer.uses_rle))
            elif path and image.instances:
                raise InputError(f"{file} lists {path} under two ids. Merge their annotations.")
            elif image.instances:
                missing.append(image.path or f"image {image.id}")
        if missing:
            logger.warning(f"{file} annotates images that are not in {self._root}: {format_truncated_list(missing)}.")

    def _add_named_labels(self, files: list[LabelmeLabels] | list[VocLabels]) -> None:
        """Find the image of each labelme or VOC file in `files`, and add its labels to `sources`. Log missing images.

        The data set's classes are the union of the names in `files`.
        """
        names: dict[Key, str] = {key: str(key) for labels in files for key in labels.category_ids}
        classes = map_classes(names, self._table)
        missing = []
        for labels in files:
            path = labels.locate_image(get_image_root(labels.file), self._finder)
            if path:
                self.sources[Path(path)].append(LabelSource(labels, classes))
            else:
                missing.append(labels.file)
        if missing:
            logger.warning(
                f"The images of {len(missing):,} label files are not in {self._root}: {format_truncated_list(missing)}."
            )

    def _add_yolo(self, files: Collection[Path], images: Collection[Path]) -> None:
        """Add the YOLO label files among `files` to `sources`, each under the one of `images` that it labels.

        Captions are ignored. Raises `InputError` if a label file is invalid or matches several images.
        """
        text_files = sorted(file for file in files if file.suffix.lower() == ".txt")
        matches = dict(yolo.match_images(text_files, images, self._root, self._root)) if text_files else {}
        in_directory = {file for file in matches if yolo.is_in_label_directory(file, self._root)}
        labeled_images = {image for file in in_directory for image in matches[file]}
        lines = {}
        errors = {}
        for file, candidates in matches.items():
            if candidates:
                try:
                    lines[file] = yolo.read_lines(file)
                except InputError as error:
                    # Beside an image that has a file in `labels`, it may be a caption.
                    if file in in_directory or labeled_images.isdisjoint(candidates):
                        errors[file] = error
        if not any(lines.values()) and in_directory.isdisjoint(lines):
            return  # captions, or labels of another format
        if errors:
            raise next(iter(errors.values()))
        for config, members in yolo.read_datasets(lines, self._root):
            classes = map_classes(config.names, self._table)
            for labels in members:
                if len(matches[labels.file]) > 1:
                    raise InputError(
                        f"{labels.file} is the label file of {format_truncated_list(matches[labels.file])}. Rename one."
                    )
                self.sources[matches[labels.file][0]].append(LabelSource(labels, classes))


def _has_keys(content: bytes | memoryview, keys: tuple[str, ...]) -> bool:
    """Return whether each of `keys` occurs in quotes in the JSON `content`, without parsing it.

    A truncated or UTF-16 file matches too, so that parsing then reports its error.
    """
    searchable = to_searchable_bytes(content)
    return all(re.search(f'"{key}"'.encode(), searchable) for key in keys)
