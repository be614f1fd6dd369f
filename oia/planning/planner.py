"""The planner, which chooses each occluder and its box. The renderers turn its plans into pixels."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fcformer_io.errors import InputError
from fcformer_io.reid import normalize_identity
from oia.planning.bystanders import BYSTANDER_INDEX, is_upright
from oia.planning.coverage import GRID_SHAPE, CoverageEstimator, interpolate_linear
from oia.planning.paper_rule import PaperRule
from oia.planning.perspective import BoxProposals, PerspectiveSampler
from oia.planning.placement import REGIONS, Placement, get_categories
from oil.classes import SUBJECT_HEIGHT_METERS
from oil.library import MIPMAP_LEVEL_COUNT, Library

MIN_OCCLUDED_PIXELS = 12
"""The lower bound on a paste's area, however low the coverage, so that every paste is visible."""
COVERAGE_UNIT = 10_000
"""The fixed-point scale of `Plan.coverage`: the integer that represents a coverage of 1."""
BLUR_VARIANCE_UNIT = 256
"""The fixed-point scale of `Plan.blur_variance`: the integer that represents one square pixel."""
UNUSED = -2
"""The `Plan.cutout` of a padding row, for an image that has fewer occluders than the maximum."""

_BISECTION_STEPS = 9
# Planning in blocks bounds the search's memory, which is larger with several occluders or a region.
_MAX_BLOCK_SIZE = 2048
_MAX_GRID_BLOCK_SIZE = 256
_MIN_FRACTION_IN_REGION = 0.8
# Above any image's blur variance, so that a bystander gets no added blur.
_BYSTANDER_BLUR_VARIANCE = 2**20
# An exponent below 1 favors high coverages, to offset that most occluders reach only the low part of the range.
_COVERAGE_SKEW = 0.4


class _SearchRound(NamedTuple):
    """The settings of one round of the box search, which runs on the subjects that still have no valid box."""

    cutout_count: int
    """The number of new cut-outs to sample. 0 retries the first one, so that thin classes keep their frequency."""
    proposal_count: int
    """The number of boxes to propose for each cut-out."""
    is_realistic: bool = True
    """Whether the occluder's distance from the camera is limited to its class's range."""


_SEARCH_ROUNDS = (
    _SearchRound(0, 10),
    _SearchRound(0, 32),
    _SearchRound(4, 6),
    _SearchRound(24, 6),
    _SearchRound(8, 12, is_realistic=False),
)


class Plan[Field](NamedTuple):
    """The columns of an array of plans: a paste's cut-out, box and blur. Ints for one paste, vectors for a batch."""

    cutout: Field
    """An index into the library, `BYSTANDER_INDEX` or `UNUSED`."""
    offset: Field
    """The index in `Library.pixels` at which the texture, one level of the cut-out's pyramid, starts."""
    texture_height: Field
    texture_width: Field
    top: Field
    """The first row of the occluder's box, in image pixels. The box may extend beyond the image."""
    left: Field
    """The first column of the occluder's box, in image pixels."""
    height: Field
    width: Field
    flip: Field
    """1 flips the occluder horizontally."""
    blur_variance: Field
    """The variance of the texture's blur at this size, in square pixels, times `BLUR_VARIANCE_UNIT`."""
    coverage: Field
    """The target coverage of all the image's occluders together, in [0, 1], times `COVERAGE_UNIT`."""


def move_unused_offscreen(plans: np.ndarray, height: int) -> np.ndarray:
    """Return a copy of `plans`, int64 [..., columns], with each `UNUSED` row's box below an image of `height` rows.

    Those rows then render nothing, so a batch can be rendered with fixed shapes.
    """
    offscreen = Plan(UNUSED, 0, 1, 1, top=height, left=0, height=1, width=1, flip=0, blur_variance=0, coverage=0)
    is_unused = plans[..., :1] == UNUSED
    return np.where(is_unused, offscreen, plans)


class Subjects(NamedTuple):
    """The N boxes that each get one occluder. For a re-ID crop, the box is the whole image."""

    aspect_ratio: np.ndarray
    """float32 [N]: width / height."""
    height_meters: np.ndarray
    """float32 [N]: the subject's real height."""
    min_coverage: np.ndarray
    """float32 [N] in [0, 1]: the lower end of the range from which the target coverage is sampled."""
    max_coverage: np.ndarray
    """float32 [N] in [0, 1]: the upper end of that range."""
    region: np.ndarray | None
    """float32 [4, N]: the normalized top, left, bottom and right of the region to occlude, if any."""
    visible: np.ndarray | None
    """float32 [*GRID_SHAPE, N]: the density of the subject's visible area in each cell, with mean 1 when unoccluded."""

    def take(self, rows: np.ndarray) -> "Subjects":
        """Return the subjects at the indices `rows`."""
        return Subjects(*(None if array is None else array[..., rows] for array in self))  # type: ignore[arg-type]


class Planner:
    """Samples occluders, with their positions and sizes, for many images at once. It reads no image pixels.

    Boxes in its private methods are float32 [4, N]: top, left, height and width, normalized to the subject's box.

    Args:
        library: The cut-outs to sample from.
        placement: The coverage, classes and other settings. None takes the defaults of `Occlude`.

    Attributes:
        weights: float64 [len(library) + 1]: the sampling weight of each cut-out and, last, of a bystander.
    """

    def __init__(self, library: Library, placement: Placement | None = None) -> None:
        self.library = library
        self.placement = placement or Placement()
        self.weights = self.placement.compute_weights(library)
        self._perspective = PerspectiveSampler(library)
        self._estimator = CoverageEstimator(self._perspective.silhouettes)
        self._paper_rule = PaperRule(library)
        self._blur_variances = np.array([*(entry.softness for entry in library.entries), 0], np.float32)
        self._has_mined_identities = any(entry.person is not None for entry in library.entries)
        self._levels = np.concatenate([library.levels, np.broadcast_to((0, 1, 1), (1, MIPMAP_LEVEL_COUNT, 3))])

    @property
    def has_bystanders(self) -> bool:
        """Whether a plan can be a bystander."""
        return bool(self.weights[-1])

    def plan(self, rng: np.random.Generator, count: int, height: int, width: int) -> np.ndarray:
        """Plan the occluders of `count` crops of `height` x `width` pixels.

        A crop that is not upright gets no bystander. An image with fewer occluders than the maximum has `UNUSED` rows.

        Returns:
            int64 [count, maximum occluders, columns of `Plan`], with each image's farthest occluder first.
        """
        if self.has_bystanders and not is_upright(height, width):
            return self.exclude_bystanders().plan(rng, count, height, width)
        placement = self.placement
        min_occluders, max_occluders = placement.occluders
        block_size = _MAX_BLOCK_SIZE if max_occluders == 1 and not placement.region else _MAX_GRID_BLOCK_SIZE
        if count > block_size:
            sizes = np.diff([*range(0, count, block_size), count]).tolist()
            return np.concatenate([self.plan(rng, size, height, width) for size in sizes])
        # Each image is planned unflipped, and its boxes are flipped together at the end.
        flip = rng.integers(2, size=count)
        coverage_floor = min(MIN_OCCLUDED_PIXELS / (height * width), 0.5)
        low, high = (np.full(count, max(bound, coverage_floor), np.float32) for bound in placement.coverage)
        aspect_ratio = np.full(count, width / height, np.float32)
        height_meters = np.full(count, SUBJECT_HEIGHT_METERS, np.float32)
        subjects = Subjects(aspect_ratio, height_meters, low, high, self._get_regions(flip), None)
        plans = np.full((count, max_occluders, len(Plan._fields)), UNUSED, np.int64)
        if max_occluders == 1:
            cutout, boxes, total_coverage = self._sample_occluders(rng, subjects)
            plans[:, 0, :-1] = self._build_columns(cutout, boxes, flip, height, width)
            plans[:, 0, -1] = np.rint(total_coverage * COVERAGE_UNIT)
            return plans

        total_coverage = interpolate_linear(low, high, rng.random(count, np.float32))
        occluder_counts = rng.integers(min_occluders, max_occluders + 1, count)
        is_used = np.arange(max_occluders) < occluder_counts[:, None]
        layer_coverages = rng.uniform(0.5, 1.5, (count, max_occluders)).astype(np.float32) * is_used
        layer_coverages *= (total_coverage / layer_coverages.sum(axis=1))[:, None]
        visible = np.ones((*GRID_SHAPE, count), np.float32)
        inverse_depths = np.full((count, max_occluders), np.inf)
        planner = self
        for layer in range(int(occluder_counts.max(initial=0))):
            rows = np.flatnonzero(occluder_counts > layer)
            target = layer_coverages[:, layer]
            if placement.rule == "hidden":  # compensate for the previous layers' error
                shortfall = layer_coverages[:, : layer + 1].sum(axis=1) - 1 + visible.mean(axis=(0, 1))
                target = np.maximum(shortfall, 0.01)
            target = np.maximum(target, np.float32(coverage_floor))
            targeted = subjects._replace(min_coverage=target, max_coverage=target, visible=visible if layer else None)
            cutout, boxes, _ = planner._sample_occluders(rng, targeted.take(rows))
            cell_coverage = self._estimator.estimate_coverage(cutout, boxes, GRID_SHAPE) * math.prod(GRID_SHAPE)
            visible[..., rows] *= 1 - cell_coverage.clip(0, 1)
            plans[rows, layer, :-1] = self._build_columns(cutout, boxes, flip[rows], height, width)
            inverse_depths[rows, layer] = boxes[2] / self._perspective.heights_meters[cutout]
            if self.weights[:-1].any():  # an image has one bystander crop, which should not appear twice
                planner = self.exclude_bystanders()
        plans[..., -1] = np.rint(total_coverage * COVERAGE_UNIT)[:, None]
        return np.take_along_axis(plans, inverse_depths.argsort(axis=1, kind="stable")[..., None], axis=1)

    def plan_for_boxes(
        self,
        rng: np.random.Generator,
        boxes: np.ndarray,
        heights_meters: np.ndarray,
        coverage: np.ndarray,
        visible: np.ndarray,
    ) -> np.ndarray:
        """Plan one occluder in front of each of N subjects in a frame.

        Args:
            boxes: int [4, N]: each subject's top, left, bottom and right, in pixels.
            heights_meters: float32 [N]: each subject's real height.
            coverage: float32 [2, N] in [0, 1]: the minimum and maximum fraction of each subject to occlude.
            visible: float32 [*GRID_SHAPE, N]: the density of each subject's visible area, as in `Subjects`.

        Returns:
            int64 [N, columns of `Plan`], in the frame's pixels.
        """
        starts = boxes[:2]
        height, width = boxes[2:] - starts
        flip = rng.integers(2, size=len(heights_meters))
        mirrored = visible[:, ::-1]
        visible = np.where(flip, mirrored, visible)
        aspect_ratio = (width / height).astype(np.float32)
        subjects = Subjects(aspect_ratio, heights_meters, coverage[0], coverage[1], self._get_regions(flip), visible)
        cutout, occluder_boxes, target = self._sample_occluders(rng, subjects)
        columns = self._build_columns(cutout, occluder_boxes, flip, height, width)
        plans = np.column_stack([columns, np.rint(target * COVERAGE_UNIT)])
        plan = Plan(*plans.T)
        plan.top[:] += boxes[0]
        plan.left[:] += boxes[1]
        return plans.astype(np.int64)

    def estimate_box_coverage(self, plans: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Estimate the fraction of each box that the corresponding plan occludes.

        Args:
            plans: int64 [N, columns of `Plan`].
            boxes: int [4, N]: top, left, bottom and right, in the same pixels as `plans`.

        Returns:
            float [N] in [0, 1].
        """
        plan = Plan(*plans.T)
        starts = boxes[:2]
        size = boxes[2:] - starts
        left = np.where(plan.flip, boxes[3] - plan.left - plan.width, plan.left - boxes[1])
        normalized = np.stack([plan.top - boxes[0], left, plan.height, plan.width]) / np.concatenate([size, size])
        return self._estimator.estimate_coverage(plan.cutout, normalized.astype(np.float32))[0, 0]

    def resample_self_occlusions(
        self, rng: np.random.Generator, plans: np.ndarray, identities: Sequence[object], height: int, width: int
    ) -> np.ndarray:
        """Return plans in which no image is occluded by a cut-out that was mined from the same identity.

        All occluders of such an image are planned again, without that identity's cut-outs. `plans` is not modified, and
        may be the result.

        Args:
            plans: int64 [N, occluders, columns of `Plan`], for images of `height` x `width` pixels.
            identities: The identity in each of the N images.
        """
        if not self._has_mined_identities:
            return plans
        plans = plans.copy()
        entries = self.library.entries
        for row, cutouts in enumerate(plans[..., 0].tolist()):
            source_identities = {entries[cutout].person for cutout in cutouts if cutout >= 0} - {None}
            if source_identities and normalize_identity(identities[row]) in source_identities:
                plans[row] = self.exclude_identities({normalize_identity(identities[row])}).plan(rng, 1, height, width)[
                    0
                ]
        return plans

    def exclude_identities(self, identities: set[str]) -> "Planner":
        """Return a copy of the planner that never samples a cut-out that was cut from an image of one of `identities`.

        `identities` are results of `normalize_identity`. Raises `InputError` if no occluder is left.
        """
        is_kept = [*(entry.person not in identities for entry in self.library.entries), True]
        message = (
            f"Every usable cut-out in {self.library.path} was mined from an identity that is to be occluded. "
            "Build the library from more identities."
        )
        return self._filter_cutouts(is_kept, message)

    def exclude_bystanders(self) -> "Planner":
        """Return a copy that never samples a bystander. Raise `InputError` if no occluder is left."""
        message = (
            "The settings allow only bystanders, which are cut from upright crops of other identities. "
            "Pass a batch with at least two identities, or allow other occluders with `classes` and `bystanders`."
        )
        return self._filter_cutouts(np.arange(len(self.weights)) < len(self.library), message)

    def exclude_classes(self, class_names: set[str]) -> "Planner":
        """Return a copy that never samples a class in `class_names`. Raise `InputError` if no occluder is left."""
        message = (
            f"No occluder is left after excluding {', '.join(sorted(class_names))}: a frame gets no bystander, "
            "and a pedestrian only if it can be labeled. Select other `classes`."
        )
        return self._filter_cutouts([name not in class_names for name in get_categories(self.library)], message)

    def _filter_cutouts(self, is_kept: Sequence[bool] | np.ndarray, error_message: str) -> "Planner":
        """Return a copy whose weights are 0 where `is_kept` is false. If all are, raise `InputError(error_message)`."""
        planner = copy.copy(self)
        planner.weights = self.weights * is_kept
        if not planner.weights.any():
            raise InputError(error_message)
        return planner

    def _get_regions(self, flip: np.ndarray) -> np.ndarray | None:
        """Return the placement's region for each subject, float32 [4, N], mirrored where `flip` is 1; or None."""
        if not self.placement.region:
            return None
        top, left, bottom, right = REGIONS[self.placement.region]
        return np.array([(top, left, bottom, right), (top, 1 - right, bottom, 1 - left)], np.float32)[flip].T

    def _sample_cutouts(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Sample int [count] indices of cut-outs in proportion to `weights`. `len(library)` is a bystander."""
        cumulative_weights = self.weights.cumsum()
        return cumulative_weights.searchsorted(rng.random(count) * cumulative_weights[-1], side="right")

    def _sample_occluders(
        self, rng: np.random.Generator, subjects: Subjects
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sample a cut-out and a target coverage for each subject, and find a box that gives that coverage.

        A cut-out that cannot reach the minimum coverage is replaced by others, at last by close-up ones, and the best
        attempt is kept. With `rule="box"`, the coverage is the box's area and there is no search.

        Returns:
            The cut-out indices, int [N]; the boxes, float32 [4, N]; and the target coverages, float32 [N].
        """
        count = len(subjects.min_coverage)
        cutout = self._sample_cutouts(rng, count)
        quantile = rng.random(count, np.float32)
        if self.placement.rule == "box":
            area = interpolate_linear(subjects.min_coverage, subjects.max_coverage, quantile)
            boxes = self._paper_rule.sample_boxes(rng, cutout, area, subjects.aspect_ratio, subjects.region)
            return cutout, boxes, area

        target = subjects.min_coverage.copy()
        lower_boxes, upper_boxes = np.ones((2, 4, count), np.float32)
        best_scores = np.full(count, -1, np.float32)
        for search_round in _SEARCH_ROUNDS:
            rows = np.flatnonzero(best_scores < 1)
            if not len(rows):
                break
            repeats = max(search_round.cutout_count, 1)
            candidates = self._sample_cutouts(rng, len(rows) * repeats) if search_round.cutout_count else cutout[rows]
            repeated = rows.repeat(repeats)
            scores, *bracket = self._find_bracket(
                rng, candidates, subjects.take(repeated), quantile[repeated], search_round
            )
            # Scores saturate at 1, so this takes the first valid cut-out. Uncapped, one would nearly always win.
            best = scores.reshape(-1, repeats).argmax(axis=1) + np.arange(len(rows)) * repeats
            previous_scores = best_scores[rows]
            is_improved = scores[best] > previous_scores
            best = best[is_improved]
            results = (best_scores, cutout, target, lower_boxes, upper_boxes)
            for result, update in zip(results, (scores, candidates, *bracket), strict=True):
                result[..., repeated[best]] = update[..., best]

        for _ in range(_BISECTION_STEPS):
            midpoint = (lower_boxes + upper_boxes) / 2
            is_below_target = self._estimator.estimate_added_coverage(cutout, midpoint, subjects.visible) < target
            lower_boxes = np.where(is_below_target, midpoint, lower_boxes)
            upper_boxes = np.where(is_below_target, upper_boxes, midpoint)
        return cutout, upper_boxes, target

    def _find_bracket(
        self,
        rng: np.random.Generator,
        cutout: np.ndarray,
        subjects: Subjects,
        quantile: np.ndarray,
        search_round: _SearchRound,
    ) -> tuple[np.ndarray, ...]:
        """Propose boxes for each cut-out, choose a target coverage that they reach, and find a box on each side of it.

        Bisection between the two boxes then finds one with that coverage.

        Args:
            cutout: int [N]: a cut-out index for each of `subjects`.
            quantile: float32 [N] in [0, 1): selects the target within the reachable part of the coverage range.
            search_round: Sets the number and the kind of the proposals.

        Returns:
            A score [N] in [0, 1], which is 1 if a box reaches the minimum coverage and lies in the region; the target
            coverage [N]; a box [4, N] whose coverage is below the target; and one whose coverage is not.
        """
        boxes, empty_boxes = self._sample_proposals(rng, cutout[:, None], subjects, search_round)
        visible = None if subjects.visible is None else subjects.visible[..., None]
        coverage = self._estimator.estimate_added_coverage(cutout[:, None], boxes, visible)
        reached_fraction: np.ndarray = coverage / subjects.min_coverage[:, None]
        scores = np.minimum(reached_fraction, 1)
        if subjects.region is not None:
            region_start = subjects.region[:2, ..., None]
            region_size = subjects.region[2:, ..., None] - region_start
            window_starts = (boxes[:2] - region_start) / region_size
            window_sizes = boxes[2:] / region_size
            window_boxes = np.concatenate([window_starts, window_sizes])
            region_height, region_width = region_size
            inside = self._estimator.estimate_coverage(cutout[:, None], window_boxes)[0, 0]
            inside = inside * region_height * region_width
            total = self._estimator.estimate_coverage(cutout[:, None], boxes)[0, 0]
            scores *= np.minimum(inside / (_MIN_FRACTION_IN_REGION * total + 1e-6), 1)
        best_score = scores.max(axis=1)
        is_usable = scores == best_score[:, None]
        reachable = (coverage * is_usable).max(axis=1)
        max_target = reachable.clip(subjects.min_coverage, subjects.max_coverage)
        target = interpolate_linear(subjects.min_coverage, max_target, quantile**_COVERAGE_SKEW)
        rows = np.arange(len(cutout))
        upper_index = (is_usable & (coverage >= np.minimum(target, reachable)[:, None])).argmax(axis=1)
        upper = boxes[:, rows, upper_index]
        is_below = (coverage < target[:, None]) & (subjects.region is None)
        first_below = boxes[:, rows, is_below.argmax(axis=1)]
        lower = np.where(is_below.any(axis=1), first_below, empty_boxes[:, rows, upper_index])
        return best_score, target, np.where(reachable < target, upper, lower), upper

    def _sample_proposals(
        self, rng: np.random.Generator, cutout: np.ndarray, subjects: Subjects, search_round: _SearchRound
    ) -> BoxProposals:
        """Sample the candidate boxes of `search_round` for the cut-outs `cutout`, int [N, 1].

        They are on the region of `subjects` if there is one, and otherwise at a realistic or a close-up distance.
        """
        perspective = self._perspective
        count = search_round.proposal_count
        aspect_ratio = subjects.aspect_ratio[:, None]
        if subjects.region is not None:
            return perspective.sample_region_boxes(rng, cutout, count, aspect_ratio, subjects.region[..., None])
        sample = perspective.sample_realistic_boxes if search_round.is_realistic else perspective.sample_close_up_boxes
        return sample(rng, cutout, count, aspect_ratio, subjects.height_meters[:, None])

    def _build_columns(
        self, cutout: np.ndarray, boxes: np.ndarray, flip: np.ndarray, height: Any, width: Any
    ) -> np.ndarray:
        """Convert N occluders to every column of `Plan` except `coverage`: float [N, columns - 1].

        Boxes are rounded to pixels, and each cut-out gets the mipmap level that is nearest to its box's size.

        Args:
            cutout: int [N]: indices into the library, where `len(library)` is a bystander.
            boxes: float32 [4, N]: top, left, height and width, normalized to the subject's box.
            flip: int [N]: 1 mirrors the box and the cut-out horizontally.
            height: The subjects' height in pixels, as an int or int [N].
            width: Their width, likewise.
        """
        top, left, box_height, box_width = boxes * np.array([height, width, height, width], np.float32).reshape(4, -1)
        bottom = top + box_height
        right = left + box_width
        box_height = np.maximum(np.rint(box_height), 1)
        box_width = np.maximum(np.rint(box_width), 1)
        top = _quantize_start(top, bottom, box_height, height)
        # Rounding must not lift a box off the image's bottom edge.
        min_top = np.ceil(bottom) - box_height - (bottom > height + 2)
        top = np.where(bottom >= height, np.maximum(top, min_top), top)
        left = _quantize_start(left, right, box_width, width)
        left = np.where(flip, width - left - box_width, left)
        scale = box_height / self._levels[cutout, 0, 1]
        level = np.rint(-np.log2(scale)).clip(0, MIPMAP_LEVEL_COUNT - 1).astype(np.intp)
        # Bilinear sampling adds a variance of 1/6 of a square texel.
        variance = self._blur_variances[cutout] * scale**2 + (scale * 2**level) ** 2 / 6
        variance = np.maximum(variance, 1 / 8) * BLUR_VARIANCE_UNIT
        is_bystander = cutout == len(self.library)
        variance = np.where(is_bystander, _BYSTANDER_BLUR_VARIANCE, variance)
        index = np.where(is_bystander, BYSTANDER_INDEX, cutout)
        return np.column_stack([index, self._levels[cutout, level], top, left, box_height, box_width, flip, variance])


def _quantize_start(start: np.ndarray, end: np.ndarray, length: np.ndarray, image_length: Any) -> np.ndarray:
    """Round boxes to pixels on one axis, and return their integer-valued starts, float [N].

    The edge that is inside the image is the one that is rounded, and at least one pixel stays in the image.

    Args:
        start: float [N]: each box's unrounded top or left, in pixels.
        end: float [N]: its unrounded bottom or right.
        length: float [N]: its height or width, already rounded.
        image_length: The image's height or width, as an int or int [N].
    """
    start_from_end = np.rint(end) - length
    return np.where(start > 0, np.rint(start), start_from_end).clip(1 - length, image_length - 1)
