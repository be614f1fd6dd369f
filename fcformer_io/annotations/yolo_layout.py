"""Infers the column layout of a YOLO data set from all of its rows.

Ultralytics writes a row as the class; a box, a polygon or four corners; any keypoints; the confidence, with
`save_conf`; and the track ID, in the frames that have tracks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fcformer_io.annotations.yolo_config import Task, YoloConfig
from fcformer_io.errors import InputError

BOX_COLUMNS = 4
_CORNER_COLUMNS = 8
_MAX_COORDINATE = 2
"""The exclusive limit of a normalized coordinate, which may exceed 1 slightly. A larger value is in pixels."""
_MIN_INSIDE_FRACTION = 0.8
_BOX_MARGIN = 0.02
_PARALLELOGRAM_TOLERANCE = 0.1


class RowSummary(NamedTuple):
    """The length and last column of a YOLO label row, which determine the column layouts that it can have."""

    value_count: int
    """The number of columns after the class."""
    ends_with_id: bool
    """Whether the last column could be a track ID."""
    ends_with_fraction: bool
    """Whether the last column could be a coordinate or a confidence."""


class YoloLayout(NamedTuple):
    """The columns of a YOLO data set's rows: the kind of shape, any confidence, and (keypoints, values of each)."""

    task: Task
    has_confidence: bool
    keypoint_shape: tuple[int, int] = (0, 2)

    def count_coordinates(self, row: RowSummary) -> int | None:
        """Return how many columns of `row` hold its shape and keypoints, or None if it does not fit this layout."""
        count = row.value_count - self.has_confidence
        if self.task == "pose":
            expected = BOX_COLUMNS + self.keypoint_shape[0] * self.keypoint_shape[1]
        else:
            expected = _CORNER_COLUMNS if self.task == "obb" else max(count // 2 * 2, BOX_COLUMNS)
        if count == expected + 1:
            return expected if row.ends_with_id else None
        ends_with_flag = self.keypoint_shape[1] == 3 and not self.has_confidence
        return expected if count == expected and (row.ends_with_fraction or ends_with_flag) else None

    def describe(self) -> str:
        """Return the expected columns as a phrase for an error message."""
        shapes = {"obb": "4 corners", "pose": f"a box and kpt_shape={list(self.keypoint_shape)} keypoints"}
        confidence = ", a confidence" if self.has_confidence else ""
        shape = shapes.get(self.task, "a box or a polygon")
        return f"a class, {shape} as numbers normalized to [0, 1]{confidence}, and optionally a track ID"


def summarize_row(line: str) -> RowSummary:
    """Count the values after the class in the YOLO row `line`, and classify the last one."""
    columns = line.split()
    last = columns[-1]
    try:
        is_fraction = abs(float(last)) < _MAX_COORDINATE
    except ValueError:
        is_fraction = False
    return RowSummary(len(columns) - 1, last.isdecimal() and last.strip("0") != "", is_fraction)


def is_normalized(values: np.ndarray) -> bool:
    """Return whether all `values` could be normalized coordinates instead of pixels: their magnitude is below 2."""
    return bool((np.abs(values) < _MAX_COORDINATE).all())


def infer_layout(config: YoloConfig, lines: Sequence[str], quadrilateral_task: Task | None = None) -> YoloLayout:
    """Infer the layout of a data set's rows, `lines`. The values that `config` sets take precedence.

    Args:
        quadrilateral_task: The task to assume if every row has four points that could be a rotated box or a polygon.
            With None, that ambiguity is an error.

    Raises:
        InputError: The layout is ambiguous. The message names the YAML key to add.
    """
    if not lines:
        return YoloLayout(config.task or "detect", bool(config.has_confidence), config.keypoint_shape or (0, 2))
    summaries = [summarize_row(line) for line in lines]
    if config.task is None and _is_pose_like(lines, summaries):
        raise _create_ambiguity_error(
            config, lines[0], "`kpt_shape: [COUNT, 2 or 3]` if they are poses, or else `task: segment` or `task: obb`"
        )
    layout = YoloLayout(config.task or "segment", False, config.keypoint_shape or (0, 2))
    layout = layout._replace(has_confidence=_infer_confidence(config, layout, summaries, lines[0]))
    if config.task:
        return layout
    counts = {layout.count_coordinates(summary) for summary in set(summaries)} - {None}
    if counts != {_CORNER_COLUMNS}:
        return layout._replace(task="detect" if counts <= {BOX_COLUMNS} else "segment")
    if _has_parallelogram_majority(_parse_table(lines, _CORNER_COLUMNS)):
        return layout._replace(task="obb")
    if quadrilateral_task:
        return layout._replace(task=quadrilateral_task)
    raise _create_ambiguity_error(config, lines[0], "`task: obb` if they are rotated boxes, or else `task: segment`")


def _infer_confidence(config: YoloConfig, layout: YoloLayout, summaries: list[RowSummary], example: str) -> bool:
    """Return whether YOLO rows have a confidence column: as `config` states, or else whichever fits more rows.

    `summaries` describe the rows, and `layout` their other columns. If both choices fit all rows with different
    coordinates, it raises an `InputError` that quotes the row `example`.
    """
    if config.has_confidence is not None:
        return config.has_confidence
    distinct = list(set(summaries))
    coordinate_counts = [
        {summary: layout._replace(has_confidence=flag).count_coordinates(summary) for summary in distinct}
        for flag in (False, True)
    ]
    count_without, count_with = (
        sum(counts_by_row[summary] is not None for summary in summaries) for counts_by_row in coordinate_counts
    )
    if count_without == count_with == len(summaries) and coordinate_counts[0] != coordinate_counts[1]:
        raise _create_ambiguity_error(
            config, example, "`save_conf: true` if they end in a confidence and a track ID, or else `save_conf: false`"
        )
    return count_with > count_without


def _is_pose_like(lines: Sequence[str], summaries: list[RowSummary]) -> bool:
    """Return whether the YOLO rows `lines`, which `summaries` describe, look like boxes with keypoints.

    They do if they have one length, and have visibility flags or points that lie mostly inside the box.
    """
    lengths = {summary.value_count for summary in summaries}
    length = min(lengths)
    if length < BOX_COLUMNS + 2 or max(lengths) > length + 1:
        return False
    table = _parse_table(lines, length)
    if _CORNER_COLUMNS <= length <= _CORNER_COLUMNS + 2 and _has_parallelogram_majority(table[:, :_CORNER_COLUMNS]):
        return False
    centers = table[:, None, :2]
    sizes = table[:, None, 2:4]
    is_in_image = (np.abs(centers - 0.5) + sizes / 2 <= 0.5 + _BOX_MARGIN).all(axis=(1, 2))
    for end in range(max(length - 2, BOX_COLUMNS + 2), length + 1):
        for dimension in (2, 3):
            if not len(table) or (end - BOX_COLUMNS) % dimension:
                continue
            keypoints = table[:, BOX_COLUMNS:end].reshape(len(table), -1, dimension)
            if dimension == 3 and keypoints.shape[1] > 1 and np.isin(keypoints[..., 2], (0, 1, 2)).all():
                return True
            points = keypoints[..., :2]
            is_inside = (np.abs(points - centers) <= sizes / 2 + _BOX_MARGIN).all(axis=2) & is_in_image[:, None]
            is_labeled = (points > 0).any(axis=2)
            if np.count_nonzero(is_inside & is_labeled) > _MIN_INSIDE_FRACTION * is_labeled.sum():
                return True
    return False


def _has_parallelogram_majority(table: np.ndarray) -> bool:
    """Return whether most rows of `table`, float [N, 8] of four corners, are approximately parallelograms.

    A rotated rectangle is one after normalization, unless it was clipped to the image.
    """
    corners = table.reshape(-1, 4, 2)
    offsets = np.linalg.norm(corners[:, 0] + corners[:, 2] - corners[:, 1] - corners[:, 3], axis=1)
    diagonals = np.linalg.norm(corners[:, 0] - corners[:, 2], axis=1)
    return bool(2 * np.count_nonzero(np.less_equal(offsets, _PARALLELOGRAM_TOLERANCE * diagonals)) > len(corners))


def _parse_table(lines: Sequence[str], value_count: int) -> np.ndarray:
    """Return the `value_count` numbers after the class in each YOLO row, float [N, value_count]. Skip invalid rows."""
    rows = []
    for line in lines:
        try:
            rows.append(np.array(line.split()[1 : 1 + value_count], float).reshape(value_count))
        except ValueError:
            continue  # `YoloLabels.read_instances` reports it
    return np.array(rows).reshape(-1, value_count)


def _create_ambiguity_error(config: YoloConfig, example: str, hint: str) -> InputError:
    return InputError(
        f"The YOLO rows in {config.file.parent}, such as {example[:60]!r}, are ambiguous. In {config.file}, add {hint}."
    )
