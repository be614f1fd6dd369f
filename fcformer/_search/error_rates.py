"""False-match, miss and false-alarm rates as functions of the threshold, from histograms of cosine similarities."""

import bisect
import math

import numpy as np

from fcformer.metrics.cmc import Labelled
from fcformer.metrics.matching import LabeledCrops, Matching
from fcformer.metrics.similarity import SimilarityBackend, normalize_rows
from fcformer_io.reid.frame_metadata import MIN_MATCH_GAP_SECONDS

STEPS_PER_UNIT = 1000
THRESHOLDS = np.arange(-STEPS_PER_UNIT, STEPS_PER_UNIT + 2) / STEPS_PER_UNIT
"""The candidate thresholds. The last exceeds every cosine similarity."""
MIN_FALSE_MATCHES = 10
MIN_FALSE_ALARMS = 5


class ErrorRates:
    """Error rates of labeled `queries` against a labeled `gallery`, at each cosine threshold in `THRESHOLDS`.

    Each rate is float [len(THRESHOLDS)], in 0..1.

    Attributes:
        false_match_rates: Fraction of impostor pairs (two identities) at or above each threshold.
        miss_rates: Fraction of genuine pairs (one identity) below each threshold.
        search_miss_rates: Among queries that have a true match, the fraction with all of them below each threshold.
        matches_per_query: Mean number of true matches, over the queries that have any.
        appearance_count: Number of independent groups of queries: identities or, on video, their time windows.
    """

    def __init__(self, queries: Labelled, gallery: Labelled) -> None:
        matching = Matching(queries, gallery)
        bin_count = len(THRESHOLDS)
        impostor_histograms = np.zeros((len(queries.ids), bin_count), np.int32)
        genuine_histogram = np.zeros(bin_count, np.int64)
        best_bins = np.full(len(queries.ids), -1)
        for query_slice, block in SimilarityBackend().iter_blocks(queries.features, gallery.features):
            bins = np.floor(block * STEPS_PER_UNIT + STEPS_PER_UNIT).clip(0, 2 * STEPS_PER_UNIT).astype(np.int16)
            rows, columns, is_match = matching.find_pairs(query_slice)
            genuine_bins = bins[rows, columns][is_match]
            genuine_histogram += np.bincount(genuine_bins, minlength=bin_count)
            np.maximum.at(best_bins, query_slice.start + rows[is_match], genuine_bins)
            bins[rows, columns] = bin_count  # pairs of one identity go to an extra bin, which is dropped
            matching.fill_ambiguous(bins, query_slice, bin_count)
            impostor_histograms[query_slice] = [np.bincount(row, minlength=bin_count + 1)[:bin_count] for row in bins]

        self._impostors_above = impostor_histograms[:, ::-1].cumsum(axis=1, dtype=np.int32)[:, ::-1]
        self.gallery_size = len(gallery.ids)
        self.query_count = len(queries.ids)
        if matching.has_ambiguous_pairs or matching.has_near_duplicates:
            # Much of the gallery is then excluded, so a query's effective gallery is its negatives.
            self.query_count = max(1, int(np.count_nonzero(self._impostors_above[:, 0])))
            self.gallery_size = int(impostor_histograms.sum()) // self.query_count
        self.appearance_count = len(np.unique(label_appearances(queries)))
        self.matches_per_query = int(genuine_histogram.sum()) / max(1, int(np.count_nonzero(best_bins >= 0)))
        self.impostor_pair_count = int(impostor_histograms.sum())
        self.genuine_pair_count = int(genuine_histogram.sum())
        self.false_match_rates = self._impostors_above.sum(axis=0) / max(1, self.impostor_pair_count)
        self.miss_rates = _compute_fraction_below(genuine_histogram)
        self.search_miss_rates = _compute_fraction_below(np.bincount(best_bins[best_bins >= 0], minlength=bin_count))

    def find_pair_threshold_index(self, rate: float) -> int:
        """Return the index of the lowest of `THRESHOLDS` that at most the fraction `rate` of impostor pairs reach."""
        return int(np.argmax(self.false_match_rates <= rate))

    def compute_false_alarm_rate(self, threshold_index: int, gallery_size: int) -> float:
        """Estimate the fraction of queries for which any of `gallery_size` impostors reaches the indexed threshold.

        That is `THRESHOLDS[threshold_index]`. Up to the measured size, this is exact for a random sample of the
        gallery. Beyond that it is the union bound, which grows linearly with `gallery_size` and may exceed 1.
        """
        from scipy.stats import hypergeom  # importing it takes longer than a search with an ONNX model

        has_false_match = self._impostors_above[:, threshold_index] > 0
        impostor_counts = self._impostors_above[has_false_match, 0]
        sample_sizes = np.minimum(gallery_size, impostor_counts)
        probabilities = -np.expm1(
            hypergeom.logpmf(0, impostor_counts, self._impostors_above[has_false_match, threshold_index], sample_sizes)
        )
        return float((probabilities * gallery_size / sample_sizes).sum() / self.query_count)

    def find_search_threshold_index(self, rate: float, gallery_size: int) -> int:
        """Return the index in `THRESHOLDS` of the lowest one with a false-alarm rate of at most `rate`.

        That is the fraction of queries that match at least one of `gallery_size` impostor crops.
        """
        return bisect.bisect_left(
            range(len(THRESHOLDS) - 1),
            True,
            key=lambda threshold_index: self.compute_false_alarm_rate(threshold_index, gallery_size) <= rate,
        )

    def compute_max_gallery_size(self, rate: float) -> int:
        """Return the largest gallery, in crops, for which this data can estimate a threshold for a false-alarm `rate`.

        In a larger one, the estimate would rest on under 5 false alarms, or under one independent group of queries. The
        result is 0 if that is already so at the measured gallery's size.
        """
        size_ratio = rate * min(self.query_count / MIN_FALSE_ALARMS, self.appearance_count)
        return math.floor(self.gallery_size * size_ratio) if size_ratio >= 1 else 0


def label_appearances(crops: LabeledCrops) -> np.ndarray:
    """Group the N `crops` into roughly independent samples, and return each crop's group label, str [N].

    A group is an identity or, on video, an identity within one time window of 2 seconds.
    """
    ids = np.asarray(crops.ids, str)
    if crops.frame_metadata is None or not crops.frame_metadata["frame"].any():
        return ids
    return ids + " " + (crops.frame_metadata["seconds"] // MIN_MATCH_GAP_SECONDS).astype(str)


def pool_tracks(crops: Labelled) -> Labelled | None:
    """Simulate queries that are whole tracks, of various lengths, by averaging the features of the video `crops`.

    Each track gives one row per time window of 2 seconds: the L2-normalized mean of its features so far. A mean is
    more similar to impostors than one noisy crop is, so it needs a threshold of its own.

    Returns:
        The track queries, or None if no crop has a frame number.
    """
    if crops.frame_metadata is None or not crops.frame_metadata["frame"].any():
        return None
    _, tracks = np.unique(np.asarray(crops.ids, str) + "/" + np.asarray(crops.cameras, str), return_inverse=True)
    order = np.lexsort((crops.frame_metadata["frame"], tracks))
    windows = label_appearances(crops)
    rows = []
    means = []
    for track_rows in np.split(order, np.flatnonzero(np.diff(tracks[order])) + 1):
        is_window_end = np.append(windows[track_rows][1:] != windows[track_rows][:-1], True)
        rows.append(track_rows[is_window_end])
        means.append(crops.features[track_rows].cumsum(axis=0)[is_window_end])
    return crops.take(np.concatenate(rows))._replace(features=normalize_rows(np.concatenate(means)))


def _compute_fraction_below(counts: np.ndarray) -> np.ndarray:
    """Return, for each bin of the histogram `counts`, the fraction of the total that is in lower bins."""
    return (counts.cumsum() - counts) / max(1, counts.sum())
