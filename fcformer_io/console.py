"""Shared parts of the commands: options, results on standard output, progress and errors on standard error."""

import json
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from fcformer_io import DEFAULT_LIBRARY
from fcformer_io.errors import InputError
from fcformer_io.exclusions import collect_exclusions, summarize_exclusions
from fcformer_io.logs import escape_unprintable, format_message, logger, terminal_handler


class _Size(click.ParamType):
    """A click parameter type that parses a value such as `256x128` to (height, width)."""

    name = "HxW"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[int, int]:
        match = re.fullmatch(r"\s*(\d{1,5})\s*[x\u00d7, ]\s*(\d{1,5})\s*", value, re.IGNORECASE)
        if not match:
            self.fail("Write the height and then the width, like 256x128.", param, ctx)
        return int(match[1]), int(match[2])


PATH = click.Path(path_type=Path)
SEED = click.IntRange(0, 2**32 - 1)
SIZE = _Size()
PROGRESS_THREAD_NAME = "progress"
MAX_SILENT_SECONDS = 20.0
"""Off a terminal, progress is logged within a quarter of this time after the log has been silent for this long."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
library_option = click.option(
    "--library", type=PATH, help=f"The occluder library.  [default: {DEFAULT_LIBRARY} if it exists, else builtin]"
)
force_option = click.option("--force", is_flag=True, help="Replace a previous output of this command.")


class Tool(click.Group):
    """A click group with `-h` and `--version` that prints `InputError` and `OSError` as messages, not tracebacks."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["context_settings"] = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
        super().__init__(*args, **options)
        click.version_option(package_name="fcformer", message="fcformer %(version)s")(self)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> tuple[Any, click.Command | None, list[str]]:
        """Resolve the subcommand, and register it with the log handler, so that messages name its options."""
        name, command, remaining_args = super().resolve_command(ctx, args)
        terminal_handler.command = command
        return name, command, remaining_args

    def invoke(self, ctx: click.Context) -> Any:
        """Run the subcommand, and convert `InputError` and `OSError` to `ClickException`.

        Meanwhile, skipped input is recorded for `print_result`, and SIGTERM and SIGHUP raise `SystemExit`, unless they
        are ignored or already have a handler.
        """
        # Unwinding on `kill` or a closed terminal, as on Ctrl-C, removes temporary files. `nohup` still works.
        stops = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP") and signal.getsignal(s) == signal.SIG_DFL]
        for stop in stops:
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
        try:
            with collect_exclusions():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (InputError, OSError) as error:
            raise click.ClickException(format_message(str(error), terminal_handler.command)) from error
        finally:
            terminal_handler.command = None
            for stop in stops:
                signal.signal(stop, signal.SIG_DFL)


def split_names(context: click.Context, option: click.Parameter, text: str | None) -> list[str] | None:
    """Split the comma-separated `text` of an option into names, as a click callback. None stays None."""
    return None if text is None else [name.strip() for name in text.strip(", ").split(",")]


def print_result(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    """Print `text` to standard output or, if `as_json`, `result` as JSON, with any skipped input under "excluded"."""
    click.echo(json.dumps({**result, **summarize_exclusions()}) if as_json else escape_unprintable(text))


@dataclass(eq=False)
class _Task:
    """The label, start time and completed count of a running operation, for progress lines in the log."""

    label: str
    total: int | None
    start_time: float
    completed: int = 0

    def advance(self, count: int) -> None:
        self.completed += count

    def describe(self) -> str:
        """Return a log line with the label, the elapsed time and, if `total` is known, the completed count."""
        fraction = f"{self.completed:,} of {self.total:,} after" if self.total else "running for"
        return f"{self.label}: {fraction} {format_duration(time.monotonic() - self.start_time)}"


_running_tasks: list[_Task] = []


@contextmanager
def log_progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Log progress whenever the log has been silent for `MAX_SILENT_SECONDS`, unless standard error is a terminal.

    Yields a function that advances the progress toward `total` by a count. Of nested blocks, the innermost logs.
    """
    task = _Task(label, total, time.monotonic())
    is_finished = threading.Event()

    def log_while_silent() -> None:
        while not is_finished.wait(MAX_SILENT_SECONDS / 4):
            silent_seconds = time.monotonic() - max(terminal_handler.last_emit_time, _running_tasks[0].start_time)
            if _running_tasks[-1] is task and silent_seconds >= MAX_SILENT_SECONDS and not sys.stderr.isatty():
                logger.info(task.describe())

    # A thread also reports during one long step, such as a download or a compilation.
    thread = threading.Thread(target=log_while_silent, name=PROGRESS_THREAD_NAME, daemon=True)
    _running_tasks.append(task)
    thread.start()
    try:
        yield task.advance
    finally:
        is_finished.set()
        thread.join()
        _running_tasks.remove(task)


@contextmanager
def show_progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show progress toward `total`, and yield a function that advances it by a count.

    A terminal gets a progress bar, and any other standard error the lines of `log_progress`.
    """
    if not sys.stderr.isatty():
        with log_progress(label, total) as advance:
            yield advance
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True, highlight=False), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)


@contextmanager
def track_blocks[Block: Sized](label: str, total: int, blocks: Iterable[Block]) -> Iterator[Iterator[Block]]:
    """Yield an iterator over `blocks` that advances a progress bar by each block's length, up to `total`."""
    with show_progress(label, total) as advance:

        def iter_blocks() -> Iterator[Block]:
            for block in blocks:
                advance(len(block))
                yield block

        yield iter_blocks()


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit of which it is at least two: days, hours, minutes or seconds."""
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"
