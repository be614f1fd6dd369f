"""The demo, which generates synthetic data, builds a library, trains and evaluates through the public API."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

import fcformer
import oia
import oil
from fcformer.demo.pedestrians import draw_market
from fcformer.demo.scenes import draw_coco
from fcformer.figures.report import write_model_report
from fcformer.inference.embedder import load_run
from fcformer_io import DEFAULT_LIBRARY, RUNS_HOME
from fcformer_io.atomic_writes import is_empty_or_missing, open_staging_directory
from fcformer_io.console import PROGRESS_THREAD_NAME, log_progress
from fcformer_io.contact_sheets import write_figure_image
from fcformer_io.errors import InputError
from fcformer_io.logs import logger
from fcformer_io.outputs import lock_output_directory
from fcformer_io.reid import find_data

_CONTACT_SHEET_FILE = "library.png"
_PREVIEW_FILE = "preview.png"
_TRAINED_RUN = "runs/trained"
# Without the camera embedding (SIE), the demo, the run's report and `eval` all give one score, without cameras.
_NO_CAMERAS = "model.camera_weight=0"


def run_demo(output: Path | None) -> dict[str, Any]:
    """Generate synthetic data, build an occluder library, and train and score a tiny model, all in `output`.

    `output` must be new or empty, or `InputError` is raised. None means `runs/demo`, with a numeric suffix if needed.

    Returns:
        The scores under "untrained" and "trained", and the paths of the results under "pictures" and "report".
    """
    with lock_output_directory(output, RUNS_HOME / "demo") as directory:
        if not is_empty_or_missing(directory):
            raise InputError(f"{directory} already exists and is not empty. Choose a new directory for `output`.")
        with open_staging_directory(directory, (), _CONTACT_SHEET_FILE) as staging_directory:
            scores = _run_steps(staging_directory)
    figure_paths = [str(directory / _CONTACT_SHEET_FILE), str(directory / _PREVIEW_FILE)]
    report_path = str(directory / _TRAINED_RUN / "report.html")
    return {"data": "drawn", **scores, "pictures": figure_paths, "report": report_path}


def _run_steps(directory: Path) -> dict[str, Any]:
    """Write the demo's synthetic data, occluder library, figures and two models to `directory`.

    Returns the models' results from `evaluate`, under "untrained" and "trained".
    """
    with _run_step("Generating synthetic street scenes and pedestrians"):
        scenes = draw_coco(directory / "coco")
        dataset = draw_market(directory / "data" / "synthetic-pedestrians")
        queries = find_data(dataset).query.paths
    with _run_step("Cutting the objects out of the scenes (fcformer-oil build)"):
        library = oil.build(scenes, directory / DEFAULT_LIBRARY).library
        _save_figure(oil.contact_sheet(library), directory / _CONTACT_SHEET_FILE)
    with _run_step(f"Pasting some of the {len(library)} cut-outs on pedestrians (fcformer-oia preview)"):
        _save_figure(oia.preview([queries[0], queries[-1]], library), directory / _PREVIEW_FILE)
    with _run_step("Training a tiny FCFormer, which takes the longest (fcformer train)"):
        untrained_overrides = [_NO_CAMERAS, "optim.epochs=0"]
        untrained = fcformer.train(
            dataset, library.path, "tiny", untrained_overrides, directory / "runs/untrained", report=False
        )
        trained_overrides = [_NO_CAMERAS, "optim.epochs=12"]
        trained = fcformer.train(
            dataset, library.path, "tiny", trained_overrides, directory / _TRAINED_RUN, report=False
        )
        write_model_report(trained, load_run(trained), data=None, is_synthetic=True)
    with _run_step("Scoring it on unseen identities, without camera labels (fcformer eval)\n"):
        return {"untrained": fcformer.evaluate(untrained), "trained": fcformer.evaluate(trained)}


@contextlib.contextmanager
def _run_step(title: str) -> Iterator[None]:
    """Log `title`, then suppress all log messages except periodic progress lines until the `with` block ends.

    The suppressed ones would name temporary files, or give advice that assumes real data.
    """

    def is_progress(record: logging.LogRecord) -> bool:
        return record.threadName == PROGRESS_THREAD_NAME

    logger.info(title)
    logger.addFilter(is_progress)
    try:
        with log_progress("This step"):
            yield
    finally:
        logger.removeFilter(is_progress)


def _save_figure(image: Image.Image, path: Path) -> None:
    with path.open("xb") as file:
        write_figure_image(image, path, file)
