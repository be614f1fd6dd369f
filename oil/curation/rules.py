"""The curation rules, in order of cost: on an object's annotation, then its mask, then its pixels."""

import math
import statistics
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import cv2

from oil.candidates import Candidate, CutoutImage, SourceImage, UnusableError
from oil.classes import OccluderClass
from oil.curation.measures import (
    MaskShape,
    PixelQuality,
    count_corners,
    measure_box_overlap,
    measure_overlap,
    measure_pixels,
)
from oil.masks import parse_single_polygon
from oil.source_images import crop_region, decode_region, get_upright_size, load_source_image

MAX_CROP_AREA = 384 * 192
"""An image of at most this many pixels is treated as a re-ID crop, whose objects are small and near its borders."""
MIN_SIDE = 48
"""The minimum square root of a box's area, in pixels. A paste enlarges a cut-out at most threefold."""
FULL_QUALITY_SIDE = 160
"""The square root of a box's area, in pixels, above which size no longer increases quality."""
MIN_CROP_RATIO = 0.22
"""The counterpart of `MIN_SIDE` in a re-ID crop, as sqrt(box area / crop area)."""
FULL_QUALITY_CROP_RATIO = 0.7
"""The counterpart of `FULL_QUALITY_SIDE` in a re-ID crop, as sqrt(box area / crop area)."""
BORDER_MARGIN_FRACTION = 0.012
"""A fraction of the image's longer side. Contours of truncated objects often end this far from the border."""
MIN_BORDER_DISTANCE = 2
"""In pixels. An object closer to the image's border is considered truncated."""
MAX_BORDER_CONTACT = 0.3
"""The length of a mask's contact with the image's border, divided by the square root of its area."""
MIN_CONFIDENCE = 0.7
MIN_COMPONENT_FRACTION = 0.97
MIN_BOX_FILL = 0.18
MAX_BOX_FILL = 0.98
MAX_LEG_SOLIDITY = 0.6
MAX_COVERED_FRACTION = {"strong": 0.2, "weak": 0.1}
MAX_BEHIND_FRACTION = 0.25
MIN_CONTRAST = 15
MIN_SHARPNESS = 0.42

MAX_BOX_BEHIND_FRACTION = 0.25
MIN_EXPECTED_IOU = 0.85
MAX_PEDESTRIAN_LEG_SOLIDITY = 0.8
"""A segmented pedestrian with a higher bottom solidity has occluded legs."""
MAX_HEAD_WIDTH_RATIO = 0.7

DEFECT_WEIGHTS = {
    "too small": 0.6,
    "partly hidden": 0.5,
    "covered by other objects": 0.5,
    "too thin": 0.5,
    "doubted by the segmenter": 0.4,
    "full of holes": 0.4,
    "in fragments": 0.3,
    "cut by the frame": 0.2,
    "the wrong shape for their class": 0.2,
}
"""The tolerable defects, each with the factor that it applies to an object's quality."""
MIN_USABLE_SIDE = 20
MIN_USABLE_COMPONENT_FRACTION = 0.5

_MASK_SAMPLE_SIZE = 60
_IMAGE_SAMPLE_SIZE = 9
_MIN_DETAILED_FRACTION = 0.15
_MIN_MEDIAN_RATIO = 0.6
# The maximum differences between the measures of a polygon and those of its rasterized mask.
_SOLIDITY_TOLERANCE = 0.02
_CORNER_TOLERANCE = 4
_BOX_CORNERS = 4
_SEGMENTER_CORNER_RATIO = 0.8
"""The fraction of a class's corners required of a segmenter's masks, which are smoother than manual ones."""


type Evaluation = tuple[float, str | None]
"""A quality in [0, 1], and the defect for which curation rejects the object, or None."""


class SourceStatistics:
    """The typical contour detail, contrast and sharpness of one source's `candidates`, which relax the thresholds.

    Each is sampled when an object first fails its threshold. `classes` has the shape limits by class name.
    """

    def __init__(self, candidates: list[Candidate], classes: dict[str, OccluderClass]) -> None:
        self._candidates = candidates
        self.classes = classes

    @cached_property
    def has_detailed_contours(self) -> bool:
        """Whether enough contours are detailed that one with few corners indicates an occluded object."""
        is_detailed = []
        masked_candidates = [
            candidate
            for candidate in self._candidates
            if self.classes[candidate.category].corners and not candidate.is_box
        ]
        for candidate in _sample_evenly(masked_candidates, _MASK_SAMPLE_SIZE):
            with suppress(UnusableError):
                is_detailed.append(
                    MaskShape(decode_region(candidate)).corners >= self.classes[candidate.category].corners
                )
        return sum(is_detailed) > _MIN_DETAILED_FRACTION * len(is_detailed)

    @cached_property
    def median_pixel_quality(self) -> PixelQuality:
        """The median contrast and sharpness of up to 9 sampled objects; zeros if none is readable."""
        sample = []
        for candidate in _sample_evenly(self._candidates, _IMAGE_SAMPLE_SIZE):
            with suppress(UnusableError):
                region = decode_region(candidate)
                decoded_image, _ = load_source_image(candidate.image)
                sample.append(measure_pixels(crop_region(decoded_image, region), region.mask))
        if not sample:
            return PixelQuality(0, 0)
        return PixelQuality(
            contrast=statistics.median(quality.contrast for quality in sample),
            sharpness=statistics.median(quality.sharpness for quality in sample),
        )


def evaluate_annotation(candidate: Candidate, occluder_class: OccluderClass) -> Evaluation:
    """Return the estimated quality of `candidate` and its first defect or None, without decoding its mask.

    The defects are a low detector score, and a small, truncated or occluded box. If the box or the image size is
    missing or implausible, the result is (0.5, None).
    """
    image = candidate.image
    annotation = candidate.annotation
    if annotation.score is not None and not annotation.score >= MIN_CONFIDENCE:
        return 0, "doubted by the detector"
    box = annotation.box
    if box is None or image.height < 1 or image.width < 1:
        return 0.5, None
    left, top, width, height = box
    is_outside = left >= image.width or top >= image.height or left + width <= 0 or top + height <= 0
    if is_outside or (not candidate.is_box and (left + width > image.width + 2 or top + height > image.height + 2)):
        return 0.5, None
    quality, defects = _evaluate_box(image, image.height, image.width, left, top, width, height)
    if defects:
        return quality * DEFECT_WEIGHTS[defects[-1]], defects[0]
    if candidate.is_box:
        covered, behind = measure_box_overlap(candidate)
        quality *= 1 - 0.9 * covered
        if occluder_class.prior == "strong" and behind > MAX_BOX_BEHIND_FRACTION:
            return quality, "covered by other objects"
    # These only lower the rank, because the image may be rotated and tools define `area` differently.
    if not occluder_class.aspect[0] <= height / width <= occluder_class.aspect[1]:
        quality /= 8
    fill = annotation.area / (width * height) if isinstance(annotation.area, (int, float)) else 0
    if 0 < fill < 0.7 * occluder_class.solidity or (occluder_class.legs and fill > 0.65):
        quality /= 4
    polygon_count, point_count = annotation.count_polygons()
    if polygon_count > 1 or 0 < point_count < 1.2 * occluder_class.corners:
        quality /= 4
    return quality * (annotation.score or 1) * (0.6 + 0.4 / len(image.annotations)), None


def is_polygon_incomplete(candidate: Candidate, source_statistics: SourceStatistics) -> bool:
    """Return whether the polygon of `candidate` shows that `evaluate_mask` would reject it as "partly hidden".

    This takes a tenth of the time, because it does not rasterize the polygon.
    """
    points = parse_single_polygon(candidate.annotation.segmentation)
    occluder_class = source_statistics.classes[candidate.category]
    if points is None:
        return False
    area = cv2.contourArea(points)
    if area == 0:
        return False
    if area < (occluder_class.solidity - _SOLIDITY_TOLERANCE) * cv2.contourArea(cv2.convexHull(points)):
        return True
    has_few_corners = _BOX_CORNERS < count_corners(points, area) < occluder_class.corners - _CORNER_TOLERANCE
    return has_few_corners and candidate.annotation.score is None and source_statistics.has_detailed_contours


def evaluate_mask(candidate: Candidate, shape: MaskShape, source_statistics: SourceStatistics) -> Evaluation:
    """Return the quality in [0, 1] of `candidate`, whose mask has `shape`, and its first defect or None.

    It checks the size, truncation, shape and occlusion by other objects, in that order, against the class's limits in
    `source_statistics`.
    """
    occluder_class = source_statistics.classes[candidate.category]
    region = shape.region
    size = get_upright_size(candidate.image)
    quality, defects = _evaluate_box(candidate.image, *size, region.left, region.top, shape.width, shape.height)
    quality *= min(candidate.annotation.score or 1, 1) * candidate.expected_iou * shape.largest_component_fraction
    defect = (
        defects[0] if defects else next(_find_shape_defects(candidate, shape, occluder_class, source_statistics), None)
    )
    if defect:
        return round(max(quality, 0) / 2, 4), defect

    covered, behind = measure_overlap(candidate, shape)
    # `behind` is ignored for weak classes, since a bag is always adjacent to the person who carries it.
    if covered > MAX_COVERED_FRACTION[occluder_class.prior] or (
        occluder_class.prior == "strong" and behind > MAX_BEHIND_FRACTION
    ):
        defect = "covered by other objects"
    if candidate.is_box or candidate.annotation.score is not None:  # a predicted mask's corners are noise
        completeness = shape.symmetry**0.1 * (1 - shape.measure_border_contact(*size))
    else:
        completeness = (
            min(shape.corners / (1.4 * occluder_class.corners), 1) if occluder_class.corners else shape.solidity**0.25
        )
    return round(max(quality, 0) * completeness * (1 - covered) * (1 - behind / 2), 4), defect


def compute_defect_weight(
    candidate: Candidate, shape: MaskShape, source_statistics: SourceStatistics, known_defect: str
) -> float:
    """Return the factor in [0, 1] by which defects lower the quality of `candidate`, whose mask has `shape`.

    It is the product of the `DEFECT_WEIGHTS` of `known_defect` and all the others, or 0 if one is not tolerable.
    """
    if math.sqrt(shape.mask.size) < MIN_USABLE_SIDE or shape.largest_component_fraction < MIN_USABLE_COMPONENT_FRACTION:
        return 0
    region = shape.region
    size = get_upright_size(candidate.image)
    _, defects = _evaluate_box(candidate.image, *size, region.left, region.top, shape.width, shape.height)
    defects += [
        known_defect,
        *_find_shape_defects(candidate, shape, source_statistics.classes[candidate.category], source_statistics),
    ]
    return math.prod(DEFECT_WEIGHTS.get(defect, 0) for defect in dict.fromkeys(defects))


def evaluate_cutout(image: CutoutImage) -> Evaluation:
    """Return the exported or else size-based quality of a supplied cut-out, which never has a defect."""
    if image.quality is not None:
        return image.quality, None
    return round(min(math.sqrt(image.height * image.width) / FULL_QUALITY_SIDE, 1), 4), None


def find_pixel_defect(pixels: PixelQuality, source_statistics: SourceStatistics) -> str | None:
    """Return the defect if the contrast or sharpness of `pixels` is low absolutely and for its source; else None."""
    if (
        pixels.contrast < MIN_CONTRAST
        and pixels.contrast < _MIN_MEDIAN_RATIO * source_statistics.median_pixel_quality.contrast
    ):
        return "too dark or featureless"
    if (
        pixels.sharpness < MIN_SHARPNESS
        and pixels.sharpness < _MIN_MEDIAN_RATIO * source_statistics.median_pixel_quality.sharpness
    ):
        return "blurred"
    return None


def _is_crop(image: SourceImage) -> bool:
    """Return whether `image` is flagged as a re-ID crop, or has at most `MAX_CROP_AREA` pixels."""
    return image.is_crop or image.height * image.width <= MAX_CROP_AREA


def _evaluate_box(
    image: SourceImage, image_height: int, image_width: int, left: float, top: float, width: float, height: float
) -> tuple[float, list[str]]:
    """Return a box's size-based quality in [0, 1], and its defects: "too small" and "cut by the frame".

    The box and the size of `image` are in pixels, in the same orientation. In a re-ID crop, the box is measured
    relative to the crop and may touch its border.
    """
    side = math.sqrt(width * height)
    if _is_crop(image):
        crop_ratio = side / math.sqrt(image_height * image_width)
        is_small = crop_ratio < MIN_CROP_RATIO and side < MIN_SIDE
        return min(crop_ratio / FULL_QUALITY_CROP_RATIO, 1), ["too small"] if is_small else []
    defects = ["too small"] if side < MIN_SIDE else []
    # This runs for every annotation, and calls of `min` would double its time.
    if (
        left < MIN_BORDER_DISTANCE
        or top < MIN_BORDER_DISTANCE
        or image_width - left - width < MIN_BORDER_DISTANCE
        or image_height - top - height < MIN_BORDER_DISTANCE
    ):
        defects.append("cut by the frame")
    return side / FULL_QUALITY_SIDE if side < FULL_QUALITY_SIDE else 1, defects


def _find_shape_defects(
    candidate: Candidate, shape: MaskShape, occluder_class: OccluderClass, source_statistics: SourceStatistics
) -> Iterator[str]:
    """Yield the rejection reason of each limit of `occluder_class` that `shape`, the mask of `candidate`, violates."""
    size = get_upright_size(candidate.image)
    if not occluder_class.boxy and _is_rectangle(shape):
        yield "plain rectangles"
    margin = 0 if _is_crop(candidate.image) else BORDER_MARGIN_FRACTION * max(size)
    if shape.measure_border_contact(*size, margin) > MAX_BORDER_CONTACT:
        yield "cut by the frame"
    if candidate.expected_iou < MIN_EXPECTED_IOU:
        yield "doubted by the segmenter"
    if shape.largest_component_fraction < MIN_COMPONENT_FRACTION:
        yield "in fragments"
    if not occluder_class.aspect[0] <= shape.height / shape.width <= occluder_class.aspect[1]:
        yield "the wrong shape for their class"
    if shape.fill < MIN_BOX_FILL:
        yield "too thin"
    if not occluder_class.legs and shape.hole_fraction > (1 - occluder_class.solidity) / 3:
        yield "full of holes"
    if shape.solidity < occluder_class.solidity or (
        occluder_class.symmetry and shape.symmetry < occluder_class.symmetry
    ):
        yield "partly hidden"
    if candidate.is_box:
        is_partial_pedestrian = candidate.category == "pedestrian" and _is_missing_head_or_legs(shape)
        if is_partial_pedestrian or _is_missing_details(shape, occluder_class, _SEGMENTER_CORNER_RATIO):
            yield "partly hidden"
    # Mask R-CNN predicts 28 x 28 masks, which lack corners even for complete objects.
    elif (
        _is_missing_details(shape, occluder_class, candidate.annotation.score is None)
        and source_statistics.has_detailed_contours
    ):
        yield "partly hidden"


def _is_missing_head_or_legs(shape: MaskShape) -> bool:
    """Return whether a pedestrian's mask is too wide at head height, or too solid at the bottom to have legs."""
    return shape.head_width_ratio > MAX_HEAD_WIDTH_RATIO or shape.bottom_solidity > MAX_PEDESTRIAN_LEG_SOLIDITY


def _is_missing_details(shape: MaskShape, occluder_class: OccluderClass, min_corner_ratio: float) -> bool:
    """Return whether `shape` has under `min_corner_ratio` times its class's corners, or lacks its class's legs.

    A `min_corner_ratio` of 0 skips the corner check.
    """
    if min_corner_ratio and shape.corners < min_corner_ratio * occluder_class.corners:
        return True
    return occluder_class.legs and shape.bottom_solidity > MAX_LEG_SOLIDITY


def _is_rectangle(shape: MaskShape) -> bool:
    """Return whether the mask is an upright or rotated rectangle, which tools write for an object with only a box."""
    return shape.fill > MAX_BOX_FILL or (shape.corners == _BOX_CORNERS and shape.solidity > MAX_BOX_FILL)


def _sample_evenly(candidates: list[Candidate], max_count: int) -> list[Candidate]:
    """Return up to `max_count` evenly spaced `candidates`."""
    return candidates[:: max(math.ceil(len(candidates) / max_count), 1)]
