import base64
import io
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image, ImageDraw

import oia
from fcformer_io import InputError
from oia.commands import apply as apply_module

HEIGHT, WIDTH = 240, 320
BOXES = [(40, 40, 90, 200), (200, 50, 260, 210)]
IMAGE_COUNT = 4


@pytest.fixture
def apply(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda **options: oia.apply("set", "out", library, **{"coverage": (0.3, 0.6)} | options)


def write_file(path, content):
    Path("set", path).parent.mkdir(parents=True, exist_ok=True)
    Path("set", path).write_text(content if isinstance(content, str) else json.dumps(content))


def write_images(directory):
    Path("set", directory).mkdir(parents=True, exist_ok=True)
    for index in range(IMAGE_COUNT):
        pixels = np.random.default_rng(index).integers(60, 200, (HEIGHT, WIDTH, 3), np.uint8)
        Image.fromarray(pixels).save(f"set/{directory}/{index}.jpg")


def write_yolo(image_directory, label_directory):
    write_images(image_directory)
    rows = [
        f"0 {(a + c) / 2 / WIDTH} {(b + d) / 2 / HEIGHT} {(c - a) / WIDTH} {(d - b) / HEIGHT}" for a, b, c, d in BOXES
    ]
    for index in range(IMAGE_COUNT):
        write_file(f"{label_directory}/{index}.txt", "\n".join(rows))


def write_coco(extra_fields, image_fields=None, boxes=BOXES):
    write_images("images")
    images = [{"id": index, "file_name": f"{index}.jpg", "video_id": 7 + index} for index in range(IMAGE_COUNT)]
    rows = [
        {"id": 2 * index + offset, "image_id": index, "category_id": 1, "bbox": [a, b, c - a, d - b]}
        | extra_fields(index, offset)
        for index in range(IMAGE_COUNT)
        for offset, (a, b, c, d) in enumerate(boxes)
    ]
    categories = [{"id": 1, "name": "walker"}, {"id": 2, "name": "car", "instance_count": 0}]
    images = [image | (image_fields(image["id"]) if image_fields else {}) for image in images]
    write_file("a.json", {"images": images, "annotations": rows, "categories": categories})
    return len(rows)


def write_voc():
    write_images("JPEGImages")
    objects = [
        f"<object><name>{name}</name><pose>Left</pose><occluded>0</occluded><difficult>1</difficult>"
        f"<bndbox><xmin>{a}</xmin><ymin>{b}</ymin><xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>"
        for name, (a, b, c, d) in zip(("walker", "car"), BOXES, strict=True)
    ]
    for index in range(IMAGE_COUNT):
        write_file(
            f"Annotations/{index}.xml", f"<annotation><!--kept--><owner>Zoë</owner>{''.join(objects)}</annotation>"
        )


def read_occlusion(manifest, index):
    (row,) = [row for row in manifest.images if Path(row.path).stem == str(index)]
    return np.asarray(Image.open(Path("out", row.mask))) >= 128


def create_mask(box):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    return mask


def get_box(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def encode_png(mask):
    stream = io.BytesIO()
    Image.fromarray(mask.astype(np.uint8)).save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()


def test_voc_boxes_flags_and_class_lists_follow_the_pixels(apply):
    write_voc()
    write_file("ImageSets/Main/train.txt", "0\n1\n2\n")
    write_file("ImageSets/Main/val.txt", "3\n")
    write_file("ImageSets/Main/car_train.txt", "0 -1\n1 -1\n2  0\n9 -1\n")
    manifest = apply(classes=["car"], subjects=["walker"], held_out=False)
    assert manifest.splits == {"train": 3, "val": 1}
    assert Path("out/ImageSets/Main/car_train.txt").read_text() == "0  1\n1  1\n2  1\n9 -1\n"
    for index in range(IMAGE_COUNT):
        text = Path(f"out/Annotations/{index}.xml").read_text()
        assert "<!--kept--><owner>Zoë</owner>" in text
        subject, _, added = ElementTree.fromstring(text).findall("object")
        occlusion = read_occlusion(manifest, index)
        assert [int(edge.text) for edge in subject.find("bndbox")] == get_box(create_mask(BOXES[0]) & ~occlusion)
        assert [child.text for child in subject][:4] == ["walker", "Left", "1", "1"]
        assert [child.text for child in added][:4] == ["car", "Unspecified", "0", "0"]
        assert [int(edge.text) for edge in added.find("bndbox")] == pytest.approx(get_box(occlusion), abs=1)


def test_object_in_voc_and_darknet_files_is_one_subject(apply):
    write_voc()
    write_yolo("JPEGImages", "labels")
    write_file("voc.names", "walker\ncar\n")
    for file in Path("set/labels").iterdir():
        file.write_text(file.read_text().replace("\n0", "\n1"))
    manifest = apply(classes=["car"])
    assert max(len(row.pastes) for row in manifest.images) == 2
    for index in range(IMAGE_COUNT):
        boxes = [
            [int(edge.text) for edge in box] for box in ElementTree.parse(f"out/Annotations/{index}.xml").iter("bndbox")
        ]
        rows = np.loadtxt(f"out/labels/{index}.txt")[:, 1:] * (WIDTH, HEIGHT, WIDTH, HEIGHT)
        np.testing.assert_allclose(
            np.hstack([rows[:, :2] - rows[:, 2:] / 2, rows[:, :2] + rows[:, 2:] / 2]), boxes, atol=1.01
        )


@pytest.mark.parametrize("shape_type", ["rectangle", "polygon", "mask"])
def test_labelme_shapes_and_embedded_image_follow_the_pixels(apply, shape_type, monkeypatch):
    monkeypatch.setattr(apply_module, "_MULTIPROCESSING_MIN_BYTES", 0 if shape_type == "mask" else 2**30)
    write_images(".")
    left, top, right, bottom = BOXES[0]
    geometry = {
        "rectangle": {"points": [[left, top], [right, bottom]]},
        "polygon": {"points": [[left, top], [right, top], [right, bottom], [left, bottom]]},
        "mask": {"points": [[left, top], [right - 1, bottom - 1]], "mask": encode_png(np.ones((160, 50)))},
    }
    shape = {"label": "car", "shape_type": shape_type, "flags": {"occluded": False}, "description": "red"}
    point = {"label": "corner", "shape_type": "point", "points": [[3.5, 4]]}
    for index in range(IMAGE_COUNT):
        image = {
            "imagePath": f"{index}.jpg",
            "imageData": base64.b64encode(Path(f"set/{index}.jpg").read_bytes()).decode(),
        }
        write_file(f"{index}.json", {"site": "north", "shapes": [point, shape | geometry[shape_type]], **image})
    manifest = apply(classes=["car"])
    for index in range(IMAGE_COUNT):
        document = json.loads(Path(f"out/{index}.json").read_text())
        assert document["site"] == "north"
        assert document["shapes"][0] == point
        assert base64.b64decode(document["imageData"]) == Path(f"out/{index}.jpg").read_bytes()
        pieces = [item for item in document["shapes"][1:] if item["description"] == "red"]
        added = document["shapes"][1 + len(pieces) :]
        assert {(item["label"], item["description"], item["flags"]["occluded"]) for item in added} == {
            ("car", "", False)
        }
        assert {item["shape_type"] for item in added} == {"rectangle" if shape_type == "rectangle" else "polygon"}
        assert all(item["flags"] == {"occluded": True} for item in pieces)
        assert len(pieces) == 1 or {item["group_id"] for item in pieces} == {1}
        expected = create_mask(BOXES[0]) & ~read_occlusion(manifest, index)
        box = get_box(expected)
        if shape_type == "rectangle":
            assert np.ravel(pieces[0]["points"]).tolist() == box
        elif shape_type == "mask":
            assert pieces[0]["points"] == [box[:2], [box[2] - 1, box[3] - 1]]
            actual = np.asarray(Image.open(io.BytesIO(base64.b64decode(pieces[0]["mask"]))))
            assert np.array_equal(actual, expected[box[1] : box[3], box[0] : box[2]])
        else:
            canvas = Image.new("1", (WIDTH, HEIGHT))
            for item in pieces:
                ImageDraw.Draw(canvas).polygon(np.ravel(item["points"]).tolist(), 1)
            assert np.count_nonzero(np.asarray(canvas) != expected) < 0.12 * expected.sum()


@pytest.mark.parametrize(
    ("mode", "values", "options", "expected"),
    [
        ("L", (3, 7), {}, 255),
        ("P", (1, 2), {}, 255),
        ("L", (3, 7), {"ignore": 0, "subjects": [7]}, 0),
        ("L", (255, 255), {}, 0),
        ("L", (1, 1), {}, 0),
        ("L", (128, 255), {}, 0),
        ("1", (1, 1), {}, 0),
        ("I;16", (1000, 1001), {}, 0),
        ("RGB", ((200, 0, 0), (0, 90, 0)), {}, 0),
    ],
)
def test_label_map_gets_a_value_that_is_no_class(apply, mode, values, options, expected):
    write_images("images")
    label_map = Image.new(mode, (WIDTH, HEIGHT))
    if mode == "P":
        label_map.putpalette([0, 0, 0, 200, 0, 0, 0, 200, 0])
    for value, box in zip(values, BOXES, strict=True):
        ImageDraw.Draw(label_map).rectangle(box, value)
    Path("set/labels").mkdir()
    for index in range(IMAGE_COUNT):
        label_map.save(f"set/labels/{index}_mask.png")
    manifest = apply(**options)
    assert {paste.subject for row in manifest.images for paste in row.pastes} == {"7" if options else "foreground"}
    for index in range(IMAGE_COUNT):
        actual = Image.open(f"out/labels/{index}_mask.png")
        occlusion = read_occlusion(manifest, index)
        assert actual.mode == mode
        assert (np.asarray(actual)[occlusion] == expected).all()
        assert np.array_equal(np.asarray(actual)[~occlusion], np.asarray(label_map)[~occlusion])


def test_added_coco_annotation_has_every_field_and_a_true_value(apply):
    def create_fields(index, offset):
        attributes = {"occluded": False, "color": "red", "track_id": offset}
        fields = {"track_id": 40 + offset, "video_id": 7 + index, "bbox_mode": 1, "visibility": 0.5, "conf": 0.6}
        return fields | {"attributes": attributes, "name": "walker"} | ({"note": "rare"} if index == 3 else {})

    count = write_coco(create_fields)
    apply(classes=["car"])
    rows = json.loads(Path("out/a.json").read_text())["annotations"]
    added = rows[count:]
    assert len({row["id"] for row in rows}) == len(rows) > count
    assert sorted(row["track_id"] for row in added) == list(range(42, 42 + len(added)))
    for row in added:
        assert row.keys() == rows[count - 1].keys()
        assert (row["video_id"], row["bbox_mode"], row["conf"], row["name"]) == (7 + row["image_id"], 1, 1, "car")
        assert (row["attributes"]["color"], row["note"]) == ("", "")
        assert row["attributes"]["track_id"] > 1
    assert rows[0]["attributes"] == {"occluded": True, "color": "red", "track_id": 0}
    assert 0.2 <= rows[0]["visibility"] <= 0.37


def test_added_coco_annotation_takes_size_fields_from_box_or_image(apply):
    count = write_coco(lambda *_: {"height": 160, "width": WIDTH}, lambda _: {"height": HEIGHT, "width": WIDTH})
    apply(classes=["car"])
    added = json.loads(Path("out/a.json").read_text())["annotations"][count:]
    assert added
    assert [(row["height"], row["width"]) for row in added] == [(row["bbox"][3], WIDTH) for row in added]


@pytest.mark.parametrize(
    ("field", "value"), [("inmodal_seg", [[40, 40, 90, 40, 90, 200]]), ("foot_kpts", [50, 190, 2])]
)
def test_coco_annotation_with_unsupported_geometry_stops_the_copy(apply, field, value):
    write_coco(lambda *_: {field: value})
    with pytest.raises(InputError, match=rf"a\.json.*{field}"):
        apply()


def test_lvis_image_fields_agree_with_added_annotations(apply):
    count = write_coco(
        lambda *_: {}, lambda index: {"neg_category_ids": [2, 5][index % 2 :], "not_exhaustive_category_ids": []}
    )
    apply(classes=["car"])
    document = json.loads(Path("out/a.json").read_text())
    assert [image["neg_category_ids"] for image in document["images"]] == [[5]] * IMAGE_COUNT
    assert [image["not_exhaustive_category_ids"] for image in document["images"]] == [[], [2], [], [2]]
    assert document["categories"][1]["instance_count"] == len(document["annotations"]) - count


def test_added_objects_have_400_visible_pixels(apply):
    count = write_coco(lambda *_: {"area": 1}, boxes=[(20 + 50 * step, 90, 35 + 50 * step, 120) for step in range(6)])
    apply(classes=["car"], coverage=(0.05, 0.7))
    assert min(row["area"] for row in json.loads(Path("out/a.json").read_text())["annotations"][count:]) >= 400


def test_roboflow_darknet_names_label_pasted_objects(apply):
    write_yolo("train", "train")
    write_file("train/_darknet.labels", "walker\ncar")
    apply(classes=["car"])
    assert set(np.loadtxt("out/train/0.txt")[len(BOXES) :, 0]) == {1}


def test_class_of_which_only_a_subclass_is_labeled_is_not_pasted(apply):
    write_yolo("images", "labels")
    write_file("data.yaml", "names: [walker, taxi]")
    with pytest.raises(InputError, match=r"\bcar\b.*`classes`"):
        apply(classes=["car"])
    assert {paste.category for row in apply(classes=["car", "chair"]).images for paste in row.pastes} == {"chair"}


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("gt/gt.txt", "1,1,40,40,50,160,1,1,1"),
        ("label_2/0.txt", "Car 0.00 0 -1.57 40.0 40.0 90.0 200.0 1.5 1.6 3.8 0.5 1.7 20.1 -1.5"),
        ("images/1.pts", "version: 1\n{\n40.5 60\n70 80\n}"),
        ("images/2.jpg.json", {"objects": [{"points": {"exterior": [[1, 2]]}}]}),
        ("annotations.xml", '<annotations><image name="0.jpg"><box xtl="1"/></image></annotations>'),
        ("panoptic.json", {"images": [], "annotations": [{"segments_info": [{"category_id": 1}]}]}),
        ("results.json", [{"image_id": 0, "category_id": 1, "bbox": [1, 2, 30, 40]}]),
        ("boxes.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\nimages/0.jpg,320,240,car,40,40,90,200"),
        ("boxes.tsv", "image_id\tlabel\tx\ty\tw\th\n0\tcar\t40\t40\t50\t160"),
        ("images/3.json", {"regions": [{"tag": "car", "left": 0.1, "top": 0.2, "width": 0.3, "height": 0.4}]}),
        ("images/3.yaml", "objects:\n  - bbox: [40, 40, 50, 160]"),
        ("Annotation/0.txt", 'Bounding box for object 1 "walker" (Xmin, Ymin) - (Xmax, Ymax) : (40, 40) - (90, 200)'),
        ("list.txt", "images/0.jpg 40,40,90,200,0"),
        ("depth/3.npz", "binary"),
        ("train.tfrecord-00000-of-00010", "binary"),
        ("train_lmdb/data.mdb", "binary"),
    ],
)
def test_unsupported_label_file_stops_the_copy_until_excluded(apply, path, content):
    write_images("images")
    write_file(path, content)
    with pytest.raises(InputError, match=f"{path}.*COCO.*`exclude`"):
        apply()
    assert not Path("out").exists()
    assert apply(exclude=Path(path).name).excluded == [path]
    assert not Path("out", path).exists()


@pytest.mark.parametrize("path", ["masks/0.jpg", "masks/0_mask.gif", "masks/first.png"])
def test_label_map_that_cannot_be_rewritten_stops_the_copy(apply, path):
    write_images("images")
    Path("set", path).parent.mkdir()
    Image.fromarray(create_mask(BOXES[0])).convert("L").save(f"set/{path}")
    with pytest.raises(InputError, match=f"{path}.*COCO.*`exclude`"):
        apply()


def test_camvid_color_map_is_rewritten(apply):
    write_images("images")
    label_map = Image.new("RGB", (WIDTH, HEIGHT))
    ImageDraw.Draw(label_map).rectangle(BOXES[0], (64, 64, 0))
    Path("set/LabeledApproved_full").mkdir()
    label_map.save("set/LabeledApproved_full/0_L.png")
    occlusion = read_occlusion(apply(), 0)
    assert occlusion.any()
    assert np.array_equal(Image.open("out/LabeledApproved_full/0_L.png"), np.where(occlusion[..., None], 0, label_map))


def test_depth_map_of_annotated_image_stops_the_copy(apply):
    write_coco(lambda *_: {})
    Path("set/depth").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 5000, (HEIGHT, WIDTH), np.uint16)).save("set/depth/0.png")
    with pytest.raises(InputError, match=r"depth/0\.png.*COCO.*`exclude`"):
        apply()


def test_files_that_describe_whole_images_are_copied(apply):
    write_images("images")
    files = {
        "images/0.txt": "2 cars and 3 bicycles on route 66 in 1999",
        "images/1.json": {"caption": "a box of points", "width": 320},
        "captions.json": [{"file_name": "0.jpg", "caption": "Box of donuts on a table", "width": 320}],
        "run/results.csv": "epoch,time,loss,precision,recall,lr\n1,20.5,1.1,0.5,0.4,0.01",
        "cameras.csv": "camera,x,y\nnorth,1.5,20",
        "attributes.txt": "0.jpg 1 -1 1 1 -1",
        "other.json": [{"file": "elsewhere.jpg", "bbox": [1, 2, 3, 4]}],
    }
    for path, content in files.items():
        write_file(path, content)
    assert sorted(apply().copied) == sorted(files)


def test_re_id_protocol_files_are_copied(project):
    query = min(Path("data/people/query").iterdir())
    files = {
        "exp/train_id.txt": "1,2,4,5,7,8,11,12",
        "gt_index.txt": "1 2 3 44 55\n4 5 6 7",
        f"gt_query/{query.stem}_good.mat": "indices",
        "origins.csv": f"name,take,shot,clip,time\n{query.name},12,4500,33,10.5",
    }
    for path, content in files.items():
        Path("data/people", path).parent.mkdir(exist_ok=True)
        Path("data/people", path).write_text(content)
    assert set(oia.apply("data/people", "out", queries_only=True).copied) > files.keys()
    Path("data/people/poses.csv").write_text(f"name,nose_x,nose_y,hip_x,hip_y\n{query.name},30,12,31,70")
    with pytest.raises(InputError, match=r"poses\.csv"):
        oia.apply("data/people", "other", queries_only=True)


def test_ultralytics_caches_are_left_out(apply):
    write_yolo("images", "labels")
    np.save("set/images/0.npy", np.asarray(Image.open("set/images/0.jpg")))
    write_file("labels.cache", "labels")
    assert apply().excluded == ["images/0.npy", "labels.cache"]
    assert not [*Path("out").rglob("*.npy"), *Path("out").rglob("*.cache")]


def test_splits_limit_the_pastes_and_are_reported(project):
    for split in ("train", "valid"):
        write_yolo(f"{split}/images", f"{split}/labels")
    write_file("valid/images/0.mat", "labels")
    assert ": train (4), val (4)." in project.run_command("fcformer-oia apply set all --exclude *.mat").stdout
    Path("set/valid/images/0.mat").unlink()
    assert project.run_json("fcformer-oia apply set out --splits train")["splits"] == {"train": 4}
    for file in Path("set/valid").glob("*/*"):
        assert Path("out", *file.parts[1:]).read_bytes() == file.read_bytes()
    assert re.search("'test'.*train, val", project.expect_error("fcformer-oia apply set other --splits test"))
    assert re.search("--exclude.*'nothing'", project.expect_error("fcformer-oia apply set other --exclude nothing"))


def test_subjects_that_unnamed_classes_cannot_match_are_rejected(apply):
    write_yolo("images", "labels")
    with pytest.raises(InputError, match=r"'person'.*: 0"):
        apply(subjects=["person"])
    assert len(apply(subjects=[0]).images) == IMAGE_COUNT


def test_scenes_in_identity_layout_are_not_treated_as_crops(apply):
    label_map = Image.new("L", (640, 480))
    ImageDraw.Draw(label_map).rectangle(BOXES[0], 7)
    for directory in ("train/aachen", "train/bonn", "val/celle", "val/dessau"):
        name = f"{directory}/{Path(directory).name}_0"
        for kind in ("leftImg8bit", "gtFine"):
            Path("set", kind, directory).mkdir(parents=True)
        Image.new("RGB", label_map.size, "gray").save(f"set/leftImg8bit/{name}_leftImg8bit.jpg")
        label_map.save(f"set/gtFine/{name}_gtFine_labelIds.png")
    for subjects, expected in ((None, "foreground"), ([7], "7")):
        manifest = apply(subjects=subjects, force=True)
        assert {paste.subject for row in manifest.images for paste in row.pastes} == {expected}
    write_file("bounding_boxes.txt", "1 60.0 27.0 325.0 304.0")
    with pytest.raises(InputError, match="bounding_boxes"):
        apply(force=True)


def test_re_id_crop_with_a_label_map_is_one_subject(project):
    Path("data/people/masks/query").mkdir(parents=True)
    queries = sorted(Path("data/people/query").iterdir())
    for query in queries:
        Image.new("L", Image.open(query).size, 4).save(f"data/people/masks/query/{query.stem}.png")
    manifest = oia.apply("data/people", "out", queries_only=True)
    assert manifest.splits == {"query": len(queries)}
    for row in manifest.images:
        assert row.pastes[0].subject is None
        is_occluded = np.asarray(Image.open(Path("out", row.mask))) >= 128
        actual = Image.open(f"out/masks/query/{Path(row.path).stem}.png")
        assert np.array_equal(actual, np.where(is_occluded, 255, 4))
    assert oia.apply("data/people", "all").splits.keys() == {"train", "query", "gallery"}
