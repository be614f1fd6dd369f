"""Record the rows, classes and videos that a command excludes, so that its JSON result can list them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple


class Exclusion(NamedTuple):
    """A file, or some rows of a tracks file, that a command skips, with the reason and a message for the user."""

    file: Path
    reason: str
    """A stable identifier, such as "class" or "no_tracks"."""
    row_count: int | None
    """The number of excluded rows of a tracks file. None if `file` is excluded as a whole."""
    message: str
    class_name: str | None = None


_collected: ContextVar[dict[Exclusion, None] | None] = ContextVar("exclusions", default=None)


@contextmanager
def collect_exclusions() -> Iterator[None]:
    """Start collecting the `Exclusion` records (skipped input) of a block or a decorated function.

    `record_exclusions` adds to them and `summarize_exclusions` reads them. Nested blocks share their records.
    """
    outer_records = _collected.get()
    token = _collected.set({} if outer_records is None else outer_records)
    try:
        yield
    finally:
        _collected.reset(token)


def record_exclusions(exclusions: Iterable[Exclusion]) -> None:
    """Store `exclusions` for the command's JSON result. Outside a `collect_exclusions` block, do nothing."""
    records = _collected.get()
    if records is not None:
        records.update((exclusion._replace(file=exclusion.file.absolute()), None) for exclusion in exclusions)


def summarize_exclusions(exclusions: Iterable[Exclusion] | None = None) -> dict[str, Any]:
    """Return {"excluded": [...]} with a dict for each distinct file, reason and class, or {} if there are none.

    `exclusions` defaults to those of the active `collect_exclusions` block.
    """
    # A command may read one file twice, under two spellings of its path.
    entries = {
        (exclusion.file.absolute(), exclusion.reason, exclusion.class_name): exclusion
        for exclusion in ((_collected.get() or ()) if exclusions is None else exclusions)
    }
    rows = [exclusion._asdict() | {"file": str(file)} for (file, _, _), exclusion in entries.items()]
    return {"excluded": rows} if rows else {}
