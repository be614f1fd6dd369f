"""Random rectangles of noise: the control with which pastes of equal coverage are compared."""

import math
from collections.abc import Sequence

import numpy as np

from oia.rendering.crop_paster import OccludedImage

_MAX_ASPECT_RATIO = 3.3
"""That of random erasing (Zhong et al., 2020)."""


class RectanglePaster:
    """A `Paster` that fills a random rectangle of each crop with uniform noise.

    Args:
        coverage: The range (low, high), within (0, 1], of the fraction of a crop that its rectangle covers.
    """

    library = None
    cutout_count = 0
    has_bystanders = False

    def __init__(self, coverage: tuple[float, float]) -> None:
        self.coverage = coverage

    def occlude(
        self,
        images: Sequence[np.ndarray],
        rng: np.random.Generator,
        identities: Sequence[object] | None = None,
        bystander_images: Sequence[np.ndarray] | None = None,
    ) -> list[OccludedImage]:
        """Return a copy of each of `images`, uint8 [H, W, 3], with a random rectangle of noise, and its mask.

        The rectangle's area is sampled from `coverage`, and it lies wholly inside the image. `pastes` is empty, and
        `identities` and `bystander_images` are unused.
        """
        results = []
        for image in images:
            height, width = image.shape[:2]
            area = rng.uniform(*self.coverage) * height * width
            aspect_ratio = _MAX_ASPECT_RATIO ** rng.uniform(-1, 1)
            row_count = max(round(np.clip(math.sqrt(area * aspect_ratio), area / width, height)), 1)
            column_count = min(round(area / row_count), width)
            top, left = rng.integers((height - row_count + 1, width - column_count + 1))
            window = np.s_[top : top + row_count, left : left + column_count]
            pixels = image.copy()
            pixels[window] = rng.integers(256, size=pixels[window].shape, dtype=np.uint8)
            mask = np.zeros((height, width), np.float32)
            mask[window] = 1
            results.append(OccludedImage(pixels, mask, []))
        return results
