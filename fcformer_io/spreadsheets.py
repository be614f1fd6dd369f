"""Writing CSV files that spreadsheet programs open with the right encoding and without formula injection."""

import codecs
import csv
import re
from collections.abc import Iterable
from typing import BinaryIO

_FORMULA_PREFIX = re.compile(r"\s*[=+\-@]|[\t\r]")


def write_csv(file: BinaryIO, rows: Iterable[Iterable[object]]) -> None:
    """Write `rows` to the binary `file` as UTF-8 with a byte order mark.

    A string that a spreadsheet would evaluate as a formula gets a leading apostrophe.
    """
    writer = csv.writer(codecs.getwriter("utf-8-sig")(file, "backslashreplace"), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell for cell in row] for row in rows
    )
