"""Plotting a run's losses and learning rate, and logging them to TensorBoard."""

import importlib.util
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, SymmetricalLogLocator
from PIL import Image

from fcformer_io.plots import BLUE, add_legend_below, create_subplots, render_to_image

type Metrics = Sequence[Mapping[str, float]]

_NON_CURVE_KEYS = ("format_version", "stage", "epoch", "step", "seconds")
_RECOVERY_STAGES = {1: "graph matching", 2: "recovery"}
_COLUMN_COUNT = 3
_MAX_MARKER_COUNT = 30
_LINEAR_THRESHOLD = 0.01
"""A hinge loss can reach 0, which a log scale cannot show."""


def create_stage_plotters(metrics: Metrics, min_point_count: int = 1) -> list[dict[str, Callable[[Axes], None]]]:
    """Return one {title: function that draws on a matplotlib `Axes`} per training stage, for its loss curves.

    `metrics` holds the records of `metrics.jsonl`. A stage with fewer than `min_point_count` records gets {}.
    """
    stages: list[dict[str, Callable[[Axes], None]]] = []
    for stage, records in itertools.groupby(metrics, lambda record: int(record["stage"])):
        panels_by_title: dict[str, Callable[[Axes, Metrics], None]]
        if stage in _RECOVERY_STAGES:
            panels_by_title = {f"Stage {stage + 1}: {_RECOVERY_STAGES[stage]}": _draw_recovery_loss}
        else:
            panels_by_title = {
                "The network's loss": partial(_draw_metric, "loss", "Loss (lower is better)"),
                "The terms of that loss": _draw_terms,
                "The network's learning rate": partial(_draw_metric, "lr", "Learning rate"),
            }
        stage_records = list(records)
        if len(stage_records) < min_point_count:
            panels_by_title = {}
        stages.append(
            {title: partial(_draw_by_step, draw, stage_records, title) for title, draw in panels_by_title.items()}
        )
    return stages


def draw_curves(metrics: Metrics) -> Image.Image:
    """Return an image of the loss and learning rate curves in `metrics`, one or more records of `metrics.jsonl`."""
    min_point_count = 2 if any(create_stage_plotters(metrics, 2)) else 1  # one point is better than an empty image
    curves = [draw for stage in create_stage_plotters(metrics, min_point_count) for draw in stage.values()]
    figure, all_axes = create_subplots([4.4] * _COLUMN_COUNT, 3.8, rows=math.ceil(len(curves) / _COLUMN_COUNT))
    for draw, axes in zip(curves, all_axes, strict=False):
        draw(axes)
    for axes in all_axes[len(curves) :]:
        axes.remove()
    return render_to_image(figure)


def _draw_by_step(draw: Callable[[Axes, Metrics], None], records: Metrics, title: str, axes: Axes) -> None:
    """Call `draw(axes, records)` on `axes` titled `title`, with the training step on the x axis."""
    axes.set(title=title, xlabel="Training step")
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    draw(axes, records)
    axes.yaxis.set_major_formatter("{x:g}")


def _draw_metric(name: str, y_label: str, axes: Axes, records: Metrics) -> None:
    """Plot the metric `name` of `records` against the step, on a y axis from 0 labeled `y_label`."""
    _plot_metric(axes, records, name, BLUE)
    axes.set_ylabel(y_label)
    _start_y_axis_at_zero(axes)


def _draw_terms(axes: Axes, records: Metrics) -> None:
    """Plot each loss term of `records` against the step, on a log scale with a legend."""
    for name in _list_loss_terms(records):
        _plot_metric(axes, records, name)
    axes.set_yscale("symlog", linthresh=_LINEAR_THRESHOLD)
    axes.yaxis.set_major_locator(SymmetricalLogLocator(base=10, linthresh=_LINEAR_THRESHOLD, subs=(1, 3)))
    axes.set_ylabel("Loss (log scale)")
    add_legend_below(axes)


def _draw_recovery_loss(axes: Axes, records: Metrics) -> None:
    """Plot each loss term of `records` against the step on a linear scale, and their total if there are several."""
    terms = _list_loss_terms(records)
    for name in terms:
        _plot_metric(axes, records, name)
    if len(terms) > 1:
        _plot_metric(axes, records, "loss", "black")
        add_legend_below(axes)
    axes.set_ylabel("Its own loss")
    _start_y_axis_at_zero(axes)


def _list_loss_terms(records: Metrics) -> list[str]:
    """Return the keys of the individual loss terms in `records`."""
    return [name for name in records[0] if name not in (*_NON_CURVE_KEYS, "loss", "lr")]


def _plot_metric(axes: Axes, records: Metrics, name: str, color: str | None = None) -> None:
    steps = [record["step"] for record in records]
    marker = "." if len(records) < _MAX_MARKER_COUNT else ""
    label = "total" if name == "loss" else name.replace("_", " ")
    axes.plot(steps, [record[name] for record in records], marker=marker, color=color, label=label)


def _start_y_axis_at_zero(axes: Axes) -> None:
    """Start the y axis at 0, so that a small change does not look steep."""
    axes.set_ylim(0, 1.05 * axes.dataLim.ymax or 1)


class TensorBoardLog:
    """Writes training metrics to TensorBoard event files in `directory`; does nothing if it is not installed.

    Existing events after `first_step` are purged, as a resumed run repeats those steps.
    """

    def __init__(self, directory: Path, first_step: int) -> None:
        self._last_step = first_step
        self._writer: Any = None
        if importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(directory), purge_step=first_step + 1)

    def add(self, metrics: Metrics) -> None:
        """Write the records of `metrics` that have not been written yet."""
        new_records = [record for record in metrics if record["step"] > self._last_step]
        if self._writer and new_records:
            for record in new_records:
                for name in record.keys() - _NON_CURVE_KEYS:
                    self._writer.add_scalar(name, record[name], record["step"])
            self._writer.flush()
            self._last_step = int(new_records[-1]["step"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()
