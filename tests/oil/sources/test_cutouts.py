import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import oia
import oil

BUILD = "fcformer-oil build --cutouts own -o new.oil --force"


def save_disc(path, seed=0, diameter=90, background=(0, 255, 0)):
    """Write an RGBA image of a noisy red disc of `diameter` pixels, with a transparent margin of `background` color."""
    inside = np.hypot(*(np.indices((2 * diameter, 2 * diameter)) - diameter)) < diameter / 2
    rgba = np.full((2 * diameter, 2 * diameter, 4), (*background, 0), np.uint8)
    rgba[inside] = (0, 0, 0, 255)
    rgba[inside, 0] = np.random.default_rng(seed).integers(100, 256, inside.sum())
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rgba).save(path)


def assign_licenses(names):
    file = Path("coco/annotations/instances.json")
    content = json.loads(file.read_text())
    content["licenses"] = [{"id": license_id, "name": name} for license_id, name in enumerate(names)]
    for image in content["images"]:
        image.update(license=image["id"] % (len(names) + 1), flickr_url=f"=HYPERLINK({image['id']})")
    file.write_text(json.dumps(content))


def test_export_round_trips_through_build(project, library):
    assert project.run_json("fcformer-oil export -o own")["count"] == 214
    project.run_json(BUILD)
    rebuilt = {cutout.id: cutout for cutout in oil.Library.open("new.oil")}
    assert len(rebuilt) == 214
    for cutout in library:
        assert rebuilt[cutout.id].to_metadata_dict() == cutout.to_metadata_dict()
        visible = cutout.rgba[..., 3] > 0
        np.testing.assert_array_equal(rebuilt[cutout.id].rgba[visible], cutout.rgba[visible])


def test_moving_exported_image_changes_class_and_keeps_source(project, library):
    project.run_json("fcformer-oil export -o own")
    Path(f"own/car/{library[0].id}.png").rename(f"own/umbrella/{library[0].id}.png")
    project.run_json(BUILD)
    moved = next(cutout for cutout in oil.Library.open("new.oil") if cutout.id == library[0].id)
    assert moved.category == "umbrella"
    assert moved.prior == "weak"
    assert moved.source == library[0].source


@pytest.fixture
def custom_classes(project):
    save_disc("own/Fork Lifts/a.PNG")
    save_disc("own/pallet/deeper/b.png", 1, diameter=600)
    save_disc("own/Person/c.png", 2)
    Path("mine.toml").write_text('forklift = { prior = "strong" }\r\n[pallet]\r\nprior = "weak"', "utf-8-sig")


def test_undefined_class_error_shows_class_file_syntax(project, custom_classes):
    assert '{ prior = "strong" }' in project.expect_error(BUILD)


def test_custom_classes_use_priors_from_class_file(project, custom_classes):
    project.run_json(f"{BUILD} --class-file mine.toml")
    library = oil.Library.open("new.oil")
    assert {cutout.category: cutout.prior for cutout in library} == {
        "pedestrian": "strong",
        "forklift": "strong",
        "pallet": "weak",
    }


def test_cutouts_are_cropped_and_downscaled(custom_classes):
    library = oil.build(output="new.oil", cutouts="own", class_file="mine.toml").library
    assert sorted(len(cutout.rgba) for cutout in library) == [89, 89, 384]


def test_color_of_transparent_pixels_is_replaced(custom_classes):
    library = oil.build(output="new.oil", cutouts="own", class_file="mine.toml").library
    assert all(cutout.rgba[..., 1].max() == 0 for cutout in library)


def test_cutout_without_metadata_is_scored_by_size(project):
    save_disc("own/kite/small.png", diameter=40)  # 80 pixels a side, with its margin
    save_disc("own/car/large.png", diameter=200)
    library = oil.build(output="new.oil", cutouts="own").library
    assert {cutout.source: cutout.quality for cutout in library} == {"small.png": 0.5, "large.png": 1}


def test_export_preserves_prior_of_custom_class(project, custom_classes):
    project.run_json(f"{BUILD} --class-file mine.toml")
    project.run_json("fcformer-oil export new.oil -o out")
    forklifts = oil.build(output="forklifts.oil", cutouts="out", classes=["forklift"]).library
    _, masks = oia.Occlude(forklifts, seed=0).pair(np.zeros((20, 128, 64, 3), np.uint8))
    assert masks[:, 0, -1].amax(dim=1).min() > 0.5


def test_build_skips_and_reports_invalid_cutouts(project):
    save_disc("own/kite/good.png")
    save_disc("own/kite/same.png", background=(9, 9, 9))
    save_disc("own/loose.png", 3)
    Image.new("RGB", (50, 50)).save("own/kite/opaque.jpg")
    Image.new("RGBA", (50, 50)).save("own/kite/clear.png")
    Path("own/kite/cut.png").write_bytes(Path("own/kite/good.png").read_bytes()[:2000])
    Path("own/kite/text.png").write_text("not an image")
    result = project.run_json(BUILD)
    assert result["count"] == 1
    assert result["dropped"]["duplicates"] == 1
    assert all(name in " ".join(result["problems"]) for name in ("loose", "opaque", "clear.png", "cut.png", "text.png"))


def test_build_suggests_download_for_billboards(project):
    stderr = project.run_command("fcformer-oil build --coco coco --force").stderr
    assert "COCO has no billboards. For those, pass --download" in stderr


def test_cutouts_accepts_single_class_directory(project):
    save_disc("own/billboard/a.png")
    result = project.run_json("fcformer-oil build --coco coco --cutouts own/billboard --force")
    assert result["classes"]["billboard"] == 1
    assert result["short_classes"]["billboard"] == 1


def test_export_escapes_path_separators_in_class_name(project):
    save_disc("own/thing/a.png")
    Path("own/classes.toml").write_text('"../../a:b" = { prior = "weak", aliases = ["thing"] }')
    project.run_json(BUILD)
    project.run_json("fcformer-oil export new.oil -o deep/out")
    assert [path.parent.parent for path in Path("deep").rglob("*.png")] == [Path("deep/out")]
    assert project.run_json("fcformer-oil build --cutouts deep/out --force")["classes"] == {"../../a:b": 1}


def test_build_fails_when_no_license_matches(project):
    assert "--licenses" in project.expect_error("fcformer-oil build --coco coco --licenses commercial --force")


def test_export_fails_when_no_license_matches(project):
    assert re.search(r"library\.oil.*commercial", project.expect_error("fcformer-oil export --licenses commercial"))


def test_build_filters_by_license(project):
    assign_licenses(["CC BY 4.0", "CC BY-NC 4.0", "CC BY-ND 4.0"])
    build = "fcformer-oil build --coco coco --force --licenses"
    assert project.run_json(f"{build} commercial")["licenses"] == {"CC BY 4.0": 53}
    assert project.run_json(f"{build} redistributable")["licenses"] == {"CC BY 4.0": 53, "CC BY-NC 4.0": 55}


def test_forced_export_replaces_previous_images_and_credits(project):
    assign_licenses(["CC BY 4.0", "CC BY-NC 4.0", "CC BY-ND 4.0"])
    project.run_json("fcformer-oil build --coco coco --force --licenses redistributable")
    project.run_json("fcformer-oil export -o own")
    save_disc("own/car/mine.png")
    assert "--force" in project.expect_error("fcformer-oil export -o own")
    project.run_json("fcformer-oil export -o own --licenses commercial --force")
    with Path("own/credits.csv").open(encoding="utf-8-sig", newline="") as file:
        credits = list(csv.DictReader(file))
    assert {path.relative_to("own").as_posix() for path in Path("own").rglob("*.png")} == {
        "car/mine.png",
        *(row["file"] for row in credits),
    }
    assert len(credits) == 53
    assert {row["license"] for row in credits} == {"CC BY 4.0"}
    assert all(row["photograph"].startswith("'=HYPERLINK(") for row in credits)


@pytest.mark.parametrize(
    "edit",
    [
        lambda image_path: save_disc(image_path),
        lambda image_path: image_path.rename(f"own/umbrella/{image_path.name}"),
        lambda image_path: Path("own/classes.toml").write_text('forklift = { prior = "strong" }'),
    ],
)
def test_forced_export_rejects_edited_directory(project, edit):
    project.run_json("fcformer-oil export -o own")
    edit(min(Path("own/car").iterdir()))
    assert re.search(r"own .*\.(png|toml).*--output", project.expect_error("fcformer-oil export -o own --force"))


def test_exported_class_directory_keeps_metadata(project, library):
    project.run_json("fcformer-oil export -o own")
    cars = oil.build(output="cars.oil", cutouts="own/car").library
    assert {cutout.id: cutout.to_metadata_dict() for cutout in cars} == {
        cutout.id: cutout.to_metadata_dict() for cutout in library if cutout.category == "car"
    }


def test_opaque_rectangle_round_trips_through_export(project):
    Path("own/kite").mkdir(parents=True)
    Image.new("RGBA", (80, 40), "red").crop((-5, -5, 85, 45)).save("own/kite/a.png")
    project.run_json(BUILD)
    project.run_json("fcformer-oil export new.oil -o out")
    assert oil.build(output="again.oil", cutouts="out").library[0].rgba.shape == (40, 80, 4)


def test_forced_export_rejects_unrelated_directory(project):
    assert "not written by this command" in project.expect_error("fcformer-oil export -o coco --force")
