"""Per-camera mean subtraction, which removes the lighting, color and background common to a camera's crops."""

from collections.abc import Iterable

import numpy as np
import scipy  # `scipy.sparse` is slow to import, and this loads it on first use

from fcformer.metrics.cmc import Labelled
from fcformer.metrics.matching import LabelColumn, normalize_labels
from fcformer.metrics.similarity import normalize_rows
from fcformer_io.errors import InputError

_PRIOR_CROP_COUNT = 50
"""The weight, in crops, of the gallery's mean in a camera's mean. The mean of a few crops reflects their identities."""


def list_gallery_cameras(cameras: LabelColumn) -> list[str]:
    """Return the sorted distinct names in `cameras`, which has one label per gallery crop, without unknown ones.

    Raises `InputError` if there are fewer than two.
    """
    names = sorted(set(normalize_labels(cameras)) - {""})
    if len(names) < 2:
        raise InputError(
            f"Centering needs a gallery from two cameras or more, but this one has {len(names)}. "
            "Label the crops' cameras, for example in a CSV file, or do not use `centre_cameras`."
        )
    return names


class CameraMeans:
    """The mean feature of each gallery camera, shrunk toward the mean of the whole gallery.

    Raises `InputError` if the gallery has fewer than two known cameras.

    Args:
        cameras: The camera of each of the G gallery crops.
        blocks: The gallery's features in order, in blocks of float32 [n, D], L2-normalized.

    Attributes:
        names: The sorted camera names.
        gallery_camera_indices: int [G], each gallery crop's camera index.
    """

    def __init__(self, cameras: LabelColumn, blocks: Iterable[np.ndarray]) -> None:
        self.names = list_gallery_cameras(cameras)
        camera_indices = self.find_camera_indices(cameras)
        self.gallery_camera_indices = camera_indices
        counts = np.bincount(camera_indices, minlength=len(self.names) + 1)
        membership = scipy.sparse.eye_array(len(counts), dtype=np.float32, format="csc")[:, camera_indices]
        sums = np.zeros((len(counts), 1))
        start = 0
        for block in blocks:
            sums = sums + membership[:, start : start + len(block)] @ block
            start += len(block)
        gallery_mean = sums.sum(axis=0) / (len(camera_indices) + _PRIOR_CROP_COUNT)
        means = (sums + _PRIOR_CROP_COUNT * gallery_mean) / (counts[:, None] + _PRIOR_CROP_COUNT)
        self._means = means.astype(np.float32)
        self._means[-1] = gallery_mean

    def find_camera_indices(self, cameras: LabelColumn) -> np.ndarray:
        """Return the index in `self.names` of each of `cameras`, int [N]; one past the end for an unknown camera."""
        index_by_name = {name: index for index, name in enumerate(self.names)}
        return np.array([index_by_name.get(key, len(index_by_name)) for key in normalize_labels(cameras)], int)

    def subtract(self, features: np.ndarray, camera_indices: np.ndarray) -> np.ndarray:
        """Subtract each crop's camera mean from its feature, and L2-normalize the result.

        Args:
            features: float32 [N, D], L2-normalized.
            camera_indices: int [N], from `find_camera_indices`. An unknown camera uses the mean of the whole gallery.
        """
        return normalize_rows(features - self._means[camera_indices])


def centre_cameras(queries: Labelled, gallery: Labelled) -> tuple[Labelled, Labelled]:
    """Subtract each camera's mean gallery feature from the features of `queries` and `gallery`.

    Returns:
        Copies of both, with L2-normalized float32 features.

    Raises:
        InputError: The gallery has fewer than two cameras, or the shapes of features and cameras disagree.
    """
    cameras = [[""] * len(split.ids) if split.cameras is None else split.cameras for split in (queries, gallery)]
    features = [np.asarray(split.features, np.float32) for split in (queries, gallery)]
    shapes = [split.shape for split in features]
    if shapes != [(len(split), *shapes[1][-1:]) for split in cameras]:
        raise InputError(
            f"`queries` and `gallery` have features of shapes {shapes[0]} and {shapes[1]}, but "
            f"{len(cameras[0]):,} and {len(cameras[1]):,} `cameras`. "
            "Pass one feature row and one camera per crop, from the same model."
        )
    features = list(map(normalize_rows, features))
    means = CameraMeans(cameras[1], [features[1]])
    return (
        queries._replace(features=means.subtract(features[0], means.find_camera_indices(cameras[0]))),
        gallery._replace(features=means.subtract(features[1], means.gallery_camera_indices)),
    )
