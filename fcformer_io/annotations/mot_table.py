"""Parse the text of a tracks file into columns."""

import csv
import itertools
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.text_files import detect_delimiter, find_header_indices, parse_number, read_first_lines, split_cells

MAX_FILE_BYTES = 2**30
UNTRACKED = -1
"""The track ID of a detection that belongs to no track."""

_SNIFF_LINES = 12
_CHUNK_LINES = 4096
_MIN_COLUMNS = 6
_HEADER_PATTERNS = {
    "frame": ["frame(id|idx|index|num|number|no)?"],
    "id": ["(track|tracker)id|track", "(object|target|person)?id"],
    "left": ["(bb|bbox|box)?(left|x|x1|xmin)"],
    "top": ["(bb|bbox|box)?(top|y|y1|ymin)"],
    "width": ["(bb|bbox|box)?(width|w)"],
    "height": ["(bb|bbox|box)?(height|h)"],
    "right": ["(bb|bbox|box)?(right|x2|xmax)"],
    "bottom": ["(bb|bbox|box)?(bottom|y2|ymax)"],
    "confidence": ["conf|confidence|score"],
    "class": ["(object)?(class|cls|label|category)name", "(object)?(class|cls|label|category)(id|idx|index)?"],
    "visibility": ["vis|visibility"],
    "tenth": ["occlusion"],  # VisDrone's name for it
}
"""The headers of each column, in order of priority."""
_POSITIONAL_COLUMNS = ("frame", "id", "left", "top", "width", "height", "confidence", "class", "ninth", "tenth")


class Table(NamedTuple):
    """The N data rows of a tracks file, split into named columns whose meaning is not yet checked."""

    columns: dict[str, np.ndarray]
    """float64 [N] by name. NaN for a cell that is not a finite number."""
    class_cells: list[str]
    """The text of each row's class cell. Empty strings if there is no such column."""
    line_numbers: np.ndarray
    """int64 [N], from 1."""
    has_extra_cells: np.ndarray
    """bool [N]: whether a row has more cells than expected, so that its columns may be shifted."""
    column_count: int
    has_header: bool

    def get_column(self, name: str) -> np.ndarray:
        """Return the column `name` as float64 [N], all NaN if the file has no such column."""
        return self.columns[name] if name in self.columns else np.full(len(self.line_numbers), np.nan)


class Dialect(NamedTuple):
    """The delimiter, the header (None if absent) and the first data rows of a tracks file."""

    delimiter: str
    preamble_length: int
    """The number of non-empty lines before the first data row: titles and the header."""
    header: list[str] | None
    first_rows: list[list[str]]


def is_tracks_file(file: Path) -> bool:
    """Return whether `file` is an existing .txt, .csv or .tsv file whose first lines include a box in pixels."""
    return detect_dialect(file) is not None


def has_track_ids(file: Path) -> bool:
    """Return whether `file` is a tracks file with a track ID other than -1 in its first rows."""
    dialect = detect_dialect(file)
    if dialect is None:
        return False
    index = _find_column_indices(dialect.header).get("id") if dialect.header else 1
    return index is not None and any(parse_number(row[index]) != UNTRACKED for row in dialect.first_rows if row[index:])


def read_table(file: Path) -> Table:
    """Parse the tracks `file` into columns, skipping empty lines, comments, titles and the header.

    Raise `InputError` if it exceeds 1 GiB, has no box rows, has a header without box columns, or is not valid UTF-8
    CSV.
    """
    if file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{file} exceeds the limit of {MAX_FILE_BYTES // 2**30} GiB for a tracks file. Split it.")
    dialect = detect_dialect(file)
    if dialect is None:
        raise InputError(f"Cannot read the tracks in {file}: expected rows of `frame,id,left,top,width,height`.")
    indices = select_columns(dialect.header, file)
    class_index = indices.pop("class", sys.maxsize)
    # Buffers grow in place, whereas concatenating chunks would double the memory.
    buffers = {name: bytearray() for name in indices}
    class_cells: list[str] = []
    line_numbers = []
    cell_counts = []
    for chunk_line_numbers, rows in _read_chunks(file, dialect):
        cells = list(itertools.islice(itertools.zip_longest(*rows, fillvalue=""), _count_used_columns(dialect)))
        empty_cells = [""] * len(rows)
        for name, index in indices.items():
            numbers = _parse_numbers(cells[index]) if index < len(cells) else np.full(len(rows), np.nan)
            buffers[name] += numbers.tobytes()
        class_cells += map(sys.intern, cells[class_index] if class_index < len(cells) else empty_cells)
        line_numbers.append(np.array(chunk_line_numbers))
        cell_counts.append(np.array([len(row) if row[-1] else _count_cells(row) for row in rows]))

    row_lengths = np.concatenate(cell_counts)
    column_count = int(np.bincount(row_lengths, row_lengths >= _MIN_COLUMNS).argmax())
    if dialect.header:
        column_count = max(column_count, len(dialect.header))
    return Table(
        {name: np.frombuffer(buffer) for name, buffer in buffers.items()},
        class_cells,
        np.concatenate(line_numbers),
        row_lengths > column_count,
        column_count,
        dialect.header is not None,
    )


def _parse_numbers(cells: Sequence[str]) -> np.ndarray:
    """Parse `cells` to float64 [N], with NaN for each that is not a finite number."""
    try:
        numbers = np.array(cells, float)
    except ValueError:
        return np.array([parse_number(cell) for cell in cells])
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _count_cells(row: list[str]) -> int:
    """Return the length of `row` without its trailing empty cells."""
    return max((index + 1 for index, cell in enumerate(row) if cell), default=0)


def _count_used_columns(dialect: Dialect) -> int:
    """Return the number of columns in the header or, without one, the number of positional columns."""
    return len(dialect.header or _POSITIONAL_COLUMNS)


def _enumerate_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield the 1-based number and the stripped text of each of `lines`, except `#` comments and empty rows."""
    for line_number, line in enumerate(lines, 1):
        if line.strip(',;" \t\r\n') and not line.startswith("#"):
            yield line_number, line.strip(" \r\n").replace("\N{MINUS SIGN}", "-")


def _split_cells(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Split each of `lines` at `delimiter`. Unless that is a comma, decimal commas are first replaced with points."""
    if delimiter != ",":
        lines = (line.replace(",", ".") for line in lines)
    return split_cells(lines, delimiter)


def _read_chunks(file: Path, dialect: Dialect) -> Iterator[tuple[Sequence[int], list[list[str]]]]:
    """Yield the line numbers and the cells of the data rows of `file`, in chunks that limit memory use.

    Invalid UTF-8, an unclosed quote or a thousands separator raises `InputError`.
    """
    try:
        with file.open(encoding="utf-8-sig") as text:
            data_lines = itertools.islice(_enumerate_lines(text), dialect.preamble_length, None)
            for chunk in itertools.batched(data_lines, _CHUNK_LINES):
                line_numbers, lines = zip(*chunk, strict=True)
                if dialect.delimiter != ",":
                    _check_decimal_separator(chunk, file)
                rows = list(_split_cells(lines, dialect.delimiter))
                if len(rows) != len(lines):
                    line_number = next((number for number, line in chunk if line.count('"') % 2), line_numbers[0])
                    raise InputError(f"Cannot read the tracks in {file}: line {line_number:,} has an unclosed quote.")
                yield line_numbers, rows
    except UnicodeDecodeError as error:
        raise InputError(f"Cannot read the tracks in {file}: {error}. Save it as UTF-8 text.") from error
    except csv.Error as error:
        raise InputError(f"Cannot read the tracks in {file}: {error}. Check it for an unclosed quote.") from error


def _check_decimal_separator(lines: Sequence[tuple[int, str]], file: Path) -> None:
    """Raise `InputError` if a number seems to have a thousands separator, such as 1.270 among decimal commas.

    `lines` are (line number, text) pairs of `file`. 1,270 among decimal points is refused too.
    """
    text = "\n".join(line for _, line in lines)
    for group_mark, decimal_mark in (".,", ",."):
        if group_mark not in text or not re.search(rf"\d[{decimal_mark}]\d", text):
            continue
        match = re.search(rf"(?<![\w.,:])[1-9]\d{{0,2}}[{group_mark}]\d{{3}}(?![\w.,])", text)
        if match:
            line_number = lines[text.count("\n", 0, match.start())][0]
            raise InputError(
                f"Line {line_number:,} of {file} has the number {match[0]}, and other numbers have a decimal "
                f"{decimal_mark!r}. Save the file without thousands separators."
            )


def detect_dialect(file: Path) -> Dialect | None:
    """Detect the delimiter, the header and the first data rows of the tracks `file`.

    Return None unless it is an existing .txt, .csv or .tsv file with a box in pixels in its first lines.
    """
    if file.suffix.lower() not in (".txt", ".csv", ".tsv") or not file.is_file():
        return None
    first_lines = read_first_lines(file)
    lines = [line for _, line in itertools.islice(_enumerate_lines(first_lines), _SNIFF_LINES)]
    match = detect_delimiter(lines, ";\t|, ", _is_box_row)
    if match is None:
        return None
    first_box_index, delimiter = match
    dialect = _create_dialect(delimiter, [next(_split_cells([line], delimiter)) for line in lines], first_box_index)
    return dialect._replace(header=dialect.header or _find_comment_header(first_lines, delimiter))


def _find_comment_header(lines: list[str], delimiter: str) -> list[str] | None:
    """Return the cells of a header in the leading `#` comments of `lines`, as `numpy.savetxt` writes it.

    Return None if no comment names the frame, ID and box columns, or if they are in MOTChallenge's order.
    """
    for line in itertools.takewhile(lambda line: line.startswith("#"), lines):
        header = next(_split_cells([line.strip("# ")], delimiter))
        indices = _find_column_indices(header)
        is_positional = all(indices.get(name) == index for index, name in enumerate(_POSITIONAL_COLUMNS[:_MIN_COLUMNS]))
        if _has_box_columns(indices) and "id" in indices and not is_positional:
            return header
    return None


def _create_dialect(delimiter: str, rows: list[list[str]], first_box_index: int) -> Dialect:
    """Create the dialect of a file from its first `rows`, whose first box is at `first_box_index`.

    The rows before that box are classified as titles, then at most one header, then malformed data rows.
    """
    preamble = rows[:first_box_index]
    header_index = max(range(len(preamble)), key=lambda index: len(_find_column_indices(rows[index])), default=None)
    if header_index is not None and len(_find_column_indices(rows[header_index])) > 1:
        return Dialect(delimiter, header_index + 1, rows[header_index], rows[first_box_index:])
    is_text = [math.isnan(parse_number(row[0])) for row in preamble]
    title_count = [*is_text, False].index(False)
    has_unknown_header = title_count > 0 and _count_cells(rows[title_count - 1]) >= _MIN_COLUMNS
    return Dialect(
        delimiter, title_count, rows[title_count - 1] if has_unknown_header else None, rows[first_box_index:]
    )


def _is_box_row(line: str, delimiter: str) -> bool:
    """Return whether `line`, split at `delimiter`, has at least six numbers and could be a box in pixels.

    A row in [-1, 1] after its first number, as in YOLO's labels, is not one.
    """
    cells = next(_split_cells([line], delimiter))
    numbers = [number for number in map(parse_number, cells) if not math.isnan(number)]
    return len(numbers) >= _MIN_COLUMNS and max(map(abs, numbers[1:])) > 1


def _find_column_indices(header: list[str]) -> dict[str, int]:
    """Map each standard column name ("frame", "id", "left", ...) that the CSV `header` has an alias of to its index.

    Case, punctuation and bracketed units are ignored. Of several aliases, such as `bb_left` and `x`, the first is used.
    """
    names = [re.sub(r"\(.*\)|\[.*\]|[^a-z0-9]", "", cell.lower()) for cell in header]
    matches = {column: find_header_indices(names, patterns) for column, patterns in _HEADER_PATTERNS.items()}
    return {column: indices[0] for column, indices in matches.items() if indices}


def _has_box_columns(indices: dict[str, int]) -> bool:
    """Return whether `indices` has frame, left and top, and either width and height or right and bottom."""
    has_size = {"width", "height"} <= indices.keys() or {"right", "bottom"} <= indices.keys()
    return has_size and {"frame", "left", "top"} <= indices.keys()


def select_columns(header: list[str] | None, file: Path) -> dict[str, int]:
    """Map column names to indices, from `header` or, if it is None, in MOTChallenge's order.

    Raise `InputError` if `header` lacks the frame or box columns.
    """
    if header is None:
        return {name: index for index, name in enumerate(_POSITIONAL_COLUMNS)}
    indices = _find_column_indices(header)
    if not _has_box_columns(indices):
        raise InputError(
            f"Cannot read the tracks in {file}: its header is {format_truncated_list(header, 8)}. "
            "Name the columns frame, id, left, top, width and height."
        )
    return indices
