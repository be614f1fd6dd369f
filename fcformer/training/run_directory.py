"""The directory of a run in training. Whenever the process exits, it holds a finished model or a resumable state."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from fcformer.recipes.settings import Recipe
from fcformer.recipes.versioning import encode_recipe, serialize_recipe
from fcformer.runs import (
    CARD_FILE,
    CHECKPOINT_FILE,
    CURVES_FILE,
    FORMAT_VERSION,
    METRICS_FILE,
    MODEL_FILE,
    RECIPE_FILE,
    RECORD_FILE,
    REPORT_FILE,
    has_generated_card,
)
from fcformer.runs.curves import TensorBoardLog, draw_curves
from fcformer.runs.model_file import is_native_checkpoint, write_model
from fcformer.runs.record import (
    RunInputs,
    RunRecord,
    decode_library_path,
    encode_library_path,
    make_relative_to_run,
    read_run_record,
)
from fcformer.training.checkpoint import Checkpoint, Progress
from fcformer_io.atomic_writes import is_empty_or_missing, open_staging_directory, write_atomically
from fcformer_io.contact_sheets import write_figure_image
from fcformer_io.errors import InputError
from fcformer_io.outputs import create_foreign_output_error, lock_output_directory
from fcformer_io.records import read_record

REPLACEMENT = "replacement"
"""The subdirectory in which a run is trained, under `force=True`, until it replaces the existing run."""
_PENDING_FILE = ".starting.json"
_TENSORBOARD_DIRECTORY = "tensorboard"
_RUN_FILES = (MODEL_FILE, CHECKPOINT_FILE, RECORD_FILE, RECIPE_FILE, METRICS_FILE, CURVES_FILE, REPORT_FILE)


class PendingRun(RunInputs):
    """A training job's input paths and settings, saved so that it can be resumed before its first checkpoint."""

    recipe: Recipe


def is_pending(run: Path) -> bool:
    """Return whether the run in `run` was started, but interrupted before its first checkpoint."""
    return (run / _PENDING_FILE).is_file() and is_empty_or_missing(run)


def read_pending(run: Path) -> PendingRun:
    """Read the inputs and settings that were saved in the directory `run` before its first checkpoint.

    Raises `InputError` if the file is damaged.
    """
    return read_record(run / _PENDING_FILE, PendingRun, FORMAT_VERSION, "Delete it, and start the run again.")


def get_save_directory(run: Path, replaces: bool) -> Path:
    """Return the checkpoint directory: `run`, or `run/replacement` if training `replaces` an existing run."""
    return run / REPLACEMENT if replaces else run


def is_finished(run: Path) -> bool:
    """Return whether the directory `run` has a final model."""
    return (run / MODEL_FILE).is_file()


def is_unfinished(run: Path) -> bool:
    """Return whether the directory `run` holds an interrupted training, in itself or in `replacement/`."""
    if is_empty_or_missing(run):
        return is_pending(run)
    return has_replacement(run) or ((run / RECORD_FILE).is_file() and not is_finished(run))


def has_replacement(run: Path) -> bool:
    """Return whether `run/replacement`, where `force=True` trains a run's successor, has a checkpoint or model."""
    return any((run / REPLACEMENT / name).is_file() for name in (CHECKPOINT_FILE, MODEL_FILE))


def is_run(directory: Path) -> bool:
    """Return whether `directory` has a `run.json`, model or checkpoint that fcformer wrote, judged by content."""
    with suppress(InputError):
        if read_run_record(directory):
            return True
    with suppress(InputError):
        return any(
            (directory / name).is_file() and is_native_checkpoint(directory / name)
            for name in (MODEL_FILE, CHECKPOINT_FILE)
        )
    return False


def list_run_files(run: Path) -> list[str]:
    """Return the files in the directory `run` that training wrote, as relative paths.

    They include TensorBoard events and a generated README.md, but not `calibration.json` or `replacement/`.
    """
    events = sorted((run / _TENSORBOARD_DIRECTORY).glob("events.out.tfevents.*"))
    names = (*_RUN_FILES, _PENDING_FILE, *([CARD_FILE] if has_generated_card(run) else []))
    return [name for name in names if (run / name).is_file()] + [f"{_TENSORBOARD_DIRECTORY}/{f.name}" for f in events]


def write_run_record(run: Path, record: RunRecord) -> None:
    """Replace `run.json` in the directory `run` with `record`."""
    with write_atomically(run / RECORD_FILE) as file:
        file.write(_encode_json(record))


class RunDirectory:
    """Writes the checkpoints, metrics and final model of a run.

    Attributes:
        run: The run directory.
        path: The directory that is written: `run`, or `run/replacement` while an existing run is being replaced.
        first_step: The step that this process started from. TensorBoard discards earlier events after it.
    """

    def __init__(self, run: Path, resume: bool, replaces: bool) -> None:
        self.run = run
        self.path = get_save_directory(run, replaces)
        self.first_step = 0
        self._resume = resume
        self._has_saved = False
        self._plotted_record_count = 0
        self._unwritten_files: dict[str, bytes] = {}
        self._tensorboard: TensorBoardLog | None = None

    @contextmanager
    def lock(self, pending: PendingRun) -> Iterator[None]:
        """Lock the directory against other processes for the duration of the block.

        If it is empty, the job's inputs and settings, `pending`, are saved in it so that it can be resumed before its
        first checkpoint. An `InputError` in the block deletes them.

        Raises:
            InputError: It contains another program's files, or a run that is neither resumed nor replaced.
        """
        run = self.run
        with lock_output_directory(run):
            for directory in (run, self.path):
                if not is_empty_or_missing(directory) and not is_run(directory):
                    raise create_foreign_output_error(directory)
            if not is_empty_or_missing(run) and self.path == run and not self._resume:
                hint = "`resume=True` to finish it or `force=True`" if is_unfinished(run) else "`force=True`"
                raise InputError(f"{run} already exists. Pass {hint} to replace it, or choose another name.")
            if is_empty_or_missing(run):
                # Decoding and compiling take minutes. A run interrupted during them must resume as the same job.
                content = msgspec.to_builtins(pending) | {"recipe": serialize_recipe(pending.recipe)}
                self._write(_PENDING_FILE, _encode_json(content))
            try:
                yield
            except InputError:
                _remove_pending(run)  # an invalid job must not be resumable
                raise
            finally:
                self._close_tensorboard()

    def has_checkpoint(self) -> bool:
        """Return whether this training has saved or resumed a checkpoint. One left by another run does not count."""
        return (self.path / CHECKPOINT_FILE).is_file() and (self._resume or self._has_saved)

    def set_metadata(self, recipe: Recipe, record: RunRecord) -> None:
        """Keep `recipe` and `record` for the next `save` to write as `recipe.toml` and `run.json`."""
        self._unwritten_files = {RECORD_FILE: _encode_json(record), RECIPE_FILE: encode_recipe(recipe)}

    def log(self, progress: Progress) -> None:
        """Write the metrics in `progress` to `metrics.jsonl` and TensorBoard. Call `save` once before this."""
        lines = [{"format_version": FORMAT_VERSION, **line} for line in progress.metrics]
        self._write(METRICS_FILE, msgspec.json.Encoder().encode_lines(lines))
        self._tensorboard = self._tensorboard or TensorBoardLog(self.path / _TENSORBOARD_DIRECTORY, self.first_step)
        self._tensorboard.add(progress.metrics)

    def save(self, checkpoint: Checkpoint, is_last: bool) -> None:
        """Write `metrics.jsonl`, the loss curves if they changed, and then `checkpoint`.

        The first call after `set_metadata` also writes `recipe.toml` and `run.json`. If `is_last` is true, it writes
        the final model instead of a checkpoint, deletes the previous checkpoint, and replaces any run that it
        supersedes.
        """
        if self._unwritten_files:
            self._write_metadata()
        self.log(checkpoint.progress)
        metrics = checkpoint.progress.metrics
        if len(metrics) > self._plotted_record_count:  # plotting takes about a second
            with write_atomically(self.path / CURVES_FILE) as file:
                write_figure_image(draw_curves(metrics), Path(CURVES_FILE), file)
            self._plotted_record_count = len(metrics)
        if is_last:
            write_model(self.path / MODEL_FILE, checkpoint.model)
            self.finish()
        else:
            checkpoint.write(self.path / CHECKPOINT_FILE)
            self._has_saved = True

    def finish(self) -> None:
        """Delete the checkpoint. If this run was trained in `replacement/`, move its files over the existing run's."""
        (self.path / CHECKPOINT_FILE).unlink(missing_ok=True)
        record = read_run_record(self.path)
        if self.path == self.run or record is None:
            return
        self._close_tensorboard()
        record.data = [make_relative_to_run(self.run, self.path / path) for path in record.data]
        if record.library:
            record.library = encode_library_path(self.run, decode_library_path(self.path, record.library))
        with open_staging_directory(self.run, list_run_files(self.run), MODEL_FILE) as temporary_directory:
            for name in list_run_files(self.path):
                (temporary_directory / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(self.path / name, temporary_directory / name)
            (temporary_directory / RECORD_FILE).write_bytes(_encode_json(record))
        _remove_run_files(self.path)

    def _write_metadata(self) -> None:
        """Write `recipe.toml` and `run.json`, and delete `.starting.json`, which stood in for them until now.

        A new run in `replacement/` first deletes the files of any earlier attempt there.
        """
        if not self._resume and self.path != self.run:
            _remove_run_files(self.path)  # a previous, unfinished replacement
        for name, content in self._unwritten_files.items():
            self._write(name, content)
        self._unwritten_files = {}
        _remove_pending(self.path)

    def _close_tensorboard(self) -> None:
        """Close the TensorBoard log if it is open, ignoring `OSError`."""
        with suppress(OSError):  # on a full disk, another error is already propagating
            if self._tensorboard:
                self._tensorboard.close()
        self._tensorboard = None

    def _write(self, name: str, content: bytes) -> None:
        """Write `content` atomically to the file `name` in `self.path`."""
        with write_atomically(self.path / name) as file:
            file.write(content)


def _encode_json(record: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def _remove_pending(run: Path) -> None:
    (run / _PENDING_FILE).unlink(missing_ok=True)


def _remove_run_files(run: Path) -> None:
    """Delete the files that training wrote in `run`, and the directories that this leaves empty."""
    for name in list_run_files(run):
        (run / name).unlink()
    for directory in (run / _TENSORBOARD_DIRECTORY, run):
        with suppress(OSError):  # it does not exist, or contains the user's files
            directory.rmdir()
