"""Calibrate feature similarity on a video without labels, and find where a track's appearance changes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, lapack

from fcformer.linking.groups import compute_group_sums, find_runs, iter_equal_pairs, mark_run_starts
from fcformer.metrics.similarity import normalize_rows

MAX_FEATURE_SIZE = 1024
MIN_NEGATIVE_TRACK_PAIRS = 3
"""With fewer pairs of tracks that are visible together, appearance cannot be calibrated."""
MAX_CALIBRATION_SAMPLES = 20_000
_MAX_NEGATIVE_PAIRS = 20_000
_LAG_SECONDS = 0.5
_SHRINKAGE = 15.0
"""The multiple of the covariance's mean eigenvalue that is added to each eigenvalue."""
_WINDOW_SECONDS = 1.0
_MIN_SEGMENT_SECONDS = 0.19
_SPLIT_Z_SCORE = 4.5
"""The similarity below which a tracklet is cut. It is generous, because merging undoes the cuts that were wrong."""
_MIN_POSITIVE_Z_SCORE = 2.25
"""If consecutive seconds of one track are on average less similar than this, the features split correct tracks."""
_MIN_DEVIATION = 0.05
"""It keeps a few nearly equal negatives from inflating every z-score."""


class EmbeddedBoxes(NamedTuple):
    """The features of S of a video's boxes."""

    indices: np.ndarray
    """int64 [S], increasing: which of the `TrackedBoxes` they are."""
    features: np.ndarray
    """float16 or float32 [S, D], of unit length."""
    weights: np.ndarray
    """float64 [S] in (0, 1]: higher for a more visible box."""


class Samples(NamedTuple):
    """The S embedded boxes of one class in one video, sorted by track and time."""

    features: np.ndarray
    """float16 or float32 [S, D], of unit length."""
    weights: np.ndarray
    """float64 [S] in (0, 1]: higher for a more visible box."""
    seconds: np.ndarray
    """float64 [S]."""
    tracks: np.ndarray
    """int64 [S]."""

    def take(self, indices: np.ndarray | slice) -> "Samples":
        """Return the samples at `indices`, with float32 features."""
        samples = Samples(*(column[indices] for column in self))
        return samples._replace(features=samples.features.astype(np.float32, copy=False))


class Metric(NamedTuple):
    """A similarity of features, in standard deviations above the mean similarity of different identities."""

    center: np.ndarray
    """float32 [D]."""
    whitening: np.ndarray
    """float32 [D, D]. It shrinks the directions in which one identity's features vary."""
    negative_mean: float = 0.0
    negative_deviation: float = 1.0
    positive_mean: float = 1.0
    """The mean cosine of consecutive seconds of one track."""

    @property
    def is_discriminative(self) -> bool:
        """Whether a track is clearly more similar to itself than to other tracks."""
        return self.positive_mean - self.negative_mean >= _MIN_POSITIVE_Z_SCORE * self.negative_deviation

    def whiten(self, sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Center and whiten `sums`, float32 [N, D]: weighted sums of features whose total weights are `weights` [N]."""
        return (sums - weights[:, None].astype(np.float32) * self.center) @ self.whitening

    def to_z_scores(self, cosines: np.ndarray) -> np.ndarray:
        """Convert the cosines of whitened features to z-scores."""
        return (cosines - self.negative_mean) / self.negative_deviation


def limit_feature_size(features: np.ndarray) -> np.ndarray:
    """Return `features` [N, D], or if D exceeds `MAX_FEATURE_SIZE` a random projection that preserves their cosines."""
    size = features.shape[1]
    return features if size <= MAX_FEATURE_SIZE else features @ _create_projection(size)


def fit_metric(videos: Sequence[Samples]) -> Metric | None:
    """Fit one `Metric` to the samples of `videos`. Return None if too few tracks are visible together.

    The whitening comes from pairs of boxes in one track, and the negatives are tracks that are visible together.
    """
    videos = [
        limit_samples(samples, MAX_CALIBRATION_SAMPLES // len(videos)) for samples in videos if len(samples.tracks)
    ]
    if not videos:
        return None
    center = sum(samples.weights.astype(np.float32) @ samples.features for samples in videos)
    center /= sum(samples.weights.sum() for samples in videos)
    differences = np.concatenate([_compute_track_differences(samples) for samples in videos])
    covariance = differences.T @ differences
    mean_eigenvalue = max(covariance.trace() / len(covariance), 1e-12)
    covariance /= mean_eigenvalue
    covariance[np.diag_indices_from(covariance)] += _SHRINKAGE
    whitening, _ = lapack.strtri(cholesky(covariance, check_finite=False))
    metric = Metric(np.asarray(center, np.float32), whitening)

    comparisons = [_compare_tracks(samples, metric) for samples in videos]
    columns: list[np.ndarray] = [np.hstack(column) for column in zip(*comparisons, strict=True)]
    cosines, weights, pair_counts, positive_cosines, positive_weights = columns
    if pair_counts.sum() < MIN_NEGATIVE_TRACK_PAIRS:
        return None
    mean = np.average(cosines, weights=weights)
    deviation = np.sqrt(np.average((cosines - mean) ** 2, weights=weights))
    positive_mean = np.average(positive_cosines, weights=positive_weights) if len(positive_cosines) else 1
    return Metric(metric.center, whitening, float(mean), max(float(deviation), _MIN_DEVIATION), float(positive_mean))


def find_appearance_changes(samples: Samples, tracklets: np.ndarray, metric: Metric) -> np.ndarray:
    """Return the indices, int64 [K], of the `samples` before which their tracklet may have changed identity.

    At each, the mean features of the previous and the next second are dissimilar, and more so than at any other sample
    nearby. `tracklets` is each sample's tracklet, int64 [S], non-decreasing.
    """
    times = _shift_times(samples.seconds, tracklets)
    sums = np.zeros((len(times) + 1, len(metric.center)), np.float32)
    whitened = metric.whiten(samples.features * samples.weights[:, None].astype(np.float32), samples.weights)
    np.cumsum(whitened, axis=0, out=sums[1:])
    first_indices, last_indices = find_runs(is_start := mark_run_starts(tracklets))
    run_indices = is_start.cumsum() - 1
    margins = np.minimum(times - times[first_indices][run_indices], times[last_indices][run_indices] - times)
    candidates = np.flatnonzero(margins >= _MIN_SEGMENT_SECONDS)
    starts = np.minimum(times.searchsorted(times[candidates] - _WINDOW_SECONDS - 1e-6), candidates - 1)
    stops = times.searchsorted(times[candidates] + _WINDOW_SECONDS - 1e-6)
    before = normalize_rows(sums[candidates] - sums[starts])
    after = normalize_rows(sums[stops] - sums[candidates])
    z_scores = metric.to_z_scores(np.vecdot(before, after))

    is_free = np.ones(len(times), bool)
    changes = []
    for index in candidates[z_scores.argsort(kind="stable")[: (z_scores < _SPLIT_Z_SCORE).sum()]].tolist():
        if is_free[index]:
            changes.append(index)
            start, stop = times.searchsorted(times[index] + np.array([-1, 1]) * _MIN_SEGMENT_SECONDS)
            is_free[start:stop] = False
    return np.array(changes, np.int64)


@functools.lru_cache(maxsize=1)
def _create_projection(size: int) -> np.ndarray:
    """Return a fixed Gaussian matrix, float32 [size, MAX_FEATURE_SIZE], that preserves lengths on average."""
    return np.random.default_rng(0).standard_normal((size, MAX_FEATURE_SIZE), np.float32) / MAX_FEATURE_SIZE**0.5


def _shift_times(seconds: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return `seconds` [S] shifted by their non-decreasing `groups` [S], so that no window spans two groups."""
    return seconds + (groups - groups[0]) * (np.ptp(seconds) + 2 * _WINDOW_SECONDS)


def limit_samples(samples: Samples, max_count: int) -> Samples:
    """Return about `max_count` of `samples` at most, as whole periods of four seconds that are evenly spaced.

    The result is sorted by track and time, even if `samples` are not.
    """
    step = -(-len(samples.tracks) // max(max_count, 1))
    periods = np.unique(samples.seconds // 4, return_inverse=True)[1]
    order = np.lexsort((samples.seconds, samples.tracks))
    return samples.take(order[periods[order] % step == 0])


def _compute_track_differences(samples: Samples) -> np.ndarray:
    """Return float32 [M, D]: the weighted differences between features of one track that are `_LAG_SECONDS` apart."""
    times = _shift_times(samples.seconds, samples.tracks)
    successors = np.minimum(times.searchsorted(times + _LAG_SECONDS - 1e-6), len(times) - 1)
    predecessors = np.flatnonzero(samples.tracks[successors] == samples.tracks)
    successors = successors[predecessors]
    weights = np.minimum(samples.weights[predecessors], samples.weights[successors]) ** 0.5
    return (samples.features[successors] - samples.features[predecessors]) * weights[:, None].astype(np.float32)


def _compare_tracks(samples: Samples, metric: Metric) -> tuple[np.ndarray, np.ndarray, int, np.ndarray, np.ndarray]:
    """Compare the one-second mean features of tracks that are visible in the same second, and within each track.

    Returns:
        The cosines [M] between tracks, the weight of each [M], and the number of distinct pairs of tracks; then the
        cosines [K] of consecutive means of one track, and their weights [K].
    """
    periods = (samples.seconds // _WINDOW_SECONDS).astype(np.int64)
    is_start = mark_run_starts(samples.tracks, periods)
    windows = is_start.cumsum() - 1
    window_weights = np.bincount(windows, samples.weights)
    sums = compute_group_sums(samples.features, windows, samples.weights, len(window_weights))
    directions = normalize_rows(metric.whiten(sums, window_weights))
    first_indices, last_indices = find_runs(is_start)
    blocks = list(iter_equal_pairs(periods[is_start], periods[is_start]))
    first, second = (np.concatenate(indices) for indices in zip(*blocks, strict=True))
    starts = samples.seconds[first_indices]
    ends = samples.seconds[last_indices]
    pairs = np.flatnonzero((first < second) & (starts[first] <= ends[second]) & (starts[second] <= ends[first]))
    pairs = pairs[:: len(pairs) // _MAX_NEGATIVE_PAIRS + 1]
    first = first[pairs]
    second = second[pairs]
    tracks = samples.tracks[is_start]
    pair_count = len(np.unique((tracks[first] << 32) + tracks[second]))
    weights = np.minimum(window_weights[first], window_weights[second])
    is_positive = np.diff(tracks) == 0
    positive_cosines = np.vecdot(directions[:-1], directions[1:])[is_positive]
    positive_weights = np.minimum(window_weights[:-1], window_weights[1:])[is_positive]
    return np.vecdot(directions[first], directions[second]), weights, pair_count, positive_cosines, positive_weights
