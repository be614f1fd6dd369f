"""Plotting helpers. They use matplotlib without pyplot, so there is no window and no global state."""

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import offset_copy
from PIL import Image

BLUE = "#1a62d6"
ORANGE = "#e07b00"
PIXELS_PER_UNIT = 100


def create_subplots(widths: list[float], height: float, rows: int = 1) -> tuple[Figure, list[Axes]]:
    """Create a figure with `rows` rows of subplots, and return it with its axes in row-major order.

    `widths` has the width of each column, and `height` is that of one row, both in units of 100 pixels.
    """
    figure = Figure(figsize=(sum(widths), rows * height), dpi=PIXELS_PER_UNIT, layout="constrained")
    all_axes = list(figure.subplots(rows, len(widths), width_ratios=widths, squeeze=False).flat)
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, all_axes


def add_legend_below(axes: Axes) -> None:
    """Add a two-column legend below `axes`, where it covers no data and takes no width from a narrow plot."""
    below_x_label = offset_copy(axes.transAxes, axes.get_figure(root=True), y=-30, units="points")
    axes.legend(
        loc="upper center",
        bbox_to_anchor=(0.4, 0),
        bbox_transform=below_x_label,
        frameon=False,
        ncols=2,
        columnspacing=0.8,
        handlelength=1.2,
        handletextpad=0.4,
    )


def plot_paired_bars(axes: Axes, names: list[str], series: dict[str, list[float]]) -> None:
    """Plot two horizontal bars for each of `names` on `axes`. `series` maps two legend labels to their values."""
    for offset, color, (label, values) in zip((-0.2, 0.2), (BLUE, ORANGE), series.items(), strict=True):
        axes.barh([index + offset for index in range(len(names))], values, 0.4, color=color, label=label)
    # The names are untrusted, and matplotlib would parse dollar signs in them as mathtext.
    axes.set_yticks(range(len(names)), [name[:30] for name in names], parse_math=False)
    axes.invert_yaxis()


def render_to_image(figure: Figure, scale: int = 1) -> Image.Image:
    """Render `figure` to an RGB image. `scale` multiplies the resolution, for high-density displays."""
    figure.set_dpi(scale * PIXELS_PER_UNIT)
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()  # `savefig` would lay out and draw the figure twice
    return Image.frombytes("RGBA", size, pixels).convert("RGB")
