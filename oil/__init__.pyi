# The public names. Type checkers read this file, and lazy-loader imports each name on its first use.

from ._build import build as build
from ._export import export as export
from .classes import CLASSES as CLASSES
from .classes import InputError as InputError
from .library import Cutout as Cutout
from .library import Library as Library
from .review import write_review as write_review
from .sheet import contact_sheet as contact_sheet
from .sources.mining.miner import Mining as Mining
