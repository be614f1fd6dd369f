"""The options of feature recovery at inference time."""

from dataclasses import dataclass
from numbers import Integral

from fcformer_io.errors import InputError

_MAX_VALUES = {"neighbours": 100, "repeats": 20}


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """Options for FRT's feature recovery, which rebuilds each query's feature from its nearest gallery crops."""

    neighbours: int | None = None
    """The number of gallery crops that a query is rebuilt from: the paper's k. By default the run's."""
    repeats: int | None = None
    """The number of recovery iterations: the paper's s. By default the run's."""
    graph: bool = True
    """Rank each query's nearest gallery crops by graph matching (G), a learned part-by-part similarity."""
    transformer: bool = True
    """Rebuild the query with the recovery transformer, T."""
    rescore: bool = False
    """Also rank the rebuilt query's nearest gallery crops by G."""
    other_cameras: bool = False
    """In evaluation, exclude neighbors from the query's camera."""

    def __post_init__(self) -> None:
        """Raise `InputError` unless `neighbours` is None or 1 to 100, and `repeats` is None or 1 to 20."""
        for name, maximum in _MAX_VALUES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and 1 <= int(value) <= maximum):
                raise InputError(f"Recovery's {name} must be a whole number from 1 to {maximum}, not {value!r}.")
