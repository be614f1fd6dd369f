"""Pasting on whole frames: occluders in front of sampled instances, with a limit on every instance's occlusion."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import cv2
import numpy as np

from fcformer_io.errors import InputError, suggest_choice
from oia.frames.frame import Frame, PasteCandidate, has_intersection
from oia.frames.labels import FrameObject
from oia.planning.bystanders import BYSTANDER, is_upright
from oia.planning.coverage import GRID_SHAPE
from oia.planning.planner import COVERAGE_UNIT, Plan, Planner
from oia.rendering.crop_paster import MIN_IMAGE_SIDE, CropPaster
from oia.rendering.harmonization import SceneStatistics, measure_scene
from oia.rendering.single_image import harmonize_color, render_patch
from oil.classes import SUBJECT_HEIGHT_METERS, ClassTable
from oil.region import compute_bounding_box

_MIN_OCCLUDER_AREA = 400
"""The number of pixels of a labeled occluder that stay visible."""
_PEDESTRIAN = "pedestrian"
_COVERAGE_TOLERANCE = 0.04
"""The maximum difference between a subject's measured coverage and its sampled target."""
_MAX_COVERAGE_MARGIN = 0.015
"""Plans stay this far below the maximum coverage, which is a hard limit, because they are made on a coarse grid."""
_PLAN_COUNTS_BY_ROUND = (3, 12, 32)
"""The number of plans that each round samples for every subject that has no accepted plan yet."""
_MAX_PLAN_BATCH_SIZE = 256
_BOX_COVERAGE_ERROR = 0.25
"""The approximate error of using a box's occluded fraction as an estimate of its mask's."""
_MAX_HEIGHT_METERS = 100
_MIN_SCENE_SIDE = 300

type SubjectLabels = Iterable[Any] | Mapping[Any, float | None] | None
"""The labels to occlude, or a mapping from each to its height in meters. None selects every label."""


@dataclass(eq=False)
class _Subject:
    """An instance that was sampled to be occluded."""

    index: int
    """The instance's index in the frame."""
    obj: FrameObject
    height_meters: float
    scene: SceneStatistics | None
    """The statistics of the instance's box, or None without harmonization."""
    coverage_ranges: list[tuple[float, float]]
    """For each of the subject's pending occluders, the range of the cumulative coverage after it is pasted."""


class FramePaster:
    """Pastes occluders in front of the annotated instances of whole images, limiting each instance's occlusion.

    Pedestrians are pasted only if `class_ids` labels them. An unknown class in `class_ids` raises `InputError`.

    Args:
        paster: Supplies the occluder library, the placement settings and `realism`.
        subjects: The labels to occlude, or a mapping from each to its height in meters. None selects all.
        class_ids: The label that a pasted occluder gets as a new instance, by its class name. Others are unlabeled.
        excluded_classes: The names of classes that must not be pasted.
    """

    def __init__(
        self,
        paster: CropPaster,
        subjects: SubjectLabels,
        class_ids: Mapping[str, Hashable],
        excluded_classes: Iterable[str] = (),
    ) -> None:
        self.paster = paster
        self.height_by_label = parse_subject_heights(subjects)
        table = ClassTable(known=paster.library.classes)
        self.label_by_class = {}
        for key, label in class_ids.items():
            class_name = table.find_class_name(str(key))
            if class_name is None:
                raise InputError(f"`class_ids` has the unknown class {key!r}. {suggest_choice(str(key), table.known)}")
            self.label_by_class[class_name] = label
        # An unlabeled pedestrian is a false negative for a detector, and a bystander's mask is too coarse to label.
        self._excluded_classes = {BYSTANDER, *excluded_classes} | ({_PEDESTRIAN} - self.label_by_class.keys())

    @functools.cached_property
    def planner(self) -> Planner:
        """The sampler of occluders and positions, without the excluded classes. Raises `InputError` if none is left.

        It is lazy, since settings that are invalid for frames may suit crops.
        """
        return self.paster.planner.exclude_classes(self._excluded_classes)

    def paste(
        self, clip: Sequence[Frame], rng: np.random.Generator, p: float, identities: set[str] | None = None
    ) -> None:
        """Occlude each eligible instance of the middle frame of `clip` with probability `p`, in place.

        Every frame gets the same occluders at the same positions. Occluders that were cut from images of `identities`
        are not used. An occluder with no valid position is skipped. Raises `InputError` if the library has none to
        paste.
        """
        planner = self.planner.exclude_identities(identities) if identities else self.planner
        for frame in clip:
            for obj in frame.original_objects:
                obj.max_occlusion = planner.placement.coverage[1] if self._is_occludable(obj) else 0
        pending = self._sample_subjects(_get_middle_frame(clip), rng, p)
        while pending:
            subjects = pending
            for plan_count in _PLAN_COUNTS_BY_ROUND:
                batch_size = _MAX_PLAN_BATCH_SIZE // plan_count
                failed = []
                for start in range(0, len(subjects), batch_size):
                    failed += self._run_round(clip, subjects[start : start + batch_size], planner, rng, plan_count)
                subjects = failed
            for subject in pending:
                subject.coverage_ranges.pop(0)
            pending = [subject for subject in pending if subject.coverage_ranges]

    def _is_occludable(self, obj: FrameObject) -> bool:
        """Return whether `obj` has at least `min_subject_area` pixels, and sides of at least `MIN_IMAGE_SIDE`."""
        min_area = self.paster.planner.placement.min_subject_area
        return obj.area >= min_area and min(obj.visible_mask.shape) >= MIN_IMAGE_SIDE

    def _sample_subjects(self, frame: Frame, rng: np.random.Generator, p: float) -> list[_Subject]:
        """Select each eligible instance of `frame` with probability `p`, and return them nearest first.

        A near subject's occluders often cover the subjects behind it, while the reverse is rare. Crowds, small
        instances and labels outside `subjects` are not eligible. Each subject's `ground_row` is updated.
        """
        placement = self.paster.planner.placement
        min_occluders, max_occluders = placement.occluders
        subjects = []
        for index in np.flatnonzero(rng.random(len(frame.original_objects)) < p).tolist():
            obj = frame.original_objects[index]
            height = (
                SUBJECT_HEIGHT_METERS if self.height_by_label is None else self.height_by_label.get(obj.instance.label)
            )
            if height is None or obj.instance.is_crowd or not self._is_occludable(obj):
                continue
            frame.update_ground_row(obj)
            coverage_ranges = [placement.coverage]
            if max_occluders > 1:
                occluder_count = rng.integers(min_occluders, max_occluders + 1)
                coverages = np.linspace(0, rng.uniform(*placement.coverage), occluder_count + 1)[1:]
                coverage_ranges = [(coverage, coverage) for coverage in coverages]
            crop = frame.images[0][obj.amodal_region.window]
            scene = measure_scene(crop, frame.max_value) if self.paster.realism else None
            subjects.append(_Subject(index, obj, height, scene, coverage_ranges))
        return sorted(subjects, key=lambda subject: -subject.obj.ground_row)

    def _run_round(
        self,
        clip: Sequence[Frame],
        subjects: list[_Subject],
        planner: Planner,
        rng: np.random.Generator,
        plan_count: int,
    ) -> list[_Subject]:
        """Sample `plan_count` occluders and positions for each of `subjects`, and paste its first valid one on `clip`.

        `subjects` are the instances to occlude. Returns those for which none was valid.
        """
        frame = _get_middle_frame(clip)
        is_box_rule = planner.placement.rule == "box"
        indices = np.repeat([subject.index for subject in subjects], plan_count)
        ranges = np.array([subject.coverage_ranges[0] for subject in subjects], np.float32).repeat(plan_count, axis=0).T
        prior_coverages = np.repeat(
            [0 if is_box_rule else 1 - subject.obj.visible_fraction for subject in subjects], plan_count
        )
        remaining_ranges = np.minimum(ranges, planner.placement.coverage[1] - _MAX_COVERAGE_MARGIN) - prior_coverages
        densities = np.stack([_compute_visible_density(subject.obj) for subject in subjects], axis=-1)
        plans = planner.plan_for_boxes(
            rng,
            frame.boxes[:, indices],
            np.array([subject.height_meters for subject in subjects], np.float32).repeat(plan_count),
            np.maximum(remaining_ranges, 0.01, dtype=np.float32),
            densities.repeat(plan_count, axis=-1),
        )
        is_feasible = ~_detect_excess_occlusion(frame, planner, plans, indices)
        failed = []
        for subject, rows in zip(subjects, np.arange(len(plans)).reshape(-1, plan_count), strict=True):
            # This is read again because the previous subjects' occluders count toward this subject's coverage.
            prior_coverage = 0 if is_box_rule else 1 - subject.obj.visible_fraction
            totals = (Plan(*plans[rows].T).coverage / COVERAGE_UNIT + prior_coverage).clip(*subject.coverage_ranges[0])
            plans[rows, -1] = np.rint(totals * COVERAGE_UNIT)
            frame.drawn_coverage[subject.index] = totals[0]
            feasible_rows: np.ndarray = rows[is_feasible[rows]]
            feasible_plans = plans[feasible_rows].tolist()
            if not any(self._try_plan(clip, subject, Plan(*columns)) for columns in feasible_plans):
                failed.append(subject)
        return failed

    def _try_plan(self, clip: Sequence[Frame], subject: _Subject, plan: Plan[int]) -> bool:
        """Paste the occluder and position in `plan` on every frame of `clip` if valid, and return whether it was.

        It is valid if it occludes the planned fraction of `subject`, to within 0.04, and keeps every object within its
        `max_occlusion`. An occluder that gets a label must also stay visible enough to be recognized.
        """
        middle_frame = _get_middle_frame(clip)
        size = middle_frame.height, middle_frame.width
        library = self.paster.library
        placement = self.paster.planner.placement
        texture = library.get_texture(plan.cutout, plan.offset, plan.texture_height, plan.texture_width)
        patch = render_patch(texture, plan, *size, subject.scene)
        if patch is None:
            return False
        obj = subject.obj
        label = self.label_by_class.get(library.entries[plan.cutout].category)
        ground_row = max(plan.top + plan.height, obj.ground_row)
        candidates = {frame: frame.simulate_paste(patch, ground_row) for frame in clip}
        middle_candidate = candidates[middle_frame]
        if middle_candidate is None or not all(candidates.values()) or not middle_candidate.occluded_areas.get(obj):
            return False
        added_coverage = middle_candidate.occluded_areas[obj] / obj.area
        total_coverage = 1 - obj.visible_fraction + added_coverage
        target_coverage = plan.coverage / COVERAGE_UNIT
        low, high = subject.coverage_ranges[0]
        min_coverage = max(target_coverage - _COVERAGE_TOLERANCE, min(low, high - _COVERAGE_TOLERANCE))
        max_coverage = target_coverage + _COVERAGE_TOLERANCE
        if placement.rule == "hidden" and not min_coverage <= total_coverage <= max_coverage:
            return False
        if label is not None and not _is_recognizable(middle_candidate, placement.coverage[1]):
            return False

        color = harmonize_color(patch, plan, subject.scene) if subject.scene else patch.color
        paste = self.paster.describe_paste(plan, added_coverage, *size)._replace(subject=subject.index)
        for frame, candidate in candidates.items():
            assert candidate
            max_occlusion = 1 if label is None else _get_max_occlusion(candidate, placement.coverage[1])
            frame.paste(candidate, color, label, max_occlusion)
            frame.pastes.append(paste)
        middle_frame.drawn_coverage[subject.index] = target_coverage
        if len(subject.coverage_ranges) == 1:
            obj.max_occlusion = min(obj.max_occlusion, max_coverage)
        return True


def parse_subject_heights(
    subjects: SubjectLabels, default: float | None = SUBJECT_HEIGHT_METERS
) -> dict[Any, Any] | None:
    """Convert `subjects` to a mapping from each label to its height in meters, or to `default` if it has none.

    Returns None if `subjects` is None, which selects every label. Raises `InputError` for a height outside (0, 100].
    """
    if subjects is None:
        return None
    if isinstance(subjects, str | int):
        subjects = [subjects]
    labels = subjects.tolist() if hasattr(subjects, "tolist") else subjects
    height_by_label = labels if isinstance(labels, Mapping) else dict.fromkeys(labels)
    for label, height in height_by_label.items():
        if height is not None and not (isinstance(height, Real) and 0 < float(height) <= _MAX_HEIGHT_METERS):
            raise InputError(
                f"The heights in `subjects` must be in meters, in (0, {_MAX_HEIGHT_METERS}], "
                f"got {height!r} for {label!r}."
            )
    return {label: default if height is None else float(height) for label, height in height_by_label.items()}


def is_whole_scene(height: int, width: int) -> bool:
    """Return whether an image is likely a scene: at least 300 pixels a side, and not tall like a pedestrian crop."""
    return min(height, width) >= _MIN_SCENE_SIDE and not is_upright(height, width)


def _get_middle_frame(clip: Sequence[Frame]) -> Frame:
    return clip[len(clip) // 2]


def _get_max_occlusion(candidate: PasteCandidate, max_coverage: float) -> float:
    """Return the fraction of the labeled occluder `candidate` that other objects may cover, at most `max_coverage`.

    It leaves 400 pixels visible, so it is negative for a smaller occluder.
    """
    area = int(np.count_nonzero(candidate.amodal_region.mask))
    return min(max_coverage, 1 - _MIN_OCCLUDER_AREA / max(area, 1))


def _is_recognizable(candidate: PasteCandidate, max_coverage: float) -> bool:
    """Return whether `candidate` is large enough to be labeled, and is occluded by at most `max_coverage`."""
    area = np.count_nonzero(candidate.amodal_region.mask)
    occlusion_ratio = 1 - np.count_nonzero(candidate.visible_region.mask) / area
    has_min_side = min(compute_bounding_box(candidate.visible_region.mask)[2:]) >= MIN_IMAGE_SIDE
    return has_min_side and bool(occlusion_ratio <= _get_max_occlusion(candidate, max_coverage))


def _compute_visible_density(obj: FrameObject) -> np.ndarray:
    """Downsample the visible mask of `obj` to float32 of shape `GRID_SHAPE`, whose mean is the visible fraction."""
    cells = cv2.resize(obj.visible_mask * np.uint8(255), GRID_SHAPE[::-1], interpolation=cv2.INTER_AREA)
    return cells * np.float32(obj.visible_mask.size / (255 * obj.area))


def _detect_excess_occlusion(
    frame: Frame, planner: Planner, plans: np.ndarray, subject_indices: np.ndarray
) -> np.ndarray:
    """Estimate from boxes alone which plans would occlude another object of `frame` far beyond its `max_occlusion`.

    This avoids rendering most of the plans that would be rejected.

    Args:
        plans: int64 [N, columns of `Plan`].
        subject_indices: int [N]: the index in `frame` of each plan's subject.

    Returns:
        bool [N], true for the plans to skip.
    """
    plan = Plan(*plans.T)
    boxes = np.stack([plan.top, plan.left, plan.top + plan.height, plan.left + plan.width])
    attributes = [
        (obj.ground_row, bool(obj.instance.mask), obj.max_occlusion, obj.visible_fraction) for obj in frame.objects
    ]
    ground_rows, has_mask, max_occlusions, visible_fractions = np.array(attributes).T
    is_in_front = has_mask * ground_rows > np.maximum(boxes[2], ground_rows[subject_indices])[:, None]
    is_behind = has_intersection(boxes[..., None], frame.boxes[:, None]) & ~is_in_front & (max_occlusions < 1)
    is_behind[np.arange(len(plans)), subject_indices] = False
    plan_indices, object_indices = np.nonzero(is_behind)
    box_coverages = planner.estimate_box_coverage(plans[plan_indices], frame.boxes[:, object_indices])
    allowed_coverages = max_occlusions + visible_fractions - 1
    is_excessive = box_coverages > allowed_coverages[object_indices] + _BOX_COVERAGE_ERROR
    return np.isin(np.arange(len(plans)), plan_indices[is_excessive])
