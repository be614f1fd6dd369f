"""Single-query CMC, mAP and mINP, following the Market-1501 protocol."""

from typing import Any, NamedTuple

import numpy as np

from fcformer.metrics.expansion import Expansion
from fcformer.metrics.matching import LabelColumn, LabeledCrops, Matching, Pairs, normalize_label
from fcformer.metrics.reranking import Reranking
from fcformer.metrics.scores import RANKS, Outcomes, Scores
from fcformer.metrics.similarity import SimilarityBlocks, create_similarity_backend, iter_row_slices, normalize_rows
from fcformer_io.errors import InputError
from fcformer_io.logs import logger

_MAX_FILTERED_FRACTION = 0.4  # above this fraction of a row, filtering it is slower than sorting all of it


class Labelled(NamedTuple):
    """The features and labels of N crops: a query set or a gallery.

    Each label column has N strings or numbers, in which "", None and NaN mean unknown.
    """

    features: np.ndarray
    """float [N, D], compared by cosine similarity."""
    ids: LabelColumn
    cameras: LabelColumn | None = None
    tracks: LabelColumn | None = None
    paths: LabelColumn | None = None
    visibilities: np.ndarray | None = None
    """float32 [N, P] in [0, 1], the visibility of each part. Only recovery uses it."""
    frame_metadata: np.ndarray | None = None
    """The frame metadata of crops from video: a structured array [N] of dtype `FRAME_METADATA_DTYPE`."""

    def take(self, rows: np.ndarray) -> "Labelled":
        """Return the crops at the indices `rows`, int [n]."""
        columns: list[Any] = [None if column is None else np.asarray(column)[rows] for column in self]
        return Labelled(*columns)


def score(
    queries: Labelled,
    gallery: Labelled,
    *,
    rerank: Reranking | None = None,
    expansion: Expansion | None = None,
    device: str | None = None,
) -> Scores:
    """Rank `gallery` for each of `queries` by cosine similarity, and compute CMC, mAP and mINP.

    Gallery crops with the query's identity and its file, camera or track are excluded from its ranking. A query with no
    remaining match is skipped and counted. Average precision is not interpolated. In a tie, the negative ranks first.

    Args:
        queries: The features and labels of the queries.
        gallery: The features and labels of the gallery.
        rerank: Apply k-reciprocal re-ranking with these parameters.
        expansion: Apply query expansion with these parameters, before `rerank`.
        device: The torch device for the matrix products. The default is NumPy on the CPU, without importing torch.

    Returns:
        Rank-1, 5 and 10, mAP and mINP in percent, with query and gallery counts. `summary()` adds confidence intervals.

    Raises:
        InputError: No query has a match, or the features are not finite or do not fit the labels.
    """
    matching = Matching(queries, gallery)
    backend = create_similarity_backend(device)
    query_features = np.ascontiguousarray(queries.features, np.float32)
    gallery_features = np.ascontiguousarray(gallery.features, np.float32)
    if not all(matching.shape):
        raise InputError(matching.no_match_message)
    if (
        query_features.ndim != 2
        or query_features.shape[1:] != gallery_features.shape[1:]
        or (len(query_features), len(gallery_features)) != matching.shape
    ):
        raise InputError(
            f"The features have shapes {query_features.shape} and {gallery_features.shape} for "
            f"{len(queries.ids):,} queries and {len(gallery.ids):,} gallery crops. "
            "Pass one row of `features` per crop, from the same model."
        )
    if rerank or expansion:
        features = np.concatenate([query_features, gallery_features])
        features = normalize_rows(expansion.apply(features, backend) if expansion else features)
        query_count = len(query_features)
        blocks = (
            rerank.iter_reranked_blocks(features, query_count, backend)
            if rerank
            else backend.iter_blocks(*np.split(features, [query_count]))
        )
    else:
        blocks = backend.iter_blocks(normalize_rows(query_features), normalize_rows(gallery_features))
    return score_blocks(sync_duplicate_scores(blocks, gallery_features), matching)


def score_blocks(blocks: SimilarityBlocks, matching: Matching) -> Scores:
    """Compute CMC, mAP and mINP in percent from `blocks` of (query slice, similarities [n, G] to the gallery).

    `matching` says which pairs are positives, negatives or ignored. The blocks are modified in place. Queries with no
    positive are skipped, and `InputError` is raised if all are.
    """
    block_results = []
    for query_slice, block in blocks:
        matching.fill_ambiguous(block, query_slice, -np.inf)
        block_results.append(_score_block(block, matching.find_pairs(query_slice), query_slice.start))
    rows, ranks, average_precisions, inverse_penalties = np.concatenate(block_results, axis=1)
    if not len(rows):
        raise InputError(matching.no_match_message)
    rows = rows.astype(int)
    identities = matching.query_identities[rows]
    outcomes = Outcomes(ranks, average_precisions, inverse_penalties, identities, matching.occlusion_ratios[rows])
    return Scores.from_outcomes(outcomes, *matching.shape)


def find_unmatched_queries(query: LabeledCrops, gallery: LabeledCrops) -> np.ndarray:
    """Return bool [Q]: True for each crop of `query` with no valid match in `gallery`, which `score` skips."""
    return _find_unmatched(Matching(query, gallery))


def find_unscorable_reason(query: LabeledCrops, gallery: LabeledCrops) -> str | None:
    """Return an error message if no `query` crop has a match in `gallery`, or it has one identity; else None."""
    return _find_label_problem(Matching(query, gallery), gallery)


def check_scorable(query: LabeledCrops, gallery: LabeledCrops) -> None:
    """Check the labels of `query` and `gallery`, and log a warning for each condition that inflates the scores.

    Raises:
        InputError: No query has a match, or the gallery has only one identity.
    """
    matching = Matching(query, gallery)
    reason = _find_label_problem(matching, gallery)
    if reason:
        raise InputError(reason)
    if matching.same_camera_reason:
        logger.warning(
            f"{matching.same_camera_reason}, so matches from the query's own camera count. "
            "That is easier than matching across cameras."
        )
    trivial_ranks = [f"rank-{rank}" for rank in RANKS if rank >= len(gallery.ids)]
    if trivial_ranks:
        logger.warning(
            f"With a gallery of only {len(gallery.ids)} crops, any model scores 100% at {' and '.join(trivial_ranks)}."
        )


def _find_label_problem(matching: Matching, gallery: LabeledCrops) -> str | None:
    """Return an error message if no query has a correct match or `gallery` has one identity; else None."""
    if _find_unmatched(matching).all():
        return matching.no_match_message
    identities = set(map(normalize_label, np.unique(np.asarray(gallery.ids, str)).tolist()))
    if len(identities) == 1:
        return (
            f"The gallery has only one person, identity {identities.pop()!r}, so any model would score 100%. "
            "Check the identity labels, and add more identities."
        )
    return None


def _find_unmatched(matching: Matching) -> np.ndarray:
    """Return bool [Q]: True for each query that has no correct match in the gallery under `matching`."""
    unmatched = np.ones(matching.shape[0], bool)
    for query_slice in iter_row_slices(*matching.shape):
        rows, _, is_match = matching.find_pairs(query_slice)
        unmatched[query_slice][rows[is_match]] = False
    return unmatched


def sync_duplicate_scores(blocks: SimilarityBlocks, gallery: np.ndarray) -> SimilarityBlocks:
    """Yield `blocks` of (query slice, similarities [n, G]), with equal columns for equal `gallery` features.

    `gallery` is float32 [G, D]. Without this, rounding would break ties between duplicates by their index. Blocks are
    modified in place.
    """
    _, checksum, counts = np.unique(gallery.view(np.uint32).sum(1, np.uint32), return_inverse=True, return_counts=True)
    candidates = np.flatnonzero(counts[checksum] > 1).tolist()
    first_index_by_feature: dict[bytes, int] = {}
    first_indices = np.array(
        [first_index_by_feature.setdefault(gallery[index].tobytes(), index) for index in candidates], np.int64
    )
    for query_slice, block in blocks:
        block[:, candidates] = block[:, first_indices]
        yield query_slice, block


def _score_block(block: np.ndarray, pairs: Pairs, first_row: int) -> np.ndarray:
    """Compute per-query retrieval metrics from `block`, the similarities [m, G] of m queries. It is modified.

    Args:
        pairs: The (query, gallery) pairs in the block that have the same identity.
        first_row: The index of the block's first query.

    Returns:
        float [4, n] for the n queries that have a match: query index, rank of the first match, AP and INP.
    """
    rows = pairs.rows[pairs.is_match]
    matches = block[rows, pairs.columns[pairs.is_match]]
    block[pairs.rows, pairs.columns] = -np.inf  # only the negatives remain
    scored_rows, starts, counts = np.unique(rows, return_index=True, return_counts=True)
    ends = starts + counts
    negatives_ahead = np.empty(len(rows), np.int64)
    for row, start, end in zip(scored_rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        match_scores = matches[start:end]
        negative_scores = block[row]
        match_scores.sort()
        # Negatives ranked after the last match affect no metric, and for a good model they are nearly all.
        is_ahead = negative_scores >= match_scores[0]
        if np.count_nonzero(is_ahead) < _MAX_FILTERED_FRACTION * len(negative_scores):
            negative_scores = negative_scores.compress(is_ahead)
        negative_scores.sort()
        negatives_ahead[start:end] = len(negative_scores) - negative_scores.searchsorted(match_scores)
    matches_so_far = ends.repeat(counts) - np.arange(len(rows))  # each query's matches are ordered from last to first
    precisions = matches_so_far / (matches_so_far + negatives_ahead)
    average_precisions = np.add.reduceat(precisions, starts) / counts
    return np.stack([first_row + scored_rows, negatives_ahead[ends - 1] + 1, average_precisions, precisions[starts]])
