"""Scoring of embeddings files from any model, for `fcformer eval --query --gallery`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from fcformer.inference.embeddings_file import open_embeddings, read_embeddings, read_model_digest
from fcformer.metrics import centering
from fcformer.metrics.cmc import Labelled, check_scorable, score
from fcformer.metrics.expansion import Expansion
from fcformer.metrics.matching import Matching
from fcformer.metrics.reranking import Reranking
from fcformer_io.errors import InputError
from fcformer_io.fragments import ImageBox, parse_image_path
from fcformer_io.logs import logger
from fcformer_io.reid.frame_metadata import MAX_OCCLUSION_RATIO
from fcformer_io.reid.video_layout import compute_video_digest
from fcformer_io.video import is_video


def score_embeddings(
    query_file: str | os.PathLike[str],
    gallery_file: str | os.PathLike[str],
    *,
    rerank: Reranking | None = None,
    expansion: Expansion | None = None,
    centre_cameras: bool = False,
    device: str | None = None,
) -> dict[str, Any]:
    """Score the embeddings in `query_file` against those in `gallery_file`, by CMC, mAP and mINP.

    If both are from video, fully occluded queries and mostly occluded gallery crops are dropped. Raises `InputError` if
    the files are from different models, or cannot be scored.

    Args:
        query_file: An `.npz` file with `features` [N, D], `ids` [N] and optionally `cameras` [N].
        gallery_file: The same for the gallery. It may be `query_file`; a crop then never matches itself.
        rerank: Settings of k-reciprocal re-ranking, or None to skip it.
        expansion: Settings of query expansion, or None to skip it.
        centre_cameras: Subtract each camera's mean feature first.
        device: The device that computes the similarities.

    Returns:
        The dictionary that `fcformer eval --query Q.npz --gallery G.npz --json` prints. Scores are in percent.
    """
    if len({read_model_digest(open_embeddings(Path(file))) for file in (query_file, gallery_file)} - {None}) > 1:
        raise InputError(f"{query_file} and {gallery_file} are from different models. Embed both with the same one.")
    query = read_embeddings(query_file)
    gallery = read_embeddings(gallery_file)
    if query.features.shape[1] != gallery.features.shape[1]:
        raise InputError(
            f"The features have {query.features.shape[1]:,} dimensions in {query_file} and "
            f"{gallery.features.shape[1]:,} in {gallery_file}. Embed both with the same model."
        )
    if query.paths is None and Path(query_file).samefile(gallery_file):
        query = query._replace(paths=np.arange(len(query.ids)).astype(str))  # so that no crop matches itself
        gallery = query
    if query.frame_metadata is not None and gallery.frame_metadata is not None:
        # The same filter as for a video data set.
        query = query.take(np.flatnonzero(query.frame_metadata["occlusion_ratio"] < 1))
        gallery = gallery.take(np.flatnonzero(gallery.frame_metadata["occlusion_ratio"] <= MAX_OCCLUSION_RATIO))
        gallery = _rename_different_videos(query, gallery)
    check_scorable(query, gallery)
    files_without_cameras = {
        str(file): None for file, crops in ((query_file, query), (gallery_file, gallery)) if crops.cameras is None
    }
    if files_without_cameras:
        logger.warning(f"There is no array 'cameras' in {' or '.join(files_without_cameras)}, so cameras are unknown.")
    if centre_cameras:
        query, gallery = centering.centre_cameras(query, gallery)
    scores = score(query, gallery, rerank=rerank, expansion=expansion, device=device)
    return scores.summary() | ({"same_camera_matches": True} if Matching(query, gallery).counts_same_camera else {})


def _rename_different_videos(query: Labelled, gallery: Labelled) -> Labelled:
    """Return `gallery` relabeled so that a video is not confused with a different query video of the same name.

    A video's name is its camera label. Where the contents differ, "/gallery/" is prefixed to the camera and to the IDs
    of unlabeled tracks, so they match no query. Identities that a user labeled are kept.
    """
    query_digests = _compute_video_digests(query)
    gallery_digests = _compute_video_digests(gallery)
    names = [name for name, digest in gallery_digests.items() if query_digests.get(name, digest) != digest]
    if not names or gallery.frame_metadata is None:
        return gallery
    cameras = np.asarray(gallery.cameras, str)
    ids = np.asarray(gallery.ids, str)
    is_renamed = np.isin(cameras, names)
    return gallery._replace(
        cameras=np.where(is_renamed, np.strings.add("/gallery/", cameras), cameras),
        ids=np.where(is_renamed & ~gallery.frame_metadata["is_named"], np.strings.add("/gallery/", ids), ids),
    )


def _compute_video_digests(crops: Labelled) -> dict[str, str]:
    """Return a content hash of the video that each camera's `crops` were cut from, by camera label.

    A camera is omitted if its crops are not from video, or if the file no longer exists.
    """
    if crops.cameras is None or crops.paths is None:
        return {}
    cameras, first_rows = np.unique(crops.cameras, return_index=True)
    paths = map(parse_image_path, np.asarray(crops.paths)[first_rows].tolist())
    digests = {}
    for camera, path in zip(cameras.tolist(), paths, strict=True):
        if isinstance(path, ImageBox) and path.frame and Path(path.file).is_file():
            file = Path(path.file)
            digests[camera] = compute_video_digest(file if is_video(file) else file.parent)
    return digests
