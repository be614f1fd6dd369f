"""Put a tracker's boxes in a canonical order, split them at gaps, and choose those to embed."""

from typing import NamedTuple

import numpy as np

from fcformer.linking.groups import find_runs, iter_equal_pairs, mark_run_starts

MAX_GAP_SECONDS = 0.15
"""A tracker that lost its target for longer may have resumed on another one."""
SAMPLES_PER_SECOND = 6
MAX_SAMPLE_COUNT = 150_000
"""With more boxes to embed, the rate falls toward `_MIN_SAMPLES_PER_SECOND`."""
_MIN_SAMPLES_PER_SECOND = 1
_MIN_WEIGHT = 1e-3


class TrackedBoxes(NamedTuple):
    """The N boxes of one video, sorted by track and frame. Tracks are numbered from 0 in order of appearance."""

    rows: np.ndarray
    """int64 [N]: each box's index in the input."""
    frames: np.ndarray
    """int64 [N]."""
    seconds: np.ndarray
    """float64 [N]."""
    tracks: np.ndarray
    """int64 [N]. A track has one class, and at most one box in a frame."""
    classes: np.ndarray
    """int64 [N]."""
    boxes: np.ndarray
    """float64 [N, 4]: left, top, width and height in pixels."""
    confidences: np.ndarray
    """float64 [N] in [0, 1]. A box with 0 is never embedded, and occludes no other."""

    def take(self, indices: np.ndarray) -> "TrackedBoxes":
        """Return the boxes at `indices`, int64 [n] or bool [N]."""
        return TrackedBoxes(*(column[indices] for column in self))

    @property
    def frame_interval(self) -> float:
        """The median time in seconds between a track's consecutive boxes. It is 0 if no track has two."""
        intervals = np.diff(self.seconds)[np.diff(self.tracks) == 0]
        return float(np.median(intervals)) if len(intervals) else 0.0

    def mark_tracklet_starts(self) -> np.ndarray:
        """Return bool [N]: whether each box is the first of its track, or follows a gap in it."""
        is_start = mark_run_starts(self.tracks)
        is_start[1:] |= np.diff(self.seconds) > max(MAX_GAP_SECONDS, 1.5 * self.frame_interval)
        return is_start


def sort_boxes(unsorted: TrackedBoxes) -> TrackedBoxes:
    """Sort and renumber boxes that have any order and any track IDs, so that the result depends on neither.

    An ID with several classes becomes one track per class. If a track has several boxes in a frame, the most confident
    one stays, and each of the others becomes a track of its own.
    """
    order = np.lexsort((unsorted.frames, unsorted.tracks, unsorted.classes))
    is_first = mark_run_starts(unsorted.classes[order], unsorted.tracks[order], unsorted.frames[order])
    if not is_first.all():
        order = order[np.lexsort((*unsorted.boxes[order].T, -unsorted.confidences[order], is_first.cumsum()))]
    tracks = mark_run_starts(unsorted.classes[order], unsorted.tracks[order]).cumsum() - 1
    tracks[~is_first] = tracks.max(initial=0) + 1 + np.arange((~is_first).sum())
    _, first_indices, box_counts = np.unique(tracks, return_index=True, return_counts=True)
    first_rows = order[first_indices]
    position_sums = np.bincount(tracks, unsorted.boxes.sum(axis=1)[order])
    sort_keys = (position_sums, box_counts, unsorted.classes[first_rows], *unsorted.boxes[first_rows].T[::-1])
    track_ranks = np.lexsort((*sort_keys, unsorted.frames[first_rows])).argsort()
    tracks = track_ranks[tracks]
    track_order = tracks.argsort(kind="stable")
    return unsorted.take(order[track_order])._replace(tracks=tracks[track_order])


def select_samples(boxes: TrackedBoxes) -> np.ndarray:
    """Return the increasing indices, int64 [S], of the `boxes` to embed.

    They are whole frames at `SAMPLES_PER_SECOND`, so that other frames need no decoding, and one box of each tracklet
    that those frames miss.
    """
    is_usable = boxes.confidences > 0
    box_seconds = max(is_usable.sum() * boxes.frame_interval, 1)
    rate = np.clip(MAX_SAMPLE_COUNT / box_seconds, _MIN_SAMPLES_PER_SECOND, SAMPLES_PER_SECOND)
    frames, first_indices = np.unique(boxes.frames, return_index=True)
    periods = np.floor(boxes.seconds[first_indices] * rate + 1e-6)
    is_sample = is_usable & np.isin(boxes.frames, frames[mark_run_starts(periods)])
    tracklets = boxes.mark_tracklet_starts().cumsum()
    missed_indices = np.flatnonzero(is_usable & ~np.isin(tracklets, tracklets[is_sample]))
    first_positions, last_positions = find_runs(mark_run_starts(tracklets[missed_indices]))
    is_sample[missed_indices[(first_positions + last_positions) // 2]] = True
    return np.flatnonzero(is_sample)


def compute_sample_weights(boxes: TrackedBoxes, samples: np.ndarray) -> np.ndarray:
    """Return the weight, float64 [S] in (0, 1], of the boxes at the indices `samples`: (visibility x confidence)^2.

    Visibility is 1 minus the largest fraction of the box that one nearer box covers. The nearer box is the one with the
    lower bottom edge.
    """
    occluders = np.flatnonzero((boxes.confidences > 0) & np.isin(boxes.frames, boxes.frames[samples]))
    covered_areas = np.zeros(len(samples))
    for positions, occluder_positions in iter_equal_pairs(boxes.frames[samples], boxes.frames[occluders]):
        back = boxes.boxes[samples[positions]]
        front = boxes.boxes[occluders[occluder_positions]]
        is_nearer = front[:, 1] + front[:, 3] > back[:, 1] + back[:, 3]
        np.maximum.at(covered_areas, positions, is_nearer * compute_intersection_areas(back, front))
    visibilities = 1 - covered_areas / boxes.boxes[samples, 2:].prod(axis=1)
    return np.maximum((visibilities * boxes.confidences[samples]) ** 2, _MIN_WEIGHT)


def compute_intersection_areas(boxes: np.ndarray, other_boxes: np.ndarray) -> np.ndarray:
    """Return the area, [N], that each of `boxes` shares with its row of `other_boxes`: [N, 4] of left, top and size."""
    starts = np.maximum(boxes[:, :2], other_boxes[:, :2])
    ends = np.minimum(boxes[:, :2] + boxes[:, 2:], other_boxes[:, :2] + other_boxes[:, 2:])
    sides = np.maximum(ends - starts, 0)
    return sides[:, 0] * sides[:, 1]
