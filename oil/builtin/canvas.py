"""An RGBA canvas with shaded, antialiased primitives. Lengths are in meters from the top left corner."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from oil.builtin.sampler import Sampler

type Point = tuple[float, float]
"""x and y."""
type Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""
type _Window = tuple[slice, slice]

_FULL_WINDOW = (slice(None), slice(None))
# Half of all pastes are mirrored, so text has only symmetric letters. Each is the three strokes of its right half,
# as (x0, y0, x1, y1) in tenths of its half width and of its height.
_GLYPH_STROKES = {
    "A": ((0, 0, 10, 10), (0, 7, 6, 7), (0, 7, 6, 7)),
    "H": ((9, 0, 9, 10), (0, 5, 9, 5), (0, 5, 9, 5)),
    "M": ((10, 0, 10, 10), (0, 8, 10, 0), (0, 8, 10, 0)),
    "O": ((3, 0, 10, 3), (10, 3, 10, 7), (10, 7, 3, 10)),
    "T": ((0, 0, 10, 0), (0, 0, 0, 10), (0, 0, 0, 10)),
    "U": ((9, 0, 9, 8), (9, 8, 4, 10), (4, 10, 0, 10)),
    "Y": ((10, 0, 0, 6), (0, 6, 0, 10), (0, 6, 0, 10)),
}


def clip_unit(values: np.ndarray) -> np.ndarray:
    """Clip `values` to [0, 1]."""
    return values.clip(0, 1)


def evaluate_peak(values: np.ndarray) -> np.ndarray:
    """Return the bell curve 1 / (1 + x^2)^2 of each of `values`: 1 at 0, and 1/4 at -1 and 1."""
    denominator = 1 + values * values
    return 1 / (denominator * denominator)


def evaluate_triangle_wave(values: np.ndarray) -> np.ndarray:
    """Return the distance from `values` to the nearest integer, in [0, 0.5]."""
    return np.abs(values - np.rint(values))


class Canvas:
    """An RGBA image of `shape` (H, W) pixels, `height_meters` tall, on which one synthetic occluder is drawn.

    Methods take lengths in meters. A color argument is float32 that broadcasts to [3, H, W], gamma-encoded, with white
    at 1. `sampler` supplies the random numbers.

    Attributes:
        color: float32 [3, H, W], not premultiplied. Transparent pixels keep `base_color`, so that blur adds no halo.
        alpha: float32 [H, W] in [0, 1].
        x: float32 [1, W]: each column's center.
        y: float32 [H, 1]: each row's center.
        light_x: The horizontal component of the direction to the light, in [-0.8, 0.8].
        wear: The strength of the stains that the camera model adds; 1 is an outdoor wall.
        max_slope: The maximum slope of horizontal edges in the camera's oblique view.
    """

    def __init__(
        self,
        sampler: Sampler,
        shape: tuple[int, int],
        height_meters: float,
        base_color: np.ndarray,
        wear: float = 0.5,
        max_slope: float = 0.1,
    ) -> None:
        self.sampler = sampler
        self.shape = shape
        self.pixels_per_meter = shape[0] / height_meters
        self.height = height_meters
        self.width = shape[1] / self.pixels_per_meter
        self.x = (np.arange(shape[1], dtype=np.float32)[None] + 0.5) / self.pixels_per_meter
        self.y = (np.arange(shape[0], dtype=np.float32)[:, None] + 0.5) / self.pixels_per_meter
        self.color = np.empty((3, *shape), np.float32)
        self.color[:] = base_color
        self.alpha = np.zeros(shape, np.float32)
        self.light_x = sampler.sample_uniform(-0.8, 0.8)
        self.wear = wear
        self.max_slope = max_slope

    def sample_noise(self, cell_height: int, cell_width: int, octaves: int = 1) -> np.ndarray:
        """Return smooth random noise of the canvas's size, float32 [H, W] with mean 0 and deviation near 1.

        The cell sizes are its feature sizes in pixels, and each further octave adds finer detail. Do not modify it.
        """
        return self.sampler.sample_noise(self.shape, cell_height, cell_width, octaves)

    def to_coverage(self, distance: np.ndarray) -> np.ndarray:
        """Convert a signed `distance` in meters to a shape's edge, positive inside, to antialiased opacity, 0..1."""
        return clip_unit(distance * self.pixels_per_meter + 0.5)

    def fill(self, coverage: np.ndarray, color: np.ndarray, window: _Window = _FULL_WINDOW) -> None:
        """Alpha-composite `color` onto the canvas in place, with the per-pixel opacity `coverage` in [0, 1].

        `window` is the (row slice, column slice) to change. `color` and `coverage` broadcast to its size.
        """
        alpha = self.alpha[window]
        alpha += coverage * (1 - alpha)
        destination = self.color[:, *window]
        difference = color - destination
        difference *= coverage / (alpha + 1e-6)
        destination += difference

    def tint(self, coverage: np.ndarray, color: np.ndarray, window: _Window = _FULL_WINDOW) -> None:
        """Blend `color` into the canvas in place, by the per-pixel weight `coverage`, leaving the alpha unchanged.

        `window` is the (row slice, column slice) to change.
        """
        # Most calls change a small part of the canvas.
        if window == _FULL_WINDOW and coverage.shape == self.shape:
            is_covered = coverage > 0
            rows, columns = (np.flatnonzero(is_covered.any(axis=axis)) for axis in (1, 0))
            window = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
            coverage = coverage[window]
            color = self._crop_color(color, window)
        destination = self.color[:, *window]
        destination += (color - destination) * coverage

    def compute_shading(self, offset: np.ndarray, gloss: float = 0, light: float | None = None) -> np.ndarray:
        """Return the brightness factor, near 1, of a lit cylinder at `offset` from its axis, in radii from -1 to 1.

        `gloss` is the strength of its highlight. `light`, in [-1, 1], overrides the light's horizontal direction.
        """
        light = self.light_x if light is None else light
        facing = np.sqrt(clip_unit(1 - offset * offset))
        diffuse = clip_unit(offset * light + facing * math.sqrt(1 - light * light))
        highlight = evaluate_peak((offset - 0.6 * light) * 4)
        return 0.55 + 0.5 * diffuse + gloss * highlight

    def draw_silhouette(self, box: Box, color: np.ndarray) -> None:
        """Reset the canvas: set every pixel to `color`, and make only the rectangle `box`, in meters, opaque."""
        left, top, right, bottom = box
        self.color[:] = color
        horizontal = self.to_coverage(np.minimum(self.x - left, right - self.x))
        self.alpha = horizontal * self.to_coverage(np.minimum(self.y - top, bottom - self.y))

    def draw_box(self, box: Box, color: np.ndarray, radius: float = 0, bevel: float = 0, shadow: float = 0) -> None:
        """Draw the rectangle `box` (left, top, right, bottom) in `color`, in place. All lengths are in meters.

        `radius` rounds its corners, `bevel` is the width of its shaded edges, and `shadow` the length of its shadow.
        """
        left, top, right, bottom = box
        if shadow:
            self.draw_shadow(box, shadow)
        window, x, y = self._get_window(box, 0)
        inside_x = np.minimum(x - left, right - x)
        inside_y = np.minimum(y - top, bottom - y)
        if radius:
            corner_x = np.maximum(radius - inside_x, 0)
            corner_y = np.maximum(radius - inside_y, 0)
            coverage = self.to_coverage(radius - np.sqrt(corner_x * corner_x + corner_y * corner_y))
        else:
            coverage = self.to_coverage(inside_x) * self.to_coverage(inside_y)
        color = self._crop_color(color, window)
        if bevel:
            vertical = 0.25 * evaluate_peak((y - top) / bevel) - 0.4 * evaluate_peak((bottom - y) / bevel)
            left_edge = (-0.2 - 0.4 * self.light_x) * evaluate_peak((x - left) / bevel)
            right_edge = (-0.2 + 0.4 * self.light_x) * evaluate_peak((right - x) / bevel)
            color = color * ((1 + vertical) * (1 + left_edge + right_edge))
        self.fill(coverage, color, window)

    def draw_shadow(self, box: Box, length: float) -> None:
        """Darken the canvas by up to half inside `box` and for `length` meters below it. The alpha is unchanged."""
        left, top, right, bottom = box
        window, x, y = self._get_window(box, 2 * length)
        x = x + 0.5 * length * self.light_x
        horizontal = clip_unit(np.minimum(x - left, right - x) / length + 0.6)
        vertical = clip_unit(np.minimum(y - top, bottom + length - y) / length + 0.2)
        self.color[:, *window] *= 1 - 0.5 * horizontal * vertical

    def draw_tube(self, points: Sequence[Point], radius: float, color: np.ndarray, gloss: float = 0.3) -> None:
        """Draw a shaded tube of `radius` along the polyline `points`, in meters. `gloss` scales its highlight."""
        for (start_x, start_y), (end_x, end_y) in itertools.pairwise(points):
            box = min(start_x, end_x), min(start_y, end_y), max(start_x, end_x), max(start_y, end_y)
            window, x, y = self._get_window(box, radius)
            length = math.sqrt((end_x - start_x) * (end_x - start_x) + (end_y - start_y) * (end_y - start_y))
            direction_x = (end_x - start_x) / length
            direction_y = (end_y - start_y) / length
            axial = (x - start_x) * direction_x + (y - start_y) * direction_y
            lateral = (x - start_x) * direction_y - (y - start_y) * direction_x
            beyond_ends = np.maximum(-axial, axial - length)
            overshoot = np.maximum(beyond_ends, 0)
            coverage = self.to_coverage(radius - np.sqrt(lateral * lateral + overshoot * overshoot))
            light = 0.7 * (self.light_x * direction_y + direction_x)
            shading = self.compute_shading(lateral / radius, gloss, light)
            self.fill(coverage, self._crop_color(color, window) * shading, window)

    def draw_text(self, box: Box, line_height: float, color: np.ndarray) -> None:
        """Fill `box` with centered lines of random capital letters in `color`. Lengths are in meters."""
        left, top, right, bottom = box
        window, x, y = self._get_window(box, 0)
        advance = 0.55 * line_height
        line_position = np.maximum(y - top, 0) / line_height
        slot_position = np.maximum(x - left, 0) / advance
        line = line_position.astype(np.intp)
        slot = slot_position.astype(np.intp)
        line_count = max(int((bottom - top) / line_height), 1)
        # Indices past the last glyph are spaces.
        glyph_count = len(_GLYPH_STROKES)
        quantiles = self.sampler.sample_array(int(line.max(initial=0)) + 1, int(slot.max(initial=0)) + 1)
        glyph = (quantiles * (glyph_count + 1)).astype(np.intp)[line, slot]
        half_lengths = (0.3 + 0.2 * self.sampler.sample_array(len(quantiles))) * (right - left)
        slot_offset = (np.floor(slot_position) + 0.5) * advance - (right - left) / 2
        is_printed = (glyph < glyph_count) & (line < line_count) & (np.abs(slot_offset) < half_lengths[line])
        # These are relative to the glyph's top center, in line heights.
        glyph_x = np.abs(slot_position - np.floor(slot_position) - 0.5) * 0.55
        glyph_y = line_position - np.floor(line_position) - 0.15
        strokes = np.array(list(_GLYPH_STROKES.values()), np.float32) * np.array([0.017, 0.05] * 2, np.float32)
        distance = np.full_like(glyph_x + glyph_y, 1)
        for start_x, start_y, end_x, end_y in strokes.transpose(1, 2, 0).take(glyph, axis=2, mode="clip"):
            dx = end_x - start_x
            dy = end_y - start_y
            fraction = clip_unit(((glyph_x - start_x) * dx + (glyph_y - start_y) * dy) / (dx * dx + dy * dy))
            error_x = glyph_x - start_x - fraction * dx
            error_y = glyph_y - start_y - fraction * dy
            distance = np.minimum(distance, np.sqrt(error_x * error_x + error_y * error_y))
        self.tint(0.85 * self.to_coverage((0.055 - distance) * line_height) * is_printed, color, window)

    def _get_window(self, box: Box, margin: float) -> tuple[_Window, np.ndarray, np.ndarray]:
        """Return the (row slice, column slice) that covers `box` plus `margin`, and those pixels' x and y in meters."""
        left, top = (max(int((edge - margin) * self.pixels_per_meter) - 1, 0) for edge in box[:2])
        right, bottom = (max(int((edge + margin) * self.pixels_per_meter) + 2, 0) for edge in box[2:])
        return (slice(top, bottom), slice(left, right)), self.x[:, left:right], self.y[top:bottom]

    @staticmethod
    def _crop_color(color: np.ndarray, window: _Window) -> np.ndarray:
        """Crop `color` to `window` on each axis that it does not broadcast along."""
        rows, columns = (span if side > 1 else slice(None) for span, side in zip(window, color.shape[1:], strict=True))
        return color[:, rows, columns]
