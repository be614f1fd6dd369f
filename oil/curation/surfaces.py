"""Synthetic surfaces: a background patch, extended into the shape of a wall, a pillar, a hedge or similar."""

from collections.abc import Callable

import cv2
import numpy as np

_SUPERSAMPLING = 2
"""The factor by which shapes are rendered larger and then downscaled, for antialiasing."""

_Layers = tuple[np.ndarray, np.ndarray]
"""A surface's mask, bool [H, W], and its shading factor, float [H, W]."""

ShapeGenerator = Callable[[np.random.Generator, np.ndarray, np.ndarray, float], _Layers]
"""A function of `rng`, the pixel centers `y` [H, 1] and `x` [1, W], and `width`. Lengths are divided by the height."""


def _generate_wall(rng: np.random.Generator, y: np.ndarray, x: np.ndarray, width: float) -> _Layers:
    """Return the mask and shading of a wall with a highlighted ledge, whose top slopes as if seen obliquely."""
    slope = rng.normal(0, 0.07)
    top_distance = y - slope * x + min(slope * width, 0)
    ledge = rng.uniform(0.03, 0.12)
    return top_distance > 0, np.where(
        top_distance < ledge, rng.uniform(1.05, 1.3), 1 - 0.25 * np.exp(-top_distance.clip(0) * 8)
    )


def _generate_door(rng: np.random.Generator, y: np.ndarray, x: np.ndarray, width: float) -> _Layers:
    """Return the mask and shading of a slightly tilted door, with a lighter or darker strip along each side."""
    side_distance = _compute_side_distance(rng, y, x, width)
    return side_distance > 0, np.where(side_distance < rng.uniform(0.01, 0.04), rng.uniform(0.6, 1.25), 1)


def _generate_pillar(rng: np.random.Generator, y: np.ndarray, x: np.ndarray, width: float) -> _Layers:
    """Return the mask and shading of a slightly tilted round pillar, which is darker toward its sides."""
    side_distance = _compute_side_distance(rng, y, x, width)
    return side_distance > 0, 0.6 + 0.45 * np.sqrt((side_distance / (width / 2)).clip(0, 1))


def _generate_railing(rng: np.random.Generator, y: np.ndarray, x: np.ndarray, width: float) -> _Layers:
    """Return the mask and shading of a railing: evenly spaced vertical bars and two sloping rails."""
    slope = rng.normal(0, 0.05)
    top_distance = y - slope * x + min(slope * width, 0)
    spacing = rng.uniform(0.11, 0.2)
    is_bar = (x % spacing < rng.uniform(0.025, 0.05)) & (top_distance > 0)
    is_rail = (np.abs(top_distance - 0.03) < 0.03) | (np.abs(top_distance - rng.uniform(0.2, 0.8)) < 0.02)
    return is_bar | is_rail, np.where(is_rail, 1.1, 0.85)


def _generate_foliage(rng: np.random.Generator, y: np.ndarray, x: np.ndarray, width: float) -> _Layers:
    """Return the mask and shading of a bush or hedge: a noisy superellipse that is darker toward the ground."""
    squareness = rng.uniform(2.5, 8)
    radius = (np.abs(2 * x / width - 1) ** squareness + np.abs(1 - y) ** squareness) ** (1 / squareness)
    return radius + _generate_edge_noise(rng, radius.shape) < 0.92, 1.1 - 0.35 * y + 0 * x


def _generate_branch(rng: np.random.Generator, y: np.ndarray, x: np.ndarray, width: float) -> _Layers:
    """Return the mask and shading of a leafy branch: an ellipse with a very noisy edge, darker toward the bottom."""
    radius = np.hypot(2 * x / width - 1, 2 * y - 1)
    return radius + 2.5 * _generate_edge_noise(rng, radius.shape) < 0.8, 0.9 - 0.2 * y + 0 * x


def _compute_side_distance(rng: np.random.Generator, y: np.ndarray, x: np.ndarray, width: float) -> np.ndarray:
    """Return the signed distance, [H, W], to the nearer side of a tilted strip of `width`; negative outside."""
    lean = rng.uniform(-0.04, 0.04)
    return (width - abs(lean)) / 2 - np.abs(x - width / 2 - lean * (y - 0.5))


def _generate_edge_noise(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Return float32 noise of `shape`, summed over three scales: branches, twigs and leaves."""
    total = np.zeros(shape, np.float32)
    for cell_count, strength in ((5, 0.025), (16, 0.018), (48, 0.02)):
        coarse = rng.normal(0, strength, (cell_count, cell_count * shape[1] // shape[0])).astype(np.float32)
        total += cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)
    return total


SURFACE_SHAPES: dict[str, tuple[ShapeGenerator, float, float]] = {
    "wall": (_generate_wall, 1, 2.6),
    "counter": (_generate_wall, 0.9, 2),
    "door": (_generate_door, 2, 0.8),
    "pillar": (_generate_pillar, 2.4, 0.5),
    "railing": (_generate_railing, 1, 2.4),
    "foliage": (_generate_foliage, 1, 1.7),
    "branch": (_generate_branch, 1, 1.4),
}
"""Each surface class's generator, and its height and width in multiples of the patch's side."""


def _extend_rows(texture: np.ndarray, row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Extend or crop `texture`, float32 [H, W, 3], to `row_count` rows, with no seam, symmetry or period.

    Its illumination is stretched, and its detail is rebuilt from strips at random offsets, which are cross-faded.
    """
    if row_count <= len(texture):
        return texture[:row_count]
    strip_height = len(texture) // 2
    overlap = strip_height // 4
    step = strip_height - overlap
    illumination = cv2.blur(texture, (1, len(texture) // 4))
    detail = texture - illumination
    # The squares of overlapping weights sum to 1, which preserves the contrast of uncorrelated strips.
    fade_in = np.sqrt((np.arange(overlap, dtype=np.float32) + 0.5) / overlap)
    weights = np.concatenate([fade_in, np.ones(step - overlap, np.float32), fade_in[::-1]])[:, None, None]
    extended = np.zeros((row_count + 2 * strip_height, *texture.shape[1:]), np.float32)
    for start in range(0, row_count + overlap, step):
        offset = rng.integers(len(texture) - strip_height + 1)
        extended[start : start + strip_height] += weights * detail[offset : offset + strip_height]
    return extended[overlap : overlap + row_count] + cv2.resize(illumination, (texture.shape[1], row_count))


def cut_surface(patch: np.ndarray, category: str, rng: np.random.Generator) -> np.ndarray:
    """Extend `patch`, uint8 [side, side, 3], into a random shape of the class `category`. Return uint8 [H, W, 4]."""
    generate_shape, height_ratio, width_ratio = SURFACE_SHAPES[category]
    side = len(patch)
    height = round(side * height_ratio)
    width = round(side * width_ratio)
    y = (np.arange(height * _SUPERSAMPLING, dtype=np.float32)[:, None] + 0.5) / (height * _SUPERSAMPLING)
    x = (np.arange(width * _SUPERSAMPLING, dtype=np.float32)[None] + 0.5) / (height * _SUPERSAMPLING)
    alpha, shading = (
        cv2.resize(layer.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
        for layer in generate_shape(rng, y, x, width / height)
    )
    # A child stream leaves `rng` as it is, so an image's next surface keeps the class that a review saw.
    (texture_rng,) = rng.spawn(1)
    color = _extend_rows(patch[:, :width].astype(np.float32), height, texture_rng)
    color = cv2.transpose(_extend_rows(cv2.transpose(color), width, texture_rng))
    planes = [cv2.multiply(plane, shading, dtype=cv2.CV_8U) for plane in cv2.split(color)]
    return cv2.merge([*planes, cv2.convertScaleAbs(alpha, alpha=255)])
