"""Hedges, bushes, branches and tree trunks."""

import numpy as np

from oil.builtin.canvas import Canvas, clip_unit
from oil.builtin.sampler import Sampler

_LEAF_COLORS = (0x587440, 0x4C6840, 0x68804C, 0x486048, 0x546440, 0x5C7454, 0x54703C, 0x60644C)
_BARK_COLORS = (0x645848, 0x787064, 0x50483E, 0x8C8478)
_SUNLIT_TINT = np.array([0.17, 0.16, 0.13], np.float32).reshape(3, 1, 1)


def draw_foliage(sampler: Sampler) -> Canvas:
    """Return a new RGBA canvas with a random clipped hedge or loose bush."""
    leaf_color = sampler.sample_color(_LEAF_COLORS)
    is_clipped = sampler.sample_bool(0.55)
    canvas = Canvas(sampler, (128, 288) if is_clipped else (160, 224), 1.4, leaf_color * 0.6, wear=0.3, max_slope=0.06)
    clump_radius = 0.13 if is_clipped else 0.2
    x, y = sampler.sample_array(2, 420 if is_clipped else 150)
    top = _compute_crown_top(2 * x - 1, is_clipped)
    margin = 1.3 * clump_radius
    centers = np.stack([margin + x * (canvas.width - 2 * margin), margin + (top + y * (1 - top)) * 1.25])
    # The interior is opaque and dark.
    offset = (canvas.x - canvas.width / 2) / (canvas.width / 2 - margin)
    depth = canvas.y - margin - 1.25 * _compute_crown_top(offset, is_clipped) + 0.04 * canvas.sample_noise(8, 8, 3)
    canvas.fill(clip_unit(depth * 20 - 1) * (np.abs(offset) < 0.97), leaf_color * 0.25)
    _draw_leaves(canvas, centers, clump_radius, leaf_color, leaf_density=0.45)
    if is_clipped:
        canvas.color *= 0.85 + 0.3 * clip_unit((sampler.sample_uniform(0.15, 0.3) - depth) * 8)
    return canvas


def _compute_crown_top(offset: np.ndarray, is_clipped: bool) -> np.ndarray:
    """Return the y of a bush's upper outline, from 0 at its peak to 0.8, at `offset` in -1..1 from its center.

    The outline is elliptical, or nearly flat for a hedge that `is_clipped`.
    """
    square = offset * offset
    if is_clipped:
        square = square * square * square * square * square * square
    return 0.8 * (1 - np.sqrt(clip_unit(1 - square)))


def draw_branch(sampler: Sampler) -> Canvas:
    """Return a new RGBA canvas with the random leafy twigs of a low tree branch."""
    leaf_color = sampler.sample_color(_LEAF_COLORS)
    canvas = Canvas(sampler, (160, 224), 1.3, leaf_color * 0.6, wear=0.2, max_slope=0)
    bark = sampler.sample_color(_BARK_COLORS) * 0.6
    centers = []
    for index in range(9):
        start = (sampler.sample_uniform(0.6, 1.2), 0.1)
        end = (0.2 + index * 0.175, sampler.sample_uniform(0.6, 1.15))
        canvas.draw_tube([start, end], 0.008, bark, gloss=0)
        fraction, jitter = sampler.sample_array(2, 11)
        x = start[0] + (end[0] - start[0]) * np.sqrt(fraction) + 0.15 * (jitter - 0.5)
        centers.append(np.stack([x, 0.15 + (end[1] - 0.15) * fraction]))
    _draw_leaves(canvas, np.concatenate(centers, axis=1), 0.16, leaf_color, leaf_density=0.45)
    return canvas


def _draw_leaves(canvas: Canvas, centers: np.ndarray, radius: float, color: np.ndarray, leaf_density: float) -> None:
    """Draw random leaves on `canvas` in N clumps of `radius` around `centers`: float32 [2, N] of x and y in meters.

    `leaf_density` is the approximate fraction of a clump's disk that its leaves cover.
    """
    sampler = canvas.sampler
    height, width = canvas.shape
    leaf_length = sampler.sample_uniform(2.1, 3)  # the semi-major axis, in pixels
    radius *= canvas.pixels_per_meter
    clump_count = centers.shape[1]
    leaf_count = int(leaf_density * 2 * radius * radius / (leaf_length * leaf_length))
    uniform = sampler.sample_array(7, clump_count, leaf_count)
    clump_depth, clump_tone = sampler.sample_array(2, clump_count, 1)
    offset_x = (uniform[0] + uniform[1] - 1) * 1.3
    offset_y = (uniform[2] + uniform[3] - 1) * 1.3
    depth = 0.5 * clump_depth + 0.5 * uniform[4]
    # Outer leaves and the top of each clump get the most light.
    lighting = (0.05 + 1.1 * depth * depth) * (
        0.85 + 0.3 * clump_tone - 0.45 * offset_y + 0.2 * canvas.light_x * offset_x
    )
    tone = clip_unit(lighting * (0.5 + 0.55 * uniform[5] * uniform[5]))
    column = (centers[0, :, None] * canvas.pixels_per_meter + offset_x * radius).astype(np.intp)
    row = (centers[1, :, None] * canvas.pixels_per_meter + offset_y * radius).astype(np.intp)
    starts = (row.clip(0, height + 4) + 4) * (width + 9) + column.clip(0, width) + 4
    keys = ((depth * 4096).astype(np.int32) + 1 << 8) + (tone * 255).astype(np.int32)
    depth_buffer = np.zeros((height + 13) * (width + 9), np.int32)
    stamp_y, stamp_x = np.mgrid[-4:5, -4:5]
    directions = ((1, 0), (0.8, 0.6), (0.6, 0.8), (0, 1), (-0.6, 0.8), (-0.8, 0.6))
    orientation = (uniform[6] * len(directions)).astype(np.intp)
    for index, (cosine, sine) in enumerate(directions):
        major = (stamp_x * cosine + stamp_y * sine) / leaf_length
        minor = (stamp_y * cosine - stamp_x * sine) / (0.5 * leaf_length)
        stamp = (stamp_y * (width + 9) + stamp_x)[major * major + minor * minor <= 1]
        is_selected = orientation == index
        pixels = (starts[is_selected][:, None] + stamp).ravel()
        np.maximum.at(depth_buffer, pixels, keys[is_selected].repeat(len(stamp)))
    visible = depth_buffer.reshape(height + 13, width + 9)[3:-8, 3:-4]
    coverage = _blur_plane((visible > 0).astype(np.float32))
    brightness = _blur_plane((visible & 255).astype(np.float32)) / (255 * np.maximum(coverage, 1e-3))
    brightness *= 1 + 0.18 * canvas.sample_noise(32, 32, 4)
    canvas.fill(coverage, color * (0.2 + 1.35 * brightness) + _SUNLIT_TINT * (brightness * brightness))


def _blur_plane(plane: np.ndarray) -> np.ndarray:
    """Antialias `plane`, [H + 2, W + 2], with a 3 x 3 kernel: [H, W]."""
    plane = 0.7 * plane[1:-1] + 0.15 * (plane[:-2] + plane[2:])
    return 0.7 * plane[:, 1:-1] + 0.15 * (plane[:, :-2] + plane[:, 2:])


def draw_trunk(sampler: Sampler) -> Canvas:
    """Return a new RGBA canvas with a random tree trunk, sometimes whitewashed near the ground."""
    bark = sampler.sample_color(_BARK_COLORS)
    canvas = Canvas(sampler, (320, 64), 3.2, bark * 0.6, wear=1)
    center = canvas.width / 2 + 0.015 * canvas.sample_noise(96, 96, 2)[:, :1]
    radius = sampler.sample_uniform(0.16, 0.22) + 0.015 * canvas.y + 0.005 * canvas.sample_noise(16, 16, 4)
    offset = (canvas.x - center) / radius
    furrows = clip_unit(np.abs(canvas.sample_noise(24, 6, 2)) * 1.5)
    texture = 0.68 + 0.4 * furrows + 0.09 * canvas.sample_noise(4, 4, 3) + 0.08 * canvas.sample_noise(32, 32, 4)
    if sampler.sample_bool(0.3):
        bark = bark + (0.72 - bark) * clip_unit((canvas.y - 2.1) * 25 + canvas.sample_noise(8, 8, 3))
    canvas.fill(canvas.to_coverage((1 - np.abs(offset)) * radius), bark * (texture * canvas.compute_shading(offset)))
    return canvas
