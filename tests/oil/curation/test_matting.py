import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from oil.curation.matting import extract_cutout


@pytest.mark.parametrize("radius", [30, 90, 300])
def test_extract_cutout_removes_background_inside_overshooting_mask(radius):
    side = 2 * radius + 3
    distance = np.hypot(*(np.indices((side, side)) - side // 2))
    red_on_green = np.where((distance <= radius)[..., None], [255, 0, 0], [0, 255, 0]).astype(np.uint8)
    rgba = extract_cutout(red_on_green, (distance <= radius + 1.4).astype(np.uint8))
    assert rgba[..., 1].max() == 0  # not even under transparent pixels
    assert max(rgba.shape) <= 384
    assert rgba[..., 3].mean() / 255 == pytest.approx(np.pi / 4, abs=0.05)
    assert ((rgba[..., 3] > 0) & (rgba[..., 3] < 255)).any()


def test_extract_cutout_preserves_thin_structures():
    stool = np.zeros((120, 100), np.uint8)
    stool[:60] = 1
    stool[:, 10:13] = 1
    alpha = extract_cutout(np.zeros((120, 100, 3), np.uint8), stool)[..., 3]
    assert len(alpha) >= 115
    assert alpha[100].max() > 200


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=70), elements=st.integers(0, 1)).filter(np.any))
def test_extract_cutout_is_visible_for_any_mask(mask):
    rgba = extract_cutout(np.full((*mask.shape, 3), 7, np.uint8), mask)
    assert rgba[..., 3].any()
    assert (rgba[..., :3] == 7).all()
