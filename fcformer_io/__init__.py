"""What `oil`, `oia` and `fcformer` all read and write. Only its `torch` sub-package imports torch."""

from pathlib import Path

from fcformer_io.errors import InputError

DATA_HOME = Path("data")
DEFAULT_LIBRARY = DATA_HOME / "library.oil"
RUNS_HOME = Path("runs")

__all__ = ["DATA_HOME", "DEFAULT_LIBRARY", "RUNS_HOME", "InputError"]
