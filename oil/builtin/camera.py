"""The camera model, which adds wear, uneven light, perspective and sensor noise to a canvas."""

import numpy as np

from oil.builtin.canvas import Canvas, clip_unit

_DIRT_ABSORPTION = (0.85, 1, 1.2)
_MAX_LEAN = 0.035


def capture_image(canvas: Canvas) -> np.ndarray:
    """Return `canvas` as RGBA uint8 [H, W, 4], with random uneven light, dirt, sensor noise and perspective."""
    illumination = _generate_illumination(canvas)
    dirt = _generate_dirt(canvas) * illumination
    # Lens flare lifts the blacks, and 0.5 rounds.
    noise = 2.3 * canvas.sample_noise(2, 2, 2) + 8.5
    rgba = np.empty((*canvas.shape, 4), np.uint8)
    for channel, absorption in enumerate(_DIRT_ABSORPTION):
        plane = illumination - absorption * dirt
        plane *= canvas.color[channel]
        plane += noise
        plane = np.minimum(plane, 0.45 * plane + 110)  # highlights roll off
        rgba[..., channel] = plane.clip(0, 255)
    rgba[..., 3] = canvas.alpha * 255 + 0.5
    return _apply_perspective(canvas, rgba)


def _generate_dirt(canvas: Canvas) -> np.ndarray:
    """Generate the fraction of light that blotches, rain streaks and dirt near the ground absorb: float32 [H, W]."""
    wear = canvas.wear * canvas.sampler.sample_uniform(0.5, 1.4)
    blotches = canvas.sample_noise(32, 32, 5)
    streaks = (canvas.sample_noise(64, 8, 3) + 0.6 * blotches).clip(0.4, 4)
    ground = clip_unit(canvas.y / canvas.height * 3 - 2)
    return blotches * (wear * (0.035 + 0.06 * ground)) + streaks * (0.06 * wear) + wear * (0.15 * ground - 0.024)


def _generate_illumination(canvas: Canvas) -> np.ndarray:
    """Return a random brightness map for `canvas`, float32 [H, W] near 247 of 255, sometimes with a cast shadow."""
    sampler = canvas.sampler
    horizontal = (canvas.x / canvas.width - 0.5) * (60 * canvas.light_x)
    vertical = (canvas.y / canvas.height - 0.3) * sampler.sample_uniform(-85, -15)
    illumination = 11 * canvas.sample_noise(96, 96, 2) + (247 + horizontal) + vertical
    if sampler.sample_bool(0.15):
        shadow = clip_unit(0.5 + 0.6 * canvas.sample_noise(48, 48, 4))
    elif sampler.sample_bool(0.15):
        x = canvas.x - canvas.width * sampler.sample_uniform(0.2, 0.8)
        shadow = clip_unit((canvas.y - canvas.height / 2 + x * sampler.sample_uniform(-1.5, 1.5)) * 7)
    else:
        return illumination
    return illumination * (1.06 - shadow * sampler.sample_uniform(0.12, 0.28))


def _apply_perspective(canvas: Canvas, rgba: np.ndarray) -> np.ndarray:
    """Return `rgba`, uint8 [H, W, 4], randomly warped within its size: its top slopes or, if tall, its sides lean.

    `canvas` supplies the random numbers and the maximum slope.
    """
    height, width = canvas.shape
    rows = np.arange(height, dtype=np.float32)[:, None]
    columns = np.arange(width, dtype=np.float32)[None]
    if height < 2 * width:
        slope = canvas.sampler.sample_uniform(-1, 1) * canvas.max_slope
        top = columns * slope - min(slope * width, 0)
        # Horizontal lines converge on the bottom edge, which stays on the ground.
        return _resample_axis(rgba, (rows - top) * (height / (height - top)), axis=0)
    lean = canvas.sampler.sample_uniform(-_MAX_LEAN, _MAX_LEAN)
    left = rows * lean - min(lean * height, 0)
    return _resample_axis(rgba, (columns - left) * (width / (width - abs(lean) * height)), axis=1)


def _resample_axis(rgba: np.ndarray, positions: np.ndarray, axis: int) -> np.ndarray:
    """Interpolate `rgba`, uint8 [H, W, 4], linearly at the pixel `positions` [H, W] along `axis`.

    Outside the image, the result is transparent and has the edge's color.
    """
    height, width = rgba.shape[:2]
    padded = np.pad(rgba.view("<u4")[..., 0], 1, "edge")
    for border in (padded[0], padded[-1], padded[:, 0], padded[:, -1]):
        border &= 0x00FFFFFF
    fixed_point = (np.clip(positions + 1, 0, rgba.shape[axis] + 0.999) * 256).astype(np.int32)
    weight = (fixed_point & 255).view(np.uint32)
    complement = 256 - weight
    stride = 1 if axis else width + 2
    lines = np.arange(1, rgba.shape[1 - axis] + 1, dtype=np.int32)
    line_starts = lines[:, None] * (width + 2) if axis else lines
    indices = ((fixed_point >> 8) * stride + line_starts).astype(np.intp)
    first = padded.ravel().take(indices, mode="clip")
    second = padded.ravel()[stride:].take(indices, mode="clip")
    # Each pass interpolates two channels, which have 16 bits each in a 32-bit word.
    result = np.zeros((height, width), "<u4")
    for shift in (0, 8):
        blended = ((first >> shift) & 0x00FF00FF) * complement + ((second >> shift) & 0x00FF00FF) * weight
        result |= (((blended + 0x00800080) >> 8) & 0x00FF00FF) << shift
    return result.view(np.uint8).reshape(height, width, 4)
