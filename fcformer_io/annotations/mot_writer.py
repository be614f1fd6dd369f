"""Copy a tracks file with new track IDs and added rows. Its columns, delimiter, header and comments are kept."""

import csv
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcformer_io.annotations.mot import UNTRACKED, Tracks
from fcformer_io.annotations.mot_table import detect_dialect, select_columns
from fcformer_io.text_files import parse_number, split_cells

_UNKNOWN = "-1"


class AddedRows(NamedTuple):
    """M rows to append to a tracks file."""

    template_rows: np.ndarray
    """int64 [M]: the index of the existing row whose new ID and class each one takes."""
    frames: np.ndarray
    """int64 [M], numbered as in the file."""
    boxes: np.ndarray
    """float64 [M, 4]: left, top, width and height in pixels."""


def write_tracks(file: Path, source: Path, tracks: Tracks, ids: np.ndarray, added: AddedRows) -> None:
    """Write `file`: the lines of `source`, which was read as `tracks`, with the track `ids`, and then `added`.

    An added row has the confidence `tracks.ignore_marker`, and -1 in each column that it has no value for.
    If rows are added to a file without confidences, it gains that column, with 1 in its own rows.

    Args:
        ids: int64 [N]. A row with `UNTRACKED` keeps its ID cell if that is not a number.
    """
    dialect = detect_dialect(source)
    assert dialect is not None, "`source` was already read"
    columns = select_columns(dialect.header, source)
    width = tracks.column_count
    adds_confidence = len(added.frames) > 0 and columns.get("confidence", width) >= width
    if adds_confidence:
        columns = {name: index for name, index in columns.items() if index < width} | {"confidence": width}
    is_template = np.zeros(len(ids), bool)
    is_template[added.template_rows] = True
    class_cells: dict[int, str] = {}
    has_decimal_comma = False
    row = 0
    with source.open(encoding="utf-8-sig") as lines, file.open("w", encoding="utf-8", newline="") as output:
        writer = csv.writer(output, delimiter=dialect.delimiter, lineterminator="\n")
        for line_number, raw_line in enumerate(lines, 1):
            line = raw_line.rstrip("\n")
            if row == len(ids) or line_number != tracks.line_numbers[row]:
                is_header = adds_confidence and _split_line(line.strip("#"), dialect.delimiter) == dialect.header
                output.write(f"{line.rstrip()}{dialect.delimiter}confidence\n" if is_header else f"{line}\n")
                continue
            cells = _split_line(line, dialect.delimiter)
            if ids[row] != UNTRACKED:
                cells[columns["id"]] = str(ids[row])
                if adds_confidence:
                    cells = [*cells[:width], *[""] * (width - len(cells)), "1"]
            elif not math.isnan(parse_number(_get_cell(cells, columns["id"]))):
                cells[columns["id"]] = str(UNTRACKED)  # a malformed row's old ID could equal a new one
            if is_template[row]:
                class_cells[row] = _get_cell(cells, columns.get("class"))
                has_decimal_comma |= "," in line and dialect.delimiter != ","
            writer.writerow(cells)
            row += 1

        decimal_mark = "," if has_decimal_comma else "."
        confidence = f"{tracks.ignore_marker:g}".replace(".", decimal_mark)
        for template_row, values in _iter_added_values(added, decimal_mark):
            values |= {"id": str(ids[template_row]), "confidence": confidence}
            values["class"] = class_cells[template_row]
            cells_by_index = {index: values[name] for name, index in columns.items() if name in values}
            writer.writerow(cells_by_index.get(index, _UNKNOWN) for index in range(width + adds_confidence))


def _split_line(line: str, delimiter: str) -> list[str]:
    """Return the cells of `line`, without its leading and trailing spaces."""
    return next(split_cells([line.strip(" ")], delimiter))


def _get_cell(cells: list[str], index: int | None) -> str:
    """Return `cells[index]`, or "" if `index` is None or past the end."""
    return cells[index] if index is not None and index < len(cells) else ""


def _iter_added_values(added: AddedRows, decimal_mark: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each added row's template row, and the text of its frame and box by column name, in frame order."""
    names = ("left", "top", "width", "height", "right", "bottom")
    coordinates = np.column_stack([added.boxes, added.boxes[:, :2] + added.boxes[:, 2:]])
    for index in added.frames.argsort(kind="stable"):
        texts = (f"{number:.2f}".replace(".", decimal_mark) for number in coordinates[index].tolist())
        yield int(added.template_rows[index]), dict(zip(names, texts, strict=True), frame=str(added.frames[index]))
