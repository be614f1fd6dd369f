"""Comparison of a fine-tuned model with its parent, the model that it was initialized from."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fcformer.evaluation.check import find_scoring_error
from fcformer.evaluation.comparison import compare_scores, format_comparison
from fcformer.evaluation.evaluate import evaluate, select_test_dataset
from fcformer.evaluation.score_text import format_warnings
from fcformer.inference.loading import load
from fcformer.inference.splits import embed_split
from fcformer.runs.model_file import is_native_checkpoint
from fcformer.runs.record import FineTuningComparison, read_run_record, read_training_paths
from fcformer.training.job import Job
from fcformer.training.run_directory import write_run_record
from fcformer_io.errors import InputError
from fcformer_io.logs import logger
from fcformer_io.reid import ReidData
from fcformer_io.torch.devices import release_memory

UNKNOWN_GAIN_MESSAGE = "It is not known whether fine-tuning helped on the new data."
NO_GAIN_MESSAGE = "There is no evidence that fine-tuning helped on the new data."


def record_comparison(job: Job, device: str) -> str:
    """Score the model that `job` fine-tuned against the model that it started from, and return a summary as text.

    The scores are computed on `device` and saved in the run's `run.json`, or reused from there. A failure to save is
    only logged. The text is empty if the run took no step, or did not start from a readable re-ID model.
    """
    record = read_run_record(job.run)
    if not (job.recipe.model.weights and record and record.steps):
        return ""
    parent = Path(job.recipe.model.weights)
    comparison = record.before_and_after or _compare_with_parent(job.run, parent, job.datasets[0], device)
    if comparison is None:
        return ""
    if record.before_and_after is None:
        try:
            write_run_record(job.run, msgspec.structs.replace(record, before_and_after=comparison))
        except OSError as error:
            logger.warning(f"Cannot save the comparison in {job.run}: {error}.")
    return format_before_and_after(comparison, job.run, parent)


def _compare_with_parent(run: Path, parent: Path, dataset: ReidData, device: str) -> FineTuningComparison | None:
    """Score the fine-tuned `run` and `parent`, the model that it started from, on the new and the original data.

    The new data is `dataset`, and the original a sample of the parent's test split. Where either fails, its field is
    None and a warning is logged. Returns None if `parent` is unreadable, or only a backbone checkpoint.
    """
    try:
        if not is_native_checkpoint(parent):
            return None
    except InputError as error:
        logger.warning(f"Skipping the comparison with the parent model. {error}")
        return None
    release_memory()
    logger.info(f"The model is saved. Comparing it with {parent}; stopping now loses only that.")
    return FineTuningComparison(
        new_data=_try_scoring("the new data", lambda: _score_on_new_data(run, parent, dataset, device)),
        earlier_data=_try_scoring("the original data", lambda: _score_on_parent_data(run, parent, dataset, device)),
    )


def _try_scoring(label: str, compute_scores: Callable[[], dict[str, Any] | None]) -> dict[str, Any] | None:
    """Return `compute_scores()`. If it raises, log a warning that names `label` and return None."""
    try:
        return compute_scores()
    except Exception as error:  # no error may hide that the run is finished and saved
        logger.warning(f"Cannot compare the models on {label}. {error}")
        return None


def _score_on_new_data(run: Path, parent: Path, dataset: ReidData, device: str) -> dict[str, Any]:
    """Evaluate the fine-tuned `run` on `dataset`, with its starting model `parent` under the result's "against".

    Raises `InputError` if `dataset` has no usable test split.
    """
    reason = find_scoring_error(dataset)
    if reason:
        raise InputError(reason)
    return evaluate(run, dataset.root, against=parent, device=device)


def _score_on_parent_data(run: Path, parent: Path, new_dataset: ReidData, device: str) -> dict[str, Any] | None:
    """Measure forgetting: score the fine-tuned `run` on a test sample of the data that `parent` was trained on.

    `parent` is the model that `run` started from, and its scores are under the result's "against". Returns None if its
    data is `new_dataset`, the fine-tuning data, and raises `InputError` if its data is not found.
    """
    data_paths = read_training_paths(parent if parent.is_dir() else parent.parent)
    if not data_paths or not data_paths[0].exists():
        raise InputError(f"The data that {parent} was trained on was not found.")
    if data_paths[0] == new_dataset.root.resolve():
        return None
    models = load(run, device), load(parent, device)
    query, gallery = select_test_dataset(models[1], data_paths[0], None, models[0]).load_test_sample()
    logger.info(f"Scoring both on {len(np.unique(query.ids)):,} test identities of {data_paths[0]}.")
    after, before = (
        model.score(embed_split(model, query), embed_split(model, gallery), model.resolve_recovery(None))
        for model in models
    )
    return after.summary() | {"against": compare_scores(after, before)}


def format_before_and_after(result: FineTuningComparison, run: Path, parent: Path) -> str:
    """Format `result`, the scores of the fine-tuned `run` and its starting model `parent`, as text for a terminal.

    It advises keeping `parent` for any data on which `run` is significantly worse.
    """
    lines = [
        *_format_score_change("On the new data's held-out identities", result.new_data),
        *_format_score_change("On test identities of the original data", result.earlier_data),
    ]
    if result.new_data is None:
        lines.append(UNKNOWN_GAIN_MESSAGE)
    elif result.new_data["against"]["verdict"] == "worse":
        lines.append(f"Fine-tuning made the model WORSE on the new data. Keep using {parent}.")
    elif result.new_data["against"]["verdict"] != "better":
        lines.append(NO_GAIN_MESSAGE)
    if result.earlier_data and result.earlier_data["against"]["verdict"] == "worse":
        map_drop = -result.earlier_data["against"]["difference"]["mAP"]
        lines.append(f"Fine-tuning LOST {map_drop:.1f} mAP on the original data. There, keep using {parent}.")
    command = shlex.join(["fcformer", "eval", str(run), "--against", str(parent), "--data", "DATA"])
    lines.append(f"To compare them on other data: {command}")
    return "\n".join(lines)


def _format_score_change(label: str, scores: dict[str, Any] | None) -> list[str]:
    """Format one data set's mAP and rank-1 before and after fine-tuning, then its verdict and warnings, as lines.

    `scores` is a result of `evaluate` with "against", or None for no lines. `label` starts the first line.
    """
    if scores is None:
        return []
    before = scores["against"]["scores"]
    return [
        f"{label} ({scores['people']:,}), mAP went from {before['mAP']:.1f} to {scores['mAP']:.1f} "
        f"and rank-1 from {before['rank1']:.1f} to {scores['rank1']:.1f}.",
        *(f"  {line}" for line in (format_comparison(scores["against"]), *format_warnings(scores))),
    ]
