"""Occlusion instance augmentation (OIA): copy-paste of a library's occluders, at realistic scale and position."""

import lazy_loader

# The public names are in `__init__.pyi`. They are imported on first use, so `--help` never waits for numpy or torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
