"""`search`: exact nearest-neighbor retrieval by cosine similarity, streaming the gallery in blocks."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fcformer._search.gallery import Gallery, open_gallery
from fcformer._search.queries import Query, convert_box_to_path, embed_queries, find_query_cameras, iter_queries
from fcformer._search.results import Answer, Hit, SearchResults
from fcformer._search.threshold import resolve_threshold
from fcformer._search.tracks import GalleryTracks, TrackMetadata
from fcformer.descriptors import Descriptors
from fcformer.inference.loading import ModelSource, load
from fcformer.inference.model import Images, Model
from fcformer.metrics.centering import CameraMeans, list_gallery_cameras
from fcformer.metrics.topk import TopK
from fcformer.recipes.recovery import Recovery
from fcformer_io.console import track_blocks
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.exclusions import collect_exclusions, summarize_exclusions
from fcformer_io.logs import logger

MAX_HIT_COUNT = 5_000_000
_MAX_BLOCK_SIMILARITIES = 2**23

type Ranking = tuple[np.ndarray, np.ndarray]
"""Gallery rows and their similarities, as `_scan_gallery` returns them."""
type FeatureTransform = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps gallery features, float32 [n, D], and their rows, int [n], to the features that are ranked."""


@collect_exclusions()
def search(
    model: ModelSource,
    queries: Images,
    gallery: str | os.PathLike[str],
    *,
    top: int = 10,
    threshold: float | None = None,
    calibration: str | os.PathLike[str] | None = None,
    recover: Recovery | bool | None = None,
    centre_cameras: bool = False,
    camera: int | str | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> SearchResults:
    """Rank the crops of `gallery` by cosine similarity to each of `queries`, and return the best hits.

    Args:
        model: Anything that `fcformer.load` accepts.
        queries: As for `Model.embed`. Each track of a video is one query, as is `video.mp4#track=7`.
        gallery: A directory, CSV file, video or image; or a file that `fcformer.embed` wrote with this model. If it
            has tracks, each track is one hit, and the query's own track is excluded.
        top: The maximum number of hits per query.
        threshold: The minimum cosine similarity of a match, in -1..1. A query with no match has `Answer.nobody` set.
        calibration: A file from `fcformer.calibrate`, which sets the threshold for this gallery's size. By default the
            model's, if it has one. One from other data is first validated on the gallery. With no threshold and no
            calibration, the gallery is only ranked.
        recover: Recover each query's features from its nearest neighbors, and order the hits by the result. The
            default is True only for FRT. The original features still decide whether a hit is a match.
        centre_cameras: Order the hits after subtracting each camera's mean feature, instead of by recovery. The
            original features still decide whether a hit is a match.
        camera: The camera of all queries, for `centre_cameras`. By default from their file names or data set.
        device, precision: As for `fcformer.load`, if `model` is a path.
    """
    if not isinstance(gallery, str | os.PathLike):
        raise InputError(
            f"`gallery` must be the path of images or of a file from `fcformer.embed`, not a {type(gallery).__name__}."
        )
    if top < 1:
        raise InputError(f"`top` must be at least 1, not {top}.")
    if threshold is not None and calibration:
        raise InputError("Pass either `threshold` or `calibration`, not both.")
    if threshold is not None and not -1 <= threshold <= 1:
        raise InputError(f"`threshold` must be a cosine similarity from -1 to 1, not {threshold}.")
    if camera is not None and not centre_cameras:
        raise InputError("`camera` applies only with `centre_cameras=True`. Pass both, or neither.")
    model = load(model, device, precision)
    query_list = list(iter_queries(queries))
    recovery = model.resolve_recovery(recover, centre_cameras)
    if recovery and (recovery.rescore or recovery.other_cameras or not recovery.transformer):
        raise InputError(
            "In a search, `recover` may set only neighbours, repeats and graph. The other fields are for scoring."
        )
    crops = open_gallery(Path(gallery), model, keep_features=recovery is not None or centre_cameras)
    if centre_cameras:
        gallery_cameras = crops.read_column("cameras")
        list_gallery_cameras(gallery_cameras)  # fails early, before anything is embedded
    tracks = GalleryTracks(crops, query_list) if crops.has_tracks else None
    top = min(top, tracks.count if tracks else crops.size)
    if not 0 < len(query_list) * top <= MAX_HIT_COUNT:
        raise InputError(
            f"`queries` x `top` must be between 1 and {MAX_HIT_COUNT:,} hits, not {len(query_list):,} x {top:,}."
        )
    if threshold is None:
        for_tracks = any(len(query.crops) > 1 for query in query_list)
        threshold = resolve_threshold(model, Path(calibration) if calibration else None, crops, for_tracks)

    descriptors, representative_crops = embed_queries(model, query_list)
    if recovery:
        shortlist_size = min(model.recoverer.stages.settings.shortlist, crops.size)
        shortlists = _scan_gallery(crops, descriptors.features, shortlist_size)
        recovered_features = _recover_queries(model, descriptors, crops, shortlists, recovery)
        nearest = _scan_gallery(crops, descriptors.features, 1, tracks) if tracks else shortlists
        rows, similarities, recovered = _scan_with_adjusted_queries(
            crops, descriptors.features, nearest, recovered_features, top, tracks
        )
    elif centre_cameras:
        centered_features, transform = _center_queries(query_list, descriptors.features, camera, crops, gallery_cameras)
        nearest = _scan_gallery(crops, descriptors.features, 1, tracks)
        rows, similarities, recovered = _scan_with_adjusted_queries(
            crops, descriptors.features, nearest, centered_features, top, tracks, transform
        )
    else:
        rows, similarities = _scan_gallery(crops, descriptors.features, top, tracks)
        recovered = np.full(rows.shape, None)
    unique_rows = np.unique(rows)
    paths, ids = (
        dict(zip(unique_rows.tolist(), crops.read_column(name, unique_rows).tolist(), strict=True))
        for name in ("paths", "ids")
    )

    def create_hit(query: int, row: int, similarity: float, recovered_similarity: float | None) -> Hit:
        metadata = tracks.get_metadata(query, row) if tracks else TrackMetadata("", None, None, False)
        is_match = None if threshold is None else similarity >= threshold and not metadata.seen_together
        return Hit(row, paths[row], ids[row], similarity, is_match, recovered_similarity, *metadata)

    answers = []
    for query_index, query in enumerate(query_list):
        ranked = zip(
            rows[query_index].tolist(), similarities[query_index].tolist(), recovered[query_index].tolist(), strict=True
        )
        *hits, best = (create_hit(query_index, *values) for values in ranked)
        hits = [hit for hit in hits if hit.similarity > -np.inf]
        if best.is_match and not any(hit.is_match for hit in hits):
            # Reordering or co-occurring tracks pushed the best match out of the top hits, so it takes the last rank.
            other_hits = [
                hit for hit in hits if not tracks or tracks.track_indices[hit.row] != tracks.track_indices[best.row]
            ]
            hits = [*other_hits[: top - 1], best]
        answers.append(Answer(query.name, hits))
    excluded = summarize_exclusions().get("excluded", ())
    track_count = tracks.count if tracks else None
    query_images = list(map(convert_box_to_path, representative_crops))
    return SearchResults(answers, crops.size, threshold, query_images, track_count, excluded)


def _recover_queries(
    model: Model, descriptors: Descriptors[np.ndarray], gallery: Gallery, shortlists: Ranking, recovery: Recovery
) -> np.ndarray:
    """Rebuild the occluded parts of query features from similar gallery crops, with the recovery stages of `model`.

    `descriptors` has the queries' features and part visibilities, `shortlists` each query's nearest `gallery` rows with
    their similarities, and `recovery` the settings. Returns the new features, float32 [Q, D].
    """
    recoverer = model.recoverer
    shortlist_rows, scores = shortlists
    unique_rows, inverse_indices = np.unique(shortlist_rows[:, :-1], return_inverse=True)
    local_shortlists = recoverer.to_shortlists(inverse_indices, scores[:, :-1])
    step = recoverer.recover(
        recoverer.to_device(descriptors), recoverer.to_device(gallery.take(unique_rows)), local_shortlists, recovery
    )
    return step.parts.flatten(1).cpu().numpy()


def _center_queries(
    queries: list[Query], features: np.ndarray, camera: int | str | None, gallery: Gallery, cameras: np.ndarray
) -> tuple[np.ndarray, FeatureTransform]:
    """Remove camera bias: subtract from each query's `features`, float32 [Q, D], its camera's mean in `gallery`.

    `cameras`, str [N], labels the gallery crops. `camera`, unless None, is the camera of all `queries`. A query from an
    unknown camera gets the whole gallery's mean, with a warning. Returns the centered features, and a function that
    centers gallery features likewise. Both are L2-normalized.
    """
    means = CameraMeans(cameras, gallery.iter_blocks(gallery.size))
    camera_indices = means.find_camera_indices(
        find_query_cameras(queries, gallery, cameras) if camera is None else [camera] * len(queries)
    )
    unknown_count = np.count_nonzero(camera_indices == len(means.names))
    if unknown_count:
        logger.warning(
            f"Queries from none of the gallery's cameras, which gain less from centering: {unknown_count:,}. "
            f"Set `camera` to one of {format_truncated_list(means.names)}."
        )
    return means.subtract(features, camera_indices), lambda block, rows: means.subtract(
        block, means.gallery_camera_indices[rows]
    )


def _keep_features_unchanged(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `features` unchanged and ignore `rows`: the default for a search that does not adjust gallery features."""
    return features


def _scan_with_adjusted_queries(
    gallery: Gallery,
    original: np.ndarray,
    nearest: Ranking,
    adjusted: np.ndarray,
    top: int,
    tracks: GalleryTracks | None,
    transform: FeatureTransform = _keep_features_unchanged,
) -> tuple[np.ndarray, ...]:
    """Find the `top` nearest gallery crops or `tracks` to `adjusted` queries, and score them for `original` too.

    Both are query features, float32 [Q, D]: after and before feature recovery or camera centering. `transform` adjusts
    the gallery's features likewise. A match threshold is valid only for `original`, so an extra last column has each
    query's best candidate in `nearest`, the result of `_scan_gallery` for `original`.

    Returns:
        The rows, their similarities to `original` and their similarities to `adjusted`, each [Q, top + 1].
    """
    rows, scan_similarities = _scan_gallery(gallery, adjusted, top, tracks, transform)
    best, scores = nearest
    rows[:, -1] = best[:, -1]
    scan_similarities[:, -1] = scores[:, -1]
    unique_rows, inverse_indices = np.unique(rows, return_inverse=True)
    features = gallery.read_features(unique_rows)

    def compute_similarities(crops: np.ndarray, queries: np.ndarray) -> np.ndarray:
        return np.stack([crops[indices] @ query for indices, query in zip(inverse_indices, queries, strict=True)])

    original_similarities = compute_similarities(features, original)
    original_similarities[scan_similarities == -np.inf] = -np.inf
    return rows, original_similarities, compute_similarities(transform(features, unique_rows), adjusted)


def _scan_gallery(
    gallery: Gallery,
    queries: np.ndarray,
    top: int,
    tracks: GalleryTracks | None = None,
    transform: FeatureTransform = _keep_features_unchanged,
) -> Ranking:
    """Find the `top` most similar crops in `gallery` for each of `queries`, float32 [Q, D], in one pass over it.

    With `tracks`, each track counts once, by its best crop. `transform` is first applied to the gallery's features.

    Returns:
        Rows, int64 [Q, top + 1], and their similarities, float32, in descending order. The extra last column is the
        nearest row that is eligible as a match. Unfilled entries have similarity -inf.
    """
    best_eligible = TopK(len(queries), 1)
    nearest = TopK(len(queries), top)
    start = 0
    max_rows = max(64, _MAX_BLOCK_SIMILARITIES // len(queries))
    with track_blocks("Searching", gallery.size, gallery.iter_blocks(max_rows)) as blocks:
        for block in blocks:
            block_rows = start + np.arange(len(block))
            block_similarities = queries @ transform(block, block_rows).T
            if tracks:
                tracks.update_top_k(nearest, block_similarities, block_rows, best_eligible)
            else:
                nearest.add(slice(None), block_similarities, block_rows)
            start += len(block)
    best = best_eligible if tracks else nearest
    rows = np.hstack([nearest.columns, best.columns[:, :1]])
    similarities = np.hstack([nearest.similarities, best.similarities[:, :1]])
    return rows, similarities
