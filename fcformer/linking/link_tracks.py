"""Assign identities to one video's boxes, given their features."""

import math
from typing import Any, NamedTuple

import numpy as np

from fcformer.linking.appearance import EmbeddedBoxes, Samples, fit_metric, limit_feature_size
from fcformer.linking.groups import mark_run_starts
from fcformer.linking.merging import UNLABELED, merge_segments
from fcformer.linking.segments import split_tracks
from fcformer.linking.tracklets import TrackedBoxes, compute_sample_weights, select_samples, sort_boxes
from fcformer.metrics.similarity import normalize_rows
from fcformer_io.annotations.mot import UNTRACKED, normalize_confidences
from fcformer_io.errors import InputError
from fcformer_io.logs import logger

MAX_STRICTNESS = 10
UNLINKED = -2
"""The label of a track that is neither split nor joined."""
MOTION_ONLY_REASON = (
    "too few tracks are visible together, or the features do not distinguish them, so they are joined by motion alone"
)
_MOTION_ONLY_STRICTNESS = 1.2
_CLASS_COLUMN = 7


class Assignment(NamedTuple):
    """The identities of one video's N `TrackedBoxes`."""

    identities: np.ndarray
    """int64 [N], from 0 in order of first appearance."""
    join_scores: np.ndarray
    """float64 [N]: at the first box of a segment that was merged with an earlier one, that merge's score; else NaN."""
    motion_only_classes: list[int]
    """The classes with several tracks for which appearance could not be calibrated."""


def link_tracks(rows: Any, features: Any, frame_rate: float, *, strictness: float = 0) -> np.ndarray:
    """Split tracks that change identity and join those of one identity, given a feature for each box of one video.

    Two boxes of one frame never get one identity. The result does not depend on row order or on the IDs' numbering.

    Args:
        rows: MOTChallenge rows, [N, 7 or more]: frame, track, left, top, width, height and confidence. An eighth
            column of integers is the class, and classes are never joined.
        features: [N, D], from any re-ID model.
        frame_rate: Frames per second.
        strictness: From -10 to 10. Above 0 there are fewer false joins and more missed ones; a step of 1 is one
            standard deviation of the similarity of different identities.

    Returns:
        Each row's identity, int64 [N], from 1 in order of first appearance. A row with the track -1 gets -1.
    """
    check_strictness(strictness)
    rows, features = _validate_arrays(rows, features, frame_rate)
    identities = np.full(len(rows), UNTRACKED)
    indices = np.flatnonzero(rows[:, 1] != UNTRACKED)
    if not len(indices):
        return identities
    rows = rows[indices]
    frames, tracks = rows[:, :2].astype(np.int64).T
    has_classes = rows.shape[1] > _CLASS_COLUMN and _is_integer(rows[:, _CLASS_COLUMN]).all()
    classes = rows[:, _CLASS_COLUMN].astype(np.int64) if has_classes else np.zeros_like(tracks)
    confidences = normalize_confidences(rows[:, 6]) * (rows[:, 4:6] > 0).all(axis=1)
    seconds = (frames - 1) / frame_rate
    boxes = sort_boxes(TrackedBoxes(indices, frames, seconds, tracks, classes, rows[:, 2:6], confidences))
    samples = select_samples(boxes)
    sample_features = limit_feature_size(features[boxes.rows[samples]].astype(np.float32))
    if not np.isfinite(sample_features).all():
        raise InputError("`features` must be finite numbers, but has NaN or infinity.")
    embedded = EmbeddedBoxes(samples, normalize_rows(sample_features), compute_sample_weights(boxes, samples))
    assignment = assign_identities(boxes, embedded, strictness, np.full(boxes.tracks[-1] + 1, UNLABELED))
    for class_id in assignment.motion_only_classes:
        logger.warning(f"In {f'class {class_id} of ' if class_id > 0 else ''}`rows`, {MOTION_ONLY_REASON}.")
    identities[boxes.rows] = assignment.identities + 1
    return identities


def assign_identities(
    boxes: TrackedBoxes, embedded: EmbeddedBoxes, strictness: float, track_labels: np.ndarray
) -> Assignment:
    """Split and merge the tracks of each class in `boxes`.

    Args:
        strictness: As in `link_tracks`.
        track_labels: int64 [T]: each track's known identity, from 0; or `UNLABELED`; or `UNLINKED`, if none of its
            boxes is in `embedded`.
    """
    labels = boxes.tracks.searchsorted(boxes.tracks)  # a label is the index of one of its boxes
    join_scores = np.full(len(boxes.rows), np.nan)
    motion_only_classes = []
    is_linked = (track_labels != UNLINKED)[boxes.tracks]
    for class_id in np.unique(boxes.classes[is_linked]).tolist():
        indices = np.flatnonzero(is_linked & (boxes.classes == class_id))
        class_boxes = boxes.take(indices) if len(indices) < len(labels) else boxes
        sample_indices, samples = select_class_samples(boxes, embedded, class_id)
        metric = fit_metric([samples])
        if metric and not metric.is_discriminative:
            metric = None
        if metric is None and len(np.unique(samples.tracks)) > 1:
            motion_only_classes.append(class_id)
        sample_indices = indices.searchsorted(sample_indices)
        box_segments, segments = split_tracks(class_boxes, sample_indices, samples, metric, track_labels)
        clustering = merge_segments(segments, metric, strictness + (0 if metric else _MOTION_ONLY_STRICTNESS))
        first_indices = indices[mark_run_starts(box_segments)]
        labels[indices] = first_indices[clustering.labels][box_segments]
        join_scores[first_indices] = clustering.join_scores
    frame_order = boxes.frames.argsort(kind="stable")
    used_labels, first_positions = np.unique(labels[frame_order], return_index=True)
    identities = first_positions.argsort().argsort()[used_labels.searchsorted(labels)]
    return Assignment(identities, join_scores, motion_only_classes)


def select_class_samples(boxes: TrackedBoxes, embedded: EmbeddedBoxes, class_id: int) -> tuple[np.ndarray, Samples]:
    """Return the indices in `boxes`, int64 [S], and the samples of the `embedded` boxes of one class."""
    is_selected = boxes.classes[embedded.indices] == class_id
    indices, features, weights = embedded if is_selected.all() else (column[is_selected] for column in embedded)
    return indices, Samples(features, weights, boxes.seconds[indices], boxes.tracks[indices])


def check_strictness(strictness: float) -> None:
    """Raise `InputError` unless `strictness` is from -10 to 10."""
    if not abs(strictness) <= MAX_STRICTNESS:
        raise InputError(f"`strictness` must be from {-MAX_STRICTNESS} to {MAX_STRICTNESS}, not {strictness}.")


def _validate_arrays(rows: Any, features: Any, frame_rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Return `rows` as float64 [N, 7 or more] and `features` as [N, D]. Raise `InputError` if one is invalid."""
    if not 0 < frame_rate < math.inf:
        raise InputError(f"`frame_rate` must be a positive number of frames per second, not {frame_rate}.")
    try:
        rows = np.asarray(rows, np.float64)
        features = np.asarray(features.detach().float().cpu() if hasattr(features, "detach") else features)
    except (TypeError, ValueError) as error:
        raise InputError(f"`rows` and `features` must be arrays of numbers: {error}") from error
    if rows.shape[:1] == features.shape[:1] == (0,):
        return np.zeros((0, _CLASS_COLUMN)), features
    if rows.ndim != 2 or rows.shape[1] < _CLASS_COLUMN:
        raise InputError(
            "`rows` must be [N, 7 or more]: frame, track, left, top, width, height and confidence. "
            f"Its shape is {rows.shape}."
        )
    if features.ndim != 2 or len(features) != len(rows) or not features.size or features.dtype.kind not in "fiu":
        raise InputError(f"`features` must be numbers [{len(rows)}, D], but is {features.dtype} {features.shape}.")
    is_valid = _is_integer(rows[:, :2]).all(axis=1) & (np.abs(rows[:, 2:_CLASS_COLUMN]) < 2**31).all(axis=1)
    if not is_valid.all():
        index = is_valid.argmin()
        raise InputError(
            f"`rows[{index}]` must have an integer frame and track, and a finite box and confidence, "
            f"but is {rows[index, :_CLASS_COLUMN].tolist()}."
        )
    return rows, features


def _is_integer(numbers: np.ndarray) -> np.ndarray:
    """Return the bool mask of `numbers` that are integers which float64 holds exactly. NaN gives False."""
    return (np.abs(numbers) < 2**53) & (numbers == np.floor(numbers))
