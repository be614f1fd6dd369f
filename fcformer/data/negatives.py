"""The known negative pairs among the training identities. Tracks that never co-occur may be one person."""

from collections.abc import Iterator

import numpy as np

from fcformer_io.reid.frame_metadata import NegativePairs

_MAX_COOCCURRING_TRACKS = 3
"""The number of co-occurring tracks to batch with a track. More would fill a batch with one moment of the video."""


class TrainingNegatives:
    """Which training identities are known to be different people, when some are unlabeled video tracks.

    Two are if they share a frame, are both labeled, or are from different data sets. Others may be one person.

    Args:
        pairs: The negative pairs within the data sets.
        dataset_indices: int [P], the data set of each of the P identities.
    """

    def __init__(self, pairs: NegativePairs, dataset_indices: np.ndarray) -> None:
        self._pairs = pairs
        self._dataset_indices = dataset_indices

    def get_negative_mask(self, identities: np.ndarray) -> np.ndarray:
        """Return bool [n, P]: whether each of the P identities is known to differ from each of the n `identities`."""
        return self._pairs.get_negative_mask(identities) | (
            self._dataset_indices[identities, None] != self._dataset_indices
        )

    def has_negatives(self) -> np.ndarray:
        """Return bool [P]: whether each identity is known to be a different person from at least one other."""
        cooccurrence = self._pairs.cooccurrence
        is_named = self._pairs.is_named
        has_cooccurrence = np.diff(cooccurrence.indptr) > cooccurrence.diagonal()
        return has_cooccurrence | (is_named & (is_named.sum() > 1)) | (np.ptp(self._dataset_indices) > 0)

    def iter_with_cooccurring(self, order: np.ndarray) -> Iterator[int]:
        """Yield each identity label in `order` once, reordered so that batches contain known negative pairs.

        Each unlabeled track is directly followed by up to 3 tracks that share a frame with it: the earliest in `order`
        that have not been yielded.
        """
        cooccurrence = self._pairs.cooccurrence
        is_pending = np.zeros(len(self._dataset_indices), bool)
        is_pending[order] = True
        positions = np.zeros(len(self._dataset_indices), np.int64)
        positions[order] = np.arange(len(order))
        for identity in order:
            if not is_pending[identity]:
                continue
            is_pending[identity] = False
            yield int(identity)
            if not self._pairs.is_named[identity]:
                candidates = cooccurrence.indices[cooccurrence.indptr[identity] : cooccurrence.indptr[identity + 1]]
                candidates = candidates[is_pending[candidates]]
                cooccurring = candidates[positions[candidates].argsort()[:_MAX_COOCCURRING_TRACKS]]
                is_pending[cooccurring] = False
                yield from cooccurring.tolist()
