"""Fine-tuning: its recipe defaults, weight averaging, and the comparison with the parent model."""

import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.stopping import interrupt_at_step, read_run_outputs

import fcformer
from fcformer.demo.pedestrians import draw_market
from fcformer.recipes import load_recipe
from fcformer.recipes.settings import NO_TUNING
from fcformer.recipes.tuning import INITIAL_WEIGHT_FRACTION, LR_FACTOR, MAX_EPOCHS
from fcformer.runs.record import FineTuningComparison, read_run_record
from fcformer.training import stage
from fcformer.training.job import resolve_job
from fcformer.workflows import comparison as comparison_module
from fcformer_io.reid import find_data

FAST_OPTIONS = "--device cpu --no-report --set epochs=8 --set stage_steps=0 --set precision=fp32"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return draw_market(
        tmp_path_factory.mktemp("site"), train_identity_count=5, test_identity_count=3, crops_per_camera=2, seed=1
    )


@pytest.fixture
def recipe_for(run, site, tmp_path):
    def resolve(*overrides, recipe=None, start=run):
        return resolve_job(torch.device("cpu"), [site], None, recipe, overrides, start, tmp_path / "new").recipe

    return resolve


@pytest.fixture(scope="module")
def tuned(run, site, library, tmp_path_factory):
    settings = ["epochs=8", "stage_steps=0", "precision=fp32"]
    directory = tmp_path_factory.mktemp("runs") / "tuned"
    return fcformer.train(site, library.path, None, settings, directory, start_from=run, report=False, device="cpu")


def load_weights(run):
    return safetensors.torch.load_file(Path(run, "model.safetensors"))


@pytest.mark.parametrize("recipe", [None, "tiny"])
def test_fine_tuning_defaults_fit_small_dataset(recipe_for, recipe):
    settings = recipe_for(recipe=recipe)
    assert settings.optim.lr == pytest.approx(LR_FACTOR * load_recipe("tiny").optim.lr)
    assert settings.optim.epochs == MAX_EPOCHS
    assert settings.batch.people == 5
    assert settings.tuning.kept_share == INITIAL_WEIGHT_FRACTION


def test_recipe_file_and_overrides_precede_fine_tuning_defaults(recipe_for, tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text('base = "tiny"\n[optim]\nlr = 0.01\n[tuning]\nkept_share = 0')
    settings = recipe_for("optim.epochs=77", "people=3", recipe=file)
    assert (settings.optim.lr, settings.optim.epochs, settings.batch.people) == (0.01, 77, 3)
    assert settings.tuning.kept_share == 0
    assert settings.tuning.frozen_statistics


def test_parent_recipe_file_disables_fine_tuning_defaults(recipe_for, run):
    settings = recipe_for(recipe=run / "recipe.toml")
    assert settings.optim == load_recipe(run / "recipe.toml").optim
    assert settings.tuning == NO_TUNING


def test_fine_tuning_lowers_lr_only_once(recipe_for, tuned):
    assert recipe_for(start=tuned).optim.lr == recipe_for().optim.lr


def test_changed_architecture_disables_fine_tuning_defaults(recipe_for, run, capsys):
    settings = recipe_for("image_size=96,32")
    assert settings.tuning == NO_TUNING
    assert settings.batch.people == 5
    assert re.search(rf"architecture.*{re.escape(str(run))}", capsys.readouterr().err)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_weight_averaging_interpolates_initial_and_final_weights(create_trainer, run, device):
    def train_weights(fraction):
        settings = "most_steps=6", "frozen_statistics=true", "compile=false"
        trainer = create_trainer(f"weights={run}", f"kept_share={fraction}", *settings, device=device)
        while trainer.steps_left:
            trainer.step()
        return {name: tensor.cpu() for name, tensor in trainer.model.state_dict().items()}

    first = load_weights(run)
    last = train_weights(0)
    averaged = train_weights(0.75)
    name = "trunk.stack.blocks.0.mlp.fc1.weight"
    moved = (last[name] - first[name]).norm()
    assert (averaged[name] - first[name].lerp(last[name], 0.25)).norm() < 0.05 * moved
    assert torch.equal(last["global_head.neck.running_mean"], first["global_head.neck.running_mean"])


def test_interrupted_fine_tuning_resumes_without_parent(project, run, site, tuned, monkeypatch):
    monkeypatch.setattr(stage, "_TIMED_STEPS", 1)
    shutil.copytree(run, "start")
    command = f"fcformer train --from start --data {site} {FAST_OPTIONS} -o stopped"
    interrupt_at_step(project, 3, command)
    interrupt_at_step(project, 6, f"{command} --resume")
    shutil.rmtree("start")
    result = project.run_command("fcformer train --resume -o stopped --device cpu --no-report")
    assert re.search(r"comparison.*/start\b", result.stderr)
    assert read_run_record(Path("stopped")).before_and_after is None
    assert read_run_outputs("stopped") == read_run_outputs(tuned)


def test_comparison_equals_evaluate_against_parent(project, run, site, tuned):
    result = project.run_command(f"fcformer train --resume -o {tuned} --device cpu --no-report --json")
    comparison = json.loads(result.stdout)["before_and_after"]
    assert comparison["new_data"] == fcformer.evaluate(tuned, site, against=run, device="cpu")
    before = fcformer.evaluate(run, device="cpu", use_cameras=False)["mAP"]
    assert comparison["earlier_data"]["against"]["scores"]["mAP"] == pytest.approx(before)
    assert re.search(rf"mAP\D+{before:.1f}\D+{comparison['earlier_data']['mAP']:.1f}", result.stderr)
    assert comparison["new_data"]["against"]["verdict"] == "not told apart"
    assert comparison_module.NO_GAIN_MESSAGE in result.stderr


def test_comparison_supports_single_camera(project, run, site):
    crops = find_data(site)
    splits = {"train": crops.train, "query": crops.query, "gallery": crops.gallery}
    rows = [
        f"{path},{identity},door,{role}"
        for role, split in splits.items()
        for path, identity in zip(split.paths, split.ids, strict=True)
    ]
    Path("door.csv").write_text("\n".join(["path,id,camera,split", *rows]))
    result = project.run_json(f"fcformer train --from {run} --data door.csv {FAST_OPTIONS}")
    assert result["before_and_after"]["new_data"]["same_camera_matches"] is True


def test_format_before_and_after_reports_regression(tuned):
    scores = read_run_record(tuned).before_and_after.new_data
    scores["against"] |= {"verdict": "worse", "difference": {"rank1": -18.0, "mAP": -12.0}}
    text = comparison_module.format_before_and_after(FineTuningComparison(scores, scores), Path("new"), Path("old"))
    assert re.search(r"WORSE.*\bnew\b.*\bold\b", text)
    assert re.search(r"LOST 12\.0 mAP.*\bold\b", text)
    assert "fcformer eval new --against old" in text


def test_comparison_failure_keeps_run(project, run, site, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(comparison_module, "evaluate", fail)
    shutil.copy(run / "model.safetensors", "shared.safetensors")
    result = project.run_command(
        f"fcformer train --from shared.safetensors --recipe tiny --data {site} {FAST_OPTIONS} -o new"
    )
    assert result.exit_code == 0
    assert re.search(r"\bnew\b.*out of memory", result.stderr)
    assert re.search(r"\boriginal\b.*shared\.safetensors", result.stderr)
    assert comparison_module.UNKNOWN_GAIN_MESSAGE in result.stderr
    assert read_run_record(Path("new")).before_and_after == FineTuningComparison(None, None)
    assert fcformer.load("new", "cpu").network.spec.people == 5
