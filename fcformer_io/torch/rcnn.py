"""Loading weights into torchvision's Mask R-CNN and Keypoint R-CNN."""

import pickle
from pathlib import Path
from typing import Any

import torch

from fcformer_io.errors import InputError
from fcformer_io.torch.weights import LegacyFormatError, read_state_dict

CLASS_SCORES_KEY = "roi_heads.box_predictor.cls_score.weight"


class InvalidWeightsError(Exception):
    """A file does not hold weights of the expected R-CNN. The message is the reason."""


def read_rcnn_weights(file: Path) -> dict[str, Any]:
    """Read the state dict in `file`. Raises `InvalidWeightsError` unless it is that of a torchvision R-CNN."""
    try:
        state = read_state_dict(file)
    except LegacyFormatError:
        raise
    except InputError as error:
        has_objects = isinstance(error.__cause__, pickle.UnpicklingError) and "GLOBAL" in str(error.__cause__)
        reason = "it holds more than tensors, and loading it could run code" if has_objects else "it is damaged"
        raise InvalidWeightsError(reason) from error
    if CLASS_SCORES_KEY not in state:
        raise InvalidWeightsError(f"it has no {CLASS_SCORES_KEY}")
    return state


def prepare_for_inference(model: Any, state: dict[str, Any], device: torch.device, *, has_zero_epsilon: bool) -> None:
    """Load `state` into `model`, disable its input resizing, and move it to `device` in evaluation mode.

    Weights that do not fit `model` raise `InvalidWeightsError`.

    Args:
        has_zero_epsilon: The weights were trained with a batch norm epsilon of 0, as torchvision's COCO_V1 were.
    """
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise InvalidWeightsError(" ".join(str(error).split())[:300]) from error
    if has_zero_epsilon:
        # torchvision sets this only for weights that it downloads itself.
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.eps = 1e-30
    # By default it would upscale a 64 x 128 crop to 666 x 1333.
    model.transform.resize = lambda image, target=None: (image, target)
    model.eval().to(device, memory_format=torch.channels_last)
