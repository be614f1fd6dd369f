"""The results of `search`, and their conversion to text, JSON, CSV rows and a contact sheet."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

from fcformer_io.contact_sheets import GRAY, GREEN, create_crop_tile, render_tile_grid
from fcformer_io.images import ImageSource
from fcformer_io.video_crops import cache_crops

MAX_RENDERED_QUERIES = 20
MAX_RENDERED_HITS = 15


class Hit(NamedTuple):
    """A gallery crop retrieved for a query. In a gallery with tracks, it is the track's most similar crop."""

    row: int
    """The zero-based index in the gallery."""
    path: str
    """The file, or "" if unknown."""
    id: str
    """The identity, or "" if unknown."""
    similarity: float
    """The cosine similarity to the query, in -1..1, before any recovery or camera centering."""
    is_match: bool | None
    """Whether `similarity` reaches the threshold and `seen_together` is false. None without a threshold."""
    recovered: float | None = None
    """The similarity after recovery or camera centering, which then orders the hits. None without either."""
    track: str = ""
    """The name of the crop's track, or "" if it has none."""
    start: float | None = None
    """With `end`: the times of the track's first and last frames, in seconds from the start of its video."""
    end: float | None = None
    seen_together: bool = False
    """Whether the track occurs in a frame with the query's track, and so is a different identity."""

    @property
    def track_text(self) -> str:
        """The hit's track as a suffix for its printed line, such as "  track 7, 0:03.0 to 0:09.5"; "" without one."""
        times = ""
        if self.start is not None and self.end is not None:
            times = f", {_format_timestamp(self.start)} to {_format_timestamp(self.end)}"
        return f"  track {self.track}{times}{', co-occurs with the query' * self.seen_together}" if self.track else ""


class Answer(NamedTuple):
    """One `query` (an image, or a track's name) with `hits`, the gallery crops that were retrieved for it."""

    query: ImageSource
    hits: list[Hit]
    """Sorted by descending similarity, or by descending `Hit.recovered` if that is set."""

    @property
    def nobody(self) -> bool | None:
        """Whether the queried person is absent from the gallery: no hit is a match. None without a threshold."""
        return None if self.hits and self.hits[0].is_match is None else not any(hit.is_match for hit in self.hits)


@dataclass(frozen=True)
class SearchResults:
    """The result of `search`: an `Answer` per query, the number of `gallery` crops, and the `threshold` used."""

    answers: list[Answer]
    gallery: int
    threshold: float | None
    crops: list[ImageSource]
    """Each query's image, or the representative crop of its track."""
    tracks: int | None = None
    """The number of gallery tracks, or None if the gallery has no track labels."""
    excluded: Sequence[dict[str, Any]] = ()
    """The skipped input: one dict for each video, or set of rows in a tracks file, of the queries or the gallery. Its
    keys are `file`, `reason`, `message`, `class_name` and `row_count`, which is None if the whole file is skipped."""

    def summary(self) -> dict[str, Any]:
        """Return the results as the dictionary that `fcformer search --json` prints."""
        queries = [
            {"query": name, "nobody": answer.nobody, "hits": [hit._asdict() for hit in answer.hits]}
            for name, answer in self._iter_named_answers()
        ]
        summary = {"gallery": self.gallery, "tracks": self.tracks, "threshold": self.threshold, "queries": queries}
        return summary | ({"excluded": list(self.excluded)} if self.excluded else {})

    def table(self) -> str:
        """Return each query's ranked hits as text, followed by the gallery size and the threshold."""
        lines = []
        match_labels = {True: "match  ", False: "       ", None: ""}
        for name, answer in self._iter_named_answers():
            lines.append(f"{name}: nobody. The nearest are:" if answer.nobody else name)
            lines += [
                f"{rank:5}  {hit.similarity:6.3f}  {match_labels[hit.is_match]}{hit.path or f'row {hit.row}'}"
                + (f"  ({hit.id})" if hit.id else "")
                + hit.track_text
                for rank, hit in enumerate(answer.hits, 1)
            ]
        footer = f"A match needs a similarity of {self.threshold}."
        if self.threshold is None:
            footer = "With no threshold, the top hit may be another identity; `fcformer calibrate` sets one."
        if any(hit.recovered is not None for hit in self.answers[0].hits):
            footer += " Hits are ordered after recovery or centering; the similarities shown are from before it."
        tracks = f" in {self.tracks:,} tracks" if self.tracks else ""
        return "\n".join([*lines, f"Searched {self.gallery:,} images{tracks}. {footer}"])

    def rows(self) -> Iterator[tuple[object, ...]]:
        """Yield the results as CSV rows: a header, then each hit's query, rank from 1, and the fields of `Hit`."""
        yield "query", "rank", *Hit._fields
        for name, answer in self._iter_named_answers():
            yield from ((name, rank, *hit) for rank, hit in enumerate(answer.hits, 1))

    def picture(self) -> Image.Image:
        """Render a contact sheet of the first queries, one per row. Matches have green borders, other hits gray.

        It shows up to 20 queries with 15 hits each. Without a threshold, hits have no border.
        """
        cache_crops(
            hit.path for answer in self.answers[:MAX_RENDERED_QUERIES] for hit in answer.hits[:MAX_RENDERED_HITS]
        )
        border_colors = {True: GREEN, False: GRAY, None: None}
        return render_tile_grid(
            [
                [create_crop_tile(crop, "nobody" if answer.nobody else "query")]
                + [
                    create_crop_tile(
                        hit.path,
                        f"{hit.similarity:.3f}" + (f"  #{hit.track}" if hit.track else ""),
                        border_colors[hit.is_match],
                    )
                    for hit in answer.hits[:MAX_RENDERED_HITS]
                ]
                for answer, crop in zip(self.answers[:MAX_RENDERED_QUERIES], self.crops, strict=False)
            ]
        )

    def _iter_named_answers(self) -> Iterator[tuple[str, Answer]]:
        """Yield each answer with its query's path, or with "image <index>" for an in-memory image."""
        for index, answer in enumerate(self.answers):
            yield os.fspath(answer.query) if isinstance(answer.query, str | os.PathLike) else f"image {index}", answer


def _format_timestamp(seconds: float) -> str:
    """Format `seconds` as M:SS.s."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes}:{tenths / 10:04.1f}"
