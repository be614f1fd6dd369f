import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import oia
from fcformer_io.images import read_rgb
from fcformer_io.reid import find_data
from oia.commands import apply as apply_module


def read_files(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def read_manifest(root):
    return json.loads(Path(root, "manifest.json").read_text())


@pytest.fixture
def mixed_images(project):
    Path("source/Zoë/empty").mkdir(parents=True)
    for name, mode in (("a.png", "RGB"), ("a.jpg", "CMYK"), ("Zoë/b.TIF", "L"), ("Zoë/c.webp", "RGBA"), ("d.bmp", "P")):
        Image.open("img.jpg").convert(mode).save(f"source/{name}")
    Path("source/notes.txt").write_text("kept")


def test_apply_keeps_directory_layout(project, mixed_images):
    expected = {"path": "out", "occluded": 5, "copied": 1, "excluded": 0, "splits": {"unsplit": 5}}
    assert project.run_json("fcformer-oia apply source out") == expected
    assert Path("out/notes.txt").read_text() == "kept"
    assert Path("out/Zoë/empty").is_dir()


def test_apply_does_not_modify_source(project, mixed_images):
    before = read_files("source")
    project.run_json("fcformer-oia apply source out")
    assert read_files("source") == before


def test_masks_and_manifest_match_changed_pixels(project, mixed_images, library):
    project.run_json("fcformer-oia apply source out --coverage 0.4 0.4")
    rows = read_manifest("out")["images"]
    assert len({row["mask"] for row in rows}) == 5
    for row in rows:
        mask = np.asarray(Image.open(f"out/{row['mask']}"))
        (paste,) = row["pastes"]
        changed = np.abs(read_rgb(f"out/{row['path']}").astype(int) - read_rgb(f"source/{row['path']}")).max(axis=2)
        assert changed[mask == 0].max() <= (25 if row["path"].endswith(".jpg") else 0)
        assert changed[mask == 255].mean() > 20
        assert mask.mean() / 255 == pytest.approx(row["coverage"], abs=1e-3)
        assert row["coverage"] == pytest.approx(0.4, abs=0.02)
        assert {cutout.category for cutout in library if cutout.id == paste["cutout"]} == {paste["class"]}


def test_multiprocessing_writes_identical_copy(project, monkeypatch):
    oia.apply("data/people", "one")
    monkeypatch.setattr(apply_module, "_MULTIPROCESSING_MIN_BYTES", 0)
    oia.apply("data/people", "two")
    assert read_files("one") == read_files("two")


@pytest.mark.parametrize(("options", "max_changed_count"), [({"bystanders": 0}, 0), ({"bystanders": 1}, 3)])
def test_removing_image_changes_only_pastes_that_used_it_as_bystander(project, options, max_changed_count):
    oia.apply("data/people", "all", **options)
    min(Path("data/people/query").iterdir()).unlink()
    oia.apply("data/people", "fewer", **options)
    changed = dict(read_files("fewer").items() - read_files("all").items())
    assert len(changed.keys() - {"manifest.json"}) <= max_changed_count


def test_different_seed_changes_every_file(project):
    oia.apply("data/people", "one")
    oia.apply("data/people", "other", seed=1)
    assert not read_files("one").items() & read_files("other").items()


def test_only_test_splits_get_held_out_cutouts(project, library):
    held_out = {cutout.id for cutout in library if cutout.held_out}
    for row in oia.apply("data/people", "out", bystanders=0).images:
        assert row.held_out != row.path.startswith("bounding_box_train")
        assert row.held_out == (row.pastes[0].cutout in held_out)


def test_queries_only_copy_can_be_evaluated(project, run):
    project.run_json("fcformer-oia apply data/people out --queries-only")
    changed = {name for name, content in read_files("data/people").items() if read_files("out")[name] != content}
    assert changed == {f"query/{path.name}" for path in find_data(Path("out")).query.paths}
    assert project.run_json(f"fcformer eval {run} --data out")["queries"] == len(changed)


def test_force_replaces_previous_copy_and_keeps_other_files(project, mixed_images):
    project.run_json("fcformer-oia apply source out")
    assert "--force" in project.expect_error("fcformer-oia apply source out")
    Path("out/mine.txt").write_text("mine")
    Path("source/a.jpg").unlink()
    result = project.run_json("fcformer-oia apply source out --force --no-masks -p 0.5")
    assert 0 < result["occluded"] < 4
    assert read_files("out").keys() == {*read_files("source"), "mine.txt", "manifest.json"}


@pytest.mark.parametrize("target", ["source", "source/out", "source/Zoë/../out", "link/out", "elsewhere/out", "."])
def test_target_overlapping_source_is_rejected(project, mixed_images, target):
    Path("link").symlink_to("source")
    Path("elsewhere").mkdir()
    Path("source/linked").symlink_to("../elsewhere")
    assert "overlap" in project.expect_error(f"fcformer-oia apply source {target} --force")


def test_force_rejects_symlinks_between_copy_and_source(project, mixed_images):
    project.run_json("fcformer-oia apply source out")
    shutil.rmtree("out/Zoë")
    Path("out/Zoë").symlink_to("../source/Zoë")
    assert project.expect_error("fcformer-oia apply source out --force").startswith("out/Zoë ")
    Path("out/Zoë").unlink()
    Path("source/linked.png").symlink_to("../out/a.png")
    assert "overlap" in project.expect_error("fcformer-oia apply source out --force")


def test_symlinked_directories_keep_their_path_and_split(project):
    root = Path("data/people").rename("single_query")
    (root / "query").rename("store")
    (root / "query").symlink_to("../store")
    (root / "gallery").symlink_to("bounding_box_test")
    (root / "loop").symlink_to(".")
    rows = oia.apply(root, "out", coverage=np.float64(0.3), seed=np.int64(1), classes={"suitcase": 1}.keys()).images
    held_out_by_directory = {(row.path.partition("/")[0], row.held_out) for row in rows}
    assert held_out_by_directory == {
        ("bounding_box_train", False),
        ("bounding_box_test", True),
        ("gallery", True),
        ("query", True),
    }
    assert {row.path.partition("/")[0] for row in oia.apply(root, "few", queries_only=True).images} == {"query"}


def test_invalid_images_are_all_named_in_one_error(project, mixed_images):
    Path("source/broken.jpg").write_text("not an image")
    Image.new("RGB", (3, 3)).save("source/tiny.png")
    message = project.expect_error("fcformer-oia apply source out")
    assert "broken.jpg" in message
    assert re.search(r"tiny\.png: .*height 3 and width 3", message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere out", "nowhere"),
        ("coco/annotations out", "coco/annotations"),
        ("coco out --queries-only", "query or probe"),
        ("coco data --force", "not written by this command"),
        ("coco out --classes carr", "'car'"),
        ("coco out --coverage 0.7 0.1", "--coverage"),
        ("coco out -p 2", "probability"),
    ],
)
def test_invalid_arguments_are_rejected(project, arguments, message):
    assert message in project.expect_error(f"fcformer-oia apply {arguments}")
