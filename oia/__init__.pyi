# The public names. Type checkers read this file, and lazy-loader imports each name on its first use.

from .commands.apply import apply as apply
from .commands.audit import audit as audit
from .commands.preview import preview as preview
from .planning.placement import InputError as InputError
from .transforms.baselines import CutMix as CutMix
from .transforms.baselines import CutOut as CutOut
from .transforms.baselines import MixUp as MixUp
from .transforms.baselines import PartialCrop as PartialCrop
from .transforms.baselines import RandomErasing as RandomErasing
from .transforms.occlude import Occlude as Occlude
from .transforms.ultralytics import UltralyticsOcclude as UltralyticsOcclude
