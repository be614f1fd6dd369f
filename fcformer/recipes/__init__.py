"""Recipes: TOML files of training settings. Each overrides the recipe that it names as `base`, or else `default`."""

import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from fcformer.pose import MEDIAPIPE, RCNN
from fcformer.recipes.settings import ModelSettings, Recipe
from fcformer.recipes.tables import load_recipe_rows
from fcformer.recipes.versioning import FORMAT_VERSION, get_implied_values
from fcformer_io.errors import InputError, check_format_version, suggest_choice
from fcformer_io.filenames import HUB_URL_PATTERN

BUILT_IN = {file.stem: file for file in sorted(Path(__file__).parent.glob("*.toml"))}


def load_recipe(
    recipe: str | os.PathLike[str] = "default", overrides: Iterable[str] = (), model: ModelSettings | None = None
) -> Recipe:
    """Load training settings: the defaults, then `recipe`, then `overrides`.

    Raises `InputError` for an unknown recipe or key, or an invalid value.

    Args:
        recipe: A built-in recipe's name, a row of the paper's ablation tables such as "table-5.3", or a TOML file.
        overrides: Changes that are applied last, such as "optim.epochs=10". The section name is optional.
        model: The settings of a model to fine-tune. They replace a built-in recipe's; a table row, a file and
            `overrides` take precedence over them.
    """
    name = str(recipe)
    file = Path(recipe)
    file_values = {}
    implied_values: dict[str, Any] = {}
    if name not in list_built_in_names():
        if not file.is_file():
            raise InputError(f"There is no recipe or TOML file {name!r}. {suggest_choice(name, list_built_in_names())}")
        file_values = _resolve_paths(file.parent, _read_values(file))
        name = str(file_values.pop("base", "default"))
        if "format_version" in file_values:
            version = file_values.pop("format_version")
            if not isinstance(version, int):
                raise InputError(f"format_version in {file} must be an integer, not {version!r}.")
            check_format_version(version, FORMAT_VERSION, file)
            implied_values = get_implied_values(Recipe, version)
        if name not in list_built_in_names():
            raise InputError(
                f"The base of {file}, {name!r}, is not a built-in recipe. {suggest_choice(name, list_built_in_names())}"
            )
    layers = [
        (_read_values(BUILT_IN.get(name, BUILT_IN["paper"])), name),
        (implied_values, str(file)),
        (_flatten({"model": msgspec.to_builtins(model)} if model else {}), "`start_from`"),
        (_parse_overrides(load_recipe_rows()[name].set if name in load_recipe_rows() else ()), name),
        (file_values, str(file)),
        ({"weights": model.weights} if model else {}, "`start_from`"),
    ]
    return _merge_layers(_read_values(BUILT_IN["default"]), layers, overrides)


def find_explicit_keys(recipe: str | os.PathLike[str] | None, overrides: Iterable[str]) -> set[str]:
    """Return the names of the settings that the user chose explicitly, without their section, such as "lr".

    They are the keys in `overrides` ("key=value"), and in `recipe` if it is a TOML file or an ablation table row.
    """
    name = str(recipe)
    keys = set(_parse_overrides(overrides))
    if name in load_recipe_rows():
        keys |= set(_parse_overrides(load_recipe_rows()[name].set))
    elif recipe and name not in BUILT_IN:
        keys |= set(_read_values(Path(recipe)))
    return {key.rpartition(".")[2] for key in keys}


def override_recipe(recipe: Recipe, overrides: Iterable[str]) -> Recipe:
    """Return a validated copy of `recipe` with `overrides`, such as "optim.epochs=10", applied.

    An unknown key or an invalid value raises `InputError`.
    """
    return _merge_layers(_flatten(msgspec.to_builtins(recipe)), [], overrides)


def _merge_layers(
    settings: dict[str, Any], layers: list[tuple[dict[str, Any], str]], overrides: Iterable[str]
) -> Recipe:
    """Update the flat `settings` ("section.key": value) with `layers`, then `overrides`, and return a `Recipe`.

    `settings` is modified in place. Each layer is (values, name for error messages). `overrides` are "key=value"
    strings, whose paths are made absolute. An unknown key or an invalid value raises `InputError`.
    """
    for changes, source in [*layers, (_resolve_paths(Path(), _parse_overrides(overrides)), "`overrides`")]:
        for key, value in changes.items():
            settings[_resolve_key(key, settings, source)] = value

    sections: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    try:
        recipe = msgspec.convert(sections, Recipe)
    except msgspec.ValidationError as error:
        problem, _, error_path = str(error).rpartition(" - at `$.")
        key = error_path.rstrip("`").partition("[")[0]
        setting = f"{key} = {settings[key]!r}" if key in settings else key
        raise InputError(
            f"Invalid setting {setting}: {problem}. {BUILT_IN['default']} explains every setting."
        ) from error
    if recipe.loss.cosine_margin and not recipe.model.cosine_classifiers:
        raise InputError("loss.cosine_margin needs model.cosine_classifiers. Enable that, or set the margin to 0.")
    return recipe


def list_built_in_names() -> list[str]:
    """Return the names of the built-in training recipes, including the paper's ablation rows such as "table-5.3"."""
    return [*BUILT_IN, *load_recipe_rows()]


def get_recipe_label(recipe: str | os.PathLike[str]) -> str:
    """Return a short name of `recipe` for use in a directory name: a built-in name, or a file's stem."""
    return str(recipe) if str(recipe) in list_built_in_names() else Path(recipe).stem


def describe_differences(before: Recipe, after: Recipe) -> list[str]:
    """Return a phrase such as "optim.lr was 0.1 and is 0.2" for each setting that differs, except `[speed]` ones."""
    old = _flatten(msgspec.to_builtins(before) | {"speed": {}})
    new = _flatten(msgspec.to_builtins(after) | {"speed": {}})
    return [f"{key} was {old[key]!r} and is {new[key]!r}" for key in old if old[key] != new[key]]


def _read_values(file: Path) -> dict[str, Any]:
    """Return the values in the TOML `file` by dotted key. Raise `InputError` if it is not TOML in UTF-8."""
    try:
        return _flatten(tomllib.loads(file.read_text(encoding="utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"The recipe {file} is not TOML in UTF-8: {error}.") from error


def _flatten(content: dict[str, Any]) -> dict[str, Any]:
    """Return `content` with each section's values under "section.key". Top-level values keep their keys."""
    flat: dict[str, Any] = {}
    for name, value in content.items():
        flat |= {f"{name}.{key}": inner for key, inner in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def resolve_location(location: str | os.PathLike[str], directory: Path = Path()) -> str:
    """Return `location` as an absolute path, resolved against `directory`. An `hf://` name is returned unchanged."""
    name = os.fspath(location)
    return name if HUB_URL_PATTERN.fullmatch(name) else str((directory / os.path.expanduser(name)).resolve())  # noqa: PTH111


def _resolve_paths(directory: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with its weights, pose and teacher paths made absolute, relative to `directory`.

    Empty values, the names of pose estimators and `hf://` names are unchanged.
    """
    paths = {key: path for key, path in settings.items() if key.rpartition(".")[2] in ("weights", "pose", "teacher")}
    paths = {key: path for key, path in paths.items() if path not in ("", RCNN, MEDIAPIPE)}
    return settings | {key: resolve_location(str(path), directory) for key, path in paths.items()}


def _parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Parse "key=value" strings, or a single one, into a dict. A string without "=" raises `InputError`.

    A value is parsed as TOML, or else kept as a string. Unless it is quoted, `False` and a list without brackets are
    also accepted.
    """
    parsed = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = map(str.strip, override.partition("="))
        if not equals:
            raise InputError(f"`overrides` takes key=value, such as optim.epochs=10, not {override!r}.")
        # Accept `.1,.5`, `False` and `sgd` where TOML requires `[0.1, 0.5]`, `false` and `"sgd"`.
        as_toml = f"[{text}]" if "," in text and not text.startswith("[") else text
        as_toml = re.sub(r"(?<!\d)\.(?=\d)", "0.", as_toml.lower())
        is_quoted = text.startswith(('"', "'"))
        try:
            parsed[key] = tomllib.loads(f"value = {text if is_quoted else as_toml}")["value"]
        except tomllib.TOMLDecodeError:
            parsed[key] = text
    return parsed


def _resolve_key(key: str, settings: dict[str, Any], source: str) -> str:
    """Return the full "section.key" in `settings` for `key`, which may omit its section.

    An unknown key raises `InputError`, which names `source` (where the key came from) and suggests a similar key.
    """
    by_name = {dotted.partition(".")[2]: dotted for dotted in settings}
    if key in settings or key in by_name:
        return by_name.get(key, key)
    name = key.rpartition(".")[2]
    hint = (
        f"Did you mean {by_name[name]!r}?"
        if name in by_name
        else suggest_choice(key, settings if "." in key else by_name)
    )
    raise InputError(f"There is no setting {key!r} (in {source}). {hint}")
