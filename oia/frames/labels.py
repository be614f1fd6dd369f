"""The labeled instances of a frame, and the updating of their boxes, masks and keypoints after an occlusion."""

from collections.abc import Hashable
from typing import NamedTuple

import cv2
import numpy as np

from oil.region import Region, compute_bounding_box

type Window = tuple[slice, slice]

EMPTY_REGION = Region(np.zeros((0, 0), np.uint8), 0, 0)


class Instance(NamedTuple):
    """The annotation of one object, before any paste."""

    label: Hashable
    box: np.ndarray
    """float64 [4] in pixels: left, top, right and bottom. A rotated box is [4, 2]: its corners' x and y, in order."""
    mask: Region | None = None
    is_crowd: bool = False


class FrameObject:
    """An annotated instance or a pasted occluder in a frame of `height` x `width` pixels, with its visible part.

    An instance without a mask is represented by its filled box.

    Attributes:
        amodal_region: The object's pixels before any paste. It is empty for a box with no area inside the frame.
        visible_mask: uint8 in the shape of `amodal_region.mask`, 1 where no paste occludes the object.
        area: The pixel count of `amodal_region`.
        visible_area: The pixel count of `visible_mask`.
        ground_row: The row at which the object touches the ground. A larger row is nearer to the camera.
        max_occlusion: The maximum fraction of `area` that pastes may occlude.
    """

    def __init__(self, instance: Instance, height: int, width: int) -> None:
        self.instance = instance
        self.amodal_region = instance.mask if instance.mask else _rasterize_box(instance.box, height, width)
        self.visible_mask = self.amodal_region.mask
        self.area = self.visible_area = int(np.count_nonzero(self.visible_mask))
        self.ground_row = self.amodal_region.box[2]
        self.max_occlusion = 1.0

    @property
    def visible_fraction(self) -> float:
        """The fraction of the object's area that no paste occludes. It is 1 for an empty object."""
        return self.visible_area / self.area if self.area else 1.0

    @property
    def is_occluded(self) -> bool:
        """Whether a paste occludes any of the object's pixels."""
        return self.visible_area < self.area

    @property
    def visible_region(self) -> Region:
        """`visible_mask` with its position in the frame."""
        return Region(self.visible_mask, self.amodal_region.top, self.amodal_region.left)

    def get_label_region(self, amodal: bool) -> Region:
        """Return the object's mask label after pasting: the whole object if `amodal`, or else its visible part."""
        return self.amodal_region if amodal else self.visible_region

    def count_visible_pixels_under(self, region: Region) -> int:
        """Count the object's visible pixels that lie under the mask of `region`."""
        object_window, region_window = find_overlap(self.amodal_region, region)
        return int(np.count_nonzero(self.visible_mask[object_window] & region.mask[region_window]))

    def subtract_region(self, region: Region) -> None:
        """Remove the pixels under `region` from `visible_mask`. The instance's mask is not modified."""
        object_window, region_window = find_overlap(self.amodal_region, region)
        visible_mask = self.visible_mask.copy()
        visible_mask[object_window] &= 1 - region.mask[region_window]
        self.set_visible_mask(visible_mask)

    def set_visible_mask(self, visible_mask: np.ndarray) -> None:
        """Replace `visible_mask`, uint8 in the shape of `amodal_region.mask`, and update `visible_area`."""
        self.visible_mask = visible_mask
        self.visible_area = int(np.count_nonzero(visible_mask))

    def compute_visible_box(self) -> np.ndarray:
        """Return the instance's box shrunk to its visible pixels: float64 [4] XYXY, or corners [4, 2] if it is rotated.

        A side that no paste moved keeps its exact value. A fully occluded instance keeps its whole box.
        """
        box = self.instance.box
        if not self.is_occluded or not self.visible_area:
            return box
        if box.ndim == 2:
            return _shrink_rotated_box(box, self.amodal_region, self.visible_mask)
        amodal_box = compute_box(self.amodal_region)
        visible_box = compute_box(self.visible_region)
        # Boxes have inclusive or exclusive ends. Keeping their offset from the mask preserves either convention.
        shrunk_box = np.where(visible_box == amodal_box, box, visible_box + (box - amodal_box).clip(-1, 1))
        return shrunk_box if (shrunk_box[:2] < shrunk_box[2:]).all() else visible_box


def compute_box(region: Region | None) -> np.ndarray:
    """Compute the bounding box of the nonzero pixels of `region`: float64 [4], as left, top, right and bottom.

    Returns zeros if `region` is None.
    """
    if region is None:
        return np.zeros(4)
    left, top, width, height = compute_bounding_box(region.mask)
    return np.array([left, top, left + width, top + height], float) + (region.left, region.top) * 2


def to_corners(box: np.ndarray) -> np.ndarray:
    """Convert an XYXY `box`, [4], to corners: float [4, 2], as x and y, clockwise from the top left.

    A rotated box, which is [4, 2] already, is returned unchanged.
    """
    return box if box.ndim == 2 else box[[[0, 1], [2, 1], [2, 3], [0, 3]]]


def mark_occluded_keypoints(keypoints: np.ndarray, is_occluded: np.ndarray) -> np.ndarray:
    """Return a copy of COCO `keypoints`, [..., 3], with the flags updated where `is_occluded`, bool [...], is true.

    A flag of 2 (visible) becomes 1 (labeled but not visible).
    """
    updated = keypoints.copy()
    flags = updated[..., 2]
    flags[is_occluded & (flags == 2)] = 1
    return updated


def crop_to_region(mask: np.ndarray) -> Region | None:
    """Binarize `mask`, [H, W], and crop it to its nonzero pixels. Returns None if it has none."""
    rows = np.flatnonzero(mask.max(axis=1))
    if not len(rows):
        return None
    band = mask[rows[0] : rows[-1] + 1]
    columns = np.flatnonzero(band.max(axis=0))
    return Region((band[:, columns[0] : columns[-1] + 1] != 0).view(np.uint8), int(rows[0]), int(columns[0]))


def find_components(mask: np.ndarray, label: Hashable) -> list[Instance]:
    """Return an instance with `label` for each 8-connected component of `mask`, bool [H, W]."""
    _, components, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    instances = []
    for index, (left, top, width, height, _) in enumerate(statistics.tolist()[1:], start=1):
        region = Region((components[top : top + height, left : left + width] == index).view(np.uint8), top, left)
        instances.append(Instance(label, np.array([left, top, left + width, top + height], float), region))
    return instances


def find_overlap(first: Region, second: Region) -> tuple[Window, Window]:
    """Return the intersection of the boxes of `first` and `second`, as slices into each one's mask. It may be empty."""
    tops, lefts, bottoms, rights = zip(first.box, second.box, strict=True)
    top = max(tops)
    left = max(lefts)
    bottom = max(min(bottoms), top)
    right = max(min(rights), left)
    return (
        np.s_[top - first.top : bottom - first.top, left - first.left : right - first.left],
        np.s_[top - second.top : bottom - second.top, left - second.left : right - second.left],
    )


def _rasterize_box(box: np.ndarray, height: int, width: int) -> Region:
    """Return the filled mask of `box`, XYXY [4] or corners [4, 2], clipped to `height` x `width`; empty if invalid."""
    points = box.reshape(-1, 2)
    if not np.isfinite(points).all():
        return EMPTY_REGION
    extremes = points if box.ndim == 1 else np.stack([points.min(axis=0), points.max(axis=0)])
    left, top, right, bottom = np.rint(extremes.clip(0, (width, height))).astype(int).ravel().tolist()
    if right <= left or bottom <= top:
        return EMPTY_REGION
    mask = np.full((bottom - top, right - left), box.ndim == 1, np.uint8)
    if box.ndim == 2:
        cv2.fillPoly(mask, [(points - (left, top)).clip(-(2**20), 2**20).astype(np.int32)], (1,))
    return Region(mask, top, left)


def _shrink_rotated_box(corners: np.ndarray, amodal_region: Region, visible_mask: np.ndarray) -> np.ndarray:
    """Shrink a rotated box with `corners`, float [4, 2], along its two axes to the extent of `visible_mask`.

    `visible_mask` has the shape and position of `amodal_region`. Returns the new corners.
    """
    axes = corners[[1, 3]] - corners[0]
    extents = []
    for mask in (amodal_region.mask, visible_mask):
        pixel_centers = np.argwhere(mask)[:, ::-1] + (amodal_region.left + 0.5, amodal_region.top + 0.5)
        normalized = (pixel_centers - corners[0]) @ np.linalg.pinv(axes)
        extents.append(np.concatenate([normalized.min(axis=0), normalized.max(axis=0)]))
    amodal_extent, visible_extent = extents
    left, top, right, bottom = np.where(visible_extent == amodal_extent, (0, 0, 1, 1), visible_extent.clip(0, 1))
    return corners[0] + np.array([(left, top), (right, top), (right, bottom), (left, bottom)]) @ axes
