"""The identities that `link` found, as the records that its table and its report show."""

from typing import NamedTuple


class Thumbnail(NamedTuple):
    """A small crop of one box."""

    seconds: float
    jpeg: bytes
    """At most 96 x 96 pixels, in the box's aspect ratio."""


class Appearance(NamedTuple):
    """A run of consecutive boxes of one identity that have the same track ID in the input."""

    sequence: str
    source_track: int
    first_frame: int
    """Frames are numbered as in the tracks file."""
    last_frame: int
    start_seconds: float
    end_seconds: float
    box_count: int
    thumbnails: list[Thumbnail]
    """In time order, at most one per second. It can be empty."""
    join_score: float | None
    """The evidence for joining it to the identity's previous appearance: 0 at the threshold, and higher if more
    certain. None for the identity's first appearance."""


class Identity(NamedTuple):
    """One person, vehicle or animal."""

    number: int
    """Its ID in the output, from 1. It is unique among all sequences."""
    class_name: str
    appearances: list[Appearance]
    """By sequence, and then in time order."""


class SequenceSummary(NamedTuple):
    """What linking changed in one video."""

    name: str
    duration_seconds: float
    row_count: int
    track_count: int
    """The number of tracks in the input."""
    identity_count: int
    split_count: int
    """The number of times that two consecutive boxes of one input track got different identities."""
    join_count: int
    """The number of times that two consecutive boxes of one identity are from different input tracks."""
    interpolated_count: int
    motion_only_classes: list[str]
    """The classes that were joined by motion alone, because their appearance could not be calibrated."""
    scores: dict[str, dict[str, float]] | None
    """With ground truth: "before" and "after", each with "IDF1" in percent and "switches"."""
