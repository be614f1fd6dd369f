"""The single-image renderer, which composites a planned occluder with OpenCV on the CPU."""

import functools
import math
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from oia.planning.bystanders import BYSTANDER_INDEX, BYSTANDER_MARGIN, create_bystander_texture
from oia.planning.planner import UNUSED, Plan
from oia.rendering.harmonization import (
    KERNEL_RADIUS_SIGMAS,
    LUMA_WEIGHTS,
    MIN_SIGMA,
    NOISE_PERIOD,
    SceneStatistics,
    compute_blur_sigma,
    generate_noise,
)
from oil.library import Library

_UINT8_SCALE = np.float32(1 / 255)
# Affine color transforms, with a row for each output channel.
_RGB_TO_RGB = [(1.0, 0.0, 0.0, 0.0), (0.0, 1.0, 0.0, 0.0), (0.0, 0.0, 1.0, 0.0)]
_RGB_TO_GRAY = [(*LUMA_WEIGHTS, 0.0)] * 3
_YCRCB_TO_RGB = [(1.0, 1.403, 0.0, -179.6), (1.0, -0.714, -0.344, 135.4), (1.0, 0.0, 1.773, -226.9)]
_RGBA_TO_GRAY_RGBA = np.array([*_RGB_TO_GRAY, (0, 0, 0, 1)])
_NOISE_LEVELS_PER_STD = 52
"""The scale at which the noise, which is within 2.45 standard deviations, fits uint8 around 128."""


@dataclass
class Patch:
    """The part of an occluder that is inside the image, resampled to the image's pixels.

    Attributes:
        rgba: uint8 [h, w, 4].
        top: The image row of the first row of `rgba`.
        left: The image column of its first column.
    """

    rgba: np.ndarray
    top: int
    left: int

    @property
    def window(self) -> tuple[slice, slice]:
        """The rows and columns of the image that the patch covers."""
        height, width, _ = self.rgba.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    @functools.cached_property
    def color(self) -> np.ndarray:
        """A contiguous copy of the RGB channels: uint8 [h, w, 3]."""
        return cv2.cvtColor(self.rgba, cv2.COLOR_RGBA2RGB)

    @functools.cached_property
    def alpha(self) -> np.ndarray:
        """A contiguous copy of the alpha channel: uint8 [h, w]."""
        return cv2.extractChannel(self.rgba, 3)


def render_plan(
    library: Library,
    plan: Plan[int],
    image: np.ndarray | Image.Image,
    mask: np.ndarray | None = None,
    scene: SceneStatistics | None = None,
    bystander_image: np.ndarray | None = None,
    max_value: float = 1,
) -> float:
    """Composite the occluder of `plan`, a cut-out or a bystander, onto `image` in place.

    An `UNUSED` plan or a box outside the image changes nothing and returns 0. A bystander is not harmonized, except
    that it is converted to gray for a grayscale `scene`.

    Args:
        library: The library that `plan.cutout` indexes.
        plan: The occluder and its box.
        image: An RGB PIL image, or uint8 or float [H, W, 3], which may be a view of a [3, H, W] array.
        mask: float32 [H, W] in [0, 1], the occlusion mask so far. The occluder is added to it in place.
        scene: The image's statistics, to which a cut-out is harmonized. None skips harmonization.
        bystander_image: The crop from which a bystander is cut, as `create_bystander_texture` accepts it. Required if
            `plan` is a bystander.
        max_value: The value of white in float images.

    Returns:
        The fraction of the image that this occluder covers, or 0 if `mask` is None.
    """
    if plan.cutout == UNUSED:
        return 0.0
    if plan.cutout == BYSTANDER_INDEX and bystander_image is not None:
        texture = create_bystander_texture(bystander_image, max_value)
        if scene and scene.is_grayscale:
            texture = cv2.transform(texture, _RGBA_TO_GRAY_RGBA)
        scene = None
    else:
        texture = library.get_texture(plan.cutout, plan.offset, plan.texture_height, plan.texture_width)
    height, width = image.shape[:2] if isinstance(image, np.ndarray) else image.size[::-1]
    patch = render_patch(texture, plan, height, width, scene)
    if patch is None:
        return 0.0
    color = harmonize_color(patch, plan, scene) if scene else None
    if isinstance(image, np.ndarray):
        blend_patch(image[patch.window], patch.color if color is None else color, patch.alpha, max_value)
    else:  # Pillow blends faster than the image converts to an array and back
        opacity = _wrap_rgba(patch.rgba)
        source = opacity if color is None else _wrap_rgba(cv2.cvtColor(color, cv2.COLOR_RGB2RGBA))
        image.paste(source, (patch.left, patch.top), opacity)
    if mask is None:
        return 0.0
    mask_window = mask[patch.window]
    mask_window += (1 - mask_window) * (patch.alpha / np.float32(255))
    return cv2.sumElems(patch.alpha)[0] / (255 * mask.size)


def _wrap_rgba(rgba: np.ndarray) -> Image.Image:
    """Return a PIL image that shares the memory of `rgba`, contiguous uint8 [h, w, 4]."""
    return Image.frombuffer("RGBA", rgba.shape[1::-1], rgba, "raw", "RGBA", 0, 1)


def render_patch(
    texture: np.ndarray, plan: Plan[int], height: int, width: int, scene: SceneStatistics | None
) -> Patch | None:
    """Resample an occluder to the pixels of an image, without compositing it.

    Args:
        texture: uint8 [h, w, 4]: the occluder, as RGBA.
        plan: Its box in the image, its flip, and its own blur.
        height: The image's height in pixels.
        width: The image's width in pixels.
        scene: The image's statistics, whose blur the occluder gets. None adds no blur.

    Returns:
        The part that is inside the image, or None if there is none.
    """
    sigma = compute_blur_sigma(scene, plan.blur_variance) if scene else 0.0
    radius = math.ceil(KERNEL_RADIUS_SIGMAS * sigma) if sigma >= MIN_SIGMA else 0
    top = max(plan.top - radius, 0)
    # Over a third of a bystander's box is transparent. Bilinear sampling spreads its alpha by one texel.
    is_bystander = plan.cutout == BYSTANDER_INDEX
    inset = int(plan.width * max(BYSTANDER_MARGIN - 1 / texture.shape[1], 0)) if is_bystander else 0
    left = max(plan.left + inset - radius, 0)
    bottom = min(plan.top + plan.height + radius, height)
    right = min(plan.left + plan.width - inset + radius, width)
    if bottom <= top or right <= left:
        return None
    rgba = _resample_texture(texture, plan, top, left, bottom - top, right - left)
    if radius:
        # The margin is transparent but keeps the replicated border color, so that the blurred edge has no halo.
        alpha = rgba[..., 3]
        first_row = plan.top - top
        first_column = plan.left - left
        alpha[: max(first_row, 0)] = 0
        alpha[max(first_row + plan.height, 0) :] = 0
        alpha[:, : max(first_column, 0)] = 0
        alpha[:, max(first_column + plan.width, 0) :] = 0
        # From 7 taps, this is two to three times as fast as the fixed-point `cv2.GaussianBlur`.
        kernel = cv2.getGaussianKernel(2 * radius + 1, sigma, cv2.CV_32F)
        rgba = cv2.sepFilter2D(rgba, -1, kernel, kernel, borderType=cv2.BORDER_REPLICATE)
    return Patch(rgba, top, left)


def harmonize_color(patch: Patch, plan: Plan[int], scene: SceneStatistics) -> np.ndarray:
    """Return the color of `patch` with the chroma loss, lighting and noise of `scene`: uint8 [h, w, 3], RGB.

    The noise is anchored at the box of `plan`. For a grayscale `scene`, the color and the noise are gray.
    """
    if scene.chroma_radius and not scene.is_grayscale:
        kernel_size = 2 * int(scene.chroma_radius) + 1
        ycrcb = cv2.cvtColor(patch.rgba, cv2.COLOR_RGB2YCrCb)
        color = cv2.blur(ycrcb, (kernel_size, kernel_size), borderType=cv2.BORDER_REPLICATE)
        cv2.mixChannels([ycrcb], [color], [0, 0])  # restores the sharp luma
        to_rgb = _YCRCB_TO_RGB
    else:
        color = cv2.cvtColor(patch.rgba, cv2.COLOR_RGBA2RGB)
        to_rgb = _RGB_TO_GRAY if scene.is_grayscale else _RGB_TO_RGB
    color_matrix = [
        (gain * first, gain * second, gain * third, gain * offset + 255 * bias)
        for (first, second, third, offset), gain, bias in zip(to_rgb, scene.gain, scene.bias, strict=True)
    ]
    cv2.transform(color, np.array(color_matrix), color)
    if not scene.noise_std:
        return color
    height, width = color.shape[:2]
    row = (patch.top - plan.top) % NOISE_PERIOD
    column = (patch.left - plan.left) % NOISE_PERIOD
    tile = _get_noise_tiles(scene.is_grayscale)[row : row + NOISE_PERIOD, column : column + NOISE_PERIOD]
    noise = cv2.repeat(tile, math.ceil(height / NOISE_PERIOD), math.ceil(width / NOISE_PERIOD))[:height, :width]
    weight = scene.noise_std * 255 / _NOISE_LEVELS_PER_STD
    return cv2.addWeighted(color, 1, noise, weight, -128 * weight, color)


@functools.cache
def _get_noise_tiles(is_grayscale: bool) -> np.ndarray:
    """Return 2 x 2 periods of the noise, with equal channels if `is_grayscale`: uint8 [256, 256, 3] with mean 128."""
    noise = generate_noise(np.arange(3 * NOISE_PERIOD**2)).reshape(NOISE_PERIOD, NOISE_PERIOD, 3)
    tile = np.rint(128 + _NOISE_LEVELS_PER_STD * noise).astype(np.uint8)
    return np.tile(tile[..., :1], (2, 2, 3)) if is_grayscale else np.tile(tile, (2, 2, 1))


def _resample_texture(texture: np.ndarray, plan: Plan[int], top: int, left: int, height: int, width: int) -> np.ndarray:
    """Stretch `texture`, uint8 [h, w, 4], bilinearly over the box of `plan`, and return a window of the result.

    The window has `top`, `left`, `height` and `width` in image pixels, and is uint8 [height, width, 4]. Outside the
    box, the texture's border is replicated.
    """
    # The matrix maps pixel centers of the window to texture coordinates.
    row_step = len(texture) / plan.height
    column_step = texture.shape[1] / plan.width
    first_row = (top - plan.top + 0.5) * row_step - 0.5
    first_column = (left - plan.left + 0.5) * column_step - 0.5
    if plan.flip:
        column_step = -column_step
        first_column = texture.shape[1] - 1 - first_column
    return cv2.warpAffine(
        texture,
        np.array([[column_step, 0, first_column], [0, row_step, first_row]]),
        (width, height),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )


def blend_patch(window: np.ndarray, color: np.ndarray, alpha: np.ndarray, max_value: float) -> None:
    """Alpha-blend `color` over `window` in place.

    Args:
        window: uint8 or float [h, w, 3]: a view of the image, interleaved or planar.
        color: uint8 [h, w, 3]. It may be overwritten.
        alpha: uint8 [h, w], where 255 is opaque.
        max_value: The value of white in a float `window`.
    """
    if window.strides[1:] == (3 * window.itemsize, window.itemsize):
        _blend_elementwise(window, color, cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB), max_value)
    else:  # converting a planar tensor to interleaved and back would cost more than the paste
        for channel, plane in enumerate(cv2.split(color)):
            _blend_elementwise(window[..., channel], plane, alpha, max_value)


def _blend_elementwise(window: np.ndarray, color: np.ndarray, alpha: np.ndarray, max_value: float) -> None:
    """Do what `blend_patch` does, for a `color` and an `alpha` that have the shape of `window`."""
    if window.dtype == np.uint8:
        cv2.multiply(window, cv2.bitwise_not(alpha), window, scale=1 / 255)
        cv2.add(window, cv2.multiply(color, alpha, color, scale=1 / 255), window)
    else:
        window += alpha * _UINT8_SCALE * (color * np.float32(max_value / 255) - window)
