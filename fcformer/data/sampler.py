"""The PK sampler (torchreid's `RandomIdentitySampler`): batches of P identities with K crops each."""

import itertools

import numpy as np

from fcformer.data.negatives import TrainingNegatives
from fcformer.recipes.settings import BatchSettings
from fcformer_io.errors import InputError


class PKSampler:
    """Samples batches of P identities with a group of K crops each. An identity's last, short group wraps around.

    Args:
        labels: int [N], the identity of each crop.
        batch: P and K.
        negatives: If given, each track is batched with co-occurring tracks, which are its only negatives.
        cameras: int [N]. If given, each group spans as many cameras as possible, which gives hard positives.

    Raises:
        InputError: There are fewer than P identities, or none has a known negative.
    """

    def __init__(
        self,
        labels: np.ndarray,
        batch: BatchSettings,
        negatives: TrainingNegatives | None = None,
        cameras: np.ndarray | None = None,
    ) -> None:
        self._identities, counts = np.unique(labels, return_counts=True)
        if len(counts) < batch.people:
            hint = f', or pass `overrides="batch.people={len(counts)}"`' if len(counts) > 1 else ""
            raise InputError(
                f"batch.people is {batch.people}, but the training data has {len(counts)} identities. Add more{hint}."
            )
        self._batch = batch
        self._negatives = negatives
        self._cameras = cameras
        self._group_counts = np.ceil(counts / batch.images)
        if negatives:
            self._group_counts *= negatives.has_negatives()[self._identities]
        if not self._group_counts.any():
            raise InputError(
                "No two of the training tracks share a frame, so all of them may be one person. Add video in which "
                "tracks co-occur, or label each track's identity in a people.csv."
            )
        self._crops_by_identity = np.split(labels.argsort(kind="stable"), counts.cumsum()[:-1])
        self.steps = batch.count_epoch_steps(len(labels))

    def sample_epoch(self, rng: np.random.Generator) -> np.ndarray:
        """Sample the crop indices of one epoch's batches, int64 [steps, P * K]: P identities with K adjacent crops.

        An identity's probability is proportional to its crops that are still unused in this epoch. One with none left
        is sampled only to fill a batch.
        """
        identity_count = self._batch.people
        group_size = self._batch.images
        shuffled = [rng.permutation(crops) for crops in self._crops_by_identity]
        if self._cameras is not None:
            shuffled = [crops[_shuffle_by_camera(self._cameras[crops], rng)] for crops in shuffled]
        used_groups = np.zeros(len(shuffled), np.int64)
        batches = np.empty((self.steps, identity_count, group_size), np.int64)
        for batch in batches:
            # An identity with no group left is sampled only if too few others have one.
            weights = np.maximum(self._group_counts - used_groups, 1e-9)
            for row, identity in enumerate(self._sample_identities(rng, weights)):
                batch[row] = shuffled[identity].take(
                    used_groups[identity] * group_size + np.arange(group_size), mode="wrap"
                )
                used_groups[identity] += 1
        return batches.reshape(self.steps, -1)

    def _sample_identities(self, rng: np.random.Generator, weights: np.ndarray) -> np.ndarray:
        """Sample the P identities of one batch, as distinct indices into their sampling `weights`.

        For unlabeled video, each sampled track brings up to 3 tracks that share a frame with it, which count toward P.
        """
        count = self._batch.people
        if self._negatives is None:
            return rng.choice(len(weights), count, replace=False, p=weights / weights.sum())
        # Sorting by these keys is weighted sampling of all identities without replacement.
        order = self._identities[(rng.exponential(size=len(weights)) / weights).argsort()]
        return self._identities.searchsorted(
            list(itertools.islice(self._negatives.iter_with_cooccurring(order), count))
        )


def _shuffle_by_camera(cameras: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a permutation, int64 [n], of crops with these `cameras` that interleaves the cameras evenly.

    The crops of one camera keep their order.
    """
    positions = np.empty(len(cameras))
    for camera in np.unique(cameras):
        indices = np.flatnonzero(cameras == camera)
        positions[indices] = (np.arange(len(indices)) + rng.random()) / len(indices)
    return positions.argsort()
