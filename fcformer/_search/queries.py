"""Queries for `search`: single images, and tracks whose crops are pooled into one feature."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcformer._search.gallery import Gallery
from fcformer.descriptors import Descriptors
from fcformer.inference.inputs import iter_images, iter_inputs
from fcformer.inference.model import Images, Model
from fcformer.metrics.similarity import normalize_rows
from fcformer_io.console import show_progress
from fcformer_io.fragments import ImageBox, format_track_path
from fcformer_io.images import ImageSource
from fcformer_io.reid.crops import Crop
from fcformer_io.reid.reader import CropReader, is_video_source_path
from fcformer_io.video import is_video

_MIN_CROP_WEIGHT = 1e-3


class Query(NamedTuple):
    """One query: an image, or all crops of a track."""

    name: ImageSource
    """The image, or the track's name."""
    crops: list[ImageSource]
    occlusion_ratios: list[float]
    """The known occluded fraction of each crop, in 0..1."""
    camera: str = ""
    """The camera of a track. Empty for an image: see `find_query_cameras`."""
    source_path: Path | None = None
    """The image file, directory or CSV file through which an image was specified."""


def iter_queries(queries: Images) -> Iterator[Query]:
    """Yield a `Query` for each image in `queries`, and for each track of a video."""
    reader = CropReader()
    for source in iter_inputs(queries):
        source_path = Path(source) if isinstance(source, str | os.PathLike) else None
        may_be_video = source_path and (is_video_source_path(source_path) or source_path.is_dir())
        tracks = defaultdict(list)
        for crop in reader.read_videos(source_path) if source_path and may_be_video else ():
            tracks[_get_query_name(crop)].append(crop)
        for name, crops in tracks.items():
            occlusion_ratios = [crop.sighting.occlusion_ratio for crop in crops]
            yield Query(name, [crop.path for crop in crops], occlusion_ratios, crops[0].camera)
        if not tracks:
            for image in iter_images([source]):
                yield Query(convert_box_to_path(image), [image], [0.0], source_path=source_path)


def convert_box_to_path(image: ImageSource) -> ImageSource:
    """Convert an `ImageBox` (a file and a box in it) to its path string for results. Return other images unchanged."""
    return str(image) if isinstance(image, ImageBox) else image


def _get_query_name(crop: Crop) -> str:
    """Return the track path of `crop`, such as `video.mp4#track=7`, or its own path if it is not from video."""
    if not crop.sighting.frame:
        return str(crop.path)
    file = Path(crop.file)
    return format_track_path(file if is_video(file) else file.parent.parent, crop.track)


def find_query_cameras(queries: list[Query], gallery: Gallery, gallery_cameras: np.ndarray) -> list[str]:
    """Return the camera label of each of `queries`, or "" if it is unknown.

    A query whose file is in `gallery` gets that crop's label from `gallery_cameras`, str [N]. For the others, it comes
    from the query's video, its file name or the data set that it is in.
    """
    paths = [str(query.crops[0]) if isinstance(query.name, str | os.PathLike) else "" for query in queries]
    rows = gallery.find_rows(set(paths) - {""})
    cameras = [
        str(gallery_cameras[rows[path]]) if path in rows else query.camera
        for path, query in zip(paths, queries, strict=True)
    ]
    source_paths = dict.fromkeys(
        query.source_path for query, camera in zip(queries, cameras, strict=True) if not camera
    )
    dataset_crops = CropReader().read_paths([path for path in source_paths if path])
    dataset_cameras = {Path(str(crop.path)): crop.camera for crop in dataset_crops}
    return [camera or dataset_cameras.get(Path(path), "") for camera, path in zip(cameras, paths, strict=True)]


def embed_queries(model: Model, queries: list[Query]) -> tuple[Descriptors[np.ndarray], list[ImageSource]]:
    """Embed the Q `queries`. Return their features [Q, D] with part visibilities [Q, P], and one image for each.

    A query that is a track gets the mean over its crops, weighted by their visible fractions and L2-normalized. Its
    image is the crop that is most similar to that mean.
    """
    crops = list(itertools.chain.from_iterable(query.crops for query in queries))
    with show_progress("Embedding", len(crops)) as advance:
        descriptors = model.describe(crops, on_batch=advance)
    if len(crops) == len(queries):
        return descriptors, crops
    counts = np.array([len(query.crops) for query in queries])
    starts = counts.cumsum() - counts
    visible = 1 - np.concatenate([query.occlusion_ratios for query in queries], dtype=np.float32)
    if model.part_names:
        visible *= descriptors.visibilities.mean(axis=1)
    weights = np.maximum(visible, _MIN_CROP_WEIGHT)
    weights /= np.add.reduceat(weights, starts).repeat(counts)
    pooled = Descriptors(*(np.add.reduceat(column * weights[:, None], starts) for column in descriptors))
    pooled = pooled._replace(features=normalize_rows(pooled.features))
    tracks = zip(queries, np.split(descriptors.features, starts[1:]), pooled.features, strict=True)
    return pooled, [query.crops[int((features @ mean).argmax())] for query, features, mean in tracks]
