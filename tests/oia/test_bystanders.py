import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import oia
from oia.planning.bystanders import sample_bystander_indices


def create_uniform_crops(identities):
    """Create uint8 [N, 64, 32, 3] crops whose gray level is their identity, so a pasted pixel shows its source."""
    return np.broadcast_to(np.array(identities, np.uint8)[:, None, None, None], (len(identities), 64, 32, 3)).copy()


def get_pasted_levels(pasted, masks):
    """Return the median gray level under the opaque part of each image's mask."""
    return [round(float(np.median(image[mask > 0.999]))) for image, (mask,) in zip(pasted, masks, strict=True)]


@given(st.integers(0, 2**32), st.lists(st.sampled_from("abcd"), min_size=1, max_size=30))
def test_bystander_index_has_another_identity(seed, identities):
    indices = sample_bystander_indices(np.random.default_rng(seed), identities)
    if len(set(identities)) == 1:
        assert indices is None
    else:
        assert all(identities[index] != identity for index, identity in zip(indices, identities, strict=True))


def test_bystander_indices_are_uniform():
    rng = np.random.default_rng(0)
    counts = np.bincount([sample_bystander_indices(rng, "abacc")[0] for _ in range(900)], minlength=5)
    np.testing.assert_allclose(counts / 900, [0, 1 / 3, 0, 1 / 3, 1 / 3], atol=0.05)


@pytest.mark.parametrize("with_grad", [False, True])
def test_batch_bystanders_are_unharmonized_crops_of_other_identities(library, with_grad):
    identities = np.repeat([40, 90, 140, 190], 8)
    images = (torch.from_numpy(create_uniform_crops(identities)).permute(0, 3, 1, 2) / 255).requires_grad_(with_grad)
    pasted, masks = oia.Occlude(library, coverage=0.3, seed=0, bystanders=1).pair(images, people=identities)
    levels = np.array(get_pasted_levels(pasted.detach().permute(0, 2, 3, 1).numpy() * 255, masks.numpy()))
    assert set(levels) == set(identities)
    assert (levels != identities).all()


def test_bystander_frequency_matches_parameter(library):
    pastes = oia.Occlude(library, p=1, seed=0, bystanders=0.25).record(create_uniform_crops([0] * 1000)).pastes
    assert np.mean([paste.category == "bystander" for (paste,) in pastes]) == pytest.approx(0.25, abs=0.04)


def test_bystander_record_has_no_cutout_index(library):
    pastes = oia.Occlude(library, p=1, seed=0, classes="bystander").record(create_uniform_crops([0, 1])).pastes
    assert [paste.cutout for (paste,) in pastes] == [None, None]


def test_image_gets_one_bystander_at_maximum(library):
    pastes = (
        oia.Occlude(library, p=1, seed=0, occluders=3, bystanders=0.9).record(create_uniform_crops([0] * 50)).pastes
    )
    assert {[paste.category for paste in layers].count("bystander") for layers in pastes} <= {0, 1}


def test_single_image_bystanders_exclude_recent_crops(library):
    occlude = oia.Occlude(library, p=1, coverage=0.3, seed=0, bystanders=0.8)
    ages = []
    for index, crop in enumerate(create_uniform_crops(range(250))):
        pasted, mask, ((paste,),) = occlude.record(crop)
        if paste.category == "bystander":
            ages.append(index - get_pasted_levels([pasted], mask.numpy())[0])
    assert len(ages) > 100
    assert min(ages) >= 32


@pytest.mark.parametrize("identity", [None, "anna"])
def test_repeated_identity_does_not_occlude_itself(library, identity):
    occlude = oia.Occlude(library, p=1, seed=0, bystanders=0.9)
    crops = create_uniform_crops(range(200) if identity else [7] * 200)
    assert "bystander" not in {occlude.record(crop, identity).pastes[0][0].category for crop in crops}


def test_pickled_transform_contains_no_buffered_crop(library):
    occlude = oia.Occlude(library, p=0, seed=0)
    for crop in create_uniform_crops([201, *range(100, 200)]):
        occlude(crop)
    assert bytes([106]) * 1000 not in pickle.dumps(occlude)


def test_non_upright_images_get_no_bystander(library):
    pastes = oia.Occlude(library, p=1, seed=0, bystanders=0.9).record(np.zeros((40, 32, 32, 3), np.uint8)).pastes
    assert "bystander" not in {paste.category for (paste,) in pastes}


def test_bystander_only_settings_reject_single_image(library):
    with pytest.raises(oia.InputError, match="`bystanders`"):
        oia.Occlude(library, p=1, classes="bystander")(create_uniform_crops([0])[0])


def test_apply_samples_bystanders_within_split(library, tmp_path):
    splits = {"bounding_box_train": (10, 20, 30), "query": (110, 120), "bounding_box_test": (210, 220)}
    for split, levels in splits.items():
        (tmp_path / "data" / split).mkdir(parents=True)
        for level in levels:
            for camera in range(1, 5):
                name = f"{level % 100 + (level > 100) * 100:04}_c{camera}_{level}.png"
                Image.fromarray(create_uniform_crops([level])[0]).save(tmp_path / "data" / split / name)
    manifest = oia.apply(tmp_path / "data", tmp_path / "copy", library, coverage=0.3, bystanders=0.99)
    rows = [row for row in manifest.images if row.pastes[0].category == "bystander"]
    assert len(rows) > 24
    for row in rows:
        mask = np.asarray(Image.open(tmp_path / "copy" / row.mask)) / 255
        (level,) = get_pasted_levels([np.asarray(Image.open(tmp_path / "copy" / row.path))], [[mask]])
        assert level in splits[row.path.partition("/")[0]]
        assert not row.path.endswith(f"_{level}.png")
