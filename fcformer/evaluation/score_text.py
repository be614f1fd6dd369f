"""Text formatting of evaluation scores and their warnings."""

from collections.abc import Sequence
from typing import Any

from fcformer.evaluation.comparison import format_comparison
from fcformer.inference.model import LEAK_WARNING, LEAKS_UNCHECKED_WARNING
from fcformer.metrics.scores import MIN_TEST_IDENTITIES, format_with_interval
from fcformer_io.tables import format_table

_METRIC_TITLES = {"rank1": "rank-1", "rank5": "rank-5", "rank10": "rank-10", "mAP": "mAP", "mINP": "mINP"}
_MODEL_WARNINGS = {
    "people_trained_on": LEAK_WARNING,
    "may_know_people": "Some of these tracks may show training identities under other track IDs.",
    "leaks_unchecked": LEAKS_UNCHECKED_WARNING,
    "collapsed_features": "Its features are nearly identical for different identities: check its preprocessing.",
}
_WARNINGS = {
    "too_few_people": f"With under {MIN_TEST_IDENTITIES} identities, "
    "there are too few to tell if the scores generalize.",
    "same_camera_matches": "Matches from the query's own camera count. That is easier than matching across cameras.",
    **_MODEL_WARNINGS,
}


def format_scores(scores: dict[str, Any]) -> str:
    """Format `scores`, a result of `evaluate` or `score_embeddings`, as the text that `fcformer eval` prints."""
    lines = [_format_metrics(scores)]
    if "without_cameras" in scores:
        lines[0] += "  with cameras, as in the papers"
        lines.append(_format_metrics(scores["without_cameras"]) + "  without, as in embed, search and the export")
    if "against" in scores:
        lines.append(_format_metrics(scores["against"]["scores"]) + "  the other model")
    lines.append(f"{format_counts(scores)}; {scores['skipped_queries']:,} skipped with no valid match")
    lines += format_library(scores)
    for name, variant in {"": scores, " without cameras": scores.get("without_cameras")}.items():
        if variant:
            rank1, mean_ap = ("{:.1f}-{:.1f}".format(*variant["interval"][metric]) for metric in ("rank1", "mAP"))
            method = f"by resampling {variant['people']:,} identities"
            lines.append(f"95% intervals{name}, {method}: rank-1 {rank1}, mAP {mean_ap}")
    lines += format_warnings(scores | {"same_camera_matches": False})
    if "by_real_occlusion" in scores:
        lines.append(format_occlusion_table(scores.get("without_cameras", scores)["by_real_occlusion"]))
    if "methods" in scores:
        rows = [[name, *_format_cells(variant)] for name, variant in scores["methods"].items()]
        lines.append(format_table(["", *_METRIC_TITLES.values()], rows))
    if "against" in scores:
        lines += [f"Of the other model: {line}" for line in format_model_warnings(scores["against"]["scores"])]
        lines.append(f"Against the other model: {format_comparison(scores['against'])}")
    return "\n".join(lines)


def format_counts(scores: dict[str, Any]) -> str:
    """Format the numbers of queries and gallery images in the result `scores`, and whether same-camera matches count.

    Printed results use this in place of the same-camera warning, which was logged with its reason before scoring.
    """
    suffix = " (same-camera matches included)" if scores.get("same_camera_matches") else ""
    return f"{scores['queries']:,} queries against {scores['gallery']:,} gallery images{suffix}"


def format_library(scores: dict[str, Any]) -> list[str]:
    """Return a line with the path and checksum of the occluder library of the result `scores`; none if it has none."""
    if not scores.get("library"):
        return []
    return [f"Occluder library: {scores['library']} (checksum {scores['library_checksum']})"]


def format_warnings(scores: dict[str, Any]) -> list[str]:
    """Return a sentence for each caveat that the evaluation result `scores` flags, such as "too_few_people"."""
    return [line.format(**scores) for name, line in _WARNINGS.items() if scores.get(name)]


def format_model_warnings(scores: dict[str, Any]) -> list[str]:
    """Return a sentence for each caveat in the result `scores` about the model: identity leaks or constant features."""
    return format_warnings({name: scores.get(name) for name in _MODEL_WARNINGS})


def format_occlusion_table(bands: Sequence[dict[str, Any]]) -> str:
    """Format a text table of rank-1, mAP and sample sizes by how much of the query is really occluded.

    `bands` is a result's "by_real_occlusion": the scores of each range of occlusion, such as 10-30%.
    """
    rows = [
        [
            f"  {band['name']}",
            *(format_with_interval(band[name], band["interval"][name]) for name in ("rank1", "mAP")),
            f"{band['queries']:,}",
            f"{band['people']:,}" + (", too few" if band.get("too_few_people") else ""),
        ]
        for band in bands
    ]
    return format_table(["Real occlusion", "rank-1", "mAP", "queries", "identities"], rows)


def _format_metrics(scores: dict[str, Any]) -> str:
    """Format the rank-1, rank-5, rank-10, mAP and mINP of `scores` as one line: "rank-1 91.2  rank-5 96.0 ..."."""
    return "  ".join(f"{title} {scores[name]:.1f}" for name, title in _METRIC_TITLES.items())


def _format_cells(scores: dict[str, Any]) -> list[str]:
    """Format each metric in `scores` as a table cell, with its confidence interval if it has one."""
    intervals = scores["interval"]
    return [
        format_with_interval(scores[name], intervals[name]) if name in intervals else f"{scores[name]:.1f}"
        for name in _METRIC_TITLES
    ]
