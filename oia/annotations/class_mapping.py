"""Maps a data set's categories to a library's classes, and resolves the class names in `subjects`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from fcformer_io.annotations.instance import ClassNames, Key
from fcformer_io.errors import InputError, suggest_choice
from oil.classes import SUBJECT_HEIGHT_METERS, ClassTable, is_same_label

_SYNONYMS = {
    "car": ("car (automobile)", "automobile"),
    "truck": ("lorry",),
    "bicycle": ("bike",),
    "motorcycle": ("motorbike",),
    "fire hydrant": ("hydrant", "fireplug"),
    "pedestrian": ("person", "people", "human"),
    "backpack": ("rucksack", "knapsack"),
    "suitcase": ("luggage", "baggage"),
    "handbag": ("purse",),
    "road sign": ("traffic sign",),
    "tennis racket": ("tennis racquet", "racket", "racquet"),
    "billboard": ("signboard",),
}
"""The exact synonyms of each library class, by priority. Any other alias may be a subclass, such as taxi for car."""


class ClassMapping(NamedTuple):
    """The category names of an annotation file, and the category that a pasted occluder of each class gets."""

    names: ClassNames
    """The name of each category, by its ID."""
    category_ids: dict[str, Key]
    """By library class: the ID of the category that labels a pasted object of that class."""
    ambiguous: set[str]
    """The library classes for which the data set has only a subclass. They have no correct label, so are not pasted."""


def map_classes(names: ClassNames, table: ClassTable) -> ClassMapping:
    """Match a data set's category `names`, by ID, to the occluder classes in `table`, to label pasted objects.

    A class gets the first category with its name or an exact synonym. One that only another alias matches, as "taxi"
    does "car", is `ambiguous`.
    """
    categories: dict[str, dict[Key, str]] = {}
    for category_id, name in names.items():
        library_class = table.find_class_name(name)
        if library_class:
            categories.setdefault(library_class, {})[category_id] = name
    category_ids = {}
    for library_class, candidates in categories.items():
        without_aliases = msgspec.structs.replace(table.known[library_class], aliases=())
        for synonym in (library_class, *_SYNONYMS.get(library_class, ())):
            synonym_table = ClassTable(known={synonym: without_aliases})
            matches = [category_id for category_id, name in candidates.items() if synonym_table.find_class_name(name)]
            if matches:
                category_ids[library_class] = matches[0]
                break
    return ClassMapping(names, category_ids, categories.keys() - category_ids.keys())


def match_subjects(requested: Mapping[Any, float | None], names: set[str], table: ClassTable) -> dict[str, float]:
    """Return the height in meters of each of the class `names` that `requested` selects.

    `requested` maps a name, in any spelling, to a height, or to None for that of `get_default_height`.

    Raises:
        InputError: A requested name matches none of `names`.
    """
    heights: dict[str, float] = {}
    for label, meters in requested.items():
        matches = [name for name in names if is_same_label(name, str(label))]
        if not matches:
            raise InputError(f"The annotations have no class {label!r}. {suggest_choice(str(label), sorted(names))}")
        heights |= {name: meters or get_default_height(name, table) for name in matches}
    return heights


def get_default_height(name: str, table: ClassTable) -> float:
    """Return the height in meters that `table` has for the class `name` if it stands on the ground, else a person's."""
    occluder_class = table.known.get(table.find_class_name(name) or "")
    return (
        occluder_class.size
        if occluder_class and occluder_class.prior == "strong" and occluder_class.size
        else SUBJECT_HEIGHT_METERS
    )
