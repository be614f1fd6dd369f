import gc
import math
import re
import shutil
import statistics
from pathlib import Path

import pytest

from fcformer.demo.pedestrians import draw_market
from fcformer.recipes import list_built_in_names, load_recipe
from fcformer.recipes.tables import load_tables
from fcformer.training.step import TrainingStep
from fcformer.training.trainer import Trainer
from fcformer.workflows.ablation.results import AblationReport, RowResult

SMALL = ["pretrained=false", "width=32", "depth=2", "heads=2", "image_size=64,64", "people=2", "images=2"]
ABLATE = "--no-report --recipe tiny --set epochs=1 --set people=4 --set stage_steps=0 --set width=32 --set depth=2"
FCFORMER_RECIPES = {load_recipe(name): name for name in list_built_in_names() if not name.startswith("frt")}


@pytest.mark.parametrize("recipe", FCFORMER_RECIPES.values())
def test_every_recipe_trains_one_step_at_small_size(create_trainer, recipe):
    depth_override = f"depth={load_recipe(recipe).model.depth or 2}"  # a MobileNet cannot be cut to two blocks
    trainer = create_trainer(*SMALL, depth_override, "most_steps=1", "precision=fp32", recipe=recipe)
    trainer.step()
    trainer.check()
    assert trainer.progress.metrics[0]["identity"] > math.log(12)


@pytest.mark.parametrize("name", load_tables())
def test_table_rows_are_distinct_and_include_base_recipe(name):
    table = load_tables()[name]
    recipes = [
        (load_recipe(table.recipe, row.set), row.rerank, row.recovery, row.max_gallery_crops)
        for row in table.rows.values()
    ]
    assert len(set(recipes)) == len(recipes)
    assert (load_recipe(table.recipe), False) in [recipe[:2] for recipe in recipes]


def test_ablate_trains_resumes_and_reuses_runs(project, monkeypatch):
    command = f"fcformer ablate table-5 --rows 1,9 --seeds 2 {ABLATE}"
    result = project.run_command(command)
    assert re.search(r"table-5: 4\D+4\b.*runs/ablations", result.stderr)
    assert all(text in result.stdout for text in ("9 All", "71.3", "+-", "Published*", "Occluded-Duke"))

    summary = project.run_json(command)
    baseline, full_model = summary["rows"]
    assert summary["comparable"] is False
    assert baseline["published"]["mAP"] == 50.0
    scores = [project.run_json(f"fcformer eval {seed['run']}")["mAP"] for seed in full_model["seeds"]]
    assert full_model["mAP"] == pytest.approx(statistics.mean(scores))
    assert full_model["std"]["mAP"] == pytest.approx(statistics.stdev(scores))
    assert 'streams = "single"' in Path(baseline["seeds"][1]["run"], "recipe.toml").read_text()

    shutil.rmtree(full_model["seeds"][1]["run"])
    assert re.search(r"table-5: 1\D+4\b", project.run_command(command).stderr)
    monkeypatch.setattr(Trainer, "step", None)
    assert project.run_json(command) == summary
    plain, reranked = project.run_json(f"fcformer ablate table-2 --rows plain,plain-reranked {ABLATE}")["rows"]
    assert plain["mAP"] == scores[0] != reranked["mAP"]


def test_ablate_keys_runs_by_weights_content_and_frees_steps(project):
    runs = []
    for seed in range(2):
        project.run_json(f"fcformer train {ABLATE} --set seed={seed} -o start --force")
        runs += project.run_json(f"fcformer ablate table-3 {ABLATE} --set weights=start")["rows"][0]["seeds"]
    assert runs[0]["run"] != runs[1]["run"]
    assert not any(type(instance) is TrainingStep for instance in gc.get_objects())


def test_ablate_rescores_changed_test_data(project):
    draw_market(Path("other"), train_identity_count=2, test_identity_count=3, crops_per_camera=2, seed=1)
    command = f"fcformer ablate table-4 --data data --test-data other {ABLATE} --report"
    summary = project.run_json(command)
    assert summary["data"] == "people to other"
    assert summary["rows"][0]["seeds"][0]["queries"] == 9
    assert re.search(r"\b9 queries\b", Path(summary["rows"][0]["seeds"][0]["run"], "report.html").read_text())
    min(Path("other/query").iterdir()).unlink()
    assert project.run_json(command)["rows"][0]["seeds"][0]["queries"] == 8


@pytest.mark.parametrize(
    ("data", "is_published", "is_paper", "published_map", "comparable"),
    [
        ("DukeMTMC-reID", True, True, 78.8, True),
        ("DukeMTMC-reID", True, False, 78.8, False),
        ("Market-1501", False, True, 86.8, False),  # a directory with the same name, but other content
        ("MSMT17", True, True, 86.8, False),
    ],
)
def test_report_is_comparable_only_for_published_recipe_and_data(
    data, is_published, is_paper, published_map, comparable
):
    scores = dict.fromkeys(("rank1", "rank5", "rank10", "mAP", "mINP"), 1.0)
    results = [RowResult("plain", load_tables()["table-3"].rows["plain"], [scores], [Path("run")])]
    report = AblationReport("table-3", "", results, data, is_published, is_paper)
    assert report.summary()["rows"][0]["published"]["mAP"] == published_map
    assert report.summary()["comparable"] == comparable
    assert ("Published*" in report.table()) == ("\n* " in report.table()) != comparable


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tabel-5", "Did you mean 'table-5'"),
        ("table-5 --rows 12", "row '12'"),
        ("table-5 --seeds 0", "--seeds"),
        ("table-4", "--test-data"),
        ("table-2", "model.stride"),
        ("table-9 --set epochs=100000 --set most_steps=0 --seeds 100", "--yes"),
    ],
)
def test_ablate_rejects_invalid_arguments(project, arguments, message):
    table, _, options = arguments.partition(" ")
    assert message in project.expect_error(f"fcformer ablate {table} {ABLATE} {options}")
