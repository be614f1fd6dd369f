"""Initialization from a backbone checkpoint or from a parent run."""

import argparse
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from support.processes import run_python

import fcformer
from fcformer.data.training_set import Samples
from fcformer.demo.pedestrians import draw_market
from fcformer.models.backbone import create_backbone
from fcformer.recipes import load_recipe
from fcformer.training.initial_model import create_initial_model
from fcformer_io.reid import find_data

IMAGES = torch.rand(2, 3, 64, 32, generator=torch.Generator().manual_seed(0))


def create_vit(size=(64, 32), **options):
    options = {"patch_size": 8, "embed_dim": 64, "depth": 3, "num_heads": 2, "num_classes": 0} | options
    return timm.create_model("vit_tiny_patch16_224", img_size=size, **options).eval()


@pytest.fixture
def model_from_weights(market):
    def create(file, *overrides):
        settings = load_recipe("tiny", [f"weights={file}", "camera_weight=0", *overrides]).model
        return create_initial_model(settings, Samples.from_datasets([find_data(market)])).eval()

    return create


def extract_global_feature(model):
    return model.global_head.pool(model.encode(IMAGES, torch.zeros(2, dtype=torch.int64)))[:, 0]


def add_prefix(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tensors: tensors,
        lambda tensors: {"model": tensors, "epoch": 3},
        lambda tensors: {"state_dict": add_prefix("module.base.", tensors)},
        lambda tensors: {"teacher": add_prefix("backbone.", tensors), "student": {}, "args": argparse.Namespace(lr=1)},
        None,
    ],
)
def test_backbone_checkpoint_gives_same_features(model_from_weights, tmp_path, wrap):
    backbone = create_vit()
    file = tmp_path / ("My Weights, v2.pth" if wrap else "weights.safetensors")
    if wrap:
        torch.save(wrap(backbone.state_dict()), file)
    else:
        safetensors.torch.save_file(backbone.state_dict(), file)
    model = model_from_weights(file)
    torch.testing.assert_close(extract_global_feature(model), backbone(IMAGES * 2 - 1), atol=1e-4, rtol=1e-4)
    assert model.spec.settings.weights == ""


@pytest.mark.parametrize("size", [(48, 48), (96, 48), (96, 32)])
def test_position_embedding_is_resampled_from_square_and_tall_grids(model_from_weights, tmp_path, size):
    backbone = create_vit(size)
    rows = torch.linspace(0, 1, size[0] // 8).repeat_interleave(size[1] // 8)
    backbone.pos_embed.data[0, 1:] = rows[:, None]
    torch.save(backbone.state_dict(), tmp_path / "a.pth")
    grid = model_from_weights(tmp_path / "a.pth").trunk.pos_embed[0, 1:, 0].view(8, 4)
    torch.testing.assert_close(grid, torch.linspace(0, 1, 8)[:, None].expand(8, 4), atol=0.06, rtol=0)


def test_ibn_stem_is_detected_and_saved_with_model(project):
    backbone = create_backbone(load_recipe("tiny").model, ibn_stem=True)
    torch.save(backbone.state_dict(), "stem.pth")
    Path("recipes").mkdir()
    Path("recipes/mine.toml").write_text('base = "tiny"\n[model]\nweights = "../stem.pth"')
    network = fcformer.load(
        project.run_json("fcformer train --recipe recipes/mine.toml --set epochs=0 --no-report")["run"], "cpu"
    ).network
    torch.testing.assert_close(network.trunk.patch_embed(IMAGES), backbone.patch_embed.eval()(IMAGES))


def test_unmatched_tensors_are_all_named(model_from_weights, tmp_path, capsys):
    tensors = create_vit().state_dict() | {f"extra.{number}": torch.zeros(1) for number in range(9)}
    tensors["norm.bias"] = torch.zeros(3)
    del tensors["blocks.0.norm1.weight"]
    torch.save(tensors, tmp_path / "a.pth")
    model_from_weights(tmp_path / "a.pth")
    stderr = capsys.readouterr().err
    for name in ("blocks.0.norm1.weight", "norm.bias ([3], expected [64])", "extra.0", "extra.8"):
        assert name in stderr


class CodeRunningPickle:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: torch.save(create_vit().state_dict() | {"trap": CodeRunningPickle()}, file), "could run code"),
        (lambda file: torch.save(create_vit(embed_dim=32).state_dict(), file), "Set model.backbone"),
        (lambda file: torch.save([1, 2], file), "Only 0 of"),
        (
            lambda file: torch.save(create_vit().state_dict() | {"norm.bias": torch.full([64], torch.nan)}, file),
            "not finite",
        ),
        (lambda file: file.write_bytes(b""), "Cannot read the weights"),
        (lambda file: file.write_bytes(b"<html>Sign in</html>"), "Cannot read the weights"),
        (lambda file: file.write_bytes(b"PK\x03\x04 cut short"), "Cannot read the weights"),
    ],
)
def test_train_rejects_invalid_weights(project, write, message):
    write(Path("bad.pth"))
    assert message in project.expect_error("fcformer train --recipe tiny --set weights=bad.pth")


def test_fine_tuning_starts_with_parent_features_for_new_identities_and_cameras(project, run):
    draw_market(Path("new"), train_identity_count=9, test_identity_count=2, crops_per_camera=2, seed=1)
    before = fcformer.load(run)
    tuned = fcformer.load(project.run_json(f"fcformer train --from {run} --data new --set epochs=0 --no-report")["run"])
    assert tuned.network.spec.people == 9
    for camera in (None, 1):  # the new data's camera 1 is not the old one
        np.testing.assert_allclose(tuned.embed("img.jpg", camera), before.embed("img.jpg"), atol=1e-5)
    same = fcformer.load(
        project.run_json(f"fcformer train --from {run} --data new --data data --set epochs=0 --no-report")["run"]
    )
    np.testing.assert_allclose(same.embed("img.jpg", 1, source=1), before.embed("img.jpg", 1), atol=1e-5)


def test_fine_tuning_accepts_model_file_with_other_size_and_recipe(project, run):
    Path("shared.safetensors").write_bytes((run / "model.safetensors").read_bytes())
    settings = "--recipe cpu --set image_size=96,32 --set people=4 --set epochs=2 --set camera_weight=0 --no-report"
    settings += " --set stage_steps=0"
    result = project.run_command(f"fcformer train --from shared.safetensors {settings}")
    assert "decoder.mix" in result.stderr
    first, last = (json.loads(line) for line in Path("runs/people-tuned/metrics.jsonl").read_text().splitlines())
    assert last["loss"] < first["loss"]
    assert b"shared.safetensors" not in Path("runs/people-tuned/model.safetensors").read_bytes()


def test_fine_tuning_uses_parent_recipe_unless_table_row_overrides_it(project, run):
    command = f"fcformer train --from {run}/model.safetensors --set epochs=0 --no-report"
    assert load_recipe(Path(project.run_json(command)["run"], "recipe.toml")).augment == load_recipe("tiny").augment
    row = project.run_json(f"{command} --recipe table-5.1 --set people=4")["run"]
    assert fcformer.load(row).network.spec.settings.streams == "single"


class TruncatingHub(BaseHTTPRequestHandler):
    """Sends 100 bytes of any file. Under /short that is the Content-Length; otherwise the response is truncated."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", "100" if self.path.startswith("/short") else "100000")
        self.send_header("ETag", '"0123"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"\xff" * 100 if "Range" not in self.headers else b"")

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(("path", "hint"), [("", "Try again"), ("/short", "hub/hub")])
def test_truncated_download_gives_hint_without_traceback(project, path, hint):
    with ThreadingHTTPServer(("127.0.0.1", 0), TruncatingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}{path}", "HF_HOME": str(Path("hub").absolute())}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | hub
        result = run_python(["-m", "fcformer", "train", "--recipe", "cpu", "--set", "people=4"], environment)
        server.shutdown()
    assert "Traceback" not in result.stderr
    assert hint in result.stderr


def test_documented_clip_backbone_uses_quick_gelu():
    manual = (Path(__file__).parents[3] / "docs" / "training.md").read_text()
    (name,) = [word for word in manual.split("`") if "_clip_" in word]
    with torch.device("meta"):
        backbone = create_backbone(load_recipe("default", [f"backbone={name}"]).model)
    assert isinstance(backbone.blocks[0].mlp.act, timm.layers.QuickGELU)
