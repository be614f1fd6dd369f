import json
import re
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fcformer.cli.evaluation import check as command
from fcformer.evaluation.check import check, run_quick_checks
from fcformer.metrics.cmc import find_unmatched_queries
from fcformer_io import InputError
from fcformer_io.reid import find_data, near_identical
from fcformer_io.skip_reasons import OUTSIDE_IDENTITY_DIRECTORY, UNUSED_SPLIT


def render_frame(scene, shift=0):
    """Return a 128 x 64 crop of the random texture with seed `scene`, offset horizontally by `shift` pixels."""
    texture = np.random.default_rng(scene).integers(0, 256, (16, 24, 3), np.uint8)
    return cv2.resize(texture, (192, 128), interpolation=cv2.INTER_CUBIC)[:, shift : shift + 64]


def save_crops(root, crops):
    for name, pixels in crops.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name, quality=70)
    return root


@pytest.fixture
def data_root(tmp_path):
    names = "train/Ana/1 train/Ana/2 train/Bo/1 query/李/1 gallery/李/2 query/Di/1 gallery/Di/2"
    return save_crops(
        tmp_path / "own", {f"{name}.jpg": render_frame(scene) for scene, name in enumerate(names.split())}
    )


def test_check_reports_no_findings_for_valid_data(data_root, market):
    assert (
        check(data_root).findings == run_quick_checks(find_data(data_root)) == run_quick_checks(find_data(market)) == []
    )
    assert check(market).summary()["splits"]["train"] == {"crops": 72, "people": 12, "cameras": 3, "tracks": 0}


def test_check_command_lists_every_defect_and_writes_a_sheet(data_root, monkeypatch):
    monkeypatch.chdir(data_root.parent)
    save_crops(
        data_root,
        {
            "train/Di/1.jpg": render_frame(20),
            "query/Ed/1.jpg": render_frame(21),
            "gallery/Ed/1.jpg": render_frame(21, 3),
        },
    )
    shutil.copy(data_root / "train/Ana/1.jpg", data_root / "gallery/李/copy.jpg")
    (data_root / "train/Bo/cut.jpg").write_bytes((data_root / "train/Bo/1.jpg").read_bytes()[:700])
    result = json.loads(CliRunner().invoke(command, ["own", "--json"]).stdout)
    assert result["unreadable"] == ["own/train/Bo/cut.jpg"]
    assert result["duplicates"] == [["own/train/Ana/1.jpg", "own/gallery/李/copy.jpg"]]
    assert result["near_identical"] == [["own/gallery/Ed/1.jpg", "own/query/Ed/1.jpg"]]
    assert result["leaked_people"] == ["Di"]
    assert result["unmatched_queries"] == ["own/query/Ed/1.jpg"]
    text = CliRunner().invoke(command, ["own"]).stdout
    assert [line[2:] for line in text.splitlines() if line.startswith("- ")] == result["findings"]
    with Image.open("check-2.png") as sheet:
        assert sheet.height > 5 * 160


@pytest.mark.parametrize(
    ("source", "copy", "message"),
    [
        ("train/Ana/1.jpg", "train/Ana/3.jpg", "Duplicate files (1)"),
        ("train/Ana/1.jpg", "train/Bo/3.jpg", "under different identities"),
        ("train/Ana/1.jpg", "gallery/Di/3.jpg", "files in both train and test"),
        (None, "gallery/Ana/3.jpg", "Identities in both train and test (1): Ana"),
        (None, "gallery/ana/3.jpg", "Ana = ana"),
        (None, "query/Ed/1.jpg", "no match (1)"),
        (None, "train/Ana/Bo_c1_1.jpg", "file name has another identity (1)"),
        (None, "train/loose.jpg", OUTSIDE_IDENTITY_DIRECTORY.description),
        (None, "val/Ed/1.jpg", UNUSED_SPLIT.description),
        ("train/Ana/1.jpg", "labels.csv", "labels.csv is not read"),
    ],
)
def test_quick_findings_report_one_line_per_defect(data_root, source, copy, message):
    if source:
        shutil.copy(data_root / source, data_root / copy)
    else:
        save_crops(data_root, {copy: render_frame(99)})
    (line,) = run_quick_checks(find_data(data_root))
    assert message in line


def test_quick_findings_report_missing_files_columns_and_test_split(data_root):
    (data_root / "list.csv").write_text("path,id,camra,split\ntrain/Ana/1.jpg,1,1,train\ngone.jpg,1,2,train")
    no_test, missing, column, _ = run_quick_checks(find_data(data_root))
    assert re.search(rf"{re.escape(str(data_root))}.*\bqueries\b", no_test)
    assert "gone.jpg" in missing
    assert "camra" in column


def test_quick_findings_report_date_directories_read_as_identities(tmp_path):
    save_crops(
        tmp_path,
        {f"day{day}/{identity}/1.jpg": render_frame(5 * day + identity) for day in (1, 2) for identity in range(5)},
    )
    (line,) = run_quick_checks(find_data(tmp_path))
    assert re.search(r"day1, day2\b.*\bidentities\b", line)


def test_quick_findings_accept_a_query_copied_into_the_gallery(market, tmp_path):
    root = shutil.copytree(market, tmp_path / "set")
    shutil.copy(min((root / "query").iterdir()), root / "bounding_box_test")
    assert run_quick_checks(find_data(root)) == []


def test_split_loading_group_consecutive_frames_but_not_other_appearances(tmp_path, capsys):
    chain = {f"gallery/Ana/{shift}.jpg": render_frame(1, shift) for shift in range(3, 60, 3)}
    save_crops(tmp_path, chain | {"query/Ana/0.jpg": render_frame(1), "query/Bo/0.jpg": render_frame(2)})
    data = find_data(
        save_crops(tmp_path, {"gallery/Bo/near.jpg": render_frame(2, 2), "gallery/Bo/other.jpg": render_frame(3)})
    )
    query, gallery = data.load_test_splits()
    assert find_unmatched_queries(query, gallery).tolist() == [True, False]
    assert gallery.tracks.tolist() == [query.tracks[0]] * len(chain) + [query.tracks[1], ""]
    assert re.search(r"\b22\b.*near-identical.*\b2\b", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("names", "tracks"),
    [
        (["query/a/one/1.jpg", "gallery/a/two/1.jpg"], ["one", "two"]),
        (["occluded_body_images/1/1.jpg", "whole_body_images/1/1.jpg"], ["", ""]),
    ],
)
def test_split_loading_keep_explicit_tracks_and_published_layouts(tmp_path, names, tracks):
    splits = find_data(save_crops(tmp_path, dict.fromkeys(names, render_frame(1)))).load_test_splits()
    assert [split.tracks[0] for split in splits] == tracks


def test_split_loading_error_lists_every_unreadable_image(data_root):
    for name in ("query/Di/1.jpg", "gallery/李/2.jpg"):
        (data_root / name).write_bytes(b"no image")
    with pytest.raises(InputError, match=r"(?s)1\.jpg.*2\.jpg"):
        find_data(data_root).load_test_splits()


@given(st.permutations([(scene, shift) for scene in range(3) for shift in range(0, 24, 4)]), st.integers(4, 20))
def test_group_frames_is_independent_of_order_and_block_size(order, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(near_identical, "_BLOCK_SIZE", block)
        labels = near_identical.group_frames(
            np.stack([near_identical.create_thumbnail(render_frame(*view)) for view in order]), np.full(18, "")
        )
    scenes = np.array(order)[:, 0]
    np.testing.assert_array_equal(labels[:, None] == labels, scenes[:, None] == scenes)


def test_check_imports_no_torch_and_cli_imports_no_numpy(data_root):
    program = (
        "import sys, fcformer.cli.evaluation; assert 'numpy' not in sys.modules; "
        "fcformer.check(sys.argv[1]).sheet(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program, data_root], check=False).returncode == 0


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["Ana", "Bo", "unknown"], "unknown is read as one identity"),
        (["0/1", "0/2", "0/3", "0/4", "0/5", "24/6"], "are read as identities"),
    ],
)
def test_check_reports_directories_that_may_not_be_identities(tmp_path, market, directories, message):
    crops = iter(sorted((market / "bounding_box_train").iterdir()))
    for identity in directories:
        (tmp_path / identity).mkdir(parents=True)
        for number in range(3):
            (tmp_path / identity / f"{number}.jpg").write_bytes(next(crops).read_bytes())
    assert message in check(tmp_path).text()


def test_check_reports_unused_val_rows(tmp_path, market):
    crops = sorted((market / "bounding_box_train").iterdir())
    rows = [f"{crop},{row // 6},{('train', 'val', 'test')[row // 24]}" for row, crop in enumerate(crops)]
    (tmp_path / "crops.csv").write_text("\n".join(["path,id,split", *rows]))
    report = check(tmp_path / "crops.csv")
    assert report.summary()["passed_over"] == list(map(str, crops[24:48]))
    assert f"{UNUSED_SPLIT.description} (24)" in report.text()
