"""The interface that runs, ONNX files, torch modules and functions share. It does not import torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fcformer.descriptors import Descriptors
from fcformer.inference.inputs import extract_crops
from fcformer.metrics.cmc import Labelled, score
from fcformer.metrics.expansion import Expansion
from fcformer.metrics.reranking import Reranking
from fcformer.metrics.scores import Scores
from fcformer.recipes.recovery import Recovery
from fcformer_io.errors import InputError
from fcformer_io.fragments import ImagePath
from fcformer_io.images import ImageSource
from fcformer_io.reid import ReidData

if TYPE_CHECKING:
    from torch import Tensor

    from fcformer.inference.recoverer import Recoverer

type Images = ImageSource | Tensor | Iterable[ImageSource | Tensor]
type Cameras = Iterable[int | str | None] | int | str | None

DIGEST_LENGTH = 32
LEAK_WARNING = "The model was trained on {people_trained_on:,} of these test identities, which inflates its scores."
LEAKS_UNCHECKED_WARNING = (
    "Identity leaks cannot be checked: the model does not record the crops that it was trained on. "
    "An export from an earlier release gains the record when its run is exported again."
)


class Model(ABC):
    """A re-ID model, which maps images to features. Create one with `fcformer.load`.

    Subclasses implement `iter_descriptors` and `digest`. The other methods default to the behavior of a third-party
    model: no camera embeddings, no record of its training data and no feature recovery.
    """

    directory: Path | None = None
    """The directory of the model's file. None for a module or a function."""
    feature_size = 0
    """D, the length of a feature."""
    input_size: tuple[int, int] | None = None
    """The height and width to which it resizes images. None for a function, and for a model that estimates poses."""
    part_names: tuple[str, ...] = ()
    """The names of the feature's equal blocks, each of which has a visibility."""
    cameras: tuple[str, ...] = ()
    """The camera labels of the first training data set."""
    fingerprints: tuple[str | None, ...] = ()
    """A hash of each training data set's names and labels. Empty unless `fcformer train` produced the model."""
    description: str
    """The device and precision, or the preprocessing, as a phrase for log messages."""
    has_collapsed_features = False
    """Whether its features were found to be nearly identical for different identities."""
    _scoring_device: str | None = None
    _recovers_by_default = False

    @abstractmethod
    def iter_descriptors(
        self, images: Images, cameras: Cameras = None, *, source: int | None = 0
    ) -> Iterator[Descriptors[np.ndarray]]:
        """Yield the features and part visibilities of `images`, a batch at a time. The arguments are as for `embed`."""

    @property
    @abstractmethod
    def digest(self) -> str:
        """A hash that identifies the model. Features are comparable only between models with equal digests."""

    @property
    def run_directory(self) -> Path | None:
        """The directory of the model's file, which may hold its training record `run.json`. None if third-party."""
        return self.directory if self.fingerprints else None

    @property
    def pose_kind(self) -> str:
        """The name of the pose estimator, such as "mediapipe". Empty if the model needs no keypoints."""
        return ""

    @property
    def trained_crops(self) -> np.ndarray:
        """The pixel hashes, int64 [N], of the model's training images. Empty if they are unknown."""
        return np.zeros(0, np.int64)

    @property
    def lacks_training_record(self) -> bool:
        """Whether `fcformer train` produced the model but the hashes of its training images are unavailable.

        Overlap between its training data and a test set then cannot be checked.
        """
        return bool(self.fingerprints) and not self.trained_crops.size

    @property
    def recoverer(self) -> "Recoverer":
        """The object that rebuilds occluded query features from a gallery (FRT's feature recovery).

        Raises `InputError` if the model has no trained recovery modules.
        """
        raise InputError("`recover` is for one of our runs: an ONNX file, module or function has no recovery stages.")

    def check_preprocessing(self, paths: Sequence[ImagePath], ids: Sequence[str] | np.ndarray) -> None:
        """Warn, or raise `InputError`, if a sample of images shows that the model's preprocessing is wrong.

        This base implementation does nothing: a model from `fcformer train` stores its own preprocessing.

        Args:
            paths: N image files.
            ids: The identity of each file; empty if unknown.
        """
        return

    def resolve_recovery(self, recover: Recovery | bool | None, centre_cameras: bool = False) -> Recovery | None:
        """Return the settings for feature recovery (rebuilding a query from its gallery neighbors); None if it is off.

        Raises `InputError` if recovery is requested with `centre_cameras`, or from a model without recovery modules.

        Args:
            recover: Settings; True for the default settings; False for no recovery; or None for the model's default.
            centre_cameras: Whether each camera's mean feature is subtracted, which excludes recovery.
        """
        if recover is None:
            recover = self._recovers_by_default and not centre_cameras
        if not recover:
            return None
        if centre_cameras:
            raise InputError(
                "Recovery is trained on uncentered features. Pass `recover` or `centre_cameras`, not both."
            )
        _ = self.recoverer  # raises before anything is embedded if there are no recovery stages
        return recover if isinstance(recover, Recovery) else Recovery()

    def score(
        self,
        query: Labelled,
        gallery: Labelled,
        recovery: Recovery | None = None,
        rerank: Reranking | None = None,
        expansion: Expansion | None = None,
    ) -> Scores:
        """Rank `gallery` for each of `query` on the model's device, and return CMC, mAP and mINP in percent.

        With `recovery`, each query feature is first rebuilt from its gallery neighbors. `rerank` (k-reciprocal
        re-ranking) and `expansion` (query expansion) follow that.
        """
        if recovery and not (rerank or expansion):
            return self.recoverer.score(query, gallery, [recovery])[0]
        if recovery:
            query = self.recoverer.recover_queries(query, gallery, recovery)
        return score(query, gallery, rerank=rerank, expansion=expansion, device=self._scoring_device)

    def find_camera_source(self, dataset: ReidData) -> int | None:
        """Return the index of `dataset` among the training data sets, which `embed` takes as `source`.

        Return None if the model has no camera embeddings for `dataset`.
        """
        return None

    def is_trained_on(self, dataset: ReidData) -> bool:
        """Return whether `dataset` is one of the model's training data sets."""
        return self._find_dataset_index(dataset) is not None

    def has_possible_track_leak(self, dataset: ReidData) -> bool:
        """Return whether the test tracks of the video `dataset` may show people whom the model was trained on.

        That is so if the model was trained on `dataset`, and a track has no identity label (one person may then have
        several track IDs) or the labels have changed since training.
        """
        if not self.is_trained_on(dataset):
            return False
        are_named = all(crop.sighting.is_named for crop in (*dataset.trainable_crops, *dataset.test_crops[0]))
        return not (are_named and dataset.get_fingerprint() in self.fingerprints)

    def find_leaked_identities(self, dataset: ReidData) -> list[str]:
        """Return the sorted query identities of `dataset` that leak from the model's training data.

        An identity leaks if one of its test crops has the pixels of a training crop, or if the model was trained on
        `dataset` and the identity is also in its training split.
        """
        query, gallery = dataset.load_test_splits()
        test_crops = query + gallery
        identities = {crop.identity for crop in dataset.trainable_crops} if self.is_trained_on(dataset) else set()
        identities.update(test_crops.ids[np.isin(test_crops.hashes, self.trained_crops)].tolist())
        return sorted(identities.intersection(query.ids.tolist()))

    def embed(
        self,
        images: Images,
        cameras: Cameras = None,
        *,
        boxes: Any = None,
        source: int | None = 0,
        on_batch: Callable[[int], None] = lambda batch_size: None,
    ) -> np.ndarray:
        """Return the features of `images` in order: float32 [N, D] of unit length, to compare by dot product.

        Args:
            images: One or many, of any sizes: paths, PIL images, RGB arrays [H, W, 3] or tensors [3, H, W], in uint8
                or floats in 0..1. A directory stands for the files that `fcformer.list_images` returns.
            cameras: The camera of each image, or one for all, by its label in the training data. None, or a label
                that training never saw, is an unknown camera.
            boxes: [N, 4] of left, top, right and bottom in pixels. `images` is then one frame, and each box is a crop.
            source: The index of the training data set that `cameras` belong to. None ignores them, which is correct
                for any other data.
            on_batch: Called with the size of each finished batch.
        """
        if boxes is not None:
            images = extract_crops(images, boxes)
        return self.describe(images, cameras, source=source, on_batch=on_batch).features

    def describe(
        self,
        images: Images,
        cameras: Cameras = None,
        *,
        source: int | None = 0,
        on_batch: Callable[[int], None] = lambda batch_size: None,
    ) -> Descriptors[np.ndarray]:
        """Return the features of `images`, float32 [N, D], and each body part's visibility, float32 [N, P] in 0..1.

        The parts are `part_names`. The arguments are as for `embed`.
        """
        arrays = Descriptors(np.empty((0, 0), np.float32), np.empty((0, 0), np.float32))
        row_count = 0
        expected_count = len(images) if isinstance(images, list | tuple) else 0
        for batch in self.iter_descriptors(images, cameras, source=source):
            start = row_count
            row_count += len(batch.features)
            for array, rows in zip(arrays, batch, strict=True):
                if row_count > len(array):  # resizing in place avoids a second copy
                    array.resize((max(expected_count, start // 4 + row_count), rows.shape[1]), refcheck=False)
                array[start:row_count] = rows
            on_batch(row_count - start)
        feature_size = arrays.features.shape[1] or self.feature_size
        arrays.features.resize((row_count, feature_size), refcheck=False)
        arrays.visibilities.resize((row_count, len(self.part_names)), refcheck=False)
        return arrays

    def embed_in_batches(
        self, images: Images, cameras: Cameras = None, *, source: int | None = 0
    ) -> Iterator[np.ndarray]:
        """Yield the features of `embed` one batch at a time, in memory that does not grow with the image count."""
        return (batch.features for batch in self.iter_descriptors(images, cameras, source=source))

    def _find_dataset_index(self, dataset: ReidData) -> int | None:
        """Return the index of `dataset` among the model's training data sets, or None if it is not one of them.

        Two data sets match if their training images have the same names and labels, or if they share a video file.
        """
        hashes = set((dataset.get_fingerprint() or "").split())
        for index, fingerprint in enumerate(self.fingerprints):
            if hashes.intersection((fingerprint or "").split()):
                return index
        return None
