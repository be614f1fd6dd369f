"""Helpers that the readers of text formats share, to recognize a file and to parse its cells."""

import codecs
import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

_MAX_PREFIX_BYTES = 2**14


def to_searchable_bytes(content: bytes | memoryview) -> bytes | memoryview:
    """Return `content` without a byte order mark and, for UTF-16, without null bytes, so that ASCII patterns match.

    Use it only to recognize a format. The format's reader then decodes the file, or reports its encoding.
    """
    start = bytes(content[:4])
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in start:
        return bytes(content).lstrip(codecs.BOM_UTF16).replace(b"\0", b"")
    return content[len(codecs.BOM_UTF8) :] if start.startswith(codecs.BOM_UTF8) else content


def read_prefix(file: Path, max_bytes: int = _MAX_PREFIX_BYTES) -> bytes:
    """Read the first `max_bytes` of `file` to detect its format, without a byte order mark or UTF-16's null bytes."""
    with file.open("rb") as stream:
        return bytes(to_searchable_bytes(stream.read(max_bytes)))


def read_first_lines(file: Path) -> list[str]:
    """Read the lines in the first 16 KiB of `file`, without line endings. The last may be incomplete."""
    return [line.decode(errors="replace") for line in read_prefix(file).splitlines()]


def split_cells(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Split each of `lines` at `delimiter`, with CSV quoting."""
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def detect_delimiter(
    lines: Iterable[str], delimiters: str, is_expected_row: Callable[[str, str], bool]
) -> tuple[int, str] | None:
    """Return the index of the first line with `is_expected_row(line, delimiter)`, and that delimiter; or None.

    Args:
        delimiters: The candidate characters, in order of priority.
    """
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            if delimiter in line and is_expected_row(line, delimiter):
                return index, delimiter
    return None


def find_header_indices(names: Sequence[str], patterns: Iterable[str]) -> list[int]:
    """Return the indices of the header `names` that fully match one of the regular expressions `patterns`, or [].

    `patterns` are in order of priority: only the first that has any match is used.
    """
    matches = ([index for index, name in enumerate(names) if re.fullmatch(pattern, name)] for pattern in patterns)
    return next(filter(None, matches), [])


def parse_number(text: str) -> float:
    """Parse `text` as a float. Return NaN if it is not a finite number."""
    try:
        number = float(text)
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan
