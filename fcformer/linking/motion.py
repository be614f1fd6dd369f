"""How well one segment of a track continues another in space and time."""

from typing import NamedTuple

import numpy as np

from fcformer.linking.groups import expand_ranges, find_runs, mark_run_starts
from fcformer.linking.tracklets import TrackedBoxes

_VELOCITY_SECONDS = 1.0
"""The duration at each end of a segment to which a constant velocity is fitted."""
_VELOCITY_PRIOR = 0.01
"""In square seconds. It shrinks the velocity of a segment with few boxes toward 0."""
_SIZE_WEIGHT = 0.7
_TURN_SECONDS = 0.15
"""A change of velocity counts like the position error that it causes in this time."""
_DECAY_SECONDS = 4.5
# Lengths below are in box heights, and speeds in box heights per second.
_POSITION_ERROR = 0.25
_VELOCITY_ERROR = 0.2
"""The expected error of a velocity, at a speed of up to 1. Above that it grows in proportion."""
_MAX_JUMP = 0.65
_MAX_SPEED = 1.6
_BORDER_MARGIN = 0.5
_MIN_EXIT_SPEED = 0.1
"""This and `_BORDER_MARGIN` are in box widths along x, and in box heights along y."""


class Endpoints(NamedTuple):
    """The first or the last state of each of P segments."""

    seconds: np.ndarray
    """float64 [P]."""
    centers: np.ndarray
    """float64 [P, 2]: x and y in pixels."""
    velocities: np.ndarray
    """float64 [P, 2], in pixels per second."""
    heights: np.ndarray
    """float64 [P], in pixels."""
    crosses_border: np.ndarray
    """bool [P]: whether a first state enters the scene, or a last state leaves it."""

    def take(self, indices: np.ndarray) -> "Endpoints":
        """Return the endpoints at `indices`."""
        return Endpoints(*(column[indices] for column in self))

    def move_to_times(self, seconds: np.ndarray) -> "Endpoints":
        """Return the endpoints moved at their velocities to the times `seconds`, float64 [P]."""
        durations = seconds - self.seconds
        return self._replace(seconds=seconds, centers=self.centers + self.velocities * durations[:, None])


def fit_endpoints(boxes: TrackedBoxes, is_start: np.ndarray) -> tuple[Endpoints, Endpoints]:
    """Return the first and the last state of the segments of `boxes` that begin where `is_start`, bool [N].

    Boxes with a confidence of 0 extend their segment in time, but are not fitted unless it has no others.
    """
    first_seconds, last_seconds = (boxes.seconds[indices] for indices in find_runs(is_start))
    box_count = 1 + max(1, round(_VELOCITY_SECONDS / (boxes.frame_interval or 1)))
    is_fitted = boxes.confidences > 0
    if not is_fitted.all():
        segments = is_start.cumsum()
        is_fitted |= ~np.isin(segments, segments[is_fitted])
        boxes = boxes.take(is_fitted)
        is_start = mark_run_starts(segments[is_fitted])
    first_indices, last_indices = find_runs(is_start)
    # The scene is the extent of the boxes, since `link_tracks` has no frame size.
    scene = np.array([boxes.boxes[:, :2].min(axis=0), (boxes.boxes[:, :2] + boxes.boxes[:, 2:]).max(axis=0)])
    starts = _fit_lines(boxes, first_indices, np.minimum(last_indices, first_indices + box_count - 1), scene, -1)
    ends = _fit_lines(boxes, last_indices, np.maximum(first_indices, last_indices - box_count + 1), scene, 1)
    return starts.move_to_times(first_seconds), ends.move_to_times(last_seconds)


def mark_exits(boxes: np.ndarray, velocities: np.ndarray, scene: np.ndarray) -> np.ndarray:
    """Return bool [M]: whether each box is near an edge of `scene`, and moves toward that edge.

    Args:
        boxes: [M, 4]: left, top, width and height in pixels.
        velocities: [M, 2], in pixels per second. Negate them to find entries.
        scene: [2, 2]: the top left and the bottom right corner.
    """
    corners, sizes = np.hsplit(boxes, 2)
    distances = np.where(velocities < 0, corners - scene[0], scene[1] - corners - sizes)
    return ((distances < _BORDER_MARGIN * sizes) & (np.abs(velocities) > _MIN_EXIT_SPEED * sizes)).any(axis=1)


def score_transitions(ends: Endpoints, starts: Endpoints) -> np.ndarray:
    """Return float64 [M]: how well each of `starts` continues its row of `ends`.

    A score is 1 for an exact continuation without a gap, and tends to 0 with the error and the gap. It is -inf if the
    two overlap in time, or are too far apart for their gap.
    """
    gaps = starts.seconds - ends.seconds
    durations = gaps.clip(min=0)
    heights = np.maximum(starts.heights, ends.heights)
    offsets = starts.centers - ends.centers
    velocities = (starts.velocities + ends.velocities) / 2
    distances = np.hypot(*offsets.T) / heights
    start_errors, end_errors, mean_errors = (
        np.hypot(*(offsets - velocity * durations[:, None]).T) / heights
        for velocity in (starts.velocities, ends.velocities, velocities)
    )
    is_possible = (gaps > 0) & (np.minimum(distances, mean_errors) < _MAX_JUMP + _MAX_SPEED * durations)
    # Each side must predict the other: the mean of two opposite velocities would fit any exit and entry at one point.
    errors = (start_errors + end_errors) / 2
    errors += _SIZE_WEIGHT * np.abs(np.log(starts.heights / ends.heights))
    errors += _TURN_SECONDS * np.hypot(*(starts.velocities - ends.velocities).T) / heights
    tolerances = _POSITION_ERROR + _VELOCITY_ERROR * durations * np.maximum(np.hypot(*velocities.T) / heights, 1)
    scores = np.exp(-errors / tolerances - durations / _DECAY_SECONDS)
    return np.where(is_possible, scores, -np.inf)


def _fit_lines(boxes: TrackedBoxes, anchors: np.ndarray, limits: np.ndarray, scene: np.ndarray, sign: int) -> Endpoints:
    """Fit a constant velocity to the `boxes` from each index in `anchors` to that in `limits`, inclusive.

    Return the states at `anchors`. `sign` is 1 if they are last states and -1 if first. `scene` is as in
    `mark_exits`.
    """
    starts = np.minimum(anchors, limits)
    stops = np.maximum(anchors, limits) + 1
    ranges, indices = expand_ranges(starts, stops)
    counts = stops - starts
    offsets = counts.cumsum() - counts
    centers = boxes.boxes[indices, :2] + boxes.boxes[indices, 2:] / 2
    times = boxes.seconds[indices] - (np.add.reduceat(boxes.seconds[indices], offsets) / counts)[ranges]
    variances = np.add.reduceat(times**2, offsets) / counts + _VELOCITY_PRIOR
    velocities = np.add.reduceat(times[:, None] * centers, offsets) / (counts * variances)[:, None]
    heights = np.add.reduceat(boxes.boxes[indices, 3], offsets) / counts
    anchor_centers = boxes.boxes[anchors, :2] + boxes.boxes[anchors, 2:] / 2
    crosses_border = mark_exits(boxes.boxes[anchors], sign * velocities, scene)
    return Endpoints(boxes.seconds[anchors], anchor_centers, velocities, heights.clip(min=1), crosses_border)
