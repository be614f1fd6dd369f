import re
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from filelock import FileLock
from PIL import Image
from support.processes import PythonProcess
from support.stopping import interrupt_at_step, read_run_outputs

import fcformer
from fcformer.data.training_set import TrainingSet
from fcformer.models import losses
from fcformer.training import loop, stage
from fcformer.training.checkpoint import Checkpoint
from fcformer.training.run_directory import RunDirectory
from fcformer_io.atomic_writes import lock_directory
from fcformer_io.outputs import create_foreign_output_error

SMALL_MODEL = ["width=32", "depth=2", "image_size=32,16", "parts=2", "stage_steps=0", "stage_crops=24"]
SETTINGS = [*SMALL_MODEL, "epochs=3", "drop_path=0.2", "people=4", "precision=fp32"]  # 4 steps per epoch
TRAIN = "fcformer train --device cpu --recipe tiny --no-report " + " ".join(f"--set {setting}" for setting in SETTINGS)


@pytest.fixture(autouse=True)
def time_one_step(monkeypatch):
    monkeypatch.setattr(stage, "_TIMED_STEPS", 1)


def assert_resume_trains_nothing(project, command, run):
    """Assert that `command` succeeds, names the directory `run`, and does not rewrite its model."""
    model_file = Path(run, "model.safetensors")
    modified_ns = model_file.stat().st_mtime_ns
    result = project.run_command(command)
    assert result.exit_code == 0
    assert any(line.startswith(f"{Path(run)} ") for line in result.stderr.splitlines())
    assert model_file.stat().st_mtime_ns == modified_ns


@pytest.mark.parametrize(
    "options",
    [
        "streaming=true",
        "optimizer=sgd precision=bf16 occluder=cutmix consistency=false completed_identity=false",
        "precision=fp16",
        "backbone=test_resnet streams=single",
        "backbone=mobilenetv3_small_100 depth=9 frozen_blocks=2 streams=single",
    ],
)
def test_twice_interrupted_run_equals_uninterrupted_run(project, save_backbone, options):
    if "frozen_blocks" in options:
        options += f" {save_backbone(*options.split())}"
    command = f"{TRAIN} --set stage_steps=2 {' '.join(f'--set {setting}' for setting in options.split())}"
    project.run_json(f"{command} -o uninterrupted")
    interrupt_at_step(project, 5, command)
    assert "--resume" in project.expect_error("fcformer eval runs/people-tiny")
    assert project.run_json("fcformer eval runs/people-tiny/checkpoint.safetensors")["queries"] == 15
    interrupt_at_step(project, 8, f"{command} --resume")
    assert project.run_json("fcformer train --resume --device cpu --no-report")["run"] == str(Path("runs/people-tiny"))
    assert read_run_outputs("runs/people-tiny") == read_run_outputs("uninterrupted")
    assert_resume_trains_nothing(project, f"{command} --resume", "runs/people-tiny")


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM])
def test_killed_process_resumes_to_same_outputs(project, stop_signal):
    command = f"{TRAIN} --set epochs=12 --set stage_steps=2"
    with PythonProcess(["-m", *command.split()]) as process:
        assert any(line.startswith("Epoch") for line in process.stderr)
        process.send_signal(stop_signal)
        assert "Traceback" not in process.stderr.read()
    Path("runs/people-tiny/.checkpoint.safetensors.1234abcd.partial").touch()
    saved_step = Checkpoint.read(Path("runs/people-tiny/checkpoint.safetensors")).progress.steps
    assert f"step {saved_step}." in project.run_command(f"{command} --resume").stderr
    project.run_json(f"{command} -o uninterrupted")
    assert read_run_outputs("runs/people-tiny") == read_run_outputs("uninterrupted")


def test_resume_without_checkpoint_starts_from_step_zero(project):
    Path("run").mkdir()
    Path("run/.lock").touch()
    assert re.search(r"^run .*checkpoint", project.run_command(f"{TRAIN} --resume -o run").stderr, re.MULTILINE)
    assert [line["step"] for line in read_run_outputs("run")[1]] == [4, 8, 12]
    assert Path("run/model.safetensors").is_file()


@pytest.mark.parametrize(
    "resume", ["fcformer train --resume --device cpu --no-report", f"{TRAIN} --data moved --resume"]
)
def test_resume_before_first_checkpoint_keeps_job(project, monkeypatch, resume):
    Path("data/people").rename("moved")
    project.run_json(f"{TRAIN} --data moved -o uninterrupted")
    with monkeypatch.context() as patch:
        patch.setattr(TrainingSet, "load", lambda *_: sys.exit(143))
        assert project.run_command(f"{TRAIN} --data moved --force").exit_code == 143
    assert project.run_json(resume)["run"] == str(Path("runs/moved-tiny"))
    assert read_run_outputs("runs/moved-tiny") == read_run_outputs("uninterrupted")


def test_full_disk_keeps_last_checkpoint(project):
    interrupt_at_step(project, 5, f"{TRAIN} -o run")
    saved = Path("run/checkpoint.safetensors").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved) // 2, limits[1]))
    try:
        result = project.run_command(f"{TRAIN} -o run --resume")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.exit_code == 1
    assert "fcformer train --resume -o run" in result.stderr
    assert Path("run/checkpoint.safetensors").read_bytes() == saved
    project.run_json(f"{TRAIN} -o run --resume"), project.run_json(f"{TRAIN} -o uninterrupted")
    assert read_run_outputs("run") == read_run_outputs("uninterrupted")


def get_first_crop():
    return min(Path("data/people/bounding_box_train").iterdir())


def rotate_first_crop():
    with Image.open(get_first_crop()) as crop:
        crop.rotate(180).save(get_first_crop())


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (rotate_first_crop, "", "training images"),
        (lambda: get_first_crop().unlink(), "", "training images"),
        (
            lambda: get_first_crop().rename(get_first_crop().with_name("0001_c1_a.jpg").with_stem("0000_c1_a")),
            "",
            "labels",
        ),
        (lambda: None, "--set lr=0.001", "optim.lr was 0.002 and is 0.001"),
        (lambda: None, "--library other.oil", "library other.oil"),
        (lambda: Path("run/recipe.toml").write_text('base = "tiny"'), "", "recipe.toml was edited"),
    ],
)
def test_resume_rejects_changed_inputs(project, change, options, message):
    interrupt_at_step(project, 3, f"{TRAIN} -o run")
    if "other.oil" in options:
        project.run_json("fcformer-oil build --coco coco --size 50 -o other.oil")
    change()
    assert message in project.expect_error(f"fcformer train --resume -o run {options}")


def test_resume_accepts_moved_data_and_other_speed_settings(project):
    interrupt_at_step(project, 3, f"{TRAIN} -o run")
    project.run_json(f"{TRAIN} -o uninterrupted")
    shutil.copytree("data/people", "moved", copy_function=shutil.copy)
    shutil.rmtree("data/people")
    project.run_json("fcformer train --resume -o run --data moved --set streaming=true --device cpu --no-report")
    assert read_run_outputs("run") == read_run_outputs("uninterrupted")
    assert project.run_json("fcformer eval run")["queries"] == 15


def test_train_rejects_overwriting_ambiguous_or_locked_unfinished_run(project):
    interrupt_at_step(project, 3, TRAIN), interrupt_at_step(project, 3, TRAIN)
    assert "--resume" in project.expect_error(f"{TRAIN} -o runs/people-tiny")
    assert "people-tiny-2" in project.expect_error(f"{TRAIN} --resume")
    with FileLock("runs/people-tiny/.lock"):
        assert re.search("process.*people-tiny", project.expect_error(f"{TRAIN} --resume -o runs/people-tiny"))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_force_interrupted_before_checkpoint_changes_no_file(project, monkeypatch):
    project.run_json(f"{TRAIN} -o run")
    before = sorted(Path("run").rglob("*")), read_files("run")
    with monkeypatch.context() as patch:
        patch.setattr(stage.Stage, "step", lambda _: sys.exit(143))
        assert project.run_command(f"{TRAIN} -o run --force --set seed=1").exit_code == 143
    assert (sorted(Path("run").rglob("*")), read_files("run")) == before
    assert_resume_trains_nothing(project, "fcformer train --resume -o run --no-report", "run")


def test_force_keeps_existing_run_until_replacement_finishes(project):
    project.run_json(f"{TRAIN} -o run")
    Path("run/tensorboard/old").mkdir()
    Path("run/tensorboard/old/notes.txt").write_text("mine")
    old = read_files("run")
    for _ in range(2):
        interrupt_at_step(project, 3, f"{TRAIN} -o run --force --set seed=1")
        assert old.items() <= read_files("run").items()
    assert_resume_trains_nothing(project, f"{TRAIN} -o run --resume", "run")  # the command that started the old run
    assert old.items() <= read_files("run").items()
    project.run_json("fcformer train --resume -o run --device cpu --no-report")
    project.run_json(f"{TRAIN} -o uninterrupted --set seed=1")
    assert read_run_outputs("run") == read_run_outputs("uninterrupted")
    assert Path("run/run.json").read_text() == Path("uninterrupted/run.json").read_text()
    assert Path("run/tensorboard/old/notes.txt").read_text() == "mine"


def test_resume_selects_original_when_replacement_has_other_data(project):
    interrupt_at_step(project, 3, f"{TRAIN} -o run --data data/people")
    shutil.copytree("data/people", "other")
    min(Path("other/bounding_box_train").iterdir()).unlink()
    interrupt_at_step(project, 3, f"{TRAIN} -o run --data other --force")
    project.run_json(f"{TRAIN} -o run --data data/people --resume")
    project.run_json(f"{TRAIN} -o uninterrupted")
    assert read_run_outputs("run")[0] == read_run_outputs("uninterrupted")[0]


@pytest.mark.parametrize("name", ["model.safetensors", "run.json"])
@pytest.mark.parametrize("option", ["--force", "--resume"])
def test_train_rejects_directory_of_another_program(project, name, option):
    Path("mine").mkdir()
    safetensors.torch.save_file({"weight": torch.ones(3)}, f"mine/{name}")
    assert str(create_foreign_output_error(Path("mine"))) in project.expect_error(f"{TRAIN} -o mine {option}")


@pytest.mark.parametrize("start", ["run", "run/model.safetensors"])
def test_force_rejects_replacing_parent_run(project, start):
    project.run_json(f"{TRAIN} -o run --set epochs=0")
    assert "inputs" in project.expect_error(f"{TRAIN} --from {start} -o run --force")


def test_default_output_skips_locked_directory(project):
    with lock_directory(Path("runs/people-tiny")):
        assert project.run_json(f"{TRAIN} --set epochs=0")["run"] == str(Path("runs/people-tiny-2"))


@pytest.mark.parametrize("method", ["mixing", "paper"])
def test_interrupt_in_any_stage_resumes_to_same_outputs(project, method):
    command = f"{TRAIN} --set epochs=1 --set stage_steps=3 --set precision=bf16 --set method={method}"
    project.run_json(f"{command} -o uninterrupted")
    for step in (4, 5, 7, 9, 10):  # each stage's last step, and one inside each recovery stage
        interrupt_at_step(project, step, f"{command} -o run --resume")
    assert read_run_outputs("run") == read_run_outputs("uninterrupted")


def test_signal_during_last_save_of_stage_stops_run(project, monkeypatch):
    save = RunDirectory.save

    def save_and_stop(self, state, is_last):
        if state.progress.steps == 4:
            signal.raise_signal(signal.SIGTERM)
        save(self, state, is_last)

    monkeypatch.setattr(RunDirectory, "save", save_and_stop)
    assert project.run_command(f"{TRAIN} --set epochs=1 --set stage_steps=2 -o run").exit_code == 128 + signal.SIGTERM
    assert Checkpoint.read(Path("run/checkpoint.safetensors")).progress.steps == 4


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda loss: loss * torch.nan, "at step 7 these losses were not finite: completion\\. "),
        (lambda loss: loss + (loss - loss).sqrt(), "after step 7, .* was not finite"),
    ],
)
def test_divergence_names_term_and_keeps_last_finite_checkpoint(
    market, library, tmp_path, monkeypatch, corrupt, message
):
    calls = iter(range(1, 99))
    completion = losses.completion_loss
    monkeypatch.setattr(
        losses, "completion_loss", lambda *a: corrupt(completion(*a)) if next(calls) == 7 else completion(*a)
    )
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(loop, "MAX_SAVE_TIME_FRACTION", 1e9)
    with pytest.raises(fcformer.InputError, match=f"{message}.*checkpoint.safetensors"):
        fcformer.train(market, library.path, "tiny", SETTINGS, tmp_path / "run")
    kept = tmp_path / "run" / "checkpoint.safetensors"
    assert all(tensor.isfinite().all() for tensor in safetensors.torch.load_file(kept).values())
    assert Checkpoint.read(kept).progress.steps == 6


def test_check_names_term_of_first_non_finite_step(create_trainer, monkeypatch):
    monkeypatch.setattr(losses, "consistency_loss", lambda logits, _: logits.mean() * torch.inf)
    trainer = create_trainer(*SETTINGS)
    for _ in range(3):
        trainer.step()
    with pytest.raises(stage.DivergenceError, match=r"step 1 [^:]*: consistency\.$"):
        trainer.check()
