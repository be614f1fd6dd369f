"""Fill short gaps in an identity's boxes."""

from typing import NamedTuple

import numpy as np

from fcformer.linking.groups import expand_ranges
from fcformer.linking.motion import mark_exits
from fcformer.linking.tracklets import TrackedBoxes

MAX_GAP_SECONDS = 3.0
_MAX_ROWS_PER_BOX = 0.7
"""The limit on a gap's new rows, for each confident box within the gap's duration before and after it."""
_VELOCITY_SECONDS = 1.0
_EPSILON_SECONDS = 1e-6


class InterpolatedBoxes(NamedTuple):
    """M boxes in frames where the tracker has none for their identity."""

    previous_indices: np.ndarray
    """int64 [M]: the index of the identity's last box before the gap."""
    frames: np.ndarray
    """int64 [M]."""
    boxes: np.ndarray
    """float64 [M, 4]: left, top, width and height in pixels."""


def interpolate_gaps(
    boxes: TrackedBoxes, identities: np.ndarray, is_used: np.ndarray, frame_size: tuple[int, int]
) -> InterpolatedBoxes:
    """Interpolate linearly through gaps of at most `MAX_GAP_SECONDS` in the `identities`, int64 [N], of `boxes`.

    A gap is filled only if `is_used`, bool [N], is true for the boxes on both sides, the identity is tracked well
    around it, and it does not leave the frame, whose `frame_size` is its width and height. If the tracker ran on only
    every k-th frame, only those frames are filled.
    """
    order = np.lexsort((boxes.frames, identities))
    step = max(1, np.gcd.reduce(np.diff(np.unique(boxes.frames))))
    is_gap = (np.diff(identities[order]) == 0) & (np.diff(boxes.frames[order]) > step)
    is_gap &= is_used[order[:-1]] & is_used[order[1:]]
    gaps = np.flatnonzero(is_gap & (np.diff(boxes.seconds[order]) <= MAX_GAP_SECONDS))
    step_counts = (boxes.frames[order[gaps + 1]] - boxes.frames[order[gaps]]) // step
    if len(gaps):
        # Shifted so that no window spans two identities.
        times = (boxes.seconds + identities * (np.ptp(boxes.seconds) + 2 * MAX_GAP_SECONDS))[order]
        is_filled = step_counts - 1 <= _MAX_ROWS_PER_BOX * _count_nearby_boxes(boxes.confidences[order], times, gaps)
        for positions, duration in ((gaps, -_VELOCITY_SECONDS), (gaps + 1, _VELOCITY_SECONDS)):
            limits = _find_window_limits(times, positions, duration)
            near, far = (boxes.boxes[order[indices]] for indices in (positions, limits))
            offsets = near[:, :2] - far[:, :2] + (near[:, 2:] - far[:, 2:]) / 2
            is_filled &= ~mark_exits(near, offsets / _VELOCITY_SECONDS, np.array([(0, 0), frame_size]))
        gaps = gaps[is_filled]
        step_counts = step_counts[is_filled]
    gap_indices, steps = expand_ranges(np.ones_like(step_counts), step_counts)
    before = order[gaps][gap_indices]
    after = order[gaps + 1][gap_indices]
    fractions = (steps / step_counts[gap_indices])[:, None]
    new_boxes = boxes.boxes[before] + fractions * (boxes.boxes[after] - boxes.boxes[before])
    return InterpolatedBoxes(before, boxes.frames[before] + steps * step, new_boxes)


def _count_nearby_boxes(confidences: np.ndarray, times: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Count the boxes that are within a gap's duration of it, for the gap after each index in `gaps`, int64 [G].

    A box with less than the median of `confidences` [N] counts less. `times` [N] are sorted. Few such boxes are
    usually false detections, or parts of an object, and so is a box between them.
    """
    weights = (confidences / np.median(confidences[confidences > 0])).clip(max=1) ** 2
    sums = np.append(0, weights.cumsum())
    durations = times[gaps + 1] - times[gaps]
    return (
        sums[_find_window_limits(times, gaps + 1, durations) + 1] - sums[_find_window_limits(times, gaps, -durations)]
    )


def _find_window_limits(times: np.ndarray, indices: np.ndarray, durations: np.ndarray | float) -> np.ndarray:
    """Return the farthest index in the sorted `times` that is less than `durations` from each of `indices`, int64 [G].

    A negative duration searches backward.
    """
    limits = times[indices] + durations - np.sign(durations) * _EPSILON_SECONDS
    return times.searchsorted(limits) - (np.sign(durations) > 0)
