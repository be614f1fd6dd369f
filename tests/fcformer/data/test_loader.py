import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fcformer.data.augment import AugmentParams, EpochPlanner
from fcformer.data.loader import BASELINES
from fcformer.data.sampler import PKSampler
from fcformer.data.training_set import Samples
from fcformer.recipes import load_recipe
from fcformer.recipes.settings import BatchSettings
from fcformer_io.images import read_rgb, resize
from fcformer_io.reid import find_data
from fcformer_io.reid.frame_metadata import FRAME_METADATA_DTYPE, NO_FRAME_METADATA
from oia.planning.bystanders import BYSTANDER_INDEX
from oia.planning.planner import UNUSED, Plan
from oia.rendering.batch import paste_batch
from oia.rendering.harmonization import measure_scene
from oia.rendering.single_image import render_plan

FIRST_PLAN_COLUMN = len(AugmentParams._fields)


@given(st.lists(st.integers(1, 12), min_size=3, max_size=20), st.integers(1, 5), st.integers(0, 2**32), st.booleans())
def test_pk_batch_has_p_identities_and_k_distinct_crops(counts, group_size, seed, has_cameras):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    cameras = rng.integers(-1, 3, len(labels)) if has_cameras else None
    sampler = PKSampler(labels, BatchSettings(3, group_size), cameras=cameras)
    for batch in sampler.sample_epoch(rng).reshape(-1, 3, group_size):
        identities = labels[batch]
        assert (identities == identities[:, :1]).all()
        assert len(set(identities[:, 0])) == 3
        assert [len(set(crops)) for crops in batch] == [
            min(group_size, counts[identity]) for identity in identities[:, 0]
        ]


def test_pk_group_spans_all_cameras():
    labels = np.repeat(np.arange(4), 20)
    cameras = np.tile(np.repeat(np.arange(4), 5), 4)
    sampler = PKSampler(labels, BatchSettings(4, 4), cameras=cameras)
    groups = sampler.sample_epoch(np.random.default_rng(0)).reshape(-1, 4)
    assert np.sort(cameras[groups]).tolist() == [[0, 1, 2, 3]] * 20
    assert sorted(groups.ravel()) == list(range(80))


def test_pk_epoch_covers_nearly_all_crops():
    labels = np.repeat(np.arange(200), np.arange(200) % 6 * 4 + 4)
    seen = PKSampler(labels, BatchSettings(4, 4)).sample_epoch(np.random.default_rng(0))
    assert len(np.unique(seen)) >= 0.99 * len(labels)


@pytest.fixture
def samples(market):
    return Samples.from_datasets([find_data(market)])


def test_planner_follows_recipe_seed_and_epoch(market, samples, library):
    split = find_data(market).train
    planner = EpochPlanner(samples, library, load_recipe("tiny", ["p=0.7", "crop=0.3"]))
    np.testing.assert_array_equal(planner.plan_epoch(3), planner.plan_epoch(3))
    assert (planner.plan_epoch(3) != planner.plan_epoch(4)).any()
    choices = AugmentParams.from_batch(
        torch.from_numpy(np.concatenate([planner.plan_epoch(epoch) for epoch in range(30)])).flatten(0, 1)
    )
    known = choices.camera >= 0
    cameras = np.array(samples.sources[0].cameras)
    np.testing.assert_array_equal(np.unique(split.ids)[choices.label], split.ids[choices.image])
    np.testing.assert_array_equal(cameras[choices.camera[known]], split.cameras[choices.image[known]])
    fractions = [flags.float().mean() for flags in (choices.flip, ~known, choices.is_cropped, choices.is_occluded)]
    np.testing.assert_allclose(fractions, [0.5, 0.2, 0.3, 0.7], atol=0.04)
    assert choices.shift_y.unique().tolist() == [-2, -1, 0, 1, 2]


def test_mixed_cameras_increases_cameras_per_group(samples):
    def count_cameras_per_group(is_mixed):
        planner = EpochPlanner(samples, None, load_recipe("tiny", [f"mixed_cameras={is_mixed}", "images=3"]))
        groups = samples.cameras[planner.plan_epoch(0)[..., 0]].reshape(-1, 3)
        return np.mean([len(set(group)) for group in groups])

    assert count_cameras_per_group(True) > count_cameras_per_group(False) + 0.3


def test_views_match_per_image_reference(market, library, create_trainer):
    loader = create_trainer("crop=0.5", "bystanders=0", "colour=0").loader
    paths = find_data(market).train.paths
    batch = torch.from_numpy(loader.planner.plan_epoch(0)[0])
    pixels = torch.from_numpy(library.pixels)
    for row, holistic, occluded in zip(batch, *next(loader.iter_batches(0)).views.chunk(2), strict=True):
        image, _, _, flip, shift_y, shift_x, is_cropped, rows, left, columns = row[:10].tolist()
        expected = torch.from_numpy(resize(read_rgb(paths[image]), 64, 32)).permute(2, 0, 1) / 255
        expected = torch.nn.functional.pad(expected.flip(2) if flip else expected, (2, 2, 2, 2))
        expected = expected[:, 2 - shift_y : 66 - shift_y, 2 - shift_x : 34 - shift_x]
        torch.testing.assert_close(holistic, expected)
        crop = expected.permute(1, 2, 0)[None]
        pasted = paste_batch(pixels, row[None, FIRST_PLAN_COLUMN:], crop, measure_scene(crop, 1))[0].permute(0, 3, 1, 2)
        box = torch.nn.functional.interpolate(
            expected[None, :, :rows, left : left + columns], (64, 32), mode="bilinear"
        )
        tolerance = 1e-5 if is_cropped else 9 / 255
        torch.testing.assert_close(occluded, (box if is_cropped else pasted)[0], atol=tolerance, rtol=0)


@pytest.mark.parametrize(("sides", "min_width"), [(0, 32), (1, 18)])
def test_crop_box_keeps_top_and_minimum_size(samples, sides, min_width):
    planner = EpochPlanner(samples, None, load_recipe("tiny", ["crop=1", f"crop_sides={sides}"]))
    boxes = AugmentParams.from_batch(
        torch.from_numpy(np.concatenate([planner.plan_epoch(n) for n in range(20)])).flatten(0, 1)
    )
    right = boxes.first_column + boxes.kept_columns
    assert boxes.kept_rows.min() >= 32
    assert boxes.kept_columns.min() == min_width
    assert ((boxes.first_column == 0) | (right == 32)).all()


def test_color_jitter_is_mild_and_equal_in_both_views(create_trainer):
    plain = next(create_trainer("crop=0", "colour=0").loader.iter_batches(0))
    changed = next(create_trainer("crop=0", "colour=0.2").loader.iter_batches(0))
    gains = (changed.views.mean(dim=(2, 3)) / plain.views.mean(dim=(2, 3)))[:32]
    assert 0.06 < gains.std() < 0.2
    assert 0.005 < (gains[:, 0] - gains[:, 2]).std() < 0.1
    assert not find_changed_pixels(changed)[changed.masks[32:, 0] == 0].any()


def find_changed_pixels(batch):
    holistic, occluded = batch.views.chunk(2)
    return (holistic - occluded).abs().amax(dim=1) > 1e-4


@pytest.mark.parametrize("occluder", ["library", *BASELINES])
def test_every_occluder_changes_views_deterministically_by_step(create_trainer, occluder):
    loader = create_trainer(f"occluder={occluder}", "crop=0").loader
    first, second, third, fourth = itertools.islice(loader.iter_batches(0), 4)
    assert find_changed_pixels(first).any(dim=(1, 2)).all()
    assert (find_changed_pixels(first) != find_changed_pixels(second)).any()
    assert torch.equal(next(loader.iter_batches(2)).views, third.views)
    assert torch.equal(next(loader.iter_batches(3)).views, fourth.views)


@pytest.mark.parametrize(("setting", "placement_count"), [("true", 1), ("false", 32)])
def test_same_on_batch_uses_one_placement(samples, library, setting, placement_count):
    recipe = load_recipe("tiny", [f"same_on_batch={setting}", "bystanders=0.5", "crop=0"])
    plans = EpochPlanner(samples, library, recipe).plan_epoch(0)[..., FIRST_PLAN_COLUMN:]
    assert [len(np.unique(batch, axis=0)) for batch in plans] == [placement_count, placement_count]
    assert (plans[0, 0] != plans[1, 0]).any()


def test_multiple_occluders_split_coverage(create_trainer):
    loader = create_trainer("occluders=1,3", "coverage=0.4", "crop=0", "realism=false", "bystanders=0").loader
    assert set((loader.planner.plan_epoch(0)[..., FIRST_PLAN_COLUMN::11] != UNUSED).sum(axis=-1).ravel()) == {1, 2, 3}
    assert find_changed_pixels(next(loader.iter_batches(0))).float().mean().item() == pytest.approx(0.43, abs=0.05)


@pytest.mark.parametrize("p", [0, 0.5])
def test_single_stream_gets_one_view_per_crop(create_trainer, p):
    holistic, occluded = next(create_trainer().loader.iter_batches(0)).views.chunk(2)
    loader = create_trainer("streams=single", f"p={p}").loader
    is_occluded = AugmentParams.from_batch(torch.from_numpy(loader.planner.plan_epoch(0)[0])).is_occluded == 1
    assert is_occluded.float().mean().item() == pytest.approx(p, abs=p / 2)
    assert torch.equal(next(loader.iter_batches(0)).views, occluded.where(is_occluded[:, None, None, None], holistic))


def test_step_limit_caps_default_but_not_paper_recipe():
    def count_steps(recipe, crops):
        labels = np.arange(crops) // 20
        frame_metadata = np.repeat(np.array([NO_FRAME_METADATA], FRAME_METADATA_DTYPE), len(labels))
        return EpochPlanner(
            Samples(labels, labels, labels, labels, frame_metadata, labels, ()), None, load_recipe(recipe)
        ).total_steps

    assert count_steps("default", 12_936) == 45 * 202
    assert count_steps("default", 300_000) == 30_000
    assert count_steps("paper", 300_000) == 120 * 4687


@pytest.mark.parametrize("streaming", ["true", "false"])
def test_bystander_is_pasted_from_another_identity(market, library, create_trainer, streaming):
    loader = create_trainer("bystanders=0.5", "crop=0", "flip=0", "colour=0", f"streaming={streaming}").loader
    split = find_data(market).train
    planned = loader.planner.plan_epoch(0)[0]
    choices = AugmentParams.from_batch(torch.from_numpy(planned))
    views, _, _, masks, *_ = next(loader.iter_batches(0))
    rows = np.flatnonzero(planned[:, FIRST_PLAN_COLUMN] == BYSTANDER_INDEX)
    assert 8 <= len(rows) <= 24
    for row in rows:
        bystander_row = choices.bystander_image[row]
        crop = resize(read_rgb(split.paths[bystander_row]), 64, 32)
        expected = views[row].permute(1, 2, 0).numpy().copy()
        render_plan(library, Plan(*planned[row, FIRST_PLAN_COLUMN:].tolist()), expected, bystander_image=crop)
        assert split.ids[bystander_row] != split.ids[choices.image[row]]
        assert masks[len(planned) + row].mean() > 0.03
        np.testing.assert_allclose(views[len(planned) + row].permute(1, 2, 0), expected, atol=1e-5)
