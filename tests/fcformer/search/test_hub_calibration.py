import hashlib
import json
from pathlib import Path

import huggingface_hub.constants
import pytest

REPOSITORY = Path("hub/models--owner--name")
CALIBRATE = "fcformer calibrate {} --data data/people --no-occluded --fmr 0.2 --false-alarms {}"


def add_revision(commit, files):
    """Add a snapshot of links to content-addressed blobs to the cache, and point `main` at it."""
    snapshot = REPOSITORY / "snapshots" / commit
    for directory in (snapshot, REPOSITORY / "blobs", REPOSITORY / "refs"):
        directory.mkdir(parents=True, exist_ok=True)
    for file in files:
        blob_name = hashlib.sha256(file.read_bytes()).hexdigest()
        (REPOSITORY / "blobs" / blob_name).write_bytes(file.read_bytes())
        (snapshot / file.name).symlink_to(f"../../blobs/{blob_name}")
    (REPOSITORY / "refs/main").write_text(commit)
    return snapshot


def read_cache():
    return {path: path.is_file() and path.read_bytes() for path in Path("hub").rglob("*")}


def get_search_threshold(project):
    return project.run_json("fcformer search hf://owner/name img.jpg --gallery data/people/bounding_box_test")[
        "threshold"
    ]


@pytest.fixture(autouse=True)
def use_offline_cache(project, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(project.root / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_local_calibration_overrides_the_published_one_and_survives_a_new_revision(project, run, cache):
    project.run_json(CALIBRATE.format(run, 0.9) + " -o calibration.json")
    add_revision("a" * 40, [run / "model.safetensors", Path("calibration.json")])
    published_threshold = get_search_threshold(project)
    assert published_threshold is not None

    expected_cache = read_cache()
    path = Path(project.run_json(CALIBRATE.format("hf://owner/name", 0.4))["path"])
    assert path.is_relative_to(cache)
    assert read_cache() == expected_cache
    local_threshold = get_search_threshold(project)
    assert local_threshold > published_threshold
    assert local_threshold in [search["threshold"] for search in json.loads(path.read_text())["searches"]]

    add_revision("b" * 40, [run / "model.safetensors"])
    assert get_search_threshold(project) == local_threshold


def test_commands_do_not_write_into_a_snapshot(project, run, cache):
    snapshot = add_revision("a" * 40, [path for path in run.iterdir() if path.is_file()])
    Path("link.html").symlink_to(snapshot / "report.html")
    for command in (
        f"report {snapshot} --force",
        f"report {run} -o link.html --force",
        f"export hf://owner/name -o {snapshot}/model.onnx",
        f"explain hf://owner/name -o {snapshot}/figures",
        f"stress hf://owner/name -o {snapshot}/stress.png",
        f"calibrate hf://owner/name -o {snapshot}/calibration.json",
        f"train --recipe tiny -o {snapshot} --force",
    ):
        assert "Hugging Face" in project.expect_error(f"fcformer {command}")
    assert Path(project.run_json(CALIBRATE.format(snapshot, 0.5))["path"]).is_relative_to(cache)
