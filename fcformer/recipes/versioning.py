"""How a recipe is stored and hashed, so that adding a key invalidates no stored run.

To add a key, give its field in `settings.py` a neutral default: the value that trains as the code did before the key
existed. Then list it in `default.toml`, with any value. Nothing in this module changes, because:

- A key at its neutral default is left out of the digest, so stored runs still resume.
- It is also left out of a run's recipe and of its model file, so older releases still read both. Any other value is
  written, and an older release rejects that key by name.
- A file that declares a `format_version` gets the neutral default of each later key that it omits.
"""

import hashlib
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from fcformer.recipes.settings import Recipe, Settings

FORMAT_VERSION = 5
"""Increase it only if an existing key changes its meaning or is removed."""

# The optional keys that came with a format version. This table is closed: newer keys need no version.
_FORMAT_VERSION_BY_KEY = {
    "augment.surfaces": 2,
    "augment.crop_sides": 2,
    "augment.colour": 2,
    "tuning.kept_share": 3,
    "tuning.frozen_statistics": 3,
    "tuning.frozen_blocks": 4,
    "model.pooling": 5,
    "batch.mixed_cameras": 5,
    "loss.cosine_margin": 5,
    "loss.teacher": 5,
}
# Stored digests include these two, even at their defaults, if any key of `[tuning]` is set.
_HASHED_WITH_TUNING = ("tuning.kept_share", "tuning.frozen_statistics")


def get_implied_values(recipe_class: type[Recipe], format_version: int) -> dict[str, Any]:
    """Return {"section.key": default} for the settings added after the recipe file format `format_version`.

    Each default trains as the code did before its key existed, so an old file keeps its meaning.
    """
    defaults = _get_neutral_defaults(recipe_class)
    return {key: value for key, value in defaults.items() if _FORMAT_VERSION_BY_KEY.get(key, math.inf) > format_version}


def serialize_recipe(recipe: Recipe) -> dict[str, dict[str, Any]]:
    """Return `recipe` as {section: {key: value}} for storage.

    Optional keys that no format version requires are omitted if at their default, so older releases can read it.
    """
    return _serialize_sections(recipe, _FORMAT_VERSION_BY_KEY)


def serialize_section(section: str, settings: Settings) -> dict[str, Any]:
    """Return `settings`, the recipe section named `section` (such as "model"), as a dict for storage.

    Optional keys that no format version requires are omitted if at their default, so older releases can read it.
    """
    return _drop_neutral_values(section, settings, _FORMAT_VERSION_BY_KEY)


def encode_recipe(recipe: Recipe) -> bytes:
    """Return `recipe` as TOML bytes with every value written out, so that later changes of defaults do not alter it."""
    return msgspec.toml.encode({"format_version": FORMAT_VERSION, **serialize_recipe(recipe)})


def compute_recipe_digest(recipe: Recipe) -> str:
    """Return the SHA-256, in hex, of the settings in `recipe` that affect the trained weights.

    `[speed]` and the directories of input files are excluded, so a run resumes on another device or after a move.
    """
    has_tuning = recipe.tuning != type(recipe.tuning)()
    sections: dict[str, Any] = _serialize_sections(recipe, _HASHED_WITH_TUNING if has_tuning else ())
    sections["speed"] = None
    sections["model"] |= {"weights": Path(recipe.model.weights).name, "pose": Path(recipe.model.pose).name}
    if recipe.loss.teacher:
        sections["loss"]["teacher"] = "some"  # `Digests.teacher` identifies it by content
    return hashlib.sha256(msgspec.json.encode(sections)).hexdigest()


def _get_neutral_defaults(recipe_class: type[Recipe]) -> dict[str, Any]:
    """Return {"section.key": default} for each field that has a default in the sections of `recipe_class`."""
    return {
        f"{section.name}.{field.name}": field.default
        for section in msgspec.structs.fields(recipe_class)
        for field in msgspec.structs.fields(section.type)
        if not field.required
    }


def _serialize_sections(recipe: Recipe, kept_keys: Collection[str]) -> dict[str, dict[str, Any]]:
    """Return `recipe` as {section: {key: value}}, without fields at their default and without empty sections.

    Fields whose "section.key" is in `kept_keys` are always included.
    """
    sections = {name: _drop_neutral_values(name, getattr(recipe, name), kept_keys) for name in recipe.__struct_fields__}
    return {name: values for name, values in sections.items() if values}


def _drop_neutral_values(section: str, settings: Settings, kept_keys: Collection[str]) -> dict[str, Any]:
    """Return `settings` as a dict without the fields at their default, unless "`section`.key" is in `kept_keys`."""
    values = msgspec.to_builtins(settings)
    for field in msgspec.structs.fields(settings):
        if values[field.name] == field.default and f"{section}.{field.name}" not in kept_keys:
            del values[field.name]
    return values
