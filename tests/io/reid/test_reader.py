"""All commands read a data set identically, and none continues with implausible labels."""

import json
import os
import re
import shutil
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fcformer
import oia
from fcformer.inference.model import LEAK_WARNING
from fcformer_io import InputError, skip_reasons
from fcformer_io.fragments import ImageBox, parse_image_path
from fcformer_io.images import read_header, read_rgb
from fcformer_io.reid import ReidData, csv_layout, find_data
from fcformer_io.reid.boxes import parse_box
from fcformer_io.reid.reader import CropReader, find_training_images

TRAIN_COMMAND = "fcformer train --recipe tiny --set epochs=1 --set stage_steps=0 --set people=2 --no-report"


def save_images(root, names, size=(16, 32)):
    for name in names:
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(zlib.crc32(name.encode())).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path, "JPEG" if path.suffix.lower() == ".heic" else None)
    return Path(root)


def format_names(pattern, identity_count=12, view_count=2, crop_count=2):
    """Format `pattern` with every identity index `p`, view index `v` and crop index `s`."""
    return [pattern.format(p=p, v=v, s=s) for p, v, s in np.ndindex(identity_count, view_count, crop_count)]


def save_csv(file, header, rows):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("\n".join([header, *rows]))


def create_csv_data_set(root):
    save_images(root, format_names("day{v}/{p}-{s}.jpg"))
    save_csv(
        root / "labels.csv", "path,id,camera", format_names(f"{root.absolute()}/day{{v}}/{{p}}-{{s}}.jpg,P{{p}},{{v}}")
    )


def create_box_data_set(root):
    save_images(root, format_names("frames/{v}{s}.png", identity_count=1), (200, 40))
    rows = [f'frames/{v}{s}.png,z{p},{v},"[{16 * p}, 4, 16, 32]"' for p, v, s in np.ndindex(12, 2, 2)]
    save_csv(root / "metadata.csv", "path,identity,camera,bbox", rows)


def create_external_data_set(root):
    save_images(root.parent / "store", format_names("{v}/{p}-{s}.jpg"))
    save_csv(root / "labels.csv", "file;pid;note", format_names("../store/{v}/{p}-{s}.jpg;{p};=1+1"))


LAYOUTS = {
    "directories": lambda root: save_images(
        root, [*format_names("P{p}/cam{v}/walk/{s}.jpg"), "Val/1.jpg", "Val/2.jpg"]
    ),
    "names": lambda root: save_images(root, format_names("{p}_c{v}_{s}.jpg")),
    "queries": lambda root: save_images(
        root,
        [
            *format_names("train/a{p}/{v}{s}.jpg"),
            *format_names("queries/b{p}/{v}.jpg", crop_count=1),
            *format_names("gallery/b{p}/{v}{s}.jpg"),
        ],
    ),
    "val": lambda root: save_images(
        root, [*format_names("train/a{p}_c{v}_{s}.jpg"), *format_names("val/b{p}_c{v}_{s}.jpg")]
    ),
    "table": create_csv_data_set,
    "boxes": create_box_data_set,
    "external": create_external_data_set,
}


@pytest.fixture(params=LAYOUTS)
def data(request, project):
    LAYOUTS[request.param](Path("set"))
    return find_data(Path("set"))


def get_labels_by_path(*splits):
    rows = (
        row for s in splits for row in zip(s.paths, s.ids.tolist(), s.cameras.tolist(), s.tracks.tolist(), strict=True)
    )
    return {os.path.abspath(str(path)): tuple(labels) for path, *labels in rows}  # noqa: PTH100


def test_embed_stores_data_set_labels(project, run, data):
    expected = get_labels_by_path(data.train, data.query, data.gallery)
    project.run_json(f"fcformer embed {run} set")
    with np.load("embeddings.npz") as stored:
        columns = [
            stored[name].tolist() if name in stored else [""] * len(expected)
            for name in ("paths", "ids", "cameras", "tracks")
        ]
    assert {os.path.normpath(path): tuple(labels) for path, *labels in zip(*columns, strict=True)} == expected


def test_search_reports_data_set_identities(project, run, data):
    expected = get_labels_by_path(data.train, data.query, data.gallery)
    hits = fcformer.search(run, "img.jpg", "set", top=999).answers[0].hits
    hit_ids = {os.path.abspath(hit.path): hit.id for hit in hits}  # noqa: PTH100
    assert hit_ids.items() <= {path: row[0] for path, row in expected.items()}.items()
    tracks = {path: row if row[2] else path for path, row in expected.items()}
    assert sorted(str(tracks[path]) for path in hit_ids) == sorted(map(str, set(tracks.values())))


def test_training_images_equal_training_split(data):
    if isinstance(data.train.paths[0], ImageBox):
        assert find_training_images(Path("set"))[0] == []  # every frame also contains test identities
    else:
        mined = {Path(crop.path).resolve(): crop.identity for crop in find_training_images(Path("set"))[0]}
        assert mined == dict(zip(map(Path.resolve, data.train.paths), data.train.ids, strict=True))


@pytest.mark.parametrize("queries_only", [False, True])
def test_apply_output_is_self_contained_with_held_out_test_occluders(project, data, queries_only):
    original_splits = {name: getattr(data, name) for name in ("train", "query", "gallery")}
    pixels = {name: list(map(read_rgb, split.paths)) for name, split in original_splits.items()}
    rows = oia.apply("set", "out", queries_only=queries_only).images
    shutil.rmtree("set")
    shutil.rmtree("store", ignore_errors=True)
    copy = find_data(Path("out").rename("moved"))
    held_out_by_path = {str(Path("moved", row.path)): row.held_out for row in rows}
    for name, split in original_splits.items():
        copied_split = getattr(copy, name)
        is_pasted = name == "query" or not queries_only
        assert list(get_labels_by_path(copied_split).values()) == list(get_labels_by_path(split).values())
        assert {held_out_by_path.get(str(path)) for path in copied_split.paths} == {
            name != "train" if is_pasted else None
        }
        for path, original_pixels in zip(copied_split.paths, pixels[name], strict=True):
            assert (read_rgb(path) != original_pixels).any() == is_pasted
    assert len(fcformer.list_images("moved")) == sum(map(len, original_splits.values()))


def test_csv_labels_apply_to_subdirectories_and_files(project, run):
    create_csv_data_set(Path("set"))
    project.run_json(f"fcformer embed {run} set/day1 set/day0/3-0.jpg")
    assert np.load("embeddings.npz")["ids"].tolist()[-3:] == ["P9", "P9", "P3"]


def test_embed_accepts_csv_path(project, run):
    create_csv_data_set(Path("set"))
    assert project.run_json(f"fcformer embed {run} set/labels.csv")["images"] == 48


def test_apply_accepts_csv_path(project):
    create_csv_data_set(Path("set"))
    assert project.run_json("fcformer-oia apply set/labels.csv out")["occluded"] == 48
    assert all(Path("out") in path.parents for path in find_data(Path("out")).gallery.paths)


def test_search_results_csv_is_not_data_set(project, run):
    save_images("set", format_names("P{p}/cam{v}/{s}.jpg"))
    project.run_json(f"fcformer search {run} img.jpg --gallery set --csv hits.csv")
    project.run_json(f"fcformer embed {run} set")
    assert set(np.load("embeddings.npz")["cameras"]) == {"0", "1"}


def test_read_paths_reads_data_set_once(tmp_path):
    save_images(tmp_path / "set", format_names("P{p}/{v}{s}.jpg"))
    with mock.patch.object(ReidData, "iterate_crops", autospec=True, side_effect=ReidData.iterate_crops) as listed:
        crops = CropReader().read_paths([*tmp_path.glob("set/*"), *tmp_path.glob("set/*/00.jpg")])
    assert [crop.identity for crop in crops] == [Path(crop.path).parent.name for crop in crops]
    assert listed.call_count == 1


@pytest.mark.parametrize("source", ["set", "set/labels.csv"])
def test_apply_parses_csv_once(project, source):
    create_csv_data_set(Path("set"))
    with mock.patch.object(csv_layout, "read_lines", wraps=csv_layout.read_lines) as read_lines:
        oia.apply(source, "out")
    assert read_lines.call_count == 1


def test_apply_rewrites_paths_in_class_csv(project):
    root = save_images("set", ["a.jpg", "b.jpg"]).absolute()
    save_csv("set/ann.csv", "filename,label", [f"{root}/a.jpg,cat", f"{root}/b.jpg,dog"])
    project.run_json("fcformer-oia apply set out")
    assert Path("out/ann.csv").read_text().split() == ["filename,label", "a.jpg,cat", "b.jpg,dog"]


def test_apply_warns_about_list_with_source_paths(project):
    root = save_images("set", ["a.jpg"]).absolute()
    Path("set/all.txt").write_text(f"{root}/a.jpg")
    assert "all.txt" in project.run_command("fcformer-oia apply set out").stderr


def test_apply_copies_other_yaml_unchanged(project):
    save_images("set", ["a.jpg"])
    Path("set/other.yaml").write_text("made: 0000-00-00\ntrain: {epochs: 10}\nval: true\npath: here")
    project.run_json("fcformer-oia apply set out")
    assert Path("out/other.yaml").read_text() == Path("set/other.yaml").read_text()


def test_apply_rejects_yolo_split_outside_source(project):
    save_images(".", ["set/images/val/1.jpg", "other/images/val/2.jpg"])
    Path("set/data.yaml").write_text("train: ../other/images/val\nval: images/val")
    assert re.search(r"data\.yaml.*other/images/val.* set\b", project.expect_error("fcformer-oia apply set out"))


def test_apply_counts_tiny_box_and_continues(project):
    create_box_data_set(Path("set"))
    with Path("set/metadata.csv").open("a") as file:
        file.write('\nframes/00.png,z0,0,"[196, 0, 30, 30]"')
    assert "(1): set/frames/00.png#xywh=196,0,30,30" in project.run_command("fcformer-oia apply set out").stderr
    assert len(json.loads(Path("out/manifest.json").read_text())["images"]) == 48


def test_search_labels_gallery_with_one_image_per_identity(project, run):
    save_images("list", ["Ana/1.jpg", "Val/1.jpg"])
    assert {hit.id for hit in fcformer.search(run, "img.jpg", "list").answers[0].hits} == {"Ana", "Val"}


def test_search_accepts_single_image_gallery(project, run):
    (hit,) = fcformer.search(run, "img.jpg", "img.jpg").answers[0].hits
    assert hit.similarity == pytest.approx(1, abs=1e-4)


def test_mask_directory_is_rejected_as_crops(project, run):
    oia.apply("data/people", "out")
    assert re.search(r"out/masks .*/out\.$", project.expect_error("fcformer check out/masks"))
    assert re.search(r"out/masks/query .*/out\.$", project.expect_error(f"fcformer embed {run} out/masks/query"))


def test_apply_rejects_missing_listed_crop(project):
    create_csv_data_set(Path("set"))
    Path("set/day0/3-0.jpg").unlink()
    assert "3-0.jpg" in project.expect_error("fcformer-oia apply set out")


@pytest.mark.parametrize(
    ("name", "mode"),
    [("labels/a.png", "L"), ("masks/a.png", "P"), ("images/a_mask.png", "RGB"), ("truth/a.png", "I;16")],
)
def test_apply_marks_occlusion_in_label_maps(project, name, mode):
    save_images("set", ["images/a.png"])
    Path("set", name).parent.mkdir(exist_ok=True)
    Image.fromarray(np.ones((32, 16), np.uint8)).convert(mode).save(f"set/{name}")
    assert [row.path for row in oia.apply("set", "out").images] == ["images/a.png"]
    is_occluded = np.asarray(Image.open(next(Path("out").glob("*masks/images/a.png")))) >= 128
    assert np.array_equal(np.atleast_3d(Image.open(f"out/{name}"))[..., 0] == 0, is_occluded)


@pytest.mark.parametrize(
    "settings",
    [
        {"path": "{root}", "train": "images/a", "val": "images/b"},
        {"path": "../datasets/set", "train": ["images/a"], "val": "{root}/images/b"},
        {"train": "../images/a", "val": "b.txt"},
    ],
)
def test_apply_rewrites_yolo_paths(project, settings):
    root = save_images("set", ["images/a/1.jpg", "images/b/2.jpg"]).absolute()
    (root / "b.txt").write_text(f"{root}/images/b/2.jpg\n")
    (root / "data.yaml").write_text(json.dumps(settings | {"names": ["car"]}).replace("{root}", str(root)))
    rows = oia.apply("set", "out").images
    assert {row.path: row.held_out for row in rows} == {"images/a/1.jpg": False, "images/b/2.jpg": True}
    new = yaml.safe_load(Path("out/data.yaml").read_text())
    assert new.keys() == {"train", "val", "names"}
    assert np.ravel(new["train"]).tolist() == ["images/a"]
    if settings["val"] == "b.txt":
        assert Path("out", new["val"]).read_text() == "./images/b/2.jpg\n"
    else:
        assert new["val"] == "images/b"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (
            [
                *format_names("train/{p}/{v}{s}.jpg"),
                *(f"test/{c}/{name}" for c in "ABC" for name in format_names("5{p}/{v}.jpg", crop_count=1)),
            ],
            "in their subdirectories",
        ),
        (
            [f"{location}/{name}" for location in ("north", "south") for name in format_names("{p}/{v}{s}.jpg")],
            "in their subdirectories",
        ),
        (format_names("video{v}/track{p}/{s}.jpg"), "recordings"),
        (
            [*format_names("person/{p}/{v}{s}.jpg"), *format_names("backpack/4{p}/{v}.jpg", 2, crop_count=1)],
            "a detector's classes",
        ),
        (format_names("{p}_{v}_c{s}_0.jpg"), "an outfit each"),
        (format_names("P{p}_outfit{v}/{s}.jpg"), "outfits"),
        (
            [
                f"{location}/{n}{name}"
                for n, location in enumerate(["door", "cam_east", "ch01"])
                for name in format_names("{p}/{s}.jpg")
            ],
            "cameras",
        ),
        ([*format_names("person/{p}/{s}.jpg"), *format_names("laptop/4{p}/{s}.jpg", 2)], "a detector's classes"),
        ([name for color in ("red", "blue") for name in format_names(f"P{{p}}_{color}/{{s}}.jpg")], "an outfit each"),
        (format_names("2026-03-1{v}/{p}{s}.jpg"), "days"),
        ([*format_names("train/{p}/{v}{s}.jpg"), *format_names("test/Ana/{v}{s}.jpg", 1)], "'Ana'"),
        (
            [*format_names("train/a{p}_c1.jpg", view_count=1, crop_count=1), *format_names("test/b{p}_c{v}_{s}.jpg")],
            "no identity has two crops",
        ),
        (
            [
                *format_names("train/a{p}/{v}{s}.jpg"),
                *format_names("query/b{p}/{v}{s}.jpg"),
                *format_names("gallery/c{p}/{v}{s}.jpg"),
            ],
            "No query's person",
        ),
    ],
)
def test_implausible_labels_fail_check_and_train(project, names, message):
    save_images("set", names)
    result = project.run_command("fcformer check set")
    assert message in result.output
    assert message in project.expect_error(f"{TRAIN_COMMAND} --data set")


@pytest.mark.parametrize(
    ("names", "identity_count"),
    [
        (
            [
                f"{name}/{3 * track + p}/{s}.jpg"
                for p, name in enumerate(["Ana", "Bo", "Cy"])
                for track in range(9)
                for s in "ab"
            ],
            3,
        ),
        (format_names("P{v}/track{p}/{s}.jpg", view_count=3), 3),
        (format_names("P{p}/{v}/{s}.jpg", 6, 8), 6),
        (format_names("video{p}_{v}/{s}.jpg"), 24),
        (format_names("P{p}/with_mask/{v}{s}.png"), 12),
        (format_names("clip_{p}/{v}{s}.jpg"), 12),
        (format_names("{v}_{p}_c{s}_0.jpg"), 24),
        (format_names("10{p}_{v}_c{s}_015833.png", 9), 9),
    ],
)
def test_plausible_labels_are_accepted(tmp_path, names, identity_count):
    assert len({crop.identity for crop in find_data(save_images(tmp_path, names)).iterate_crops()}) == identity_count


def test_embed_omits_class_directory_labels_with_warning(project, run):
    save_images(
        "set",
        [*format_names("person/{p}/{v}.jpg", crop_count=1), *format_names("backpack/4{p}/{v}.jpg", 2, crop_count=1)],
    )
    assert re.search("backpack, person.*classes", project.run_command(f"fcformer embed {run} set").stderr)
    assert "ids" not in np.load("embeddings.npz")


def test_train_suggests_eval_only_with_test_split(project):
    assert "fcformer eval" in project.run_command(TRAIN_COMMAND).stdout
    assert "fcformer eval" not in project.run_command(f"{TRAIN_COMMAND} --data data/people/bounding_box_train").stdout


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("id,path,name", "{n},{file},P{p}", "'name'.*person_id"),
        ("label,path,employee_no", "shift{v},{file},{p}", "'employee_no'.*person_id"),
        ("path,label", "{file},{kind}", "'label'.*car, person.*classes"),
        ("path,pid,view", "{file},{p},cam{v}", "'view'.*camera"),
        ("path,pid,fold", "{file},{p},{split}", "'fold'.*split"),
        ("path,pid,bbox", '{file},{p},"0.1,0.1,0.5,0.5"', "line 2 .* normalized"),
        ("path,pid,bbox", '{file},{p},"1,2,3"', "line 2 .* '1,2,3'"),
        ("path,pid,bbox", "{file},{p},200 100 290 190", "xyxy"),
        ("path,pid,bbox", "{file},{p},900 700 64 128", "beyond their images"),
    ],
)
def test_csv_with_ambiguous_columns_is_rejected(tmp_path, header, row, message):
    files = format_names("{p}{v}{s}.jpg", 3)
    save_images(tmp_path, files, (300, 200))
    row_values = [
        {
            "n": n,
            "file": file,
            "p": file[0],
            "v": file[1],
            "kind": ("car", "person")[n % 2],
            "split": ("train", "test")[n > 3],
        }
        for n, file in enumerate(files)
    ]
    save_csv(tmp_path / "a.csv", header, [row.format(**values) for values in row_values])
    with pytest.raises(InputError, match=message):
        len(find_data(tmp_path).train)


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("bbox", '"[10, 4, 16, 32]"'),
        ("bbox", "[10.2 3.9 15.9 32.0]"),
        ("xyxy", '"(10,4,26,36)"'),
        ("x,y,w,h", "10,4,16,32"),
        ("bb_left,bb_top,bb_width,bb_height", '10,4,"16,0",32'),
        ("xmin,ymin,xmax,ymax", "10,4,26,36"),
    ],
)
def test_csv_box_selects_pixels(tmp_path, columns, cells):
    save_images(tmp_path, ["a.png"], (100, 50))
    save_csv(tmp_path / "train.csv", f"path,id,{columns}", [f"a.png,1,{cells}"])
    (path,) = find_data(tmp_path).train.paths
    np.testing.assert_array_equal(read_rgb(path), read_rgb(tmp_path / "a.png")[4:36, 10:26])
    assert read_header(path).upright_size == (32, 16)


@pytest.mark.parametrize("box", ["2,1,16,32", "700,300,40,90"])
def test_csv_boxes_are_ignored_for_precropped_images(tmp_path, box):
    save_images(tmp_path, ["a.png"])
    save_csv(tmp_path / "train.csv", "path,id,x,y,w,h", [f"a.png,1,{box}"])
    assert find_data(tmp_path).train.paths == [tmp_path / "a.png"]


@given(st.text("ab#=,1é ", min_size=1), *[st.integers(-50, 4000)] * 2, *[st.integers(2, 4000)] * 2)
def test_parse_box_agrees_between_formats_and_round_trips(name, left, top, width, height):
    box = parse_box([f"{left} {top} {width} {height}"], are_corners=False)
    if max(left + width, top + height) > 1:
        assert box == parse_box(list(map(str, (left, top, left + width, top + height))), are_corners=True)
    assert min(box) >= 0
    assert parse_image_path(str(ImageBox(name, box))) == ImageBox(name, box)


@pytest.mark.parametrize("streaming", ["true", "false"])
def test_csv_boxes_support_train_and_eval(project, streaming):
    create_box_data_set(Path("set"))
    assert project.run_json("fcformer check set")["findings"] == []
    project.run_json(f"{TRAIN_COMMAND} --data set -o run --set streaming={streaming}")
    scores = project.run_json("fcformer eval run")
    assert scores["queries"] == len(find_data(Path("set")).query)
    assert "people_trained_on" not in scores


def test_unknown_identities_are_dropped_and_counted(tmp_path):
    save_images(tmp_path, [*format_names("{p}-{v}{s}.jpg"), "a.jpg", "b.jpg", "c.jpg"])
    save_csv(
        tmp_path / "a.csv",
        "path,identity",
        [*format_names("{p}-{v}{s}.jpg,{p}"), "a.jpg,unknown", "b.jpg,UNKNOWN", "c.jpg,NaN"],
    )
    report = fcformer.check(tmp_path)
    assert sum(map(len, report.splits.values())) == 48
    unknown_files = [tmp_path / f"{stem}.jpg" for stem in "abc"]
    assert skip_reasons.UNKNOWN_IDENTITY.describe(unknown_files) in report.text()


def test_every_image_is_used_or_reported(project, run):
    unused = ["P0/x.heic", "Q/y.HEIC", "P1/00_mask.png", "P2/masks/00.png", "loose.jpg", "-1/a.jpg", "images/a.jpg"]
    save_images("set", [*format_names("P{p}/{v}{s}.jpg"), "P0/a.avif", "P0/b.jfif", *unused])
    for name in ("P1/00_mask.png", "P2/masks/00.png"):
        Image.new("L", (16, 32)).save(Path("set", name))
    summary = project.run_json("fcformer check set")
    assert sum(split["crops"] for split in summary["splits"].values()) == 50
    assert sorted(summary["passed_over"]) == sorted(str(Path("set", name)) for name in unused)
    assert summary["unreadable"] == []
    for command in (
        f"{TRAIN_COMMAND} --data set",
        f"fcformer eval {run} --data set",
        f"fcformer embed {run} set",
        "fcformer-oia apply set out",
    ):
        assert f"{skip_reasons.UNSUPPORTED_FORMAT.description} (2)" in project.run_command(command).stderr


def test_embed_error_has_index_of_empty_crop(run):
    frame = np.zeros((100, 100, 3), np.uint8)
    with pytest.raises(InputError, match=r"^Image 1 .*height 80\D+width 0\b.*clip"):
        fcformer.load(run).embed([frame[10:90, 20:60], frame[10:90, -5:30]])


@pytest.fixture
def renamed_crops(project):
    """Save three training identities as PNG files under new names, together with the five test identities."""
    data = find_data()
    crops = data.train.take(np.arange(18)) + data.query + data.gallery
    for number, (path, identity, camera) in enumerate(zip(crops.paths, crops.ids, crops.cameras, strict=True)):
        Path(f"other/test/x{identity}/cam{camera}").mkdir(parents=True, exist_ok=True)
        Image.open(path).save(f"other/test/x{identity}/cam{camera}/{number}.png")


def test_eval_detects_leaked_identities_from_model_file(project, run, renamed_crops):
    shutil.copy(run / "model.safetensors", ".")
    assert project.run_json("fcformer eval model.safetensors --data other")["people_trained_on"] == 3
    result = project.run_command("fcformer stress model.safetensors --data other --by coverage")
    assert LEAK_WARNING.format(people_trained_on=3) in result.stderr
    assert "people_trained_on" not in project.run_json("fcformer eval model.safetensors")


def test_fine_tuned_model_keeps_base_training_identities(project, run, renamed_crops):
    save_images("set", format_names("P{p}/{v}{s}.jpg"))
    project.run_json(f"{TRAIN_COMMAND} --from {run} --data set -o tuned")
    assert project.run_json("fcformer eval tuned --data other")["people_trained_on"] == 3


def test_calibrate_excludes_training_identities(project, run, renamed_crops):
    pairs = project.run_json(f"fcformer calibrate {run} --data other --fmr 0.2 -o c.json")["pairs"]["clean"]
    assert pairs["stranger_pairs"] == 15 * 12


def test_eval_and_stress_warn_once_of_same_camera_matches(project, run):
    save_images("set", format_names("P{p}/{v}{s}.jpg"))
    for command in (f"eval {run}", f"stress {run} --against {run} --by kind --queries 4"):
        result = project.run_command(f"fcformer {command} --data set")
        assert "same-camera" in result.stdout
        assert result.output.count("query's own camera") == 1
    output = project.run_command(f"fcformer eval {run}").output
    assert "same-camera" not in output
    assert "own camera" not in output
