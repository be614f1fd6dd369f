"""Distillation: its loss and targets, and what a run records of its teacher."""

import re
import shutil
from math import exp, log
from pathlib import Path

import numpy as np
import pytest
import torch
from support.posing import SMALL_FRT, write_results
from support.stopping import interrupt_at_step, read_run_outputs

import fcformer
from fcformer.demo.pedestrians import draw_market
from fcformer.models.losses import distillation_loss
from fcformer.recipes import load_recipe
from fcformer.runs.record import read_metrics
from fcformer.training import stage
from fcformer.training.job import resolve_job
from fcformer_io.reid import find_data

TRAIN = "fcformer train --recipe tiny --device cpu --no-report --set epochs=3 --set stage_steps=0 --set precision=fp32"


def test_distillation_loss_is_kl_divergence_over_all_views():
    teacher = torch.tensor([[0.5, 0.0]])
    views = torch.tensor([[[0.5, 0.0], [0.0, 0.0]]])
    probability = exp(4) / (exp(4) + 1)
    divergence_from_uniform = probability * log(2 * probability) + (1 - probability) * log(2 * (1 - probability))
    assert distillation_loss(views, teacher, torch.tensor([0])).item() == pytest.approx(
        8 * divergence_from_uniform / 2, rel=1e-5
    )


def test_distillation_loss_ignores_ambiguous_track():
    student = torch.zeros(1, 1, 3, requires_grad=True)
    negative_mask = torch.tensor([[False, False, True]])
    distillation_loss(student, torch.tensor([[0.9, 0.1, 0.1]]), torch.tensor([0]), negative_mask).backward()
    assert student.grad.flatten().sign().tolist() == [-1, 0, 1]


@pytest.mark.parametrize("streaming", ["true", "false"])
def test_teacher_cosines_match_crops_despite_unreadable_image(create_trainer, run, market, tmp_path, streaming):
    data = shutil.copytree(market, tmp_path / "data")
    train = find_data(data).train
    train.paths[5].write_bytes(b"broken")
    readable = np.delete(np.arange(len(train)), 5)
    features = fcformer.load(run).embed([train.paths[row] for row in readable])
    ids = train.ids[readable]
    means = np.stack([features[ids == identity].mean(axis=0) for identity in np.unique(ids)])
    expected = features @ (means / np.linalg.norm(means, axis=1, keepdims=True)).T

    trainer = create_trainer(f"teacher={run}", f"streaming={streaming}", "epochs=2", data=data)
    planner = trainer.loader.planner
    for planned, batch in zip([*planner.plan_epoch(0), *planner.plan_epoch(1)], trainer._batches, strict=True):
        assert batch.teacher_cosines.numpy() == pytest.approx(expected[readable.searchsorted(planned[:, 0])], abs=1e-3)


@pytest.mark.parametrize("kind", ["dual", "single", "frt"])
def test_distillation_loss_reaches_trunk_of_every_network(create_trainer, run, market, tmp_path, kind):
    if kind == "frt":
        poses = write_results(tmp_path / "poses.json", market)
        trainer = create_trainer(*SMALL_FRT, f"pose={poses}", f"teacher={run}", recipe="frt-cpu")
    else:
        trainer = create_trainer(f"streams={kind}", f"teacher={run}")
    trainer._step._objective(next(trainer._batches))["teacher"].backward()
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in trainer.model.trunk.parameters())


def test_network_cosines_group_views_by_crop(create_trainer):
    model = create_trainer().model.eval()
    images = torch.rand(3, 3, 64, 32)
    cameras = torch.zeros(3, dtype=torch.int64)
    cosines = model.compute_cosines(model(images.repeat(2, 1, 1, 1), cameras))
    alone = model.compute_cosines(model(images[[1, 1]], cameras[:1]))
    assert torch.allclose(cosines[1], alone[0], atol=1e-5)
    assert not torch.allclose(cosines[0], alone[0], atol=1e-5)


def test_objective_applies_negative_mask_to_distillation(create_trainer, run):
    trainer = create_trainer(f"teacher={run}")
    batch = next(trainer._batches)
    no_negatives = torch.zeros_like(batch.teacher_cosines, dtype=torch.bool)
    assert trainer._step._objective(batch)["teacher"] > 0
    assert trainer._step._objective(batch._replace(negative_mask=no_negatives))["teacher"] == 0


def test_teacher_accepts_frt_run(create_trainer, market, library, tmp_path):
    settings = [*SMALL_FRT, f"pose={write_results(tmp_path / 'poses.json', market)}", "epochs=0"]
    frt = fcformer.train(market, library.path, "frt-cpu", settings, tmp_path / "frt", report=False)
    assert next(create_trainer(f"teacher={frt}")._batches).teacher_cosines.isfinite().all()
    (frt / "recipe.toml").unlink()
    with pytest.raises(fcformer.InputError, match=r"frt .*teacher.*`pose`"):
        create_trainer(f"teacher={frt}")


def test_student_resumes_to_same_weights_only_with_same_teacher(project, run, monkeypatch):
    monkeypatch.setattr(stage, "_TIMED_STEPS", 1)
    shutil.copytree(run, "the Teacher, 1.10")
    command = f"{TRAIN} --teacher 'the Teacher, 1.10'"
    project.run_json(f"{command} -o uninterrupted")
    assert all(line["teacher"] > 0 for line in read_metrics(Path("uninterrupted")))
    interrupt_at_step(project, 3, f"{command} -o stopped")
    shutil.copy("uninterrupted/model.safetensors", "the Teacher, 1.10")
    assert re.search(r"stopped.*teacher .*Teacher, 1\.10", project.expect_error("fcformer train --resume -o stopped"))

    project.run_json(f"fcformer train --resume --device cpu --no-report -o stopped --teacher {run}/model.safetensors")
    assert read_run_outputs("stopped") == read_run_outputs("uninterrupted")
    shutil.rmtree("the Teacher, 1.10")
    modified_ns = Path("uninterrupted/model.safetensors").stat().st_mtime_ns
    assert project.run_json("fcformer train --resume --no-report -o uninterrupted")["run"] == "uninterrupted"
    assert Path("uninterrupted/model.safetensors").stat().st_mtime_ns == modified_ns


def test_onnx_teacher_matches_its_run(create_trainer):
    stored = Path(__file__).parents[2] / "stored" / "format-1"
    teachers = (create_trainer(f"teacher={stored / name}") for name in ("run", "model.onnx"))
    run_cosines, export_cosines = (next(trainer._batches).teacher_cosines for trainer in teachers)
    assert torch.allclose(run_cosines, export_cosines, atol=2e-3)


def test_student_records_teacher_crops_but_no_path(run, market, library, tmp_path):
    site = draw_market(tmp_path / "site", train_identity_count=8, test_identity_count=3, crops_per_camera=2, seed=1)
    student = fcformer.train(site, library.path, "tiny", ["epochs=1", "stage_steps=0"], tmp_path / "new", teacher=run)
    assert np.isin(fcformer.load(run).trained_crops, fcformer.load(student).trained_crops).all()
    assert all("its teacher" in (student / name).read_text() for name in ("README.md", "report.html"))
    for name in ("README.md", "report.html", "model.safetensors"):
        assert str(run.parent).encode() not in (student / name).read_bytes()

    def resolve_fine_tuning_teacher(*overrides):
        return resolve_job(torch.device("cpu"), [market], None, None, overrides, student).recipe.loss.teacher

    assert resolve_fine_tuning_teacher() == ""
    assert resolve_fine_tuning_teacher(f"teacher={run}") == str(run.resolve())


def test_train_rejects_missing_teacher_and_replacing_teacher(project, run):
    for teacher in ("nowhere", "img.jpg"):
        assert re.search(f"{teacher} .*teacher.*embed", project.expect_error(f"{TRAIN} --teacher {teacher}"))
    shutil.copytree(run, "big")
    for teacher in ("big", "big/model.safetensors"):
        assert re.search(r"big\b.*inputs", project.expect_error(f"{TRAIN} --teacher {teacher} -o big --force"))


def test_recipe_resolves_teacher_against_its_directory_or_hub(tmp_path):
    for value, expected in (("big", str((tmp_path / "big").resolve())), ("hf://owner/name", "hf://owner/name")):
        (tmp_path / "own.toml").write_text(f'[loss]\nteacher = "{value}"')
        assert load_recipe(tmp_path / "own.toml").loss.teacher == expected
