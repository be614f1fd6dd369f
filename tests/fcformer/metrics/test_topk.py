import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fcformer.metrics.topk import TopK


@given(st.integers(0, 2**32), st.integers(1, 60), st.integers(1, 12), st.integers(1, 9))
def test_topk_equals_stable_sort_of_full_rows(seed, size, k, blocks):
    similarities = np.random.default_rng(seed).integers(-6, 7, (7, size)).astype(np.float32)  # many tie
    top_k = TopK(7, min(k, size))
    for columns in np.array_split(np.arange(size), min(blocks, size)):
        for rows in (slice(0, 3), slice(3, 7)):
            top_k.add(rows, similarities[rows, columns], columns)
    expected = np.argsort(-similarities, kind="stable")[:, :k]
    np.testing.assert_array_equal(top_k.columns, expected)
    np.testing.assert_array_equal(top_k.similarities, np.take_along_axis(similarities, expected, 1))


def test_topk_add_accepts_per_row_columns():
    top_k = TopK(2, 1)
    top_k.add(slice(None), np.array([[1, 2], [4, 3]], np.float32), np.array([[10, 20], [30, 40]]))
    assert top_k.columns.tolist() == [[20], [30]]


def test_topk_leaves_slot_empty_for_excluded_column():
    top_k = TopK(1, 2)
    top_k.add(slice(None), np.array([[-np.inf, 0.5, -np.inf]], np.float32), np.arange(3))
    assert top_k.similarities.tolist() == [[0.5, -np.inf]]
