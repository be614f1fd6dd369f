"""Merge the segments of tracks into identities, by agglomerative clustering on a sparse graph of candidates.

The score of a pair of clusters adds three kinds of evidence: appearance, motion, and the tracker's own decision. A pair
is merged if its score is positive.
"""

import math
from typing import NamedTuple

import numpy as np

from fcformer.linking.appearance import Metric, Samples
from fcformer.linking.groups import compute_group_sums, expand_ranges
from fcformer.linking.motion import Endpoints, score_transitions
from fcformer.metrics.similarity import iter_slices, normalize_rows

UNLABELED = -1
"""The label of a track whose identity is not known in advance."""
LABELED_JOIN_SCORE = 100.0
"""The score of a join of two tracks with one label. It is above any that evidence gives."""
_MATCH_Z_SCORE = 2.9
"""The similarity above which appearance is evidence for a join, and below which it is evidence against one."""
_HALF_RELIABLE_WEIGHT = 0.35
"""The total sample weight at which a cluster's appearance counts half."""
_MOTION_WEIGHT = 3.0
_MIN_EVIDENCE = 0.35
_COMPETITOR_WEIGHT = 0.4
_COMPETITOR_SCALE = 10.0
"""A join across a gap in which n tracks start costs `_COMPETITOR_WEIGHT` x log(1 + n / `_COMPETITOR_SCALE`)."""
_REENTRY_WEIGHT = 1.0
_BASE_IDENTITY_COUNT = 25
"""With n identities above this, a join that motion cannot support costs `_REENTRY_WEIGHT` x log(n / this)."""
_MIN_IDENTITY_WEIGHT = 2.0
_MIN_CANDIDATE_SCORE = -3.0
_NEIGHBOR_COUNT = 8
_MAX_SUCCESSOR_SECONDS = 4.0
_MIN_SUCCESSOR_SCORE = 0.05
_SEARCH_RADIUS = 8192
"""Similar segments are sought among this many before and after, so that the time is linear in the video's length."""
_BLOCK_SIZE = 512


class Segments(NamedTuple):
    """P runs of boxes, each of which shows one identity, sorted by track and time."""

    starts: Endpoints
    ends: Endpoints
    samples: Samples
    sample_segments: np.ndarray
    """int64 [S]: the segment of each of `samples`."""
    weights: np.ndarray
    """float64 [P]: the total weight of each segment's samples. 0 for a segment without any."""
    tracker_evidence: np.ndarray
    """float64 [P]: the score for continuing the previous segment. 0 for the first segment of a track."""
    known_identities: np.ndarray
    """int64 [P]: the label of each segment's track, or `UNLABELED`. Different labels are never merged."""
    birth_seconds: np.ndarray
    """float64 [T], sorted: when each track starts. One that starts during a gap competes with a join across it."""
    join_penalty: float
    """Subtracted from the score of each pair that the tracker had not joined."""


class Clustering(NamedTuple):
    """The clusters of P segments."""

    labels: np.ndarray
    """int64 [P]: the lowest index of a segment in the same cluster."""
    join_scores: np.ndarray
    """float64 [P]: the score of the merge that put a segment after its predecessor in time. NaN if it has none."""


def merge_segments(segments: Segments, metric: Metric | None, strictness: float) -> Clustering:
    """Cluster `segments` so that no two in a cluster overlap in time.

    Args:
        metric: The similarity of features. If it is None, appearance is not used.
        strictness: Subtracted from the score of each pair, unless the tracker had joined it.
    """
    clusters = _Clusters(segments, metric, strictness, reentry_penalty=0)
    pairs, _ = _deduplicate_pairs(_find_candidates(segments, clusters.sums if metric else None))
    clustering = _merge_clusters(clusters, pairs)
    del clusters  # its features are the largest array
    # The more identities there are, the more of them look alike by chance. The first result estimates their number.
    identity_count = np.count_nonzero(np.bincount(clustering.labels, segments.weights) >= _MIN_IDENTITY_WEIGHT)
    if identity_count <= _BASE_IDENTITY_COUNT:
        return clustering
    reentry_penalty = _REENTRY_WEIGHT * math.log(identity_count / _BASE_IDENTITY_COUNT)
    return _merge_clusters(_Clusters(segments, metric, strictness, reentry_penalty), pairs)


def _merge_clusters(clusters: "_Clusters", pairs: np.ndarray) -> Clustering:
    """Merge `clusters` in rounds, along the candidate `pairs` [M, 2] of labels, until no pair has a positive score."""
    scores = np.full(len(pairs), np.nan)
    while True:
        stale = np.flatnonzero(np.isnan(scores))
        for block in np.split(stale, range(8 * _BLOCK_SIZE, len(stale), 8 * _BLOCK_SIZE)):
            scores[block] = clusters.score_pairs(pairs[block])
        selected = _select_mutual_best(pairs, scores)
        if not len(selected):
            return Clustering(clusters.labels, clusters.join_scores)
        clusters.merge_pairs(pairs[selected], scores[selected])
        is_candidate = scores > _MIN_CANDIDATE_SCORE
        scores[np.isin(pairs, pairs[selected]).any(axis=1)] = np.nan
        pairs, indices = _deduplicate_pairs(clusters.labels[pairs[is_candidate]])
        scores = scores[is_candidate][indices]


class _Clusters:
    """A partition of segments, which starts with one cluster for each. A cluster's label is its lowest segment."""

    def __init__(self, segments: Segments, metric: Metric | None, strictness: float, reentry_penalty: float) -> None:
        count = len(segments.weights)
        self.labels = np.arange(count)
        self.join_scores = np.full(count, np.nan)
        self._segments = segments
        self._metric = metric
        self._strictness = strictness + segments.join_penalty
        self._reentry_penalty = reentry_penalty
        self._weights = segments.weights.copy()
        self._known_identities = segments.known_identities.copy()
        self.sums = np.zeros((count, 0), np.float32)
        if metric:
            samples = segments.samples
            self.sums = compute_group_sums(samples.features, segments.sample_segments, samples.weights, count)
            for block in iter_slices(count, _BLOCK_SIZE):
                self.sums[block] = metric.whiten(self.sums[block], segments.weights[block])
        self._time_ranks = segments.starts.seconds.argsort(kind="stable").argsort()
        self._index_members()

    def score_pairs(self, pairs: np.ndarray) -> np.ndarray:
        """Return the score, float64 [M], of merging the labels in each row of `pairs` [M, 2]; -inf if impossible."""
        segments = self._segments
        pair_indices, predecessors, successors = self._find_transitions(pairs)
        ends = segments.ends.take(predecessors)
        starts = segments.starts.take(successors)
        motion_scores = _MOTION_WEIGHT * score_transitions(ends, starts)
        births = segments.birth_seconds
        competitor_counts = (births.searchsorted(starts.seconds) - births.searchsorted(ends.seconds)).clip(min=0)
        penalties = self._strictness + _COMPETITOR_WEIGHT * np.log1p(competitor_counts / _COMPETITOR_SCALE)
        penalties += self._reentry_penalty * (starts.seconds - ends.seconds > _MAX_SUCCESSOR_SECONDS)
        tracker_evidence = segments.tracker_evidence[successors] * (successors == predecessors + 1)
        # Where one object leaves the scene, any other can enter it.
        motion_scores[ends.crosses_border & starts.crosses_border & (tracker_evidence == 0) & (motion_scores > 0)] = 0
        transition_scores = np.where(
            tracker_evidence > 0, motion_scores.clip(min=0) + tracker_evidence, motion_scores - penalties
        )
        scores = np.full(len(pairs), -np.inf)
        np.maximum.at(scores, pair_indices, transition_scores)
        scores[pair_indices[transition_scores == -np.inf]] = -np.inf
        if self._metric:
            first, second = (normalize_rows(self.sums[labels]) for labels in pairs.T)
            z_scores = self._metric.to_z_scores(np.vecdot(first, second))
            weights = self._weights[pairs].min(axis=1)
            scores += weights / (weights + _HALF_RELIABLE_WEIGHT) * (z_scores - _MATCH_Z_SCORE)
        known_identities = self._known_identities[pairs]
        is_same = known_identities[:, 0] == known_identities[:, 1]
        is_same[pair_indices[starts.seconds <= ends.seconds]] = False  # an overlap would repeat an ID in a frame
        labeled_scores = np.where(is_same, LABELED_JOIN_SCORE, -np.inf)
        return np.where((known_identities == UNLABELED).any(axis=1), scores - _MIN_EVIDENCE, labeled_scores)

    def merge_pairs(self, pairs: np.ndarray, scores: np.ndarray) -> None:
        """Merge the disjoint `pairs` [M, 2] of labels, each with its lower label first, and record their `scores`."""
        kept, absorbed = pairs.T
        pair_indices, _, successors = self._find_transitions(pairs)
        self.join_scores[successors] = scores[pair_indices]
        for block in iter_slices(len(pairs), _BLOCK_SIZE):
            self.sums[kept[block]] += self.sums[absorbed[block]]
        self._weights[kept] += self._weights[absorbed]
        self._known_identities[kept] = self._known_identities[pairs].max(axis=1)
        new_labels = np.arange(len(self.labels))
        new_labels[absorbed] = kept
        self.labels = new_labels[self.labels]
        self._index_members()

    def _index_members(self) -> None:
        """Sort the segments by cluster and time into `_members`, where `_bounds` delimits each label's."""
        count = len(self.labels)
        keys = self.labels * count + self._time_ranks
        self._members = keys.argsort()
        self._keys = keys[self._members]
        self._bounds = self._keys.searchsorted(np.arange(count + 1) * count)

    def _find_transitions(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Find the segments from different clusters that would be consecutive if a row of `pairs` [M, 2] were merged.

        Returns:
            The row, the earlier segment and the later segment of each such transition, all int64 [K].
        """
        bounds = self._bounds
        members = self._members
        # Searching the larger cluster for the segments of the smaller keeps the cost independent of the larger.
        is_first_larger = np.diff(np.diff(bounds)[pairs]) < 0
        smaller, larger = np.where(is_first_larger, pairs[:, ::-1], pairs).T
        rows, positions = expand_ranges(bounds[smaller], bounds[smaller + 1])
        others = larger[rows]
        insertions = self._keys.searchsorted(others * len(members) + self._time_ranks[members[positions]])
        is_adjacent = (np.diff(rows) == 0) & (np.diff(insertions) == 0)
        has_previous = insertions > bounds[others]
        has_previous[1:] &= ~is_adjacent
        has_next = insertions < bounds[others + 1]
        has_next[:-1] &= ~is_adjacent
        return (
            np.concatenate([rows[has_previous], rows[has_next]]),
            members[np.concatenate([insertions[has_previous] - 1, positions[has_next]])],
            members[np.concatenate([positions[has_previous], insertions[has_next]])],
        )


def _select_mutual_best(pairs: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the indices of the `pairs` [M, 2] with a positive score that is the best of both their clusters."""
    candidates = np.flatnonzero(scores > 0)
    candidates = candidates[(-scores[candidates]).argsort(kind="stable")]
    is_first_use = np.zeros(2 * len(candidates), bool)
    is_first_use[np.unique(pairs[candidates], return_index=True)[1]] = True
    return candidates[is_first_use.reshape(-1, 2).all(axis=1)]


def _deduplicate_pairs(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct unordered `pairs` [M, 2] of two different labels, the lower first, and the row of each."""
    pairs = np.sort(pairs, axis=1)
    indices = np.unique((pairs[:, 0] << 32) + pairs[:, 1], return_index=True)[1]
    indices = indices[pairs[indices, 0] != pairs[indices, 1]]
    return pairs[indices], indices


def _find_candidates(segments: Segments, features: np.ndarray | None) -> np.ndarray:
    """Return int64 [M, 2]: the pairs of `segments` that are consecutive in a track or a label, close, or similar.

    `features` are their whitened features, [P, D], or None to ignore appearance.
    """
    continued = np.flatnonzero(segments.tracker_evidence)
    pairs = [np.column_stack([continued - 1, continued])]
    order = segments.starts.seconds.argsort(kind="stable")
    labeled = order[segments.known_identities[order] != UNLABELED]
    labeled = labeled[segments.known_identities[labeled].argsort(kind="stable")]
    pairs.append(np.column_stack([labeled[:-1], labeled[1:]]))
    starts = segments.starts.seconds[order]
    ends = segments.ends.seconds[order]
    for offset in range(0, len(order), _BLOCK_SIZE):
        block = slice(offset, offset + _BLOCK_SIZE)
        first_successors = starts.searchsorted(ends[block], side="right")
        rows, positions = expand_ranges(first_successors, starts.searchsorted(ends[block] + _MAX_SUCCESSOR_SECONDS))
        successions = np.column_stack([order[block][rows], order[positions]])
        scores = score_transitions(segments.ends.take(successions[:, 0]), segments.starts.take(successions[:, 1]))
        pairs.append(successions[scores > _MIN_SUCCESSOR_SCORE])
        if features is not None:
            window = slice(max(0, offset - _SEARCH_RADIUS), offset + _BLOCK_SIZE + _SEARCH_RADIUS)
            distances = -normalize_rows(features[order[block]]) @ normalize_rows(features[order[window]]).T
            distances[(starts[block, None] <= ends[window]) & (starts[window] <= ends[block, None])] = np.inf
            count = min(_NEIGHBOR_COUNT, distances.shape[1])
            neighbors = order[window][distances.argpartition(count - 1, axis=1)[:, :count]]
            pairs.append(np.column_stack([order[block].repeat(count), neighbors.ravel()]))
    return np.concatenate(pairs)
