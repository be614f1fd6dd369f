"""Vectorized operations on runs of consecutive array elements."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from fcformer.metrics.similarity import iter_slices

_MAX_BLOCK_PAIRS = 2**19
_MAX_BLOCK_ROWS = 8192


def mark_run_starts(*keys: np.ndarray) -> np.ndarray:
    """Return bool [N]: True for the first element, and wherever one of `keys`, each [N], differs from its previous."""
    is_start = np.ones(len(keys[0]), bool)
    is_start[1:] = np.any([key[1:] != key[:-1] for key in keys], axis=0)
    return is_start


def find_runs(is_start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the last index, each int64 [R], of the runs that begin where `is_start`, bool [N]."""
    first_indices = np.flatnonzero(is_start)
    return first_indices, np.append(first_indices, len(is_start))[1:] - 1


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate `range(starts[i], stops[i])` for all i. Return each value's i and the values, both int64 [M]."""
    lengths = stops - starts
    range_indices = np.repeat(np.arange(len(starts)), lengths)
    return range_indices, np.arange(len(range_indices)) + (stops - lengths.cumsum())[range_indices]


def iter_equal_pairs(keys: np.ndarray, other_keys: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield all (i, j) with `keys[i] == other_keys[j]`, in increasing i, as blocks of two int64 arrays."""
    order = other_keys.argsort(kind="stable")
    sorted_keys = other_keys[order]
    starts = sorted_keys.searchsorted(keys)
    stops = sorted_keys.searchsorted(keys, side="right")
    block_starts = np.flatnonzero(mark_run_starts((stops - starts).cumsum() // _MAX_BLOCK_PAIRS))
    for block in np.split(np.arange(len(keys)), block_starts[1:]):
        range_indices, positions = expand_ranges(starts[block], stops[block])
        yield block[range_indices], order[positions]


def compute_group_sums(values: np.ndarray, groups: np.ndarray, weights: np.ndarray, group_count: int) -> np.ndarray:
    """Return float32 [group_count, D]: the sum of `values` [N, D] times `weights` [N], by index in `groups` [N]."""
    sums = np.zeros((group_count, values.shape[1]), np.float32)
    for block in iter_slices(len(groups), _MAX_BLOCK_ROWS):  # this bounds the float32 copy of float16 values
        used_groups, rows = np.unique(groups[block], return_inverse=True)
        matrix = csr_array((weights[block].astype(np.float32), (rows, np.arange(len(rows)))))
        sums[used_groups] += matrix @ values[block].astype(np.float32, copy=False)
    return sums
