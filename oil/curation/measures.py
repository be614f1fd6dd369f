"""Measures of an object's shape, occlusion and pixel quality. `rules.py` has their thresholds."""

import math
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from fcformer_io.annotations.instance import Instance
from fcformer_io.images import compute_scaled_size
from oil.candidates import Candidate, UnusableError
from oil.region import Region
from oil.source_images import decode_upright_mask

_GRID_SIDE = 16
_BOTTOM_ROWS = slice(10, None)
_HEAD_ROW = 1
_CHEST_ROWS = slice(2, 8)
_MAX_AREA_RATIO = 6
_MIN_SAME_OBJECT_OVERLAP = 0.8
_MAX_NEIGHBORS = 64
_MAX_BOXES = 256
_SHARPNESS_SIDE = 96


class MaskShape:
    """The shape measures of a mask. They are computed lazily, because most masks fail an early rule."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.mask = region.mask
        self.area = cv2.countNonZero(self.mask)
        self.height, self.width = self.mask.shape
        self.contours = cv2.findContours(self.mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
        self.contour_points: np.ndarray = np.concatenate(self.contours)

    @property
    def fill(self) -> float:
        """The fraction of its bounding box that the mask covers."""
        return self.area / self.mask.size

    @cached_property
    def largest_component_fraction(self) -> float:
        """The fraction of the mask in its largest connected component."""
        if len(self.contours) == 1:
            return 1.0
        return float(cv2.connectedComponentsWithStats(self.mask)[2][1:, cv2.CC_STAT_AREA].max() / self.area)

    @cached_property
    def hole_fraction(self) -> float:
        """The fraction of the area inside the outer contours that is not in the mask."""
        # A contour passes through the centers of the boundary pixels, so its area omits half of each.
        return 1 - self.area / (sum(cv2.contourArea(contour) + len(contour) / 2 + 1 for contour in self.contours))

    @cached_property
    def hull(self) -> np.ndarray:
        """uint8 with the shape of the mask, 1 inside its convex hull."""
        return cv2.fillConvexPoly(np.zeros_like(self.mask), cv2.convexHull(self.contour_points), (1,))

    @cached_property
    def hull_area(self) -> int:
        """The number of pixels in its convex hull."""
        return cv2.countNonZero(self.hull)

    @property
    def solidity(self) -> float:
        """The fraction of its convex hull that the mask covers."""
        return self.area / self.hull_area

    @cached_property
    def _grid(self) -> np.ndarray:
        """The mask resized to uint8 [16, 16] in [0, 255]."""
        return _downsample_mask(self.mask)

    @cached_property
    def symmetry(self) -> float:
        """The IoU of the mask with its mirror image."""
        grid = self._grid
        mirrored = grid[:, ::-1]
        intersection = np.minimum(grid, mirrored).sum()
        union = np.maximum(grid, mirrored).sum()
        return float(intersection / max(union, 1))

    @cached_property
    def corners(self) -> int:
        """The number of corners of the longest contour."""
        return count_corners(max(self.contours, key=len), self.area)

    @cached_property
    def bottom_solidity(self) -> float:
        """The solidity of the mask's bottom rows, which is low for an object on legs."""
        return float(self._grid[_BOTTOM_ROWS].sum() / max(_downsample_mask(self.hull)[_BOTTOM_ROWS].sum(), 1))

    @property
    def head_width_ratio(self) -> float:
        """The mask's width at a person's head height, divided by its maximum width at the shoulders and chest."""
        widths = self._grid.sum(axis=1)
        return float(widths[_HEAD_ROW] / max(widths[_CHEST_ROWS].max(), 1))

    def measure_border_contact(self, height: int, width: int, margin: float = 0) -> float:
        """Return the mask's longest contact with a border of a `height` x `width` image, divided by sqrt(area).

        A side of the mask within `margin` pixels of the border counts as contact.
        """
        top, left, bottom, right = self.region.box
        # A manually annotated edge is not exactly straight.
        depth = 2 if margin else 1
        sides = [
            (top, self.mask[:depth]),
            (left, self.mask.T[:depth]),
            (height - bottom, self.mask[-depth:]),
            (width - right, self.mask.T[-depth:]),
        ]
        contact_lengths = (int(side.max(axis=0).sum()) for gap, side in sides if gap <= margin)
        return max(contact_lengths, default=0) / math.sqrt(self.area)


def count_corners(points: np.ndarray, area: float) -> int:
    """Return the number of vertices of the closed contour `points`, simplified in proportion to sqrt(`area`)."""
    return len(cv2.approxPolyDP(points, 0.02 * math.sqrt(area) + 0.3, closed=True))


class Overlap(NamedTuple):
    """The occlusion of an object by the others in its image. Both fractions are in [0, 1]."""

    covered: float
    """The fraction of the object's convex hull that other objects cover: food on a table, a rider on a bicycle."""
    behind: float
    """The fraction of the object's contour that is adjacent to an object nearer the camera."""


def measure_overlap(candidate: Candidate, shape: MaskShape) -> Overlap:
    """Return the occlusion of `candidate`, whose mask has `shape`, by up to 64 nearby masks of its image.

    Crowds, invalid masks and second annotations of the same object are ignored.
    """
    image = candidate.image
    region = shape.region
    margin = max(3, int(0.06 * math.sqrt(shape.area)))
    top = region.top - margin
    left = region.left - margin
    height = shape.height + 2 * margin
    width = shape.width + 2 * margin
    neighbors = [
        other
        for other in image.annotations
        if other is not candidate.annotation
        and not other.iscrowd
        and (image.orientation != 1 or _can_overlap(other, top, left, height, width))
    ]
    if not neighbors:
        return Overlap(0, 0)
    covering_mask, nearer_mask = np.zeros((2, height, width), np.uint8)
    for other in neighbors[:_MAX_NEIGHBORS]:
        try:
            neighbor = decode_upright_mask(image, other, approximate=True)
        except UnusableError:
            continue  # a neighbor's invalid mask does not reject this object
        area = cv2.countNonZero(neighbor.mask)
        min_intersection = _MIN_SAME_OBJECT_OVERLAP * max(area, shape.area)
        has_similar_area = min(area, shape.area) > min_intersection
        if has_similar_area and np.count_nonzero(np.minimum(*_get_overlap_views(neighbor, region))) > min_intersection:
            continue  # the same object, annotated twice, such as a car and a truck
        # A much larger mask is the object's support or background.
        if area < _MAX_AREA_RATIO * shape.area:
            _add_to_union(Region(covering_mask, top, left), neighbor)
        # Of two objects on the ground, the nearer extends lower in the image.
        if neighbor.top + len(neighbor.mask) > region.top + shape.height:
            _add_to_union(Region(nearer_mask, top, left), neighbor)
    inner = np.s_[margin:-margin, margin:-margin]
    covered = cv2.countNonZero(covering_mask[inner] & shape.hull) / shape.hull_area
    if not cv2.countNonZero(nearer_mask):
        return Overlap(covered, 0)
    dilated_nearer_mask = cv2.dilate(nearer_mask, np.ones((2 * margin + 1, 2 * margin + 1), np.uint8))[inner]
    return Overlap(
        covered, cv2.mean(dilated_nearer_mask[shape.contour_points[:, 0, 1], shape.contour_points[:, 0, 0]])[0]
    )


def _get_overlap_views(first: Region, second: Region) -> tuple[np.ndarray, np.ndarray]:
    """Return a view of each mask, uint8 [h, w], where the two bounding boxes intersect. Both may be empty."""
    top = max(first.top, second.top)
    left = max(first.left, second.left)
    first_tail = first.mask[top - first.top :, left - first.left :]
    second_tail = second.mask[top - second.top :, left - second.left :]
    height, width = map(min, first_tail.shape, second_tail.shape)
    return first_tail[:height, :width], second_tail[:height, :width]


def _add_to_union(union: Region, region: Region) -> None:
    """Set the pixels of `region` in `union.mask`, in place. Pixels outside the box of `union` are ignored."""
    union_view, region_view = _get_overlap_views(union, region)
    union_view |= region_view


def measure_box_overlap(candidate: Candidate) -> Overlap:
    """Return the occlusion of `candidate` by the other boxes of its image. Both fractions are of its box's area.

    `behind` counts only boxes that extend lower. Crowds, near-identical boxes and much larger boxes are ignored.
    """
    left, top, width, height = candidate.annotation.box or (0, 0, 1, 1)
    covered = 0.0
    behind = 0.0
    for other in candidate.image.annotations[:_MAX_BOXES]:
        box = other.box
        if box is None or other is candidate.annotation or other.iscrowd:
            continue
        overlap_width = min(left + width, box[0] + box[2]) - max(left, box[0])
        overlap_height = min(top + height, box[1] + box[3]) - max(top, box[1])
        intersection = max(overlap_width, 0) * max(overlap_height, 0) / (width * height)
        area_ratio = box[2] * box[3] / (width * height)
        is_same_object = intersection > _MIN_SAME_OBJECT_OVERLAP * max(area_ratio, 1)
        if not is_same_object and area_ratio < _MAX_AREA_RATIO:
            covered += intersection
            behind += intersection * (box[1] + box[3] > top + height)
    return Overlap(min(covered, 1), min(behind, 1))


class PixelQuality(NamedTuple):
    """The contrast and sharpness of an object's pixels."""

    contrast: float
    """The standard deviation of the object's brightness, in [0, 127.5]."""
    sharpness: float
    """The ratio of fine to coarse detail at about paste size: near 1 if sharp, and under 0.4 if blurred."""


def measure_pixels(rgb: np.ndarray, mask: np.ndarray) -> PixelQuality:
    """Return the contrast and sharpness of `rgb`, uint8 [h, w, 3], under `mask`, uint8 [h, w] of 0 and 1."""
    gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    scale = _SHARPNESS_SIDE / math.sqrt(mask.size)
    if scale < 1:
        height, width = compute_scaled_size(mask.shape, scale)
        gray = cv2.resize(gray, (width, height), interpolation=cv2.INTER_AREA)
        mask = cv2.resize(mask, (width, height), interpolation=cv2.INTER_NEAREST)
    interior_mask = cv2.erode(mask, np.ones((3, 3), np.uint8), borderValue=(0,))
    original = gray.astype(np.float32)
    blurred = cv2.GaussianBlur(original, (7, 7), 1)
    strongly_blurred = cv2.GaussianBlur(original, (17, 17), 3)
    fine_detail = _compute_masked_std(original - blurred, mask)
    coarse_detail = _compute_masked_std(blurred - strongly_blurred, mask)
    return PixelQuality(
        contrast=_compute_masked_std(original, interior_mask), sharpness=fine_detail / (coarse_detail + 1e-3)
    )


def _compute_masked_std(values: np.ndarray, mask: np.ndarray) -> float:
    """Return the standard deviation of `values`, [h, w], where `mask`, uint8 [h, w], is nonzero."""
    _, deviation = cv2.meanStdDev(values, mask=mask)
    return float(deviation[0, 0])


def _downsample_mask(mask: np.ndarray) -> np.ndarray:
    """Resize `mask` of 0 and 1 to uint8 [16, 16] in [0, 255]."""
    # INTER_AREA is ten times faster for an integer factor.
    sampled = cv2.resize(mask, (4 * _GRID_SIDE, 4 * _GRID_SIDE), interpolation=cv2.INTER_NEAREST_EXACT)
    return cv2.resize(sampled * 255, (_GRID_SIDE, _GRID_SIDE), interpolation=cv2.INTER_AREA)


def _can_overlap(other: Instance, top: int, left: int, height: int, width: int) -> bool:
    """Return whether the box of `other` intersects the specified box. Without a box, any mask may."""
    box = other.box
    if box is None:
        return other.has_mask
    return -box[2] < box[0] - left < width and -box[3] < box[1] - top < height
