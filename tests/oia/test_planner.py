from collections import Counter
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oil
from oia.planning.placement import REGIONS, Placement, get_categories
from oia.planning.planner import Plan, Planner
from oia.rendering.batch import paste_batch
from oia.rendering.harmonization import measure_scene
from oia.rendering.single_image import render_plan
from oil.classes import CLASSES, OccluderClass

seeds = st.integers(0, 2**32)
sides = st.integers(8, 300)
rules = st.sampled_from(["hidden", "box"])
with_both_libraries = pytest.mark.parametrize(
    "library_fixture", ["library", pytest.param("real_library", marks=pytest.mark.real)]
)


def render_plans(library, plans, images, realism=False):
    """Render one plan on a copy of each image with the single-image renderer. Return the images and masks."""
    pasted = images.copy()
    masks = np.zeros(images.shape[:3], np.float32)
    for plan, image, mask, bystander_image in zip(plans.tolist(), pasted, masks, images[::-1], strict=True):
        render_plan(library, Plan(*plan), image, mask, measure_scene(image, 255) if realism else None, bystander_image)
    return pasted, masks


def sample_plans_and_masks(library, count, **options):
    """Plan and render `count` pastes at 256 x 128. Return a `Plan` of vectors and the masks."""
    plans = Planner(library, Placement(**options)).plan(np.random.default_rng(0), count, 256, 128)[:, 0]
    return Plan(*plans.T), render_plans(library, plans, np.zeros((count, 256, 128, 3), np.uint8))[1]


@given(seeds, sides, sides, rules, st.sampled_from([0, 0.8, 2, 9]))
def test_renderers_agree_and_change_only_masked_pixels(library, seed, height, width, rule, blur):
    rng = np.random.default_rng(seed)
    plans = Planner(library, Placement(rule=rule)).plan(rng, 4, height, width)[:, 0]
    images = rng.integers(0, 256, (4, height, width, 3), np.uint8)
    if blur:
        images = np.stack([cv2.GaussianBlur(image, (0, 0), blur) for image in images])
    single, masks = render_plans(library, plans, images, realism=blur > 0)
    tensors = [torch.from_numpy(array) for array in (library.pixels, plans, images / np.float32(255))]
    batch, batch_masks = paste_batch(*tensors, measure_scene(tensors[2], 1) if blur else None, tensors[2].flip(0))
    # OpenCV 4 rounds positions to 1/32 of a pixel, which at a hard edge is 4 gray levels along each axis.
    np.testing.assert_allclose(batch * 255, single, atol=9)
    np.testing.assert_allclose(batch_masks[..., 0], masks, atol=9 / 255)
    assert np.abs(batch.numpy() * 255 - single).mean() < 1  # the uint8 blend rounds twice
    np.testing.assert_array_equal(single[masks == 0], images[masks == 0])


@pytest.mark.parametrize("flip", [0, 1])
def test_render_at_native_size_reproduces_cutout(library, flip):
    rgba = library[20].rgba[:, :: -1 if flip else 1]
    height, width = rgba.shape[:2]
    plan = Plan(
        20, *library.levels[20, 0], top=5, left=-10, height=height, width=width, flip=flip, blur_variance=0, coverage=0
    )
    (image,), (mask,) = render_plans(library, np.array([plan]), np.zeros((1, 200, 200, 3), np.uint8))
    np.testing.assert_allclose(mask[5 : 5 + height, : width - 10] * 255, rgba[:, 10:, 3], atol=1e-3)
    expected = rgba[..., :3] * (rgba[..., 3:] / 255)
    np.testing.assert_allclose(image[5 : 5 + height, : width - 10], expected[:, 10:], atol=1)


@with_both_libraries
@pytest.mark.parametrize("coverage", [0.1, 0.3, 0.5, 0.7])
def test_rendered_coverage_matches_target(request, library_fixture, coverage):
    _, masks = sample_plans_and_masks(request.getfixturevalue(library_fixture), 200, coverage=(coverage, coverage))
    assert (np.abs(masks.mean(axis=(1, 2)) - coverage) < 0.02).mean() >= 0.95


def test_box_rule_area_matches_equation_1(library):
    plan, _ = sample_plans_and_masks(library, 100, coverage=(0.4, 0.4), rule="box")
    np.testing.assert_allclose(plan.height * plan.width / (256 * 128), 0.4, atol=0.005)


@with_both_libraries
def test_box_rule_follows_class_prior(request, library_fixture):
    library = request.getfixturevalue(library_fixture)
    plan, masks = sample_plans_and_masks(library, 600, rule="box")
    is_strong = np.array([library[index].prior == "strong" for index in plan.cutout])
    touches_bottom = masks[:, -1].max(axis=1) > 0.25
    assert touches_bottom[is_strong].all()
    assert touches_bottom[~is_strong].mean() < 0.7
    assert masks[~is_strong, :32].any(axis=(1, 2)).mean() > 0.1


@with_both_libraries
@pytest.mark.parametrize("rule", ["hidden", "box"])
def test_plan_preserves_aspect_ratio(request, library_fixture, rule):
    library = request.getfixturevalue(library_fixture)
    plan, _ = sample_plans_and_masks(library, 300, rule=rule, bystanders=0)
    _, heights, widths = library.levels[plan.cutout, 0].T
    np.testing.assert_allclose(plan.height / plan.width, heights / widths, rtol=0.04)


@with_both_libraries
def test_class_frequencies_match_library(request, library_fixture):
    library = request.getfixturevalue(library_fixture)
    planner = Planner(library, Placement(surfaces=0, bystanders=0))
    sampled_counts = Counter(get_categories(library)[planner.plan(np.random.default_rng(1), 4000, 256, 128)[:, 0, 0]])
    library_counts = Counter(entry.category for entry in library.entries if not entry.held_out)
    object_counts = Counter(
        {name: count for name, count in library_counts.items() if not library.classes[name].surface}
    )
    for name, count in object_counts.items():
        assert abs(sampled_counts[name] / 4000 - count / object_counts.total()) < 0.03


@given(seeds, st.integers(32, 300), st.integers(32, 300), st.sampled_from([0, 1.5]))
def test_box_rule_puts_strong_classes_on_bottom_edge_at_any_size(library, seed, height, width, blur):
    rng = np.random.default_rng(seed)
    plans = Planner(library, Placement(classes=["car", "chair", "truck"], rule="box")).plan(rng, 8, height, width)[:, 0]
    image = rng.integers(0, 256, (height, width, 3), np.uint8)
    image = cv2.GaussianBlur(image, (0, 0), blur) if blur else image
    _, masks = render_plans(library, plans, np.stack([image] * 8), realism=True)
    assert masks[:, -1].max(axis=1).min() > 0.1


@pytest.mark.parametrize("region", REGIONS)
def test_region_contains_bulk_of_occlusion(library, region):
    plan, masks = sample_plans_and_masks(library, 100, coverage=0.25, region=region)
    top, left, bottom, right = np.rint(np.multiply(REGIONS[region], (256, 128) * 2)).astype(int)
    assert masks.mean() == pytest.approx(0.25, abs=0.01)
    assert masks[:, top:bottom, left:right].sum() / masks.sum() > 0.8
    assert len(set(plan.cutout)) > 20
    assert 30 < plan.flip.sum() < 70


@pytest.mark.parametrize(
    ("name", "min_meters", "max_meters"), [("car", 1.3, 2.6), ("chair", 0.8, 1.7), ("bystander", 1.7, 3.1)]
)
def test_occluder_size_is_within_depth_range(library, name, min_meters, max_meters):
    plan, _ = sample_plans_and_masks(library, 300, classes=name)
    heights_meters = plan.height / 256 * 1.85
    assert heights_meters.min() > min_meters
    assert np.quantile(heights_meters, 0.98) < max_meters


def test_larger_ground_occluders_extend_lower(library):
    plan, _ = sample_plans_and_masks(library, 400, classes="car")
    assert (plan.top + plan.height).min() >= 256
    assert np.corrcoef(plan.height, plan.top + plan.height)[0, 1] > 0.7


def test_occluders_follow_class_elevation(library):
    _, umbrellas = sample_plans_and_masks(library, 200, classes="umbrella")
    _, suitcases = sample_plans_and_masks(library, 200, classes="suitcase")
    assert umbrellas[:, :110].sum() > 0.85 * umbrellas.sum()
    assert suitcases[:, 128:].sum() > 0.99 * suitcases.sum()


def test_high_coverage_excludes_small_classes(library):
    plan, _ = sample_plans_and_masks(library, 300, coverage=0.5)
    assert not {"suitcase", "chair", "fire hydrant"} & set(get_categories(library)[plan.cutout])


def test_small_class_reaches_high_coverage_as_close_up(library):
    _, masks = sample_plans_and_masks(library, 100, coverage=0.5, classes="suitcase")
    np.testing.assert_allclose(masks.mean(axis=(1, 2)), 0.5, atol=0.02)


@pytest.mark.parametrize("name", ["door", "bystander"])
def test_tall_occluders_leave_subject_partly_visible(library, name):
    _, masks = sample_plans_and_masks(library, 300, classes=name)
    assert masks[:, :, 32:96].mean(axis=(1, 2)).max() < 0.85


@given(seeds, st.integers(48, 300), st.integers(48, 300), st.sampled_from(["pillar", "door", "car", "umbrella"]))
def test_rendered_coverage_matches_target_at_any_size(library, seed, height, width, name):
    plans = Planner(library, Placement(classes=name)).plan(np.random.default_rng(seed), 8, height, width)[:, 0]
    _, masks = render_plans(library, plans, np.zeros((8, height, width, 3), np.uint8))
    errors = np.abs(masks.mean(axis=(1, 2)) - Plan(*plans.T).coverage / 10_000)
    assert np.median(errors) < 0.02


def test_thin_class_without_size_keeps_its_frequency(library, tmp_path):
    oil.export(library, tmp_path / "cutouts")
    (tmp_path / "cutouts" / "pole").mkdir()
    for index in range(30):
        pole = np.full((300, 14, 4), (8 * index, 90, 90, 255), np.uint8)
        pole[:, :2, 3] = 0
        cv2.imwrite(str(tmp_path / "cutouts" / "pole" / f"{index}.png"), pole)
    (tmp_path / "cutouts" / "classes.toml").write_text('pole = { prior = "strong" }')
    mixed = oil.build(cutouts=tmp_path / "cutouts", output=tmp_path / "mixed.oil", keep_all=True).library
    plan, _ = sample_plans_and_masks(mixed, 600, classes=["pole", "car"])
    assert (get_categories(mixed)[plan.cutout] == "pole").mean() == pytest.approx(0.5, abs=0.08)


def test_box_rule_samples_only_objects(library):
    plan, _ = sample_plans_and_masks(library, 300, rule="box")
    assert set(get_categories(library)[plan.cutout]) <= set(list(oil.CLASSES)[:17])


@pytest.mark.parametrize("held_out", [False, True])
def test_held_out_selects_only_its_subset(library, held_out):
    plan, _ = sample_plans_and_masks(library, 300, held_out=held_out, bystanders=0)
    assert {library[index].held_out for index in plan.cutout} == {held_out}


@pytest.mark.parametrize(("pole_count", "expected_fraction"), [(2, 0.5), (12, 0.5), (45, 0.75)])
def test_custom_classes_get_at_least_half_of_their_kind(pole_count, expected_fraction):
    categories = ["pole"] * pole_count + ["car"] * 15 + ["wall"] * 20
    library = SimpleNamespace(
        classes=CLASSES | {"pole": OccluderClass("strong")},
        entries=[SimpleNamespace(category=category, held_out=False) for category in categories],
    )
    weights = Placement(surfaces=0.6, bystanders=0).compute_weights(library)
    assert weights[:pole_count].sum() == pytest.approx(0.4 * expected_fraction)
    assert weights[-21:].sum() == pytest.approx(0.6)
    assert set(Placement(rule="box").compute_weights(library)[: pole_count + 15]) == {1}
