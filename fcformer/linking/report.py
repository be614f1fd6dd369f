"""The report.html of `link`: one self-contained page for checking the joins, least certain first."""

import base64
import heapq
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from fcformer.linking.identities import Appearance, Identity, SequenceSummary, Thumbnail

FORMAT_VERSION = 1
MAX_IDENTITIES = 1000
MAX_JPEG_BYTES = 8_000_000
"""For the whole page. Base64 adds a third."""
MAX_JOINS = 10
"""Per identity. Each has two crops."""
MAX_CONTEXT_CROPS = 8
"""Per identity: the crops that are not beside a join."""


class _Segment(NamedTuple):
    """An appearance that the page shows, with the crops selected for it."""

    appearance: Appearance
    joined_to: Appearance | None
    """The previous appearance, if the page shows the join to it."""
    join_crops: list[Thumbnail | None]
    """The crops before and after that join, each None if its appearance has none. Empty without `joined_to`."""
    context_crops: list[Thumbnail]
    follows_omission: bool
    """Whether the page omits a join directly before it."""


def write_link_report(file: Path, summaries: list[SequenceSummary], identities: list[Identity]) -> None:
    """Write an HTML page with `summaries`, and with a timeline and crops for each of `identities`.

    Identities are sorted by their lowest join score. Past the limits of this module, the most certain joins and the
    last identities are omitted, and the page counts them. Every appearance's sequence must be in `summaries`.
    """
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fcformer.linking", ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    filters: dict[str, Any] = templates.filters
    filters["base64"] = lambda data: base64.b64encode(data).decode()
    filters["time"] = _format_time
    filters["group_by_sequence"] = lambda segments: [
        (name, list(group)) for name, group in groupby(segments, lambda segment: segment.appearance.sequence)
    ]
    page = templates.get_template("report.html").stream(
        format_version=FORMAT_VERSION,
        summaries=summaries,
        durations={summary.name: summary.duration_seconds for summary in summaries},
        identity_count=len(identities),
        sections=list(_iter_sections(identities)),
    )
    # A sequence is named after a file, whose name can contain surrogates that UTF-8 cannot encode.
    page.dump(str(file), "utf-8", "replace")


def _iter_sections(identities: list[Identity]) -> Iterator[tuple[Identity, list[_Segment]]]:
    """Yield the identities that fit the page's limits, with their segments, in order of their lowest join score."""
    byte_count = 0
    for identity in heapq.nsmallest(MAX_IDENTITIES, identities, _compute_sort_key):
        segments = _select_segments(identity.appearances)
        for segment in segments:
            byte_count += sum(len(crop.jpeg) for crop in (*segment.join_crops, *segment.context_crops) if crop)
        if byte_count > MAX_JPEG_BYTES:
            return
        yield identity, segments


def _compute_sort_key(identity: Identity) -> tuple[bool, float, int]:
    scores = [appearance.join_score for appearance in identity.appearances if appearance.join_score is not None]
    return not scores, min(scores, default=0), identity.number


def _select_segments(appearances: list[Appearance]) -> list[_Segment]:
    """Select the `MAX_JOINS` least certain joins, the appearances beside them and evenly spaced context crops."""
    scores = {index: item.join_score for index, item in enumerate(appearances) if item.join_score is not None}
    join_indices = set(heapq.nsmallest(MAX_JOINS, scores, scores.__getitem__))
    indices = sorted(join_indices | {index - 1 for index in join_indices}) or [0]
    # A first or last thumbnail that is beside a join is not repeated as context.
    candidates = [
        (index, crop)
        for index in indices
        for crop in appearances[index].thumbnails[index in join_indices : -1 if index + 1 in join_indices else None]
    ]
    sample_indices = np.linspace(0, len(candidates) - 1, min(len(candidates), MAX_CONTEXT_CROPS)).round()
    samples = [candidates[int(index)] for index in sample_indices]
    segments = []
    for index in indices:
        appearance = appearances[index]
        previous = appearances[index - 1] if index in join_indices else None
        join_crops = []
        if previous:
            join_crops = [next(reversed(previous.thumbnails), None), next(iter(appearance.thumbnails), None)]
        context_crops = [crop for appearance_index, crop in samples if appearance_index == index]
        segments.append(_Segment(appearance, previous, join_crops, context_crops, index > 0 and not previous))
    return segments


def _format_time(seconds: float) -> str:
    """Format `seconds` as M:SS.S, or as H:MM:SS.S from one hour on."""
    minutes, tenths = divmod(round(seconds * 10), 600)
    prefix = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else minutes
    return f"{prefix}:{tenths / 10:04.1f}"
