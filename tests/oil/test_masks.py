import itertools

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask

from fcformer_io import InputError
from oil.masks import decode_mask

masks = arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=70), elements=st.integers(0, 1)).filter(np.any)


def decode_full_mask(segmentation, height, width):
    region = decode_mask(msgspec.Raw(msgspec.json.encode(segmentation)), height, width)
    full_mask = np.zeros((height, width), np.uint8)
    full_mask[region.window] = region.mask
    return full_mask


@given(masks)
def test_decode_mask_round_trips_compressed_and_uncompressed_rle(mask):
    compressed = coco_mask.encode(np.asfortranarray(mask))["counts"].decode()
    runs = [0] * int(mask[0, 0]) + [len(list(run)) for _, run in itertools.groupby(mask.ravel(order="F"))]
    for counts in (compressed, runs):
        np.testing.assert_array_equal(decode_full_mask({"size": mask.shape, "counts": counts}, *mask.shape), mask)


@given(st.lists(st.lists(st.tuples(*[st.integers(-2000, 9000)] * 2), min_size=3, max_size=8), min_size=1, max_size=3))
def test_decode_mask_matches_pycocotools_on_polygons(hundredths):
    polygons = [(np.ravel(points) / 100).tolist() for points in hundredths]
    expected = coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, 60, 80)))
    if expected.sum() > 1:
        assert (
            decode_full_mask(polygons, 60, 80) != expected
        ).sum() <= 1  # 1 polygon in 5,000 rounds a tie differently
    elif not expected.any():
        with pytest.raises(InputError, match="no pixel"):
            decode_full_mask(polygons, 60, 80)


def test_decode_mask_keeps_tip_of_thin_polygon():
    assert decode_full_mask([[0, 0, 1.3, 0, 1.5, 3]], 60, 80)[:3, :2].tolist() == [[1, 0], [0, 1], [0, 1]]


def test_decode_mask_merges_polygons_and_ignores_isolated_points():
    expected = np.zeros((10, 20), np.uint8)
    expected[1:4, 2:6] = 1
    expected[5:9, 10:18] = 1
    polygons = [[2, 1, 6, 1, 6, 4, 2, 4], [3, 3], [10, 5, 18, 5, 18, 9, 10, 9]]
    np.testing.assert_array_equal(decode_full_mask(polygons, 10, 20), expected)


@pytest.mark.parametrize(
    "segmentation",
    [
        [[1, 1, 5, 5]],
        [[1, 1, 5, 1, 5, 5, 1]],
        [[0, 0, 1e12, 0, 5, 5]],
        [[1, 1, 1, 1, 1, 1]],
        [[1, 1, "nan", 1, 5, 5]],
        {"size": [10, 10], "counts": [5, 5]},
        {"size": [10, 10], "counts": [-5, 105]},
        {"size": [10, 10], "counts": "o" * 50},
        {"size": [20, 5], "counts": [50, 50]},
        "mask.png",
    ],
)
def test_decode_mask_rejects_invalid_segmentation(segmentation):
    with pytest.raises(InputError):
        decode_full_mask(segmentation, 10, 10)
