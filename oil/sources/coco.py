"""Reads a COCO annotation file, or a detector's results list, into a source."""

import re
from collections.abc import Sequence
from pathlib import Path

from fcformer_io.annotations import coco
from fcformer_io.annotations.image_paths import ImageFinder, get_base_name
from fcformer_io.annotations.instance import Instance, Key
from fcformer_io.annotations.json_documents import Document
from fcformer_io.coco_classes import COCO_CLASS_NAMES
from fcformer_io.directories import MAX_SEARCH_DEPTH, walk
from fcformer_io.errors import InputError
from oil.candidates import SourceImage
from oil.licenses import UNKNOWN, License
from oil.source import Source

_OFFICIAL_FILE_PATTERN = re.compile(r"(?:COCO_[a-z]+20\d\d_)?(\d{12})\.jpg")


def add_coco(source: Source, file: Path, document: Document, image_root: Path, finder: ImageFinder) -> None:
    """Add the objects of `document`, parsed from `file`, to `source`.

    `finder` searches for the images, starting at `image_root`. One that is not found gets no path. Raises `InputError`
    if there is neither a mask nor a segmenter.
    """
    require_masks(source, file, document.annotations or [])
    images, names = convert_document(file, document)
    files = coco.locate_images([image.path for image in images if image.path], file, image_root, finder)
    for image in images:
        image.path = files.get(image.path) if image.path else None
    source.add_images(images, names)


def convert_document(file: Path, document: Document) -> tuple[list[SourceImage], dict[Key, str]]:
    """Return the annotated images of the COCO `document`, parsed from `file`, and its category names by ID.

    An image's `path` is the annotated one, not yet resolved to a file.
    """
    names = coco.with_both_key_types(coco.read_class_names(file, document))
    licenses = coco.with_both_key_types(
        {entry.id: License(str(entry.name or ""), entry.url or "") for entry in coco.get_licenses(document)}
    )
    images = []
    for image in coco.iter_images(file, document):
        record = image.record
        path = image.path
        if record is None or path is None:
            images.append(SourceImage(f"image {image.id} in the list of {file}", None, 0, 0, image.instances))
        else:
            url = record.flickr_url or record.coco_url
            license = licenses.get(record.license, UNKNOWN)
            images.append(
                SourceImage(get_base_name(path), path, image.height, image.width, image.instances, url, license)
            )
    return images, names


def add_results(source: Source, file: Path, results: Sequence[Instance], finder: ImageFinder) -> None:
    """Add a detector's `results`, read from `file`, to `source`, finding images by COCO file name under `finder.root`.

    Raises `InputError` if no image is found, a category ID is not COCO's, or there is neither a mask nor a segmenter.
    """
    require_masks(source, file, results)
    paths = coco.with_both_key_types(_find_official_images(finder.root))
    official_names: dict[Key, str] = dict(COCO_CLASS_NAMES.items())
    names = coco.with_both_key_types(official_names)
    results_by_image = coco.group_by_image(results)
    if paths.keys().isdisjoint(results_by_image) or any(result.category_id not in names for result in results):
        raise InputError(
            f"{file} is a detector's results list, which has no image or class names. It must use COCO's category IDs "
            "and image file names (such as 000000000257.jpg, in or under `images`). Otherwise add COCO's 'images' and "
            "'categories' lists to the file, or set `mine` to the directory of images."
        )
    images = []
    for image_id, instances in results_by_image.items():
        path = paths.get(image_id)
        if path:
            images.append(SourceImage(path.name, str(path), 0, 0, instances))
        else:
            images.append(SourceImage(f"image {image_id} of {file}", None, 0, 0, instances))
    source.add_images(images, names)


def require_masks(source: Source, file: Path, instances: Sequence[Instance]) -> None:
    """Raise `InputError` if none of `instances` has a mask and `source` has no segmenter."""
    if not source.has_segmenter and not any(instance.has_mask for instance in instances):
        raise create_no_masks_error(file, len(instances))


def create_no_masks_error(path: Path, instance_count: int) -> InputError:
    """Return the error for `path` having `instance_count` annotations but no masks, which suggests `segment=True`."""
    return InputError(
        f"{path} has no masks in its {instance_count:,} annotations. Pass `segment=True` to predict them from boxes."
    )


def _find_official_images(root: Path) -> dict[Key, Path]:
    """Return the files with official COCO names within `MAX_SEARCH_DEPTH` of `root`, by image ID."""
    paths: dict[Key, Path] = {}
    for directory, _, names in walk(root, MAX_SEARCH_DEPTH):
        for name in names:
            match = _OFFICIAL_FILE_PATTERN.fullmatch(name)
            if match:
                paths[int(match[1])] = directory / name
    return paths
