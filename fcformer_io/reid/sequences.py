"""Convert one sequence's tracks to re-ID crops."""

import math
from collections.abc import Mapping

import numpy as np

from fcformer_io.annotations.mot import UNTRACKED
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.fragments import Box, ImageBox
from fcformer_io.reid.crops import Crop
from fcformer_io.reid.frame_metadata import MIN_MATCH_GAP_SECONDS, FrameMetadata
from fcformer_io.reid.label_checks import PEDESTRIAN_CLASSES
from fcformer_io.reid.names import JUNK_IDENTITY
from fcformer_io.tracks import Recording
from fcformer_io.video_sequence import MAX_INVALID_FRACTION, NoSelectedRowsError, VideoSequence, iterate_blocks

MAX_CROPS = 20_000
"""A sequence with more boxes is subsampled, since neighboring frames add little."""
_FLAGGED_OCCLUSION_RANGE = (0.25, 0.95)
"""Bounds on the estimate for a box with CVAT's flag, which is neither fully visible nor fully occluded."""
_GRID_SIZE = 16


class NoTracksError(InputError):
    """A tracks file contains only detections, with no track IDs."""


class TrackedSequence(VideoSequence):
    """One video's boxes that parse and have a track ID. A file of detections only raises `NoTracksError`.

    Attributes:
        name: The sequence's name, which is also the camera of its crops.
        warnings: Assumptions and suspicious input that exclude no row.
    """

    def __init__(self, name: str, recording: Recording) -> None:
        super().__init__(recording)
        self.name = name
        self.warnings: list[str] = []
        if (self.tracks.ids == UNTRACKED).all() and np.isfinite(self.tracks.boxes).any():
            raise NoTracksError(
                f"{recording.tracks} has detections with no track numbers. Run a tracker on them first, "
                "as docs/video.md shows, and put its output beside the video."
            )
        self.exclude_malformed_rows()
        self.exclude_rows(self.tracks.ids == UNTRACKED, "untracked", "have the track -1")

    def validate_boxes(self) -> None:
        """Exclude the boxes that do not fit the frames, and add a warning if the frame rate is assumed.

        Raise `InputError` if they are over 20% of the selected rows, or if the video lost frames.
        """
        self._check_frame_count()
        self.exclude_invalid_boxes()
        if self.is_rate_assumed:
            self.warnings.append(
                f"{self.name} has no timestamps, and is assumed to have {self.frame_rate:g} frames per second. "
                f"To specify the rate, {self.settings.format_hint('frameRate=10')}."
            )

    def check_duplicate_fraction(self, distinct_count: int) -> None:
        """Raise `InputError` if `distinct_count`, the number of (frame, track) pairs, is under 80% of the rows."""
        if distinct_count < (1 - MAX_INVALID_FRACTION) * len(self.rows):
            raise InputError(
                f"In {self.recording.tracks}, a track often has several boxes in one frame. "
                "Its columns must be frame, track, left, top, width and height."
            )

    def get_track_names(self, identities: Mapping[tuple[str, str], str], sequence_name: str) -> dict[int, str]:
        """Map each selected track ID to its entry in `identities`, whose keys are (sequence name, track ID), or to "".

        One identity on tracks that are visible together for over 2 seconds raises `InputError`. Entries for tracks that
        the sequence lacks add a warning.
        """
        track_ids = np.unique(self.tracks.ids[self.rows]).tolist()
        names = {track_id: identities.get((sequence_name, str(track_id)), "") for track_id in track_ids}
        if any(names.values()):
            self._check_simultaneous_tracks(names)
        absent = sorted({track for sequence, track in identities if sequence == sequence_name} - set(map(str, names)))
        if absent:
            track_list = format_truncated_list(list(map(repr, absent)))
            self.warnings.append(f"The identity table lists tracks that {self.recording.tracks} lacks: {track_list}.")
        return names

    def _check_simultaneous_tracks(self, names: Mapping[int, str]) -> None:
        """Raise `InputError` if tracks with one identity share frames for over `MIN_MATCH_GAP_SECONDS` in total.

        `names` maps each selected track ID, in increasing order, to its identity, or to "" if it has none.
        """
        _, track_indices = np.unique(self.tracks.ids[self.rows], return_inverse=True)
        # A track that repeats in a frame counts once.
        frames, track_indices = np.divmod(
            np.unique(self.tracks.frames[self.rows] * len(names) + track_indices), len(names)
        )
        unique_names, name_indices = np.unique(list(names.values()), return_inverse=True)
        keys, counts = np.unique(frames * len(unique_names) + name_indices[track_indices], return_counts=True)
        overlap_counts = np.bincount(keys[counts > 1] % len(unique_names), minlength=len(unique_names))
        overlap_counts[np.isin(unique_names, ("", JUNK_IDENTITY))] = 0
        if overlap_counts.max() > MIN_MATCH_GAP_SECONDS * self.frame_rate:
            name = str(unique_names[overlap_counts.argmax()])
            track_list = ", ".join(str(track_id) for track_id, track_name in names.items() if track_name == name)
            raise InputError(
                f"The identity table gives {name!r} the tracks {track_list} of {self.name}, but some of those are "
                f"visible together in {overlap_counts.max():,} frames. Correct the table."
            )

    def _check_frame_count(self) -> None:
        """Raise `InputError` if the video has fewer frames than its header declares, and has boxes past its end.

        Lost frames would put every later box on the wrong frame. A short AVI file whose boxes fit gets a warning.
        """
        video = self.video
        if video is None or not self.is_truncated:
            return
        counts = f"{video.file} has only {video.length:,} of the {video.declared_length:,} frames that its header gives"
        if self.tracks.frames[self.rows].max() > video.length:
            raise InputError(
                f"{counts}, so it is damaged and its tracks do not fit. Copy it again, or track it as it is."
            )
        # In other containers the count may be an estimate. AVI's includes the frames of a pause in the recording.
        spanned_count = round(video.timeline.timestamps[-1] * video.rate) + 1
        if video.file.suffix.lower() == ".avi" and spanned_count < video.declared_length:
            self.warnings.append(f"{counts}. If it was damaged after it was tracked, copy it again.")


class ReidSequence(TrackedSequence):
    """One video's tracked boxes, validated and filtered for conversion to re-ID crops.

    Malformed, untracked, duplicate and out-of-frame rows, and those of other classes, are recorded in `exclusions`. A
    file with no usable rows, or too many invalid ones, raises `InputError`.

    Attributes:
        is_fallback_class: Whether the file's only class is read although it is not a person class.
    """

    def __init__(self, name: str, recording: Recording) -> None:
        super().__init__(name, recording)
        self.is_fallback_class = False
        self.select_classes(self.find_selected_classes() or self._find_default_classes(), self._class_hint)
        if not len(self.rows):
            raise NoSelectedRowsError(
                f"Every selected row of {recording.tracks} is untracked or has a confidence of 0."
            )
        self._exclude_duplicates()
        self.validate_boxes()

    def create_crops(self, identities: Mapping[tuple[str, str], str]) -> list[Crop]:
        """Return a `Crop` for each selected box, sorted by frame and track. Above `MAX_CROPS`, frames are skipped.

        `identities` maps (sequence name, track ID) to an identity. Any other track gets the identity "SEQUENCE:TRACK".
        One identity on tracks that are visible together for over 2 seconds raises `InputError`.
        """
        tracks = self.tracks
        names = self.get_track_names(identities, self.name)
        self._limit_crop_count()
        rows = self.rows[np.lexsort((tracks.ids[self.rows], tracks.frames[self.rows]))]
        columns = (
            tracks.frames[rows],
            tracks.ids[rows],
            self.corners[rows].round().astype(int),
            self.get_timestamps(tracks.frames[rows]),
            self._estimate_occlusion()[rows],
        )
        crops = []
        for frame, track_id, corners, seconds, occlusion in zip(*(column.tolist() for column in columns), strict=True):
            left, top, right, bottom = corners
            path = ImageBox(str(self.get_frame_file(frame)), Box(left, top, right - left, bottom - top), frame)
            metadata = FrameMetadata(frame, seconds, occlusion, bool(names[track_id]))
            crops.append(Crop(path, names[track_id] or f"{self.name}:{track_id}", self.name, str(track_id), metadata))
        return crops

    def create_no_pedestrian_error(self) -> InputError:
        """Create the error for a tracks file that has no person class, or whose class numbering is ambiguous."""
        if self.tracks.classes.ambiguity:
            return InputError(self.tracks.classes.ambiguity)
        counts = self.describe_classes(self.rows)
        return NoSelectedRowsError(
            f"{self.recording.tracks} has no person class. Its rows: {counts}. {self._class_hint}"
        )

    @property
    def _class_hint(self) -> str:
        return f"To select classes, {self.settings.format_hint('classes=NAME, NAME')}."

    def _find_default_classes(self) -> set[int]:
        """Return the IDs of the person classes or, with a warning, of the only class. Else raise `InputError`."""
        classes = self.tracks.classes
        class_ids = set(np.unique(classes.ids[self.rows]).tolist())
        default_ids = {class_id for class_id in class_ids if classes.names[class_id].lower() in PEDESTRIAN_CLASSES}
        if default_ids:
            return default_ids
        if len(class_ids) != 1:
            raise self.create_no_pedestrian_error()
        self.is_fallback_class = True
        label = classes.get_label(min(class_ids))
        self.warnings.append(f"{self.recording.tracks} has no person class, so its only class is read: {label}.")
        return class_ids

    def _exclude_duplicates(self) -> None:
        """Exclude from `self.rows` every box after the first that has the same frame and track ID.

        Raise `InputError` if such boxes differ in class, or are over 20% of the rows.
        """
        tracks = self.tracks
        track_ids = tracks.ids[self.rows]
        keys = (tracks.frames[self.rows] << 32) + track_ids
        _, first_indices, key_indices = np.unique(keys, return_index=True, return_inverse=True)
        class_ids = tracks.classes.ids[self.rows]
        conflicting_rows = self.rows[class_ids != class_ids[first_indices][key_indices]]
        if len(conflicting_rows):
            raise InputError(
                f"Line {tracks.line_numbers[conflicting_rows[0]]:,} of {self.recording.tracks} repeats a track in "
                f"its frame with another class, so track IDs are per class. Read one class at a time. "
                f"{self._class_hint}"
            )
        self.check_duplicate_fraction(len(first_indices))
        is_duplicate = np.ones(len(tracks.frames), bool)
        is_duplicate[self.rows[first_indices]] = False
        self.exclude_rows(is_duplicate, "duplicate", "repeat a track in the same frame")

    def _limit_crop_count(self) -> None:
        """Reduce `self.rows` to about `MAX_CROPS` boxes by keeping every k-th frame, and at least one box per track.

        Whole frames are kept, to preserve which tracks co-occur. The step is at most about `MIN_MATCH_GAP_SECONDS`.
        """
        rows = self.rows[np.argsort(self.tracks.frames[self.rows], kind="stable")]
        frames, frame_indices = np.unique(self.tracks.frames[rows], return_inverse=True)
        if len(rows) <= MAX_CROPS or len(frames) < 2:
            return
        # The tracker may already have skipped frames.
        max_step = MIN_MATCH_GAP_SECONDS * self.frame_rate / np.median(np.diff(frames))
        step = math.ceil(min(len(rows) / MAX_CROPS, max_step))
        track_ids = self.tracks.ids[rows]
        is_kept = frame_indices % step == 0
        missed_indices = np.flatnonzero(~np.isin(track_ids, track_ids[is_kept]))
        is_kept[missed_indices[np.unique(track_ids[missed_indices], return_index=True)[1]]] = True
        is_skipped = np.ones(len(self.tracks.frames), bool)
        is_skipped[rows[is_kept]] = False
        description = f"are in skipped frames: with over {MAX_CROPS:,} boxes, one frame in {step} is read"
        self.exclude_rows(is_skipped, "subsampled", description)

    def _estimate_occlusion(self) -> np.ndarray:
        """Return the occluded fraction of each box in the file, float64 [N] in [0, 1]. Only `self.rows` are valid.

        It is 1 - visibility if the file has that, and otherwise estimated from the overlap with nearer boxes.
        """
        tracks = self.tracks
        occlusion = 1 - tracks.visibilities
        is_unknown = np.isnan(occlusion)
        is_occluder = np.isin(tracks.frames, tracks.frames[self.rows]) & (tracks.ids != UNTRACKED)
        for frame_rows in self.group_by_frame(np.flatnonzero(is_occluder & (tracks.confidences > 0))):
            if is_unknown[frame_rows].any():
                estimates = compute_occlusion_ratios(tracks.boxes[frame_rows], self.height, self.width)
                needs_estimate = is_unknown[frame_rows]
                known_ratios = occlusion[frame_rows]
                occlusion[frame_rows] = np.where(needs_estimate, estimates, known_ratios)
        flagged_count = np.count_nonzero(tracks.is_occluded[self.rows])
        if flagged_count:
            low, high = _FLAGGED_OCCLUSION_RANGE
            occlusion[tracks.is_occluded] = occlusion[tracks.is_occluded].clip(low, high)
            self.warnings.append(
                f"The visibility in {self.recording.tracks} is only 0 or 1, so it is read as CVAT's occluded flag. "
                f"The occlusion of the {flagged_count:,} flagged boxes is estimated, as {low:.0%} to {high:.0%}."
            )
        return occlusion


def compute_occlusion_ratios(boxes: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the fraction, float64 [n], of each of one frame's boxes that is outside it or behind a nearer box.

    `boxes` are left, top, width and height, [n, 4]. On a ground plane, the nearer box has the lower bottom edge.
    Each box is sampled on a 16 x 16 grid, which is stored as one uint16 bit mask per grid row.
    """
    starts = boxes[:, :2, None]
    sizes = boxes[:, 2:, None]
    ends = starts + sizes
    offsets = sizes * (np.arange(_GRID_SIZE) + 0.5) / _GRID_SIZE
    points = starts + offsets  # [n, x or y, 16]
    is_inside = (points >= 0) & (points < np.array([width, height])[:, None])
    visible_bits = _pack_grid(is_inside)
    for block in iterate_blocks(len(boxes)):
        is_nearer = ends[:, 1, 0] > ends[block, None, 1, 0]
        overlaps = ((starts[block, None] < ends) & (starts < ends[block, None])).all(axis=(2, 3))
        back_indices, front_indices = np.nonzero(is_nearer & overlaps)
        back_indices += block.start
        is_covered = (points[back_indices] >= starts[front_indices]) & (points[back_indices] < ends[front_indices])
        np.bitwise_and.at(visible_bits, back_indices, ~_pack_grid(is_covered))
    return 1 - np.bitwise_count(visible_bits).sum(axis=1) / _GRID_SIZE**2


def _pack_grid(is_selected: np.ndarray) -> np.ndarray:
    """Return n 16 x 16 bit grids as uint16 [n, 16], one integer per row.

    `is_selected` is bool [n, 2, 16]: a mask of columns and a mask of rows. A bit is set where both are true.
    """
    column_bits = np.packbits(is_selected[:, 0], axis=1).view(np.uint16)
    return column_bits * is_selected[:, 1]
