import json
from collections import Counter
from itertools import permutations

import cv2
import numpy as np
import pytest
from PIL import Image

import oil
from oil.choices import Review, ReviewChoice
from oil.masks import encode_mask

IMAGE_SHAPE = (180, 240)
OBJECT_COUNTS = {"kite": 22, "backpack": 5, "handbag": 4, "umbrella": 1}
"""The median class sets the limit of the largest."""
RELABEL_CLASSES = [*OBJECT_COUNTS, "billboard", "wall"]


def write_source(directory, object_counts, seed=0, radius=40):
    """Write a COCO dataset with one ellipse in each image, on a plain background that gives a surface."""
    directory.mkdir()
    rng = np.random.default_rng(seed)
    mask = cv2.ellipse(np.zeros(IMAGE_SHAPE, np.uint8), (60, 90), (radius, 50), 0, 0, 360, 1, -1)
    rle = {"size": IMAGE_SHAPE, "counts": encode_mask(mask).counts}
    content = {"images": [], "annotations": [], "categories": [{"id": name, "name": name} for name in object_counts]}
    for index, category in enumerate(Counter(object_counts).elements()):
        pixels = rng.integers(256, size=(18, 24, 3), dtype=np.uint8).repeat(10, axis=0).repeat(10, axis=1)
        pixels[:, 120:] = 90 + index
        Image.fromarray(pixels).save(directory / f"{seed}-{index}.png", compress_level=1)
        content["images"].append({"id": index, "file_name": f"{seed}-{index}.png"})
        content["annotations"].append({"image_id": index, "category_id": category, "segmentation": rle})
    (directory / "instances.json").write_text(json.dumps(content))
    return directory


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("rebuild") / "source", OBJECT_COUNTS)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_choices(path, choices, **fields):
    path.write_text(json.dumps({"format_version": 2, "choices": choices, **fields}))
    return path


def create_choice(category, keep=True):
    return {"keep": keep, "category": category}


def get_classes(build):
    return {entry.id: entry.category for entry in build.library.entries}


def find_id(build, category):
    return next(entry.id for entry in build.library.entries if entry.category == category)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_review_rounds_remove_only_dropped_cutouts(source, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("oil.library.HELD_OUT_FRACTION", 0.4)
    rng = np.random.default_rng(seed)
    size = (8, 16, 999)[seed % 3]
    replaces_library = seed % 2 == 0
    # The second source has other masks of the same objects.
    sources = [source, write_source(tmp_path / "second", OBJECT_COUNTS, radius=42)] if seed >= 6 else [source]
    library = oil.build(sources, "library.oil", size=size).library
    choices = {}
    for round_index in range(3):
        before = {cutout.id: cutout for cutout in library}
        for cutout_id in rng.choice(list(before), len(before) // 3, replace=False).tolist():
            category = before[cutout_id].category
            options = [create_choice(category, False), create_choice(category), None]
            options.append(create_choice(str(rng.choice(RELABEL_CLASSES))))
            choices[cutout_id] = options[rng.integers(len(options))]
        # Only the file records the reviewed library when the output is another path.
        path = write_choices(tmp_path / "choices.json", choices, cutouts=[] if replaces_library else list(before))
        output = "library.oil" if replaces_library else f"{round_index}.oil"
        library = oil.build(sources, output, size=size, choices=path, force=True).library

        after = {cutout.id: cutout for cutout in library}
        dropped_ids = {key for key, choice in choices.items() if choice and not choice["keep"]}
        assert len(library) == len(after) <= size
        assert not dropped_ids & after.keys()
        assert before.keys() - dropped_ids <= after.keys()
        training_classes = {
            cutout.category for key, cutout in after.items() if key in before and not before[key].held_out
        }
        for key in before.keys() - dropped_ids:
            assert np.array_equal(after[key].rgba, before[key].rgba)
            if choices.get(key):
                assert after[key].category == choices[key]["category"]
            elif key not in choices:
                assert after[key].category == before[key].category
                # No class is held out entirely, so the last of a class may be released.
                if replaces_library and after[key].category in training_classes:
                    assert after[key].held_out == before[key].held_out


def test_relabel_to_new_class_does_not_lower_class_limit(tmp_path):
    source = write_source(tmp_path / "source", {"kite": 22, "backpack": 6, "handbag": 2})
    options = {"classes": ["kite", "backpack", "handbag", "billboard"]}
    before = oil.build(source, "a.oil", **options)
    relabeled_id = find_id(before, "backpack")
    path = write_choices(tmp_path / "choices.json", {relabeled_id: create_choice("billboard")})
    after = oil.build(source, "b.oil", choices=path, **options)
    assert before.library.summary()["classes"]["kite"] == 18
    assert get_classes(after) == get_classes(before) | {relabeled_id: "billboard"}


@pytest.mark.parametrize("is_surface", [False, True])
def test_dropped_cutout_is_replaced(source, tmp_path, is_surface):
    before = oil.build(source, "a.oil", size=20)
    category = before.library.entries[-1].category if is_surface else "kite"
    assert before.library.classes[category].surface == is_surface
    dropped_id = find_id(before, category)
    path = write_choices(tmp_path / "choices.json", {dropped_id: create_choice(category, False)})
    after = oil.build(source, "b.oil", size=20, choices=path)
    assert get_classes(before).keys() - get_classes(after).keys() == {dropped_id}
    assert len(after.library) == len(before.library)


@pytest.mark.parametrize("source_option", ["coco", "cutouts"])
@pytest.mark.parametrize("category", ["kite", "wall"])
def test_relabel_into_selected_classes_from_outside(source, tmp_path, source_option, category):
    before = oil.build(source, "a.oil")
    oil.export(before.library, "export")
    relabeled_id = find_id(before, category)
    path = write_choices(tmp_path / "choices.json", {relabeled_id: create_choice("billboard")})
    sources = {source_option: source if source_option == "coco" else "export"}
    after = oil.build(output="b.oil", classes=["billboard"], choices=path, **sources)
    assert get_classes(after) == {relabeled_id: "billboard"}


def test_drop_retains_overlapping_mask_that_keep_all_included(source, tmp_path):
    sources = [source, write_source(tmp_path / "second", OBJECT_COUNTS, radius=42)]
    before = oil.build(sources, "a.oil", keep_all=True)
    dropped_id = find_id(before, "umbrella")
    path = write_choices(tmp_path / "choices.json", {dropped_id: create_choice("umbrella", False)})
    for output in ("b.oil", "a.oil"):
        after = oil.build(sources, output, keep_all=True, choices=path, force=True)
        assert get_classes(before).keys() - get_classes(after).keys() == {dropped_id}


def test_source_added_to_full_library_contributes_and_evictions_are_reported(source, tmp_path):
    options = {"size": 6, "classes": ["kite", "suitcase"], "force": True}
    before = oil.build(source, "a.oil", **options)
    kept_id = before.library.entries[-1].id
    path = write_choices(tmp_path / "choices.json", {kept_id: create_choice("kite")})
    added_source = write_source(tmp_path / "added", {"suitcase": 6}, seed=1)
    after = oil.build([source, added_source], "a.oil", choices=path, **options)
    assert kept_id in get_classes(after)
    assert after.library.summary()["classes"] == {"kite": 4, "suitcase": 2}
    assert list(after.losses.problems) == ["2 cut-outs left undecided did not fit in `size=6`."]


@pytest.mark.parametrize("undo_choice", [None, create_choice("kite")])
def test_undone_drop_in_full_library_evicts_nothing(source, tmp_path, undo_choice):
    def rebuild(choices, size=5):
        path = write_choices(tmp_path / "choices.json", choices)
        return get_classes(oil.build(source, "a.oil", size=size, classes=["kite"], choices=path, force=True)).keys()

    drop = create_choice("kite", False)
    original_ids = rebuild({})
    dropped_id = min(original_ids)
    (dropped_replacement_id,) = rebuild({dropped_id: drop}) - original_ids
    expected_ids = rebuild({dropped_replacement_id: drop}) | {dropped_id, dropped_replacement_id}
    assert rebuild({dropped_id: undo_choice, dropped_replacement_id: undo_choice}) == expected_ids
    assert oil.Library.open("a.oil").excess_count == 2
    assert rebuild({}) == expected_ids
    assert rebuild({dropped_id: drop}) == expected_ids - {dropped_id}
    assert len(rebuild({}, size=4)) == 4


def test_lost_cutouts_are_reported_before_file_problems(tmp_path):
    source = write_source(tmp_path / "source", {"kite": 6})
    (source / "0-0.png").unlink()
    path = write_choices(tmp_path / "choices.json", {"00000000-0": create_choice("kite")})
    review_problem, file_problem = oil.build(source, "a.oil", choices=path).losses.problems
    assert review_problem.startswith("1 ")
    assert "0-0.png" in file_problem


def test_rebuild_over_damaged_library_warns(source, tmp_path, capsys):
    oil.build(source, "a.oil", size=3)
    (tmp_path / "a.oil").write_bytes((tmp_path / "a.oil").read_bytes()[:-1])
    assert len(oil.build(source, "a.oil", size=3, force=True).library) == 3
    assert "`choices`" in capsys.readouterr().err


def test_undecided_cutouts_of_removed_source_are_removed_and_reported(source, tmp_path):
    removed_source = write_source(tmp_path / "removed", {"suitcase": 6}, seed=1)
    options = {"classes": ["kite", "suitcase"], "force": True}
    oil.build([source, removed_source], "a.oil", **options)
    after = oil.build(source, "a.oil", choices=write_choices(tmp_path / "choices.json", {}), **options)
    assert set(get_classes(after).values()) == {"kite"}
    assert "6 cut-outs left undecided cannot be cut out" in next(iter(after.losses.problems))


def test_newest_choice_wins_in_any_file_order(tmp_path):
    keep = create_choice("car")
    drop = create_choice("car", False)
    paths = [
        write_choices(tmp_path / "0.json", {"a": drop, "b": drop, "c": drop}),
        write_choices(tmp_path / "1.json", {"a": drop, "b": keep}, timestamps={"a": 10, "b": 30}),
        write_choices(tmp_path / "2.json", {"a": None, "b": drop}, timestamps={"a": 20, "b": 20}),
    ]
    for ordered_paths in permutations(paths):
        review = Review()
        review.merge_files(ordered_paths)
        assert review.choices == {"b": ReviewChoice(True, "car"), "c": ReviewChoice(False, "car")}


def test_reversal_by_file_without_timestamps_is_reported(tmp_path):
    review = Review({"a": ReviewChoice(True, "car"), "b": ReviewChoice(True, "car")})
    review.merge_files(
        [write_choices(tmp_path / "old.json", {"a": create_choice("car", False), "b": create_choice("car")})]
    )
    assert not review.choices["a"].keep
    assert "old.json reverses 1 choices" in review.warnings[0]


def test_invalid_timestamp_is_rejected(tmp_path):
    path = write_choices(tmp_path / "choices.json", {"a": None}, timestamps={"a": "yesterday"})
    with pytest.raises(oil.InputError, match=r"choices\.json.*timestamps"):
        Review().merge_files([path])
