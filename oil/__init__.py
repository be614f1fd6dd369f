"""The occlusion instance library: masked objects that hide people, in one file."""

from typing import TYPE_CHECKING

from fcformer_io import InputError
from fcformer_io.lazy import lazy_names

if TYPE_CHECKING:
    from oil.builder import build
    from oil.classes import CLASSES
    from oil.exporting import export
    from oil.library import Cutout, Library
    from oil.mining.miner import Mining
    from oil.review import write_review
    from oil.sheet import contact_sheet

__all__ = ["CLASSES", "Cutout", "InputError", "Library", "Mining", "build", "contact_sheet", "export", "write_review"]
__getattr__ = lazy_names(
    __name__,
    {
        "CLASSES": "classes",
        "Cutout": "library",
        "Library": "library",
        "Mining": "mining.miner",
        "build": "builder",
        "contact_sheet": "sheet",
        "export": "exporting",
        "write_review": "review",
    },
)
