"""A run's report.html: one self-contained page, which by default has no names or images of people."""

import base64
import io
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from matplotlib.axes import Axes
from PIL import Image

from fcformer.evaluation.evaluate import select_test_dataset
from fcformer.evaluation.evaluator import Evaluator
from fcformer.evaluation.score_text import format_warnings
from fcformer.evaluation.stress import iter_conditions, run_conditions
from fcformer.figures.card import write_card
from fcformer.figures.context import FigureContext
from fcformer.figures.explain import FIGURES, draw_figures, select_figures
from fcformer.inference.embedder import Embedder, load_run
from fcformer.pose import Pose, get_pose_kind
from fcformer.recipes import load_recipe
from fcformer.runs import FORMAT_VERSION, RECIPE_FILE, REPORT_FILE
from fcformer.runs.curves import create_stage_plotters
from fcformer.runs.record import open_run_library, read_metrics, read_run_record
from fcformer_io.console import format_duration
from fcformer_io.errors import InputError
from fcformer_io.logs import logger
from fcformer_io.output_kinds import REPORT_KIND
from fcformer_io.outputs import StrPath, open_output_file
from fcformer_io.plots import BLUE, ORANGE, PIXELS_PER_UNIT, add_legend_below, create_subplots, render_to_image

MAX_OCCLUDED_QUERIES = 500
CHART_WIDTH = 3.3
"""In hundreds of pixels. A chart this narrow fits a phone screen unscaled, so its text stays legible."""
_CHART_HEIGHT = 3.4
_PIXEL_RATIO = 2


def write_report(
    run: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    library: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    pictures: bool = False,
    protocol: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    pose: Pose | None = None,
    force: bool = False,
) -> Path:
    """Write an HTML report of a run's training curves, scores and accuracy under occlusion, and return its path.

    If the default `data` or `library` is unusable, the sections that need it are omitted with a warning. If an explicit
    one is unusable, that is an error.

    Args:
        run: The run directory.
        data: The dataset to score on. Defaults to the run's.
        library: The occluder library. Defaults to the run's.
        output: The HTML file. By default report.html is written in `run`, along with the model card.
        pictures: Include the figures of `explain`, which show people from the dataset.
        protocol: The dataset's test protocol, as in `evaluate`.
        device: The torch device, as in `load`.
        precision: The inference precision, as in `load`.
        pose: The source of keypoints for FRT, as in `load`.
        force: Replace an existing report.
    """
    model = load_run(run, device, precision, pose=pose)
    return write_model_report(
        Path(run), model, data, library, output, include_figures=pictures, protocol=protocol, force=force
    )


def write_model_report(
    run: Path,
    model: Embedder,
    data: Evaluator[Embedder] | StrPath | None,
    library: StrPath | None = None,
    output: StrPath | None = None,
    *,
    include_figures: bool = False,
    protocol: str | None = None,
    force: bool = False,
    is_synthetic: bool = False,
) -> Path:
    """Write the HTML report (curves, scores, accuracy under occlusion) of the run directory `run`; return its path.

    `model` is the run's loaded model. `data` is the test data: a path, None for the run's, or an `Evaluator` with
    cached features. `include_figures` adds the figures of `explain`, and `is_synthetic` a note that the data is
    generated. The other arguments are as in `write_report`. Without `output`, the model card is written too.
    """
    file = Path(output or run / REPORT_FILE)
    record = read_run_record(run) if run.is_dir() else None
    if record is None:
        raise InputError(f"{run} has no training record. Pass a complete run directory as `run`.")
    figures = select_figures(model, []) if include_figures else []
    with open_output_file(file, REPORT_KIND, force=force) as (_, output_file):
        metrics = read_metrics(run)
        recipe = load_recipe(run / RECIPE_FILE)
        settings = msgspec.to_builtins(recipe)
        settings["model"]["weights"] = "a local file" if settings["model"]["weights"] else ""
        settings["loss"]["teacher"] = "another model" if recipe.loss.teacher else ""
        settings["model"]["pose"] = get_pose_kind(settings["model"]["pose"])
        report_data: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "name": os.fsencode(run.resolve().name).decode(errors="replace"),
            "record": record,
            "is_synthetic": is_synthetic,
            "network": model.network.name,
            "model": model,
            "settings": settings,
            "occluder": recipe.occluder,
            "chart_width": round(CHART_WIDTH * PIXELS_PER_UNIT),
            "time": format_duration(metrics[-1]["seconds"] if metrics else 0),
            "curves": [_render_charts(stage) for stage in create_stage_plotters(metrics, min_point_count=2)],
        }
        try:
            evaluator = (
                data if isinstance(data, Evaluator) else Evaluator(model, select_test_dataset(model, data, protocol))
            )
            report_data |= _compute_score_section(evaluator)
            context = FigureContext(evaluator, open_run_library(run, library))
            report_data |= _compute_occlusion_section(context)
            report_data["figures"] = [
                (FIGURES[name].caption, _to_data_url(image)) for name, image in draw_figures(context, figures)
            ]
        except InputError as error:
            if include_figures or (library if "scores" in report_data else data):
                raise
            # The reason is only logged, since it may contain a person's name and the report may be shared.
            missing_section = "accuracy against occlusion" if "scores" in report_data else "scores"
            logger.warning(f"The report lacks {missing_section}. {error}")
        report_data["occlusion_charts"] = _render_occlusion_charts(
            report_data.get("pasted", []), report_data.get("real", [])
        )
        templates = jinja2.Environment(loader=jinja2.PackageLoader("fcformer.figures", ""), autoescape=True)
        templates.get_template("report.html").stream(report_data).dump(output_file, "utf-8")
    if not output:
        write_card(run, report_data)
    return file


def _compute_score_section(evaluator: Evaluator[Embedder]) -> dict[str, Any]:
    """Score the model on its test split, log rank-1 and mAP, and return the report's template variables for that.

    "scores" has a summary without camera labels and, if the model has embeddings for these cameras, one with them.
    """
    model = evaluator.model
    evaluator.check()
    rows = {}
    for use_cameras in (False,) if evaluator.source is None else (False, True):
        name = "With cameras" if use_cameras else "Without cameras"
        scores = model.score(
            evaluator.embed_query(use_cameras), evaluator.embed_gallery(use_cameras), model.resolve_recovery(None)
        )
        rows[name] = scores.summary()
        logger.info("On the test split, {}: rank-1 {rank1:.1f}, mAP {mAP:.1f}.".format(name.lower(), **rows[name]))
    return {
        "scores": rows,
        # From the last row, which uses cameras if it can, as the pasted queries do.
        "real": rows[name].get("by_real_occlusion", []),
        "benchmark": evaluator.dataset.benchmark,
        "is_training_data": model.is_trained_on(evaluator.dataset),
        "is_video": evaluator.dataset.query.is_video,
        "warnings": format_warnings(rows["Without cameras"] | evaluator.collect_warnings()),
    }


def _compute_occlusion_section(context: FigureContext) -> dict[str, Any]:
    """Score up to 500 queries under 0 to 70% synthetic occlusion, and return the report's template variables.

    "stress" is the `StressReport`, and "pasted" has a dictionary of scores for each amount of occlusion.
    """
    conditions = list(iter_conditions(context.library, ["coverage"], realism=True))
    stress = run_conditions(
        context.evaluator, conditions, MAX_OCCLUDED_QUERIES, 0, context.model.resolve_recovery(None)
    )
    return {"stress": stress, "pasted": [row._asdict() | {"hidden": row.coverage} for row in stress.rows["coverage"]]}


def _render_occlusion_charts(pasted: list[dict[str, Any]], real: list[dict[str, Any]]) -> dict[str, str]:
    """Plot rank-1 and mAP against the occlusion ratio. Return two PNG data URLs by alt text, or none without rows.

    `pasted` and `real` have the scores under synthetic and real occlusion, one dictionary per occlusion ratio.
    """

    def draw_chart(score: str, title: str, chart: Axes) -> None:
        for label, rows, style, color in (("pasted", pasted, "o-", BLUE), ("real", real, "s--", ORANGE)):
            if rows:
                occlusion_percentages = [100 * row["hidden"] for row in rows]
                lows, highs = zip(*(row["interval"][score] for row in rows), strict=True)
                chart.plot(occlusion_percentages, [row[score] for row in rows], style, color=color, label=label)
                chart.fill_between(occlusion_percentages, lows, highs, color=color, alpha=0.15, linewidth=0)
        chart.set(title=title, xlabel="Occlusion ratio (%)", ylabel=f"{title} (%)", ylim=(0, 102))
        chart.grid(alpha=0.3)
        add_legend_below(chart)

    titles = {"rank1": "Rank-1", "mAP": "mAP"} if pasted or real else {}
    return _render_charts(
        {f"{title} against occlusion ratio": partial(draw_chart, key, title) for key, title in titles.items()}
    )


def _render_charts(draw_functions: dict[str, Callable[[Axes], None]]) -> dict[str, str]:
    """Call each of `draw_functions` on new axes, and return each chart as a PNG data URL under the same key."""
    data_urls = {}
    for description, draw in draw_functions.items():
        figure, (chart,) = create_subplots([CHART_WIDTH], _CHART_HEIGHT)
        draw(chart)
        data_urls[description] = _to_data_url(render_to_image(figure, _PIXEL_RATIO))
    return data_urls


def _to_data_url(image: Image.Image) -> str:
    encoded = io.BytesIO()
    image.save(encoded, "PNG", compress_level=3)
    return f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"
