"""Reading a run's `run.json` and metrics, and locating its inputs."""

import os
from pathlib import Path
from typing import Any

import msgspec

from fcformer.pose import get_pose_kind
from fcformer.recipes import load_recipe
from fcformer.runs import FORMAT_VERSION, METRICS_FILE, RECIPE_FILE, RECORD_FILE
from fcformer_io.errors import InputError
from fcformer_io.records import Record, read_record
from oil.library import BUILTIN_LIBRARY, Library


class Digests(msgspec.Struct, omit_defaults=True):
    """Hashes of a training run's data, occluder library, settings and teacher, to detect a change on resume."""

    data: str
    library: int | None
    recipe: str
    teacher: str | None = None


class FineTuningComparison(msgspec.Struct):
    """A fine-tuned model's scores on its new data set and on its parent model's, to show any forgetting.

    In each, the key `against` compares it with the parent.
    """

    new_data: dict[str, Any] | None
    """The result of `evaluate` on the fine-tuning data set. None if scoring failed."""
    earlier_data: dict[str, Any] | None
    """The scores on a test sample of the parent's data set. None if scoring failed, or if the two are one data set."""


class RunInputs(Record):
    """The paths of a training run's data sets and occluder library. The model file, which users share, omits them."""

    data: list[str]
    """The data sets' paths, relative to the run's directory."""
    library: str | None
    """The library's path, relative to the run's directory, or "builtin"; None if the recipe uses no library."""


class RunRecord(RunInputs, omit_defaults=True):
    """The content of `run.json`: a run's inputs, their digests, and its device and step count."""

    digests: Digests
    device: str
    processes: int
    execution: str
    steps: int
    before_and_after: FineTuningComparison | None = None


def make_relative_to_run(run: Path, path: Path) -> str:
    """Return `path` relative to the directory `run`, so that a project can be moved; absolute on another drive."""
    run = run.resolve()
    path = path.resolve()
    return (Path(os.path.relpath(path, run)) if path.anchor == run.anchor else path).as_posix()


def encode_library_path(run: Path, library: Path) -> str:
    """Return the occluder `library` path as stored in `run.json`: relative to the directory `run`, or "builtin"."""
    return BUILTIN_LIBRARY.name if library == BUILTIN_LIBRARY else make_relative_to_run(run, library)


def decode_library_path(run: Path, stored_path: str) -> Path:
    """Return the occluder library path that `run.json` stores as `stored_path`: "builtin", or relative to `run`."""
    return BUILTIN_LIBRARY if stored_path == BUILTIN_LIBRARY.name else (run / stored_path).resolve()


def read_run_record(run: Path) -> RunRecord | None:
    """Read the `run.json` in `run`; None if it is absent, as for a model file that was shared alone.

    A damaged file, or one of a newer format, raises `InputError`.
    """
    file = run / RECORD_FILE
    hint = "Pass the model's file alone, from another directory, with `data`."
    return read_record(file, RunRecord, FORMAT_VERSION, hint) if file.is_file() else None


def read_metrics(run: Path) -> list[dict[str, float]]:
    """Read the records of the `metrics.jsonl` in `run`; empty if it is absent. Raise `InputError` if it is damaged."""
    file = run / METRICS_FILE
    try:
        return msgspec.json.Decoder(dict[str, int | float]).decode_lines(file.read_bytes()) if file.is_file() else []
    except msgspec.DecodeError as error:
        raise InputError(f"{file} is damaged: {error}. Delete it to continue without the curves.") from error


def read_training_paths(run: Path) -> list[Path]:
    """Return the absolute paths of the training data sets in the `run.json` of `run`; empty if it is absent."""
    record = read_run_record(run)
    return [(run / path).resolve() for path in record.data] if record else []


def resolve_run_pose(run: Path | None, kind: str) -> str:
    """Return the pose estimator that the model in the directory `run` was trained with, as a name or a file path.

    A model file stores only the estimator's type, `kind`, such as "mediapipe". The `model.pose` in `run/recipe.toml` is
    returned if it is of that type, and otherwise `kind`.
    """
    recipe = run / RECIPE_FILE if run else None
    pose = load_recipe(recipe).model.pose if recipe and recipe.is_file() else kind
    return pose if get_pose_kind(pose) == kind else kind


def open_run_library(run: Path | None, library: str | os.PathLike[str] | None) -> Library:
    """Open the occluder `library` or, if it is None, the one recorded in the training output directory `run`.

    If `run` is None, records no library, or its library file is missing, the default library is opened.
    """
    record = read_run_record(run) if run and not library else None
    run_library = decode_library_path(run, record.library) if run and record and record.library else None
    if run_library and (run_library == BUILTIN_LIBRARY or run_library.is_file()):
        return Library.open(run_library)
    return Library.open(library)
