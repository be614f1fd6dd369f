"""Estimates of an occluder's coverage from summed-area tables, without rendering it."""

from typing import Any

import numpy as np

from oil.library import SILHOUETTE_SIDE

GRID_SHAPE = (16, 10)
"""The rows and columns of the grid that tracks which parts of a subject are still visible."""

_TABLE_SIDE = SILHOUETTE_SIDE + 1


class CoverageEstimator:
    """Summed-area tables of `silhouettes`, uint8 [N, 32, 32], which give the opaque area of any rectangle in O(1)."""

    def __init__(self, silhouettes: np.ndarray) -> None:
        tables = silhouettes.cumsum(axis=1, dtype=np.float32).cumsum(axis=2) / (255 * SILHOUETTE_SIDE**2)
        self._tables = np.pad(tables, ((0, 0), (1, 0), (1, 0))).ravel()

    def estimate_coverage(self, cutout: np.ndarray, boxes: np.ndarray, grid: tuple[int, int] = (1, 1)) -> np.ndarray:
        """Estimate the area that each cut-out occludes in each cell of a grid over the image.

        Args:
            cutout: int [...]: indices of silhouettes.
            boxes: float32 [4, ...]: top, left, height and width, normalized to the image.
            grid: The number of rows and columns.

        Returns:
            float [rows, columns, ...], as fractions of the whole image's area.
        """
        top, left, height, width = boxes
        edge_shape = (-1,) + (1,) * top.ndim
        row_edges = np.arange(grid[0] + 1, dtype=np.float32).reshape(edge_shape) / grid[0]
        column_edges = np.arange(grid[1] + 1, dtype=np.float32).reshape(edge_shape) / grid[1]
        y = ((row_edges - top) / height)[:, None]
        x = ((column_edges - left) / width)[None]
        corners = self._interpolate_tables(cutout, y, x)
        opaque_fraction = corners[1:, 1:] - corners[1:, :-1] - corners[:-1, 1:] + corners[:-1, :-1]
        return opaque_fraction * (height * width)

    def estimate_added_coverage(self, cutout: np.ndarray, boxes: np.ndarray, visible: np.ndarray | None) -> np.ndarray:
        """Estimate the fraction of the image that each cut-out would occlude and that no previous occluder does.

        Args:
            cutout: int [...]: indices of silhouettes.
            boxes: float32 [4, ...]: top, left, height and width, normalized to the image.
            visible: float32 [*GRID_SHAPE, ...]: each grid cell's weight, which is 1 if it is wholly visible and 0 if it
                is occluded. None if nothing is occluded yet.

        Returns:
            float [...] in [0, 1].
        """
        if visible is None:
            return self.estimate_coverage(cutout, boxes)[0, 0]
        return (self.estimate_coverage(cutout, boxes, GRID_SHAPE) * visible).sum(axis=(0, 1))

    def _interpolate_tables(self, cutout: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the opaque fraction of each silhouette `cutout` that is above `y` and left of `x`.

        `y` and `x` are normalized to the cut-out's box, and the result has the broadcast shape of the three arguments.
        """
        y_weight, row = _locate_cells(y)
        x_weight, column = _locate_cells(x)
        index = (cutout * _TABLE_SIDE + row) * _TABLE_SIDE + column
        index_below = index + _TABLE_SIDE
        above = interpolate_linear(self._tables.take(index), self._tables.take(index + 1), x_weight)
        below = interpolate_linear(self._tables.take(index_below), self._tables.take(index_below + 1), x_weight)
        return interpolate_linear(above, below, y_weight)


def interpolate_linear(start: Any, end: Any, weight: Any) -> Any:
    """Interpolate linearly from `start`, at a `weight` of 0, to `end`, at 1. Arrays broadcast."""
    return start + (end - start) * weight


def _locate_cells(coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset within a silhouette's cell, in [0, 1), and the cell's index, for normalized `coordinates`.

    Coordinates outside [0, 1] are clamped.
    """
    position = coordinates * SILHOUETTE_SIDE
    position = np.maximum(position, 0)
    position = np.minimum(position, SILHOUETTE_SIDE - 1e-3)
    cell = np.floor(position)
    return position - cell, cell.astype(np.intp)
