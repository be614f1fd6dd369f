"""Retrieval scores with 95% confidence intervals.

The queries of one identity are correlated, so the bootstrap resamples identities and not queries.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

RANKS = (1, 5, 10)
MIN_TEST_IDENTITIES = 10
"""With fewer test identities, confidence intervals are unreliable."""
_RESAMPLE_COUNT = 2000
_IDENTITY_BATCH_SIZE = 2048
_OCCLUSION_BIN_EDGES = (0, 10, 30, 50, 70, 100)


class Outcomes(NamedTuple):
    """Per-query results for the n queries that have a match."""

    first_ranks: np.ndarray
    """[n]: the 1-based rank of the first match."""
    average_precisions: np.ndarray
    """float [n] in [0, 1]: average precision (AP)."""
    inverse_penalties: np.ndarray
    """float [n] in [0, 1]: inverse negative penalty (INP), the precision at the last match."""
    identities: np.ndarray
    """int [n]: the query's identity code."""
    occlusion_ratios: np.ndarray
    """float [n] in [0, 1]: the fraction of the query under real occlusion, or NaN if unknown."""

    @property
    def percentages(self) -> dict[str, np.ndarray]:
        """Each query's rank-1 hit (0 or 100) and average precision (0 to 100), float [n], as "rank1" and "mAP"."""
        return {"rank1": 100.0 * (self.first_ranks == 1), "mAP": 100 * self.average_precisions}

    def compute_intervals(self) -> dict[str, list[float]]:
        """Return the 95% confidence intervals of rank-1 and mAP, as `[low, high]` in percent."""
        return {name: compute_interval(values, self.identities, (0, 100)) for name, values in self.percentages.items()}

    def compute_gain_intervals(self, other: "Outcomes") -> dict[str, list[float]]:
        """Return paired 95% confidence intervals of the differences from `other`, which has the same queries.

        The keys are "rank1" and "mAP", and each value is `[low, high]` in percentage points.
        """
        _, identity_indices, counts = np.unique(self.identities, return_inverse=True, return_counts=True)
        intervals = {}
        for name, values in self.percentages.items():
            gains = values - other.percentages[name]
            max_gain = float(np.abs(np.bincount(identity_indices, gains) / counts).max())
            intervals[name] = compute_interval(gains, self.identities, (-max_gain, max_gain))
        return intervals

    def take(self, rows: np.ndarray) -> "Outcomes":
        """Return the outcomes at `rows`, an index array or a boolean mask."""
        return Outcomes(*(column[rows] for column in self))


class Scores(dict[str, float]):
    """A dict of rank-1, 5 and 10, mAP and mINP in percent, with query and gallery counts.

    Attributes:
        outcomes: The per-query results.
    """

    outcomes: Outcomes

    @classmethod
    def from_outcomes(cls, outcomes: Outcomes, query_count: int, gallery_size: int) -> "Scores":
        """Average the per-query `outcomes` into scores. `query_count` includes queries skipped for having no match."""
        scored_count = len(outcomes.identities)
        scores = cls({f"rank{rank}": 100 * float(np.mean(outcomes.first_ranks <= rank)) for rank in RANKS})
        scores["mAP"] = 100 * float(outcomes.average_precisions.mean())
        scores["mINP"] = 100 * float(outcomes.inverse_penalties.mean())
        scores.update(queries=scored_count, skipped_queries=query_count - scored_count, gallery=gallery_size)
        scores.outcomes = outcomes
        return scores

    def summary(self) -> dict[str, Any]:
        """Return the scores as a JSON-ready dict, with the 95% confidence intervals of rank-1 and mAP as "interval".

        "people" is the identity count, and "too_few_people" is set if that is under `MIN_TEST_IDENTITIES`. If some
        queries are occluded in their video, "by_real_occlusion" has the scores per range of occluded fraction.
        """
        summary = {**self, **_summarize_confidence(self.outcomes)}
        occlusion_percentages = 100 * self.outcomes.occlusion_ratios
        if (occlusion_percentages > 0).any():
            # Rounded, so that floating-point error cannot move a visibility of 0.7 across the 30% boundary.
            bin_indices = np.digitize(occlusion_percentages.round(3), _OCCLUSION_BIN_EDGES[1:-1])
            summary["by_real_occlusion"] = [
                _summarize_bin(f"{low}-{high}%", self.outcomes.take(bin_indices == bin_index))
                for bin_index, (low, high) in enumerate(pairwise(_OCCLUSION_BIN_EDGES))
                if (bin_indices == bin_index).any()
            ]
        return summary


def compute_interval(values: np.ndarray, identities: np.ndarray, extremes: tuple[float, float]) -> list[float]:
    """Return the 95% confidence interval `[low, high]` of the mean of `values`, by a Bayesian bootstrap.

    Args:
        values: float [n], one per query.
        identities: int [n], the identity of each query. Identities are the resampled unit.
        extremes: The lowest and highest possible value. Each gets a prior weight of half an identity, as in the
            Jeffreys interval, so that a few identities with perfect scores do not give a zero-width interval.
    """
    _, identity_indices, counts = np.unique(identities, return_inverse=True, return_counts=True)
    totals = np.column_stack([np.bincount(identity_indices, values), counts])
    totals = totals[np.lexsort(totals.round(6).T)]  # makes the result independent of query order
    rng = np.random.default_rng(0)
    resampled = rng.gamma(0.5, size=(_RESAMPLE_COUNT, 2)) @ (counts.mean() * np.column_stack([extremes, (1, 1)]))
    for block in np.array_split(totals, math.ceil(len(totals) / _IDENTITY_BATCH_SIZE)):
        resampled += rng.standard_exponential((_RESAMPLE_COUNT, len(block)), np.float32) @ block
    low, high = np.quantile(resampled[:, 0] / resampled[:, 1], [0.025, 0.975])
    return [float(min(low, values.mean())), float(max(high, values.mean()))]


def format_with_interval(value: float, bounds: list[float]) -> str:
    """Format `value` and its interval `bounds`, for example as "79.7 (77.5-81.8)"."""
    return f"{value:.1f} ({bounds[0]:.1f}-{bounds[1]:.1f})"


def _summarize_confidence(outcomes: Outcomes) -> dict[str, Any]:
    """Return {"people": identity count, "interval": 95% intervals of rank-1 and mAP} for the per-query `outcomes`.

    With under `MIN_TEST_IDENTITIES` identities, "too_few_people" is added.
    """
    identity_count = len(np.unique(outcomes.identities))
    warning = {"too_few_people": True} if identity_count < MIN_TEST_IDENTITIES else {}
    return {"people": identity_count, "interval": outcomes.compute_intervals(), **warning}


def _summarize_bin(name: str, outcomes: Outcomes) -> dict[str, Any]:
    """Return a dict of the mean occlusion, counts, rank-1, mAP and intervals of the queries in one occlusion range.

    `name` is the range's label, such as "10-30%", and `outcomes` has the per-query results.
    """
    means = {metric: float(values.mean()) for metric, values in outcomes.percentages.items()}
    metadata = {"name": name, "hidden": float(outcomes.occlusion_ratios.mean()), "queries": len(outcomes.identities)}
    return metadata | means | _summarize_confidence(outcomes)
