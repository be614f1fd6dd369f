import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

import oil
from oil.masks import encode_mask

IMAGE_SHAPE = (300, 400)


def create_ellipse_mask(center=(200, 150), axes=(70, 90), size=IMAGE_SHAPE):
    return cv2.ellipse(np.zeros(size, np.uint8), center, axes, 0, 0, 360, 1, -1)


def create_box_mask(top, bottom, left, right):
    mask = np.zeros(IMAGE_SHAPE, np.uint8)
    mask[top:bottom, left:right] = 1
    return mask


def create_noise_image(seed, size=IMAGE_SHAPE):
    cells = np.random.default_rng(seed).integers(0, 256, (size[0] // 10 + 1, size[1] // 10 + 1, 3), np.uint8)
    return cells.repeat(10, axis=0).repeat(10, axis=1)[: size[0], : size[1]]


def write_source(directory, scenes):
    """Write a COCO dataset. Each of `scenes` is a pair of RGB pixels and a list of (class name, mask)."""
    directory.mkdir()
    content = {"images": [], "annotations": [], "categories": []}
    for index, (rgb, objects) in enumerate(scenes):
        Image.fromarray(rgb).save(directory / f"{directory.name}{index}.png", compress_level=1)
        content["images"].append({"id": index, "file_name": f"{directory.name}{index}.png"})
        for name, mask in objects:
            rle = {"size": mask.shape, "counts": encode_mask(mask).counts}
            content["annotations"].append({"image_id": index, "category_id": name, "segmentation": rle})
            content["categories"].append({"id": name, "name": name})
    (directory / "a.json").write_text(json.dumps(content))
    return directory


def create_valid_scenes(count, name="backpack", seed=100):
    return [(create_noise_image(seed + index), [(name, create_ellipse_mask())]) for index in range(count)]


def count_rejections(tmp_path, scene):
    result = oil.build(write_source(tmp_path / "set", [*create_valid_scenes(4), scene]), tmp_path / "a.oil")
    assert result.library.summary()["classes"]["backpack"] >= 4
    return dict(result.losses.dropped)


@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (create_ellipse_mask(axes=(18, 22)), "too small"),
        (create_ellipse_mask(center=(40, 150)), "cut by the frame"),
        (create_ellipse_mask() & ~create_box_mask(140, 150, 0, 400), "in fragments"),
        (create_ellipse_mask() & ~create_ellipse_mask(axes=(25, 25)), "full of holes"),
        (create_ellipse_mask() & ~create_box_mask(110, 190, 170, 400), "partly hidden"),
        (create_ellipse_mask(axes=(150, 30)), "the wrong shape for their class"),
        (create_box_mask(60, 240, 130, 270), "plain rectangles"),
    ],
)
def test_defective_mask_is_rejected_with_reason(tmp_path, mask, reason):
    assert count_rejections(tmp_path, (create_noise_image(0), [("backpack", mask)])) == {reason: 1}


@pytest.mark.parametrize(
    ("rgb", "reason"),
    [
        (create_noise_image(0), None),
        (cv2.normalize(cv2.GaussianBlur(create_noise_image(0), (0, 0), 9), None, 0, 255, cv2.NORM_MINMAX), "blurred"),
        (create_noise_image(0) // 16, "too dark or featureless"),
    ],
)
def test_defective_pixels_are_rejected_with_reason(tmp_path, rgb, reason):
    assert count_rejections(tmp_path, (rgb, [("backpack", create_ellipse_mask())])) == ({reason: 1} if reason else {})


def test_overlap_counts_covering_objects_but_not_supports(tmp_path):
    on_bed = [("backpack", create_ellipse_mask(axes=(40, 50))), ("bed", create_box_mask(0, 300, 0, 400))]
    under_cat = [("backpack", create_ellipse_mask()), ("cat", create_ellipse_mask(axes=(40, 40)))]
    scenes = [(create_noise_image(0), on_bed), (create_noise_image(1), under_cat), *create_valid_scenes(3)]
    result = oil.build(write_source(tmp_path / "set", scenes), tmp_path / "a.oil")
    assert {cutout.source for cutout in result.library} == {"set0.png", "set2.png", "set3.png", "set4.png"}
    assert result.losses.dropped == {"covered by other objects": 1}
    assert result.other_labels == {"bed": 1, "cat": 1}


def test_table_requires_legs_and_billboard_may_be_rectangular(tmp_path):
    table = create_box_mask(80, 130, 100, 300) | create_box_mask(70, 80, 160, 240)
    for left in (108, 155, 230, 277):
        table |= create_box_mask(130, 220, left, left + 15)
    objects = [
        ("dining table", table),
        ("dining table", create_ellipse_mask(axes=(110, 80))),
        ("billboard", create_box_mask(60, 200, 50, 350)),
    ]
    scenes = [(create_noise_image(index), [annotation]) for index, annotation in enumerate(objects)]
    result = oil.build(write_source(tmp_path / "set", scenes + create_valid_scenes(2)), tmp_path / "a.oil")
    assert [cutout.source for cutout in result.library if cutout.category == "table"] == ["set0.png", "set1.png"]
    assert result.losses.let_in == {"partly hidden": 1}
    assert result.library.summary()["classes"]["billboard"] == 1


def test_sources_use_separate_thresholds_and_are_interleaved(tmp_path):
    pedestrian_mask = create_ellipse_mask((32, 64), (20, 63), (128, 64))  # small, smooth, and touching the frame
    blurred_images = [
        cv2.normalize(cv2.GaussianBlur(create_noise_image(index, (128, 64)), (0, 0), 5), None, 0, 255, cv2.NORM_MINMAX)
        for index in range(6)
    ]
    crops = write_source(tmp_path / "crop", [(rgb, [("person", pedestrian_mask)]) for rgb in blurred_images])
    full_images = write_source(
        tmp_path / "photo",
        [(create_noise_image(index), [("person", create_ellipse_mask(axes=(50, 130)))]) for index in range(6)],
    )
    library = oil.build([full_images, crops], tmp_path / "a.oil", size=8).library
    assert sorted(cutout.source[:4] for cutout in library) == ["crop"] * 4 + ["phot"] * 4


@pytest.mark.parametrize(
    "transform",
    [
        lambda pixels: pixels[:, ::-1],
        lambda pixels: cv2.resize(pixels, None, fx=0.8, fy=0.8, interpolation=cv2.INTER_NEAREST_EXACT),
        lambda pixels: pixels if pixels.ndim == 2 else (pixels * 0.8).astype(np.uint8),
    ],
)
def test_near_duplicate_is_rejected(tmp_path, transform):
    assert count_rejections(
        tmp_path, (transform(create_noise_image(100)), [("backpack", transform(create_ellipse_mask()))])
    ) == {"duplicates": 1}


def test_object_with_two_masks_is_selected_once(tmp_path):
    objects = [("backpack", create_ellipse_mask()), ("handbag", create_ellipse_mask(axes=(68, 88)))]
    assert count_rejections(tmp_path, (create_noise_image(0), objects)) == {"duplicates": 1}


def test_largest_class_is_limited_to_its_best_cutouts(tmp_path):
    kites = [
        (create_noise_image(index), [("kite", create_ellipse_mask(axes=(30 + 2 * index, 30 + 2 * index)))])
        for index in range(20)
    ]
    source = write_source(tmp_path / "set", kites + create_valid_scenes(2) + create_valid_scenes(1, "handbag", 200))
    result = oil.build(source, tmp_path / "a.oil")
    assert [cutout.source for cutout in result.library if cutout.category == "kite"] == [
        f"set{index}.png" for index in range(19, 7, -1)
    ]
    assert result.short_classes == {"backpack": 2, "handbag": 1}
    assert result.losses.dropped == {"beyond their class's share": 8}


@example(size=1)
@example(size=80)
@given(st.integers(1, 80))
def test_selection_is_balanced_and_accounts_for_every_object(coco, tmp_path_factory, size):
    result = oil.build(coco, tmp_path_factory.mktemp("size") / "a.oil", size=size, classes=["car", "chair", "umbrella"])
    counts = result.library.summary()["classes"].values()
    assert sum(counts) == size
    assert sum(counts) + result.losses.dropped.total() == 90
    assert max(counts) - min(counts) <= 1


def create_notched_scene(seed, notch_left=170):
    return create_noise_image(seed), [("backpack", create_ellipse_mask() & ~create_box_mask(110, 190, notch_left, 400))]


def test_short_class_is_filled_with_best_fallbacks(tmp_path):
    truncated_and_notched = (
        create_noise_image(3),
        [("backpack", create_ellipse_mask(center=(40, 150)) & ~create_box_mask(110, 190, 20, 400))],
    )
    unusable = (create_noise_image(4), [("backpack", create_ellipse_mask(axes=(6, 7)))])
    scenes = [
        *create_valid_scenes(1),
        create_notched_scene(1),
        truncated_and_notched,
        unusable,
        create_notched_scene(2),
    ]
    result = oil.build(write_source(tmp_path / "set", scenes), tmp_path / "a.oil", classes=["backpack"])
    assert {cutout.source for cutout in result.library} == {"set0.png", "set1.png", "set4.png"}
    assert result.losses.let_in == {"partly hidden": 2}
    assert result.losses.dropped == {"cut by the frame": 1, "too small": 1}


def test_hand_picked_source_retains_usable_defective_objects(tmp_path):
    result = oil.build(
        write_source(tmp_path / "set", [create_notched_scene(seed) for seed in range(4)]), tmp_path / "a.oil"
    )
    assert result.library.summary()["classes"]["backpack"] == 4
    assert result.losses.let_in == {"partly hidden": 4}


@pytest.mark.parametrize(
    ("mask", "dropped"),
    [
        (create_ellipse_mask(center=(73, 150)), {}),
        (create_ellipse_mask(center=(45, 150)) & create_box_mask(0, 300, 3, 400), {"cut by the frame": 1}),
    ],
)
def test_only_straight_edge_near_border_is_truncation(tmp_path, mask, dropped):
    assert count_rejections(tmp_path, (create_noise_image(0), [("backpack", mask)])) == dropped


def test_user_selections_and_entire_classes_are_not_held_out(tmp_path, monkeypatch):
    monkeypatch.setattr("oil.library.HELD_OUT_FRACTION", 0.5)
    curated_source = write_source(tmp_path / "many", create_valid_scenes(12))
    hand_picked_source = write_source(tmp_path / "picked", create_valid_scenes(4, seed=300))
    library = oil.build([curated_source, hand_picked_source], tmp_path / "a.oil", classes=["backpack"]).library
    held_out = [cutout for cutout in library if cutout.held_out]
    assert {cutout.source[:4] for cutout in held_out} == {"many"}

    choices = {held_out[0].id: {"keep": True, "category": "backpack"}}
    (tmp_path / "choices.json").write_text(json.dumps({"format_version": 1, "choices": choices}))
    library = oil.build(
        [curated_source, hand_picked_source],
        tmp_path / "b.oil",
        classes=["backpack"],
        choices=tmp_path / "choices.json",
    ).library
    assert {cutout.id for cutout in library if cutout.held_out} == {cutout.id for cutout in held_out[1:]}

    monkeypatch.setattr("oil.library.HELD_OUT_FRACTION", 1)
    assert not any(cutout.held_out for cutout in oil.build(curated_source, tmp_path / "c.oil").library)


def test_keep_all_curates_public_dataset_beside_custom_source(tmp_path):
    public = write_source(tmp_path / "public", [*create_valid_scenes(20), create_notched_scene(1)])
    content = json.loads((public / "a.json").read_text())
    content["categories"] += [{"id": index, "name": f"thing {index}"} for index in range(80)]
    (public / "a.json").write_text(json.dumps(content))
    custom_source = write_source(tmp_path / "custom", [create_notched_scene(seed) for seed in range(2, 9)])
    options = {"keep_all": True, "classes": ["backpack"], "size": 10, "force": True}
    sources = [cutout.source for cutout in oil.build([public, custom_source], tmp_path / "a.oil", **options).library]
    assert sum(source.startswith("custom") for source in sources) == 7
    assert len(sources) <= 17
    assert "public20.png" not in sources
    assert len(oil.build(public, tmp_path / "a.oil", **options).library) == 21


@pytest.fixture(scope="module")
def imbalanced_source(tmp_path_factory):
    """Return a source whose median class, with five objects, sets the limit of the largest class."""
    scenes = (
        create_valid_scenes(25, "kite")
        + create_valid_scenes(5, "backpack", 200)
        + create_valid_scenes(4, "handbag", 300)
    )
    return write_source(tmp_path_factory.mktemp("uneven") / "set", scenes)


@settings(max_examples=12)
@given(st.sets(st.integers(0, 23), min_size=1, max_size=8), st.booleans())
def test_review_removes_only_dropped_cutouts(imbalanced_source, tmp_path_factory, indices, is_relabeled):
    directory = tmp_path_factory.mktemp("review")
    before = [entry.id for entry in oil.build(imbalanced_source, directory / "a.oil", size=999).library.entries]
    choices = {before[index]: {"keep": is_relabeled, "category": "suitcase"} for index in indices}
    (directory / "choices.json").write_text(json.dumps({"format_version": 1, "choices": choices}))
    after = oil.build(
        imbalanced_source, directory / "a.oil", size=999, choices=directory / "choices.json", force=True
    ).library
    assert set(before) - {entry.id for entry in after.entries} == (set() if is_relabeled else set(choices))


def test_rebuild_applies_previous_choices_unless_forgotten(project, library):
    dropped = library.entries[0].id
    choices = {dropped: {"keep": False, "category": "car"}}
    Path("choices.json").write_text(json.dumps({"format_version": 1, "choices": choices}))
    for option, is_restored in (("--choices choices.json", False), ("--size 900", False), ("--forget-choices", True)):
        project.run_json(f"fcformer-oil build --coco coco --force {option}")
        assert (dropped in {entry.id for entry in oil.Library.open().entries}) == is_restored
