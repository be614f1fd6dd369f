"""The exception for invalid user input, and helpers that format its messages."""

import difflib
import importlib.util
from collections.abc import Iterable, Sequence


class InputError(ValueError):
    """An invalid file, path or setting. The message names it, and says what was expected and how to fix it."""


def format_truncated_list(items: Sequence[object], max_items: int = 5, separator: str = ", ") -> str:
    """Join the first `max_items` of `items` with `separator`, followed by a count of the rest: "a, b, and 3 more"."""
    parts = [str(item) for item in items[:max_items]]
    if len(items) > max_items:
        parts.append(f"and {len(items) - max_items:,} more")
    return separator.join(parts)


def suggest_choice(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the one of `choices` closest to `value`, or that lists them if none is close."""
    names = list(choices)
    matches = difflib.get_close_matches(value, names, n=1, cutoff=0.7)
    if matches:
        return f"Did you mean {matches[0]!r}?"
    return f"Choose from: {format_truncated_list(names, max_items=60)}."


def require(feature: str, extra: str, *modules: str) -> None:
    """Raise `InputError` if any of `modules` is not installed. The message names `feature` and the pip `extra`."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        raise InputError(f'{feature} needs {", ".join(missing)}. In the clone of fcformer: pip install ".[{extra}]"')


def check_format_version(version: int, max_version: int, path: object) -> None:
    """Raise `InputError` if the format `version` of the file `path` is above `max_version`."""
    if version > max_version:
        raise InputError(
            f"{path} has format version {version}, but this release reads up to {max_version}. Upgrade fcformer."
        )
