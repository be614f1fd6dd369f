"""Read `seqinfo.ini`: MOTChallenge's `frameRate`, and the settings that say how to interpret a tracks file."""

import configparser
import difflib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fcformer_io.directories import make_absolute
from fcformer_io.errors import InputError

SETTINGS_FILE = "seqinfo.ini"
_SECTION = "Sequence"
_MAX_PARENT_LEVELS = 3
_MOTCHALLENGE_KEYS = ("name", "imdir", "seqlength", "imwidth", "imheight", "imext")


class SequenceSettings(NamedTuple):
    """The `seqinfo.ini` settings that say how to read one video's tracks file. None means unspecified."""

    file: Path
    """The sequence's own settings file, which need not exist."""
    frame_rate: float | None = None
    first_frame: int | None = None
    """The number that the tracks file uses for the first frame."""
    class_names: str | None = None
    """The name of a class numbering, or a list such as "0:customer, 1:staff"."""
    classes: tuple[str, ...] | None = None
    """The names or numbers of the classes to read."""

    def format_hint(self, line: str) -> str:
        """Return "write `line` under `[Sequence]` in FILE", for an error message that suggests a setting."""
        return f"write `{line}` under `[{_SECTION}]` in {self.file}"


def read_settings(directory: Path, video_name: str | None = None) -> SequenceSettings:
    """Merge the `seqinfo.ini` files of `directory` and three parent levels. The nearest file has priority.

    Within a file, a section that is named after `video_name`, with or without its suffix, overrides `[Sequence]`.
    Unspecified settings are None, and an invalid file raises `InputError`.
    """
    sections = [_SECTION, Path(video_name).stem, video_name] if video_name else [_SECTION]
    absolute_directory = make_absolute(directory)
    files = [_find_file(parent) for parent in (absolute_directory, *absolute_directory.parents[:_MAX_PARENT_LEVELS])]
    values: dict[str, Any] = {}
    for file in filter(Path.is_file, reversed(files)):
        values |= _read_file(file, sections)
    return SequenceSettings(directory / files[0].name, **values)


def _find_file(directory: Path) -> Path:
    """Return the `seqinfo.ini` of `directory` in any letter case, with priority for lowercase. It need not exist."""
    file = directory / SETTINGS_FILE
    return file if file.is_file() else min(directory.glob(SETTINGS_FILE, case_sensitive=False), default=file)


def _parse_frame_rate(text: str) -> float:
    """Parse `text` as a float. Raise `ValueError` unless it is positive and finite."""
    frame_rate = float(text)
    if not 0 < frame_rate < math.inf:
        raise ValueError(text)
    return frame_rate


def _parse_frame_number(text: str) -> int:
    """Parse `text` as an integer. Raise `ValueError` unless it is in [0, 2**31)."""
    number = int(text)
    if not 0 <= number < 2**31:
        raise ValueError(text)
    return number


def _parse_list(text: str) -> tuple[str, ...]:
    """Split `text` at commas into stripped, non-empty names."""
    return tuple(name.strip() for name in text.split(",") if name.strip())


_KEYS: dict[str, tuple[str, Callable[[str], Any], str]] = {
    "frameRate": ("frame_rate", _parse_frame_rate, "a positive number, such as 25"),
    "firstFrame": ("first_frame", _parse_frame_number, "a non-negative integer, such as 0"),
    "classNames": ("class_names", str, "text"),
    "classes": ("classes", _parse_list, "text"),
}
"""For each key: its field, its parser, and the expected value."""


def _read_file(file: Path, sections: list[str]) -> dict[str, Any]:
    """Return the fields of `SequenceSettings` that `sections` of the INI `file` specify. Later sections have priority.

    Invalid syntax, an invalid value or a misspelled key raises `InputError`. Other unknown keys are ignored.
    """
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        parser.read_string(file.read_text("utf-8-sig", "replace"), file.name)
    except configparser.Error as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"Cannot read {file}: {reason}. Expected `[{_SECTION}]`, then `key=value` lines.") from error
    section_names = {name.lower(): name for name in parser.sections()}
    known_keys = {key.lower(): key for key in _KEYS}
    values = {}
    for section in filter(None, (section_names.get(name.lower()) for name in sections)):
        for key, text in parser[section].items():
            if key in known_keys and text:
                field, parse_value, expected = _KEYS[known_keys[key]]
                try:
                    values[field] = parse_value(text)
                except ValueError:
                    raise InputError(f"{known_keys[key]} in {file} is {text!r}, expected {expected}.") from None
            elif key not in known_keys and key not in _MOTCHALLENGE_KEYS:
                for similar_key in difflib.get_close_matches(key, known_keys, n=1, cutoff=0.8):
                    raise InputError(f"{file} has the unknown key {key!r}. Did you mean {known_keys[similar_key]!r}?")
    return values
