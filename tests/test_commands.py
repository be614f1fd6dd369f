import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from support.processes import run_python
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fcformer
from fcformer.demo.pedestrians import draw_market
from fcformer.runs.curves import draw_curves
from fcformer.training import run_directory, stage
from fcformer.training import train as training
from fcformer_io.reid import find_data

CLI = Path(__file__).resolve().parents[1] / "cli.py"
TRAIN = "fcformer train --recipe tiny --set epochs=1 --set stage_steps=0 --no-report"


def test_commands_run_end_to_end_with_default_paths(project, monkeypatch):
    monkeypatch.setattr(run_directory, "draw_curves", draw_curves)
    Path("data/library.oil").unlink()
    assert (
        project.run_json("fcformer-oil build --coco coco")["count"]
        == project.run_json("fcformer-oil info")["count"]
        == 214
    )
    assert [project.run_json("fcformer-oia preview img.jpg")["path"] for _ in range(2)] == [
        "preview.png",
        "preview-2.png",
    ]
    with Image.open("preview.png") as sheet:
        assert sheet.width > 9 * 128
    result = project.run_command(f"{TRAIN} --device cpu --set epochs=15 --set stage_steps=10 --report")
    assert all(text in result.stderr for text in ("the CPU", "Recipe: tiny", "this will take about"))
    files = {path.name for path in Path("runs/people-tiny").iterdir()}
    assert files == {
        "model.safetensors",
        "recipe.toml",
        "metrics.jsonl",
        "run.json",
        "curves.png",
        "tensorboard",
        "report.html",
        "README.md",
    }
    epochs = [json.loads(line) for line in Path("runs/people-tiny/metrics.jsonl").read_text().splitlines()]
    assert [epoch["epoch"] for epoch in epochs] == [*range(1, 16), 1, 1]  # and each recovery stage
    assert epochs[14]["loss"] < epochs[0]["loss"]
    logged = EventAccumulator("runs/people-tiny/tensorboard").Reload().Scalars("loss")
    assert {event.step: event.value for event in logged} == pytest.approx({e["step"]: e["loss"] for e in epochs})
    scores = project.run_json("fcformer eval runs/people-tiny")
    assert scores["queries"] == 15
    assert scores["gallery"] == 15


def test_saved_recipe_reproduces_run_and_seed_changes_it(project):
    train = f"{TRAIN} --set stage_steps=2"
    repeat = "fcformer train --recipe runs/people-tiny/recipe.toml --no-report"
    runs = [project.run_json(f"{command} --device cpu")["run"] for command in (train, repeat, f"{train} --set seed=1")]
    first, repeated, other = (Path(run, "model.safetensors").read_bytes() for run in runs)
    assert first == repeated != other
    assert Path(runs[2]).name == "people-tiny-2"


def test_train_on_cpu_selects_and_logs_cpu_recipe(project):
    result = project.run_command(
        "fcformer train --device cpu --set pretrained=false --set epochs=0 --set people=4 --no-report"
    )
    assert re.search("Recipe: cpu .*NVIDIA", result.stderr)


def test_train_requires_yes_above_duration_limit(project, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(training.Trainer, "time_first_steps", lambda _: 0.5)  # 28 hours for the 200,000 steps
        assert "--yes" in project.expect_error(f"{TRAIN} --set epochs=100000 --set most_steps=0 --device cpu")
    monkeypatch.setattr(training, "LONG_RUN_SECONDS", 0)
    monkeypatch.setattr(stage, "_TIMED_STEPS", 1)
    assert "--yes" in project.expect_error(f"{TRAIN} --set epochs=3")
    assert project.run_json(f"{TRAIN} --set epochs=3 --yes")["run"]


@pytest.mark.parametrize(
    ("command", "pattern"),
    [
        (f"{TRAIN} --data nowhere", "directory nowhere"),
        (f"{TRAIN} --data coco", "coco.*annotations, images"),
        (f"{TRAIN} --library img.jpg", "img.jpg.*occluder library"),
        (f"{TRAIN} --library gone.oil", "gone.oil.*fcformer-oil build"),
        (f"{TRAIN} --set batch.people=13", "--set batch.people=12"),
        (f"{TRAIN} --set epochz=1", "'epochz'.*'epochs'"),
        (f"{TRAIN} --set coverage=0.7,0.1", r"coverage.*low <= high.*\(0.7, 0.1\)"),
        (f"{TRAIN} --set cuda_graph=true --device cpu", "speed.cuda_graph.*CUDA"),
        (f"{TRAIN} --set lr=1000 --set optimizer=sgd --set completion_target=raw --set epochs=5", "diverged.*optim.lr"),
        (f"{TRAIN} --device cuda:99", "cuda:99.*--device"),
        (f"{TRAIN} -o data --force", "data .*not written"),
        (f"{TRAIN} --data data --data data/people", "twice.*--data"),
        (f"{TRAIN} --resume --force", "--resume.*--force"),
        (f"{TRAIN} --set weights=gone.pth", "weights.*gone.pth"),
        (f"{TRAIN} --from img.jpg", "img.jpg.*model"),
        (f"{TRAIN} --set weights=~nobody-here/a.pth", "weights.*~nobody-here/a.pth"),
        (f"{TRAIN} --set backbone=resnet18 --set heads=7", "model.width.*model.heads"),
        ("fcformer eval", "MODEL.*--query.*--gallery"),
        ("fcformer eval --query q.npz", "MODEL.*--query.*--gallery"),
        ("fcformer train --recipe table-5.10", "'table-5.10'.*'table-5.1'"),
        ("fcformer train --recipe tinny", "'tinny'.*'tiny'"),
        ("fcformer train --recipe img.jpg", "img.jpg.*TOML"),
        ("fcformer eval runs/none", "model.*runs/none"),
        ("fcformer demo -o data", "data .*exists.*--output"),
        ("fcformer-oia preview gone.jpg", "gone.jpg"),
        ("fcformer-oia preview coco", "read coco"),
        ("fcformer-oia preview img.jpg -o img.jpg --force", "img.jpg.*inputs"),
        ("fcformer-oia preview img.jpg -o sheet.txt", r"sheet.txt.*\.png"),
        ("fcformer-oil show gone.oil", "library.*gone.oil"),
    ],
)
def test_commands_reject_invalid_arguments(project, command, pattern):
    assert re.search(pattern, project.expect_error(command))


def test_corrupt_crop_is_skipped_by_train_and_rejected_by_eval(project):
    corrupt_paths = [
        max(Path("data/people", directory).iterdir()) for directory in ("bounding_box_train", "bounding_box_test")
    ]
    for file in corrupt_paths:
        file.write_bytes(file.read_bytes()[:900])
    train = f"{TRAIN} --set stage_steps=2 --device cpu"
    result = project.run_command(f"{train} -o skipped")
    assert result.exit_code == 0
    assert corrupt_paths[0].name in result.stderr
    assert corrupt_paths[1].name in project.expect_error("fcformer eval skipped")
    corrupt_paths[0].unlink()
    project.run_json(f"{train} -o removed")
    first, second = (safetensors.torch.load_file(f"{run}/model.safetensors") for run in ("skipped", "removed"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for file in sorted(corrupt_paths[0].parent.iterdir())[:8]:
        file.write_bytes(b"")
    assert re.search(r"\b8\D+71\b", project.expect_error(TRAIN))


def test_train_warns_of_identities_in_test_split(project):
    shutil.copy(min(Path("data/people/query").iterdir()), "data/people/bounding_box_train")
    assert "both" in project.run_command(f"{TRAIN} --report").stderr
    assert "trained on 1 of these test identities" in project.run_command("fcformer eval runs/people-tiny").stderr
    assert "trained on 1 of these test identities" in Path("runs/people-tiny/report.html").read_text()
    min(Path("data/people/bounding_box_train").iterdir()).unlink()
    assert "have changed since training" in project.run_command("fcformer eval runs/people-tiny").stderr


def test_merged_datasets_have_disjoint_identities_and_cameras(project):
    draw_market(Path("other"), train_identity_count=5, test_identity_count=2, crops_per_camera=2, seed=1)
    run = project.run_json(f"{TRAIN} --data data --data other")["run"]
    model = fcformer.load(run)
    assert Path(run).name == "people+other-tiny"
    assert model.network.spec.people == 12 + 5
    assert [model.find_camera_source(find_data(Path(name))) for name in ("data", "other")] == [0, 1]
    rows = [model.embed("img.jpg", cameras=1, source=source)[0].tobytes() for source in (0, 1, None)]
    assert len(set(rows)) == 3
    assert [project.run_json(f"fcformer eval {run} {options}")["queries"] for options in ("", "--data other")] == [
        15,
        6,
    ]


def test_identity_directories_without_cameras_or_splits_train_and_evaluate(project):
    for crop in Path("data/people/bounding_box_train").iterdir():
        directory = Path("mine", f"Zo\u00eb \u5f20 {crop.name[:4]}")
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(crop, directory / f"frame {crop.name[6:]}")
    run = project.run_json(f"{TRAIN} --data mine --set people=4")["run"]
    assert fcformer.load(run).network.trunk.camera_embed is None
    assert b"Zo" not in Path(run, "model.safetensors").read_bytes()[:20_000].partition(b"}  ")[0]
    assert project.run_json(f"fcformer eval {run}")["queries"] > 0
    assert project.run_json(f"fcformer stress {run} --by coverage")["queries"] > 0


def test_eval_gives_same_scores_for_run_and_embeddings(project, run):
    model = fcformer.load(run)
    data = find_data()
    for name, split in {"q": data.query, "g": data.gallery}.items():
        np.savez(name, features=model.embed(split.paths, split.cameras), ids=split.ids, cameras=split.cameras)
    results = []
    for options in ("", "--rerank", "--aqe"):
        results.append(project.run_json(f"fcformer eval {run} {options}"))
        assert results[-1].pop("without_cameras") == project.run_json(f"fcformer eval {run} {options} --no-cameras")
        scores = project.run_json(f"fcformer eval --query q.npz --gallery g.npz {options}")
        assert scores.pop("interval")["mAP"] == pytest.approx(results[-1].pop("interval")["mAP"])
        assert scores == pytest.approx(results[-1])
    assert len({scores["mAP"] for scores in results}) == 3


def test_out_of_memory_error_names_batch_key(project, monkeypatch):
    monkeypatch.setattr(training.Trainer, "step", lambda _: torch.empty(2**60, dtype=torch.uint8))
    assert re.search(r"memory.*batch\.people", project.expect_error(TRAIN))


def test_train_rejects_ambiguous_dataset(project):
    shutil.copytree("data/people", "data/others")
    assert "data/others, data/people" in project.expect_error(TRAIN)


def test_train_overwrites_run_only_with_force(project):
    project.run_json(f"{TRAIN} -o run")
    assert "--force" in project.expect_error(f"{TRAIN} -o run")
    assert "batch.people" in project.expect_error(f"{TRAIN} -o run --force --set people=99")
    project.run_json(f"{TRAIN} -o run --force --set seed=5")
    assert "seed = 5" in Path("run/recipe.toml").read_text()
    assert not Path("run/replaced").exists()


def test_eval_uses_cameras_only_on_training_dataset(project):
    project.run_json(f"{TRAIN} -o run")
    shutil.rmtree(shutil.copytree("data/people", "other") + "/bounding_box_train")
    with_cameras, without_cameras, other_dataset = (
        project.run_json(f"fcformer eval run {options}") for options in ("", "--no-cameras", "--data other")
    )
    assert other_dataset == without_cameras
    assert without_cameras != with_cameras


def test_eval_finds_moved_dataset_and_rejects_other_dataset(project):
    project.run_json(f"{TRAIN} -o run")
    scores = project.run_json("fcformer eval run")
    shutil.copy("img.jpg", "data/people/bounding_box_train/stray.jpg")
    Path("data/people").rename("data/renamed")
    assert project.run_json("fcformer eval run") == scores
    shutil.rmtree("data/renamed")
    draw_market(Path("data/unrelated"), train_identity_count=2, test_identity_count=2, crops_per_camera=2)
    assert re.search(r"data/people.*--data", project.expect_error("fcformer eval run"))


def test_weights_download_failure_has_no_traceback(project, offline_environment):
    environment = offline_environment | {"HF_HUB_CACHE": str(project.root / "empty-cache")}
    result = run_python(["-m", "fcformer", "train", "--recipe", "cpu", "--set", "people=4"], environment)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert re.search(r"Error: .*vit_tiny.*huggingface\.co", result.stderr)


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        ("fcformer train --help", {"torch", "numpy"}),
        ("oil build --coco coco -o new.oil", {"torch"}),
        ("oia preview img.jpg", {"torch", "pycocotools"}),
    ],
)
def test_commands_do_not_import_unneeded_modules(project, arguments, forbidden_modules):
    command = [sys.executable, "-X", "importtime", CLI, *arguments.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in imported
    assert not imported & forbidden_modules
