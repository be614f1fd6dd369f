"""Read videos with their tracks as a data set."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from fcformer_io.directories import make_absolute
from fcformer_io.errors import InputError, format_truncated_list, suggest_choice
from fcformer_io.exclusions import Exclusion, record_exclusions
from fcformer_io.fragments import ImageBox
from fcformer_io.reid.crops import Crop
from fcformer_io.reid.layouts import Layout
from fcformer_io.reid.names import Role, normalize_identity
from fcformer_io.reid.sequences import NoTracksError, ReidSequence
from fcformer_io.reid.split_roles import find_test_recordings
from fcformer_io.reid.track_names import read_track_names
from fcformer_io.tracks import Recording, find_unpaired_files, list_frame_files
from fcformer_io.video_crops import cache_crops
from fcformer_io.video_sequence import NoSelectedRowsError

_DIGEST_BYTES = 2**20
_MOT17_COPY = re.compile(r"(?<=MOT17-\d\d-)(DPM|SDP)$")


class VideoLayout(Layout):
    """The layout of videos or `img1` directories with their tracks files. MOT17's duplicate sequences are excluded.

    `root` is their directory, or the video or the tracks file that the user named.

    Attributes:
        recordings: By sequence name, which is the camera of its crops.
    """

    is_unsplit_video = True

    def __init__(self, root: Path, recordings: list[Recording]) -> None:
        self.root = root
        self.recordings = dict(zip(create_sequence_names(recordings, root), recordings, strict=True))
        self._exclusions = list(find_unpaired_files(root, recordings))
        self._warnings: list[str] = []
        # MOT17 contains each video three times, once for each detector.
        for name in list(self.recordings):
            original_name = _MOT17_COPY.sub("FRCNN", name)
            if original_name != name and original_name in self.recordings:
                frames = self.recordings.pop(name).frames
                message = f"{frames} is skipped: it is a copy of {original_name}."
                self._exclusions.append(Exclusion(frames, "duplicate_video", None, message))
        self.label_files = [recording.tracks for recording in self.recordings.values()]
        count = len(self.recordings)
        self.description = f"{count} videos with their tracks" if count > 1 else "a video with its tracks"

    def list_crops(self, role: Role, protocol: str) -> list[Crop]:
        return self.every_crop if role == "unsplit" else []

    def list_exclusions(self) -> list[Exclusion]:
        _ = self.every_crop  # reading the sequences finds most of them
        return self._exclusions

    def list_warnings(self) -> list[str]:
        return [*dict.fromkeys(exclusion.message for exclusion in self.list_exclusions()), *self._warnings]

    def get_tracks_files(self) -> dict[str, Path]:
        return {name: recording.tracks for name, recording in self.recordings.items()}

    def get_test_cameras(self) -> set[str]:
        return self._test_sequences

    def compute_video_digests(self) -> list[str]:
        training_names = self.recordings.keys() - self._test_sequences
        return sorted(compute_video_digest(self.recordings[name].frames) for name in training_names)

    def iterate_files(self) -> Iterator[tuple[Path, list[str]]]:
        return iter(())

    def select_track(self, track: str) -> list[Crop]:
        """Return the crops of `track`. Raise `InputError` unless exactly one sequence has it."""
        track_label = normalize_identity(track)
        crops = [crop for crop in self.every_crop if crop.track == track_label]
        if not crops:
            known_tracks = dict.fromkeys(crop.track for crop in self.every_crop)
            raise InputError(f"{self.root} has no track {track}. {suggest_choice(track, known_tracks)}")
        if len({crop.camera for crop in crops}) > 1:
            raise InputError(f"Several videos in {self.root} have a track {track}. Pass one of the videos.")
        return crops

    @cached_property
    def every_crop(self) -> list[Crop]:
        """The crops of all sequences, each in frame order. The first access writes their pixels to the disk cache.

        Sequences without usable rows are recorded as exclusions. If there are no crops at all, it raises `InputError`.
        """
        identities = read_identity_tables(self.root, self.recordings)
        sequences, errors = self._read_sequences()
        crops = [crop for sequence in sequences for crop in sequence.create_crops(identities)]
        if not crops:
            raise InputError(format_truncated_list(list(errors.values()), max_items=3, separator="\n"))
        cache_crops(crop.path for crop in crops)
        self._exclusions += [exclude_sequence(self.recordings[name], error) for name, error in errors.items()]
        for sequence in sequences:
            self._exclusions += sequence.exclusions
            self._warnings += sequence.warnings
        record_exclusions(self._exclusions)
        return crops

    @cached_property
    def _test_sequences(self) -> set[str]:
        test_recordings = find_test_recordings(self.root, list(self.recordings.values()))
        return {name for name, recording in self.recordings.items() if recording in test_recordings}

    def _read_sequences(self) -> tuple[list[ReidSequence], dict[str, InputError]]:
        """Parse and validate each video's tracks. Return the usable sequences, and the others' errors by name.

        A sequence without pedestrians is unusable, unless no sequence has pedestrians.
        """
        sequences = []
        errors: dict[str, InputError] = {}
        for name, recording in self.recordings.items():
            try:
                sequences.append(ReidSequence(name, recording))
            except (NoTracksError, NoSelectedRowsError) as error:
                errors[name] = error
        if all(sequence.is_fallback_class for sequence in sequences):
            return sequences, errors
        # Among sequences of pedestrians, one with only cars must not add them as identities.
        for sequence in sequences:
            if sequence.is_fallback_class:
                errors[sequence.name] = sequence.create_no_pedestrian_error()
                if not isinstance(errors[sequence.name], NoSelectedRowsError):
                    raise errors[sequence.name]
        return [sequence for sequence in sequences if sequence.name not in errors], errors


def exclude_sequence(recording: Recording, error: InputError) -> Exclusion:
    """Return the `Exclusion` of a `recording` whose `error` is a `NoTracksError` or a `NoSelectedRowsError`."""
    reason = "no_tracks" if isinstance(error, NoTracksError) else "class"
    return Exclusion(recording.frames, reason, None, f"{error} The sequence is skipped.")


def read_identity_tables(root: Path, recordings: Mapping[str, Recording]) -> dict[tuple[str, str], str]:
    """Return the identity of each (sequence name, track) that a table such as `people.csv` lists.

    The tables are in `root`, and next to each of `recordings`, whose keys are the sequence names.
    """
    directories = {name: recording.frames.parent for name, recording in recordings.items()}
    identities: dict[tuple[str, str], str] = {}
    for directory in dict.fromkeys([*directories.values(), *([root] if root.is_dir() else [])]):
        names = [name for name, parent in directories.items() if parent.is_relative_to(directory)]
        identities |= read_track_names(directory, names, is_complete=root.is_dir())
    return identities


def compute_video_digest(source: Path) -> str:
    """Hash the size and the start of a video, or the frame count and the first image of a directory."""
    files = list(list_frame_files(source).values()) if source.is_dir() else [source]
    with files[0].open("rb") as first_file:
        content = first_file.read(_DIGEST_BYTES) + f"{files[0].stat().st_size} {len(files)}".encode()
    return hashlib.sha256(content).hexdigest()[:32]


def create_sequence_names(recordings: Sequence[Recording], root: Path | None = None) -> list[str]:
    """Return a distinct name for each recording: the video's stem, or the name of the parent directory of `img1`.

    If two are equal, all names are paths relative to `root`, which defaults to their common parent.
    """
    sources = [recording.source for recording in recordings]
    names = [normalize_identity(source.name if source.is_dir() else source.stem) for source in sources]
    if len(set(names)) == len(names):
        return names
    if len(set(sources)) < len(sources):  # one video with several tracks files
        sources = [make_absolute(recording.tracks) for recording in recordings]
    parent = make_absolute(root) if root else os.path.commonpath([source.parent for source in sources])
    return [normalize_identity(source.relative_to(parent).as_posix()) for source in sources]


def create_distinct_names(layouts: Sequence[VideoLayout | None]) -> list[dict[str, str]]:
    """Return {old name: new name} for the videos of each of `layouts`, so that no two videos share a name.

    Use it to combine data sets. A video that several layouts list gets one name. The mapping is {} for a None layout,
    and for all if fewer than two are not None.
    """
    video_layouts = list(filter(None, layouts))
    if len(video_layouts) < 2:
        return [{}] * len(layouts)
    # One recording may be reached through several paths.
    keys = {
        recording: (recording.frames.resolve(), recording.tracks.resolve())
        for layout in video_layouts
        for recording in layout.recordings.values()
    }
    distinct_recordings = {key: recording for recording, key in keys.items()}
    names = dict(zip(distinct_recordings, create_sequence_names(list(distinct_recordings.values())), strict=True))
    return [
        {name: names[keys[recording]] for name, recording in layout.recordings.items()} if layout else {}
        for layout in layouts
    ]


def rename_sequence(crop: Crop, names: Mapping[str, str]) -> Crop:
    """Return the video `crop` with its camera (its video's name) replaced by `names[camera]`.

    An identity of the form "VIDEO:TRACK" is renamed too. Any other crop, or one not in `names`, is unchanged.
    """
    name = names.get(crop.camera, crop.camera)
    if name == crop.camera or not (isinstance(crop.path, ImageBox) and crop.path.frame):
        return crop
    return crop._replace(identity=crop.identity if crop.sighting.is_named else f"{name}:{crop.track}", camera=name)
