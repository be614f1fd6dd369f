"""Link one video: read its tracks, embed its boxes, and describe the result."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fcformer.linking.groups import find_runs, mark_run_starts
from fcformer.linking.identities import Appearance, SequenceSummary, Thumbnail
from fcformer.linking.interpolation import InterpolatedBoxes
from fcformer.linking.link_tracks import UNLINKED, Assignment
from fcformer.linking.merging import UNLABELED
from fcformer.linking.scoring import read_truth, score_tracks
from fcformer.linking.tracklets import TrackedBoxes, sort_boxes
from fcformer_io.errors import InputError
from fcformer_io.reid.names import JUNK_IDENTITY
from fcformer_io.reid.sequences import TrackedSequence
from fcformer_io.tracks import Recording
from fcformer_io.video_sequence import NoSelectedRowsError


class InputSequence(TrackedSequence):
    """A video's validated tracks, of all classes. Invalid tracks or ground truth raise `InputError`.

    `identities` are those of a `people.csv` by (sequence name, track ID), where this sequence is named `table_name`.

    Attributes:
        boxes: Every row with a track ID. An ignored, invalid or unselected one gets the confidence 0.
        truth: The ground truth from `truth_file`, or None if there is no such file.
        track_names: For each track of `boxes`, its identity in `identities`, or "".
        track_labels: int64 [T]: for each of those tracks, an index of its name, `UNLABELED` or `UNLINKED`.
    """

    def __init__(
        self,
        name: str,
        recording: Recording,
        truth_file: Path | None,
        identities: Mapping[tuple[str, str], str],
        table_name: str,
    ) -> None:
        super().__init__(name, recording)
        tracks = self.tracks
        tracked_rows = self.rows
        if not len(tracked_rows):
            raise InputError(f"{recording.tracks} has no row with a track ID.")
        linked_classes = self.find_selected_classes() or set(tracks.classes.names)
        self.select_classes(linked_classes)
        if not len(self.rows):
            raise NoSelectedRowsError(f"Every selected row of {recording.tracks} has a confidence of 0.")
        keys = [column[self.rows] for column in (tracks.frames, tracks.ids, tracks.classes.ids)]
        order = np.lexsort(keys)
        self.check_duplicate_fraction(int(mark_run_starts(*(key[order] for key in keys)).sum()))
        self.validate_boxes()
        self.group_by_frame(self.rows)  # which enforces the limit on boxes in a frame
        self.truth = read_truth(truth_file, self.settings, self.frame_offset) if truth_file else None
        names = self.get_track_names(identities, table_name)
        junk_ids = [track_id for track_id, track_name in names.items() if track_name == JUNK_IDENTITY]
        self.exclude_rows(np.isin(tracks.ids, junk_ids), "junk", "are in tracks that the identity table marks with -1")

        confidences = np.zeros(len(tracks.frames))
        confidences[self.rows] = tracks.confidences[self.rows]
        frames = tracks.frames[tracked_rows]
        # A row outside the video has no timestamp, so its time is extrapolated.
        nearest_frames = frames.clip(1, self.video.length if self.video else None)
        seconds = self.get_timestamps(nearest_frames) + (frames - nearest_frames) / self.frame_rate
        columns = (tracks.ids, tracks.classes.ids, tracks.boxes, confidences)
        self.boxes = sort_boxes(TrackedBoxes(tracked_rows, frames, seconds, *(row[tracked_rows] for row in columns)))

        first_rows = self.boxes.rows[mark_run_starts(self.boxes.tracks)]
        is_selected = np.isin(tracks.classes.ids[first_rows], list(linked_classes))
        track_names = np.array([names.get(track_id, "") for track_id in tracks.ids[first_rows].tolist()])
        track_names[~is_selected] = ""
        self.track_names: list[str] = track_names.tolist()
        self.track_labels = np.where(track_names == "", UNLABELED, np.unique(track_names, return_inverse=True)[1])
        self.track_labels[~is_selected | (track_names == JUNK_IDENTITY)] = UNLINKED

    def list_identity_labels(self, identities: np.ndarray) -> list[tuple[int, str]]:
        """Return the class ID and the name, or "", of each identity in `identities`, int64 [N], one for each box."""
        labels = {}
        for index in np.flatnonzero(mark_run_starts(self.boxes.tracks, identities)).tolist():
            name = self.track_names[self.boxes.tracks[index]]
            if name or identities[index] not in labels:
                labels[identities[index]] = (int(self.boxes.classes[index]), name)
        return [labels[identity] for identity in sorted(labels)]

    @property
    def duration_seconds(self) -> float:
        """The time from the first frame to the end of the last one with a box."""
        return float(self.boxes.seconds.max()) + 1 / self.frame_rate

    def to_file_frames(self, frames: np.ndarray) -> np.ndarray:
        """Convert `frames`, int64 [n], to the numbering of the tracks file."""
        return frames - self.frame_offset + self.tracks.first_frame - 1


@dataclass(frozen=True)
class LinkedSequence:
    """A video with the identities of its boxes.

    Attributes:
        assignment: For `source.boxes`, with identities numbered within this video.
        numbers: int64 [K]: the output ID of each of those identities.
        video_join_scores: float64 [K]: the score of each one's join to an earlier video, or NaN.
        thumbnails: JPEG files, by index in `source.boxes`.
    """

    source: InputSequence
    assignment: Assignment
    interpolated: InterpolatedBoxes
    thumbnails: dict[int, bytes]
    numbers: np.ndarray
    video_join_scores: np.ndarray

    @property
    def ids(self) -> np.ndarray:
        """int64 [N]: the output ID of each of `source.boxes`."""
        return self.numbers[self.assignment.identities]

    def get_output_boxes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the frames [n], the IDs [n] and the boxes [n, 4] of the input's rows and then the interpolated."""
        return (
            np.concatenate([self.source.boxes.frames, self.interpolated.frames]),
            np.concatenate([self.ids, self.ids[self.interpolated.previous_indices]]),
            np.concatenate([self.source.boxes.boxes, self.interpolated.boxes]),
        )

    def summarize(self) -> SequenceSummary:
        """Count the changes, and score the tracks before and after them if there is ground truth."""
        source = self.source
        boxes = source.boxes
        identities = self.assignment.identities
        order = np.lexsort((boxes.frames, identities))
        scores = None
        if source.truth:
            scores = {
                "before": score_tracks(boxes.frames, boxes.tracks, boxes.boxes, source.truth),
                "after": score_tracks(*self.get_output_boxes(), source.truth),
            }
        return SequenceSummary(
            name=source.name,
            duration_seconds=source.duration_seconds,
            row_count=len(source.tracks.frames),
            track_count=int(boxes.tracks.max()) + 1,
            identity_count=len(self.numbers),
            split_count=int((mark_run_starts(identities) & ~mark_run_starts(boxes.tracks)).sum()),
            join_count=int((mark_run_starts(boxes.tracks[order]) & ~mark_run_starts(identities[order])).sum()),
            interpolated_count=len(self.interpolated.frames),
            motion_only_classes=[source.tracks.classes.names[index] for index in self.assignment.motion_only_classes],
            scores=scores,
        )

    def list_appearances(self) -> list[tuple[int, str, Appearance]]:
        """Return the output ID, the class name and the record of each appearance, by identity and time."""
        source = self.source
        boxes = source.boxes
        identities = self.assignment.identities
        order = np.lexsort((boxes.frames, identities))
        has_thumbnail = np.zeros(len(order), bool)
        has_thumbnail[list(self.thumbnails)] = True
        file_frames = source.to_file_frames(boxes.frames)
        appearances = []
        for start, end in zip(*find_runs(mark_run_starts(identities[order], boxes.tracks[order])), strict=True):
            indices = order[start : end + 1]
            first = indices[0]
            last = indices[-1]
            join_score = self.assignment.join_scores[first]
            if np.isnan(join_score):
                join_score = self.video_join_scores[identities[first]]
            appearance = Appearance(
                sequence=source.name,
                source_track=int(source.tracks.ids[boxes.rows[first]]),
                first_frame=int(file_frames[first]),
                last_frame=int(file_frames[last]),
                start_seconds=float(boxes.seconds[first]),
                end_seconds=float(boxes.seconds[last]),
                box_count=len(indices),
                thumbnails=[
                    Thumbnail(float(boxes.seconds[index]), self.thumbnails[index])
                    for index in indices[has_thumbnail[indices]].tolist()
                ],
                join_score=None if np.isnan(join_score) else float(join_score),
            )
            class_name = source.tracks.classes.names[boxes.classes[first]]
            appearances.append((int(self.numbers[identities[first]]), class_name, appearance))
        return appearances
