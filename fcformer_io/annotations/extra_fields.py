"""The fields that tools add to a JSON annotation: updating them after occlusion, and creating them for new objects."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fcformer_io.annotations.instance import InstanceEdit

_IDENTITY_FIELD = re.compile(r"(track|tracking|instance|object|person|ann|annotation)_?id|id", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"(\d{1,30})(\.0)?")
_SCORE_FIELDS = ("score", "conf", "confidence")
_OCCLUDED_FIELDS = ("occluded", "is_occluded", "isoccluded")
_VISIBILITY_FIELDS = ("visibility", "vis_ratio")
_ATTRIBUTE_FIELDS = ("attributes", "flags")
OCCLUSION_FIELDS = frozenset((*_OCCLUDED_FIELDS, *_VISIBILITY_FIELDS, *_ATTRIBUTE_FIELDS))
"""The fields whose values `update_occlusion_field` may change."""
_MAX_DEPTH = 8


def update_occlusion_field(name: str, value: Any, edit: InstanceEdit) -> Any:
    """Return the `value` of the field `name` after `edit`. Only the fields in `OCCLUSION_FIELDS` change.

    An "occluded" flag is set if `edit.is_occluded`, and a visibility is multiplied by `edit.visible_fraction`. Both are
    also updated inside `attributes` and `flags`.
    """
    if name in _ATTRIBUTE_FIELDS and isinstance(value, dict):
        return {key: _update_scalar(key, item, edit) for key, item in value.items()}
    return _update_scalar(name, value, edit)


def _update_scalar(name: str, value: Any, edit: InstanceEdit) -> Any:
    """Return `value` set if `name` is an occluded flag that `edit` sets, scaled if it is a visibility, or unchanged."""
    if name in _OCCLUDED_FIELDS and isinstance(value, int) and edit.is_occluded:
        return True if isinstance(value, bool) else value or 1
    if name in _VISIBILITY_FIELDS and isinstance(value, float) and 0 < value <= 1 and edit.visible_fraction < 1:
        return round(value * edit.visible_fraction, 5)
    return value


class FieldDefaults:
    """Creates the extra fields of a new object from those of a file's other objects.

    An identity gets an unused number, and a score is 1. A top-level number or string that is the same in every object
    is a convention of the file, such as `bbox_mode`, and is kept. Any other field gets the empty value of its type.
    """

    def __init__(self, objects: Iterable[Mapping[str, Any]], depth: int = 0) -> None:
        self._depth = depth
        columns: dict[str, list[Any]] = defaultdict(list)
        self._object_count = 0
        for fields in objects:
            self._object_count += 1
            for name, value in fields.items():
                columns[name].append(value)
        self._generators = {name: self._generate_values(name, values) for name, values in columns.items()}

    def create_fields(self) -> dict[str, Any]:
        """Return the default fields of one new, fully visible annotation. Each call gives new unused IDs."""
        return {name: next(generator) for name, generator in self._generators.items()}

    def _generate_values(self, name: str, values: list[Any]) -> Iterator[Any]:
        """Return an infinite iterator over new objects' values of the field `name`, given its existing `values`."""
        example = next((value for value in values if value is not None), None)
        if isinstance(example, dict) and self._depth < _MAX_DEPTH:
            nested = FieldDefaults((value for value in values if isinstance(value, dict)), self._depth + 1)
            return iter(nested.create_fields, None)
        if isinstance(example, list):
            is_vector = all(isinstance(item, int | float) for item in example)
            has_fixed_length = all(len(value) == len(example) for value in values if isinstance(value, list))
            return itertools.repeat([0] * len(example) if is_vector and has_fixed_length else [])
        if example is None or isinstance(example, bool | dict):
            return itertools.repeat(None if example is None else type(example)())
        if _IDENTITY_FIELD.fullmatch(name) and any(value not in (-1, None) for value in values):
            numbers = [int(match[1]) for value in values if (match := _WHOLE_NUMBER.fullmatch(str(value)))]
            return map(type(example), itertools.count(max(numbers, default=0) + 1))
        if not isinstance(example, str) and (name in _SCORE_FIELDS or name in _VISIBILITY_FIELDS):
            return itertools.repeat(1.0)
        is_in_every_object = self._depth == 0 and len(values) == self._object_count
        may_be_constant = is_in_every_object and name not in ("ignore", *_OCCLUDED_FIELDS)
        if all(value == example for value in values) and (may_be_constant or example == -1):
            return itertools.repeat(example)
        return itertools.repeat(type(example)())
