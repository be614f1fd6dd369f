"""Antialiased vector drawing on Pillow, with the color and shading helpers of the synthetic data."""

import cmath
import itertools
import math

import cv2
import numpy as np
from PIL import Image, ImageDraw

type Color = tuple[int, ...]
"""RGB or RGBA, each in [0, 255]."""
type Point = tuple[float, float]
"""x and y."""

BLACK = (30, 31, 36)
WHITE = (236, 236, 232)
SUPERSAMPLING = 3
"""Pillow does not antialias shapes, so they are drawn this many times larger and then downsampled."""


class Canvas:
    """A transparent RGBA image on which shapes are drawn with antialiasing, in scaled and offset coordinates.

    Args:
        size: The width and height of the final image, in pixels.
        scale: The pixels per drawing unit, along x and y.
        origin: The pixel at the drawing coordinates (0, 0).
    """

    def __init__(self, size: tuple[int, int], scale: Point = (1, 1), origin: Point = (0, 0)) -> None:
        self.supersampled_image = Image.new("RGBA", (size[0] * SUPERSAMPLING, size[1] * SUPERSAMPLING))
        self._draw = ImageDraw.Draw(self.supersampled_image)
        self._scale = scale
        self._origin = origin

    def draw_box(self, color: Color, left: float, top: float, right: float, bottom: float, radius: float = 0) -> None:
        """Fill a rectangle whose corners are rounded by `radius`, in drawing units."""
        corners = self._to_pixels((left, top), (right, bottom))
        self._draw.rounded_rectangle(corners, radius * self._scale[0] * SUPERSAMPLING, color)

    def draw_ellipse(self, color: Color, x: float, y: float, x_radius: float, y_radius: float | None = None) -> None:
        """Fill an ellipse centered on (`x`, `y`), or a circle if `y_radius` is None."""
        y_radius = y_radius or x_radius
        self._draw.ellipse(self._to_pixels((x - x_radius, y - y_radius), (x + x_radius, y + y_radius)), color)

    def draw_polygon(self, color: Color, *vertices: Point, rounding: float = 0) -> None:
        """Fill a polygon, with corners rounded by two passes of Chaikin's algorithm if `rounding` is not 0.

        `rounding`, in [0, 0.25], is the fraction of each edge that the first pass cuts off at both ends.
        """
        for cut in (rounding, 0.25) if rounding else ():
            edges = itertools.pairwise((*vertices, vertices[0]))
            vertices = tuple(interpolate_point(start, end, weight) for start, end in edges for weight in (cut, 1 - cut))
        self._draw.polygon(self._to_pixels(*vertices), color)

    def draw_line(self, color: Color, start: Point, end: Point, radius: float, end_radius: float | None = None) -> None:
        """Draw a line with round caps, whose half-width tapers from `radius` at `start` to `end_radius` at `end`."""
        end_radius = end_radius or radius
        length = math.dist(start, end)
        normal_x = (end[1] - start[1]) / length
        normal_y = (start[0] - end[0]) / length
        offsets = ((start, radius), (end, end_radius), (end, -end_radius), (start, -radius))
        self.draw_polygon(color, *((x + normal_x * offset, y + normal_y * offset) for (x, y), offset in offsets))
        self.draw_ellipse(color, *start, radius)
        self.draw_ellipse(color, *end, end_radius)

    def to_image(self) -> Image.Image:
        """Downsample the drawing to an RGBA image of the final size."""
        return self.supersampled_image.reduce(SUPERSAMPLING)

    def _to_pixels(self, *points: Point) -> list[Point]:
        """Convert `points` from drawing units to pixels of the supersampled image."""
        left, top = self._origin
        x_scale, y_scale = self._scale
        return [((left + x * x_scale) * SUPERSAMPLING, (top + y * y_scale) * SUPERSAMPLING) for x, y in points]


def interpolate_point(start: Point, end: Point, weight: float) -> Point:
    """Interpolate linearly from `start`, at a `weight` of 0, to `end`, at 1."""
    return start[0] + (end[0] - start[0]) * weight, start[1] + (end[1] - start[1]) * weight


def sample_color(rng: np.random.Generator, lightness: Point = (35, 70), chroma: Point = (18, 50)) -> Color:
    """Sample an RGB color of any hue within CIELAB ranges of `lightness` and `chroma`.

    Uniform RGB samples would often be oversaturated.
    """
    ab = cmath.rect(rng.uniform(*chroma), rng.uniform(0, math.tau))
    lab = np.array([[[rng.uniform(*lightness), ab.real, ab.imag]]], np.float32)
    return tuple(round(255 * channel) for channel in cv2.cvtColor(lab, cv2.COLOR_LAB2RGB).ravel().tolist())


def choose_color(rng: np.random.Generator, *colors: Color) -> Color:
    """Return one of `colors`, uniformly at random."""
    return colors[rng.integers(len(colors))]


def scale_color(color: Color, gain: float) -> Color:
    """Multiply each channel of `color` by `gain`, and clip it to 255."""
    return tuple(min(round(channel * gain), 255) for channel in color)


def apply_shading(sprite: Image.Image, bevel: float, mottling: float, rng: np.random.Generator) -> Image.Image:
    """Return a copy of the RGBA `sprite`, lit from above and from a random side.

    Args:
        bevel: The width in pixels of the apparently curved band along its contour.
        mottling: The amplitude of low-frequency brightness noise, as a fraction.
    """
    pixels = np.array(sprite)
    height_map = cv2.GaussianBlur(pixels[..., 3].astype(np.float32) / 255, (0, 0), bevel)
    dy, dx = np.gradient(height_map)
    noise = mottling * cv2.resize(rng.random((5, 4), np.float32) * 2 - 1, sprite.size, interpolation=cv2.INTER_CUBIC)
    gain = 0.72 + 0.27 * height_map + bevel * (0.6 * dy + rng.uniform(-0.7, 0.7) * dx) + noise
    return Image.fromarray(cv2.multiply(pixels, cv2.merge([gain] * 3 + [np.ones_like(gain)]), dtype=cv2.CV_8U))
