"""The format-independent types: `Instance`, which readers return, and `ImageEdit`, which writers apply."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import msgspec
import numpy as np

type Key = int | str | None
"""An image ID or a category ID, with the type that it has in its file."""

EMPTY_LIST = msgspec.Raw(b"[]")
_DIGIT = re.compile(rb"\d")  # tools write "no mask" as [], [[]], {} or null
_MIN_OCCLUDED_FRACTION = 0.05


class Instance(msgspec.Struct, gc=False):
    """An annotated object, in COCO's fields and in pixels. Masks and keypoints stay JSON until they are needed."""

    image_id: int | str | None = None
    category_id: int | str | None = None
    segmentation: msgspec.Raw = EMPTY_LIST
    # `.tolist()` on pycocotools' results gives a list instead of a number. Such a value is ignored.
    bbox: tuple[float | list[float] | None, ...] | None = None
    area: float | list[float] | None = None
    iscrowd: int | bool | None = 0
    score: float | None = None
    """A detector's confidence, in [0, 1]."""
    keypoints: msgspec.Raw = EMPTY_LIST

    @property
    def has_mask(self) -> bool:
        """Whether `segmentation` has any polygon or RLE data."""
        return _DIGIT.search(self.segmentation) is not None

    @property
    def has_rle(self) -> bool:
        """Whether `segmentation` is RLE instead of polygons."""
        return memoryview(self.segmentation)[:1] == b"{"

    @property
    def box(self) -> tuple[float, float, float, float] | None:
        """Left, top, width and height; None if `bbox` is missing, empty or not in pixels."""
        box: Any = self.bbox
        try:
            return box if len(box) == 4 and math.isfinite(sum(box)) and box[2] > 1 and box[3] > 1 else None
        except TypeError:
            return None

    @property
    def edges(self) -> np.ndarray:
        """float64 [4]: the left, top, right and bottom of a `bbox` that has four numbers."""
        bbox = np.array(self.bbox, float)
        start = bbox[:2]
        end = bbox[2:] + start
        return np.concatenate([start, end])

    def count_polygons(self) -> tuple[int, int]:
        """Return the number of polygons and their total number of vertices, without parsing. Both are 0 for RLE."""
        text = bytes(self.segmentation)
        if not text.startswith(b"["):
            return 0, 0
        return max(text.count(b"[") - 1, 1), (text.count(b",") + 1) // 2

    def decode_polygons(self) -> list[np.ndarray]:
        """Return the x and y, float [n, 2], of each polygon in `segmentation`, which must be valid and not RLE."""
        return [np.reshape(values, (-1, 2)) for values in msgspec.json.decode(self.segmentation)]

    def decode_keypoints(self) -> np.ndarray:
        """Return `keypoints` as float64 [3K], with NaN for null. Raise ValueError if they are not numbers."""
        try:
            return np.array(msgspec.json.decode(self.keypoints) or [], float).ravel()
        except (msgspec.DecodeError, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(str(error)) from error

    def with_corners(self, left: float, top: float, right: float, bottom: float) -> Self:
        """Return a copy whose `bbox` spans two opposite corners."""
        box = (min(left, right), min(top, bottom), abs(right - left), abs(bottom - top))
        return msgspec.structs.replace(self, bbox=box)


class RotatedInstance(Instance):
    """An object whose box is rotated."""

    corners: tuple[float, ...] = ()
    """x and y of the four corners, in order."""


class InstanceEdit(NamedTuple):
    """An object's labels after occlusion."""

    instance: Instance
    """The new labels. An unchanged field equals the one that was read."""
    visible_fraction: float
    """The fraction of the object's area that the pasted occluders leave visible, in [0, 1]."""

    @property
    def is_occluded(self) -> bool:
        """Whether more than 5% of the object is occluded, which sets a format's "occluded" flag."""
        return 1 - self.visible_fraction > _MIN_OCCLUDED_FRACTION


class ImageEdit(NamedTuple):
    """The objects that pasting occluders on one image updates, removes and adds in one annotation file."""

    edits: list[InstanceEdit | None]
    """One for each instance that was read. None removes it."""
    additions: list[InstanceEdit]
    """New objects, each with a box and a mask. A writer stores whichever its file uses."""
    occlusion_mask: np.ndarray
    """bool [H, W]: True where an occluder covers the image."""
    image_file: Path
    """The occluded image, already written."""
    amodal: bool
    """Whether boxes and masks keep describing whole objects."""


class ImageLabels(Protocol):
    """The interface of each annotation format: one image's objects in one `file`, which it can read and rewrite."""

    file: Path

    @property
    def category_ids(self) -> list[Key]:
        """The category ID of each instance or, in a format without IDs, its class name."""

    @property
    def declared_size(self) -> tuple[int, int] | None:
        """The (height, width) that the file states, 0 where missing. None if its labels are always EXIF-upright."""

    def read_instances(self, height: int, width: int) -> list[Instance]:
        """Return the objects in pixels of the upright `height` x `width` image. Raise `InputError` if invalid."""

    def encode_edit(self, edit: ImageEdit) -> bytes:
        """Return the new content of `file` with `edit` applied. Nothing is written.

        A COCO file has many images, so for it the result is this image's part, which `CocoWriter.encode_file` merges.
        """


type ClassNames = Mapping[Key, str]


def encode_raw(value: object) -> msgspec.Raw:
    """Encode `value`, such as polygons, RLE or keypoints, as raw JSON, the type of those fields in `Instance`."""
    return msgspec.Raw(msgspec.json.encode(value))


def shrink_box(box: np.ndarray, occlusion_mask: np.ndarray) -> np.ndarray | None:
    """Shrink `box`, float [4] of left, top, right and bottom, to its pixels outside `occlusion_mask`, bool [H, W].

    Return None if all are occluded. A box with NaN is returned unchanged.
    """
    if not np.isfinite(box).all():
        return box
    left, top, right, bottom = np.rint(box.clip(0, occlusion_mask.shape[::-1] * 2)).astype(int).tolist()
    is_visible = ~occlusion_mask[top:bottom, left:right]
    if is_visible.all():
        return box
    rows, columns = np.nonzero(is_visible)
    if not len(rows):
        return None
    edges = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) + (left, top) * 2
    return np.where(edges == (left, top, right, bottom), box, edges)
