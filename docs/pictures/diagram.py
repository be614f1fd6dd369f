"""A diagram of boxes, arrows and images, on an opaque background that suits light and dark pages."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, Polygon
from PIL import Image

Point = tuple[float, float]

PAPER = "#f6f8fa"
INK = "#1f2328"
GRAY = "#59636e"
BLUE = "#0b5cad"
ORANGE = "#b4500a"
GREEN = "#1a7f37"
_FILLS = {INK: "#ffffff", GRAY: "#ffffff", BLUE: "#ddecfb", ORANGE: "#fdebd9", GREEN: "#dff5e3"}
_PIXELS_PER_UNIT = 1.6


class Diagram:
    """A canvas with its origin at the top left, in units of about one page pixel. Positions are centers."""

    def __init__(self, width: int, height: int) -> None:
        # At 72 units to the inch, a font's size is in units too.
        self._figure = Figure((width / 72, height / 72), dpi=72 * _PIXELS_PER_UNIT, facecolor=PAPER)
        self._axes = self._figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
        self._axes.set_axis_off()

    def draw_text(self, x: float, y: float, label: str, color: str = INK, size: float = 13, **style: Any) -> None:
        style.setdefault("ha", "center")
        self._axes.text(x, y, label, color=color, size=size, va="center", linespacing=1.35, **style)

    def draw_box(self, x: float, y: float, width: float, height: float, label: str = "", color: str = INK) -> None:
        corner = (x - width / 2, y - height / 2)
        style = "round,pad=0,rounding_size=6"
        self._axes.add_patch(FancyBboxPatch(corner, width, height, style, fc=_FILLS[color], ec=color))
        self.draw_text(x, y, label)

    def draw_line(self, *points: Point, color: str = GRAY, dotted: bool = False) -> None:
        self._axes.plot(*zip(*points, strict=True), color=color, linewidth=1.4, linestyle=":" if dotted else "-")

    def draw_arrow(self, *points: Point, color: str = GRAY, dotted: bool = False) -> None:
        """Draw a polyline through `points` with an arrowhead. Its last segment must be horizontal or vertical."""
        tip = np.array(points[-1])
        back = 8 * np.sign(points[-2] - tip)
        self.draw_line(*points[:-1], tuple(tip + back), color=color, dotted=dotted)
        self._axes.add_patch(Polygon([tip, tip + back + back[::-1] / 2, tip + back - back[::-1] / 2], fc=color))

    def draw_image(self, x: float, y: float, image: Image.Image, height: float) -> None:
        width = height * image.width / image.height
        extent = (x - width / 2, x + width / 2, y + height / 2, y - height / 2)
        self._axes.imshow(image, extent=extent, aspect="auto", interpolation="lanczos", zorder=2)

    def save(self, path: Path) -> None:
        canvas = FigureCanvasAgg(self._figure)
        canvas.draw()
        image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        image.save(path, quality=85, subsampling=0, optimize=True)
