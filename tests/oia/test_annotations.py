import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

import oia
from fcformer_io.annotations.instance import encode_raw
from oia.annotations.class_mapping import map_classes
from oia.annotations.contours import extract_polygons
from oil.classes import ClassTable
from oil.masks import decode_mask, encode_mask
from oil.region import Region

HEIGHT, WIDTH = 240, 320
NAMES = ["walker", "car", "wall", "pillar"]
CORNERS = [(40, 40), (140, 60), (240, 30)]


def create_polygon(left, top):
    return np.add([(20, 0), (45, 30), (40, 130), (20, 140), (0, 130), (0, 30)], (left, top))


def create_keypoints(left, top):
    return [(left + 20, top + 10 + 20 * step, 2 if step else 0) for step in range(6)]


def write_images(directory, count=4):
    Path(directory).mkdir(parents=True)
    for index in range(count):
        pixels = np.random.default_rng(index).integers(90, 110, (HEIGHT, WIDTH, 3), np.uint8)
        Image.fromarray(pixels).save(f"{directory}/{index}.png")


def write_coco(file, kind):
    rows = []
    for image in range(3):
        for left, top in CORNERS:
            polygons = [create_polygon(left, top).ravel().tolist()]
            mask = expand_region(decode_mask(encode_raw(polygons), HEIGHT, WIDTH))
            row = {"id": 10 + len(rows), "image_id": image, "category_id": 5, "bbox": [left, top, 45, 140]}
            row |= {"area": int(mask.sum()), "iscrowd": 0, "note": "kept"}
            shapes = {
                "polygons": {"segmentation": polygons},
                "rle": {"segmentation": {"size": [HEIGHT, WIDTH], "counts": encode_mask(mask).counts}},
                "keypoints": {"keypoints": np.ravel(create_keypoints(left, top)).tolist(), "num_keypoints": 5},
            }
            rows.append(row | shapes.get(kind, {}))
    images = [{"id": index, "file_name": f"{index}.png", "height": HEIGHT, "width": WIDTH} for index in range(4)]
    names = NAMES[:1] if kind == "keypoints" else NAMES
    categories = [{"id": index, "name": name} for index, name in enumerate(names, start=5)]
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(
        json.dumps({"info": {"by": "us"}, "images": images, "annotations": rows, "categories": categories})
    )


def write_yolo(task, split="train"):
    def normalize(points):
        return (np.reshape(points, (-1, 2)) / (WIDTH, HEIGHT)).ravel().tolist()

    lines = []
    for left, top in CORNERS:
        box = normalize([left + 22.5, top + 70, 45, 140])
        numbers = {
            "boxes": box,
            "polygons": normalize(create_polygon(left, top)),
            "rotated": normalize(np.add([(10, 0), (50, 4), (40, 104), (0, 100)], (left, top))),
            "poses": box
            + [value for x, y, flag in create_keypoints(left, top) for value in (*normalize([x, y]), flag)],
        }
        lines.append(" ".join(map(str, [0, *numbers[task]])))
    write_images(f"set/images/{split}")
    Path(f"set/labels/{split}").mkdir(parents=True)
    for index in range(3):
        Path(f"set/labels/{split}/{index}.txt").write_text("\n".join(lines))
    settings = {"train": "images/train", "val": "images/val", "names": NAMES}
    Path("set/data.yaml").write_text(json.dumps(settings | ({"kpt_shape": [6, 3]} if task == "poses" else {})))


def expand_region(region):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[region.window] = region.mask
    return mask


def read_occlusion(image):
    return np.asarray(Image.open(f"out/masks/{image}")) >= 128


def compute_bbox(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]


def is_equal_except_at_edges(actual, expected):
    kernel = np.ones((3, 3), np.uint8)
    return not (
        (actual != expected) & (cv2.morphologyEx(expected.astype(np.uint8), cv2.MORPH_GRADIENT, kernel) == 0)
    ).any()


@pytest.fixture
def coco_file(project):
    write_images("set/train")
    write_coco("set/annotations/instances_train.json", "polygons")
    return Path("set/annotations/instances_train.json")


@pytest.mark.parametrize("kind", ["polygons", "rle", "boxes"])
def test_coco_labels_match_occluded_pixels(project, coco_file, kind):
    write_coco(coco_file, kind)
    result = project.run_command("fcformer-oia apply set out")
    before = COCO(coco_file)
    after = COCO("out/annotations/instances_train.json")
    assert ": car, pillar." in result.stderr
    assert after.dataset["info"] == {"by": "us"}
    assert list(after.anns)[:9] == list(before.anns)
    assert len(after.anns) == len(after.dataset["annotations"]) > 9
    assert Path("out/train/3.png").read_bytes() == Path("set/train/3.png").read_bytes()
    for annotation_id, row in after.anns.items():
        occlusion = read_occlusion(f"train/{row['image_id']}.png")
        if annotation_id not in before.anns:
            assert row["category_id"] in (6, 7, 8)
            assert ("segmentation" in row) == (kind != "boxes")
            assert kind == "boxes" or occlusion[after.annToMask(row) > 0].mean() > 0.95
            continue
        left, top, width, height = before.anns[annotation_id]["bbox"]
        amodal_mask = expand_region(Region(np.ones((height, width)), top, left))
        visible = (amodal_mask if kind == "boxes" else before.annToMask(before.anns[annotation_id])) & ~occlusion
        assert row["note"] == "kept"
        assert 0.3 <= row["area"] / before.anns[annotation_id]["area"] < 1
        assert row["bbox"] == pytest.approx(compute_bbox(visible), abs=2)
        if kind != "boxes":
            assert row["area"] == pytest.approx(visible.sum())
            assert type(row["segmentation"]) is type(before.anns[annotation_id]["segmentation"])
            assert is_equal_except_at_edges(after.annToMask(row), visible)


def test_coco_instance_and_keypoint_files_agree(project, coco_file):
    write_coco("set/annotations/person_keypoints_train.json", "keypoints")
    Path("set/annotations/captions_train.json").write_text('{"images": [], "annotations": [{"caption": "a"}]}')
    assert len(oia.apply("set", "out").images[0].pastes) == 3
    instances = COCO("out/annotations/instances_train.json").anns
    poses = COCO("out/annotations/person_keypoints_train.json").anns
    flags = []
    for annotation_id, row in poses.items():
        points = np.reshape(row["keypoints"], (-1, 3))
        occlusion = read_occlusion(f"train/{row['image_id']}.png")[points[:, 1], points[:, 0]]
        assert row["bbox"] == instances[annotation_id]["bbox"]
        assert points[:, 2].tolist() == [0, *np.where(occlusion, 1, 2)[1:]]
        flags += points[:, 2].tolist()
    assert len(poses) == 9
    assert set(flags) == {0, 1, 2}


@pytest.mark.parametrize("task", ["boxes", "polygons", "rotated", "poses"])
def test_yolo_labels_match_occluded_pixels(project, task):
    write_yolo(task)
    write_yolo(task, "val")
    rows = oia.apply("set", "out").images
    assert {(row.path.split("/")[1], row.held_out) for row in rows} == {("train", False), ("val", True)}
    assert len(rows) == 6
    added = []
    for index in range(3):
        source_rows = Path(f"set/labels/train/{index}.txt").read_text().splitlines()
        output_rows = Path(f"out/labels/train/{index}.txt").read_text().splitlines()
        occlusion = read_occlusion(f"images/train/{index}.png")
        added += [line.split()[0] for line in output_rows[3:]]
        assert occlusion.any()
        assert task == "polygons" or {len(line.split()) for line in output_rows} == {len(source_rows[0].split())}
        for line, (left, top) in zip(output_rows, CORNERS, strict=False):
            numbers = np.array(line.split()[1:], float)
            if task == "polygons":
                points = (numbers.reshape(-1, 2) * (WIDTH, HEIGHT)).ravel().tolist()
                masks = [[points], [create_polygon(left, top).ravel().tolist()]]
                actual, amodal_mask = (expand_region(decode_mask(encode_raw(mask), HEIGHT, WIDTH)) for mask in masks)
                assert is_equal_except_at_edges(actual, amodal_mask & ~occlusion)
            elif task == "rotated":
                sides = np.diff(numbers.reshape(4, 2) * (WIDTH, HEIGHT), axis=0)
                assert sides[0, 1] / sides[0, 0] == pytest.approx(0.1, abs=1e-3)
            else:
                x, y, width, height = numbers[:4] * (WIDTH, HEIGHT, WIDTH, HEIGHT)
                visible = expand_region(Region(np.ones((140, 45)), top, left)) & ~occlusion
                assert [x - width / 2, y - height / 2, width, height] == pytest.approx(compute_bbox(visible), abs=0.01)
            if task == "poses":
                assert numbers[6::3].tolist() == [
                    flag and 2 - occlusion[y, x] for x, y, flag in create_keypoints(left, top)
                ]
    assert {"1", "2", "3"} >= set(added) != set()


def test_apply_honors_subjects_amodal_and_p(project, coco_file):
    assert "--subjects ['Car']" in project.expect_error("fcformer-oia apply set none --subjects Car")
    assert project.run_json("fcformer-oia apply set never -p 0")["occluded"] == 0
    assert Path("never/annotations/instances_train.json").read_bytes() == coco_file.read_bytes()
    assert project.run_json("fcformer-oia apply set out --subjects walker=1.2 --amodal")["occluded"] == 3
    assert (
        COCO("out/annotations/instances_train.json").dataset["annotations"][:9]
        == COCO(coco_file).dataset["annotations"]
    )
    assert "walker" in project.expect_error("fcformer-oia apply set typo --subjects walkr")
    assert project.run_json("fcformer-oia apply set out --force")["occluded"] == 3


def test_validation_file_name_selects_held_out_cutouts(project):
    write_images("set/val2017")
    write_coco("set/annotations/instances_val2017.json", "boxes")
    assert {row.held_out for row in oia.apply("set", "out").images} == {True}


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        (lambda text: text[:-40].encode(), "not a COCO annotation file"),
        (lambda text: text.encode("utf-16"), "UTF-8"),
        (lambda text: text.replace(f'"height": {HEIGHT}', '"height": 480').encode(), "has it as 320 x 480"),
        (lambda text: text.replace('"note"', '"keypoints": [1, 2], "note"').encode(), "keypoints of annotation 10"),
        (lambda text: text.replace("45, 140]", "0.1, 0.6]").replace("segmentation", "other").encode(), "in pixels"),
    ],
)
def test_invalid_coco_file_is_rejected(project, coco_file, corrupt, expected):
    coco_file.write_bytes(corrupt(coco_file.read_text()))
    assert expected in project.expect_error("fcformer-oia apply set out")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("0 100 80 40 90", "normalized to [0, 1]"),
        ("0 .5 .5 .1 .1 .9 17", "normalized to [0, 1]"),
        ("0 0,5 0,5 0,1 0,1", "numbers"),
    ],
)
def test_invalid_yolo_row_is_rejected(project, line, expected):
    write_yolo("boxes")
    Path("set/labels/train/1.txt").write_text(line)
    message = project.expect_error("fcformer-oia apply set out")
    assert expected in message
    assert "1.txt" in message


def test_yolo_background_images_are_not_occluded(project):
    write_yolo("boxes")
    for file in Path("set/labels/train").iterdir():
        file.write_text("")
    assert not oia.apply("set", "out").images


def test_yolo_poses_without_kpt_shape_are_rejected(project):
    write_yolo("poses")
    Path("set/data.yaml").unlink()
    assert "kpt_shape" in project.expect_error("fcformer-oia apply set out")


def test_image_with_ambiguous_exif_orientation_is_copied(project, coco_file):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open("set/train/0.png").copy().save("set/train/0.png", exif=exif)
    assert "set/train/0.png" in project.run_command("fcformer-oia apply set out").stderr
    assert Path("out/train/0.png").read_bytes() == Path("set/train/0.png").read_bytes()


def test_unannotated_scene_logs_warning(project):
    Path("set").mkdir()
    Image.new("RGB", (640, 480)).save("set/a.png")
    Path("set/a.txt").write_text("a caption of five whole words")
    assert "set/a.png" in project.run_command("fcformer-oia apply set out").stderr
    assert "--annotations" in project.run_command("fcformer-oia preview set/a.png").stderr
    assert "--annotations" not in project.run_command("fcformer-oia preview img.jpg").stderr


def test_preview_draws_labels_before_and_after(project, coco_file):
    project.run_json(f"fcformer-oia preview set/train/0.png --annotations {coco_file} --count 1")
    sheet = np.asarray(Image.open("preview.png"))
    before, after = ({*map(tuple, half.reshape(-1, 3).tolist())} for half in np.array_split(sheet, 2, axis=1))
    assert (40, 220, 90) in before - after
    assert (255, 210, 0) in after - before
    assert "img.jpg" in project.expect_error("fcformer-oia preview img.jpg --annotations set")


@given(st.integers(0, 999), st.integers(3, 12))
def test_extracted_polygons_reproduce_mask_with_holes(seed, cells):
    coarse = np.random.default_rng(seed).random((cells, cells), np.float32)
    coarse[0, 0] = 1
    region = Region((cv2.resize(coarse, (90, 120)) > 0.45).view(np.uint8), 20, 30)
    polygons = [points.ravel().tolist() for points in extract_polygons(region)]
    actual = expand_region(decode_mask(encode_raw(polygons), HEIGHT, WIDTH))
    assert is_equal_except_at_edges(actual, expand_region(region))
    assert actual.sum() == pytest.approx(float(region.mask.sum()), rel=0.03)


@pytest.mark.parametrize(
    ("names", "category_ids", "ambiguous"),
    [
        (["man", "woman", "taxi", "Cars", "car", "bike", "dog"], {"car": 3, "bicycle": 5}, {"pedestrian"}),
        (["people", "pedestrian", "Motorbike"], {"pedestrian": 1, "motorcycle": 2}, set()),
        (["person", "taxi", "stop sign", "diningtable"], {"pedestrian": 0}, {"car", "road sign", "table"}),
        (["woman", "garbage_truck", "traffic sign"], {"road sign": 2}, {"pedestrian", "truck"}),
    ],
)
def test_class_is_labeled_only_under_its_name_or_a_synonym(names, category_ids, ambiguous):
    assert map_classes(dict(enumerate(names)), ClassTable())[1:] == (category_ids, ambiguous)


@pytest.mark.real
@pytest.mark.parametrize(
    "name", ["cvat", "datumaro-rle", "label-studio", "labelme", "lvis-v0.5", "roboflow-polygons-rle", "yolo-seg"]
)
def test_real_exports_are_rewritten(coco_sample, real_library, tmp_path, name):
    source = shutil.copytree(coco_sample.parent / "coco-dialects" / name, tmp_path / "set")
    rows = oia.apply(source, tmp_path / "out", real_library, held_out=False).images
    labels = [file.relative_to(source) for file in source.rglob("*") if file.suffix in (".json", ".txt")]
    assert rows[0].pastes[0].subject
    assert any((source / file).read_bytes() != (tmp_path / "out" / file).read_bytes() for file in labels)
