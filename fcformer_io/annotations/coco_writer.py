"""Rewriting a COCO file. Every value that an edit does not change is written back byte for byte."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fcformer_io.annotations.coco import CocoImage, with_both_key_types
from fcformer_io.annotations.extra_fields import OCCLUSION_FIELDS, FieldDefaults, update_occlusion_field
from fcformer_io.annotations.instance import ClassNames, ImageEdit, Instance, InstanceEdit, Key, encode_raw, shrink_box
from fcformer_io.annotations.json_documents import (
    ANY_DECODER,
    LIST_DECODER,
    OBJECT_DECODER,
    Document,
    RawObject,
    parse_json,
)
from fcformer_io.errors import InputError

_VISIBLE_BOX_FIELDS = ("bbox_vis", "vis_bbox", "vbox", "visible_bbox", "inmodal_bbox", "i_bbox")
"""The names of the visible part's box in CrowdHuman, CityPersons and amodal data sets."""
_VISIBLE_MASK_FIELDS = frozenset(("visible_mask", "invisible_mask", "inmodal_seg", "i_segm"))  # of COCOA and KINS
_WHOLE_BODY_FIELDS = frozenset(("foot_kpts", "face_kpts", "lefthand_kpts", "righthand_kpts"))
"""The keypoints of COCO-WholeBody, whose part boxes and validity flags depend on them."""
_COMPUTED_FIELDS = frozenset(
    (
        "image_id",
        "category_id",
        "bbox",
        "area",
        "iscrowd",
        "segmentation",
        "keypoints",
        "num_keypoints",
        *_VISIBLE_BOX_FIELDS,
    )
)
_OBJECTS_DECODER = msgspec.json.Decoder(list[dict[str, msgspec.Raw]])


class _Addition(msgspec.Struct):
    """The labels of a pasted object that is added to a COCO file, and its visible fraction, in serializable form."""

    instance: Instance
    visible_fraction: float


class _Patch(msgspec.Struct):
    """One image's changes to a COCO file's `annotations`, serializable so that worker processes can return them."""

    rows: list[msgspec.Raw]
    """The JSON of each annotation that was read, or null to remove it."""
    additions: list[_Addition]


@dataclass(slots=True)
class CocoLabels:
    """One image's annotations in a COCO file, parsed and as raw JSON. It implements `ImageLabels`."""

    file: Path
    image: CocoImage
    rows: list[msgspec.Raw]
    """The JSON of each of `image.instances`."""
    row_indices: list[int]
    """Their indices in the file's `annotations`."""

    @property
    def category_ids(self) -> list[Key]:
        return [instance.category_id for instance in self.image.instances]

    @property
    def declared_size(self) -> tuple[int, int]:
        return self.image.height, self.image.width

    def read_instances(self, height: int, width: int) -> list[Instance]:
        """Return the image's annotations. Raise `InputError` if any keypoints are not (x, y, flag) triples."""
        for instance, row in zip(self.image.instances, self.rows, strict=True):
            try:
                instance.decode_keypoints().reshape(-1, 3)
            except ValueError as error:
                raise InputError(
                    f"In {self.file}, the keypoints of annotation {self._get_id(row)} are not (x, y, flag) triples."
                ) from error
        return self.image.instances

    def encode_edit(self, edit: ImageEdit) -> bytes:
        """Return this image's updated, removed and added annotations as JSON, for `CocoWriter.encode_file`."""
        rows = [
            self._update_row(row, before, after, edit.occlusion_mask) if after else encode_raw(None)
            for row, before, after in zip(self.rows, self.image.instances, edit.edits, strict=True)
        ]
        return msgspec.json.encode(_Patch(rows, [_Addition(*addition) for addition in edit.additions]))

    def _get_id(self, row: msgspec.Raw) -> str:
        """Return the `id` of the annotation JSON `row` as text for a message, or "without an id"."""
        return bytes(parse_json(row, self.file, OBJECT_DECODER).get("id", b"without an id")).decode()

    def _update_row(
        self, row: msgspec.Raw, before: Instance, edit: InstanceEdit, occlusion_mask: np.ndarray
    ) -> msgspec.Raw:
        """Return the COCO annotation JSON `row`, which parses to `before`, with its labels updated to those of `edit`.

        Occluded flags, visibilities and visible boxes are updated too, the last from `occlusion_mask`, bool [H, W]. A
        second mask, whole-body keypoints or a rotation cannot be updated, and raises `InputError`.
        """
        after = edit.instance
        if after == before and edit.visible_fraction == 1:
            return row
        fields: dict[str, Any] = parse_json(row, self.file, OBJECT_DECODER)
        for name in sorted(fields.keys() & _VISIBLE_MASK_FIELDS):
            if parse_json(fields[name], self.file, ANY_DECODER):
                raise InputError(
                    f"In {self.file}, annotation {self._get_id(row)} has a second mask under {name!r}, which cannot "
                    "be rewritten. Remove that field, and pass `amodal=True` if the segmentation is amodal."
                )
        for name in sorted(fields.keys() & _WHOLE_BODY_FIELDS):
            raise InputError(
                f"In {self.file}, annotation {self._get_id(row)} has COCO-WholeBody's {name!r}, which cannot be "
                "rewritten. Remove its foot, face and hand fields, or pass `exclude` with that file."
            )
        changes = {
            name: getattr(after, name)
            for name in ("bbox", "area", "segmentation", "keypoints")
            if getattr(after, name) != getattr(before, name)
        }
        for name in fields.keys() & {*OCCLUSION_FIELDS, *_VISIBLE_BOX_FIELDS}:
            value = parse_json(fields[name], self.file, ANY_DECODER)
            if name == "attributes" and isinstance(value, dict) and value.get("rotation") and not before.has_mask:
                raise InputError(
                    f"In {self.file}, annotation {self._get_id(row)} has rotation={value['rotation']}, "
                    "which COCO's boxes cannot express. Export rotated boxes in YOLO's format."
                )
            if name in _VISIBLE_BOX_FIELDS:
                new_value = _shrink_bbox(value, occlusion_mask)
            else:
                new_value = update_occlusion_field(name, value, edit)
            if new_value != value:
                changes[name] = new_value
        return encode_raw(fields | changes) if changes else row


class CocoWriter:
    """Splits a COCO file into the `CocoLabels` of each image, and merges their edits into a new file.

    Attributes:
        uses_rle: Whether its first non-crowd mask is RLE, in which case the masks of new objects must be too.
    """

    def __init__(self, file: Path, content: bytes | memoryview, document: Document, names: ClassNames) -> None:
        self.file = file
        self._names = names
        self._document = document
        self._fields = parse_json(content, file, OBJECT_DECODER)
        self._rows = parse_json(self._fields["annotations"], file, LIST_DECODER)
        self._instances = document.annotations or []
        self._row_indices = {id(instance): index for index, instance in enumerate(self._instances)}
        example = next((instance for instance in self._instances if instance.has_mask and not instance.iscrowd), None)
        self._has_masks = example is not None
        self.uses_rle = example is not None and example.has_rle

    def create_labels(self, image: CocoImage) -> CocoLabels:
        """Return the editable annotations of `image`, which must come from this writer's `document`."""
        indices = [self._row_indices[id(instance)] for instance in image.instances]
        return CocoLabels(self.file, image, [self._rows[index] for index in indices], indices)

    def encode_file(self, patches: list[tuple[CocoLabels, bytes]]) -> bytes:
        """Return the JSON of the whole COCO file with annotations updated, removed and added. Nothing is written.

        `patches` pairs each changed image's labels with the result of its `encode_edit`.
        """
        rows: list[Any] = list(self._rows)
        additions = []
        for labels, content in patches:
            patch = msgspec.json.decode(content, type=_Patch)
            for index, row in zip(labels.row_indices, patch.rows, strict=True):
                rows[index] = None if row == encode_raw(None) else row
            additions += [(labels, addition) for addition in patch.additions]
        fields: dict[str, Any] = dict(self._fields)
        if additions:
            images = parse_json(self._fields["images"], self.file, _OBJECTS_DECODER)
            by_id = {record.id: image for record, image in zip(self._document.images or [], images, strict=True)}
            rows += self._create_rows(additions, by_id)
            if any("neg_category_ids" in image or "not_exhaustive_category_ids" in image for image in images):
                fields["categories"] = self._update_lvis_fields(additions, by_id)
                fields["images"] = images
        return msgspec.json.encode(fields | {"annotations": [row for row in rows if row is not None]})

    def _create_rows(
        self, additions: list[tuple[CocoLabels, _Addition]], images: Mapping[Any, RawObject]
    ) -> Iterator[dict[str, Any]]:
        """Yield a COCO annotation for each pasted object in `additions`, with every field that the file's others have.

        `images` has the file's image records by ID, from which shared fields such as `video_id` are copied.
        """
        computed_examples: RawObject = {}
        defaults = FieldDefaults(self._iter_extra_fields(computed_examples))
        keypoint_count = len(self._decode_list(computed_examples, "keypoints"))
        first_row = parse_json(self._rows[0], self.file, ANY_DECODER)
        first_name = self._names.get(self._instances[0].category_id)
        name_fields = [name for name, value in first_row.items() if first_name and value == first_name and name != "id"]
        object_fields = self._find_object_fields(images)
        for labels, addition in additions:
            instance = addition.instance
            edit = InstanceEdit(instance, addition.visible_fraction)
            row = {name: update_occlusion_field(name, value, edit) for name, value in defaults.create_fields().items()}
            # CityPersons stores the box's height under "height", and COCO Annotator the image's.
            box_size = dict(zip(("width", "height"), (instance.bbox or ())[2:], strict=True))
            row |= {name: box_size[name] for name in row if name in box_size}
            image = images[labels.image.id]
            row |= {name: image[name] for name in row if name in image and name not in object_fields}
            row |= dict.fromkeys(name_fields, self._names[instance.category_id])
            computed = {
                "image_id": labels.image.id,
                "category_id": instance.category_id,
                "bbox": instance.bbox,
                "area": round(instance.area) if isinstance(instance.area, float) else instance.area,
                "iscrowd": 0,
                "segmentation": instance.segmentation if self._has_masks else [],
                "keypoints": [0] * keypoint_count,
                "num_keypoints": 0,
                **dict.fromkeys(_VISIBLE_BOX_FIELDS, instance.bbox),
            }
            yield row | {name: computed[name] for name in computed_examples}

    def _find_object_fields(self, images: Mapping[Any, RawObject]) -> set[str]:
        """Return the fields that annotations share with `images`, but that a new one must not copy from its image.

        These are `id`, and each field in which the first annotation differs from its image, unlike `video_id`.
        """
        image = with_both_key_types(dict(images)).get(self._instances[0].image_id, {})
        row = parse_json(self._rows[0], self.file, ANY_DECODER)
        shared = row.keys() & image.keys()
        return {"id", *(name for name in shared if row[name] != parse_json(image[name], self.file, ANY_DECODER))}

    def _iter_extra_fields(self, computed_examples: RawObject) -> Iterator[dict[str, Any]]:
        """Yield each annotation's non-standard fields, which are all but its box, mask, keypoints, area and class.

        Also fill `computed_examples`, in place, with the longest JSON value of each of those standard fields.
        """
        for row in self._rows:
            extra = {}
            for name, value in parse_json(row, self.file, OBJECT_DECODER).items():
                if name not in _COMPUTED_FIELDS:
                    extra[name] = parse_json(value, self.file, ANY_DECODER)
                elif len(value) > len(computed_examples.get(name, b"")):
                    computed_examples[name] = value
            yield extra

    def _update_lvis_fields(
        self, additions: list[tuple[CocoLabels, _Addition]], images: Mapping[Any, RawObject]
    ) -> list[RawObject]:
        """Return an LVIS file's `categories`, with the pasted `additions` included in their instance and image counts.

        Also update `neg_category_ids` and `not_exhaustive_category_ids` of the image records `images`, in place.
        """
        new_counts: dict[str, Counter[str]] = {"instance_count": Counter(), "image_count": Counter()}
        updated = set()
        for labels, addition in additions:
            category_id = addition.instance.category_id
            key = str(category_id)
            new_counts["instance_count"][key] += 1
            image = images[labels.image.id]
            is_new = key not in map(str, labels.category_ids) and (labels.image.id, key) not in updated
            updated.add((labels.image.id, key))
            new_counts["image_count"][key] += is_new
            absent = self._decode_list(image, "neg_category_ids")
            incomplete = self._decode_list(image, "not_exhaustive_category_ids")
            if key in map(str, absent):
                image["neg_category_ids"] = encode_raw([item for item in absent if str(item) != key])
            elif is_new and "not_exhaustive_category_ids" in image and key not in map(str, incomplete):
                # The image was never checked for this category, so it may have unannotated instances of it.
                image["not_exhaustive_category_ids"] = encode_raw([*incomplete, category_id])
        categories = parse_json(self._fields["categories"], self.file, _OBJECTS_DECODER)
        for record, category in zip(self._document.categories or [], categories, strict=True):
            for name, counts in new_counts.items():
                if bytes(category.get(name, b"")).isdigit():
                    category[name] = encode_raw(int(bytes(category[name])) + counts[str(record.id)])
        return categories

    def _decode_list(self, fields: RawObject, name: str) -> list[Any]:
        """Parse the raw JSON `fields[name]` as a list. Return [] if it is missing or another type."""
        value = parse_json(fields.get(name, b"[]"), self.file, ANY_DECODER)
        return value if isinstance(value, list) else []


def _shrink_bbox(bbox: Any, occlusion_mask: np.ndarray) -> Any:
    """Shrink `bbox` (left, top, width, height) to its pixels outside `occlusion_mask`, bool [H, W].

    A fully occluded box gets the size 0. A value that is not four numbers is returned unchanged.
    """
    if not (isinstance(bbox, list | tuple) and len(bbox) == 4 and all(isinstance(item, int | float) for item in bbox)):
        return bbox
    left, top, width, height = bbox
    box = np.array([left, top, left + width, top + height], float)
    visible = shrink_box(box, occlusion_mask)
    if visible is None:
        return [left, top, 0, 0]
    start = visible[:2]
    size = visible[2:] - start
    return bbox if visible is box else np.round([*start, *size], 2).tolist()
