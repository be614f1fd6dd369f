"""Parse the header and the cells of a CSV file, in the dialects that spreadsheets write."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fcformer_io.errors import InputError
from fcformer_io.text_files import detect_delimiter, find_header_indices, read_first_lines, split_cells

# Each column's header aliases, in tiers of decreasing priority: next to `person_id`, a column `id` is a row number.
COLUMNS = {
    "path": ("path|filepath|imagepath|imgpath|croppath", "file|filename|imagefile|imagename", "image|img|crop"),
    "id": (
        "personid|pid|identity|identityid|person|subjectid|subject|globalid",
        "individual|individualid|animalid|vehicleid",
        "id",
        "label|personname|name",
    ),
    "camera": ("camera|cameraid|cam|camid", "cameraname|cameranumber|camerano"),
    "track": ("track|trackid|tracklet|trackletid", "trackerid|trackingid|tracknumber"),
    "split": ("split", "set|subset|partition"),
}
_MAX_HEADER_LINES = 10


class CsvHeader(NamedTuple):
    """The line of a CSV file that names its columns."""

    line: int
    """The header's line number, from 0."""
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        """The cells in lower case, without spaces or punctuation."""
        return [re.sub(r"[\W_]", "", cell).lower() for cell in self.cells]

    def find_column_indices(self, column: str) -> list[int]:
        """Return the indices of the headers that are aliases of `column`, such as "pid" for "id", or [].

        Only the most specific aliases count: next to "person_id", a header "id" is ignored.
        """
        return find_header_indices(self.names, COLUMNS[column])


def is_label_table(file: Path) -> bool:
    """Return whether `file` has path and identity columns, and is not the CSV output of a search."""
    header = find_header(file) if file.is_file() else None
    return header is not None and not {"query", "rank", "similarity"} <= set(header.names)


def read_table_header(file: Path) -> CsvHeader:
    """Return the header of `file`. Raise `InputError` if it lacks the path or the identity column."""
    header = find_header(file)
    if header:
        return header
    first_line = _read_text(file).strip().partition("\n")[0].strip()[:100]
    detail = f"starts with {first_line!r}" if first_line else "is empty"
    raise InputError(
        f"{file} has no header with the columns path and id: it {detail}. "
        "Make its first line `path,id`, with camera, track and split if you have them."
    )


def find_columns(header: CsvHeader, file: Path) -> dict[str, int]:
    """Map each of "path", "id", "camera", "track" and "split" that `header` has an alias of to its column index.

    Raise an `InputError` that names `file` if two columns match equally well.
    """
    columns = {}
    for column in COLUMNS:
        indices = header.find_column_indices(column)
        if len(indices) > 1:
            names = " and ".join(repr(header.cells[index]) for index in indices)
            raise InputError(f"In {file}, {names} could each be the {column}. Remove or rename all but one.")
        if indices:
            columns[column] = indices[0]
    return columns


def read_lines(file: Path, header: CsvHeader) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number, from 1, and the cells of each non-empty row, padded to the length of `header`.

    Repeats of the header are skipped. Extra cells, invalid quoting or invalid UTF-8 raise `InputError`.
    """
    text = io.StringIO(_read_text(file))
    column_count = len(header.cells)
    for _ in range(header.line + 1):
        text.readline()
    reader = csv.reader(text, delimiter=header.delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            line = header.line + 1 + reader.line_num
            if "".join(cells[column_count:]).strip():
                raise InputError(
                    f"Line {line} of {file} has more cells than the header. "
                    f"Put quotes around any value that contains {header.delimiter!r}."
                )
            if "".join(cells).strip() and cells != header.cells:
                yield line, cells[:column_count] + [""] * (column_count - len(cells))
    except csv.Error as error:
        raise _create_quote_error(file, header.line + 1 + reader.line_num, error) from error


def reject_line_breaks(cells: Sequence[str], file: Path, line: int) -> None:
    """Raise `InputError` if one of `cells`, which end at `line` of `file`, spans lines, as after an unclosed quote."""
    if "\n" in "".join(cells):
        raise _create_quote_error(file, line, "a value spans several lines")


def _create_quote_error(file: Path, line: int, reason: object) -> InputError:
    """Create the error for a CSV `file` that fails to parse at `line` for `reason`. It suggests an unclosed quote."""
    return InputError(f"Cannot read {file} up to line {line}: {reason}. Look for an unclosed quote.")


def find_header(file: Path, required: Sequence[str] = ("path", "id")) -> CsvHeader | None:
    """Return the first of the first ten lines of the CSV `file` that has all `required` columns, or None.

    Aliases count, such as "pid" for "id". The delimiter may be a comma, a semicolon, a tab or a bar.
    """

    def is_header(line: str, delimiter: str) -> bool:
        header = CsvHeader(0, delimiter, next(split_cells([line], delimiter)))
        return all(map(header.find_column_indices, required))

    lines = read_first_lines(file)[:_MAX_HEADER_LINES]
    match = detect_delimiter(lines, ",;\t|", is_header)
    if match is None:
        return None
    index, delimiter = match
    return CsvHeader(index, delimiter, next(split_cells([lines[index]], delimiter)))


def _read_text(file: Path) -> str:
    """Read `file` as UTF-8, without any byte order mark. Raise `InputError` for another encoding."""
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f'{file} is not text in UTF-8. Save it again as "CSV UTF-8".') from error
