"""Joining rings into one polygon, for formats whose polygons have no holes or only one piece."""

import functools

import numpy as np


def join_rings(rings: list[np.ndarray]) -> np.ndarray:
    """Merge `rings`, each [k, 2], into one polygon [n, 2], with a zero-width bridge between their nearest vertices."""
    return functools.reduce(_join_pair, rings)


def _join_pair(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Merge two closed polygons, [n, 2] and [m, 2], into one [n + m + 2, 2], bridged at their nearest vertices."""
    distances = np.square(first[:, None] - second).sum(axis=2)
    first_index, second_index = divmod(int(distances.argmin()), len(second))
    rotated_second = [second[second_index:], second[: second_index + 1]]
    return np.concatenate([first[: first_index + 1], *rotated_second, first[first_index:]])
