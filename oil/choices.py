"""Review choices, the file that the review page saves them in, and the cut-out IDs that they refer to."""

import hashlib
import io
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from PIL import Image

from fcformer_io.errors import InputError
from fcformer_io.records import Record, read_record
from oil.classes import ClassTable
from oil.region import Region

FORMAT_VERSION = 2
MAX_THUMBNAIL_BYTES = 2**15
MAX_THUMBNAIL_SIDE = 384
_HINT = "Save the choices from the page of `fcformer-oil review`."

Timestamp = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
"""Milliseconds since the Unix epoch, within the range of JavaScript's integers."""


class ReviewChoice(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The decision for one cut-out: whether to keep it, and under which class."""

    keep: bool
    category: str
    picture: Annotated[bytes, msgspec.Meta(max_length=MAX_THUMBNAIL_BYTES)] = b""
    """A WebP thumbnail of a dropped cut-out, so that the next review can show it."""

    def resolve_category(self, table: ClassTable) -> "ReviewChoice":
        """Return a keep choice with its class resolved to the name in `table`; return a drop unchanged.

        Raises `InputError` if a kept cut-out's class is unknown.
        """
        return ReviewChoice(True, table.require_class_name(self.category)) if self.keep else self


class _ChoicesFile(Record):
    """The schema of a choices file. `choices` maps a cut-out ID to its choice, or to None for undecided."""

    choices: dict[str, ReviewChoice | None]
    timestamps: dict[str, Timestamp] = msgspec.field(default_factory=dict)
    cutouts: list[str] = msgspec.field(default_factory=list)
    """The IDs of all the cut-outs in the library that was reviewed."""


@dataclass
class Review:
    """Keep or drop decisions by cut-out ID, merged from a library and from files that the review page saved."""

    choices: dict[str, ReviewChoice] = field(default_factory=dict)
    timestamps: dict[str, int] = field(default_factory=dict)
    """When each cut-out was last decided, or reset to undecided. A choice without one is older than any with one."""
    reviewed_ids: set[str] = field(default_factory=set)
    """The cut-outs that the files' pages showed."""
    warnings: list[str] = field(default_factory=list)
    """The conflicts between a file and the choices before it."""

    def merge_files(self, files: Iterable[Path]) -> None:
        """Apply each file's choices, except where a newer choice exists. On a tie, the later file wins."""
        for file in files:
            self._merge_file(file)
        self.choices = dict(sorted(self.choices.items()))
        self.timestamps = dict(sorted(self.timestamps.items()))

    def _merge_file(self, file: Path) -> None:
        """Merge the choices, timestamps and reviewed IDs of `file` into this review. A None choice clears one.

        A choice older than the current one is skipped. Skipped choices that differ, and reversals with an equal
        timestamp, add to `warnings`.
        """
        record = _read_choices_file(file)
        self.reviewed_ids.update(record.cutouts)
        outdated_count = 0
        reversed_count = 0
        for key, choice in record.choices.items():
            current = self.choices.get(key)
            is_different = _get_decision(choice) != _get_decision(current)
            timestamp = record.timestamps.get(key, 0)
            current_timestamp = self.timestamps.get(key, 0)
            if timestamp < current_timestamp:
                outdated_count += is_different
                continue
            if current and is_different and timestamp == current_timestamp:
                reversed_count += 1
            if timestamp:
                self.timestamps[key] = timestamp
            if choice:
                self.choices[key] = choice
            else:
                self.choices.pop(key, None)
        if outdated_count:
            self.warnings.append(
                f"Ignored {outdated_count:,} choices in {file} that newer choices override. "
                "To revert to that file, pass it alone, with `forget_choices=True`."
            )
        if reversed_count:
            self.warnings.append(
                f"{file} reverses {reversed_count:,} choices, and has no timestamps that show it to be newer. "
                "If it is older, build again with the newest choices file."
            )


def _get_decision(choice: ReviewChoice | None) -> tuple[bool, str | None] | None:
    """Return (keep, case-folded class) for comparing choices, with no class for a drop; None if `choice` is None."""
    return (choice.keep, choice.category.casefold() if choice.keep else None) if choice else None


def _read_choices_file(file: Path) -> _ChoicesFile:
    """Parse the choices `file`. Raise `InputError` if it is invalid or has a thumbnail that is not a small WebP."""
    record = read_record(file, _ChoicesFile, FORMAT_VERSION, _HINT)
    for key, choice in record.choices.items():
        if choice and choice.picture and not _is_small_webp(choice.picture):
            raise InputError(
                f"{file} is damaged: the picture of {key!r} is not a WebP file "
                f"of up to {MAX_THUMBNAIL_SIDE} pixels a side. {_HINT}"
            )
    return record


def _is_small_webp(content: bytes) -> bool:
    """Return whether `content` has a valid WebP header with no side above `MAX_THUMBNAIL_SIDE`."""
    try:
        with Image.open(io.BytesIO(content), formats=["WEBP"]) as thumbnail:
            return max(thumbnail.size) <= MAX_THUMBNAIL_SIDE
    except (OSError, Image.DecompressionBombError):
        return False


def compute_cutout_id(image_name: str, content: bytes) -> str:
    """Return a cut-out ID that is stable across builds: hashes of `image_name` and `content`, joined by a hyphen.

    `content` distinguishes the cut-outs of one image. It is a packed mask, a patch's position or a whole file.
    """
    return f"{hash_image_name(image_name)}-{hashlib.sha256(content).hexdigest()[:12]}"


def compute_region_id(image_name: str, region: Region) -> str:
    """Return the cut-out ID of the mask `region` in the image `image_name`."""
    return compute_cutout_id(image_name, struct.pack("<4I", *region.box) + np.packbits(region.mask).tobytes())


def hash_image_name(image_name: str) -> str:
    """Return the CRC-32 of `image_name` as 8 hex digits, which is the prefix of that image's cut-out IDs."""
    return f"{zlib.crc32(image_name.encode(errors='replace')):08x}"
