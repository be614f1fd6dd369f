"""Random numbers and noise fields that are the same on every machine."""

import hashlib
import math
import random
from collections.abc import Sequence

import numpy as np

_FIELD_SHAPE = (384, 416)
_UNIT_STD_GAIN = 4.6  # the reciprocal of the standard deviation of interpolated uniform noise


def generate_uniform(key: str, *shape: int) -> np.ndarray:
    """Return deterministic pseudo-random float32 of `shape`, uniform in [0, 1), from the SHAKE-128 hash of `key`."""
    integers = np.frombuffer(hashlib.shake_128(key.encode()).digest(2 * math.prod(shape)), "<u2")
    return integers.reshape(shape).astype(np.float32) / 65536


class NoiseFields:
    """A cache of large noise fields. Cropping one is much faster than generating noise for each cut-out."""

    def __init__(self) -> None:
        self._fields: dict[tuple[int, int, int], np.ndarray] = {}

    def get_field(self, cell_height: int, cell_width: int, octaves: int) -> np.ndarray:
        """Return value noise with cells of this size in pixels: float32 [384, 416], with mean 0 and deviation near 1.

        Each further octave has half the cell size and 0.7 times the amplitude.
        """
        key = cell_height, cell_width, octaves
        if key in self._fields:
            return self._fields[key]
        if octaves > 1:
            finer = self.get_field(max(cell_height // 2, 1), max(cell_width // 2, 1), octaves - 1)
            field = 0.7 * (self.get_field(cell_height, cell_width, 1) + finer)
        else:
            height, width = _FIELD_SHAPE
            lattice = generate_uniform(f"{key}", width // cell_width + 2, height // cell_height + 2)
            columns = _interpolate_rows((lattice - 0.5) * _UNIT_STD_GAIN, cell_width, width)
            field = _interpolate_rows(np.ascontiguousarray(columns.T), cell_height, height)
        self._fields[key] = field
        return field


def _interpolate_rows(rows: np.ndarray, factor: int, row_count: int) -> np.ndarray:
    """Upsample `rows`, [n, W], by `factor` along axis 0 with smoothstep interpolation, and keep `row_count` rows."""
    fraction = np.arange(factor, dtype=np.float32)[:, None] / factor
    weight = fraction * fraction * (3 - 2 * fraction)
    starts = rows[:-1, None]
    increments = (rows[1:, None] - starts) * weight
    upsampled = starts + increments
    return upsampled.reshape(-1, rows.shape[1])[:row_count]


class Sampler:
    """A random number source for drawing one occluder, whose output for `seed` is the same on every machine."""

    def __init__(self, seed: str, noise_fields: NoiseFields) -> None:
        self._random = random.Random(seed).random
        self._noise_fields = noise_fields

    def sample_uniform(self, low: float, high: float) -> float:
        """Sample a float in [low, high)."""
        return low + (high - low) * self._random()

    def sample_bool(self, probability: float) -> bool:
        """Return true with `probability`."""
        return self._random() < probability

    def sample_index(self, count: int) -> int:
        """Sample an integer in [0, count)."""
        return int(self._random() * count)

    def choose_item[Item](self, items: Sequence[Item]) -> Item:
        """Sample one of `items`."""
        return items[self.sample_index(len(items))]

    def sample_array(self, *shape: int) -> np.ndarray:
        """Sample float32 of `shape`, uniform in [0, 1)."""
        return generate_uniform(self._random().hex(), *shape)

    def sample_color(self, palette: Sequence[int]) -> np.ndarray:
        """Sample a color near one of `palette`, given as 0xRRGGBB: float32 [3, 1, 1], about [0, 1]."""
        channels = self.choose_item(palette).to_bytes(3)
        gain = self.sample_uniform(0.85, 1.1) / 255
        color = [channel * gain * self.sample_uniform(0.975, 1.025) for channel in channels]
        return np.array(color, np.float32).reshape(3, 1, 1)

    def sample_noise(self, shape: Sequence[int], cell_height: int, cell_width: int, octaves: int = 1) -> np.ndarray:
        """Return smooth noise of `shape` (H, W), float32 with mean 0 and deviation near 1, cropped from a cached field.

        The cell sizes are its feature sizes in pixels, and each further octave adds finer detail. Do not modify it.
        """
        top = self.sample_index(_FIELD_SHAPE[0] - shape[0])
        left = self.sample_index(_FIELD_SHAPE[1] - shape[1])
        field = self._noise_fields.get_field(cell_height, cell_width, octaves)
        return field[top : top + shape[0], left : left + shape[1]]
