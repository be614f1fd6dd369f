"""The validated settings of a paste, and the sampling weights that follow from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, get_args

import numpy as np

from fcformer_io.errors import InputError, suggest_choice
from oia.planning.bystanders import BYSTANDER
from oil.classes import CLASSES, MIN_COVERAGE, ClassTable
from oil.library import Library

type Rule = Literal["hidden", "box"]
"""What coverage measures: the occluded area, with life-size occluders; or, as in the paper, the occluder's box."""

DEFAULT_COVERAGE = {"hidden": (MIN_COVERAGE, 0.7), "box": (0.1, 0.7)}
DEFAULT_SURFACES = 0.6
DEFAULT_BYSTANDERS = 0.3
DEFAULT_MIN_SUBJECT_AREA = 400
KINDS = ("objects", "surfaces", "bystanders")
MAX_OCCLUDERS = 8
_MIN_CUSTOM_FRACTION = 0.5
"""The fraction of a kind's weight that user-defined classes get at least, however few cut-outs they have."""
REGIONS = {
    "head": (0, 0, 1 / 3, 1),
    "torso": (1 / 3, 0, 2 / 3, 1),
    "legs": (2 / 3, 0, 1, 1),
    "left": (0, 0, 1, 1 / 2),
    "right": (0, 1 / 2, 1, 1),
}
"""Each region's top, left, bottom and right, normalized to the subject's box."""


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The settings that select occluders and their positions and sizes. `Occlude` documents each field.

    Construction validates them, and converts `coverage` and `occluders` to (low, high) pairs.
    """

    coverage: Any = None
    rule: Rule = "hidden"
    occluders: Any = (1, 1)
    surfaces: float = DEFAULT_SURFACES
    bystanders: float = DEFAULT_BYSTANDERS
    classes: Any = None
    class_weights: Mapping[str, float] = field(default_factory=dict)
    region: str | None = None
    held_out: bool = False
    min_subject_area: int = DEFAULT_MIN_SUBJECT_AREA

    def __post_init__(self) -> None:
        rules = get_args(Rule.__value__)
        if self.rule not in rules:
            raise InputError(f"Unknown `rule` {self.rule!r}. {suggest_choice(str(self.rule), rules)}")
        coverage = _parse_range(DEFAULT_COVERAGE[self.rule] if self.coverage is None else self.coverage, Real)
        occluders = _parse_range(self.occluders, Integral)
        if coverage is None or not (0 <= coverage[0] <= coverage[1] <= 1 and coverage[1] > 0):
            raise InputError(
                "`coverage` must be a fraction in (0, 1], or (low, high) with 0 <= low <= high <= 1 and high > 0, "
                f"got {self.coverage}."
            )
        if occluders is None or not 1 <= occluders[0] <= occluders[1] <= MAX_OCCLUDERS:
            raise InputError(
                f"`occluders` must be an integer from 1 to {MAX_OCCLUDERS}, or a range (low, high) of those, "
                f"got {self.occluders}."
            )
        for name, fraction in (("surfaces", self.surfaces), ("bystanders", self.bystanders)):
            if not isinstance(fraction, Real) or not 0 <= float(fraction) <= 1:
                raise InputError(f"`{name}` must be a fraction between 0 and 1, got {fraction!r}.")
        if not isinstance(self.min_subject_area, Integral) or self.min_subject_area < 1:
            raise InputError(f"`min_subject_area` must be a pixel count of at least 1, got {self.min_subject_area!r}.")
        if self.region is not None:
            _check_region(self.region, coverage[1])
        for name, weight in self.class_weights.items():
            if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
                raise InputError(f"`class_weights` must be finite numbers >= 0, got {weight!r} for {name!r}.")
        classes = [self.classes] if isinstance(self.classes, str) else self.classes
        class_weights = {name: float(weight) for name, weight in self.class_weights.items()}
        object.__setattr__(self, "coverage", tuple(map(float, coverage)))
        object.__setattr__(self, "occluders", tuple(map(int, occluders)))
        object.__setattr__(self, "surfaces", float(self.surfaces))
        object.__setattr__(self, "bystanders", float(self.bystanders))
        object.__setattr__(self, "min_subject_area", int(self.min_subject_area))
        object.__setattr__(self, "classes", None if classes is None else list(classes))
        object.__setattr__(self, "class_weights", class_weights)

    def compute_weights(self, library: Library) -> np.ndarray:
        """Compute the sampling weight of each cut-out of `library` and, last, of a bystander.

        Objects, surfaces and bystanders get their fractions of the total, before `class_weights` multiply them. With
        `rule="box"`, every object has the weight 1 instead. A cut-out outside `classes` or the `held_out` split has 0.

        Returns:
            float64 [len(library) + 1], non-negative and not normalized.

        Raises:
            InputError: A requested class is unknown or not in `library`, or every weight is 0.
        """
        class_table = ClassTable(known=library.classes)
        categories = get_categories(library)
        is_usable = np.array([*(entry.held_out == self.held_out for entry in library.entries), self.rule == "hidden"])
        subset = "held-out cut-outs" if self.held_out else "cut-outs for training"
        if not is_usable[:-1].any():
            raise InputError(f"{library.path} has no {subset}. Build it from more images.")
        available = dict.fromkeys(categories[is_usable].tolist())

        def resolve_class(alias: str, is_required: bool = True) -> str:
            name = class_table.find_class_name(alias) or (BYSTANDER if alias.removesuffix("s") == BYSTANDER else None)
            if name is None:
                raise InputError(f"Unknown class {alias!r}. {suggest_choice(alias, available)}")
            if is_required and name not in available:
                raise InputError(
                    f"{library.path} has no {subset} of the class {name!r}. Choose from: {', '.join(available)}."
                )
            return name

        kinds = get_kinds(library)
        if self.classes is not None:
            is_usable &= np.isin(categories, [resolve_class(alias) for alias in self.classes])
        elif self.rule == "box":
            is_usable &= kinds == "objects"
        cutout_fraction = 1 - self.bystanders
        fractions = (cutout_fraction * (1 - self.surfaces), cutout_fraction * self.surfaces, self.bystanders)
        weights = np.zeros(len(categories))
        is_custom = ~np.isin(categories, list(CLASSES))
        for kind, fraction in zip(KINDS, fractions, strict=True):
            is_member = is_usable & (kinds == kind)
            weights[is_member] = 1 if self.rule == "box" else _split_weight(fraction, is_custom[is_member])
        for alias, weight in self.class_weights.items():
            weights[categories == resolve_class(alias, is_required=weight > 0)] *= weight
        if not weights.any():
            raise InputError(
                "`classes`, `class_weights`, `surfaces` and `bystanders` give every occluder a weight of 0. "
                "Allow at least one class."
            )
        return weights


def _split_weight(total: float, is_custom: np.ndarray) -> np.ndarray:
    """Divide the weight `total` among N cut-outs, and return their weights, float64 [N].

    They are equal, unless that gives less than half to the user-defined cut-outs, where `is_custom`, bool [N].
    """
    custom_count = int(is_custom.sum())
    standard_count = len(is_custom) - custom_count
    custom_weight = _MIN_CUSTOM_FRACTION / (1 - _MIN_CUSTOM_FRACTION) * standard_count / max(custom_count, 1)
    weights = np.where(is_custom, max(custom_weight, 1), 1)
    return total * weights / weights.sum()


def get_kinds(library: Library) -> np.ndarray:
    """Return the kind, one of `KINDS`, of each cut-out and, last, of a bystander: str [len(library) + 1]."""
    surface_flags = (library.classes[entry.category].surface for entry in library.entries)
    return np.array([*("surfaces" if is_surface else "objects" for is_surface in surface_flags), "bystanders"])


def get_categories(library: Library) -> np.ndarray:
    """Return the class name of each cut-out and, last, of a bystander: str [len(library) + 1].

    `Plan.cutout` indexes the result.
    """
    return np.array([*(entry.category for entry in library.entries), BYSTANDER])


def check_probability(p: float) -> None:
    """Raise `InputError` unless `p` is in [0, 1]."""
    if not isinstance(p, Real) or not 0 <= p <= 1:
        raise InputError(f"`p` must be a probability between 0 and 1, got {p!r}.")


def _check_region(region: str, max_coverage: float) -> None:
    """Raise `InputError` unless `region` is in `REGIONS` and large enough for `max_coverage`."""
    if region not in REGIONS:
        raise InputError(f"Unknown `region` {region!r}. {suggest_choice(str(region), REGIONS)}")
    top, left, bottom, right = REGIONS[region]
    limit = math.floor(9.5 * (bottom - top) * (right - left)) / 10  # 95% of its area, rounded down to a tenth
    if max_coverage > limit:
        raise InputError(f"With `region` {region!r}, `coverage` must be at most {limit}, got {max_coverage}.")


def _parse_range(value: Any, number_type: type) -> tuple[Any, Any] | None:
    """Convert a number or a pair of numbers of `number_type` to (low, high). Return None for anything else."""
    pair = tuple(value) if isinstance(value, tuple | list | np.ndarray) else (value, value)
    return pair if len(pair) == 2 and all(isinstance(bound, number_type) for bound in pair) else None
