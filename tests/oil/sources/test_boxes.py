import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.boxes import (
    ColorSegmenter,
    create_background,
    draw_pedestrian,
    draw_rectangle,
    render_parallel_tracks,
    save_boxes,
    save_tracks,
    save_video,
)
from support.fitted_detector import save_figures

import oia
import oil
from fcformer_io import InputError, errors
from oil import _build
from oil.sources.custom_classes import infer_class
from oil.sources.mining import miner
from oil.sources.mining.detector import Detection
from oil.sources.mining.segmenter import Segmenter

ANNOTATION_FORMATS = ["coco", "coco rectangles", "labelme", "voc", "yolo", "labelimg"]


@pytest.fixture
def sam(monkeypatch, cache):
    model = ColorSegmenter()
    monkeypatch.setattr(Segmenter, "_model", model)
    monkeypatch.setattr(_build, "require", lambda *_: None)
    return model


@pytest.fixture
def build(sam, tmp_path):
    """Return a function that calls `oil.build` with the fake segmenter."""
    return lambda *sources, **options: oil.build(sources, tmp_path / "a.oil", segment=True, force=True, **options)


def get_object_cutouts(built):
    return [cutout for cutout in built.library if not built.library.classes[cutout.category].surface]


def create_pedestrian_scenes(count):
    scenes = [create_background() for _ in range(count)]
    return [(scene, [("person", draw_pedestrian(scene, 100, 80, seed))]) for seed, scene in enumerate(scenes)]


def is_clean_figure(cutout):
    solid = cutout.rgba[cutout.rgba[..., 3] > 200][:, :3]
    return (np.ptp(solid, axis=1) > 60).mean() > 0.95 and 90 < len(cutout.rgba) < 115


@pytest.mark.parametrize("annotation_format", ANNOTATION_FORMATS)
def test_box_formats_yield_identical_cutouts(build, tmp_path, annotation_format):
    expected = {
        cutout.id
        for cutout in get_object_cutouts(build(save_boxes(tmp_path / "first", "coco", create_pedestrian_scenes(5))))
    }
    cutouts = get_object_cutouts(build(save_boxes(tmp_path / "second", annotation_format, create_pedestrian_scenes(5))))
    assert {cutout.id for cutout in cutouts} == expected
    assert len(cutouts) == 5
    assert all(map(is_clean_figure, cutouts))


@pytest.mark.parametrize("annotation_format", ANNOTATION_FORMATS)
def test_boxes_require_segment(tmp_path, annotation_format):
    with pytest.raises(InputError, match="`segment=True`"):
        oil.build(save_boxes(tmp_path / "set", annotation_format, create_pedestrian_scenes(1)), tmp_path / "a.oil")


def test_missing_segment_extra_error_names_install_command(project, monkeypatch):
    monkeypatch.setattr(errors.importlib.util, "find_spec", lambda name: None)
    for arguments in ("--coco coco --segment", "--mine coco --detector detr"):
        assert 'pip install ".[segment]"' in project.expect_error(f"fcformer-oil build {arguments} --force")


def test_segmenter_runs_once_and_only_on_selected_candidates(build, sam, tmp_path):
    scenes = create_pedestrian_scenes(40)
    scenes[0][1].append(("person", (300, 100, 10, 25)))
    source = save_boxes(tmp_path / "set", "coco", scenes)
    first = build(source, size=3, classes=["person"]).library.path.read_bytes()
    assert len(sam.canvases) == 16
    assert build(source, size=3, classes=["person"]).library.path.read_bytes() == first
    assert len(sam.canvases) == 16


def test_interrupted_segmentation_resumes_from_cache(build, sam, tmp_path, monkeypatch):
    source = save_boxes(tmp_path / "set", "coco", create_pedestrian_scenes(6))

    def segment_until_interrupt(*arguments):
        if len(sam.canvases) == 4:
            raise KeyboardInterrupt
        return ColorSegmenter.segment(sam, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(sam, "segment", segment_until_interrupt)
        with pytest.raises(KeyboardInterrupt):
            build(source)
    assert len(get_object_cutouts(build(source))) == 6
    assert len(sam.canvases) == 6


@pytest.mark.parametrize("annotation_format", ANNOTATION_FORMATS[:1] + ANNOTATION_FORMATS[2:])
@pytest.mark.parametrize(
    ("box", "reason"),
    [
        ((300, 100, 0, 90), "with a bad box"),
        ((900, 100, 50, 120), "with a bad box"),
        ((300, 100, float("nan"), 90), "with a bad box"),
        ((300, 100, 50, 120), "with a mask that does not fit its box"),
    ],
)
def test_build_skips_and_reports_invalid_box(build, tmp_path, annotation_format, box, reason):
    scenes = create_pedestrian_scenes(5)
    scenes[2][1].append(("person", box))
    built = build(save_boxes(tmp_path / "set", annotation_format, scenes))
    assert len(get_object_cutouts(built)) == 5
    assert built.losses.dropped == {reason: 1}
    assert ["scene2.png" in problem for problem in built.losses.problems] == [True]


def test_box_in_stored_orientation_yields_upright_cutout(build, tmp_path):
    scene = create_background()
    left, top, width, height = draw_pedestrian(scene, 100, 80, 0)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(scene)).save(tmp_path / "a.png", exif=exif)
    stored = [[top, scene.shape[1] - left - width], [top + height, scene.shape[1] - left]]
    shapes = [{"label": "person", "shape_type": "rectangle", "points": stored}]
    content = {"shapes": shapes, "imagePath": "a.png", "imageHeight": scene.shape[1], "imageWidth": scene.shape[0]}
    (tmp_path / "a.json").write_text(json.dumps(content))
    (cutout,) = get_object_cutouts(build(tmp_path / "a.json"))
    assert is_clean_figure(cutout)


def save_site(directory, annotation_format="labelme"):
    """Write one scene with boxes of three user-defined labels, in `annotation_format`."""
    scene = create_background()
    boxes = [
        ("Post", draw_rectangle(scene, (40, 0, 12, 250), (30, 60, 220))),
        ("exit_sign", draw_rectangle(scene, (100, 30, 40, 36), (20, 200, 60))),
        ("counter", draw_rectangle(scene, (180, 200, 236, 70), (200, 120, 20))),
    ]
    scene[100:130, 40:52] = 128  # a gap in which the post has the background's color
    return save_boxes(directory, annotation_format, [(scene, boxes)])


@pytest.mark.parametrize("annotation_format", ANNOTATION_FORMATS)
def test_custom_labels_become_classes_that_occlude_can_paste(project, sam, annotation_format):
    save_site(Path("site"), annotation_format)
    result = project.run_command("fcformer-oil build --coco site --coco coco --segment --size 40 --force")
    assert "'Post' 3.2 m tall, on the ground; 'exit_sign' 0.7 m across, 1.8 to 2.4 m up" in result.stderr
    library = oil.Library.open()
    site_cutouts = [cutout for cutout in library if cutout.source == "scene0.png"]
    assert {"Post", "exit_sign", "counter"} <= {cutout.category for cutout in site_cutouts if not cutout.held_out}
    assert next(cutout for cutout in site_cutouts if cutout.category == "Post").rgba[..., 3].max(axis=1).min() > 0
    for name in ("Post", "exit_sign", "counter"):
        assert oia.Occlude(library, p=1, seed=0, classes=[name])(np.zeros((128, 64, 3), np.uint8)).any()


def test_public_dataset_labels_become_classes_only_if_requested(build, tmp_path):
    source = save_site(tmp_path / "site", "coco")
    content = json.loads((source / "boxes.json").read_text())
    content["categories"] += [{"id": number, "name": f"thing {number}"} for number in range(40)]
    (source / "boxes.json").write_text(json.dumps(content))
    built = build(source)
    assert built.new_classes == []
    assert built.other_labels == {"Post": 1, "exit_sign": 1}
    assert build(source, classes=["exit sign"]).library.summary()["classes"] == {"exit_sign": 1}
    with pytest.raises(InputError, match="'kyte'"):
        build(source, classes=["kyte"])


@pytest.mark.parametrize(
    ("label", "aspect", "prior", "size"),
    [
        ("LampPost", 20, "strong", 3.2),
        ("sign post", 8, "strong", 3.2),
        ("parking signs", 1, "weak", 0.7),
        ("sign", 4, "strong", 2.2),
        ("reception counter", 0.4, "strong", 1.1),
        ("柱", 30, "strong", 3.2),
        ("thing", 1, "strong", 1.1),
    ],
)
def test_infer_class_uses_label_or_aspect(label, aspect, prior, size):
    inferred = infer_class(label, aspect)
    assert (inferred.prior, inferred.size) == (prior, size)


@pytest.mark.parametrize("option", ["coco", "mine"])
def test_reid_crops_need_no_detector_and_keep_identity(sam, tmp_path, option):
    train = [f"{identity:04d}_c{camera}_f00{identity}{camera}.jpg" for identity in (1, 2, 3) for camera in (1, 2)]
    save_figures(tmp_path / "set/bounding_box_train", train)
    save_figures(tmp_path / "set/query", ["0100_c1_f001.jpg"], seed=50)
    save_figures(tmp_path / "set/bounding_box_test", ["0100_c2_f002.jpg"], seed=60)
    library = oil.build(output=tmp_path / "a.oil", segment=True, keep_all=True, **{option: tmp_path / "set"}).library
    assert sorted(cutout.source for cutout in library) == train
    assert all(cutout.person == cutout.source[3] and is_clean_figure(cutout) for cutout in library)
    with pytest.raises(InputError, match=r"set.query .*leak"):
        oil.build(output=tmp_path / "b.oil", segment=True, **{option: tmp_path / "set/query"})


@pytest.fixture(scope="module")
def sequence(tmp_path_factory):
    frames, rows = render_parallel_tracks()
    return save_video(tmp_path_factory.mktemp("film") / "gate.avi", frames), frames, rows


@pytest.mark.parametrize("relative_path", ["", "gate.avi", "gate.txt"])
def test_track_yields_one_cutout_from_few_frames(build, sam, sequence, tmp_path, relative_path):
    video, _, rows = sequence
    shutil.copy(video, save_tracks(tmp_path / "set/gate.txt", rows).parent)
    cutouts = get_object_cutouts(build(tmp_path / "set" / relative_path))
    assert sorted(int(np.median(cutout.rgba[..., :3], axis=(0, 1)).argmax()) for cutout in cutouts) == [0, 1, 2]
    assert all(is_clean_figure(cutout) and cutout.source.startswith("gate.avi frame ") for cutout in cutouts)
    assert len(sam.canvases) <= 9


@pytest.mark.parametrize("first_frame", [0, 1])
def test_frame_directory_tracks_are_filtered_by_class_and_flag(build, sequence, tmp_path, first_frame):
    _, frames, rows = sequence
    (tmp_path / "set/a/img1").mkdir(parents=True)
    for number, frame in enumerate(frames[:6], start=first_frame):
        Image.fromarray(frame).save(tmp_path / f"set/a/img1/{number:06d}.png", compress_level=1)
    # Track 2 has the ignore flag, and track 3 has the reflection class.
    row_suffixes = {1: (1, 1, 1), 2: (0, 1, 1), 3: (1, 12, 1)}
    rows = [(frame - 1 + first_frame, track, *box, *row_suffixes[track]) for frame, track, *box in rows[:18]]
    save_tracks(tmp_path / "set/a/gt/gt.txt", rows, "")
    (cutout,) = get_object_cutouts(build(tmp_path / "set"))
    assert is_clean_figure(cutout)


def test_truncated_video_yields_cutouts_from_remaining_frames(build, sequence, tmp_path):
    video, _, rows = sequence
    save_tracks(tmp_path / "set/gate.txt", [*rows, (500, 1, 10, 10, 50, 100), (2, 9, 900, 10, 50, 100)])
    (tmp_path / "set/gate.avi").write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    built = build(tmp_path / "set")
    assert len(get_object_cutouts(built)) == 3
    assert built.losses.dropped["with a bad box"] == 1
    assert built.losses.dropped["past a video's end"] > 30
    assert any("it has 1" in problem and "gate.avi" in problem for problem in built.losses.problems)


def test_build_combines_boxes_and_tracks_and_reports_untracked_video(build, sequence, tmp_path):
    video, _, rows = sequence
    site = save_site(tmp_path / "set")
    save_tracks(site / "gate.txt", rows)
    shutil.copy(video, site)
    shutil.copy(video, site / "yard.avi")
    built = build(site)
    assert Counter(cutout.category for cutout in get_object_cutouts(built)) == {
        "pedestrian": 3,
        "Post": 1,
        "exit_sign": 1,
    }
    assert ["yard.avi" in problem for problem in built.losses.problems] == [True]


def test_custom_track_labels_become_classes_despite_equal_track_ids(build, sequence, tmp_path):
    video, _, rows = sequence
    save_tracks(tmp_path / "set/gt/gt.txt", [(frame, 1, *box, 1, track, 1) for frame, track, *box in rows], "")
    (tmp_path / "set/gt/labels.txt").write_text("vehicle\noccluder\ntripod\n")
    shutil.copy(video, tmp_path / "set")
    assert sorted(cutout.category for cutout in get_object_cutouts(build(tmp_path / "set"))) == [
        "occluder",
        "tripod",
        "vehicle",
    ]


def test_yolo_box_height_of_1_is_not_a_track_id(build, tmp_path):
    scene = create_background()
    site = save_boxes(
        tmp_path / "set", "labelimg", [(scene, [("post", draw_rectangle(scene, (40, 0, 12, 288), (30, 60, 220)))])]
    )
    (site / "scene0.txt").write_text((site / "scene0.txt").read_text().replace(" 1.0", " 1"))
    assert build(site).new_classes == ["post"]


def test_choices_may_name_unselected_custom_class(build, tmp_path):
    site = save_site(tmp_path / "set")
    choices = {cutout.id: {"keep": True, "category": cutout.category} for cutout in build(site).library}
    (tmp_path / "choices.json").write_text(json.dumps({"format_version": 1, "choices": choices}))
    built = build(site, classes=["post"], choices=tmp_path / "choices.json")
    assert built.library.summary()["classes"] == {"Post": 1}


def test_boxes_on_reid_dataset_exclude_test_identities(build, tmp_path):
    splits = {"bounding_box_train": "0001_c1_f01", "query": "0100_c1_f01", "bounding_box_test": "0100_c2_f02"}
    edges = "<xmin>10</xmin><ymin>8</ymin><xmax>54</xmax><ymax>120</ymax>"
    for seed, (split, name) in enumerate(splits.items()):
        save_figures(tmp_path / "set" / split, [f"{name}.jpg"], seed=seed)
        xml = f"<annotation><object><name>person</name><bndbox>{edges}</bndbox></object></annotation>"
        (tmp_path / "set" / split / f"{name}.xml").write_text(xml)
    assert [(cutout.source, cutout.person) for cutout in build(tmp_path / "set").library] == [("0001_c1_f01.jpg", "1")]
    with pytest.raises(InputError, match="test split"):
        build(tmp_path / "set/query")


def test_build_reports_undecodable_video(build, sequence, tmp_path):
    video, _, rows = sequence
    save_tracks(tmp_path / "set/broken.txt", rows)
    (tmp_path / "set/broken.mp4").write_bytes(b"not a video" * 100)
    with pytest.raises(InputError, match=r"broken\.mp4.*H\.264"):
        build(tmp_path / "set")
    shutil.copy(video, save_tracks(tmp_path / "set/gate.txt", rows).parent)
    built = build(tmp_path / "set")
    assert len(get_object_cutouts(built)) == 3
    assert ["broken.mp4" in problem for problem in built.losses.problems] == [True]


def test_mining_samples_video_frames_and_deduplicates_static_object(sam, tmp_path, monkeypatch):
    frames = [create_background() for _ in range(40)]
    for number, frame in enumerate(frames):
        left, top, width, height = draw_pedestrian(frame, 100, 80, 0)
        frame[top : top + 50, left : left + width, 0] -= np.uint8(number)  # a gradual lighting change
    corners = np.divide((left, top, left + width, top + height), frames[0].shape[1::-1] * 2)
    detected_images = []

    class BoxDetector:
        cache_key = "boxes"
        device = torch.device("cpu")
        labels = ("person",)
        shorter_side = max_longer_side = 416

        def detect(self, images):
            detected_images.extend(images)
            return [[Detection("person", 0.9, None, tuple(corners))] for _ in images]

    monkeypatch.setattr(miner, "_load_detector", lambda settings: BoxDetector())
    save_video(tmp_path / "site/gate.avi", frames)
    (tmp_path / "site/broken.mp4").write_bytes(b"not a video")
    built = oil.build(output=tmp_path / "a.oil", mine=tmp_path / "site", mining=oil.Mining(detector="detr"))
    assert len(detected_images) == 4
    assert [is_clean_figure(cutout) for cutout in get_object_cutouts(built)] == [True]
    assert built.losses.dropped == {"duplicates": 3, "unusable videos": 1}
