import base64
import io
import json
import shutil
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import oil
from fcformer_io import InputError
from fcformer_io.images import apply_orientation
from oil.candidates import Rejections
from oil.classes import ClassTable
from oil.masks import encode_mask
from oil.source import Source
from oil.source_images import decode_upright_mask
from oil.sources.annotated import find_json_files, read_annotated

ANNOTATIONS = Path("coco/annotations/instances.json")
BUILD = "fcformer-oil build --coco coco -o new.oil --force"
TRIANGLE = [[20, 10], [90, 10], [20, 60]]
CIRCLE = {"label": "kite", "points": [[80, 50], [80, 80]], "shape_type": "circle"}
RECTANGLE = {"label": "kite", "points": [[20, 10], [90, 60]], "shape_type": "rectangle"}

# (counts of occluder classes, number of masks, total mask area), from the README of the coco-dialects directory.
DIALECTS = {
    "roboflow-polygons-rle": ({"pedestrian": 2}, 2, 105_164),
    "roboflow-box-polygons": ({"car": 2}, 2, 449_590),
    "cvat": ({"bicycle": 4, "motorcycle": 1, "pedestrian": 1}, 6, 67_622),
    "label-studio": ({"chair": 2, "table": 1}, 4, 271_774),
    "panoptic-as-detection": ({"pedestrian": 13, "truck": 2}, 32, 223_211),
    "lvis-v0.5": ({"truck": 1, "umbrella": 2}, 25, 99_556),
    "labelme": ({"car": 1, "pedestrian": 2}, 7, 167_603),
    "results-list": ({"backpack": 2, "handbag": 3, "pedestrian": 10, "truck": 3}, 28, 47_269),
    "yolo-seg": ({"chair": 1, "table": 1}, 9, 272_354),
    "datumaro-rle": ({"motorcycle": 1, "road sign": 1}, 2, 31_889),
}


def update_annotations(change):
    content = json.loads(ANNOTATIONS.read_text())
    change(content)
    ANNOTATIONS.write_text(json.dumps(content))


def draw_red_triangle():
    rgb = cv2.fillPoly(np.full((100, 160, 3), (0, 200, 0), np.uint8), [np.array(TRIANGLE)], (220, 0, 0))
    return rgb, (rgb[..., 0] > 0).astype(np.uint8)


def assert_builds_triangles(path, count=1, **options):
    """Build from `path`, and assert that there are `count` upright red triangles, right angle at the top left."""
    library = oil.build(path, Path(path).absolute().parent / "out.oil", keep_all=True, force=True, **options).library
    assert len(library) == count
    for cutout in library:
        assert cutout.rgba.shape[:2] == pytest.approx((48, 67), abs=4)
        assert cutout.rgba[8, 8, 3] == 255
        assert cutout.rgba[-8, -8, 3] == 0
        assert cutout.rgba[..., 0].mean() > 190


def write_coco(directory, name, mask):
    rle = encode_mask(mask)
    content = {
        "images": [{"id": 1, "file_name": name, "height": mask.shape[0], "width": mask.shape[1]}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": {"size": rle.size, "counts": rle.counts}}],
        "categories": [{"id": 1, "name": "kite"}],
    }
    (directory / "a.json").write_text(json.dumps(content))
    return directory / "a.json"


@pytest.mark.real
@pytest.mark.parametrize("name", DIALECTS)
def test_real_dialects_match_reference_counts_and_areas(coco_sample, tmp_path, name):
    directory = coco_sample.parent / "coco-dialects" / name
    classes, count, area = DIALECTS[name]
    class_counts = oil.build(directory, tmp_path / "a.oil", keep_all=True).library.summary()["classes"]
    assert {
        category: kept_count for category, kept_count in class_counts.items() if not oil.CLASSES[category].surface
    } == classes
    source = Source(name, ClassTable(), Rejections())
    read_annotated(source, directory, find_json_files(directory), None)
    images = {candidate.image for candidate in source.candidates}
    areas = [
        int(decode_upright_mask(image, annotation).mask.sum()) for image in images for annotation in image.annotations
    ]
    assert len(areas) == count
    assert sum(areas) == area


@pytest.mark.real
@pytest.mark.parametrize("name", sorted(set(DIALECTS) - {"roboflow-box-polygons"}))
def test_real_dialects_yield_training_cutouts_by_default(coco_sample, tmp_path, name):
    library = oil.build(coco_sample.parent / "coco-dialects" / name, tmp_path / "a.oil").library
    assert any(not entry.held_out and not oil.CLASSES[entry.category].surface for entry in library.entries)


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("roboflow-bbox-only", "has no masks.*`segment=True`"),
        ("roboflow-box-polygons", "plain rectangles.*`segment=True`"),
        ("sa1b-layout", "names no classes.*`mine`"),
    ],
)
def test_build_rejects_real_dialects_without_masks_or_classes(coco_sample, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        oil.build(coco_sample.parent / "coco-dialects" / name, tmp_path / "a.oil")


@pytest.mark.parametrize(
    ("annotated_path", "actual_path"),
    [
        ("C:\\Users\\Zoë\\export\\a.png", "images/a.png"),
        ("/home/someone/set/cam 1/a.png", "cam 1/a.png"),
        ("../../a.png", "JPEGImages/batch/a.png"),
        ("/data/local-files/?d=set/my%20photo.png", "pictures/my photo.png"),
        ("https://example.org/set/a.png?signature=1/2", "a.png"),
        ("/data/local-files/?d=a.png", "a.png"),
        ("Cafe\u0301.PNG", "café.png"),
    ],
)
def test_build_resolves_exported_image_paths(tmp_path, annotated_path, actual_path):
    rgb, mask = draw_red_triangle()
    (tmp_path / actual_path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rgb).save(tmp_path / actual_path)
    assert_builds_triangles(write_coco(tmp_path, annotated_path, mask))


def test_build_ignores_same_image_name_in_other_split(project):
    Path("coco/other").mkdir()
    shutil.move("coco/images/scene0000.jpg", "coco/other")
    assert project.run_json(BUILD)["problems"] == ["Cannot find scene0000.jpg."]
    shutil.copytree(Path("coco/images").rename("coco/first"), "coco/second")
    assert project.run_json(BUILD)["count"] == 3  # only the image whose name is unique


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("is_annotated_as_stored", [False, True])
def test_exif_rotated_image_yields_upright_cutout(tmp_path, orientation, is_annotated_as_stored):
    rgb, mask = draw_red_triangle()
    inverse = {6: 8, 8: 6}.get(orientation, orientation)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(apply_orientation(rgb, inverse)).save(tmp_path / "a.jpg", exif=exif, quality=98)
    with Image.open(tmp_path / "a.jpg") as stored:
        np.testing.assert_array_equal(apply_orientation(np.array(stored), orientation), ImageOps.exif_transpose(stored))
    assert_builds_triangles(
        write_coco(tmp_path, "a.jpg", apply_orientation(mask, inverse) if is_annotated_as_stored else mask)
    )


@pytest.mark.parametrize(("mode", "image_format"), [("CMYK", "JPEG"), ("P", "PNG"), ("RGBA", "WEBP"), ("RGB", "TIFF")])
def test_build_reads_color_modes_and_misnamed_images(tmp_path, mode, image_format):
    rgb, mask = draw_red_triangle()
    Image.fromarray(rgb).convert(mode).save(tmp_path / "a.jpg", image_format)
    assert_builds_triangles(write_coco(tmp_path, "a.jpg", mask))


def test_build_reads_grayscale_image(tmp_path):
    _, mask = draw_red_triangle()
    Image.fromarray(mask * 220).save(tmp_path / "a.png")
    assert_builds_triangles(write_coco(tmp_path, "a.png", mask))


def encode_png_base64(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()


def write_labelme(directory, shapes):
    """Write a labelme file with an embedded image, and a blank image of the same name in a subdirectory."""
    rgb, _ = draw_red_triangle()
    image = {"imagePath": "..\\gone.png", "imageData": encode_png_base64(rgb), "imageHeight": 100, "imageWidth": 160}
    (directory / "other day").mkdir(parents=True)
    Image.new("RGB", (160, 100)).save(directory / "other day" / "gone.png")
    (directory / "a.json").write_text(json.dumps({"shapes": shapes, **image}))
    return directory


def test_labelme_polygon_groups_and_masks_yield_cutouts(tmp_path):
    _, mask = draw_red_triangle()
    halves = [[[20, 10], [55, 10], [55, 35], [20, 60]], [[55, 10], [90, 10], [55, 35]]]
    shapes = [{"label": "Kites", "points": half, "group_id": 3, "shape_type": "polygon"} for half in halves]
    mask_shape = RECTANGLE | {"shape_type": "mask", "mask": encode_png_base64(mask[10:61, 20:91])}
    assert_builds_triangles(write_labelme(tmp_path / "set", [*shapes, mask_shape, RECTANGLE]), count=2)


def test_labelme_circle_yields_cutout(tmp_path):
    library = oil.build(write_labelme(tmp_path / "set", [CIRCLE]), tmp_path / "a.oil", keep_all=True).library
    assert library[0].rgba.shape[:2] == pytest.approx((58, 58), abs=2)


def test_build_reports_invalid_json_among_labelme_files(tmp_path):
    directory = write_labelme(tmp_path / "set", [CIRCLE])
    (directory / "broken.json").write_text("{")
    assert "broken.json" in str(oil.build(directory, tmp_path / "a.oil", keep_all=True).losses.problems)


def test_labelme_rectangles_require_segment(tmp_path):
    with pytest.raises(InputError, match="`segment=True`"):
        oil.build(write_labelme(tmp_path / "set", [RECTANGLE]), tmp_path / "a.oil")


@pytest.fixture
def yolo(tmp_path):
    """Return a YOLO data set of two splits. Each has one image with a kite polygon, a kite box and a dog polygon."""
    root = tmp_path / "set"
    for split in ("train", "valid"):
        for subdirectory in ("images", "labels"):
            (root / split / subdirectory).mkdir(parents=True)
        Image.fromarray(draw_red_triangle()[0]).save(root / split / "images" / "a.png")
        points = " ".join(map(str, (np.array(TRIANGLE) / (160, 100)).ravel()))
        (root / split / "labels" / "a.txt").write_text(
            f"1 {points}\r\n\r\n1 0.5 0.5 0.1 0.1\r\n0 {points}", "utf-8-sig"
        )
    (root / "data.yaml").write_text("names: [dog, kite]")
    return root


@pytest.mark.parametrize("names", ["names: [dog, kite]", "names:\r\n  0: dog\r\n  1: Kite\r\n"])
@pytest.mark.parametrize("relative_path", ["", "data.yaml"])
def test_yolo_is_read_from_directory_or_config_file(yolo, names, relative_path):
    (yolo / "data.yaml").write_text(names)
    assert_builds_triangles(yolo / relative_path, count=2)


def test_yolo_requires_class_names(yolo, tmp_path):
    (yolo / "data.yaml").unlink()
    with pytest.raises(InputError, match=r"`names` in .*data\.yaml"):
        oil.build(yolo, tmp_path / "a.oil")


def test_yolo_ignores_same_image_name_in_other_split(yolo):
    (yolo / "train" / "images" / "a.png").unlink()
    assert_builds_triangles(yolo, count=1)


def test_yolo_keypoints_are_not_parsed_as_polygons(yolo, tmp_path):
    (yolo / "data.yaml").write_text("kpt_shape: [1, 2]\nnames: [dog, kite]")
    for file in yolo.rglob("a.txt"):
        file.write_text("1 0.5 0.5 0.4 0.4 0.6 0.4")
    with pytest.raises(InputError, match="`segment=True`"):
        oil.build(yolo, tmp_path / "a.oil")


@pytest.mark.parametrize("row_suffix", ["0.91", "0.91 1", "0.91 7", "1", "12"])
def test_yolo_confidence_and_track_id_are_not_parsed_as_vertices(tmp_path, row_suffix):
    for subdirectory in ("images", "labels"):
        (tmp_path / "set" / subdirectory).mkdir(parents=True)
    Image.fromarray(draw_red_triangle()[0]).save(tmp_path / "set/images/a.png")
    points = " ".join(map(str, (np.array(TRIANGLE) / (160, 100)).ravel()))
    (tmp_path / "set/labels/a.txt").write_text(f"0 {points} {row_suffix}\n0 0.5 0.5 0.3 0.4 {row_suffix}\n")
    (tmp_path / "set/data.yaml").write_text("names: [car]" + "\nsave_conf: true" * (row_suffix == "0.91 1"))
    assert_builds_triangles(tmp_path / "set")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("annotations.xml", "<annotations><image><polygon/></image></annotations>", "CVAT's XML.*COCO 1.0"),
        ("a.json", '[{"id": 1, "annotations": [{"result": [{"from_name": "label"}]}]}]', "Label Studio.* as COCO"),
        ("a.json", '{"a.jpg1": {"regions": [{"shape_attributes": {}}]}}', "VGG Image Annotator"),
        ("a.json", '{"objects": [{"classTitle": "car"}]}', "Supervisely"),
        ("a.zip", "PK\x03\x04", "an archive.* Unpack"),
    ],
)
@pytest.mark.parametrize("is_directory", [False, True])
def test_unsupported_format_error_names_tool_and_export_format(tmp_path, name, content, message, is_directory):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        oil.build(tmp_path if is_directory else tmp_path / name, tmp_path / "a.oil")


@pytest.mark.parametrize("keep_all", [False, True])
def test_keep_all_is_not_suggested_for_crowds_and_invalid_masks(project, keep_all):
    def corrupt_annotations(content):
        for index, annotation in enumerate(content["annotations"]):
            annotation |= {"iscrowd": 1} if index else {"segmentation": {"size": [240, 480], "counts": "b'Xa7'"}}

    update_annotations(corrupt_annotations)
    message = project.expect_error(BUILD + " --keep-all" * keep_all)
    assert "iscrowd" in message
    assert "--keep-all" not in message


def test_results_list_requires_coco_file_names_and_category_ids(tmp_path):
    rgb, _ = draw_red_triangle()
    file = tmp_path / "results.json"
    result = {"image_id": 7, "category_id": 38, "segmentation": [np.ravel(TRIANGLE).tolist()]}
    file.write_text(json.dumps([result]))
    Image.fromarray(rgb).save(tmp_path / "7.jpg", quality=98)
    with pytest.raises(InputError, match=r"results\.json.*000000000257\.jpg"):
        oil.build(file, tmp_path / "a.oil")
    (tmp_path / "7.jpg").rename(tmp_path / "000000000007.jpg")
    assert_builds_triangles(file, classes=["kite"])
    file.write_text(json.dumps([result, result | {"category_id": 0}]))
    with pytest.raises(InputError, match=r"results\.json.*category IDs"):
        oil.build(file, tmp_path / "a.oil")


def test_iscrowd_rejects_object_except_in_cvat_export(project):
    update_annotations(lambda content: content["annotations"][1].update(iscrowd=1))
    assert project.run_json(BUILD)["dropped"] == {"crowds": 1}
    update_annotations(lambda content: content.update(licenses=[{"name": "", "id": 0, "url": ""}]))
    assert project.run_json(BUILD)["count"] == 214


def test_coerced_json_types_yield_identical_cutouts(project, library):
    def convert_types(content):
        for image in content["images"]:
            image.update(
                id=str(image["id"]), height=None if image["id"] % 2 else 240.0, width=None if image["id"] % 2 else "480"
            )
        for index, annotation in enumerate(content["annotations"]):
            annotation.update(
                category_id=str(annotation["category_id"]), bbox=[None, [[1, 2, 3, 4]], [0, 0, 0, 0]][index % 3]
            )
            annotation["area"] = [annotation["area"]]
            if isinstance(annotation["segmentation"], list):
                annotation["segmentation"] = list(map(str, annotation["segmentation"][0]))

        content["images"][0].update(width="", height="nan")
        content["licenses"] = ["some"]

    update_annotations(convert_types)
    Path("coco/images/scene0003.jpg").rename("coco/images/SCENE0003.JPG")
    project.run_json(BUILD)
    assert {cutout.id for cutout in oil.Library.open("new.oil")} == {cutout.id for cutout in library}


def test_bbox_is_ignored_when_image_size_is_missing(project):
    def remove_image_size(content):
        content["images"][0].update(height=None, width=None)
        content["annotations"][0].update(bbox=[0, 0, 2, 2])

    update_annotations(remove_image_size)
    assert project.run_json(BUILD)["count"] == 214


def test_build_skips_and_reports_invalid_masks_and_image_sizes(project):
    zigzag = [[value for step in range(3000) for value in (900 * (step % 2), step % 200)]]
    bad = [[[1, 1, float("nan"), 5, 9, 9]], [[0, 0, 1e30, 0, 5, 5]], {"size": [240, 480], "counts": "\x7f0"}, zigzag]

    def corrupt_annotations(content):
        for annotation, segmentation in zip(content["annotations"][::3], bad, strict=False):
            annotation["segmentation"] = segmentation
        content["images"][5].update(height=10**9, width=10**9)
        content["images"][6].update(height=-240)

    update_annotations(corrupt_annotations)
    truncated = Path("coco/images/scene0007.jpg")
    truncated.write_bytes(truncated.read_bytes()[:3000])
    result = project.run_json(f"{BUILD} --keep-all")
    assert result["dropped"] == {"with a bad mask": 4, "with a bad photograph": 9}
    reported_counts = Counter(
        index for index in range(70) for problem in result["problems"] if f"scene{index:04d}" in problem
    )
    assert reported_counts == Counter([0, 1, 2, 3, 5, 6, 7])
    assert "80,000,000" in " ".join(result["problems"])


def test_build_rejects_annotation_file_above_size_limit(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(5 * 2**30)
    with pytest.raises(InputError, match="4 GiB"):
        oil.build(tmp_path / "huge.json", tmp_path / "a.oil")
    (tmp_path / "huge.json").unlink()


numbers = st.one_of(st.integers(-(2**70), 2**70), st.floats(), st.integers(0, 160))
arbitrary_values = st.recursive(
    numbers | st.none() | st.text("0oO_P1", max_size=9), lambda inner: st.lists(inner, max_size=8), max_leaves=20
)


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "segmentation": arbitrary_values
            | st.fixed_dictionaries({"size": st.just([100, 160]) | arbitrary_values, "counts": arbitrary_values}),
            "bbox": st.lists(numbers, min_size=4, max_size=4) | arbitrary_values,
            "area": numbers,
            "score": numbers,
        },
    ),
    st.booleans(),
)
def test_arbitrary_annotation_yields_library_or_input_error(tmp_path_factory, fields, keep_all):
    directory = tmp_path_factory.mktemp("junk")
    rgb, mask = draw_red_triangle()
    Image.fromarray(rgb).save(directory / "a.png")
    file = write_coco(directory, "a.png", mask)
    content = json.loads(file.read_text())
    content["annotations"].append(content["annotations"][0] | fields)
    file.write_text(json.dumps(content))
    try:
        result = oil.build(file, directory / "a.oil", keep_all=keep_all).library
    except InputError as error:
        result = str(error)
    if isinstance(result, str):
        assert str(file) in result
    else:
        assert all(0 <= cutout.quality <= 1 for cutout in result)
