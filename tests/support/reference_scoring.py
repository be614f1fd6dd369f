"""Slow, direct implementations of the metrics' definitions, as a reference for tests."""

import math

import numpy as np


def compute_cosines(features):
    unit = features / np.linalg.norm(features.astype(float), axis=1, keepdims=True)
    return unit @ unit.T


def find_nearest(cosine, crop, count):
    return sorted(range(len(cosine)), key=lambda other: (other != crop, -cosine[crop, other]))[:count]


def expand_features(features, k, alpha):
    cosine = compute_cosines(features)
    return np.array(
        [
            sum(max(cosine[crop, other], 0) ** alpha * features[other] for other in find_nearest(cosine, crop, k))
            for crop in range(len(features))
        ]
    )


def compute_reranked_distances(features, query_count, k1, k2, weight):
    """Apply Eqs. 3 to 12 of Zhong et al., with the scaling and the strict two-thirds rule of their code."""
    cosine = compute_cosines(features)
    crops = range(len(features))
    squared = 2 - 2 * cosine
    distance = squared / squared.max(axis=1, keepdims=True)

    def find_reciprocal_sets(k):
        neighbors = [find_nearest(cosine, crop, k + 1) for crop in crops]
        return [{other for other in neighbors[crop] if crop in neighbors[other]} for crop in crops]

    full_sets = find_reciprocal_sets(k1)
    half_sets = find_reciprocal_sets(round(k1 / 2))
    vectors = np.zeros_like(distance)
    for crop in crops:
        added_sets = [
            half_sets[other]
            for other in full_sets[crop]
            if len(half_sets[other] & full_sets[crop]) > 2 * len(half_sets[other]) / 3
        ]
        for member in full_sets[crop].union(*added_sets):
            vectors[crop, member] = math.exp(-distance[crop, member])
        vectors[crop] /= vectors[crop].sum()
    vectors = [vectors[find_nearest(cosine, crop, k2)].mean(axis=0) for crop in crops]
    jaccard = [[1 - np.minimum(a, b).sum() / np.maximum(a, b).sum() for b in vectors] for a in vectors[:query_count]]
    return ((1 - weight) * np.array(jaccard) + weight * distance[:query_count])[:, query_count:]


def compute_scores(distances, query, gallery):
    """Return the metrics for `distances`, [Q, G], or None if no query has a match. A label of None is unknown."""
    ignore_cameras = len({*query.cameras, *gallery.cameras}) == 1

    def is_excluded(q, g):
        if query.ids[q] != gallery.ids[g]:
            return False
        if query.paths[q] is not None and query.paths[q] == gallery.paths[g]:
            return True
        if not ignore_cameras and None not in (query.cameras[q], gallery.cameras[g]):
            return query.cameras[q] == gallery.cameras[g]
        return query.tracks[q] is not None and query.tracks[q] == gallery.tracks[g]

    ranks = []
    for q, row in enumerate(distances):
        ranking = sorted((row[g], gallery.ids[g] == query.ids[q]) for g in range(len(row)) if not is_excluded(q, g))
        match_ranks = [rank for rank, (_, is_match) in enumerate(ranking, 1) if is_match]
        if match_ranks:
            ranks.append(match_ranks)
    if not ranks:
        return None
    return {
        **{f"rank{k}": 100 * np.mean([match_ranks[0] <= k for match_ranks in ranks]) for k in (1, 5, 10)},
        "mAP": 100
        * np.mean(
            [np.mean([match_count / rank for match_count, rank in enumerate(match_ranks, 1)]) for match_ranks in ranks]
        ),
        "mINP": 100 * np.mean([len(match_ranks) / match_ranks[-1] for match_ranks in ranks]),
        "queries": len(ranks),
        "skipped_queries": len(distances) - len(ranks),
        "gallery": len(gallery.ids),
    }
