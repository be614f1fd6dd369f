"""Galleries for `search`: image files that are embedded on demand, or an embeddings file that is streamed."""

import os
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from fcformer.descriptors import Descriptors
from fcformer.inference.embeddings_file import (
    COLUMNS,
    convert_labels,
    open_embeddings,
    read_frame_metadata,
    read_model_digest,
)
from fcformer.inference.model import Model
from fcformer.metrics.similarity import compute_row_norms
from fcformer_io.console import show_progress
from fcformer_io.errors import InputError
from fcformer_io.filenames import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES
from fcformer_io.fragments import get_source_file
from fcformer_io.logs import logger
from fcformer_io.reid.csv_layout import is_table_file
from fcformer_io.reid.frame_metadata import FRAME_METADATA_DTYPE, create_default_metadata
from fcformer_io.reid.reader import CropReader, is_video_source_path

_MAX_GALLERY_TO_SAMPLE_RATIO = 5


class Gallery(Protocol):
    """The `size` crops that a search ranks. Their features are read in blocks, to bound memory use."""

    size: int

    def iter_blocks(self, max_rows: int) -> Iterator[np.ndarray]:
        """Yield the L2-normalized features of all crops in order, as blocks of float32 [n, D].

        n is at most `max_rows`, except that images which are embedded on the fly come in the model's batches.
        """

    def take(self, rows: np.ndarray) -> Descriptors[np.ndarray]:
        """Return the features [n, D] and body-part visibilities [n, P] of the crops at `rows`, ascending int [n].

        A gallery of images first embeds and caches all of its crops.
        """

    def read_features(self, rows: np.ndarray) -> np.ndarray:
        """Return the L2-normalized features, float32 [n, D], of `rows`, ascending int [n]."""

    def read_column(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """Return the "paths", "ids", "cameras" or "tracks", str [n], of `rows` or of all. Unknown values are ""."""

    def find_rows(self, paths: Collection[str]) -> dict[str, int]:
        """Return the row index of each of `paths` that is in the gallery."""

    @property
    def has_tracks(self) -> bool:
        """Whether any crop has a track label."""

    @property
    def frame_metadata(self) -> np.ndarray:
        """Each crop's video frame number, time and occlusion ratio: a structured array [N], `FRAME_METADATA_DTYPE`."""


def open_gallery(path: Path, model: Model, keep_features: bool = False) -> Gallery:
    """Open the directory, CSV file, video, image or embeddings file at `path` as a gallery for `model`.

    With `keep_features`, images are embedded once and their features kept in memory, for more than one scan. Raises
    `InputError` if `path` does not exist, or holds another model's embeddings.
    """
    file = get_source_file(path)
    if not (file.exists() or is_video_source_path(path)):
        raise InputError(
            f"`gallery` {path} does not exist. Pass a directory of images, or a file from `fcformer embed`."
        )
    if (
        file.is_dir()
        or is_table_file(file)
        or is_video_source_path(path)
        or file.suffix.lower() in IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES
    ):
        return _ImageGallery(path, model, keep_features)
    return _EmbeddingsGallery(path, model)


class _ImageGallery:
    """A `Gallery` of the crops at `path`, which `model` embeds on every pass, or only once with `keep_features`."""

    def __init__(self, path: Path, model: Model, keep_features: bool) -> None:
        crops = CropReader().read_paths([path])
        self._paths = [crop.path for crop in crops]
        self._crops = crops
        self.has_tracks = any(crop.track for crop in crops)
        self._model = model
        self._keep_features = keep_features
        self.size = len(crops)

    @cached_property
    def _descriptors(self) -> Descriptors[np.ndarray]:
        """The features [N, D] and body-part visibilities [N, P] of every crop, computed on first use."""
        with show_progress("Embedding the gallery", self.size) as advance:
            return self._model.describe(self._paths, on_batch=advance)

    def iter_blocks(self, max_rows: int) -> Iterator[np.ndarray]:
        """Yield all features, float32 [n, D]: cached ones `max_rows` at a time, or else each batch once embedded."""
        if not self._keep_features:
            return self._model.embed_in_batches(self._paths)
        return iter(np.split(self._descriptors.features, range(max_rows, self.size, max_rows)))

    def take(self, rows: np.ndarray) -> Descriptors[np.ndarray]:
        return self._descriptors.take(rows)

    def read_features(self, rows: np.ndarray) -> np.ndarray:
        """Return the features, [n, D], of the crops at `rows`. If those are 20% or more, embed and cache every crop."""
        # Embedding a large sample twice would nearly double the time, and such a gallery is small enough to cache.
        self._keep_features |= _MAX_GALLERY_TO_SAMPLE_RATIO * len(rows) >= self.size
        return (
            self._descriptors.features[rows]
            if self._keep_features
            else self._model.embed([self._paths[row] for row in rows.tolist()])
        )

    def read_column(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        crops = self._crops if rows is None else [self._crops[row] for row in rows.tolist()]
        return np.array([str(crop[COLUMNS.index(name)]) for crop in crops], str)

    def find_rows(self, paths: Collection[str]) -> dict[str, int]:
        return _find_path_rows(map(str, self._paths), paths)

    @cached_property
    def frame_metadata(self) -> np.ndarray:
        return np.array([crop.sighting for crop in self._crops], FRAME_METADATA_DTYPE)


class _EmbeddingsGallery:
    """A gallery that `fcformer embed` wrote with this model, read from its file a block at a time.

    Raises `InputError` if `model` did not embed `file`, and warns if the pose estimators differ.
    """

    def __init__(self, file: Path, model: Model) -> None:
        self._archive = open_embeddings(file)
        self._part_count = len(model.part_names)
        self.size, feature_size = self._archive.read_layout("features")[0]
        stored_digest = read_model_digest(self._archive)
        if stored_digest != model.digest or feature_size != model.feature_size:
            reason = (
                "was embedded by another model, or with another `feature`"
                if stored_digest
                else "has no array 'model' with the digest of the model that embedded it"
            )
            raise InputError(
                f"{file} {reason}. Features of different models are not comparable. Run `fcformer embed` again."
            )
        pose = str(self._archive.read_array("pose")) if "pose" in self._archive.names else None
        if pose is not None and pose != model.pose_kind:
            logger.warning(
                f"{file} was embedded with keypoints from {pose}, but the queries use {model.pose_kind}. "
                "Pass the same `pose` for both."
            )

    def iter_blocks(self, max_rows: int) -> Iterator[np.ndarray]:
        """Yield L2-normalized features in blocks of up to `max_rows`. A zero or non-finite row raises `InputError`."""
        start = 0
        for block in self._archive.iter_blocks("features", max_rows):
            block = block.astype(np.float32, copy=False)
            norms = compute_row_norms(block)
            invalid_rows = np.flatnonzero(~np.isfinite(norms) | (norms == 0))
            if len(invalid_rows):
                raise InputError(
                    f"Row {start + invalid_rows[0]} of {self._archive.path} is zero or not finite. Embed it again."
                )
            yield block if np.allclose(norms, 1, 0, 1e-5) else block / norms[:, None]
            start += len(block)

    def take(self, rows: np.ndarray) -> Descriptors[np.ndarray]:
        """Read the features [n, D] and body-part visibilities [n, P] of the crops at `rows`, ascending int [n].

        Raises `InputError` if the stored visibilities have the wrong shape or are outside [0, 1].
        """
        visibilities = self._archive.read_array("visibilities")
        has_valid_shape = visibilities.shape == (self.size, self._part_count) and visibilities.dtype.kind in "fiu"
        if not (has_valid_shape and ((visibilities >= 0) & (visibilities <= 1)).all()):
            raise InputError(
                f"'visibilities' in {self._archive.path} must be {self.size:,} x {self._part_count} numbers "
                "from 0 to 1. Run `fcformer embed` again."
            )
        return Descriptors(self.read_features(rows), visibilities[rows].astype(np.float32))

    def read_features(self, rows: np.ndarray) -> np.ndarray:
        """Return the L2-normalized features, float32 [n, D], of ascending `rows`, by scanning the whole file."""
        features = np.empty((len(rows), self._archive.read_layout("features")[0][1]), np.float32)
        start = 0
        for block in self.iter_blocks(self.size):
            block_slice = slice(*rows.searchsorted([start, start + len(block)]))
            features[block_slice] = block[rows[block_slice] - start]
            start = start + len(block)
        return features

    def read_column(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """Read the "paths", "ids", "cameras" or "tracks", str [n], of `rows` or of all crops; "" if not stored."""
        if name not in self._archive.names:
            return np.full(self.size if rows is None else len(rows), "")
        if rows is None:
            return convert_labels(self._archive.read_array(name), name)
        values = self._archive.take(name, rows)
        return convert_labels(np.array([values[row] for row in rows.tolist()]), name)

    def find_rows(self, paths: Collection[str]) -> dict[str, int]:
        """Return the row index of each of `paths` that is in the file; {} if it stores no paths."""
        blocks = self._archive.iter_blocks("paths", self.size) if paths and "paths" in self._archive.names else ()
        return _find_path_rows((os.fsdecode(path) for block in blocks for path in block.tolist()), paths)

    @cached_property
    def has_tracks(self) -> bool:
        return "tracks" in self._archive.names and bool((self.read_column("tracks") != "").any())

    @cached_property
    def frame_metadata(self) -> np.ndarray:
        """Each crop's frame number, time and occlusion ratio, as a structured array [N]; defaults if none is stored."""
        metadata = read_frame_metadata(self._archive)
        return create_default_metadata(self.size) if metadata is None else metadata


def _find_path_rows(gallery_paths: Iterable[str], requested_paths: Collection[str]) -> dict[str, int]:
    """Return the index in `gallery_paths` of each of `requested_paths` that is there.

    Directories are resolved first, so that relative, absolute and symlinked paths of one file are equal.
    """
    resolve_directory = cache(os.path.realpath)

    def resolve_path(path: str) -> tuple[str, str]:
        directory, name = os.path.split(path)
        return resolve_directory(directory), name

    keys = {path: resolve_path(path) for path in requested_paths}
    requested_keys = set(keys.values())
    rows = {key: row for row, key in enumerate(map(resolve_path, gallery_paths)) if key in requested_keys}
    return {path: rows[key] for path, key in keys.items() if key in rows}
