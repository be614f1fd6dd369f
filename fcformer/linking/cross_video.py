"""Share identities between videos, where only appearance can tell who is who."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fcformer.linking.appearance import MAX_CALIBRATION_SAMPLES, Metric, Samples, fit_metric, limit_samples
from fcformer.linking.groups import compute_group_sums
from fcformer.linking.merging import Clustering
from fcformer.metrics.similarity import iter_row_slices, normalize_rows

_MIN_Z_SCORE = 3.0
_MIN_MARGIN = 1.0
"""In z-scores, over the second nearest identity. In a crowd of lookalikes, similarity alone gives false joins."""
_MARGIN_WEIGHT = 2.0
_OFFSET_PRIOR_COUNT = 10
"""The mean feature of a video with this many identities is taken to be half due to its camera."""


class VideoIdentities(NamedTuple):
    """The K embedded identities of one class in one video."""

    identities: np.ndarray
    """int64 [K], as numbered within the video."""
    sums: np.ndarray
    """float32 [K, D]: the weighted sum of each one's features."""
    weights: np.ndarray
    """float64 [K]: the sum of those weights."""
    calibration_samples: Samples


def summarize_identities(samples: Samples, sample_identities: np.ndarray, video_count: int) -> VideoIdentities:
    """Reduce one of `video_count` videos to what `match_identities` needs. `sample_identities` is int64 [S]."""
    identities, groups = np.unique(sample_identities, return_inverse=True)
    sums = compute_group_sums(samples.features, groups, samples.weights, len(identities))
    # Unlike tracks, identities have their switches repaired, so they make cleaner negatives.
    calibration_samples = limit_samples(samples._replace(tracks=groups), MAX_CALIBRATION_SAMPLES // video_count)
    return VideoIdentities(identities, sums, np.bincount(groups, samples.weights), calibration_samples)


def match_identities(videos: Sequence[VideoIdentities], strictness: float) -> Clustering | None:
    """Cluster the concatenated identities of `videos`, with at most one of each video in a cluster.

    Each video in turn is matched to the clusters of those before it. Return None if too few identities are visible
    together to calibrate appearance.
    """
    videos = _remove_camera_offsets(videos)
    metric = fit_metric([video.calibration_samples for video in videos])
    if metric is None:
        return None
    sums = np.concatenate([metric.whiten(video.sums, video.weights) for video in videos])
    labels = np.arange(len(sums))
    join_scores = np.full(len(sums), np.nan)
    offsets = np.cumsum([len(video.weights) for video in videos])
    for start, stop in itertools.pairwise(offsets):
        clusters = np.unique(labels[:start])
        rows, columns, scores = _match_distinctive(sums[start:stop], sums[clusters], metric)
        is_joined = scores > strictness
        joined = start + rows[is_joined]
        labels[joined] = clusters[columns[is_joined]]
        join_scores[joined] = scores[is_joined] - strictness
        sums[labels[joined]] += sums[joined]
    return Clustering(labels, join_scores)


def _remove_camera_offsets(videos: Sequence[VideoIdentities]) -> list[VideoIdentities]:
    """Return `videos` with each one's features moved toward a common mean, the further the more identities it has."""
    features = [video.sums / video.weights[:, None].astype(np.float32) for video in videos]
    common_mean = np.concatenate(features).mean(axis=0)
    centered_videos = []
    for video, video_features in zip(videos, features, strict=True):
        offset = (video_features - common_mean).sum(axis=0) / (len(video_features) + _OFFSET_PRIOR_COUNT)
        samples = video.calibration_samples._replace(features=video.calibration_samples.features - offset)
        sums = video.sums - video.weights[:, None].astype(np.float32) * offset
        centered_videos.append(video._replace(sums=sums, calibration_samples=samples))
    return centered_videos


def _match_distinctive(queries: np.ndarray, gallery: np.ndarray, metric: Metric) -> tuple[np.ndarray, ...]:
    """Find the mutual nearest neighbors of two sets of whitened features, float32 [Q, D] and [G, D].

    Returns:
        Their rows in `queries` and in `gallery`, and a score that is positive if a pair is both similar and clearly
        more so than either side's second neighbor. All are [M].
    """
    queries = normalize_rows(queries)
    gallery = normalize_rows(gallery)
    columns, best, query_second_cosines = _find_two_nearest(queries, gallery)
    rows, _, gallery_second_cosines = _find_two_nearest(gallery, queries)
    mutual = np.flatnonzero(rows[columns] == np.arange(len(queries)))
    z_scores = metric.to_z_scores(best[mutual])
    margins = z_scores - metric.to_z_scores(np.maximum(query_second_cosines, gallery_second_cosines[columns])[mutual])
    scores = np.minimum(z_scores - _MIN_Z_SCORE, _MARGIN_WEIGHT * (margins - _MIN_MARGIN))
    return mutual, columns[mutual], scores


def _find_two_nearest(queries: np.ndarray, gallery: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each query's nearest row of `gallery`, its cosine, and that of the second nearest or -1. All are [Q]."""
    blocks = []
    for block in iter_row_slices(len(queries), len(gallery)):
        cosines = queries[block] @ gallery.T
        nearest = cosines.argmax(axis=1)
        best = cosines.max(axis=1)
        cosines[np.arange(len(cosines)), nearest] = -1
        blocks.append((nearest, best, cosines.max(axis=1)))
    return tuple(map(np.concatenate, zip(*blocks, strict=True)))
