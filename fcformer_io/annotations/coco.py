"""Reading COCO's format as COCO, LVIS and annotation tools write it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import msgspec

from fcformer_io.annotations.image_paths import ImageFinder
from fcformer_io.annotations.instance import Instance, Key
from fcformer_io.annotations.json_documents import Document, ImageRecord, NamedRecord
from fcformer_io.errors import InputError


class CocoImage(msgspec.Struct, gc=False):
    """One image of a COCO file, with its annotations."""

    id: Key
    record: ImageRecord | None
    """None if `images` lacks the ID."""
    path: str | None
    """The image path in the annotation file, unresolved. None if it has none."""
    height: int
    """In pixels, as is `width`. Each is 0 if it is missing or invalid."""
    width: int
    instances: list[Instance]


def iter_images(file: Path, document: Document, include_empty: bool = False) -> Iterator[CocoImage]:
    """Yield the images of `document` that have annotations and then, with `include_empty`, the others.

    If the file uses `iscrowd` to mark ordinary masks, it is reset to 0 in `document`.
    """
    instances = document.annotations or []
    # Datumaro, and so CVAT, set iscrowd on every object that is stored as a mask. This blank record identifies them.
    if get_licenses(document) == [NamedRecord(0, "", "")] or all(instance.iscrowd for instance in instances):
        for instance in instances:
            instance.iscrowd = 0
    records = _index_images(document.images or [], file)
    groups = group_by_image(instances)
    if not groups.keys() <= records.keys():
        groups = _match_id_types(groups, records)
    if include_empty:
        groups |= {image_id: [] for image_id in records if image_id not in groups}
    for image_id, members in groups.items():
        record = records.get(image_id)
        if record is None:
            yield CocoImage(image_id, None, None, 0, 0, members)
        else:
            height = _parse_side(record.height)
            width = _parse_side(record.width)
            yield CocoImage(image_id, record, _get_path(record), height, width, members)


def read_class_names(file: Path, document: Document) -> dict[Key, str]:
    """Return each category's name by its ID. Raise `InputError` if `categories` or `images` is missing or ambiguous."""
    if not document.categories or document.images is None:
        raise InputError(
            f"{file} names no {'images' if document.categories else 'classes'}. Give it COCO's lists of images and "
            "categories. To build a library without them, pass the images as `mine`, or cut-outs as `cutouts`."
        )
    names: dict[Key, str] = {}
    for category in document.categories:
        first = names.setdefault(category.id, str(category.name))
        if first != str(category.name):
            raise _create_duplicate_error(file, category.id, first, category.name)
    return names


def locate_images(paths: Collection[str], file: Path, image_root: Path, finder: ImageFinder) -> dict[str, str]:
    """Map each image path in the COCO `file`, `paths`, to an existing file. Paths that are not found are omitted."""
    split = file.stem.rpartition("_")[2].strip(".")
    return finder.locate(paths, [image_root / split, image_root / "images" / split, image_root / "images", image_root])


def get_licenses(document: Document) -> list[NamedRecord]:
    """Return the entries of the COCO `document`'s `licenses` that are objects, or [] if it is not a list."""
    entries = document.licenses if isinstance(document.licenses, list) else []
    return [entry for entry in entries if isinstance(entry, NamedRecord)]


def group_by_image(instances: Iterable[Instance]) -> dict[Key, list[Instance]]:
    """Group `instances` by `image_id`, keeping their order."""
    groups = defaultdict(list)
    for instance in instances:
        groups[instance.image_id].append(instance)
    return groups


def with_both_key_types[Value](values: dict[Key, Value]) -> dict[Key, Value]:
    """Return `values` with each numeric key present as both 7 and "7", since COCO files mix the two types of ID."""
    return {_convert_key_type(key): value for key, value in values.items()} | values


def _match_id_types(groups: dict[Key, list[Instance]], records: dict[Key, ImageRecord]) -> dict[Key, list[Instance]]:
    """Return `groups`, instances by image ID, with each ID in the type (7 or "7") that it has in `records`."""
    matched_groups: dict[Key, list[Instance]] = {}
    for image_id, members in groups.items():
        listed_id = image_id if image_id in records else _convert_key_type(image_id)
        matched_groups.setdefault(listed_id if listed_id in records else image_id, []).extend(members)
    return matched_groups


def _convert_key_type(key: Key) -> Key:
    """Convert 7 to "7" and "7" to 7. Return any other `key` unchanged."""
    if isinstance(key, str):
        return int(key) if key.isdecimal() and len(key) < 20 else key
    return key if key is None else str(key)


def _get_path(record: ImageRecord) -> str | None:
    """Return the image's `file_name` or, for LVIS, the directory and name at the end of its `coco_url`.

    LVIS has no `file_name` or, before version 1, the outdated one of COCO 2014.
    """
    if record.coco_url and (not record.file_name or record.file_name.startswith("COCO_")):
        return "/".join(record.coco_url.split("/")[-2:]) if record.coco_url.endswith(".jpg") else record.file_name
    return record.file_name


def _parse_side(value: float | str | None) -> int:
    """Return a height or width rounded to an integer, or 0 if it is missing or invalid."""
    try:
        return round(float(value or 0))
    except (ValueError, OverflowError):
        return 0


def _index_images(records: list[ImageRecord], file: Path) -> dict[Key, ImageRecord]:
    """Return `records` by ID. Raise `InputError` if the COCO `file` gives one ID to two file names."""
    by_id: dict[Key, ImageRecord] = {}
    for record in records:
        first = by_id.setdefault(record.id, record)
        if first.file_name != record.file_name:
            raise _create_duplicate_error(file, record.id, first.file_name, record.file_name)
    return by_id


def _create_duplicate_error(file: Path, key: Key, first: object, second: object) -> InputError:
    """Create the error for a COCO `file` in which the names `first` and `second` both have the ID `key`."""
    return InputError(
        f"{file} gives the id {key} to both {first} and {second}, so their annotations are ambiguous. "
        "If it was merged from several files, use those instead."
    )
