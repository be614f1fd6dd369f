"""Bystanders: occluders that are cut from another identity's crop with a fixed person-shaped alpha.

A bystander has the data set's own blur, noise and lighting, so only its position distinguishes it from the subject.
"""

import functools
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image

BYSTANDER = "bystander"
"""The class name of a bystander."""
BYSTANDER_INDEX = -1
"""The `Plan.cutout` of a bystander. Arrays with a row for each cut-out have an extra last row for it."""
BYSTANDER_MARGIN = 0.18
"""The fraction of a bystander's width, on each side, in which its alpha is 0."""

_FEATHER_WIDTH = 0.05
_MAX_UPRIGHT_ASPECT_RATIO = 0.7
_BUFFER_INTERVAL = 8
_BUFFER_CAPACITY = 32
_EXCLUDED_RECENT_COUNT = 4
_MAX_BUFFERED_HEIGHT = 384


def is_upright(height: int, width: int) -> bool:
    """Return whether `width` is at most 0.7 x `height`, as in a standing person's crop, which bystanders require."""
    return width <= _MAX_UPRIGHT_ASPECT_RATIO * height


def evaluate_bystander_alpha(y: Any, x: Any) -> Any:
    """Return the alpha, in [0, 1], of a fixed silhouette that a standing person nearly always fills in a re-ID crop.

    `y` and `x` are positions in the crop, from 0 at the top left to 1 at the bottom right. They are numpy arrays or
    torch tensors, and the result has their broadcast shape.
    """
    head = 0.15 * (1 - ((y - 0.115) / 0.095) ** 2).clip(0, 1) ** 0.5
    shoulders = ((y - 0.16) / 0.1).clip(0, 1) ** 0.5
    body = (0.3 - 0.16 * (y - 0.45).clip(0, 1)) * shoulders
    half_width = head + (body - head).clip(0, 1)
    return ((half_width - abs(x - 0.5)) / _FEATHER_WIDTH + 0.3).clip(0, 1) * (half_width > 0)


@functools.lru_cache(maxsize=8)
def render_bystander_alpha(height: int, width: int) -> np.ndarray:
    """Rasterize the bystander's silhouette to uint8 [height, width]. The result is cached: do not modify it."""
    y = (np.arange(height)[:, None] + 0.5) / height
    x = (np.arange(width) + 0.5) / width
    return np.rint(255 * evaluate_bystander_alpha(y, x)).astype(np.uint8)


def create_bystander_texture(crop: np.ndarray, max_value: float = 1) -> np.ndarray:
    """Add the bystander's alpha to `crop`, uint8 [H, W, 3] or float in [0, max_value]. Returns uint8 [H, W, 4].

    A `crop` with four channels is a previous result, and is returned without a copy.
    """
    if crop.shape[2] == 4:
        return crop
    crop = _to_uint8(crop, max_value)
    alpha = render_bystander_alpha(*crop.shape[:2])
    if crop.flags.c_contiguous:
        return cv2.insertChannel(alpha, cv2.cvtColor(crop, cv2.COLOR_RGB2RGBA), 3)
    return cv2.merge([*(crop[..., channel] for channel in range(3)), alpha])


def sample_bystander_indices(rng: np.random.Generator, identities: Sequence[object]) -> np.ndarray | None:
    """Sample, for each of N images with these `identities`, the index of an image of another identity, uniformly.

    Returns:
        int64 [N], or None if there are fewer than two identities.
    """
    label_by_identity = {identity: label for label, identity in enumerate(dict.fromkeys(identities))}
    if len(label_by_identity) < 2:
        return None
    labels = np.array([label_by_identity[identity] for identity in identities])
    # Sorted by label, the other identities' images are the cyclic range that starts after an image's own group.
    order = labels.argsort(kind="stable")
    counts = np.bincount(labels)
    return order[(counts.cumsum()[labels] + rng.integers(len(labels) - counts[labels])) % len(labels)]


class BystanderBuffer:
    """A bounded buffer of previous crops, which supplies bystanders when a transform gets one image per call.

    The most recent entries are never sampled, because a PK sampler yields one identity's crops consecutively.
    """

    def __init__(self) -> None:
        self._textures: dict[object, np.ndarray] = {}
        self._call_count = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # The buffer is pickled empty, so that a pickled transform contains no personal data.
        return BystanderBuffer, ()

    @property
    def is_ready(self) -> bool:
        """Whether the buffer has enough crops to sample from."""
        return len(self._textures) >= 2 * _EXCLUDED_RECENT_COUNT

    def add_crop(self, crop: np.ndarray | Image.Image, identity: object, max_value: float) -> None:
        """On every eighth call, store a copy of `crop` if it is upright, subsampled to at most 384 rows.

        It replaces any entry of the same identity. A full buffer evicts its oldest entry.

        Args:
            crop: An RGB PIL image, or [H, W, 3] as uint8 or float.
            identity: The identity in `crop`, or None if it is unknown.
            max_value: The value of white in a float `crop`.
        """
        self._call_count += 1
        if self._call_count % _BUFFER_INTERVAL:
            return
        pixels = to_array(crop)
        if not is_upright(*pixels.shape[:2]):
            return
        stride = -(-len(pixels) // _MAX_BUFFERED_HEIGHT)
        key = _get_crop_key(crop, identity)
        self._textures.pop(key, None)
        self._textures[key] = create_bystander_texture(pixels[::stride, ::stride], max_value)
        if len(self._textures) > _BUFFER_CAPACITY:
            self._textures.pop(next(iter(self._textures)), None)

    def sample_bystander(
        self, crop: np.ndarray | Image.Image, identity: object, rng: np.random.Generator
    ) -> np.ndarray:
        """Sample a stored crop that is not of `identity` or, if that is None, not `crop` itself.

        The 4 newest entries are excluded. It requires `is_ready`.

        Returns:
            The crop with the bystander's alpha: uint8 [h, w, 4]. Do not modify it.
        """
        excluded_key = _get_crop_key(crop, identity)
        keys = list(self._textures)[:-_EXCLUDED_RECENT_COUNT]
        if excluded_key in keys:
            keys.remove(excluded_key)
        return self._textures[keys[rng.integers(len(keys))]]


def to_array(image: np.ndarray | Image.Image) -> np.ndarray:
    """Convert an RGB PIL `image` to a new uint8 [H, W, 3]. An array is returned without a copy."""
    if isinstance(image, np.ndarray):
        return image
    # Pillow stores four bytes per pixel. OpenCV converts them to RGB twice as fast as Pillow does.
    padded = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(image.height, image.width, 4)
    return cv2.cvtColor(padded, cv2.COLOR_RGBA2RGB)


def _get_crop_key(crop: np.ndarray | Image.Image, identity: object) -> object:
    """Return `identity` or, if that is None, a fingerprint of `crop`: the bytes of a grid of about 8 x 8 pixels."""
    if identity is not None:
        return identity
    if isinstance(crop, np.ndarray):
        return crop[:: len(crop) // 8, :: crop.shape[1] // 8].tobytes()
    return crop.resize((8, 8), Image.Resampling.NEAREST).tobytes()


def _to_uint8(crop: np.ndarray, max_value: float) -> np.ndarray:
    """Convert a float `crop` in [0, max_value] to uint8. A uint8 one is returned without a copy."""
    if crop.dtype == np.uint8:
        return crop
    return np.rint(crop * np.float32(255 / max_value)).clip(0, 255).astype(np.uint8)
