"""Write the output directory of `link`, which is also a data set: tracks files beside symlinks to their videos."""

import configparser
import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from fcformer.linking.identities import Identity
from fcformer.linking.overlay import write_overlay_video
from fcformer.linking.sequence import InputSequence, LinkedSequence
from fcformer_io.annotations.mot import UNTRACKED
from fcformer_io.annotations.mot_classes import LABELS_FILE, UNLABELED
from fcformer_io.annotations.mot_settings import SETTINGS_FILE
from fcformer_io.annotations.mot_writer import AddedRows, write_tracks
from fcformer_io.console import show_progress
from fcformer_io.logs import logger
from fcformer_io.outputs import DirectoryKind
from fcformer_io.records import Record, read_record
from fcformer_io.reid.names import JUNK_IDENTITY
from fcformer_io.reid.track_names import IDENTITIES_FILE as NAMES_FILE
from fcformer_io.reid.video_layout import VideoLayout
from fcformer_io.spreadsheets import write_csv
from fcformer_io.tracks import FRAMES_DIRECTORY, LINK_MANIFEST, OVERLAY_DIRECTORY, Recording

FORMAT_VERSION = 1
IDENTITIES_FILE = "identities.csv"
REPORT_FILE = "report.html"
_IDENTITY_COLUMNS = (
    "identity",
    "class",
    "sequence",
    "source_track",
    "first_frame",
    "last_frame",
    "start_seconds",
    "end_seconds",
    "box_count",
    "join_score",
)


class _Manifest(Record):
    """The relative POSIX paths that `link` wrote, which `force` may replace."""

    files: list[str]


def _read_manifest(directory: Path) -> list[str]:
    """Return the paths in the manifest of the output `directory`. Raise `InputError` if it is invalid."""
    return read_record(directory / LINK_MANIFEST, _Manifest, FORMAT_VERSION, "Choose another `output`.").files


OUTPUT_KIND = DirectoryKind(LINK_MANIFEST, _read_manifest)


def write_manifest(directory: Path) -> None:
    """Write the manifest of `directory`, which lists all its files and symlinks."""
    files = [
        (parent / name).relative_to(directory).as_posix() for parent, _, names in directory.walk() for name in names
    ]
    (directory / LINK_MANIFEST).write_bytes(msgspec.json.encode(_Manifest(FORMAT_VERSION, sorted(files))))


def write_sequence(directory: Path, sequence: LinkedSequence) -> None:
    """Write the tracks of `sequence` to NAME.txt in `directory`, with a symlink to its frames and its settings."""
    source = sequence.source
    tracks_file = directory / f"{source.name}.txt"
    tracks_file.parent.mkdir(parents=True, exist_ok=True)
    ids = np.full(len(source.tracks.ids), UNTRACKED)
    ids[source.boxes.rows] = sequence.ids
    previous_indices, frames, boxes = sequence.interpolated
    added = AddedRows(source.boxes.rows[previous_indices], source.to_file_frames(frames), boxes)
    write_tracks(tracks_file, source.recording.tracks, source.tracks, ids, added)

    symlink = directory / _get_frames_path(source)
    symlink.parent.mkdir(exist_ok=True)
    try:
        symlink.symlink_to(source.recording.frames.resolve(), target_is_directory=not source.video)
    except OSError as error:  # as on FAT, or on Windows without the privilege
        logger.warning(
            f"Cannot create a symlink: {error}. For a data set, copy the frames to {_get_frames_path(source)}."
        )
    _write_settings(symlink.parent / SETTINGS_FILE, symlink.name if source.video else "Sequence", source)


def _get_frames_path(source: InputSequence) -> Path:
    """Return the path, relative to the output directory, of the symlink to the frames of `source`."""
    return Path(source.name + source.video.file.suffix) if source.video else Path(source.name, FRAMES_DIRECTORY)


def write_video(directory: Path, sequence: LinkedSequence) -> None:
    """Write the video of `sequence`, with its boxes and IDs drawn, to overlays/NAME.mp4 in `directory`."""
    source = sequence.source
    file = directory / OVERLAY_DIRECTORY / f"{source.name}.mp4"
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = np.column_stack(sequence.get_output_boxes())
    is_interpolated = np.arange(len(rows)) >= len(source.boxes.rows)
    with show_progress(f"Drawing {source.name}", None):
        frames = source.iter_frames(source.frame_numbers)
        write_overlay_video(file, frames, source.get_timestamps, source.frame_rate, rows, is_interpolated)


def write_identities(directory: Path, identities: Sequence[Identity]) -> None:
    """Write identities.csv to `directory`, with a row for each appearance of `identities`."""
    rows: list[Sequence[object]] = [_IDENTITY_COLUMNS]
    for number, class_name, appearances in identities:
        for appearance in appearances:
            times = (round(appearance.start_seconds, 3), round(appearance.end_seconds, 3))
            join_score = None if appearance.join_score is None else round(appearance.join_score, 2)
            rows.append((number, class_name, *appearance[:4], *times, appearance.box_count, join_score))
    with (directory / IDENTITIES_FILE).open("wb") as file:
        write_csv(file, rows)


def write_names(directory: Path, sequences: Sequence[LinkedSequence]) -> None:
    """Write people.csv to `directory`, if an ID of `sequences` has a name from the input or is in several videos."""
    sequences_by_recording = {
        Recording(directory / _get_frames_path(sequence.source), directory / f"{sequence.source.name}.txt"): sequence
        for sequence in sequences
    }
    entries = []
    # The reader has its own names for the sequences, and omits MOT17's copies.
    for sequence_name, recording in VideoLayout(directory, list(sequences_by_recording)).recordings.items():
        sequence = sequences_by_recording[recording]
        labels = sequence.source.list_identity_labels(sequence.assignment.identities)
        entries += [
            (sequence_name, number, name) for number, (_, name) in zip(sequence.numbers.tolist(), labels, strict=True)
        ]
    video_counts = Counter(number for _, number, _ in entries)
    # An unnamed identity gets a number that is not among the names.
    names = {name for _, _, name in entries}
    unused_numbers = (number for number in itertools.count(1) if str(number) not in names)
    default_names = dict(zip(sorted(video_counts), unused_numbers, strict=False))
    rows: list[tuple[str, int, str | int]] = []
    for sequence_name, number, name in entries:
        if name == JUNK_IDENTITY:
            rows.append((sequence_name, number, int(name)))  # `write_csv` would escape the text "-1"
        elif name or video_counts[number] > 1:
            rows.append((sequence_name, number, name or default_names[number]))
    if rows:
        with (directory / NAMES_FILE).open("wb") as file:
            write_csv(file, [("sequence", "track", "person"), *rows])


def _write_settings(file: Path, section: str, source: InputSequence) -> None:
    """Append a `section` to the INI `file` with the settings that make the output read as `source` did."""
    settings = source.settings
    class_names = settings.class_names
    if source.tracks.classes.numbering == LABELS_FILE:
        names = source.tracks.classes.names.items()
        class_names = ", ".join(f"{index}:{name.replace(',', ' ')}" for index, name in names if index != UNLABELED)
    values = {
        "frameRate": settings.frame_rate,
        "firstFrame": settings.first_frame,
        "classNames": class_names,
        "classes": settings.classes and ", ".join(settings.classes),
    }
    parser = configparser.ConfigParser(interpolation=None)
    parser[section] = {key: str(value) for key, value in values.items() if value is not None}
    if parser[section]:
        with file.open("a", encoding="utf-8") as stream:
            parser.write(stream)
