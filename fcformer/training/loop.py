"""The training loop of a stage, with progress messages, periodic checkpoints and signal handling."""

import shlex
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fcformer.runs import CHECKPOINT_FILE
from fcformer.training.run_directory import RunDirectory
from fcformer.training.stage import DivergenceError, Stage
from fcformer_io.console import format_duration, show_progress
from fcformer_io.errors import InputError
from fcformer_io.logs import logger

SECONDS_BETWEEN_SAVES = 60
MAX_SAVE_TIME_FRACTION = 0.02


def run_stage(trainer: Stage, directory: RunDirectory, step_seconds: float, is_last_stage: bool) -> None:
    """Run the remaining steps of `trainer`, and save checkpoints in `directory`.

    The first checkpoint is saved immediately, so that an unwritable directory fails early. SIGINT, SIGTERM and SIGHUP
    are deferred until the current step is finished and saved, and are then raised again. Metrics are logged as they
    are recorded. A non-finite loss or weight raises `DivergenceError`.

    Args:
        step_seconds: The estimated duration of a step, until this loop has measured it.
        is_last_stage: Whether to write the final model, and not a checkpoint, after the last step.
    """
    context = trainer.context
    state = trainer.progress
    epoch_count = -(-trainer.total_steps // trainer.epoch_steps)
    reported_count = len(state.metrics)
    unit = f"{trainer.name}, round" if state.stage else "Epoch"
    start_time = time.perf_counter()
    first_step = state.steps
    next_save_time = 0.0
    with _capture_stop_signals() as signals, show_progress(trainer.name, trainer.steps_left) as advance:
        while True:
            stop_signal, is_save_due = context.reduce_max(
                max(signals, default=0), time.perf_counter() >= next_save_time
            )
            if stop_signal or is_save_due or not trainer.steps_left:
                save_start_time = time.perf_counter()
                trainer.check()
                context.run_on_rank_zero(
                    lambda: directory.save(trainer.get_checkpoint(), is_last=is_last_stage and not trainer.steps_left)
                )
                now = time.perf_counter()
                next_save_time = now + max(SECONDS_BETWEEN_SAVES, (now - save_start_time) / MAX_SAVE_TIME_FRACTION)
            if stop_signal or not trainer.steps_left:
                break
            trainer.step()
            advance(1)
            if len(state.metrics) > reported_count:
                reported_count = len(state.metrics)
                line = state.metrics[-1]
                context.run_on_rank_zero(lambda: directory.log(state))
                if state.steps > first_step + 10:
                    step_seconds = (time.perf_counter() - start_time) / (state.steps - first_step)
                logger.info(
                    f"{unit} {line['epoch']}/{epoch_count}, step {state.steps:,}: loss {line['loss']:.3f} after "
                    f"{format_duration(state.seconds)}; {format_duration(step_seconds * trainer.steps_left)} left"
                )
    (stop_signal,) = context.reduce_max(max(signals, default=0))  # a signal may have arrived during the last save
    if stop_signal:
        is_done = is_last_stage and not trainer.steps_left
        hint = "The model is saved." if is_done else _format_resume_hint(directory)
        logger.warning(f"Stopped after step {state.steps:,}. {hint}")
        signal.raise_signal(stop_signal)
        # Reached only if the application's signal handler returns.
        raise InputError(f"Training was stopped by {signal.Signals(stop_signal).name}.")


@contextmanager
def explain_training_errors(directory: RunDirectory) -> Iterator[None]:
    """Convert divergence and `OSError` to an `InputError` that says how to continue the run in `directory`.

    `BrokenPipeError` propagates unchanged.
    """
    try:
        yield
    except DivergenceError as error:
        hint = "Start again with a lower optim.lr, or set speed.precision=fp32."
        if directory.has_checkpoint():
            hint += f" The last finite checkpoint, which `start_from` accepts, is {directory.path / CHECKPOINT_FILE}."
        raise InputError(f"{error} {hint}") from error
    except BrokenPipeError:
        raise
    except OSError as error:
        hint = _format_resume_hint(directory) if directory.has_checkpoint() else "Then start again."
        raise InputError(f"{error}. Make sure that {directory.path} is writable and has free space. {hint}") from error


def _format_resume_hint(directory: RunDirectory) -> str:
    """Return a message with the shell command that resumes training in `directory`.

    If this run is replacing an existing one, the message also says how to keep that one.
    """
    replacement_note = (
        ""
        if directory.path == directory.run
        else f"The existing run is unchanged; to keep it, delete {directory.path}. "
    )
    return f"{replacement_note}Resume with: fcformer train --resume -o {shlex.quote(str(directory.run))}"


@contextmanager
def _capture_stop_signals() -> Iterator[list[int]]:
    """Yield a list that records the first SIGINT, SIGTERM or SIGHUP, instead of handling it.

    A second signal is handled as usual. Ignored signals stay ignored, and outside the main thread nothing is captured.
    """
    received: list[int] = []
    stop_signals = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in stop_signals if is_main}
    handlers = {number: handler for number, handler in handlers.items() if handler not in (signal.SIG_IGN, None)}

    def restore_handlers() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def record_signal(number: int, _: object) -> None:
        received.append(number)
        restore_handlers()

    for number in handlers:
        signal.signal(number, record_signal)
    try:
        yield received
    finally:
        restore_handlers()
