import importlib.metadata
import itertools
import queue
import threading

import click
import pytest
from click.testing import CliRunner

from fcformer_io import console
from fcformer_io.console import Tool, force_option
from fcformer_io.errors import InputError
from fcformer_io.logs import logger


@click.command("write")
@force_option
def write_output(force):
    logger.warning("Ignoring `force`.")
    raise InputError("a\x1b.txt exists. Pass `force=True`.")


def test_tool_prints_parameters_as_options():
    result = CliRunner().invoke(Tool(commands=[write_output]), ["write"])
    assert result.exit_code == 1
    assert result.stderr == "Ignoring --force.\nError: a\\x1b.txt exists. Pass --force.\n"


def test_python_call_after_command_prints_parameters(capsys):
    CliRunner().invoke(Tool(commands=[write_output]), ["write"])
    with pytest.raises(InputError, match="force=True"):
        write_output.callback(force=False)
    assert capsys.readouterr().err == "Ignoring `force`.\n"


@pytest.mark.parametrize("tool", ["fcformer", "fcformer-oia", "fcformer-oil"])
def test_version_option_prints_the_installed_version(project, tool):
    assert project.run_command(f"{tool} --version").stdout == f"fcformer {importlib.metadata.version('fcformer')}\n"


def test_redirected_progress_logs_the_innermost_task_during_one_long_step(monkeypatch):
    monkeypatch.setattr(console, "MAX_SILENT_SECONDS", 0.02)
    messages = queue.SimpleQueue()
    monkeypatch.setattr(logger, "info", messages.put)
    with console.log_progress("Outer"):
        assert messages.get(timeout=60).startswith("Outer: ")
        with console.show_progress("Inner", 7) as advance:
            advance(3)
            received = iter(lambda: messages.get(timeout=60), None)
            assert any(message.startswith("Inner: 3 of 7") for message in itertools.islice(received, 1000))
            assert next(received).startswith("Inner: 3 of 7")
    assert console.PROGRESS_THREAD_NAME not in {thread.name for thread in threading.enumerate()}
