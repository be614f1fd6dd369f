"""Near-duplicate detection that tolerates resizing, mirroring, brightness changes, recompression and another mask."""

from collections import defaultdict
from typing import NamedTuple

import cv2
import numpy as np

from oil.candidates import Candidate, Track
from oil.library import Cutout

_THUMBNAIL_SIDE = 16
_MIN_BOX_IOU = 0.7
_MIN_ALPHA_IOU = 0.9
_MIN_CORRELATION = 0.97
_MAX_COLOR_DISTANCE = 0.03
_MIN_STATIONARY_CORRELATION = 0.6
"""Low enough for lighting changes on a stationary object, but above that of two pedestrians at one position."""


class Fingerprint(NamedTuple):
    """A cut-out's origin and thumbnail, which near-duplicate detection compares."""

    image_digest: bytes
    video: str | None
    track: Track | None
    box: tuple[int, int, int, int]
    """Top, left, bottom and right in the source image."""
    alpha: np.ndarray
    """float32 [16, 16] in [0, 1]: the cut-out's opacity."""
    pattern: np.ndarray
    """float32 [16, 16]: the brightness minus its mean, with unit L2 norm."""
    color_key: np.ndarray
    """float32 [4]: the fractions of red, green and blue, and log(height / width) / 3."""


def compute_fingerprint(
    rgba: np.ndarray, image_digest: bytes, box: tuple[int, int, int, int], candidate: Candidate
) -> Fingerprint:
    """Return the 16 x 16 thumbnail, mean color and origin of the cut-out `rgba`, uint8 [H, W, 4].

    `image_digest` is the SHA-256 of the image of `candidate`, and `box` the top, left, bottom and right in it.
    """
    thumbnail = (
        cv2.resize(rgba, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA).astype(np.float32) / 255
    )
    alpha = thumbnail[..., 3]
    weights = thumbnail[..., 3:]
    mean = (thumbnail[..., :3] * weights).sum(axis=(0, 1)) / (alpha.sum() + 1e-6)
    pattern = (thumbnail[..., :3].sum(axis=2) - mean.sum()) * alpha
    color_key = np.append((mean + 0.01) / (mean + 0.01).sum(), np.log(rgba.shape[0] / rgba.shape[1]) / 3)
    pattern /= np.linalg.norm(pattern) + 1e-6
    return Fingerprint(
        image_digest, candidate.image.video, candidate.track, box, alpha, pattern, color_key.astype(np.float32)
    )


class DuplicateIndex:
    """An index of the fingerprints of selected cut-outs."""

    def __init__(self) -> None:
        self._by_image: dict[bytes, list[Fingerprint]] = defaultdict(list)
        self._by_video: dict[str | None, list[Fingerprint]] = defaultdict(list)
        self._by_class: dict[str, list[Fingerprint]] = defaultdict(list)
        self._color_keys: dict[str, np.ndarray] = defaultdict(lambda: np.empty((0, 4), np.float32))

    def add(self, cutout: Cutout, fingerprint: Fingerprint) -> None:
        """Index `fingerprint` by its image, its video and the class of `cutout`."""
        self._by_image[fingerprint.image_digest].append(fingerprint)
        self._by_video[fingerprint.video].append(fingerprint)
        self._by_class[cutout.category].append(fingerprint)
        self._color_keys[cutout.category] = np.vstack([self._color_keys[cutout.category], fingerprint.color_key])

    def has_duplicate(self, cutout: Cutout, fingerprint: Fingerprint) -> bool:
        """Return whether `fingerprint` matches an object of the same image or video, or of the class of `cutout`."""
        if any(is_same_box(fingerprint.box, other.box) for other in self._by_image[fingerprint.image_digest]):
            return True
        if fingerprint.video and any(
            _is_same_video_object(fingerprint, other) for other in self._by_video[fingerprint.video]
        ):
            return True
        similar_indices = np.flatnonzero(
            np.abs(self._color_keys[cutout.category] - fingerprint.color_key).max(axis=1) < _MAX_COLOR_DISTANCE
        )
        return any(
            _has_similar_thumbnail(fingerprint, self._by_class[cutout.category][index]) for index in similar_indices
        )


def _is_same_video_object(first: Fingerprint, second: Fingerprint) -> bool:
    """Return whether two cut-outs of one video show the same object.

    If both have tracks, those must be equal. Otherwise their boxes must overlap and their patterns correlate.
    """
    if first.track is not None and second.track is not None:
        return first.track == second.track
    return is_same_box(first.box, second.box) and np.vdot(first.pattern, second.pattern) > _MIN_STATIONARY_CORRELATION


def _has_similar_thumbnail(first: Fingerprint, second: Fingerprint) -> bool:
    """Return whether two fingerprints match in pattern and alpha, directly or with one mirrored."""
    for step in (1, -1):
        if np.vdot(first.pattern, second.pattern[:, ::step]) > _MIN_CORRELATION:
            alpha = second.alpha[:, ::step]
            if np.minimum(first.alpha, alpha).sum() > _MIN_ALPHA_IOU * np.maximum(first.alpha, alpha).sum():
                return True
    return False


def is_same_box(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Return whether the IoU of two boxes, each as top, left, bottom and right, exceeds `_MIN_BOX_IOU`."""
    height = max(min(first[2], second[2]) - max(first[0], second[0]), 0)
    width = max(min(first[3], second[3]) - max(first[1], second[1]), 0)
    intersection = height * width
    union = sum((bottom - top) * (right - left) for top, left, bottom, right in (first, second)) - intersection
    return intersection > _MIN_BOX_IOU * union
