"""Files that release f86dba4 wrote from synthetic data: library, choices and export 2, recipe 5, and those from video.

Never regenerate them. `expected.json` holds what that release read from them, in the directory `/example`.
`tuned` and the unfinished `stopped` are fine-tuned from `parent` on the video in `site`.
"""

import base64
import json
import shutil
import tomllib
from operator import itemgetter
from pathlib import Path

import msgspec
import numpy as np
import pytest

import fcformer
import oil
from fcformer.recipes import load_recipe

STORED_DIRECTORY = Path(__file__).parent / "stored" / "format-2"
EXPECTED = json.loads((STORED_DIRECTORY / "expected.json").read_text())


@pytest.fixture(autouse=True)
def change_to_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY, tmp_path / "stored"))


def embed_queries(model_path):
    return fcformer.load(model_path, "cpu").embed(fcformer.list_images("people/query")[:2])


def summarize_cutouts(library):
    return [
        cutout.to_metadata_dict() | {"sum": int(cutout.rgba.sum()), "shape": list(cutout.rgba.shape)}
        for cutout in library
    ]


def test_library_has_all_cutouts_and_custom_classes():
    library = oil.Library.open("library.oil")
    assert summarize_cutouts(library) == EXPECTED["library"]
    classes = {name: library.classes[name] for name in EXPECTED["classes"]}
    assert json.loads(msgspec.json.encode(classes)) == EXPECTED["classes"]


def test_library_has_choices_with_thumbnails():
    stored_choices = json.loads(Path("choices.json").read_text())["choices"]
    expected = {
        cutout_id: (choice["keep"], choice["category"], base64.b64decode(choice.get("picture", "")))
        for cutout_id, choice in stored_choices.items()
        if choice
    }
    choices = oil.Library.open("library.oil").choices
    assert {key: (choice.keep, choice.category, choice.picture) for key, choice in choices.items()} == expected


def test_export_builds_original_library():
    cutouts = summarize_cutouts(oil.build(cutouts="export", output="rebuilt.oil").library)
    assert sorted(cutouts, key=itemgetter("id")) == sorted(EXPECTED["export"], key=itemgetter("id"))


def test_choices_file_builds_reviewed_library():
    library = oil.build(cutouts="export", choices="choices.json", output="rebuilt.oil").library
    assert summarize_cutouts(library) == EXPECTED["library"]


def test_rebuild_applies_choices_stored_in_library():
    library = oil.build(cutouts="export", output="library.oil", force=True).library
    assert summarize_cutouts(library) == EXPECTED["library"]


@pytest.mark.parametrize("run_name", ["parent", "tuned", "stopped"])
def test_recipe_keeps_every_value(run_name):
    path = Path(run_name, "recipe.toml")
    sections = tomllib.loads(path.read_text())
    assert sections.pop("format_version") == 5
    loaded = json.loads(msgspec.json.encode(load_recipe(path)))
    assert {name: {key: loaded[name][key] for key in section} for name, section in sections.items()} == sections


@pytest.mark.parametrize(
    ("model_path", "tolerance"),
    # Quantized kernels round differently with and without VNNI.
    [("parent", 1e-4), ("tuned", 1e-4), ("model.onnx", 1e-4), ("int8.onnx", 0.05)],
)
def test_model_gives_stored_features(model_path, tolerance):
    np.testing.assert_allclose(embed_queries(model_path), EXPECTED["features"][model_path], atol=tolerance)


def test_video_run_is_scored_on_its_held_out_tracks():
    scores = fcformer.evaluate("tuned", device="cpu")
    keys = ("mAP", "queries", "gallery", "people")
    assert {key: scores[key] for key in keys} == pytest.approx({key: EXPECTED["tuned_scores"][key] for key in keys})


def test_report_shows_stored_fine_tuning_comparison():
    comparison = json.loads(Path("tuned/run.json").read_text())["before_and_after"]
    page = fcformer.write_report("tuned", device="cpu").read_text()
    assert f"{comparison['earlier_data']['against']['scores']['mAP']:.1f}" in page


def test_unfinished_fine_tuning_run_resumes(capsys):
    fcformer.train(output="stopped", resume=True, report=False, device="cpu")
    assert "Resuming after step 25" in capsys.readouterr().err
    assert embed_queries("stopped").shape == np.shape(EXPECTED["features"]["tuned"])


@pytest.mark.parametrize("model_path", ["parent", "model.onnx"])
def test_search_reads_stored_tracks_and_track_threshold(model_path):
    results = fcformer.search(model_path, "site/door.avi#track=1", "tracks.npz", calibration="parent/calibration.json")
    expected = EXPECTED["search"]
    assert (results.gallery, results.tracks) == (expected["gallery"], expected["tracks"])
    assert results.threshold == expected["threshold"]
    # The stored paths are under `/example`, so the query comes from another video and its own track is a hit too.
    hits = [hit for hit in results.summary()["queries"][0]["hits"] if hit["track"] != "1"]
    keys = ("id", "track", "start", "end")
    for hit, expected_hit in zip(hits, expected["queries"][0]["hits"], strict=True):
        assert [hit[key] for key in keys] == [expected_hit[key] for key in keys]
        assert hit["similarity"] == pytest.approx(expected_hit["similarity"], abs=1e-4)


@pytest.mark.parametrize(
    ("output_path", "replace_output"),
    [
        ("library.oil", lambda path: oil.build(cutouts="export", output=path, force=True)),
        ("export/cutouts.json", lambda _: oil.export(oil.Library.open("library.oil"), "export", force=True)),
        ("tracks.npz", lambda path: fcformer.embed("parent", "site", path, force=True)),
        ("int8.onnx", lambda path: fcformer.export("parent", path, force=True)),
        (
            "parent/calibration.json",
            lambda _: fcformer.calibrate("parent", "site", false_matches=0.3, occluded=False, force=True),
        ),
    ],
)
@pytest.mark.slow
def test_force_replaces_stored_output(output_path, replace_output):
    inode = Path(output_path).stat().st_ino
    replace_output(output_path)
    assert Path(output_path).stat().st_ino != inode
