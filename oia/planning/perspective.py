"""Box proposals for life-size occluders in front of a subject, under a pinhole camera above the ground.

The depth ratio r is the subject's distance from the camera divided by the occluder's. The occluder appears r times its
real size, and a point on it that is e meters above the ground projects to the height c + (e - c) r in the subject's
plane, for a camera c meters above the ground. An occluder on the ground therefore extends below the subject's feet.

Boxes are float32 [4, ...]: top, left, height and width, normalized to the subject's box.
"""

from typing import NamedTuple

import numpy as np

from oia.planning.bystanders import render_bystander_alpha
from oia.planning.coverage import interpolate_linear
from oil.classes import SUBJECT_HEIGHT_METERS, OccluderClass
from oil.library import SILHOUETTE_SIDE, Library

_BYSTANDER_CLASS = OccluderClass("strong", size=SUBJECT_HEIGHT_METERS, nearness=1.5)
_CAMERA_HEIGHT_METERS = (1.6, 3.8)
_MIN_DEPTH_RATIO = 1.04
_MAX_CLOSE_UP_DEPTH_RATIO = 12
_SIZE_JITTER = 0.1
# The fraction of the subject's width that an equally tall occluder may cover, so that the subject stays recognizable.
_MAX_TALL_OVERLAP = 0.62
_REGION_JITTER = 0.3


class BoxProposals(NamedTuple):
    """K candidate boxes for each of N cut-outs. Interpolating two boxes of one cut-out gives a valid box too."""

    boxes: np.ndarray
    """float32 [4, N, K]."""
    empty_boxes: np.ndarray
    """float32 [4, N, K]: for each box, one with zero coverage, as the lower end of a bisection."""


class PerspectiveSampler:
    """Samples box proposals for the cut-outs of a library. The index `len(library)` is a bystander.

    Attributes:
        silhouettes: uint8 [len(library) + 1, 32, 32]: each occluder's downsampled alpha.
        heights_meters: float32 [len(library) + 1]: each occluder's real height.
    """

    def __init__(self, library: Library) -> None:
        specs = [*(library.classes[entry.category] for entry in library.entries), _BYSTANDER_CLASS]
        bystander_alpha = render_bystander_alpha(SILHOUETTE_SIDE, SILHOUETTE_SIDE)
        self.silhouettes = np.concatenate([library.silhouettes, bystander_alpha[None]])
        self._aspect_ratios = np.array([*(entry.width / entry.height for entry in library.entries), np.nan], np.float32)
        self._is_strong = np.array([spec.prior == "strong" for spec in specs])
        self.heights_meters = np.array(
            [*map(OccluderClass.get_height_meters, specs, self._aspect_ratios.tolist())], np.float32
        )
        elevations = [(0, 0) if spec.prior == "strong" else spec.elevation for spec in specs]
        self._elevations = np.array(elevations, np.float32).T
        self._max_depth_ratios = np.array([max(spec.nearness, _MIN_DEPTH_RATIO) for spec in specs], np.float32)
        # The width of a solid bar whose mass has the same mean distance from the center, as a fraction of the box's.
        column_mass = self.silhouettes.sum(axis=1, dtype=np.float32) + 1e-3
        distances = np.abs(np.linspace(-1, 1, SILHOUETTE_SIDE, dtype=np.float32))
        self._effective_widths = (2 * (column_mass * distances).sum(axis=1) / column_mass.sum(axis=1)).clip(0.1, 1)

    def sample_realistic_boxes(
        self,
        rng: np.random.Generator,
        cutout: np.ndarray,
        count: int,
        aspect_ratio: np.ndarray,
        subject_meters: np.ndarray,
    ) -> BoxProposals:
        """Sample `count` boxes at which each cut-out has its real size, at an elevation and distance typical of it.

        Args:
            cutout: int [N, 1]: the index of each subject's cut-out.
            count: The number K of boxes for each cut-out, which differ in distance and horizontal position.
            aspect_ratio: float32 [N, 1]: each subject's width / height.
            subject_meters: float32 [N, 1]: each subject's real height.
        """
        size_quantile, camera_quantile, elevation_quantile, side_quantile = rng.random((4, *cutout.shape), np.float32)
        depth_quantile, x_quantile = rng.random((2, len(cutout), count), np.float32)
        height_meters = self.heights_meters[cutout] * interpolate_linear(
            1 - _SIZE_JITTER, 1 + _SIZE_JITTER, size_quantile
        )
        elevation = interpolate_linear(self._elevations[0, cutout], self._elevations[1, cutout], elevation_quantile)
        base_meters = np.maximum(elevation - height_meters / 2, 0)
        depth_ratio = interpolate_linear(_MIN_DEPTH_RATIO, self._max_depth_ratios[cutout], depth_quantile**3)
        camera_meters = interpolate_linear(*_CAMERA_HEIGHT_METERS, camera_quantile)
        top, height = _project_occluder(height_meters, base_meters, camera_meters, depth_ratio, subject_meters)
        width = self._compute_width(cutout, height, aspect_ratio)
        effective_width = width * self._effective_widths[cutout]
        # The occluder enters from the left, at most until its center has passed the subject's.
        min_overlap = 0.4 * np.minimum(effective_width, 1)
        max_overlap = np.maximum(0.5 + effective_width / 2, 0.8 * effective_width)
        overlap = interpolate_linear(min_overlap, max_overlap, x_quantile)
        tall_limit = _MAX_TALL_OVERLAP + 2 * np.maximum(top - 0.22, 0)
        is_tall = self._is_strong[cutout] & (top < 0.36)
        overlap = np.where(is_tall, np.minimum(overlap, tall_limit), overlap)
        return _build_proposals(top, overlap - (width + effective_width) / 2, height, width, side_quantile < 0.5)

    def sample_close_up_boxes(
        self,
        rng: np.random.Generator,
        cutout: np.ndarray,
        count: int,
        aspect_ratio: np.ndarray,
        subject_meters: np.ndarray,
    ) -> BoxProposals:
        """Sample `count` boxes for each cut-out, close to a low camera and in its line of sight to the subject.

        This is the fallback for a coverage that `sample_realistic_boxes` cannot reach. It takes the same arguments.
        """
        side_quantile = rng.random(cutout.shape, np.float32)
        depth_quantile, camera_quantile, x_quantile = rng.random((3, len(cutout), count), np.float32)
        height_meters = self.heights_meters[cutout]
        base_meters = np.maximum(self._elevations[0, cutout] - height_meters / 2, 0)
        camera_meters = np.minimum(
            base_meters + height_meters * interpolate_linear(0.3, 0.9, camera_quantile), subject_meters
        )
        depth_ratio = _MAX_CLOSE_UP_DEPTH_RATIO**depth_quantile
        top, height = _project_occluder(height_meters, base_meters, camera_meters, depth_ratio, subject_meters)
        width = self._compute_width(cutout, height, aspect_ratio)
        left = interpolate_linear(0.2, 0.5, x_quantile) - width / 2
        return _build_proposals(top, left, height, width, side_quantile < 0.5)

    def sample_region_boxes(
        self, rng: np.random.Generator, cutout: np.ndarray, count: int, aspect_ratio: np.ndarray, region: np.ndarray
    ) -> BoxProposals:
        """Sample `count` boxes for each cut-out, roughly centered on a region and regardless of its real size.

        Args:
            cutout: int [N, 1]: cut-out indices.
            aspect_ratio: float32 [N, 1]: each subject's width / height.
            region: float32 [4, N, 1]: normalized top, left, bottom and right.
        """
        size_quantile, y_quantile, x_quantile = rng.random((3, len(cutout), count), np.float32)
        height = 0.2 * 10**size_quantile / np.sqrt(self._compute_width(cutout, np.float32(1), aspect_ratio))
        width = self._compute_width(cutout, height, aspect_ratio)
        top = _center_on_span(y_quantile, height, region[0], region[2])
        left = _center_on_span(x_quantile, width, region[1], region[3])
        boxes = np.stack([top, left, height, width])
        # Bisection shrinks a box toward the center of its intersection with the region.
        box_starts = boxes[:2]
        box_ends = boxes[2:] + box_starts
        region_start = region[:2]
        region_end = region[2:]
        intersection_start = np.maximum(box_starts, region_start)
        intersection_end = np.minimum(box_ends, region_end)
        center = (intersection_start + intersection_end) / 2
        return BoxProposals(boxes, np.concatenate([center, boxes[2:] * 1e-3]))

    def _compute_width(
        self, cutout: np.ndarray, height: np.ndarray | np.float32, aspect_ratio: np.ndarray
    ) -> np.ndarray:
        """Return the width, as a fraction of the subject's, at which each `cutout` keeps its shape.

        `height` is the occluder's, as a fraction of the subject's. `aspect_ratio` is the subject's width / height,
        which a bystander shares. The arguments broadcast.
        """
        return height * np.nan_to_num(self._aspect_ratios[cutout] / aspect_ratio, nan=1)


def _project_occluder(
    height_meters: np.ndarray,
    base_meters: np.ndarray,
    camera_meters: np.ndarray,
    depth_ratio: np.ndarray,
    subject_meters: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Project an occluder into the subject's box with a pinhole camera. The arguments broadcast.

    Args:
        height_meters: The occluder's real height.
        base_meters: The height of its lowest point above the ground.
        camera_meters: The camera's height above the ground.
        depth_ratio: The subject's distance from the camera divided by the occluder's.
        subject_meters: The subject's real height.

    Returns:
        The top and the height of the occluder's box, where the subject's head is at 0 and its feet are at 1.
    """
    projected_top_meters = camera_meters + (base_meters + height_meters - camera_meters) * depth_ratio
    return 1 - projected_top_meters / subject_meters, height_meters * depth_ratio / subject_meters


def _build_proposals(
    top: np.ndarray, left: np.ndarray, height: np.ndarray, width: np.ndarray, is_from_right: np.ndarray
) -> BoxProposals:
    """Stack `top`, `left`, `height` and `width`, float32 [N, K] normalized to the subject's box, into proposals.

    They describe boxes that enter the subject from the left, which are mirrored where `is_from_right`, bool [N, 1].
    Each box's empty counterpart is moved horizontally to just outside the side that it enters from.
    """
    boxes = np.stack([top, np.where(is_from_right, 1 - left - width, left), height, width])
    return BoxProposals(boxes, np.stack([top, np.where(is_from_right, 1, -width), height, width]))


def _center_on_span(quantile: np.ndarray, length: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the start of an interval of `length` that is roughly centered on [start, end], on an axis from 0 to 1.

    `quantile`, in [0, 1), shifts it by up to 15% of the span either way. If the span touches one edge of the image, a
    longer interval overflows at that edge. The arguments broadcast.
    """
    span = end - start
    centered = (start + end - length) / 2 + (quantile - 0.5) * _REGION_JITTER * span
    overflowing_start = np.minimum(centered, span - length * 0.95)
    overflowing_end = np.maximum(centered, start - length * 0.05)
    is_at_start = (start == 0) & (end < 1)
    is_at_end = (start > 0) & (end == 1)
    return np.select([is_at_start, is_at_end], [overflowing_start, overflowing_end], centered)
