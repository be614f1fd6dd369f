import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from support.boxes import save_tracks, save_video
from support.videos import RATE, render_tracks

import fcformer
from fcformer.evaluation.evaluator import Evaluator
from fcformer.evaluation.score_text import format_warnings
from fcformer.figures import ranking, reconstruction
from fcformer.figures.context import FigureContext
from fcformer.figures.grad_cam import compute_grad_cam
from fcformer_io.reid import find_data

PHONE_VIEWPORT = {"width": 360, "height": 740}
MARKUP_NAME = '<img src=x onerror="document.title=`run`">{{ 7*7 }}'


@pytest.fixture(autouse=True)
def shorten_decoder_training(monkeypatch):
    monkeypatch.setattr(reconstruction, "TRAINING_STEPS", 5)


@pytest.fixture
def context(run, market, library):
    return FigureContext(Evaluator(fcformer.load(run, "cpu"), find_data(market)), library)


def test_explain_renders_every_figure_deterministically(project, run):
    first = project.run_json(f"fcformer explain {run}")["figures"]
    assert list(first) == ["ranking", "tsne", "parts", "attention", "redrawn", "neighbours"]
    for file in first.values():
        with Image.open(file) as image:
            assert np.asarray(image).std() > 10
    same_seed, other_seed = (
        project.run_json(f"fcformer explain {run} --figures redrawn --seed {seed}")["figures"] for seed in (0, 1)
    )
    assert (
        Path(first["redrawn"]).read_bytes()
        == Path(same_seed["redrawn"]).read_bytes()
        != Path(other_seed["redrawn"]).read_bytes()
    )
    project.run_json(f"fcformer explain {run} --figures parts -o explain --force")
    assert {file.name for file in Path("explain").iterdir()} == {"captions.txt", "parts.png"}
    assert "'ranking'" in project.expect_error(f"fcformer explain {run} --figures rankin")


def test_explain_skips_decoder_figures_without_decoder(project):
    overrides = [
        "most_steps=1",
        "stage_steps=1",
        "people=2",
        "stage_crops=16",
        "streams=single",
        "backbone=test_resnet",
    ]
    fcformer.train(recipe="tiny", overrides=overrides, output="run", report=False)
    assert list(project.run_json("fcformer explain run")["figures"]) == ["ranking", "tsne", "neighbours"]
    assert "decoder" in project.expect_error("fcformer explain run --figures parts")


def test_ranking_figure_labels_reproduce_map(context, run, monkeypatch):
    monkeypatch.setattr(ranking, "QUERY_COUNT", 99)
    monkeypatch.setattr(ranking, "RESULT_COUNT", 99)
    monkeypatch.setattr(ranking, "render_tile_grid", lambda rows: rows)
    marks = [
        np.array([tile.caption.startswith("right") for tile in row[1:]]) for row in ranking.draw_ranking(context)[::2]
    ]
    precisions = [(row.cumsum() / np.arange(1, len(row) + 1))[row].mean() for row in marks]
    assert 100 * np.mean(precisions) == pytest.approx(fcformer.evaluate(run, device="cpu", use_cameras=False)["mAP"])


def test_grad_cam_peaks_at_patch_matching_target():
    def run_head(tokens):
        return SimpleNamespace(normalised=tokens[:, 1:].mean(dim=1, keepdim=True))

    network = SimpleNamespace(
        decoder=torch.nn.Identity(), get_head=lambda _: run_head, trunk=SimpleNamespace(prefix=1, grid=(3, 2))
    )
    tokens = torch.eye(4)[[0, 0, 1, 1, 0, 3, 1]][None]
    assert compute_grad_cam(network, tokens, torch.eye(4)[None, 3:]).flatten().argmax() == 4


def test_image_decoder_learns_without_modifying_model(context, run, monkeypatch):
    monkeypatch.setattr(reconstruction, "TRAINING_STEPS", 40)
    views = context.create_views(context.sample_crops(context.classifier_split, 48, "test"), "test")
    maps = reconstruction.extract_token_maps(context, views.occluded, True)
    targets = context.model.to_input(views.holistic)
    reconstructions = reconstruction.train_image_decoder(maps, targets, 0)(maps)
    assert (reconstructions - targets).square().mean() < 0.7 * (targets.mean(dim=0) - targets).square().mean()
    assert context.model.digest == fcformer.load(run).digest


def assert_fits_a_phone(page):
    page.evaluate("document.querySelector('details').open = true")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
    # Charts are rendered at a pixel ratio of 2, so at this scale their text is at least 13 CSS pixels high.
    assert min(page.locator(".chart").evaluate_all("all => all.map(each => 2 * each.width / each.naturalWidth)")) > 0.95


def read_cells(page, table):
    return [" ".join(text.split()) for text in page.locator(f"{table} td").all_inner_texts()]


def format_expected_cells(rows, keys=("rank1", "mAP")):
    def format_cell(row, key):
        interval = " {:.1f} to {:.1f}".format(*row["interval"][key]) if key in ("rank1", "mAP") else ""
        return f"{row[key]:.1f}%{interval}"

    return [format_cell(row, key) for row in rows for key in keys]


@pytest.fixture
def open_page(browser):
    context = browser.new_context(viewport=PHONE_VIEWPORT)
    requests = []

    def load_page(file):
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path(file).absolute().as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 300)")
        assert_fits_a_phone(page)
        return page

    yield load_page
    context.close()
    assert all(url.startswith("data:") or url.endswith(".html") for url in requests)


def test_report_matches_eval_and_has_no_private_data(project, run, market, open_page):
    page = open_page(run / "report.html")
    scores = project.run_json(f"fcformer eval {run}")
    keys = ("rank1", "rank5", "rank10", "mAP", "mINP")
    assert read_cells(page, "#scores") == [
        cell for key in keys for cell in format_expected_cells([scores["without_cameras"], scores], [key])
    ]
    assert read_cells(page, "#occlusion") == format_expected_cells(
        project.run_json(f"fcformer stress {run} --by coverage")["by_coverage"]
    )
    assert page.locator("img").count() == page.locator(".chart").count() == 5  # recovery stages have one point
    assert page.locator("#synthetic").count() == 0
    assert "random" in page.locator("#training").inner_text()
    assert page.locator(".warning").all_inner_texts() == format_warnings({"too_few_people": True})
    text = page.evaluate("document.body.textContent")
    assert not any(secret in text for secret in (market.name, str(run.parent), ".jpg"))


def test_report_charts_stack_on_phone_and_wrap_on_desktop(run, open_page):
    page = open_page(run / "report.html")
    count_rows_script = "all => new Set(all.map(each => each.offsetTop)).size"
    assert page.locator(".chart").evaluate_all(count_rows_script) == 5
    page.set_viewport_size({"width": 1280, "height": 800})
    assert page.locator(".chart").evaluate_all(count_rows_script) == 2


def test_report_shows_fine_tuning_and_real_occlusion_for_video(project, run, open_page):
    frames, rows = render_tracks(
        {
            3 * group + lane + 1: (3 * group + lane, lane, 6 * group + 1, 6 * group + 6)
            for group in range(4)
            for lane in range(3)
        }
    )
    save_video(Path("site/door.avi"), frames, RATE)
    save_tracks(Path("site/door.txt"), [(*row, 1, 1, 0.6 if row[0] % 6 == 0 else 1) for row in rows], "")
    project.run_json(f"fcformer train --from {run} --data site --set most_steps=2 --set stage_steps=0 -o tuned")
    page = open_page("tuned/report.html")
    scores = project.run_json(f"fcformer eval tuned --against {run}")
    assert [band["name"] for band in scores["by_real_occlusion"]] == ["0-10%", "30-50%"]
    assert read_cells(page, "#real") == format_expected_cells(scores["by_real_occlusion"])
    assert len(read_cells(page, "#occlusion")) == 16
    assert read_cells(page, "#tuning")[:4] == format_expected_cells([scores["against"]["scores"], scores])
    assert "fine-tuned" in page.locator("#training strong").inner_text()
    assert page.locator(".warning", has_text=format_warnings({"may_know_people": True})[0]).count() == 1
    assert not any(secret in page.evaluate("document.body.textContent") for secret in ("door", str(run.parent)))


def test_report_includes_requested_figures_and_escapes_run_name(project, run, open_page):
    shutil.copytree(run, MARKUP_NAME)
    with pytest.raises(fcformer.InputError, match="force"):
        fcformer.write_report(MARKUP_NAME)
    page = open_page(fcformer.write_report(MARKUP_NAME, "data", "data/library.oil", "page.html", pictures=True))
    assert page.locator("h1").inner_text() == MARKUP_NAME
    assert page.title() == f"{MARKUP_NAME}: FCFormer"
    assert page.locator("figure img").count() == 6


def test_train_writes_report_when_scoring_fails(project):
    broken = min(Path("data/people/query").iterdir())
    broken.write_bytes(b"text")
    result = project.run_command("fcformer train --recipe tiny --set epochs=2 --set stage_steps=2 -o run")
    assert result.exit_code == 0
    assert broken.name in result.stderr
    page = Path("run/report.html").read_text()
    assert 'id="unscored"' in page
    assert broken.stem not in page
    assert page.count("<img") == 3
    assert broken.name in project.expect_error("fcformer report run --data data --force")
    broken.unlink()
    Path("run/report.html").unlink()
    Path("data/library.oil").rename("moved.oil")
    project.run_json("fcformer train --resume -o run --library moved.oil")
    assert "14 queries" in Path("run/report.html").read_text()
