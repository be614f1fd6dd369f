"""Score tracks against ground truth by IDF1 and identity switches, with TrackEval's conventions."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_array, eye_array, hstack
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from fcformer.linking.groups import find_runs, iter_equal_pairs, mark_run_starts
from fcformer.linking.tracklets import compute_intersection_areas
from fcformer_io.annotations.mot import UNTRACKED, read_tracks
from fcformer_io.annotations.mot_classes import MOT16
from fcformer_io.annotations.mot_settings import SequenceSettings
from fcformer_io.errors import InputError

_MIN_IOU = 0.5
_MOT16_PEDESTRIAN = 1
_MOT16_DISTRACTORS = (2, 7, 8, 12)
"""A person on a vehicle, a static person, a distractor and a reflection."""
_CONTINUITY_BONUS = 1000
"""It makes a match of the previous frame outweigh any difference in IoU."""


class Truth(NamedTuple):
    """The G boxes of a ground truth file."""

    frames: np.ndarray
    """int64 [G], from 1."""
    ids: np.ndarray
    """int64 [G]."""
    boxes: np.ndarray
    """float64 [G, 4]: left, top, width and height in pixels."""
    is_target: np.ndarray
    """bool [G]: whether a tracker is expected to find the box."""
    is_distractor: np.ndarray
    """bool [G]: whether a tracker's box on it is left out of the scores."""


def read_truth(file: Path, settings: SequenceSettings, frame_offset: int = 0) -> Truth:
    """Read the ground truth `file`. With MOT16's classes only pedestrians are targets, and otherwise all classes.

    `frame_offset` is added to its frames. Raise `InputError` if it is unreadable or has no target.
    """
    if not file.is_file():
        raise InputError(f"There is no ground truth file {file}.")
    # The class numbering in `settings` is the tracker's, and so is a numbering of frames from 0.
    tracks = read_tracks(file, settings._replace(class_names=None, first_frame=settings.first_frame or None))
    tracks = tracks._replace(frames=tracks.frames + frame_offset)
    is_valid = tracks.ids != UNTRACKED
    is_target = tracks.confidences > 0
    is_distractor = np.zeros_like(is_target)
    if tracks.classes.numbering == MOT16:
        is_target &= tracks.classes.ids == _MOT16_PEDESTRIAN
        is_distractor = np.isin(tracks.classes.ids, _MOT16_DISTRACTORS)
    if not (is_valid & is_target).any():
        raise InputError(f"The ground truth {file} has no row with a track ID and a confidence above 0.")
    return Truth(*(column[is_valid] for column in (tracks.frames, tracks.ids, tracks.boxes, is_target, is_distractor)))


def score_tracks(frames: np.ndarray, ids: np.ndarray, boxes: np.ndarray, truth: Truth) -> dict[str, float]:
    """Return "IDF1" in percent and the number of identity "switches" of a tracker's boxes, at an IoU of 0.5.

    `frames` and `ids` are int64 [N], and `boxes` float64 [N, 4] of left, top, width and height. Classes are ignored.
    """
    rows, truth_rows, ious = _find_overlaps(frames, boxes, truth)
    is_scored = np.ones(len(frames), bool)
    if truth.is_distractor.any():
        for frame_pairs in _split_by_frame(frames[rows]):
            matches = frame_pairs[_match(rows[frame_pairs], truth_rows[frame_pairs], ious[frame_pairs])]
            is_scored[rows[matches]] = ~truth.is_distractor[truth_rows[matches]]
    is_kept = is_scored[rows] & truth.is_target[truth_rows]
    pair_frames = frames[rows[is_kept]]
    pair_ids = np.unique(ids[rows[is_kept]], return_inverse=True)[1]
    pair_truth_ids = np.unique(truth.ids[truth_rows[is_kept]], return_inverse=True)[1]
    # TrackEval keeps the previous matches through a frame in which either side has no box.
    shared_frames = np.intersect1d(frames[is_scored], truth.frames[truth.is_target])
    switch_count = _count_switches(shared_frames.searchsorted(pair_frames), pair_ids, pair_truth_ids, ious[is_kept])
    box_count = int(is_scored.sum() + truth.is_target.sum())
    return {"IDF1": 200 * _count_identity_matches(pair_ids, pair_truth_ids) / box_count, "switches": switch_count}


def _find_overlaps(frames: np.ndarray, boxes: np.ndarray, truth: Truth) -> list[np.ndarray]:
    """Return the row, the row of `truth` and the IoU, each [M], of the pairs with an IoU of at least 0.5, by frame."""
    order = frames.argsort(kind="stable")
    blocks = []
    for positions, truth_rows in iter_equal_pairs(frames[order], truth.frames):
        rows = order[positions]
        intersections = compute_intersection_areas(boxes[rows], truth.boxes[truth_rows])
        unions = boxes[rows, 2:].prod(axis=1) + truth.boxes[truth_rows, 2:].prod(axis=1) - intersections
        ious = intersections / np.maximum(unions, 1e-12)
        is_match = ious >= _MIN_IOU - 1e-12
        blocks.append((rows[is_match], truth_rows[is_match], ious[is_match]))
    return [np.concatenate(column) for column in zip(*blocks, strict=True)]


def _split_by_frame(frames: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each run of equal `frames`, int64 [M]."""
    return [np.arange(first, last + 1) for first, last in zip(*find_runs(mark_run_starts(frames)), strict=True)]


def _match(left: np.ndarray, right: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the indices of the edges (`left[i]`, `right[i]`) in a one-to-one matching of maximum total `scores`."""
    row_indices = np.unique(left, return_inverse=True)[1]
    column_indices = np.unique(right, return_inverse=True)[1]
    edges = np.full((row_indices.max() + 1, column_indices.max() + 1), -1)
    edges[row_indices, column_indices] = np.arange(len(scores))
    matches = edges[linear_sum_assignment(np.where(edges >= 0, scores[edges], 0), maximize=True)]
    return matches[matches >= 0]


def _count_switches(frames: np.ndarray, ids: np.ndarray, truth_ids: np.ndarray, ious: np.ndarray) -> int:
    """Count how often a true track is matched to another ID than before. The M overlapping pairs are by frame."""
    last_ids = np.full(len(truth_ids), -1)
    last_frames = np.full(len(truth_ids), -2)
    switch_count = 0
    for pairs in _split_by_frame(frames):
        targets = truth_ids[pairs]
        is_continued = (last_ids[targets] == ids[pairs]) & (last_frames[targets] == frames[pairs] - 1)
        matches = pairs[_match(ids[pairs], targets, ious[pairs] + _CONTINUITY_BONUS * is_continued)]
        targets = truth_ids[matches]
        switch_count += int(((last_ids[targets] >= 0) & (last_ids[targets] != ids[matches])).sum())
        last_ids[targets] = ids[matches]
        last_frames[targets] = frames[matches]
    return switch_count


def _count_identity_matches(ids: np.ndarray, truth_ids: np.ndarray) -> int:
    """Return the most pairs, of (`ids[i]`, `truth_ids[i]`), that a one-to-one mapping of the IDs can agree with."""
    if not len(ids):
        return 0
    counts = coo_array((np.ones(len(ids)), (truth_ids, ids))).tocsr()
    # The solver matches every row, so each gets a column of its own that adds almost nothing.
    padded = hstack([counts, eye_array(counts.shape[0]) * 0.1 / counts.shape[0]], format="csr")
    return round(padded[min_weight_full_bipartite_matching(padded, maximize=True)].sum())
