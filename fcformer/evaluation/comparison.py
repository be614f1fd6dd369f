"""Paired comparison of two models that were scored on the same queries."""

from typing import Any

from fcformer.metrics.scores import Scores

MIN_COMPARED_IDENTITIES = 6
"""With five identities, all favor one of two equal models with probability 1/16, above the 5% level."""


def compare_scores(scores: Scores, other: Scores) -> dict[str, Any]:
    """Test whether one model's `scores` differ significantly from the `other` model's, on the same queries.

    Returns:
        "scores", the summary of `other`; "difference", `scores` minus `other` in percentage points, by metric;
        "interval", the 95% confidence interval of each difference; and "verdict", which is "better" or "worse" if the
        mAP difference is significant on at least `MIN_COMPARED_IDENTITIES` identities, and otherwise "not told apart".
    """
    intervals = scores.outcomes.compute_gain_intervals(other.outcomes)
    differences = {name: scores[name] - other[name] for name in intervals}
    summary = other.summary()
    low, high = intervals["mAP"]
    verdict = "not told apart"
    if summary["people"] >= MIN_COMPARED_IDENTITIES and not low <= 0 <= high:
        verdict = "better" if low > 0 else "worse"
    return {"scores": summary, "difference": differences, "interval": intervals, "verdict": verdict}


def format_verdict(comparison: dict[str, Any]) -> str:
    """Return the verdict in a result of `compare_scores` for display: "better", "worse" or "not significant"."""
    return str(comparison["verdict"]).replace("not told apart", "not significant")


def format_comparison(comparison: dict[str, Any]) -> str:
    """Format a result of `compare_scores` as one line: "Better: mAP +2.1 (+0.5 to +3.7), rank-1 ..."."""
    rank1, mean_ap = (
        "{:+.1f} ({:+.1f} to {:+.1f})".format(comparison["difference"][name], *comparison["interval"][name])
        for name in ("rank1", "mAP")
    )
    identity_count = comparison["scores"]["people"]
    verdict = format_verdict(comparison).capitalize()
    if identity_count < MIN_COMPARED_IDENTITIES:
        verdict += f", since {identity_count} identities are fewer than the minimum of {MIN_COMPARED_IDENTITIES}"
    return f"{verdict}: mAP {mean_ap}, rank-1 {rank1}."
