import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import oia
from oia.planning.planner import Planner
from oia.rendering.batch import BatchRenderer
from oia.rendering.harmonization import measure_scene

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


def paste_vehicles(library, images, **options):
    """Return the occluded images as floats, and a bool mask of the occluders' opaque interiors."""
    occlude = oia.Occlude(library, coverage=0.4, seed=0, classes=["car", "truck"], **options)
    pasted, masks = occlude.pair(images)
    is_interior = [cv2.erode(mask, np.ones((9, 9), np.uint8)) > 0.999 for (mask,) in masks.numpy()]
    return pasted.astype(float), np.stack(is_interior)


def measure_edge_strength(planes, is_interior):
    """Return the 99th percentile of the horizontal gradient of `planes` [N, H, W] under the mask."""
    return np.percentile(np.abs(np.diff(planes, axis=2))[is_interior[:, :, 1:]], 99)


def create_block_images(channels):
    """Create 30 slightly blurred images of random 8 x 8 blocks: gray for 1 channel, colored for 3."""
    colors = np.random.default_rng(0).integers(60, 200, (30, 16, 8, channels), np.uint8)
    sharp = np.broadcast_to(colors, (30, 16, 8, 3)).repeat(8, 1).repeat(8, 2)
    return np.stack([cv2.GaussianBlur(image, (0, 0), 0.7) for image in sharp])


@pytest.mark.parametrize("sigma", [8, 12])
def test_harmonization_matches_image_noise(library, sigma):
    uniform = np.full((30, 128, 64, 3), (115, 115, 120), np.uint8)
    noisy = np.rint(uniform + np.random.default_rng(0).normal(0, sigma, uniform.shape)).astype(np.uint8)
    noise_free, is_interior = paste_vehicles(library, uniform)
    difference = (paste_vehicles(library, noisy)[0] - noise_free)[is_interior]
    assert 1.48 * np.median(np.abs(difference)) == pytest.approx(sigma, rel=0.35)


def test_harmonization_blurs_chroma_but_not_luma_on_tinted_gray_images(library):
    on_color, is_interior = paste_vehicles(library, create_block_images(channels=3))
    on_gray, _ = paste_vehicles(library, create_block_images(channels=1) + np.uint8([3, 0, 0]))
    chroma_edges = [measure_edge_strength(image[..., 0] - image[..., 2], is_interior) for image in (on_gray, on_color)]
    assert chroma_edges[0] < 0.85 * chroma_edges[1]
    assert measure_edge_strength(on_gray @ LUMA_WEIGHTS, is_interior) == pytest.approx(
        measure_edge_strength(on_color @ LUMA_WEIGHTS, is_interior), rel=0.15
    )


def create_mixed_images():
    """Create 30 noisy images, of which those at even indices are gray."""
    images = create_block_images(channels=3)
    images[::2] = create_block_images(channels=1)[::2]
    return images + np.random.default_rng(0).integers(30, size=(30, 128, 64, 1), dtype=np.uint8)


@pytest.mark.parametrize("classes", [["car", "truck"], ["bystander"]])
def test_pastes_are_gray_only_on_gray_images(library, classes):
    pasted, masks = oia.Occlude(library, coverage=0.4, seed=0, classes=classes).pair(create_mixed_images())
    chroma = np.ptp(pasted, axis=-1) * (masks[:, 0].numpy() > 0.99)
    assert not np.ptp(pasted[::2], axis=-1).any()
    assert chroma[1::2].max() > 40


def test_renderers_agree_on_gray_images(library):
    images = torch.from_numpy(create_mixed_images()) / 255
    plans = torch.from_numpy(Planner(library).plan(np.random.default_rng(0), 30, 128, 64))
    renderer = BatchRenderer(library, torch.device("cpu"), realism=True)
    single, _ = renderer.render(plans, images, images.flip(0))
    renderer.renders_per_image = False
    batch, _ = renderer.render(plans, images, images.flip(0))
    np.testing.assert_allclose(batch, single, atol=9 / 255)
    assert np.ptp(batch[::2].numpy(), axis=-1).max() < 1e-5


@given(st.integers(0, 2**32), st.integers(8, 300), st.integers(8, 300), st.sampled_from([1, 3]), st.floats(0.3, 3))
def test_scene_statistics_agree_for_pil_array_and_tensor(seed, height, width, channels, sigma):
    noise = np.random.default_rng(seed).integers(256, size=(height, width, channels), dtype=np.uint8)
    image = cv2.GaussianBlur(noise.repeat(3 // channels, axis=2), (0, 0), sigma)
    scene = measure_scene(image, 255)
    assert measure_scene(Image.fromarray(image), 255) == scene
    batch_scene = measure_scene(torch.from_numpy(image)[None] / 255, 1)
    for name, value in scene._asdict().items():
        tolerance = 1 if name == "chroma_radius" else 1e-3  # the radius is rounded to an integer
        np.testing.assert_allclose(getattr(batch_scene, name)[0].double(), value, rtol=1e-3, atol=tolerance)
