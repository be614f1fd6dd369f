"""The interface between the miner and the detector backends."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    import torch

MIN_SCORE = 0.5
"""Detections with a lower score are discarded. Curation applies a higher threshold."""
MAX_DETECTIONS = 30
"""The limit per image."""
PROPOSAL_COUNT = 300
"""Region proposals per image. torchvision and detectron2 default to 1,000, for small objects that curation rejects."""


class Detection(NamedTuple):
    """One detected object, with either a mask or a box."""

    label: str
    score: float
    mask: np.ndarray | None
    """Foreground probabilities, float32 [H, W] in [0, 1], at the size of the detector's input."""
    corners: tuple[float, ...] = ()
    """If `mask` is None, the box as (left, top, right, bottom), normalized to [0, 1]."""


def to_detections(
    labels: list[str], classes: "torch.Tensor", scores: "torch.Tensor", masks: "torch.Tensor"
) -> list[Detection]:
    """Convert one image's model outputs to detections.

    Args:
        labels: The class names.
        classes: Indices into `labels`, int64 [N].
        scores: Confidences, float [N] in [0, 1].
        masks: Foreground probabilities, float32 [N, H, W] in [0, 1].
    """
    rows = zip(classes.tolist(), scores.tolist(), masks.cpu().numpy(), strict=True)
    return [Detection(labels[class_index], score, mask) for class_index, score, mask in rows]


class Detector(Protocol):
    """A loaded model that predicts objects' masks or boxes."""

    cache_key: str
    """A string that changes with the weights and settings. It is part of each cached detection's key."""
    device: "torch.device"
    labels: list[str]
    shorter_side: int
    """The length in pixels to which an image's shorter side is resized."""
    max_longer_side: int
    """The limit in pixels on a resized image's longer side."""

    def detect(self, images: list[np.ndarray]) -> list[list[Detection]]:
        """Return the detections in each of `images`, RGB uint8 [H, W, 3], without resizing them."""
