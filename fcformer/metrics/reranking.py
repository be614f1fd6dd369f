"""k-reciprocal re-ranking (Zhong et al., https://arxiv.org/abs/1701.08398), with no [N, N] array."""

from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral, Real

import numpy as np
import scipy

from fcformer.metrics.similarity import SimilarityBackend, SimilarityBlocks
from fcformer_io.errors import InputError

_MIN_DISTANCE = 1e-6


@dataclass(frozen=True)
class Reranking:
    """k-reciprocal re-ranking: ranks by the overlap of two crops' reciprocal neighbors among queries and gallery."""

    k1: int = 20
    """Two crops are reciprocal neighbors if each is among the other's `k1` nearest."""
    k2: int = 6
    """The number of nearest neighbors, including the crop itself, over which its encoding is averaged."""
    weight: float = 0.3
    """The weight in [0, 1] of the original distance in the final distance: the paper's lambda."""

    def __post_init__(self) -> None:
        for name, k in (("k1", self.k1), ("k2", self.k2)):
            if not (isinstance(k, Integral) and k >= 1):
                raise InputError(f"`{name}` of Reranking must be an integer of at least 1, not {k!r}.")
        if not (isinstance(self.weight, Real) and 0 <= self.weight <= 1):
            raise InputError(f"`weight` of Reranking must be a number from 0 to 1, not {self.weight!r}.")

    def iter_reranked_blocks(
        self, features: np.ndarray, query_count: int, backend: SimilarityBackend
    ) -> SimilarityBlocks:
        """Yield (query slice, similarities [n, G] to the gallery), where a similarity is 1 - re-ranked distance.

        Args:
            features: float32 [Q + G, D], L2-normalized, with the queries first.
            query_count: Q.
            backend: Computes the cosine similarities, in NumPy or torch.
        """
        neighbor_indices, _, min_similarities = backend.find_neighbors(features, max(self.k1 + 1, self.k2))
        # The original distance is the squared distance over its row maximum: (1 - cosine) / max_distance.
        max_distances = np.maximum(1 - min_similarities, _MIN_DISTANCE)
        encodings = self._build_expanded_sets(neighbor_indices)
        for index, (start, end) in enumerate(pairwise(encodings.indptr)):
            weights = np.exp((features[encodings.indices[start:end]] @ features[index] - 1) / max_distances[index])
            encodings.data[start:end] = weights / weights.sum()
        k2_adjacency = _build_adjacency(neighbor_indices[:, : self.k2])
        encodings = k2_adjacency @ encodings / np.float32(min(self.k2, len(features)))

        gallery_encodings = encodings[query_count:].tocsc()
        for query_slice, block in backend.iter_blocks(features[:query_count], features[query_count:]):
            block -= 1
            block *= self.weight / max_distances[query_slice, None]
            block += self.weight
            row_bounds = pairwise(encodings.indptr[query_slice.start : query_slice.stop + 1])
            for row, (start, end) in zip(block, row_bounds, strict=True):
                member_indices = encodings.indices[start:end]
                columns, overlaps = _compute_jaccard(member_indices, encodings.data[start:end], gallery_encodings)
                row[columns] += (1 - self.weight) * overlaps
            yield query_slice, block

    def _build_expanded_sets(self, neighbor_indices: np.ndarray) -> "scipy.sparse.csr_array":
        """Return each crop's expanded k-reciprocal set, as the nonzero columns of a sparse [N, N] array.

        `neighbor_indices`, int [N, k1 + 1 or more], lists each crop's nearest crops.
        A member's own `k1 / 2` reciprocal set is added if more than two thirds of it is already in the crop's set.
        """
        reciprocal = _build_reciprocal_adjacency(neighbor_indices[:, : self.k1 + 1])
        half_reciprocal = _build_reciprocal_adjacency(neighbor_indices[:, : round(self.k1 / 2) + 1])
        expansions = (reciprocal @ half_reciprocal.T).multiply(reciprocal).tocsr()
        half_sizes = np.diff(half_reciprocal.indptr)[expansions.indices]
        # The paper says "at least two thirds", but its code, and thus every published result, uses "more than".
        expansions.data = (3 * expansions.data > 2 * half_sizes).astype(np.float32)
        expansions.eliminate_zeros()
        return reciprocal + expansions @ half_reciprocal


def _build_adjacency(neighbor_indices: np.ndarray) -> "scipy.sparse.csr_array":
    """Return a sparse [N, N] array with ones at each row's `neighbor_indices`, int [N, k]."""
    count, k = neighbor_indices.shape
    return scipy.sparse.csr_array(
        (np.ones(count * k, np.float32), neighbor_indices.flatten(), np.arange(count + 1) * k), (count,) * 2
    )


def _build_reciprocal_adjacency(neighbor_indices: np.ndarray) -> "scipy.sparse.csr_array":
    """Return a sparse [N, N] array with ones where two crops are in each other's `neighbor_indices`, int [N, k]."""
    graph = _build_adjacency(neighbor_indices)
    return graph.multiply(graph.T).tocsr()


def _compute_jaccard(
    member_indices: np.ndarray, member_weights: np.ndarray, gallery_encodings: "scipy.sparse.csc_array"
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the Jaccard similarity of one query's k-reciprocal vector to each row of `gallery_encodings`, [G, N].

    The query's vector is sparse: `member_weights`, which sum to 1, at `member_indices`.

    Returns:
        The indices of the gallery crops with a nonzero similarity, and those similarities in (0, 1].
    """
    shared_columns = gallery_encodings[:, member_indices]
    intersections = np.bincount(
        shared_columns.indices, np.minimum(shared_columns.data, member_weights.repeat(np.diff(shared_columns.indptr)))
    )
    columns = np.flatnonzero(intersections > 0)
    return columns, intersections[columns] / (2 - intersections[columns])  # each encoding sums to 1
