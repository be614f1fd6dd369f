"""Blockwise cosine similarity and nearest-neighbor search, in NumPy or on a torch device."""

from collections.abc import Iterable, Iterator
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import cv2
import numpy as np

from fcformer.metrics.matching import Matching
from fcformer.metrics.topk import TopK
from fcformer_io.errors import InputError

SimilarityBlocks = Iterable[tuple[slice, np.ndarray]]
"""Consecutive query slices, each with its similarities to the gallery, float [n, G].

A consumer may modify a block, but the next iteration may overwrite it.
"""
_MAX_BLOCK_ELEMENTS = 2**24


class Neighbors(NamedTuple):
    """The k nearest neighbors of each of N crops among the same N crops."""

    indices: np.ndarray
    """int [N, k]: the crop itself, then its neighbors by decreasing similarity."""
    similarities: np.ndarray
    """float32 [N, k]."""
    min_similarities: np.ndarray
    """float32 [N]: each crop's lowest similarity to any of the N crops."""


class SimilarityBackend:
    """Computes cosine similarities in blocks of bounded size, in NumPy.

    All features are float32 [N, D] and L2-normalized.
    """

    tile_size = 2000

    def iter_blocks(self, queries: Any, gallery: Any) -> SimilarityBlocks:
        """Return an iterator of query slices, each with its similarities to `gallery` as a NumPy block [n, G].

        The next iteration may overwrite a block.
        """
        return ((rows, self._to_numpy(block)) for rows, block in self._iter_device_blocks(queries, gallery))

    def find_nearest(
        self, queries: Any, gallery: Any, k: int, matching: Matching | None = None, other_cameras: bool = False
    ) -> TopK:
        """Return the indices and cosine similarities, [Q, k], of the `k` nearest `gallery` rows to each of `queries`.

        `k` is limited to the gallery size. A slot that no eligible crop fills has similarity -inf.

        Args:
            matching: The labels of both, used to exclude the same person's crops from video frames close in time to the
                query's. Those include the query itself without its synthetic occlusion.
            other_cameras: Also exclude crops from the query's camera. Requires `matching`.
        """
        top_k = TopK(len(queries), min(k, len(gallery)))
        for rows, block in self._iter_device_blocks(queries, gallery):
            if matching and other_cameras:
                cameras = matching.cameras
                gallery_cameras = self._to_device(cameras[1])
                is_same_camera = (self._to_device(cameras[0][rows, None]) == gallery_cameras) & (gallery_cameras >= 0)
                block[is_same_camera] = -np.inf
            if matching:
                block[tuple(map(self._to_device, matching.find_near_duplicates(rows)))] = -np.inf
            top_k.add(rows, *self._select_candidates(block, k, 0))
        return top_k

    def find_neighbors(self, features: np.ndarray, k: int) -> Neighbors:
        """Find the `k` nearest neighbors of each row of `features` among its rows; all rows if there are fewer."""
        count = len(features)
        device_features = self._to_device(features)
        top_k = TopK(count, min(k, count))
        min_similarities = np.ones(count, np.float32)

        def add_tile(tile: Any, rows: slice, columns: slice) -> None:
            """Merge the similarities `tile` of `rows` to `columns` into the running top k and row minima."""
            top_k.add(rows, *self._select_candidates(tile, k, columns.start))
            min_similarities[rows] = np.minimum(min_similarities[rows], self._compute_row_minima(tile))

        # Similarity is symmetric, so each off-diagonal tile also serves as its transpose.
        for rows, columns in combinations_with_replacement(iter_slices(count, self.tile_size), 2):
            tile = self._compute_dot_products(device_features[rows], device_features[columns])
            if rows == columns:
                diagonal = np.arange(len(tile))
                tile[diagonal, diagonal] = 2  # ranks each crop first, even before a duplicate
            else:
                add_tile(self._get_transpose(tile), columns, rows)
            add_tile(tile, rows, columns)
        return Neighbors(top_k.columns, top_k.similarities.clip(max=1), min_similarities)

    def _iter_device_blocks(self, queries: Any, gallery: Any) -> Iterator[tuple[slice, Any]]:
        """Yield each query slice with its similarities to `gallery`, [n, G] on the device, in one reused buffer."""
        device_gallery = self._to_device(gallery)
        block = None
        for rows in iter_row_slices(len(queries), len(gallery)):
            buffer = None if block is None else block[: rows.stop - rows.start]  # reuse is faster than allocation
            block = self._compute_dot_products(self._to_device(queries[rows]), device_gallery, buffer)
            yield rows, block

    def _to_device(self, features: Any) -> Any:
        return np.asarray(features)

    def _to_numpy(self, block: Any) -> np.ndarray:
        return block

    def _compute_dot_products(self, left: Any, right: Any, out: Any = None) -> Any:
        """Return `left @ right.T`, written to `out` if it is not None."""
        return np.matmul(left, right.T, out=out)

    def _get_transpose(self, block: Any) -> Any:
        return cv2.transpose(block)

    def _select_candidates(self, block: Any, k: int, first_column: int) -> tuple[np.ndarray, np.ndarray]:
        """Return (similarities, gallery indices) that include at least the `k` highest in each row of `block`.

        `first_column` is the gallery index of the block's first column. This NumPy version returns the whole block.
        """
        return block, first_column + np.arange(block.shape[1])

    def _compute_row_minima(self, block: Any) -> np.ndarray:
        return block.min(1)


class TorchSimilarityBackend(SimilarityBackend):
    """Computes cosine similarities on a torch device, and copies only the results to the host."""

    tile_size = 8192

    def __init__(self, device: str) -> None:
        from fcformer_io.torch.devices import pick_device

        self.device = pick_device(device)

    def _to_device(self, features: Any) -> Any:
        """Copy an array to the device, or return a tensor unchanged. Raise `InputError` if memory runs out."""
        import torch

        from fcformer_io.torch.devices import explain_out_of_memory

        with explain_out_of_memory(self.device, 'Pass `device="cpu"`.'):
            return features if isinstance(features, torch.Tensor) else torch.tensor(features, device=self.device)

    def _to_numpy(self, block: Any) -> np.ndarray:
        return block.cpu().numpy()

    def _compute_dot_products(self, left: Any, right: Any, out: Any = None) -> Any:
        """Return `left @ right.T`, written to `out` if it is not None."""
        import torch

        return torch.mm(left, right.T, out=out)

    def _get_transpose(self, block: Any) -> Any:
        return block.T.contiguous()

    def _select_candidates(self, block: Any, k: int, first_column: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the `k` highest values in each row of `block`, unsorted, and their columns plus `first_column`."""
        values, columns = block.topk(min(k, block.shape[1]), sorted=False)
        return self._to_numpy(values), first_column + self._to_numpy(columns)

    def _compute_row_minima(self, block: Any) -> np.ndarray:
        return self._to_numpy(block.amin(1))


def create_similarity_backend(device: str | None) -> SimilarityBackend:
    """Return the NumPy backend if `device` is None or "cpu", and otherwise the torch backend on `device`."""
    return SimilarityBackend() if device is None or str(device) == "cpu" else TorchSimilarityBackend(device)


def iter_row_slices(row_count: int, column_count: int) -> Iterator[slice]:
    """Split the rows of a [`row_count`, `column_count`] matrix into slices with a bounded number of elements."""
    return iter_slices(row_count, max(1, _MAX_BLOCK_ELEMENTS // max(1, column_count)))


def compute_row_norms(features: np.ndarray) -> np.ndarray:
    """Return the L2 norms, [N], of `features`, [N, D], without the copy that `np.linalg.norm` makes."""
    return np.sqrt(np.einsum("nd,nd->n", features, features))


def normalize_rows(features: np.ndarray) -> np.ndarray:
    """L2-normalize the rows of `features`, float32 [N, D]. Zero rows stay zero, and normalized input is not copied.

    Raises:
        InputError: A feature is not finite.
    """
    norms = compute_row_norms(features)
    if not np.isfinite(norms).all():
        raise InputError('Some features are not finite, so they cannot be ranked. Try `precision="fp32"`.')
    return features if np.allclose(norms, 1, 0, 1e-6) else features / np.where(norms, norms, 1)[:, None]


def iter_slices(count: int, length: int) -> Iterator[slice]:
    """Split `range(count)` into consecutive slices of at most `length`."""
    return (slice(start, min(start + length, count)) for start in range(0, count, length))
