"""The results of `check`, and their conversion to text, JSON and a contact sheet."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from fcformer.evaluation.findings import Finding
from fcformer_io.contact_sheets import CROP_SIZE, Tile, render_tile_grid
from fcformer_io.errors import InputError
from fcformer_io.exclusions import summarize_exclusions
from fcformer_io.fragments import CropPath
from fcformer_io.images import read_rgb, resize
from fcformer_io.reid import ReidData, Split
from fcformer_io.tables import format_table

_LISTED_KINDS = ("unreadable", "duplicates", "near_identical", "leaked_people", "unmatched_queries", "passed_over")
_IDENTITIES_PER_ROW = 4
_CROPS_PER_IDENTITY = 3
_SPACER_TILE = Tile(np.full((CROP_SIZE[0], 8, 3), 255, np.uint8))


@dataclass(frozen=True)
class CheckReport:
    """The result of `check`: a data set, its splits and its defects."""

    data: ReidData
    splits: dict[str, Split]
    """By name: whichever of "train", "query" and "gallery" could be listed."""
    findings: list[Finding]

    def summary(self) -> dict[str, Any]:
        """Return the report as the dictionary that `fcformer check --json` prints."""
        return {
            "data": str(self.data.root),
            "layout": self.data.layout,
            "benchmark": self.data.benchmark,
            "splits": {name: _count_split(split) for name, split in self.splits.items()},
            "findings": [finding.message for finding in self.findings],
            **{kind: _convert_to_strings(self._list_items(kind)) for kind in _LISTED_KINDS},
            **summarize_exclusions(self.data.exclusions),
        }

    def text(self) -> str:
        """Format the report for a terminal: the data set's path and format, its split sizes, and its defects."""
        title = f"{self.data.root}: {self.data.layout}" + (f" ({self.data.benchmark})" if self.data.benchmark else "")
        counts = {name: _count_split(split) for name, split in self.splits.items()}
        rows = [[name, *(f"{count:,}" for count in row.values())] for name, row in counts.items()]
        table = format_table(["", *next(iter(counts.values()))], rows)
        findings = [f"- {finding.message}" for finding in self.findings] or ["No defects found."]
        return "\n".join([title, table, "", *findings])

    def sheet(self) -> Image.Image:
        """Render a contact sheet of a few identities per split, followed by duplicate and near-identical crops."""
        rows: list[list[Tile]] = []
        for name, split in self.splits.items():
            identities = np.unique(self.splits.get("query", split).ids if name == "gallery" else split.ids)
            sampled_identities = _sample_evenly(identities, _IDENTITIES_PER_ROW * (2 if name == "train" else 1))
            blocks = [
                _create_identity_tiles(split, identity, number) for number, identity in enumerate(sampled_identities, 1)
            ]
            rows += _iter_tile_rows(name, blocks)
        for kind, title in (("duplicates", "duplicates"), ("near_identical", "near-identical")):
            groups = self._list_items(kind)[:_IDENTITIES_PER_ROW]
            rows += _iter_tile_rows(
                title, [[_read_tile(path, path.name) for path in group[:_CROPS_PER_IDENTITY]] for group in groups]
            )
        return render_tile_grid(rows)

    def _list_items(self, kind: str) -> list[Any]:
        """Return the identities, files or groups of files that have the defect `kind`, such as "duplicates"."""
        return [item for finding in self.findings if finding.kind == kind for item in finding.items]


def _count_split(split: Split) -> dict[str, int]:
    """Return the counts in `split` under the keys "crops", "people" (identities), "cameras" and "tracks"."""
    tracks = zip(split.ids.tolist(), split.cameras.tolist(), split.tracks.tolist(), strict=True)
    return {
        "crops": len(split),
        "people": len(set(split.ids.tolist())),
        "cameras": len(set(split.cameras.tolist()) - {""}),
        "tracks": len({labels for labels in tracks if labels[2]}),
    }


def _convert_to_strings(item: Any) -> Any:
    """Return `item` as a string or, if it is a list, convert its elements recursively."""
    return list(map(_convert_to_strings, item)) if isinstance(item, list) else str(item)


def _sample_evenly(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced elements of `values`."""
    return values[np.linspace(0, len(values) - 1, min(max_count, len(values))).astype(int)]


def _create_identity_tiles(split: Split, identity: str, number: int) -> list[Tile]:
    """Return contact-sheet tiles of up to 3 crops of `identity` in `split`, captioned with identity and camera.

    "#`number`" replaces a non-ASCII identity. Crops from video are captioned with their track and time instead.
    """
    name = identity if identity.isascii() else f"#{number}"  # Pillow's default font lacks other glyphs
    rows = _sample_evenly(np.flatnonzero(split.ids == identity), _CROPS_PER_IDENTITY)
    if split.is_video:
        return [
            _read_tile(split.paths[row], f"#{split.tracks[row]}  {split.frame_metadata['seconds'][row]:.0f} s")
            for row in rows
        ]
    return [
        _read_tile(split.paths[row], f"{name}  c{split.cameras[row]}" if split.cameras[row] else name) for row in rows
    ]


def _iter_tile_rows(title: str, blocks: list[list[Tile]]) -> Iterator[list[Tile]]:
    """Lay out `blocks`, each up to 3 tiles of one identity or duplicate group, as contact-sheet rows of 4 blocks.

    Each yielded row starts with a blank tile captioned `title`. Short blocks are padded, so that columns align.
    """
    padded = [[_SPACER_TILE, *block, *[_create_blank_tile()] * (_CROPS_PER_IDENTITY - len(block))] for block in blocks]
    for start in range(0, len(padded), _IDENTITIES_PER_ROW):
        yield [_create_blank_tile(title), *itertools.chain(*padded[start : start + _IDENTITIES_PER_ROW])]


def _read_tile(path: CropPath, caption: str) -> Tile:
    """Return a tile of the image at `path`, or a gray placeholder if it is unreadable."""
    try:
        return Tile(resize(read_rgb(path, min_size=CROP_SIZE), *CROP_SIZE), caption)
    except InputError:
        return _create_blank_tile("unreadable", gray_level=200)


def _create_blank_tile(caption: str = "", gray_level: int = 255) -> Tile:
    """Return a crop-sized tile of uniform `gray_level`, in 0..255, with `caption`."""
    return Tile(np.full((*CROP_SIZE, 3), gray_level, np.uint8), caption)
