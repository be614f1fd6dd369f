"""A streaming top-k over blocks of similarities."""

import numpy as np

_PARTITION_THRESHOLD = 4  # per slot; with fewer candidates, sorting all is faster than partitioning the block


class TopK:
    """The `k` highest similarities added so far to each of `row_count` rows. In a tie, the first added ranks first."""

    def __init__(self, row_count: int, k: int) -> None:
        self.columns = np.zeros((row_count, k), np.int64)
        """int64 [row_count, k]: gallery indices, by decreasing similarity."""
        self.similarities = np.full((row_count, k), -np.inf, np.float32)
        """float32 [row_count, k]. An empty slot holds -inf."""

    def remove(self, rows: np.ndarray, slots: np.ndarray) -> None:
        """Remove the entries at (`rows`, `slots`), both int [n], and move the later entries of those rows forward."""
        self.similarities[rows, slots] = -np.inf
        order = np.argsort(-self.similarities, axis=1, kind="stable")
        self.similarities = np.take_along_axis(self.similarities, order, axis=1)
        self.columns = np.take_along_axis(self.columns, order, axis=1)

    def add(self, rows: slice, similarities: np.ndarray, columns: np.ndarray) -> None:
        """Update the `k` highest similarities of `rows`, and their gallery indices, with a block of new candidates.

        Args:
            rows: The n rows that the block belongs to.
            similarities: float32 [n, m].
            columns: The gallery index of each similarity, int [m] or [n, m].
        """
        kept = self.similarities[rows]
        kept_columns = self.columns[rows]
        row_count, k = kept.shape
        # After the first blocks, few similarities exceed a row's current k-th highest.
        is_candidate = similarities > kept[:, -1:]
        if np.count_nonzero(is_candidate) > _PARTITION_THRESHOLD * row_count * k:
            is_candidate &= similarities >= np.partition(similarities, -k, axis=1)[:, -k, None]
        candidate_rows, candidate_columns = np.divmod(np.flatnonzero(is_candidate), similarities.shape[1])
        changed_rows = np.unique(candidate_rows)

        merged_values = np.concatenate([kept[changed_rows].ravel(), similarities[candidate_rows, candidate_columns]])
        new_columns = np.broadcast_to(columns, similarities.shape)[candidate_rows, candidate_columns]
        merged_columns = np.concatenate([kept_columns[changed_rows].ravel(), new_columns])
        candidate_rows = np.concatenate([changed_rows.repeat(k), candidate_rows])
        order = np.lexsort((-merged_values, candidate_rows))
        top_indices = order[candidate_rows[order].searchsorted(changed_rows)[:, None] + np.arange(k)]
        kept[changed_rows] = merged_values[top_indices]
        kept_columns[changed_rows] = merged_columns[top_indices]
