"""Interrupting a training run, and reading its outputs for comparison."""

import json
import signal
from pathlib import Path

import pytest

from fcformer.training.stage import Stage


def interrupt_at_step(project, steps, command):
    """Run `command` in `project`, and send SIGINT during step number `steps`."""
    step = Stage.step

    def step_and_stop(self):
        if self.progress.steps + 1 == steps:
            signal.raise_signal(signal.SIGINT)
        step(self)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stage, "step", step_and_stop)
        result = project.run_command(command)
    signal.signal(signal.SIGINT, previous_handler)
    assert result.exit_code == 1
    assert f"Stopped after step {steps}." in result.stderr


def read_run_outputs(directory):
    """Return the model's bytes, the metrics without timings, and the file names in the run `directory`."""
    lines = [json.loads(line) | {"seconds": 0} for line in Path(directory, "metrics.jsonl").read_text().splitlines()]
    return Path(directory, "model.safetensors").read_bytes(), lines, {path.name for path in Path(directory).iterdir()}
