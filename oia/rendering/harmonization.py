"""Harmonization: the image statistics to which a cut-out is matched. Functions take numpy arrays or torch tensors."""

import functools
import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from oia.planning.planner import BLUR_VARIANCE_UNIT
from oil.blur import estimate_blur_variance, sample_rows

MIN_SIGMA = 0.3
"""A blur with a smaller sigma, in pixels, is imperceptible and is skipped."""
KERNEL_RADIUS_SIGMAS = 2
"""The radius of a Gaussian kernel, as a multiple of its sigma."""
_MAX_SIGMA_AT_256X128 = 3  # scales with the square root of the image's area
_MAX_SIGMA = 8
MAX_KERNEL_RADIUS = KERNEL_RADIUS_SIGMAS * _MAX_SIGMA
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
"""The weights of red, green and blue in luma, as in JPEG."""
NOISE_PERIOD = 128
"""The side of the repeating noise tile, in pixels."""

_HAZE_FRACTION = 0.12
# The reference values are those of a typical source image of a cut-out.
_REFERENCE_BRIGHTNESS = 0.45
_REFERENCE_CHROMA_DETAIL = 0.45  # the mean absolute gradient of red minus blue, divided by that of green
_REFERENCE_NOISE_STD = 4 / 255
_MAX_CHROMA_RADIUS_SIGMAS = 6
_MAX_NOISE_STD = 16 / 255
_MAX_GRAYSCALE_CHROMA = 0.5 / 255  # the mean absolute difference between adjacent channels


class SceneStatistics(NamedTuple):
    """The blur, lighting, chroma compression and noise of one image, as Python values, or of N images, as tensors."""

    blur_variance: Any
    """float [N]: the variance of the image's blur, in square pixels."""
    gain: Any
    """float [N, 3], near 1: the factor for each channel of a cut-out's color in [0, 1]."""
    bias: Any
    """float [N, 3] in [0, 0.12]: the haze to add to each channel of that color."""
    chroma_radius: Any
    """float [N], integer-valued: the radius in pixels of a box filter that imitates the loss of chroma detail."""
    noise_std: Any
    """float [N] in [0, 16/255]: the standard deviation of the image's noise in excess of a typical cut-out's."""
    is_grayscale: Any
    """bool [N]: whether the image's three channels are equal, up to rounding."""


class _Measurements(NamedTuple):
    """Reductions over the sampled rows of one image, as floats, or of N images, as tensors [N]. White is 1."""

    blur_variance: Any
    """In square pixels, without an upper limit."""
    chroma_gradient: Any
    """The sum of absolute horizontal differences of red minus blue, at half resolution."""
    green_gradient: Any
    """The same sum for green."""
    noise_amplitude: Any
    """The harmonic mean of pairs of absolute second differences. Flat areas dominate it, so it ignores texture."""
    mean_chroma: Any
    """The mean absolute difference between adjacent channels of the columns' mean colors."""


def measure_scene(images: Any, max_value: float) -> SceneStatistics:
    """Estimate the blur, lighting, chroma loss and noise of RGB images, from about 12 of their rows.

    Args:
        images: One PIL image or array [H, W, 3], or a tensor [N, H, W, 3]. Each side has at least 8 pixels.
        max_value: The value of white in `images`.
    """
    is_pil = isinstance(images, Image.Image)
    height, width = images.size[::-1] if is_pil else images.shape[-3:-1]
    rows = _sample_pil_rows(images) if is_pil else sample_rows(images)
    # Lighting is measured at the left and right borders, because the subject's clothes would tint the occluder.
    if isinstance(rows, np.ndarray):
        measured, color = _measure_array(rows, max_value)
        brightness = sum(color) / 3
        gain: Any = [_compute_gain(channel, brightness) for channel in color]
        bias: Any = [_HAZE_FRACTION * channel for channel in color]
    else:
        measured, color = _measure_tensor(rows * (1 / max_value))
        gain = _compute_gain(color, color.mean(-1, keepdim=True))
        bias = _HAZE_FRACTION * color
    max_sigma = min(_MAX_SIGMA_AT_256X128 * math.sqrt(height * width / (256 * 128)), _MAX_SIGMA)
    blur_variance = _clip_values(measured.blur_variance, 0, max_sigma**2)
    # JPEG and video keep little chroma detail, so sharp chroma is the strongest cue that a region was pasted.
    chroma_detail = (measured.chroma_gradient + 1e-3) / (measured.green_gradient + 1e-3)
    lost_fraction = _clip_values(1.25 * (1 - chroma_detail / _REFERENCE_CHROMA_DETAIL), 0, 1)
    chroma_radius = _MAX_CHROMA_RADIUS_SIGMAS * lost_fraction * blur_variance**0.5
    excess_noise_variance = (0.32 * measured.noise_amplitude) ** 2 - _REFERENCE_NOISE_STD**2
    return SceneStatistics(
        blur_variance,
        gain,
        bias,
        chroma_radius=_clip_values(chroma_radius + 0.5, 0, MAX_KERNEL_RADIUS) // 1,
        noise_std=_clip_values(excess_noise_variance, 0, _MAX_NOISE_STD**2) ** 0.5,
        is_grayscale=measured.mean_chroma < _MAX_GRAYSCALE_CHROMA,
    )


def _measure_tensor(rows: Any) -> tuple[_Measurements, Any]:
    """Reduce `rows`, a tensor [N, h, w, 3] in [0, 1]. Also return the mean color of their borders, [N, 3]."""
    border_width = _get_border_width(rows.shape[2])
    column_means = rows.mean(1)
    border_color = (column_means[:, :border_width] + column_means[:, -border_width:]).mean(1) / 2
    red, green, blue = rows[:, ::2, ::2].unbind(-1)
    curvatures = rows[:, ::2, :, 1].diff(n=2).abs()
    measured = _Measurements(
        estimate_blur_variance(rows[..., 1]),
        chroma_gradient=(red - blue).diff().abs().sum((1, 2)),
        green_gradient=green.diff().abs().sum((1, 2)),
        noise_amplitude=1 / (1 / (curvatures[..., 3:] + curvatures[..., :-3] + 1 / 255)).mean((1, 2)),
        mean_chroma=column_means.diff().abs().mean((1, 2)),
    )
    return measured, border_color


def _measure_array(rows: np.ndarray, max_value: float) -> tuple[_Measurements, Any]:
    """Compute what `_measure_tensor` does for the `rows` of one image, [h, w, 3] in [0, max_value], as floats.

    The arrays are so small that the number of calls sets the time. OpenCV's `norm` subtracts and sums in one.
    """
    rows = np.multiply(rows, 1 / max_value, dtype=np.float32, order="C")
    row_count, column_count, _ = rows.shape
    border_width = _get_border_width(column_count)
    left_color = cv2.mean(rows[:, :border_width])
    right_color = cv2.mean(rows[:, -border_width:])
    column_sums = cv2.reduce(rows, 0, cv2.REDUCE_SUM)[0]
    green = cv2.extractChannel(rows, 1)
    chroma = rows[::2, ::2, 0] - rows[::2, ::2, 2]
    gradients = cv2.subtract(green[::2, 1:], green[::2, :-1])
    curvatures = cv2.absdiff(gradients[:, 1:], gradients[:, :-1])
    reciprocals = cv2.divide(1, cv2.addWeighted(curvatures[:, 3:], 1, curvatures[:, :-3], 1, 1 / 255))
    measured = _Measurements(
        float(estimate_blur_variance(green)),
        chroma_gradient=cv2.norm(chroma[:, 1:], chroma[:, :-1], cv2.NORM_L1),
        green_gradient=cv2.norm(green[::2, 2::2], green[::2, :-2:2], cv2.NORM_L1),
        noise_amplitude=1 / cv2.mean(reciprocals)[0],
        mean_chroma=cv2.norm(column_sums[:, 1:], column_sums[:, :-1], cv2.NORM_L1) / (2 * column_count * row_count),
    )
    return measured, [(left_color[channel] + right_color[channel]) / 2 for channel in range(3)]


def _sample_pil_rows(image: Image.Image) -> np.ndarray:
    """Return what `sample_rows` would for the array of the RGB `image`, without converting the other rows."""
    size, box = _locate_sampled_rows(*image.size)
    return np.frombuffer(image.resize(size, Image.Resampling.NEAREST, box).tobytes(), np.uint8).reshape(size[1], -1, 3)


@functools.lru_cache(maxsize=256)
def _locate_sampled_rows(width: int, height: int) -> tuple[tuple[int, int], tuple[float, float, float, float]]:
    """Return the size and box with which a nearest-neighbor `Image.resize` selects the pixels of `sample_rows`."""
    row_indices = sample_rows(np.broadcast_to(np.arange(height)[:, None, None], (height, width, 1)))
    row_count, column_count, _ = row_indices.shape
    first_row, second_row = row_indices[:2, 0, 0].tolist()
    step = second_row - first_row
    top = first_row + (1 - step) / 2
    left = (width - column_count) // 2
    return (column_count, row_count), (left, top, left + column_count, top + row_count * step)


def _get_border_width(column_count: int) -> int:
    """Return how many of `column_count` columns on each side are used to measure the lighting."""
    return max(1, column_count // 10)


def _compute_gain(channel_mean: Any, brightness: Any) -> Any:
    """Compute a channel's gain from its mean and the mean of all channels, `brightness`. They broadcast; white is 1."""
    brightness = _clip_values(brightness, 0, 1)
    # The exponents are small because the mean color depends on the background's albedo as much as on the lighting.
    exposure = (1 - _HAZE_FRACTION) * _clip_values((brightness / _REFERENCE_BRIGHTNESS) ** 0.4, 0.55, 1.15)
    return exposure * _clip_values(((abs(channel_mean) + 0.1) / (brightness + 0.1)) ** 0.3, 0.85, 1.15)


def has_obvious_color(image: np.ndarray | Image.Image, max_value: float) -> bool:
    """Return whether red and blue differ in any of up to 8 pixels of the middle row of `image`, PIL or [H, W, 3].

    The threshold is `max_value` / 64. True rules out a grayscale image, but False does not prove one.
    """
    pixels: Any
    if isinstance(image, np.ndarray):
        pixels = image[len(image) // 2, :: image.shape[1] // 8 + 1].tolist()
    else:
        width, height = image.size
        pixels = (image.getpixel((x, height // 2)) for x in range(0, width, width // 8 + 1))
    return any(abs(red - blue) > max_value / 64 for red, _, blue in pixels)


def _clip_values(values: Any, low: float, high: float) -> Any:
    """Clip `values`, a float or a tensor, to [low, high]."""
    if isinstance(values, float):
        return float(low if values < low else high if values > high else values)
    return values.clip(low, high)


def generate_noise(indices: Any) -> Any:
    """Hash int64 `indices` to float noise of the same shape, with mean 0 and standard deviation 1.

    Unlike a random generator, a hash gives the same values on every device.
    """
    hashed = indices
    for _ in range(2):
        hashed = ((hashed ^ (hashed >> 15)) * 0x2C1B3C6D + 0x297A2D39) & 0xFFFFFFFF
    return (((hashed >> 24) + ((hashed >> 16) & 255)) - 255) / 104.5


def compute_blur_sigma(scene: SceneStatistics, texture_variance: Any) -> Any:
    """Compute the sigma, in pixels, of the Gaussian blur that makes a cut-out as blurred as the image of `scene`.

    `texture_variance` is the cut-out's own blur, `Plan.blur_variance`. The result is a float for one image or a tensor
    [N] for a batch, and is 0 for a cut-out that is already as blurred.
    """
    return _clip_values(scene.blur_variance - texture_variance / BLUR_VARIANCE_UNIT, 0, math.inf) ** 0.5
