"""Two CPU processes under torchrun."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.processes import run_python

import fcformer
from fcformer import InputError
from fcformer.runs.record import read_metrics
from fcformer.training.checkpoint import Checkpoint
from fcformer.training.distributed import DistributedContext

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
# SGD, because AdamW would hide a gradient that is wrong by a factor.
SETTINGS = ["optimizer=sgd", "lr=0.02", "precision=fp32", "people=2", "consistency=false", "completed_identity=false"]
TRAIN = "fcformer train --device cpu --recipe tiny --no-report " + " ".join(f"--set {setting}" for setting in SETTINGS)


@pytest.fixture(autouse=True)
def match_thread_count(monkeypatch):
    """Give new ranks the thread count of forked ones, since it changes the rounding. torchrun would set it to 1."""
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))


def start_torchrun(command):
    """Start `torchrun -m command` in new interpreters, as a user does."""
    arguments = [sys.executable, *TORCHRUN, "-m", *command.split()]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run_torchrun(command):
    """Run `command` under torchrun with forked ranks, which do not import torch again. Return both outputs."""
    script = Path(fcformer.__file__).with_name("__main__.py")
    result = run_python([*TORCHRUN, "--start-method=fork", "--run-path", str(script), *command.split()[1:]])
    assert result.returncode == 0, result.stderr
    return result.stdout, result.stderr


def test_two_processes_train_same_weights_as_one(project, run):
    """Each rank holds one identity, so every negative of a triplet is mined from the other process."""
    command = f"{TRAIN} --set most_steps=4 --set stage_steps=2 --set occlusion_classifier=true --teacher {run}"
    output, stderr = run_torchrun(f"{command} --set streaming=true --json")
    assert json.loads(output)["run"] == str(Path("runs/people-tiny"))
    assert stderr.count("in 2 processes") == 1
    project.run_json(f"{command} -o one"), project.run_json(f"{command} --set epochs=0 -o none")
    two, one, none = (
        safetensors.torch.load_file(f"{name}/model.safetensors") for name in ("runs/people-tiny", "one", "none")
    )
    assert two.keys() == one.keys() > none.keys()  # the untrained model has no recovery stages
    assert two["training/crops"].tolist() == one["training/crops"].tolist()
    del none["training/crops"]  # hashes, and no weights
    for name, start_value in none.items():
        assert (two[name] - one[name]).double().norm() <= 0.01 * (start_value - one[name]).double().norm() + 1e-6, name
    losses = [read_metrics(Path(name))[0] | {"seconds": 0} for name in ("runs/people-tiny", "one")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_interrupted_distributed_run_resumes_to_same_weights(project):
    command = f"{TRAIN} --set epochs=5 --set drop_path=0.2 --set stage_steps=2 --set depth=2 --set stage_crops=24"
    command += " --set width=32 --set image_size=32,16"
    with start_torchrun(f"{command} -o stopped") as process:
        assert any(line.startswith("Epoch") for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        assert "--resume -o stopped" in process.stderr.read()
    saved_step = Checkpoint.read(Path("stopped/checkpoint.safetensors")).progress.steps
    assert f"step {saved_step}." in run_torchrun("fcformer train --device cpu --resume -o stopped")[1]
    assert Path("stopped/report.html").is_file()
    run_torchrun(f"{command} -o unbroken")
    assert Path("stopped/model.safetensors").read_bytes() == Path("unbroken/model.safetensors").read_bytes()


def test_get_local_rows_requires_divisible_batch():
    contexts = [DistributedContext(torch.device("cpu"), rank, 4) for rank in range(4)]
    assert [context.get_local_rows(64).start for context in contexts] == [0, 16, 32, 48]
    with pytest.raises(InputError, match=r"64 .* 3 .*batch\.people"):
        DistributedContext(torch.device("cpu"), 0, 3).get_local_rows(64)
