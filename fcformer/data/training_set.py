"""The training splits of one or several data sets, concatenated and decoded."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fcformer.data.cache import CachedCrops
from fcformer.data.crops import CropStore, ResidentCrops
from fcformer.data.negatives import TrainingNegatives
from fcformer.models.factory import get_network_class
from fcformer.models.network import TrainingSource
from fcformer.models.trunks import UNKNOWN_CAMERA
from fcformer.pose.keypoints import KeypointFinder
from fcformer.recipes.settings import Recipe
from fcformer_io.errors import InputError
from fcformer_io.fragments import CropPath
from fcformer_io.images import create_unreadable_error
from fcformer_io.logs import logger
from fcformer_io.reid import ReidData
from fcformer_io.reid.frame_metadata import NegativePairs
from fcformer_io.torch.devices import get_free_memory

_MAX_FREE_MEMORY_FRACTION = 1 / 3
_MAX_HOST_BYTES = 4 * 2**30  # free memory ignores a container's limit, and streaming costs a CPU nothing
_MAX_UNREADABLE_FRACTION = 0.1


class Samples(NamedTuple):
    """The labels of the N training crops. No two data sets share an identity or a camera."""

    rows: np.ndarray
    """int64 [N]: each crop's index in the concatenated data sets, which includes unreadable crops."""
    labels: np.ndarray
    """int64 [N]: contiguous identity labels from 0."""
    cameras: np.ndarray
    """int64 [N]: rows of the model's camera embedding, or `UNKNOWN_CAMERA`."""
    ids: np.ndarray
    """str [N]: the original identity labels of the data sets."""
    frame_metadata: np.ndarray
    """`FRAME_METADATA_DTYPE` [N]."""
    dataset_indices: np.ndarray
    """int64 [N]: indices into `sources`."""
    sources: tuple[TrainingSource, ...]

    @classmethod
    def from_datasets(cls, datasets: Sequence[ReidData]) -> "Samples":
        """Concatenate the training labels of `datasets`, numbering identities and cameras so that none is shared."""
        labels: list[np.ndarray] = []
        cameras: list[np.ndarray] = []
        sources: list[TrainingSource] = []
        for dataset in datasets:
            local_labels = np.unique(dataset.train.ids, return_inverse=True)[1]
            labels.append(local_labels + (labels[-1].max() + 1 if labels else 0))
            camera_names = dataset.train.cameras
            names = np.unique(camera_names[camera_names != ""])
            first_camera = sum(len(source.cameras) for source in sources)
            cameras.append(
                np.where(camera_names == "", UNKNOWN_CAMERA, first_camera + names.searchsorted(camera_names))
            )
            sources.append(TrainingSource(dataset.get_fingerprint(), tuple(names.tolist())))
        ids = np.concatenate([dataset.train.ids for dataset in datasets])
        return cls(
            rows=np.arange(len(ids)),
            labels=np.concatenate(labels),
            cameras=np.concatenate(cameras),
            ids=ids,
            frame_metadata=np.concatenate([dataset.train.frame_metadata for dataset in datasets]),
            dataset_indices=np.repeat(np.arange(len(labels)), [len(dataset_labels) for dataset_labels in labels]),
            sources=tuple(sources),
        )

    @property
    def identity_count(self) -> int:
        return int(self.labels.max()) + 1

    @property
    def has_ambiguous_identities(self) -> bool:
        """Whether some identities are unlabeled tracks, two of which may be one person."""
        return not self.frame_metadata["is_named"].all()

    def find_negatives(self) -> TrainingNegatives | None:
        """Return which identities are known to be different people; None if all are, since all are labeled."""
        if not self.has_ambiguous_identities:
            return None
        dataset_indices = np.zeros(self.identity_count, np.int64)
        dataset_indices[self.labels] = self.dataset_indices
        return TrainingNegatives(NegativePairs(self.labels, self.cameras, self.frame_metadata), dataset_indices)

    def drop_rows(self, rows: list[int]) -> "Samples":
        """Return a copy without the crops at the indices `rows`, with identities renumbered from 0 without gaps.

        It cannot be called on its own result, because it assumes that no crop was dropped before.
        """
        kept = np.delete(self.rows, rows)
        labels = np.unique(self.labels[kept], return_inverse=True)[1]
        return Samples(
            kept,
            labels,
            self.cameras[kept],
            self.ids[kept],
            self.frame_metadata[kept],
            self.dataset_indices[kept],
            self.sources,
        )


class TrainingSet(NamedTuple):
    """The labels, decoded crops and keypoints that a model is trained on."""

    samples: Samples
    paths: Sequence[CropPath]
    """The path of every crop, including the unreadable ones."""
    crops: CropStore
    keypoints: np.ndarray
    """float32 [N, 17, 3], as in `fcformer.pose`; [N, 0, 3] for a network that needs none."""
    digest: str
    """A digest of the pixels, labels and pose alone, so that it survives moving, copying and renaming the files."""

    @classmethod
    def load(cls, datasets: Sequence[ReidData], recipe: Recipe, device: torch.device) -> "TrainingSet":
        """Decode the training crops of `datasets` at the input size in `recipe`, with keypoints if it needs them.

        The crops are kept on `device`, or in a disk cache if they do not fit or `speed.streaming` says so. An
        unreadable crop is logged and skipped. It raises `InputError` if all are unreadable, or more than one and over
        10%, or if the pose estimator detects no person in any crop.
        """
        paths = [path for dataset in datasets for path in dataset.train.paths]
        size = recipe.model.image_size
        keypoints = np.zeros((len(paths), 0, 3), np.float32)
        pose = ""
        if get_network_class(recipe.model).needs_keypoints:
            finder = KeypointFinder(recipe.model.pose, device)
            logger.info(f"Finding {len(paths):,} poses with {recipe.model.pose}, or taking them from the cache.")
            keypoints = finder.find(paths)
            pose = finder.identity
            if not keypoints[..., 2].any():
                raise InputError(
                    f"{recipe.model.pose} detects no person in the training crops. Set another model.pose."
                )
        max_bytes = _MAX_FREE_MEMORY_FRACTION * get_free_memory(device)
        if device.type != "cuda":
            max_bytes = min(max_bytes, _MAX_HOST_BYTES)
        fits = len(paths) * size[0] * size[1] * 3 <= max_bytes
        should_stream = not fits if recipe.speed.streaming == "auto" else recipe.speed.streaming
        # Machines that share a home directory may each have a different copy of the data at one path.
        cache_key = "\0".join(
            f"{dataset.root.resolve()} {(dataset.root if dataset.root.is_dir() else dataset.root.parent).stat().st_ino}"
            for dataset in datasets
        )
        crops: CropStore = (
            CachedCrops(paths, size, device, cache_key) if should_stream else ResidentCrops(paths, size, device)
        )

        errors = [crops.decode_errors[row] for row in sorted(crops.decode_errors)]
        if len(errors) > max(1, _MAX_UNREADABLE_FRACTION * len(paths)) or len(errors) == len(paths):
            raise InputError(
                f"{len(errors):,} of {len(paths):,} training images are unreadable. {create_unreadable_error(errors)}"
            )
        for error in errors:
            logger.warning(f"{error} Training continues without it.")
        samples = Samples.from_datasets(datasets).drop_rows(list(crops.decode_errors))
        columns = [crops.checksums[samples.rows], samples.labels, samples.cameras]
        if samples.has_ambiguous_identities:
            columns += [samples.frame_metadata["frame"], samples.frame_metadata["is_named"], samples.dataset_indices]
        table = np.stack(columns).astype("<i8")
        return cls(samples, paths, crops, keypoints, hashlib.sha256(table.tobytes() + pose.encode()).hexdigest())
