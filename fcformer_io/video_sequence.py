"""Check a tracks file against its frames. `oil` and `fcformer` both read sequences through this module."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from fcformer_io.annotations.mot import read_tracks
from fcformer_io.annotations.mot_settings import read_settings
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.exclusions import Exclusion
from fcformer_io.images import read_header, read_rgb
from fcformer_io.parallel import map_in_threads
from fcformer_io.tracks import Recording, list_frame_files
from fcformer_io.video import Video, create_missing_frame_error
from fcformer_io.video_timestamps import DEFAULT_FRAME_RATE

MAX_BOXES_PER_FRAME = 2000
MAX_INVALID_FRACTION = 0.2
"""If more rows than this do not fit the frames, the tracks are of another video, and the other rows are wrong too."""
_MAX_BLOCK_PAIRS = 2**16


class NoSelectedRowsError(InputError):
    """A tracks file has no row of the requested classes. Other sequences of its data set may have some."""


class VideoSequence:
    """A recording's tracks and frames, with the rows that are still selected.

    Attributes:
        video: None for a directory of images.
        frame_offset: What was added to the frames of `tracks`, so that they are the numbers of the images.
        frame_numbers: int64 [F], increasing: the frames that exist.
        rows: int64 [n], increasing: the indices of the rows that are not excluded.
        exclusions: Every row that is not in `rows`, counted once.
        is_rate_assumed: Whether neither timestamps nor the settings give `frame_rate`.
    """

    def __init__(self, recording: Recording) -> None:
        source = recording.frames
        self.recording = recording
        self.video = None if source.is_dir() else Video(source)
        self.settings = read_settings(source.parent, source.name if self.video else None)
        self.tracks = read_tracks(recording.tracks, self.settings)
        self.rows = np.arange(len(self.tracks.frames))
        self.frame_offset = 0
        self.exclusions: list[Exclusion] = []
        self._timestamps: np.ndarray | None = None
        self._frame_files = {} if self.video else list_frame_files(source)
        self.frame_rate = self.settings.frame_rate or DEFAULT_FRAME_RATE
        self.is_rate_assumed = self.settings.frame_rate is None
        if self.video:
            self.height, self.width = self.video.height, self.video.width
            self.frame_numbers = np.arange(1, self.video.length + 1)
            timeline = self.video.timeline
            if not timeline.is_estimated or self.is_rate_assumed:
                self._timestamps = timeline.timestamps
                self.frame_rate = timeline.frame_rate
                self.is_rate_assumed = timeline.is_estimated
        else:
            self.height, self.width = read_header(self._frame_files[min(self._frame_files)]).upright_size
            self.frame_numbers = np.array(list(self._frame_files))
            self._align_first_frame()

    @cached_property
    def corners(self) -> np.ndarray:
        """float64 [N, 4]: each row's left, top, right and bottom, clipped to the frame."""
        return clip_corners(self.tracks.boxes, self.height, self.width)

    @property
    def is_truncated(self) -> bool:
        """Whether the video has fewer frames than its header says."""
        return self.video is not None and self.video.length < self.video.declared_length

    def get_frame_file(self, frame: int) -> Path:
        return self.recording.frames if self.video else self._frame_files[frame]

    def iter_frames(self, numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (frame number, RGB uint8 [H, W, 3]) for the increasing frame `numbers`, int64 [F].

        Raise `InputError` if one of them does not decode.
        """
        if not self.video:
            yield from map_in_threads(lambda number: (number, read_rgb(self._frame_files[number])), numbers.tolist())
            return
        frames = self.video.frames(set(numbers.tolist()))
        for expected_number in numbers.tolist():
            number, pixels = next(frames, (None, np.empty(0)))
            if number != expected_number:
                raise create_missing_frame_error(self.video.file, expected_number)
            yield expected_number, pixels

    def get_timestamps(self, frames: np.ndarray) -> np.ndarray:
        """Return float64 [n], in seconds since the first frame, for frame numbers int64 [n]."""
        return (frames - 1) / self.frame_rate if self._timestamps is None else self._timestamps[frames - 1]

    def exclude_rows(self, is_excluded: np.ndarray, reason: str, description: str, hint: str = "") -> None:
        """Remove the rows where `is_excluded`, bool [N], is true, and record why. `description` follows "rows"."""
        excluded_rows = self.rows[is_excluded[self.rows]]
        if len(excluded_rows):
            first_line = self.tracks.line_numbers[excluded_rows[0]]
            count = self._format_count(len(excluded_rows))
            message = f"{count} {description}. They are excluded; the first is line {first_line:,}. {hint}"
            self.exclusions.append(Exclusion(self.recording.tracks, reason, len(excluded_rows), message.strip()))
            self.rows = self.rows[~is_excluded[self.rows]]

    def exclude_malformed_rows(self) -> None:
        self._exclude_invalid_rows(
            np.isnan(self.tracks.boxes).any(axis=1),
            "malformed",
            "are malformed",
            "Expected integers for frame and track, numbers for the box, and the same columns in every row.",
        )

    def find_selected_classes(self) -> set[int] | None:
        """Return the IDs of the classes that the setting `classes` selects, or None if it is unspecified."""
        classes = self.tracks.classes
        if not self.settings.classes:
            return None
        requested = {name.lower() for name in self.settings.classes}
        has_numbers = bool(classes.numbering or classes.ambiguity)
        selected = {
            class_id
            for class_id, name in classes.names.items()
            if requested & {"all", name.lower()} or (has_numbers and str(class_id) in requested)
        }
        if not selected and classes.ambiguity:
            raise InputError(classes.ambiguity)
        if not selected:
            raise NoSelectedRowsError(
                f"The setting classes={', '.join(self.settings.classes)} selects no row of "
                f"{self.recording.tracks}, whose rows are {self.describe_classes(self.rows)}. Correct seqinfo.ini."
            )
        return selected

    def describe_classes(self, rows: np.ndarray) -> str:
        """Return the classes of `rows`, int64 [n], with their row counts, for a message."""
        classes = self.tracks.classes
        counts = Counter(classes.ids[rows].tolist()).most_common()
        return format_truncated_list([f"{count:,} of {classes.get_label(class_id)}" for class_id, count in counts], 15)

    def select_classes(self, class_ids: Collection[int], hint: str = "") -> None:
        """Exclude the rows of all other classes, and then those that the file marks as ignored."""
        classes = self.tracks.classes
        is_selected = np.isin(classes.ids[self.rows], list(class_ids))
        excluded_rows = self.rows[~is_selected]
        self.rows = self.rows[is_selected]
        message = (
            f"{self._format_count(len(excluded_rows))} are excluded by class: "
            f"{self.describe_classes(excluded_rows)}. {hint}"
        )
        for class_id, row_count in Counter(classes.ids[excluded_rows].tolist()).most_common():
            class_name = classes.names[class_id]
            self.exclusions.append(Exclusion(self.recording.tracks, "class", row_count, message.strip(), class_name))
        self.exclude_rows(self.tracks.confidences == 0, "ignored", 'have a confidence of 0, which means "ignore"')

    def exclude_invalid_boxes(self, allow_truncated: bool = False) -> None:
        """Exclude boxes that do not fit the frames. Raise `InputError` if there are too many of them.

        Args:
            allow_truncated: Exclude any number of boxes that are past the end of a truncated video.
        """
        self._check_box_format()
        # Reading `self.corners` would cache the array for the whole run.
        pixel_corners = clip_corners(self.tracks.boxes, self.height, self.width).round()
        self._exclude_invalid_rows(
            ~(pixel_corners[:, 2:] - pixel_corners[:, :2] > 1).all(axis=1),
            "invalid_box",
            f"are empty or outside the frame of {self.width} x {self.height}",
            "Boxes are left, top, width and height, in pixels of these frames.",
        )
        self._exclude_invalid_rows(
            ~np.isin(self.tracks.frames, self.frame_numbers),
            "missing_frame",
            f"are past the end of {self.recording.frames}, or in frames that it lacks: "
            f"it has {len(self.frame_numbers):,}",
            "If it is truncated or damaged, copy it again. If the tracker saw another frame rate, track it again. "
            f"If the first frame is not number {self.tracks.first_frame}, {self.settings.format_hint('firstFrame=N')}.",
            is_limited=not (allow_truncated and self.is_truncated),
        )

    def group_by_frame(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split row indices, int64 [n], into one array per frame, in frame order.

        Raise `InputError` if a frame has more than `MAX_BOXES_PER_FRAME` boxes.
        """
        order = self.tracks.frames[rows].argsort(kind="stable")
        sorted_rows = rows[order]
        groups = np.split(sorted_rows, np.flatnonzero(np.diff(self.tracks.frames[sorted_rows])) + 1)
        largest_group = max(groups, key=len)
        if len(largest_group) > MAX_BOXES_PER_FRAME:
            raise InputError(
                f"{self.recording.tracks} has {len(largest_group):,} boxes in the frame of line "
                f"{self.tracks.line_numbers[largest_group[0]]:,}, over the limit of {MAX_BOXES_PER_FRAME:,}. "
                "Check that its first column is the frame, or filter the detections."
            )
        return groups if len(rows) else []

    def _format_count(self, row_count: int) -> str:
        return f"{row_count:,} of the {len(self.tracks.frames):,} rows in {self.recording.tracks}"

    def _exclude_invalid_rows(
        self, is_invalid: np.ndarray, reason: str, description: str, hint: str, is_limited: bool = True
    ) -> None:
        invalid_rows = self.rows[is_invalid[self.rows]]
        if is_limited and len(invalid_rows) > MAX_INVALID_FRACTION * len(self.rows):
            first_line = self.tracks.line_numbers[invalid_rows[0]]
            raise InputError(
                f"{self._format_count(len(invalid_rows))} {description}. The first is line {first_line:,}. {hint}"
            )
        self.exclude_rows(is_invalid, reason, description, hint)

    def _check_box_format(self) -> None:
        """Refuse corners: read as sizes they still give boxes, but ones that run off the frame."""
        starts, sizes = np.split(self.tracks.boxes[self.rows], 2, axis=1)
        if self.tracks.has_header or not len(self.rows) or not (sizes > starts).all():
            return
        leaves_frame = (starts + sizes > (self.width, self.height)).any(axis=1)
        if leaves_frame.mean() > MAX_INVALID_FRACTION:
            raise InputError(
                f"The boxes in {self.recording.tracks} look like two corners each. If they are, make its first line "
                "`frame,id,x1,y1,x2,y2`. If they are not, make it `frame,id,left,top,width,height`."
            )

    def _align_first_frame(self) -> None:
        """Map the rows' first frame to the first image, where the settings specify its number."""
        first_number = min(self._frame_files)
        first_file = self._frame_files[first_number]
        if self.settings.first_frame is not None:
            self.frame_offset = first_number - 1
            self.tracks = self.tracks._replace(frames=self.tracks.frames + self.frame_offset)
            return
        are_images_from_zero = first_file.stem.isdecimal() and int(first_file.stem) == 0
        reaches_last_frame = self.tracks.frames.max() >= max(self._frame_files)
        if are_images_from_zero and self.tracks.first_frame == 1 and not reaches_last_frame:
            raise InputError(
                f"The first frame is {first_file}, and {self.recording.tracks} has no frame 0, so its rows could be "
                f"numbered from 0 or from 1. To specify which, {self.settings.format_hint('firstFrame=0')}, or 1."
            )


def clip_corners(boxes: np.ndarray, height: int, width: int) -> np.ndarray:
    """Convert left, top, width and height, [..., 4], to left, top, right and bottom, clipped to the frame."""
    starts = boxes[..., :2]
    ends = boxes[..., 2:] + starts
    corners = np.concatenate([starts, ends], axis=-1)
    return corners.clip(0, (width, height, width, height))


def iterate_blocks(box_count: int) -> Iterator[slice]:
    """Yield slices of a frame's boxes, so that comparing one slice with all boxes takes bounded memory."""
    block_size = max(1, _MAX_BLOCK_PAIRS // max(box_count, 1))
    return (slice(start, start + block_size) for start in range(0, box_count, block_size))
