import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support.processes import run_python

import fcformer
from fcformer.inference.int8 import measure_map_loss, select_validation_splits
from fcformer.inference.model import LEAK_WARNING, LEAKS_UNCHECKED_WARNING
from fcformer.runs.model_file import load_model, write_model
from fcformer_io.images import read_rgb


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    return Path(fcformer.export(run, tmp_path_factory.mktemp("export") / "model.onnx")["path"])


def test_export_matches_its_run_in_every_command(project, run, exported):
    shutil.copy(exported, "m.onnx")
    project.run_json(f"fcformer embed {run} data/people/bounding_box_test -o run.npz")
    project.run_json("fcformer embed m.onnx data/people/bounding_box_test -o export.npz")
    with np.load("run.npz") as expected, np.load("export.npz") as actual:
        np.testing.assert_allclose(actual["features"], expected["features"], atol=1e-4)
    hits = [
        [
            hit["row"]
            for hit in project.run_json(f"fcformer search {model} img.jpg --gallery {gallery}")["queries"][0]["hits"]
        ]
        for model, gallery in (("m.onnx", "run.npz"), (run, "export.npz"))
    ]
    assert hits[0] == hits[1]
    assert project.run_json("fcformer eval m.onnx")["mAP"] == pytest.approx(
        project.run_json(f"fcformer eval {run} --no-cameras")["mAP"]
    )
    threshold = project.run_json("fcformer calibrate m.onnx --fmr 0.2 --false-alarms 0.5")["searches"][-1]["threshold"]
    assert 0 < project.run_json("fcformer search m.onnx img.jpg --gallery export.npz")["threshold"] <= threshold
    assert "--recover" in project.expect_error("fcformer search m.onnx img.jpg --gallery run.npz --recover")
    assert "PyTorch" in project.expect_error("fcformer explain m.onnx")
    assert "--feature" in project.expect_error("fcformer embed m.onnx img.jpg --feature global")


def test_export_does_not_import_torch(project, exported):
    program = (
        "import sys, fcformer; model = fcformer.load(sys.argv[1]); fcformer.embed(model, 'img.jpg', 'g.npz');"
        "fcformer.search(model, 'img.jpg', 'g.npz'); fcformer.evaluate(sys.argv[1]);"
        "fcformer.calibrate(model, output='c.json', false_matches=0.2); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, exported], text=True) == "False\n"


def test_load_rejects_newer_export_format(tmp_path, exported):
    graph = onnx.load(exported)
    onnx.helper.set_model_props(graph, {"format_version": "2", "model": "x", "similarity": "dot product"})
    onnx.save(graph, tmp_path / "other.onnx")
    with pytest.raises(fcformer.InputError, match=r"other\.onnx.*version 2\b"):
        fcformer.load(tmp_path / "other.onnx")


def test_export_reports_identity_leaks_like_its_run(project, run, exported):
    shutil.copytree("data/people/bounding_box_train", "leaked/test")
    shutil.copy(exported, "model.onnx")
    for model in (run, "model.onnx"):
        scores = project.run_json(f"fcformer eval {model} --data leaked")
        assert scores["people_trained_on"] == 12
        assert "leaks_unchecked" not in scores
    message = project.expect_error("fcformer calibrate model.onnx --data leaked")
    assert LEAK_WARNING.format(people_trained_on=12) in message
    assert "people_trained_on" not in project.run_json("fcformer eval model.onnx --data data/people")


@pytest.mark.parametrize("inheritance", ["--from {run}", "--recipe tiny --set depth=2 --set teacher={exported}"])
def test_export_inherits_the_training_crops_of_parent_models(project, run, exported, inheritance):
    shutil.copytree("data/people/bounding_box_train", "leaked/test")
    shutil.copytree("data/people/bounding_box_test", "other/train")
    options = inheritance.format(run=run, exported=exported)
    project.run_json(
        f"fcformer train --data other {options} --set epochs=1 --set stage_steps=0 --set people=4 --no-report -o child"
    )
    project.run_json("fcformer export child --feature global")
    assert project.run_json("fcformer eval model.onnx --data leaked")["people_trained_on"] == 12


def test_export_without_training_record_reports_unchecked_leaks(project):
    shutil.copy(Path(__file__).parents[2] / "stored/format-1/model.onnx", "old.onnx")
    assert project.run_json("fcformer eval old.onnx")["leaks_unchecked"] is True
    assert LEAKS_UNCHECKED_WARNING in project.run_command("fcformer eval old.onnx").stdout
    result = project.run_command("fcformer calibrate old.onnx --fmr 0.2 --false-alarms 0.5")
    assert result.exit_code == 0
    assert LEAKS_UNCHECKED_WARNING in result.stderr


def test_checksum_rejects_a_flipped_bit(project, exported):
    content = exported.read_bytes()
    for offset in [*np.random.default_rng(0).integers(len(content), size=8), len(content) - 1]:
        damaged = bytearray(content)
        damaged[offset] ^= 1
        Path("damaged.onnx").write_bytes(damaged)
        with pytest.raises(fcformer.InputError, match=r"damaged\.onnx"):
            fcformer.load("damaged.onnx")
    assert "CRC-32" in project.expect_error("fcformer eval damaged.onnx")


def test_edited_export_loads_once_its_checksum_is_deleted(tmp_path, exported):
    graph = onnx.load(exported)
    onnx.save(graph, tmp_path / "copy.onnx")
    fcformer.load(tmp_path / "copy.onnx")
    graph.doc_string = "edited"
    onnx.save(graph, tmp_path / "edited.onnx")
    with pytest.raises(fcformer.InputError, match=r"edited\.onnx.*CRC-32.*'checksum'"):
        fcformer.load(tmp_path / "edited.onnx")
    metadata = {entry.key: entry.value for entry in graph.metadata_props if entry.key != "checksum"}
    onnx.helper.set_model_props(graph, metadata)
    onnx.save(graph, tmp_path / "edited.onnx")
    assert fcformer.load(tmp_path / "edited.onnx").digest == fcformer.load(exported).digest


def test_force_recognizes_an_export_with_many_training_crops(project, run):
    network = load_model(run)
    network.trained_crops = np.arange(-5000, 5000) * 2**50
    write_model(Path("model.safetensors"), network)
    for options in ("", "--force"):
        project.run_json(f"fcformer export model.safetensors -o model.onnx --feature global {options}")
    np.testing.assert_array_equal(fcformer.load("model.onnx").trained_crops, network.trained_crops)


def test_int8_export_is_smaller_and_reports_map_loss(project, run, exported):
    result = project.run_json(f"fcformer export {run} --int8")
    assert result["bytes"] < 0.7 * exported.stat().st_size
    assert 0 < result["largest_distance"] < 0.2
    scores = [fcformer.evaluate(file)["mAP"] for file in (exported, "model.onnx")]
    assert result["int8_cost"]["mAP"] == pytest.approx(scores[0] - scores[1], abs=0.3)
    shutil.copy(run / "model.safetensors", ".")
    assert "Pass --data" in project.expect_error("fcformer export model.safetensors --int8")


def test_measure_map_loss_rejects_large_loss(run, market):
    splits = select_validation_splits(fcformer.load(run), market)
    identities = np.unique(splits[0].ids)
    identity_by_pixels = {
        read_rgb(path).tobytes(): identity
        for split in splits
        for path, identity in zip(split.paths, split.ids, strict=True)
    }
    perfect = fcformer.load(lambda images: [identities == identity_by_pixels[image.tobytes()] for image in images])
    constant = fcformer.load(lambda images: np.ones((len(images), 2)))
    with pytest.raises(fcformer.InputError, match="`int8`"):
        measure_map_loss(constant, perfect, splits)


def test_embed_with_boxes_matches_embedding_the_crops(run, exported):
    frame = np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8)
    boxes = [[10.2, 5, 40, 79.8], [-8, 30, 25, 200]]
    for model in map(fcformer.load, (run, exported)):
        expected = model.embed([frame[5:80, 10:40], frame[30:, :25]])
        np.testing.assert_array_equal(model.embed(frame, boxes=boxes), expected)
        np.testing.assert_array_equal(
            model.embed(torch.tensor(frame).permute(2, 0, 1), boxes=torch.tensor(boxes)), expected
        )
        assert model.embed(frame, boxes=[]).shape == (0, expected.shape[1])
    for invalid_boxes, message in (
        ([[50, 40, 20, 30]], "are empty"),
        ([[0, 0, 0.5, 1]], "normalized"),
        ([[1, 2, 3]], r"\[N, 4\]"),
    ):
        with pytest.raises(fcformer.InputError, match=message):
            model.embed(frame, boxes=invalid_boxes)


@pytest.fixture
def hub(run):
    """A mock hub on loopback that serves the run as `ana/people`, and records the downloaded file names."""
    files = {name: (run / name).read_bytes() for name in ("model.safetensors", "run.json")}
    commit = "a" * 40
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            name = path.rpartition("/")[2]
            body = json.dumps(
                {"id": "ana/people", "sha": commit, "siblings": [{"rfilename": file_name} for file_name in files]}
            )
            if "/tree/" in path:
                body = json.dumps(
                    [
                        {"type": "file", "path": file_name, "size": len(files[file_name]), "oid": "b" * 40}
                        for file_name in files
                    ]
                )
            content = files[name] if "/resolve/" in path else body.encode()
            self.send_response(200 if "ana/people" in path else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                fetched.extend({name} & files.keys())
                self.wfile.write(content)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", fetched
        server.shutdown()


def test_load_downloads_run_from_hub(project, run, hub, monkeypatch):
    address, fetched = hub
    for name in [name for name in os.environ if name.startswith("HF_")]:  # they are meant for another server
        monkeypatch.delenv(name)
    for name, value in {"HF_ENDPOINT": address, "HF_HOME": str(project.root / "hf"), "NO_PROXY": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)

    def embed(name):
        return run_python(["-m", "fcformer", "embed", name, "img.jpg", "-o", "e.npz", "--precision", "fp32"])

    assert "hf://ana/nobody" in embed("hf://ana/nobody").stderr.partition("Error: ")[2]
    assert embed("hf://ana/people").returncode == 0
    assert fetched == ["model.safetensors"]
    with np.load("e.npz") as stored:
        np.testing.assert_allclose(stored["features"], fcformer.load(run).embed("img.jpg"), atol=1e-5)
    with pytest.raises(fcformer.InputError, match=r"hf://people.*hf://owner/name"):
        fcformer.load("hf://people")
