"""The baseline augmentations of the FCFormer paper (Table VIII), and a partial-body crop.

Each accepts the same inputs as `Occlude`, and has its `p`, `seed`, `max_value`, `clip` and `pair`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fcformer_io.errors import InputError
from fcformer_io.images import IMAGENET_MEAN
from fcformer_io.torch.devices import copy_to_device
from oia.rendering.batch import crop_and_resize_rows
from oia.transforms.base import CallState, PairTransform

_MAX_ERASING_ATTEMPTS = 1000
_ERASING_LOG_ASPECT_RANGE = (math.log(0.3), math.log(3.3))
_NOISE_OFFSET_COUNT = 2**18
_MIN_MIXUP_WEIGHT = 0.02


class _Baseline(PairTransform):
    """A transform that blends a fill into images under a mask. Subclasses define `_sample_masks` and `_create_fill`."""

    def __init__(self, p: float = 0.5, *, seed: int | None = None, max_value: float = 1, clip: bool = False) -> None:
        super().__init__(p, seed, max_value, clip)

    def augment_batch(self, images: Tensor, identities: Sequence[object]) -> tuple[Tensor, Tensor]:
        """Augment every image of a training batch without validating it, which avoids a device synchronization.

        Args:
            images: float32 [N, H, W, 3] in [0, 1].
            identities: The identity in each image.

        Returns:
            The augmented images, and their occlusion masks, float32 [N, H, W, 1] in [0, 1].
        """
        call = CallState(1, identities=list(identities), selected_clips=list(range(len(images))))
        return self._augment_batch(images, torch.arange(len(images), device=images.device), call)

    def _augment_batch(self, images: Tensor, indices: Tensor, call: CallState) -> tuple[Tensor, Tensor]:
        """Blend the fill into `images` at `indices`, with one mask for each clip. Return them and their masks."""
        _, height, width, _ = images.shape
        mask = self._sample_masks(len(call.selected_clips), height, width, images.device)
        mask = mask.repeat_interleave(call.clip_length, dim=0)[..., None]
        return images[indices].lerp(self._create_fill(images, call), mask), mask

    def _sample_masks(self, count: int, height: int, width: int, device: torch.device) -> Tensor:
        """Sample the fill's opacity for each of `count` clips: float32 [count, height, width] in [0, 1]."""
        raise NotImplementedError

    def _create_fill(self, images: Tensor, call: CallState) -> Tensor:
        """Return the fill for those of `images`, float32 [N, H, W, 3], that `call` selects. It may need broadcasting.

        The default is a random clip of another identity. torchvision takes the adjacent image, which in a PK batch
        usually has the same identity. Raises `InputError` if the batch has only one identity.
        """
        identities = call.identities if call.identities else list(range(len(images) // call.clip_length))
        label_by_identity = {identity: label for label, identity in enumerate(identities)}
        labels = np.array([label_by_identity[identity] for identity in identities])
        is_other_identity = labels[call.selected_clips, None] != labels
        if not is_other_identity.any():
            raise InputError(
                f"{type(self).__name__} mixes images of different identities, but the input has only one identity. "
                "Pass a batch with at least two."
            )
        # The argmax of random scores is a uniform sample among the other identities' clips.
        partners = (is_other_identity * (1 + self._random.rng.random(is_other_identity.shape))).argmax(axis=1)
        return images.unflatten(0, (-1, call.clip_length))[_to_device(images.device, partners)].flatten(0, 1)


class RandomErasing(_Baseline):
    """Fill a random rectangle with uniform noise (Zhong et al., 2020).

    Args:
        p: The probability of augmenting each image.
        scale: The range of the rectangle's area, as a fraction of the image's.
        **options: `seed`, `max_value` and `clip`, as in `Occlude`.
    """

    def __init__(self, p: float = 0.5, scale: tuple[float, float] = (0.02, 0.33), **options: Any) -> None:
        super().__init__(p, **options)
        self.scale = _validate_fraction_range("scale", scale)

    def _sample_masks(self, count: int, height: int, width: int, device: torch.device) -> Tensor:
        """Sample `count` binary masks of one rectangle inside the image. Raise `InputError` if none of `scale` fits."""
        rng = self._random.rng
        sizes = np.empty((0, 2), np.int64)
        for _ in range(_MAX_ERASING_ATTEMPTS):
            areas = height * width * rng.uniform(*self.scale, 2 * count)
            aspects = np.exp(rng.uniform(*_ERASING_LOG_ASPECT_RANGE, 2 * count))
            candidates = np.rint(np.sqrt([areas * aspects, areas / aspects])).astype(np.int64).T.clip(1)
            sizes = np.concatenate([sizes, candidates[(candidates < (height, width)).all(axis=1)]])[:count]
            if len(sizes) == count:
                starts = rng.integers((height, width) - sizes + 1)
                return _rasterize_rectangles(starts, starts + sizes, height, width, device)
        raise InputError(
            f"No rectangle with `scale` {self.scale} fits an image of {height} x {width} pixels. Lower `scale`."
        )

    def _create_fill(self, images: Tensor, call: CallState) -> Tensor:
        """Return uniform noise in [0, 1) in the shape of the selected `images`. A clip's frames get the same noise."""
        image_size = math.prod(images.shape[1:])
        offsets = self._random.rng.integers(_NOISE_OFFSET_COUNT, size=len(call.selected_clips)).repeat(call.clip_length)
        noise = _get_noise_buffer(1 << (image_size + _NOISE_OFFSET_COUNT).bit_length(), images.device)
        return noise.unfold(0, image_size, 1)[_to_device(images.device, offsets)].unflatten(1, images.shape[1:])


class CutOut(_Baseline):
    """Fill a random square, which may extend beyond the image, with ImageNet's mean (DeVries and Taylor, 2017).

    Args:
        p: The probability of augmenting each image.
        side: The square's side, as a fraction of sqrt(H x W).
        **options: `seed`, `max_value` and `clip`, as in `Occlude`.
    """

    def __init__(self, p: float = 0.5, side: float = 0.5, **options: Any) -> None:
        super().__init__(p, **options)
        if not 0 < side <= 1:
            raise InputError(f"`side` must be a fraction in (0, 1], got {side}.")
        self.side = side

    def _sample_masks(self, count: int, height: int, width: int, device: torch.device) -> Tensor:
        """Sample `count` binary masks of one square with a uniform center, clipped to the image."""
        side = math.ceil(self.side * math.sqrt(height * width))
        starts = self._random.rng.integers((height, width), size=(count, 2)) - side // 2
        return _rasterize_rectangles(starts, starts + side, height, width, device)

    def _create_fill(self, images: Tensor, call: CallState) -> Tensor:
        """Return ImageNet's mean color, float32 [3], on the device of `images`."""
        # The paper sets normalized pixels to 0, which is the mean color before normalization.
        return _to_device(images.device, np.array(IMAGENET_MEAN, np.float32))


class CutMix(_Baseline):
    """Fill a random rectangle from another image of the batch (Yun et al., 2019). Labels are not mixed.

    Args:
        p: The probability of augmenting each image.
        alpha: The rectangle's fraction of the image's area is sampled from Beta(alpha, alpha).
        **options: `seed`, `max_value` and `clip`, as in `Occlude`.
    """

    def __init__(self, p: float = 0.5, alpha: float = 1.0, **options: Any) -> None:
        super().__init__(p, **options)
        self.alpha = _validate_alpha(alpha)

    def _sample_masks(self, count: int, height: int, width: int, device: torch.device) -> Tensor:
        """Sample `count` binary masks of one rectangle with the image's aspect ratio, clipped to the image."""
        rng = self._random.rng
        area_fractions = rng.beta(self.alpha, self.alpha, (count, 1))
        centers = rng.integers((height, width), size=(count, 2))
        half_sizes = (np.sqrt(area_fractions) * (height, width) / 2).astype(np.int64)
        # At least one pixel, because `pair` must change every image.
        return _rasterize_rectangles(centers - half_sizes, centers + half_sizes.clip(1), height, width, device)


class MixUp(_Baseline):
    """Blend in another image of the batch (Zhang et al., 2018). Labels are not mixed, so its weight is at most 0.5.

    Args:
        p: The probability of augmenting each image.
        alpha: The other image's weight is min(w, 1 - w), with w sampled from Beta(alpha, alpha).
        **options: `seed`, `max_value` and `clip`, as in `Occlude`.
    """

    def __init__(self, p: float = 0.5, alpha: float = 1.0, **options: Any) -> None:
        super().__init__(p, **options)
        self.alpha = _validate_alpha(alpha)

    def _sample_masks(self, count: int, height: int, width: int, device: torch.device) -> Tensor:
        """Sample `count` constant masks, each with one blend weight in [0.02, 0.5]."""
        samples = self._random.rng.beta(self.alpha, self.alpha, (count, 1, 1))
        weights = np.minimum(samples, 1 - samples).clip(_MIN_MIXUP_WEIGHT).astype(np.float32)
        return _to_device(device, weights).expand(-1, height, width)


class PartialCrop(_Baseline):
    """Crop the top of the image and resize it to the full height, like a detector's box of a half-occluded person.

    The mask marks the rows of the original image that were removed.

    Args:
        p: The probability of augmenting each image.
        keeps: The range of the fraction of the height that is kept.
        **options: `seed`, `max_value` and `clip`, as in `Occlude`.
    """

    _moves_pixels = True

    def __init__(self, p: float = 0.5, keeps: tuple[float, float] = (0.5, 1.0), **options: Any) -> None:
        super().__init__(p, **options)
        self.keeps = _validate_fraction_range("keeps", keeps)

    def _augment_batch(self, images: Tensor, indices: Tensor, call: CallState) -> tuple[Tensor, Tensor]:
        """Stretch the top rows of `images` at `indices` to the full height. Return them and masks of the other rows."""
        height, width = images.shape[1:3]
        fractions = self._random.rng.uniform(*self.keeps, len(call.selected_clips)).repeat(call.clip_length)
        row_counts = _to_device(images.device, np.rint(fractions * height).clip(1, height - 1).astype(np.int64))
        is_removed = torch.arange(height, device=images.device) >= row_counts[:, None]
        stretched = crop_and_resize_rows(images[indices], row_counts)
        return stretched, is_removed[:, :, None, None].expand(-1, -1, width, 1).float()


def _to_device(device: torch.device, values: np.ndarray) -> Tensor:
    """Convert `values` to a tensor of the same dtype on `device`."""
    return copy_to_device(torch.from_numpy(values), device)


def _rasterize_rectangles(
    starts: np.ndarray, ends: np.ndarray, height: int, width: int, device: torch.device
) -> Tensor:
    """Return binary masks, float32 [N, height, width], of rectangles from `starts` to exclusive `ends`.

    Both are int64 [N, 2], as row and column.
    """
    top, left, bottom, right = _to_device(device, np.hstack([starts, ends]))[..., None].unbind(dim=1)
    rows = torch.arange(height, device=device)
    columns = torch.arange(width, device=device)
    in_rows = (top <= rows) & (rows < bottom)
    in_columns = (left <= columns) & (columns < right)
    return (in_rows[:, :, None] & in_columns[:, None]).float()


@functools.lru_cache(maxsize=2)
def _get_noise_buffer(length: int, device: torch.device) -> Tensor:
    """Return fixed uniform noise, float32 [length] in [0, 1), cached on `device`.

    Each image reads it at a random offset, so that a seed gives the same noise on every device.
    """
    return _to_device(device, np.random.default_rng(0).random(length, np.float32))


def _validate_fraction_range(parameter: str, bounds: tuple[float, float]) -> tuple[float, float]:
    """Return `bounds` as a tuple if 0 < low <= high <= 1. Otherwise raise an `InputError` that names `parameter`."""
    if np.shape(bounds) != (2,) or not 0 < bounds[0] <= bounds[1] <= 1:
        raise InputError(f"`{parameter}` must be (low, high) with 0 < low <= high <= 1, got {bounds}.")
    return bounds[0], bounds[1]


def _validate_alpha(alpha: float) -> float:
    """Return `alpha`, or raise `InputError` unless it is positive and finite."""
    if not 0 < alpha < math.inf:
        raise InputError(f"`alpha` must be positive and finite, got {alpha}.")
    return alpha
