"""The record of one labeled crop, and the columnar form of a split."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcformer_io.fragments import Box, CropPath, ImageBox
from fcformer_io.reid.frame_metadata import FRAME_METADATA_DTYPE, NO_FRAME_METADATA, FrameMetadata
from fcformer_io.reid.names import Role


class Crop(NamedTuple):
    """An image of one identity, with its labels. An unknown label is an empty string."""

    path: str | ImageBox
    """The image file, or a box in one. A file is a string, because `Path` objects take five times as much memory."""
    identity: str
    camera: str = ""
    track: str = ""
    sighting: FrameMetadata = NO_FRAME_METADATA
    """The crop's frame, time and occlusion ratio, if it is from a video."""
    role: Role = "unsplit"
    """Its split. `ReidData.iterate_crops` sets this field and the next, and so does `CropReader` except for video."""
    is_trainable: bool = True
    """Whether training may use its pixels: it is in no test split, and shows no test identity."""

    @property
    def file(self) -> str:
        """The image or video file that contains the crop."""
        return self.path.file if isinstance(self.path, ImageBox) else self.path

    @property
    def box(self) -> Box | None:
        """The crop's box in `file`, or None if it is the whole image."""
        return self.path.box if isinstance(self.path, ImageBox) else None

    @property
    def name(self) -> str:
        """The file name, followed by `#xywh=...` if the crop is a box in that file."""
        return str(self.path).rpartition(os.sep)[2]

    def to_path(self) -> CropPath:
        """Return the crop's location: a `Path` for a whole image, or the `ImageBox` for a box in one."""
        return self.path if isinstance(self.path, ImageBox) else Path(self.path)


type CropIndex = dict[Path, dict[str, list[Crop]]]
"""Crops by the resolved directory and the name of their file."""


def index_crops(crops: Iterable[Crop]) -> CropIndex:
    """Group `crops` as {resolved directory: {file name: crops}}, keeping their order."""
    index: CropIndex = {}
    get_files = cache(lambda directory: index.setdefault(Path(directory).resolve(), {}))
    for crop in crops:
        directory, _, name = crop.file.rpartition(os.sep)
        get_files(directory).setdefault(name, []).append(crop)
    return index


@dataclass(frozen=True)
class Split:
    """N labeled re-ID crops as parallel columns. `ids`, `cameras` and `tracks` are str [N], empty where unknown."""

    paths: list[CropPath]
    ids: np.ndarray
    cameras: np.ndarray
    tracks: np.ndarray
    hashes: np.ndarray
    """int64 [N]: a hash of each crop's pixels, which is 0 until the crops have been decoded."""
    frame_metadata: np.ndarray
    """`FRAME_METADATA_DTYPE` [N]: each crop's frame metadata."""

    @classmethod
    def from_crops(cls, crops: Sequence[Crop]) -> "Split":
        """Create a `Split` with a row for each of `crops`, in order. Its `hashes` are 0."""
        return cls(
            paths=[crop.to_path() for crop in crops],
            ids=np.array([crop.identity for crop in crops], str),
            cameras=np.array([crop.camera for crop in crops], str),
            tracks=np.array([crop.track for crop in crops], str),
            hashes=np.zeros(len(crops), np.int64),
            frame_metadata=np.array([crop.sighting for crop in crops], FRAME_METADATA_DTYPE),
        )

    @property
    def is_video(self) -> bool:
        """Whether any crop is from a video. To decide which crops match, use `Matching` instead."""
        return bool(self.frame_metadata["frame"].any())

    def __len__(self) -> int:
        return len(self.paths)

    def __add__(self, other: "Split") -> "Split":
        return Split(self.paths + other.paths, *map(np.concatenate, zip(self._columns, other._columns, strict=True)))

    def take(self, rows: np.ndarray) -> "Split":
        """Return the crops at the indices `rows`, int [n]."""
        return Split([self.paths[row] for row in rows.tolist()], *(column[rows] for column in self._columns))

    @property
    def _columns(self) -> tuple[np.ndarray, ...]:
        return self.ids, self.cameras, self.tracks, self.hashes, self.frame_metadata
