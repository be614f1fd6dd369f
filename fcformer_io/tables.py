"""Plain-text tables."""

import io
from collections.abc import Iterable, Sequence

_UNLIMITED_WIDTH = 10_000


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format `header` and `rows` as plain text, with the first column left-aligned and the others right-aligned."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    # `Text` prevents rich from parsing untrusted strings as markup.
    columns = [Column(Text(title), justify="right" if index else "left") for index, title in enumerate(header)]
    table = Table(*columns, box=None, pad_edge=False, show_header=any(header))
    for row in rows:
        table.add_row(*map(Text, row))
    output = io.StringIO()
    console = Console(file=output, width=_UNLIMITED_WIDTH, color_system=None, force_terminal=False, force_jupyter=False)
    console.print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
