"""A synthetic street background: a row of storefronts behind a sidewalk."""

import numpy as np
from PIL import Image

from fcformer.demo.canvas import WHITE, Canvas, choose_color, sample_color, scale_color

_WALL_COLORS = ((196, 184, 164), (166, 122, 102), (172, 176, 180), (208, 198, 176), (146, 150, 142), (186, 160, 132))
_SIDEWALK_COLORS = ((158, 156, 152), (170, 163, 150), (140, 143, 148))
_GLASS = (104, 124, 140)
_LEAVES = (84, 116, 72)
_GROUND_Y = 55


def draw_street(rng: np.random.Generator, height: int, width: int) -> Image.Image:
    """Draw a random street as an RGB image of `height` x `width` pixels, with the ground from 55% of the height."""
    canvas = Canvas((width, height), (height / 100, height / 100))
    length = 100 * width / height
    sidewalk = choose_color(rng, *_SIDEWALK_COLORS)
    canvas.draw_box(sidewalk, 0, _GROUND_Y, length, 100)
    for y in (60, 67, 77, 91):
        canvas.draw_box(scale_color(sidewalk, 0.9), 0, y, length, y + 0.4)
    for joint in np.arange(-20, length + 20, 18).tolist():
        canvas.draw_line(
            scale_color(sidewalk, 0.9), (joint, _GROUND_Y), (joint + (joint - length / 2) * 0.3, 100), 0.15, 0.3
        )
    left = -rng.uniform(0, 30)
    while left < length:
        right = left + rng.uniform(45, 70)
        _draw_storefront(canvas, left, right, rng)
        left = right
    canvas.draw_box(scale_color(sidewalk, 0.72), 0, _GROUND_Y, length, _GROUND_Y + 1)
    for center_x in rng.uniform(0, length, round(length / 90)).tolist():
        _draw_shrub(canvas, center_x, rng)
    return canvas.to_image().convert("RGB")


def _draw_storefront(canvas: Canvas, left: float, right: float, rng: np.random.Generator) -> None:
    """Draw a facade with a sign, a door and two windows, from x = `left` to `right` in drawing units."""
    wall = scale_color(choose_color(rng, *_WALL_COLORS), rng.uniform(0.9, 1.05))
    trim = sample_color(rng, (35, 55), (4, 16))
    canvas.draw_box(wall, left, 0, right, _GROUND_Y)
    canvas.draw_box(scale_color(wall, 0.82), left, _GROUND_Y - 5, right, _GROUND_Y)
    canvas.draw_box(scale_color(wall, 0.86), left, 0, left + 1.2, _GROUND_Y)
    canvas.draw_box(trim, left + 4, 5, right - 3, 10)
    bay_width = (right - left - 4) / 3
    door_index = rng.integers(3)
    for bay_index in range(3):
        start = left + 4 + bay_index * bay_width
        end = start + bay_width - 3
        sill = _GROUND_Y if bay_index == door_index else 43
        canvas.draw_box(trim if bay_index == door_index else scale_color(WHITE, 0.88), start, 14, end, sill)
        canvas.draw_box(_GLASS, start + 1.2, 15.2, end - 1.2, 41.8)
        canvas.draw_polygon(
            scale_color(_GLASS, 1.15), (start + 1.2, 15.2), (end - 1.2, 15.2), (end - 1.2, 22), (start + 1.2, 34)
        )


def _draw_shrub(canvas: Canvas, center_x: float, rng: np.random.Generator) -> None:
    for dx, y, gain in rng.uniform((-6, 39, 0.75), (6, 49, 1.25), (16, 3)).tolist():
        canvas.draw_ellipse(scale_color(_LEAVES, gain), center_x + dx, y, 3.5)
    canvas.draw_box((112, 106, 100), center_x - 8, 51, center_x + 8, 59, 0.8)
