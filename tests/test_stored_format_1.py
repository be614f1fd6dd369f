"""Backward compatibility with the files that a release wrote from synthetic data.

Never regenerate them: add a directory for each new format.

`expected.json` holds what that release read from them. The large tensors of its FRT model repeat, to compress well.
"""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support.posing import estimate_standing_poses

import fcformer
import oia
import oil
from fcformer._search.calibration_file import read_calibration
from fcformer_io.images import IMAGENET_MEAN, IMAGENET_STD, read_rgb

STORED = Path(__file__).parent / "stored" / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stored_files_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def list_query_paths():
    return fcformer.list_images("people/query")[:2]


def summarize_cutouts(library):
    return [
        cutout.to_metadata_dict() | {"sum": int(cutout.rgba.sum()), "shape": list(cutout.rgba.shape)}
        for cutout in library
    ]


def test_library_loads_all_cutouts():
    assert summarize_cutouts(oil.Library.open("library.oil")) == EXPECTED["library"]


def test_library_works_in_occlude():
    _, mask = oia.Occlude("library.oil", coverage=0.06, seed=0).pair(np.zeros((32, 16, 3), np.uint8))
    assert mask.mean() == pytest.approx(0.06, abs=0.02)


def test_export_rebuilds_same_library():
    assert summarize_cutouts(oil.build(cutouts="export", output="again.oil").library) == EXPECTED["library"]


def test_build_applies_stored_choices():
    dropped, relabeled = json.loads(Path("choices.json").read_text())["choices"]
    library = oil.build(cutouts="export", choices="choices.json", output="again.oil").library
    classes = {entry.id: entry.category for entry in library.entries}
    assert dropped not in classes
    assert classes[relabeled] == "bench"


def test_run_reproduces_features():
    features = fcformer.load("run", "cpu").embed(list_query_paths())
    np.testing.assert_allclose(features, EXPECTED["features"], atol=1e-4)


def test_run_finds_dataset_and_reproduces_scores():
    scores = fcformer.evaluate("run", device="cpu")
    assert {name: scores[name] for name in EXPECTED["scores"]} == pytest.approx(EXPECTED["scores"])


def test_run_reproduces_recovered_map():
    assert fcformer.evaluate("run", device="cpu", recover=True)["mAP"] == pytest.approx(EXPECTED["recovered_mAP"])


def test_report_reads_run_record_and_curves():
    page = fcformer.write_report("run", device="cpu").read_text()
    assert "for 8 steps" in page
    assert "<h2>Training</h2>" in page


def test_frt_model_reproduces_features():
    Path("frt.safetensors").write_bytes(gzip.decompress(Path("frt.safetensors.gz").read_bytes()))
    features = fcformer.load("frt.safetensors", "cpu", pose=estimate_standing_poses).embed(list_query_paths())
    np.testing.assert_allclose(features, EXPECTED["frt_features"], atol=1e-4)


@pytest.mark.parametrize(("run", "message"), [("stopped", "Resuming after step 3"), ("starting", "from the beginning")])
def test_train_resumes_unfinished_run(run, message, capsys):
    fcformer.train(output=run, resume=True, report=False, device="cpu")
    assert message in capsys.readouterr().err
    assert fcformer.load(run, "cpu").embed(list_query_paths()).shape == np.shape(EXPECTED["features"])


def test_search_on_stored_embeddings_matches_search_on_images():
    stored, fresh = (
        fcformer.search("run", list_query_paths(), gallery, device="cpu").answers[0].hits
        for gallery in ("gallery.npz", "people/bounding_box_test")
    )
    assert [hit.id for hit in stored] == [hit.id for hit in fresh]
    assert [hit.similarity for hit in stored] == pytest.approx([hit.similarity for hit in fresh], abs=1e-4)


def test_search_uses_stored_calibration_threshold():
    searches = json.loads(Path("run/calibration.json").read_text())["searches"]
    assert len(read_calibration(Path("run/calibration.json")).searches) == len(searches)
    threshold = next(row["threshold"] for row in searches if row["gallery"] >= 8)
    assert fcformer.search("run", list_query_paths(), "gallery.npz", device="cpu").threshold == threshold


def test_onnx_model_reproduces_run_features():
    images = (np.stack([read_rgb(path) for path in list_query_paths()]) / 255 - IMAGENET_MEAN) / IMAGENET_STD
    feed = {"images": images.transpose(0, 3, 1, 2).astype(np.float32)}
    (features,) = onnxruntime.InferenceSession("model.onnx").run(None, feed)
    np.testing.assert_allclose(features, EXPECTED["features"], atol=1e-4)


def test_apply_force_removes_files_listed_in_manifest():
    oia.apply("people/query", "copy", "library.oil", masks=False, force=True)
    assert not list(Path("copy").glob("masks/*"))


@pytest.mark.parametrize(
    "replace",
    [
        lambda: oil.build(cutouts="export", output="library.oil", size=3, force=True),
        lambda: oil.export(oil.Library.open("library.oil"), "export", force=True),
        lambda: fcformer.embed("run", "people/query", "gallery.npz", force=True),
        lambda: fcformer.calibrate("run", false_matches=0.5, force=True),
        lambda: fcformer.export("run", "model.onnx", feature="global", force=True),
        lambda: fcformer.train("people", "library.oil", "run/recipe.toml", ["seed=1"], "run", force=True, report=False),
    ],
)
@pytest.mark.slow
def test_force_overwrites_stored_outputs(replace):
    def get_inodes():
        return {path: path.stat().st_ino for path in Path().rglob("*")}

    before = get_inodes()
    replace()
    assert any(before.get(path, inode) != inode for path, inode in get_inodes().items())
