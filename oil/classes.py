"""Occluder classes: the built-in ones from `classes.toml`, and user-defined ones in the same format."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from fcformer_io.errors import InputError, suggest_choice

type Prior = Literal["strong", "weak"]
type _Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
type _Meters = Annotated[float, msgspec.Meta(ge=0, le=30)]

SUBJECT_HEIGHT_METERS = 1.85
"""The real-world height that a person crop spans."""
MIN_COVERAGE = 0.05
"""The default minimum fraction of a crop that a paste occludes."""
_DEFAULT_SIZE_METERS = {"strong": 1.1, "weak": 0.5}
"""For a class without `size`, by prior: the side of a square with the same area as the object's box."""
_FORMAT_1_HEIGHT_SCALE = 2.8
"""Converts format 1's `height` to meters. That was a minimum fraction of a person's height, about 2/3 of the typical.
"""


class OccluderClass(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The placement prior, size and shape limits of a class of occluder. `classes.toml` documents each field."""

    prior: Prior
    size: _Meters = 0.0
    elevation: tuple[_Meters, _Meters] = (0.3, 1.8)
    nearness: Annotated[float, msgspec.Meta(ge=1, le=10)] = 1.5
    surface: bool = False
    aspect: tuple[float, float] = (0.1, 10.0)
    solidity: _Fraction = 0.3
    symmetry: _Fraction = 0.0
    corners: Annotated[int, msgspec.Meta(ge=0)] = 0
    legs: bool = False
    boxy: bool = False
    aliases: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not 0 < self.aspect[0] <= self.aspect[1] < math.inf:
            raise ValueError(f"aspect must be [min, max], positive and finite, but is {list(self.aspect)}")
        if self.elevation[0] > self.elevation[1]:
            raise ValueError(f"elevation must be [min, max], but is {list(self.elevation)}")

    def describe(self) -> str:
        """Return the class's size and elevation as a phrase for messages."""
        low, high = self.elevation
        if self.prior == "strong":
            return f"{self.size:g} m tall, on the ground"
        return f"{self.size:g} m across, {low:g} to {high:g} m up"

    def get_height_meters(self, aspect: float) -> float:
        """Return the height in meters of an object whose box has the ratio `aspect` (width / height).

        `size` is the height for a strong prior and the longer side for a weak one. If it is 0, the box has a default
        area for the prior.
        """
        if not self.size:
            return _DEFAULT_SIZE_METERS[self.prior] / aspect**0.5
        return self.size if self.prior == "strong" else self.size / max(aspect, 1)


CLASSES = msgspec.toml.decode((resources.files("oil") / "classes.toml").read_bytes(), type=dict[str, OccluderClass])
"""The built-in occluder classes by name, from `oil/classes.toml`, which explains their fields."""
CLASS_FILE_HINT = 'To add a class, set `class_file` to a TOML file with a line such as: forklift = { prior = "strong" }'


class ClassTable:
    """The classes that a build knows, with lookup by name or alias, and the subset that it keeps.

    Args:
        files: TOML files that add classes or override fields of known ones.
        requested_labels: The names or aliases of the classes to keep; None keeps all.
        known: The initial classes, by name.
        allow_new_classes: Add a source's labels as classes later. The caller then validates the requested names with
            `validate_selection`.
    """

    def __init__(
        self,
        files: Iterable[Path] = (),
        requested_labels: Iterable[str] | None = None,
        known: Mapping[str, OccluderClass] = CLASSES,
        allow_new_classes: bool = False,
    ) -> None:
        self.known = dict(known)
        for file in files:
            self._read_class_file(file)
        # Class names take precedence over aliases, and user-defined aliases over built-in ones.
        self._names_by_label = {
            _normalize_label(alias): name for name, entry in self.known.items() for alias in entry.aliases
        }
        self._names_by_label |= {_normalize_label(name): name for name in self.known}
        if isinstance(requested_labels, str):
            requested_labels = [requested_labels]
        self._requested_labels = None if requested_labels is None else list(requested_labels)
        if not allow_new_classes:
            self.validate_selection()
        self.selected_names = self._list_selected_names()

    def validate_selection(self) -> None:
        """Raise `InputError` if a requested class is unknown."""
        for requested in self._requested_labels or ():
            self.require_class_name(requested)

    def can_add_class(self, label: str, is_user_defined: bool) -> bool:
        """Return whether the unknown `label` may become a class: if `is_user_defined`, or if it was requested.

        `is_user_defined` is false for a public data set's labels. A label that is blank or starts with an underscore
        never becomes a class.
        """
        if not _normalize_label(label) or label.startswith("_"):  # as in labelme's __ignore__ and _background_
            return False
        return is_user_defined or any(is_same_label(label, requested) for requested in self._requested_labels or ())

    def add_class(self, name: str, occluder_class: OccluderClass) -> None:
        """Add `occluder_class` under `name`, and update the selection."""
        self.known[name] = occluder_class
        self._names_by_label[_normalize_label(name)] = name
        self.selected_names = self._list_selected_names()

    def _list_selected_names(self) -> list[str]:
        """Return the names of the requested classes that are known, in table order; all if the request is None."""
        selected = set(
            self.known if self._requested_labels is None else map(self.find_class_name, self._requested_labels)
        )
        return [name for name in self.known if name in selected]

    def find_class_name(self, label: str) -> str | None:
        """Return the name of the class that `label` matches by name, alias or plural, or None if there is none."""
        normalized = _normalize_label(label)
        singulars = (normalized, normalized.removesuffix("s"), normalized.removesuffix("es"))
        return next(filter(None, map(self._names_by_label.get, singulars)), None)

    def require_class_name(self, label: str) -> str:
        """Return the name of the class that `label` matches, or raise `InputError`."""
        name = self.find_class_name(label)
        if name:
            return name
        raise InputError(f"There is no class {label!r}. {suggest_choice(label, self.known)} {CLASS_FILE_HINT}")

    def _read_class_file(self, file: Path) -> None:
        """Add the classes of the TOML `file`. For a known class, override only the fields that the file sets.

        Raises `InputError` for invalid TOML, an empty name or an invalid field.
        """
        location = ""
        try:
            for label, fields in msgspec.toml.decode(file.read_text("utf-8-sig"), type=dict[str, Any]).items():
                location = f" at {label!r}"
                if not _normalize_label(label):
                    raise ValueError("the class name is empty")
                name = next((known for known in self.known if is_same_label(known, label)), label.strip())
                defaults = msgspec.structs.asdict(self.known[name]) if name in self.known else {}
                self.known[name] = create_class(name, msgspec.convert(fields, dict), defaults)
        except (msgspec.MsgspecError, ValueError) as error:
            raise InputError(
                f"{file} is not a valid class file{location}: {error}. "
                'Expected UTF-8 TOML with lines such as: forklift = { prior = "strong" }, or "weak".'
            ) from error


def create_class(name: str, fields: dict[str, Any], defaults: Mapping[str, Any]) -> OccluderClass:
    """Create the class `name` from `defaults` overridden by `fields`. An invalid field raises `ValidationError`.

    Format 1's `height` is converted to `size`, unless the class is built in or `fields` has a `size`.
    """
    fields = dict(fields)
    height = msgspec.convert(fields.pop("height", None), _Fraction | None)
    if height and name not in CLASSES:
        fields.setdefault("size", round(height * _FORMAT_1_HEIGHT_SCALE, 2))
    return msgspec.convert({**defaults, **fields}, OccluderClass)


def encode_classes(classes: Mapping[str, OccluderClass]) -> bytes:
    """Serialize `classes` as the TOML that `ClassTable` reads."""
    return msgspec.toml.encode({name: msgspec.structs.asdict(entry) for name, entry in classes.items()})


def is_same_label(first: str, second: str) -> bool:
    """Return whether two labels are equal, ignoring case, whitespace, hyphens, underscores and Unicode form."""
    return _normalize_label(first) == _normalize_label(second)


def _normalize_label(label: str) -> str:
    """Return `label` in NFC form and case-folded, without whitespace, hyphens or underscores."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", label).casefold())
