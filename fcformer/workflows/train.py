"""`train`: train a model, compare it with its parent if it is fine-tuned, and write its report."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from fcformer.evaluation.check import find_scoring_error, run_quick_checks
from fcformer.figures.report import write_report
from fcformer.recipes import resolve_location
from fcformer.runs import REPORT_FILE
from fcformer.runs.record import read_training_paths
from fcformer.training.distributed import init_distributed
from fcformer.training.job import Job, resolve_job
from fcformer.training.run_directory import is_finished
from fcformer.training.train import Confirmation, open_run_directory, train_job
from fcformer.workflows.comparison import record_comparison
from fcformer_io.console import log_progress
from fcformer_io.errors import InputError
from fcformer_io.logs import logger
from fcformer_io.outputs import StrPath
from fcformer_io.reid import ReidData, find_data
from fcformer_io.torch.devices import release_memory


def train(
    data: StrPath | Iterable[StrPath] | None = None,
    library: StrPath | None = None,
    recipe: StrPath | None = None,
    overrides: Iterable[str] = (),
    output: StrPath | None = None,
    *,
    start_from: StrPath | None = None,
    teacher: StrPath | None = None,
    resume: bool = False,
    report: bool = True,
    device: str | None = None,
    force: bool = False,
    allow_long: Confirmation = False,
) -> Path:
    """Train a re-ID model and return its run directory. Under `torchrun`, every process must call this.

    Args:
        data: One or several re-ID data sets; by default the one under `data/`.
        library: The occluder library's path, or "builtin"; by default `data/library.oil` if it exists, else "builtin".
        recipe: A built-in recipe's name or a TOML file; by default `default` on an NVIDIA GPU and `cpu` otherwise.
        overrides: Changes to the recipe, such as "optim.epochs=10".
        output: The run directory; by default `runs/<data>-<recipe>`, with a numeric suffix if that exists.
        start_from: A run to fine-tune. It supplies the model settings and, if `recipe` is None, the recipe, whose
            learning rate and epochs are then reduced. The two models are compared after training.
        teacher: A model to distill into this one, as accepted by `fcformer.load`. It sets `loss.teacher`.
        resume: Continue the run at `output`, or the unfinished run under `runs/`. `data`, `library` and `recipe`
            default to that run's. A run with no checkpoint starts from step 0.
        report: Evaluate the trained model and write `report.html`.
        device: By default the first available of CUDA, Apple's MPS and the CPU.
        force: Replace the run at `output`. The existing run is unchanged until the new one is finished.
        allow_long: Whether to continue if the estimated duration exceeds a day, or a function that returns that.
    """
    paths = to_paths(data)
    all_overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    if teacher:
        all_overrides.append(f"loss.teacher={resolve_location(teacher)}")
    with init_distributed(device) as context, log_progress("Training"):
        job = context.run_on_rank_zero(
            lambda: resolve_job(
                context.device,
                paths,
                _to_optional_path(library),
                recipe,
                all_overrides,
                _to_optional_path(start_from),
                _to_optional_path(output),
                resume=resume,
                force=force,
            )
        )
        with open_run_directory(job, context) as directory:
            if not directory.has_checkpoint() and not is_finished(directory.path):
                context.run_on_rank_zero(lambda: _check_test_split(job.datasets[0]))
            context.run_on_rank_zero(lambda: log_data_findings(job))
            train_job(job, directory, context, allow_long)
    if context.rank:
        return job.run

    with log_progress("Comparing the models"):
        comparison_text = record_comparison(job, str(context.device))
    try:
        if report:
            ensure_report(job.run, lambda run: write_report(run, device=str(context.device)))
    finally:
        if comparison_text:  # logged last, so that the report's messages do not scroll it away
            logger.info(comparison_text)
    return job.run


def ensure_report(run: Path, write: Callable[[Path], object]) -> None:
    """Call `write(run)` to create `report.html` in the run directory `run`, unless that file exists."""
    if not (run / REPORT_FILE).exists():
        release_memory()
        logger.info(f"The model is saved. Scoring it for {run / REPORT_FILE}; stopping now loses only that page.")
        with log_progress("Writing the report"):
            write(run)


def can_evaluate(run: Path) -> bool:
    """Return whether the first training data set of `run` still exists and has a usable test split."""
    try:
        data_paths = read_training_paths(run)
        return bool(data_paths) and not find_scoring_error(find_data(data_paths[0]))
    except InputError:
        return False


def log_data_findings(job: Job) -> None:
    """Log the size and format of each training data set of `job`, and warn of defects such as duplicate files."""
    for dataset in job.datasets:
        logger.info(f"Data: {len(dataset.train):,} training crops in {dataset.root} ({dataset.layout}).")
        for finding in run_quick_checks(dataset):
            logger.warning(finding)


def to_paths(data: StrPath | Iterable[StrPath] | None) -> list[Path]:
    """Convert `data`, which is None, one path or several, to a list."""
    return [Path(path) for path in ([data] if isinstance(data, str | os.PathLike) else data or ())]


def _to_optional_path(path: StrPath | None) -> Path | None:
    return Path(path) if path else None


def _check_test_split(dataset: ReidData) -> None:
    """Raise `InputError` if `dataset` has a test split that cannot be scored, so that it fails before training."""
    reason = find_scoring_error(dataset) if dataset.has_test_split else None
    if reason:
        raise InputError(f"{reason} To train without scoring, remove the test split from {dataset.root}.")
