import json
import shutil
from collections import defaultdict
from pathlib import Path

import click
import numpy as np
import pytest
from click.testing import CliRunner

import oil
from oil.cli import main

ANNOTATIONS = Path("coco/annotations/instances.json")
BUILD = "fcformer-oil build --coco coco -o new.oil"


def update_annotations(modify):
    content = json.loads(ANNOTATIONS.read_text())
    modify(content)
    ANNOTATIONS.write_text(json.dumps(content))


def count_objects(library):
    return sum(not library.classes[cutout.category].surface for cutout in library.entries)


def test_build_accepts_every_mask_encoding(library):
    assert count_objects(library) == 210


def test_cutout_has_shape_prior_and_source_of_its_object(library):
    sign = next(cutout for cutout in library if cutout.category == "road sign")
    assert sign.prior == "weak"
    assert sign.rgba.dtype == np.uint8
    assert sign.rgba.shape[2] == 4
    assert sign.rgba[..., 3].mean() / 255 == pytest.approx(0.82, abs=0.03)  # the octagon's fraction of its box
    assert sign.source.startswith("scene")


def test_build_output_is_independent_of_source_path(project, library):
    Path("coco").rename("мои фото [2]")
    project.run_json("fcformer-oil build --coco 'мои фото [2]/annotations/instances.json' -o new.oil")
    assert Path("new.oil").read_bytes() == library.path.read_bytes()


def test_build_ignores_byte_order_mark_and_indentation(project, library):
    ANNOTATIONS.write_text(json.dumps(json.loads(ANNOTATIONS.read_text()), indent=4), "utf-8-sig", newline="\r\n")
    project.run_json(BUILD)
    assert Path("new.oil").read_bytes() == library.path.read_bytes()


def test_build_divides_size_equally_among_object_classes(project):
    counts = project.run_json(f"{BUILD} --size 24")["classes"]
    assert sum(counts.values()) == 24
    assert {count for name, count in counts.items() if not oil.CLASSES[name].surface} == {3, 4}


def test_build_selects_classes_by_alias(project):
    assert project.run_json(f"{BUILD} --classes 'Car, stop_sign'")["classes"] == {"car": 30, "road sign": 30}


def test_build_deduplicates_repeated_source(project):
    result = project.run_json(f"{BUILD} --coco {ANNOTATIONS}")
    assert result["count"] == 214
    assert result["dropped"] == {"duplicates": 210}


def test_build_deduplicates_renamed_image_copy(project):
    shutil.copy("coco/images/scene0000.jpg", "coco/images/copy.jpg")
    shutil.copy(ANNOTATIONS, ANNOTATIONS.with_stem("instances_original"))
    update_annotations(lambda content: content["images"][0].update(file_name="copy.jpg"))
    assert project.run_json(BUILD)["count"] == 214


def test_keep_all_bypasses_curation(project):
    square = {"segmentation": [[20, 20, 30, 20, 30, 30, 20, 30]], "bbox": [20, 20, 10, 10]}
    update_annotations(lambda content: content["annotations"][0].update(square))
    assert project.run_json(BUILD)["dropped"] == {"too small": 1}
    project.run_json(f"{BUILD} --keep-all --size 5 --force")
    assert count_objects(oil.Library.open("new.oil")) == 210


def test_held_out_flag_is_per_image_and_deterministic(library, coco, tmp_path):
    flags = defaultdict(set)
    for cutout in [*library, *oil.build(coco, tmp_path / "few.oil", size=40).library]:
        flags[cutout.source].add(cutout.held_out)
    assert {frozenset(image_flags) for image_flags in flags.values()} == {frozenset([True]), frozenset([False])}


def test_build_never_holds_out_entire_library(project, library):
    source = next(cutout.source for cutout in library if cutout.held_out)
    update_annotations(
        lambda content: content.update(images=[image for image in content["images"] if image["file_name"] == source])
    )
    result = project.run_json(BUILD)
    assert result["count"] == 3
    assert result["held_out"] == 0


def test_build_skips_and_reports_invalid_images(project):
    Path("coco/images/scene0000.jpg").write_text("not an image")
    Path("coco/images/scene0001.jpg").unlink()
    shutil.copy("img.jpg", "coco/images/scene0002.jpg")
    result = project.run_json(BUILD)
    assert count_objects(oil.Library.open("new.oil")) == 201
    assert all(f"scene000{index}.jpg" in " ".join(result["problems"]) for index in range(3))


def test_image_file_name_cannot_escape_directory(project):
    outside = Path("coco/images/scene0000.jpg").rename("outside.jpg")
    for name in ("../outside.jpg", "../../outside.jpg", str(outside.absolute())):
        update_annotations(lambda content, name=name: content["images"][0].update(file_name=name))
        assert project.run_json(f"{BUILD} --force")["problems"] == ["Cannot find outside.jpg."]


def test_image_lookup_uses_basename_only_if_unambiguous(project):
    update_annotations(lambda content: content["images"][0].update(file_name="C:\\cam1\\scene0000.jpg"))
    assert project.run_json(BUILD)["count"] == 214
    update_annotations(lambda content: content["images"][1].update(file_name="cam2/scene0000.jpg"))
    assert project.run_json(f"{BUILD} --force")["dropped"] == {"with no photograph": 6}


def test_build_counts_annotations_of_unlisted_images(project):
    update_annotations(lambda content: content["images"].pop())
    assert project.run_json(BUILD)["dropped"] == {"with no photograph": 3}


def test_build_rejects_duplicate_image_id(project):
    update_annotations(lambda content: content["images"][1].update(id=1))
    message = project.expect_error(f"{BUILD} --force")
    assert all(name in message for name in ("scene0000.jpg", "scene0001.jpg"))


def test_build_requires_images_option_for_separate_directory(project):
    Path("coco/images").rename("photos")
    assert "--images" in project.expect_error(BUILD)
    assert project.run_json(f"{BUILD} --images photos")["count"] == 214


@pytest.mark.parametrize("empty_segmentation", [[], [[]], None])
def test_build_without_masks_preserves_previous_library(project, empty_segmentation):
    content = json.loads(ANNOTATIONS.read_text())
    for annotation in content["annotations"]:
        annotation["segmentation"] = empty_segmentation
    ANNOTATIONS.write_text(json.dumps(content, indent=4))
    assert "--segment" in project.expect_error("fcformer-oil build --coco coco --force")


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("-o new.oil", "--download"),
        ("--coco nowhere -o new.oil", "nowhere"),
        ("--coco data -o new.oil", "no annotation file"),
        ("--coco img.jpg -o deep/new.oil", "not a COCO annotation file"),
        ("--coco coco", "--force"),
        ("--coco coco -o data", "is a directory"),
        (f"--coco coco -o {ANNOTATIONS} --force", "one of the inputs"),
        ("--coco coco -o new.oil --classes bicycel", "Did you mean 'bicycle'"),
        ("--coco coco -o new.oil --classes kite", "kite"),
        ("--coco coco -o new.oil --size 0", "--size must be at least 1"),
    ],
)
def test_build_rejects_invalid_arguments(project, arguments, expected_text):
    assert expected_text in project.expect_error(f"fcformer-oil build {arguments}")


@pytest.mark.parametrize("name", main.commands)
def test_help_has_full_summary_example_and_option_descriptions(name):
    command = main.commands[name]
    assert command.help.splitlines()[0] in CliRunner().invoke(main, "--help", terminal_width=78).stdout
    assert f"  fcformer-oil {name} " in CliRunner().invoke(main, [name, "--help"]).stdout
    assert all(parameter.help for parameter in command.params if isinstance(parameter, click.Option))


@pytest.mark.real
def test_real_coco_build_has_many_balanced_classes(real_library):
    summary = real_library.summary()
    assert len(summary["classes"]) >= 12
    assert max(summary["classes"].values()) <= summary["count"] / 4


@pytest.mark.real
def test_real_coco_cutouts_have_license_and_url(real_library):
    assert all(cutout.license for cutout in real_library)
    assert all("flickr" in cutout.source for cutout in real_library)


@pytest.mark.real
def test_keep_all_retains_every_non_crowd_object_of_real_coco(coco_sample, tmp_path):
    # The number of non-crowd annotations of the built-in classes in the sample.
    assert count_objects(oil.build(coco_sample, tmp_path / "all.oil", keep_all=True).library) == 348
