"""Synthetic street objects with random colors and details.

Each is 100 drawing units wide and has no holes, so that its mask is a single polygon.
"""

import cmath
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fcformer.demo.canvas import BLACK, WHITE, Canvas, choose_color, sample_color, scale_color

_GLASS = (62, 84, 104)
_STEEL = (168, 172, 178)
_AMBER = (240, 176, 60)
_RED = (196, 44, 40)


def _draw_wheel(canvas: Canvas, x: float, y: float, radius: float) -> None:
    canvas.draw_ellipse(BLACK, x, y, radius)
    canvas.draw_ellipse(_STEEL, x, y, radius * 0.6)
    for spoke in range(5):
        gap = cmath.rect(radius * 0.37, spoke * math.tau / 5)
        canvas.draw_ellipse(scale_color(_STEEL, 0.4), x + gap.real, y + gap.imag, radius / 8)


def _draw_car(canvas: Canvas, rng: np.random.Generator) -> None:
    """Draw a side view of a car with a random color and roofline, 100 x 45 drawing units."""
    body_color = sample_color(rng)
    tail = rng.uniform(8, 24)
    canvas.draw_polygon(body_color, (tail / 3, 20), (tail + 2, 0), (61, 0), (80, 20), rounding=0.12)
    canvas.draw_polygon(body_color, (0, 15), (74, 15), (99, 21), (100, 38), (0, 38), rounding=0.07)
    canvas.draw_polygon(_GLASS, (tail / 3 + 8, 15.5), (tail + 5, 3), (59, 3), (71, 15.5), rounding=0.08)
    canvas.draw_polygon(scale_color(_GLASS, 1.6), (47, 3), (53, 3), (48, 15.5), (45, 15.5))
    canvas.draw_box(body_color, 40, 2, 42.5, 17)
    canvas.draw_box(scale_color(body_color, 1.25), 7, 19, 82, 20.5, 0.7)
    canvas.draw_box(scale_color(body_color, 0.55), 3, 33.5, 97, 38, 2)
    for seam in (41, 68):
        canvas.draw_box(scale_color(body_color, 0.6), seam, 16, seam + 0.5, 34)
    for handle in (24, 44):
        canvas.draw_box(WHITE, handle, 22, handle + 5, 23.2, 0.6)
    canvas.draw_ellipse(WHITE, 94, 23.5, 4, 2)
    canvas.draw_box(_RED, 0.5, 19, 5, 24, 1)
    for axle in (20, 80):
        canvas.draw_ellipse(scale_color(body_color, 0.35), axle, 33, 10.5, 8)
        _draw_wheel(canvas, axle, 36, 9)


def _draw_truck(canvas: Canvas, rng: np.random.Generator) -> None:
    """Draw a side view of a box truck with random colors, 100 x 62 drawing units."""
    body_color = sample_color(rng)
    cargo_color = sample_color(rng, (68, 88), (2, 18))
    band = rng.uniform(6, 28)
    canvas.draw_box(BLACK, 2, 40, 96, 52)
    canvas.draw_polygon(body_color, (66, 11), (90, 11), (100, 32), (100, 52), (66, 52), rounding=0.08)
    canvas.draw_box(cargo_color, 0, 0, 69, 44, 1.5)
    for rib in range(8, 66, 9):
        canvas.draw_box(scale_color(cargo_color, 0.85), rib, 2, rib + 0.7, 42)
    canvas.draw_box(body_color, 0, band, 69, band + rng.uniform(4, 12))
    canvas.draw_polygon(_GLASS, (75, 15), (88, 15), (95, 30), (75, 30), rounding=0.08)
    canvas.draw_polygon(scale_color(_GLASS, 1.6), (82, 15), (86, 15), (81, 30), (78, 30))
    canvas.draw_box(WHITE, 74, 33, 79, 34.3, 0.6)
    canvas.draw_box(_AMBER, 96, 38, 100, 43, 1)
    canvas.draw_box(_STEEL, 42, 45.5, 62, 52, 2)
    for axle in (20, 82):
        _draw_wheel(canvas, axle, 52.5, 9.5)


def _draw_chair(canvas: Canvas, rng: np.random.Generator) -> None:
    """Draw a front view of a wooden chair with random upholstery, 100 x 160 drawing units."""
    body_color = sample_color(rng, lightness=(50, 75))
    wood_color = scale_color((170, 122, 76), rng.uniform(0.45, 1))
    for side in (-1, 1):
        canvas.draw_line(scale_color(wood_color, 0.65), (50 + side * 24, 95), (50 + side * 22, 140), 4.5, 3.5)
        canvas.draw_line(wood_color, (50 + side * 40, 96), (50 + side * 45, 156), 5.5, 4)
    canvas.draw_polygon(scale_color(wood_color, 0.85), (8, 0), (92, 0), (78, 82), (22, 82), rounding=0.15)
    canvas.draw_polygon(body_color, (16, 7), (84, 7), (73, 76), (27, 76), rounding=0.15)
    for seam in np.linspace(-20, 20, rng.integers(2, 5)).tolist():
        canvas.draw_line(scale_color(body_color, 0.7), (50 + seam, 14), (50 + seam * 0.7, 68), 0.8)
    slat = rng.uniform(18, 58)
    canvas.draw_line(wood_color, (17 + slat / 8, slat), (83 - slat / 8, slat), rng.uniform(2, 5))
    canvas.draw_box(wood_color, 5, 92, 95, 105, 3)
    canvas.draw_polygon(
        scale_color(body_color, 1.2), (20, 74), (80, 74), (100, 92), (97, 99), (3, 99), (0, 92), rounding=0.15
    )


def _draw_hydrant(canvas: Canvas, rng: np.random.Generator) -> None:
    """Draw a fire hydrant with random colors and outlet height, 100 x 180 drawing units."""
    body_color = scale_color(choose_color(rng, _RED, sample_color(rng, (40, 62), (35, 60))), rng.uniform(0.8, 1.1))
    cap_color = choose_color(rng, WHITE, scale_color(WHITE, 0.85))
    outlet = rng.uniform(72, 96)
    canvas.draw_box(scale_color(cap_color, 0.8), 42, 0, 58, 16, 3)
    canvas.draw_ellipse(cap_color, 50, 44, 29, 34)
    canvas.draw_box(scale_color(cap_color, 0.8), 0, outlet - 7, 100, outlet + 7, 2)
    canvas.draw_box(scale_color(body_color, 0.85), 8, outlet - 15, 92, outlet + 15, 4)
    canvas.draw_box(body_color, 23, 46, 77, 175)
    for flute in (32, 47, 62):
        canvas.draw_box(scale_color(body_color, 0.75), flute, outlet + 26, flute + 5, 158, 2.5)
    ring = rng.uniform(outlet + 24, 150)
    canvas.draw_box(cap_color, 23, ring, 77, ring + rng.uniform(4, 12))
    for flange in (42, 167):
        canvas.draw_box(scale_color(body_color, 0.6), 23, flange - 1, 77, flange + 13)
        canvas.draw_box(scale_color(body_color, 1.15), 12, flange, 88, flange + (9 if flange < outlet else 13), 3)
    for color, radius in ((scale_color(body_color, 0.6), 19), (cap_color, 15), (scale_color(cap_color, 0.5), 5)):
        canvas.draw_ellipse(color, 50, outlet, radius)


def _draw_umbrella(canvas: Canvas, rng: np.random.Generator) -> None:
    """Draw an open umbrella with a random number of panels in two colors, 100 x 80 drawing units."""
    body_color = sample_color(rng)
    accent_color = choose_color(rng, WHITE, WHITE, scale_color(body_color, 0.35))
    canvas.draw_line(scale_color(_STEEL, 0.6), (50, 1.5), (50, 70), 1.5)
    canvas.draw_line(BLACK, (50, 65), (50, 77), 2.6)
    angles = np.linspace(0, math.pi / 2, 10).tolist()
    ribs = (-50 * np.cos(np.linspace(0, math.pi, rng.integers(5, 11)))).tolist()
    accent_parity = rng.integers(2)
    curves = [[(50 + rib * math.sin(angle), 42 - 38 * math.cos(angle)) for angle in angles] for rib in ribs]
    for panel, (left, right) in enumerate(itertools.pairwise(curves)):
        scallop = ((left[-1][0] + right[-1][0]) / 2, 39)
        canvas.draw_polygon(
            accent_color if panel % 2 == accent_parity else body_color, *left, scallop, *reversed(right)
        )


def _draw_suitcase(canvas: Canvas, rng: np.random.Generator) -> None:
    """Draw an upright wheeled suitcase with a random color, ribs and strap, 100 x 140 drawing units."""
    body_color = sample_color(rng, lightness=(42, 68))
    canvas.draw_box(BLACK, 32, 0, 68, 12, 4)
    for wheel in (18, 82):
        canvas.draw_ellipse(BLACK, wheel, 132, 8)
    canvas.draw_box(scale_color(body_color, 0.7), 0, 6, 100, 132, 13)
    canvas.draw_box(body_color, 5, 11, 95, 127, 10)
    for rib in np.linspace(20, 77, rng.integers(3, 7)).tolist():
        canvas.draw_box(scale_color(body_color, 0.72), rib, 22, rib + 3, 116, 1.5)
        canvas.draw_box(scale_color(body_color, 1.25), rib + 3, 22, rib + 5, 116, 1)
    strap = rng.uniform(30, 100)
    buckle = rng.uniform(15, 70)
    canvas.draw_box(choose_color(rng, BLACK, WHITE, _AMBER), 0, strap, 100, strap + 9)
    canvas.draw_box(_STEEL, buckle, strap - 2, buckle + 14, strap + 11, 2)


def _draw_sign(canvas: Canvas, rng: np.random.Generator) -> None:
    """Draw an octagonal road sign with a random color and arrow direction, 100 x 100 drawing units."""
    body_color = choose_color(rng, _RED, (40, 92, 170), sample_color(rng, (35, 55), (35, 60)), sample_color(rng))
    body_color = scale_color(body_color, rng.uniform(0.75, 1.15))
    for color, radius in ((WHITE, 54), (body_color, 49)):
        angles = ((corner + 0.5) * math.tau / 8 for corner in range(8))
        canvas.draw_polygon(
            color, *((50 + radius * math.sin(angle), 50 + radius * math.cos(angle)) for angle in angles)
        )
    rotation = cmath.rect(rng.uniform(0.85, 1.2), rng.integers(8) * math.tau / 8)
    arrow = (rotation * point for point in (-30 - 7j, 4 - 7j, 4 - 21j, 32, 4 + 21j, 4 + 7j, -30 + 7j))
    canvas.draw_polygon(WHITE, *((50 + point.real, 50 + point.imag) for point in arrow))


class StreetObject(NamedTuple):
    """A class of synthetic object: the function that draws a random instance, and its height / width."""

    draw: Callable[[Canvas, np.random.Generator], None]
    height_to_width: float


OBJECTS = {
    "car": StreetObject(_draw_car, 0.45),
    "truck": StreetObject(_draw_truck, 0.62),
    "chair": StreetObject(_draw_chair, 1.6),
    "fire hydrant": StreetObject(_draw_hydrant, 1.8),
    "umbrella": StreetObject(_draw_umbrella, 0.8),
    "suitcase": StreetObject(_draw_suitcase, 1.4),
    "stop sign": StreetObject(_draw_sign, 1.0),
}
"""The synthetic objects, by COCO class name."""
