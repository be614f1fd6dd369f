"""`Matching` gives the same masks for crops from cameras and from video."""

import numpy as np
import pytest

from fcformer.metrics.cmc import Labelled
from fcformer.metrics.matching import Matching
from fcformer_io.reid.frame_metadata import FRAME_METADATA_DTYPE

ALL_ROWS = slice(None)


def test_masks_of_camera_crops_exclude_query_camera():
    crops = Labelled(np.empty((4, 0)), ["a", "a", "a", "b"], [1, 1, 2, 1])
    matching = Matching(crops, crops)
    assert matching.get_positive_mask(ALL_ROWS)[0].tolist() == [False, False, True, False]
    assert matching.get_negative_mask(ALL_ROWS)[0].tolist() == [False, False, False, True]
    assert not matching.has_near_duplicates


@pytest.mark.parametrize("seed", range(20))
def test_masks_of_video_crops_equal_definition(seed):
    rng = np.random.default_rng(seed)
    ids = rng.integers(8, size=24)
    frames = rng.integers(1, 12, size=24)
    is_named = (rng.random(8) < seed / 15)[ids]
    frame_metadata = np.array(list(zip(frames, frames / 2, 0 * frames, is_named, strict=True)), FRAME_METADATA_DTYPE)
    crops = Labelled(np.empty((24, 0)), ids, ["door"] * 24, frame_metadata=frame_metadata)
    is_same_identity = ids[:, None] == ids
    cooccurs = is_same_identity @ (frames[:, None] == frames) @ is_same_identity
    negative_mask = ~is_same_identity & (cooccurs | (is_named[:, None] & is_named))
    positive_mask = is_same_identity & (abs(frames[:, None] - frames) >= 4) & negative_mask.any(axis=1, keepdims=True)

    matching = Matching(crops, crops)
    np.testing.assert_array_equal(matching.get_negative_mask(ALL_ROWS), negative_mask)
    np.testing.assert_array_equal(matching.get_positive_mask(slice(3, 9)), positive_mask[3:9])
    np.testing.assert_array_equal(matching.count_negatives(ALL_ROWS), negative_mask.sum(axis=1))
    assert matching.has_near_duplicates
