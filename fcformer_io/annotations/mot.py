"""Read MOTChallenge's format: a text file of boxes by frame and track.

The dialects are the ground truth of MOT15 to MOT20, CVAT and VisDrone, trackers' output, and tables with a header.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcformer_io.annotations.mot_classes import MOT16, VISDRONE, TrackClasses, read_classes
from fcformer_io.annotations.mot_settings import SequenceSettings, read_settings
from fcformer_io.annotations.mot_table import UNTRACKED, Table, read_table
from fcformer_io.errors import InputError

__all__ = ["UNTRACKED", "Tracks", "normalize_confidences", "read_tracks"]

IGNORE_MARKER = -0.9999
"""A confidence that means "ignore" also in files where 0 does not. Scorers that drop rows below -1 keep it."""
_CONFIDENCE_POSITION = 7
_MOT16_COLUMN_COUNT = 9
_MOT16_PEDESTRIAN = 1
_VISDRONE_VISIBILITIES = (1.0, 0.75, 0.25)
"""The midpoint of each occlusion level: none, up to 50%, and over 50%."""


class Tracks(NamedTuple):
    """The N rows of a tracks file (a text table with one box per frame and track), as parallel arrays."""

    frames: np.ndarray
    """int64 [N], renumbered so that the first frame is 1."""
    ids: np.ndarray
    """int64 [N]: each box's track, or `UNTRACKED`."""
    boxes: np.ndarray
    """float64 [N, 4]: left, top, width and height in pixels, not clipped. NaN for a malformed row."""
    confidences: np.ndarray
    """float64 [N] in [0, 1]. 0 marks a box to be ignored."""
    visibilities: np.ndarray
    """float64 [N] in [0, 1]. NaN where the file gives none."""
    is_occluded: np.ndarray
    """bool [N]: CVAT's flag, which marks a box as occluded by an unknown fraction."""
    classes: TrackClasses
    line_numbers: np.ndarray
    """int64 [N], from 1."""
    first_frame: int
    """The number that the file uses for the first frame."""
    has_header: bool
    column_count: int
    ignore_marker: float
    """The confidence that would make a row of this file ignored."""


def read_tracks(file: Path, settings: SequenceSettings | None = None) -> Tracks:
    """Parse the tracks `file`, inferring its dialect. `settings` default to the `seqinfo.ini` of its directory.

    A malformed row is kept, with a NaN box. An unreadable file raises `InputError`. Confidences that are all 0 or not
    all in [0, 1] are replaced with 1. Frames are renumbered from 1. Without a header, a seventh column that looks like
    classes raises `InputError`.
    """
    settings = settings or read_settings(file.parent)
    table = read_table(file)
    frames = table.get_column("frame")
    ids = table.columns.get("id", np.full(len(frames), UNTRACKED))
    boxes = _read_boxes(table)
    is_valid = _is_int32(frames) & (frames >= 0) & _is_int32(ids) & np.isfinite(boxes).all(axis=1)
    is_valid &= ~table.has_extra_cells
    boxes[~is_valid] = np.nan
    track_ids = np.where(is_valid, ids, UNTRACKED).astype(np.int64)
    _check_seventh_column(table, track_ids, is_valid, file)
    first_frame = settings.first_frame
    if first_frame is None:
        first_frame = 0 if (frames[is_valid] == 0).any() else 1

    raw_confidences = np.where(is_valid, np.nan_to_num(table.get_column("confidence"), nan=1), 0)
    confidences = normalize_confidences(raw_confidences)
    is_zero_ignored = _is_confidence_column(raw_confidences)
    visibilities = _read_visibilities(table, confidences, is_valid)
    is_ground_truth = np.isfinite(visibilities).any() and _has_ground_truth_columns(table, confidences)
    classes = read_classes(table, track_ids, bool(is_ground_truth), file, settings)
    if classes.numbering == MOT16 and is_ground_truth:
        # The flag says whether a row counts in the pedestrian benchmark, so it is 0 for every other class.
        confidences[(classes.ids > _MOT16_PEDESTRIAN) & (raw_confidences != IGNORE_MARKER)] = 1
        is_zero_ignored = False

    is_occluded = np.zeros(len(frames), bool)
    known_visibilities = visibilities[np.isfinite(visibilities)]
    if classes.numbering == VISDRONE and (table.get_column("tenth") >= 0).any():
        is_level = [table.get_column("tenth") == level for level in range(len(_VISDRONE_VISIBILITIES))]
        visibilities = np.select(is_level, _VISDRONE_VISIBILITIES, np.nan)
    elif (known_visibilities == 1).all():  # a placeholder, as in DanceTrack
        visibilities = np.full(len(frames), np.nan)
    elif np.isin(known_visibilities, (0, 1)).all():  # CVAT writes 1 - occluded
        is_occluded = visibilities == 0
        visibilities = np.where(is_occluded, np.nan, visibilities)
    return Tracks(
        np.where(is_valid, frames - first_frame + 1, 1).astype(np.int64),
        track_ids,
        boxes,
        confidences,
        visibilities,
        is_occluded,
        classes,
        table.line_numbers,
        first_frame,
        table.has_header,
        table.column_count,
        0 if is_zero_ignored else IGNORE_MARKER,
    )


def normalize_confidences(values: np.ndarray) -> np.ndarray:
    """Return `values`, float64 [N], if they are confidences in [0, 1], and otherwise 1 for each.

    Some trackers write -1, 0 or a raw score in every row. `IGNORE_MARKER` always becomes 0.
    """
    is_marked = values == IGNORE_MARKER
    return np.where(is_marked, 0.0, values if _is_confidence_column(values[~is_marked]) else 1.0)


def _is_confidence_column(values: np.ndarray) -> bool:
    """Return whether `values`, float64 [N], are in [0, 1] and not all 0."""
    return bool(values.min(initial=0) >= 0 and 0 < values.max(initial=0) <= 1)


def _is_int32(numbers: np.ndarray) -> np.ndarray:
    """Return the bool mask of `numbers` that are integers with a magnitude below 2**31. NaN gives False."""
    return (np.abs(numbers) < 2**31) & (numbers == np.floor(numbers))


def _read_boxes(table: Table) -> np.ndarray:
    """Return the boxes of `table` as float64 [N, 4]: left, top, width and height, converted from corners if needed.

    A missing value, or one of 2**31 or more, is NaN.
    """
    has_size = {"width", "height"} <= table.columns.keys()
    names = ("left", "top", *(("width", "height") if has_size else ("right", "bottom")))
    boxes = np.column_stack([table.get_column(name) for name in names])
    boxes[np.abs(boxes) >= 2**31] = np.nan
    if not has_size:
        boxes[:, 2:] -= boxes[:, :2]
    return boxes


def _check_seventh_column(table: Table, track_ids: np.ndarray, is_valid: np.ndarray, file: Path) -> None:
    """Raise `InputError` if the seventh column of a headerless `table` seems to be a class instead of a confidence.

    It seems so if it is all text, or an integer that is constant within each track but differs between tracks. Only the
    rows where `is_valid`, bool [N], is true are examined. `file` is for the message.
    """
    if table.has_header or table.column_count < _CONFIDENCE_POSITION or not is_valid.any():
        return
    values = table.get_column("confidence")[is_valid]
    looks_like_class = np.isnan(values).all() and not any(table.class_cells)
    if _is_int32(values).all() and values.max() > max(values.min(), 1):
        pairs = np.unique(np.column_stack([track_ids[is_valid], values]), axis=0)
        looks_like_class = len(pairs) == len(np.unique(pairs[:, 0])) < len(values)
    if looks_like_class:
        raise InputError(
            f"The seventh column of {file} looks like a class, but is the confidence in MOTChallenge's format. "
            "Add a header that names the columns, such as `frame,id,left,top,width,height,class`."
        )


def _has_ground_truth_columns(table: Table, confidences: np.ndarray) -> bool:
    """Return whether `table` looks like MOT16's ground truth: `confidences` are all 0 or 1, and no class is 0."""
    return bool(np.isin(confidences, (0, 1)).all()) and {"0", "0.0"}.isdisjoint(table.class_cells)


def _read_visibilities(table: Table, confidences: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return each row's visible fraction, float64 [N] in [0, 1], or NaN where it is unknown.

    It is the `visibility` column or, in ground truth without a header, the ninth. All are NaN if most valid rows lack a
    value, or if any is above 1.
    """
    is_positional = table.column_count == _MOT16_COLUMN_COUNT and _has_ground_truth_columns(table, confidences)
    values = table.get_column("ninth" if is_positional and not table.has_header else "visibility")
    is_known = is_valid & (values >= 0)
    if 2 * is_known.sum() < is_valid.sum() or (values[is_known] > 1).any():
        return np.full(len(values), np.nan)
    return np.where(is_known, values, np.nan)
