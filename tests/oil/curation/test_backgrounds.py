import json

import numpy as np
import pytest
from PIL import Image

import oil
from oil.advice import find_unpastable_classes
from oil.curation import backgrounds
from oil.curation.surfaces import SURFACE_SHAPES, cut_surface
from oil.source_images import load_source_image

IMAGE_COUNT = 40
RED = (250, 0, 0)


def write_source(directory, background):
    """Write a COCO dataset whose images have a red car on the left, and a red non-occluder at the top right."""
    rng = np.random.default_rng(0)
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "car"}, {"id": 2, "name": "cat"}]}
    content["licenses"] = [
        {"id": 1, "name": "Attribution License", "url": "http://creativecommons.org/licenses/by/2.0/"}
    ]
    for index in range(IMAGE_COUNT):
        noise = rng.normal(0, 14, (100, 150, 1)).repeat(3, 0).repeat(3, 1)
        pixels = (background + noise).clip(0, 255).astype(np.uint8)
        for category, (left, top, right, bottom) in enumerate([(10, 10, 200, 290), (220, 10, 440, 130)], 1):
            pixels[top:bottom, left:right] = RED
            polygon = [[left, top, right, top, right, bottom, left, bottom]]
            content["annotations"].append({"image_id": index, "category_id": category, "segmentation": polygon})
        Image.fromarray(pixels).save(directory / f"{index}.png", compress_level=1)
        content["images"].append({"id": index, "file_name": f"{index}.png", "license": 1})
    (directory / "instances.json").write_text(json.dumps(content))
    return directory


@pytest.fixture(scope="module")
def gray_source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("stone"), (130, 125, 120))


def build_surfaces(source, output, **options):
    library = oil.build(source, output, keep_all=True, **options).library
    return [cutout for cutout in library if library.classes[cutout.category].surface]


def test_surfaces_exclude_annotated_pixels(gray_source, tmp_path):
    surfaces = build_surfaces(gray_source, tmp_path / "a.oil")
    assert len(surfaces) == IMAGE_COUNT
    assert max((surface.rgba[..., 0].astype(int) - surface.rgba[..., 1]).max() for surface in surfaces) < 30


def test_fully_annotated_image_is_not_decoded_for_surfaces(gray_source, tmp_path, monkeypatch):
    content = json.loads((gray_source / "instances.json").read_text())
    full_image_polygon = [[0, 0, 450, 0, 450, 300, 0, 300]]
    content["annotations"] += [
        {"image_id": index, "category_id": 2, "segmentation": full_image_polygon} for index in range(3, IMAGE_COUNT)
    ]
    (tmp_path / "full.json").write_text(json.dumps(content))
    decoded_names = []
    monkeypatch.setattr(
        backgrounds, "load_source_image", lambda image: decoded_names.append(image.name) or load_source_image(image)
    )
    assert len(build_surfaces(tmp_path / "full.json", tmp_path / "a.oil", images=gray_source)) == 3
    assert sorted(decoded_names) == ["0.png", "1.png", "2.png"]


def test_surfaces_inherit_license_and_held_out_flag(gray_source, tmp_path):
    library = oil.build(gray_source, tmp_path / "a.oil", keep_all=True).library
    assert {entry.license for entry in library.entries} == {"Attribution License"}
    assert len({(entry.source, entry.held_out) for entry in library.entries}) == IMAGE_COUNT
    assert 0 < sum(entry.held_out for entry in library.entries) < IMAGE_COUNT


def test_only_green_backgrounds_become_foliage(gray_source, tmp_path):
    green_source = write_source(tmp_path, (60, 120, 50))
    assert {surface.category for surface in build_surfaces(green_source, tmp_path / "a.oil")} == {"foliage", "branch"}
    plain_classes = {surface.category for surface in build_surfaces(gray_source, tmp_path / "b.oil")}
    assert plain_classes == {"wall", "counter", "door", "pillar", "railing"}


def test_review_drops_and_relabels_surfaces(gray_source, tmp_path):
    dropped, relabeled, *unchanged = build_surfaces(gray_source, tmp_path / "a.oil")
    choices = {dropped.id: {"keep": False, "category": "wall"}, relabeled.id: {"keep": True, "category": "counter"}}
    (tmp_path / "choices.json").write_text(json.dumps({"format_version": 1, "choices": choices}))
    after = build_surfaces(gray_source, tmp_path / "b.oil", choices=tmp_path / "choices.json")
    assert {surface.id: surface.category for surface in after} == {
        surface.id: surface.category for surface in unchanged
    } | {relabeled.id: "counter"}


def test_classes_can_select_only_surfaces_or_none(gray_source, tmp_path):
    walls = oil.build(gray_source, tmp_path / "a.oil", classes=["wall"]).library
    assert set(walls.summary()["classes"]) == {"wall"}
    assert not build_surfaces(gray_source, tmp_path / "b.oil", classes=["car"])


@pytest.mark.parametrize("category", SURFACE_SHAPES)
@pytest.mark.parametrize("seed", range(5))
def test_surface_alpha_coverage_is_in_class_range(category, seed):
    alpha = cut_surface(np.full((64, 64, 3), 100, np.uint8), category, np.random.default_rng(seed))[..., 3]
    assert alpha.max() == 255
    min_coverage, max_coverage = (0.2, 0.55) if category == "railing" else (0.4, 1)
    assert min_coverage < alpha.mean() / 255 <= max_coverage


@pytest.mark.parametrize("category", ["wall", "door", "foliage"])
def test_surface_texture_keeps_contrast_without_mirror_symmetry(category):
    rng = np.random.default_rng(0)
    patch = rng.normal(100, 15, (64, 64, 1)).repeat(3, axis=-1).astype(np.uint8)
    green = cut_surface(patch, category, rng)[..., 1].astype(float)
    texture = green[:, 10:-10] if category == "door" else green[20:].T
    assert np.diff(texture, axis=0).std() / texture.mean() == pytest.approx(0.15 * 2**0.5, rel=0.15)
    detail = np.diff(texture, axis=1)
    for row in range(8, len(detail) - 8):
        assert np.corrcoef(detail[row - 8 : row].ravel(), detail[row + 8 : row : -1].ravel())[0, 1] < 0.5


def test_build_reports_class_too_small_to_paste(project):
    (project.root / "classes.toml").write_text("suitcase = { size = 0.1 }")
    result = project.run_command("fcformer-oil build --coco coco --class-file classes.toml -o new.oil")
    assert any(
        all(text in line for text in ("'suitcase'", "5%", "--class-file")) for line in result.stderr.splitlines()
    )
    assert list(find_unpastable_classes(oil.Library.open("new.oil"))) == ["suitcase"]
