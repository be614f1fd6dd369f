import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors

import oia

MASKING_BASELINES = [oia.RandomErasing, oia.CutOut, oia.CutMix, oia.MixUp]
BATCH = torch.rand(12, 3, 64, 32, generator=torch.Generator().manual_seed(0))
UNIFORM_BATCH = (torch.arange(12) / 12).view(12, 1, 1, 1).expand(12, 3, 64, 32)


with_all_baselines = pytest.mark.parametrize("baseline", [*MASKING_BASELINES, oia.PartialCrop])
with_all_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@with_all_baselines
@with_all_devices
def test_pair_returns_images_and_mask_on_input_device(baseline, device):
    images = BATCH.to(device)
    changed, mask = baseline(seed=1).pair(images)
    assert changed.shape == images.shape
    assert mask.shape == (12, 1, 64, 32)
    assert mask.dtype == torch.float32
    assert mask.device == images.device


@with_all_baselines
@with_all_devices
def test_pair_augments_images_independently_regardless_of_p(baseline, device):
    images = BATCH.to(device)
    changed, mask = baseline(p=0, seed=1).pair(images)
    assert (changed != images).flatten(1).any(dim=1).all()
    assert len(mask.unique(dim=0)) > 6


@with_all_baselines
@with_all_devices
def test_seed_reproduces_pair_after_pickling(baseline, device):
    images = BATCH.to(device)
    expected, _ = baseline(p=0, seed=1).pair(images)
    repeated, _ = pickle.loads(pickle.dumps(baseline(seed=1))).pair(images)
    assert torch.equal(repeated, expected)


@with_all_baselines
@with_all_devices
def test_zero_probability_leaves_images_unchanged(baseline, device):
    images = BATCH.to(device)
    assert torch.equal(baseline(p=0, seed=1)(images), images)


@with_all_baselines
def test_pair_preserves_global_torch_rng_state(baseline):
    state = torch.get_rng_state()
    baseline(seed=1).pair(BATCH)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("baseline", MASKING_BASELINES)
@with_all_devices
def test_pair_changes_only_masked_pixels(baseline, device):
    images = BATCH.to(device)
    changed, mask = baseline(seed=1).pair(images)
    assert torch.equal(changed * (mask == 0), images * (mask == 0))


@with_all_baselines
def test_input_types_give_same_result(baseline):
    pixels = (BATCH * 255).byte()
    expected = baseline(p=1, seed=0)(pixels).permute(0, 2, 3, 1)
    arrays = pixels.permute(0, 2, 3, 1).numpy()
    np.testing.assert_array_equal(baseline(p=1, seed=0)(arrays), expected)
    np.testing.assert_array_equal(np.stack(baseline(p=1, seed=0)(list(map(Image.fromarray, arrays)))), expected)
    np.testing.assert_allclose(baseline(p=1, seed=0, max_value=255)(arrays.astype(np.float32)), expected, atol=0.51)


@with_all_baselines
def test_video_frames_get_same_mask(baseline):
    mask = baseline(seed=0).pair(tv_tensors.Video(BATCH.view(4, 3, 3, 64, 32)))[1].view(4, 3, -1)
    assert (mask == mask[:, :1]).all()


@pytest.mark.parametrize("baseline", [oia.CutMix, oia.MixUp])
def test_mixing_blends_another_identity_by_mask_weight(baseline):
    identities = torch.arange(12) // 6
    changed, mask = baseline(seed=0).pair(UNIFORM_BATCH, identities)
    for index in range(12):
        is_masked = mask[index, 0] > 0
        original = UNIFORM_BATCH[index, 0, 0, 0]
        weight = mask[index, 0][is_masked][0]
        partner = ((changed[index, 0][is_masked][0] - original) / weight + original) * 12
        assert abs(partner - partner.round()) < 1e-2
        assert identities[int(partner.round())] != identities[index]


@pytest.mark.parametrize("baseline", [oia.CutMix, oia.MixUp])
def test_mixing_rejects_single_image(baseline):
    with pytest.raises(oia.InputError, match=baseline.__name__):
        baseline(seed=0).pair(UNIFORM_BATCH[0])


def test_random_erasing_area_matches_scale():
    erased = oia.RandomErasing(scale=(0.2, 0.2), seed=0).pair(BATCH)[1]
    np.testing.assert_allclose(erased.mean(dim=(1, 2, 3)), 0.2, atol=0.015)


def test_cutout_area_matches_side():
    assert oia.CutOut(side=0.25, seed=0).pair(BATCH)[1].sum(dim=(1, 2, 3)).max() == 12 * 12


def test_partial_crop_resizes_kept_rows():
    cropped, removed_mask = oia.PartialCrop(keeps=(0.5, 0.5), seed=0).pair(BATCH)
    torch.testing.assert_close(cropped, torch.nn.functional.interpolate(BATCH[:, :, :32], (64, 32), mode="bilinear"))
    assert removed_mask[:, :, :32].max() == 0
    assert removed_mask[:, :, 32:].min() == 1


@pytest.mark.parametrize(
    ("baseline", "options"),
    [
        (oia.RandomErasing, {"scale": (0.5, 0.1)}),
        (oia.CutOut, {"side": 0}),
        (oia.MixUp, {"alpha": 0}),
        (oia.PartialCrop, {"keeps": 1}),
    ],
)
def test_invalid_option_error_names_parameter(baseline, options):
    with pytest.raises(oia.InputError, match=next(iter(options))):
        baseline(**options)
