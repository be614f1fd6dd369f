"""Reads MOTChallenge tracks with their video, selecting the best few frames of each track from the boxes alone."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from fcformer_io.annotations.instance import Instance
from fcformer_io.annotations.mot import UNTRACKED
from fcformer_io.annotations.mot_classes import MOT16, UNLABELED, VISDRONE, TrackClasses
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.exclusions import Exclusion, record_exclusions
from fcformer_io.reid.split_roles import find_test_recordings
from fcformer_io.tracks import Recording, find_unpaired_files
from fcformer_io.video_sequence import VideoSequence, iterate_blocks
from oil.candidates import BAD_BOX, SourceImage
from oil.source import Source
from oil.sources.frames import save_frames

FRAMES_PER_TRACK = 3
MAX_TRACKS = 200
"""The limit per class and sequence."""
_MAX_SCORED_FRAMES = 3000
_UNTRACKED_WINDOW_FRAMES = 50
"""Detections without a track are grouped into windows of this many frames."""
_FLAGGED_VISIBILITY = 0.5
_BENCHMARK_LABELS = {
    **{name: name for name in ("pedestrian", "car", "bicycle", "motorcycle", "van", "truck", "bus")},
    "static person": "pedestrian",
}
"""The classes of MOT16 and VisDrone that are single objects. The others are riders, regions, reflections and so on."""
_REJECTION_REASONS = {"malformed": BAD_BOX, "invalid_box": BAD_BOX, "missing_frame": "past a video's end"}


def read_recordings(source: Source, recordings: list[Recording], cache: Path) -> None:
    """Add the best boxes of each track in `recordings` to `source`, extracting their video frames to `cache`.

    Test-split and unusable recordings are skipped and reported. Raises `InputError` if none remains.
    """
    test_recordings = find_test_recordings(Path(source.name), recordings)
    exclusions = []
    errors = []
    for recording in recordings:
        if recording in test_recordings:
            message = f"{recording.frames} is skipped: it is in a validation or test split. Pass it directly to use it."
            exclusions.append(Exclusion(recording.frames, "test_split", None, message))
            continue
        try:
            exclusions += _read_recording(source, recording, cache)
        except InputError as error:
            errors.append(error)
            exclusions.append(Exclusion(recording.frames, "unreadable", None, str(error)))
    if len(errors) == len(recordings) - len(test_recordings):
        raise InputError(format_truncated_list(errors, max_items=3, separator="\n"))
    _report_exclusions(source, exclusions)


def report_untracked_videos(source: Source, recordings: list[Recording]) -> None:
    """Report the videos and tracks files in the directory of `source` that are not among `recordings`."""
    _report_exclusions(source, list(find_unpaired_files(Path(source.name), recordings)))


def _report_exclusions(source: Source, exclusions: list[Exclusion]) -> None:
    """Record `exclusions` for the JSON report and in the rejections of `source`."""
    record_exclusions(exclusions)
    for exclusion in exclusions:
        source.rejections.add_problem(exclusion.message)
        if exclusion.row_count and exclusion.reason in _REJECTION_REASONS:
            source.rejections.dropped[_REJECTION_REASONS[exclusion.reason]] += exclusion.row_count


def _read_recording(source: Source, recording: Recording, cache: Path) -> list[Exclusion]:
    """Add the best boxes of each track in `recording` to `source`, and return the exclusions for skipped rows.

    Their frames' other boxes become annotations but not candidates. Video frames are extracted to `cache`.
    """
    sequence = VideoSequence(recording)
    tracks = sequence.tracks
    labels = _get_labels(tracks.classes)
    sequence.exclude_malformed_rows()
    context_rows = sequence.rows
    selected_classes = sequence.find_selected_classes()
    if selected_classes:
        labels = {class_id: labels.get(class_id, tracks.classes.names[class_id]) for class_id in selected_classes}
    sequence.select_classes(labels)
    sequence.exclude_invalid_boxes(allow_truncated=True)

    # Excluded boxes give no cut-outs, but they still occlude their neighbors.
    has_area = (sequence.corners[:, 2:] > sequence.corners[:, :2]).all(axis=1)
    frame_groups = sequence.group_by_frame(context_rows[has_area[context_rows]])
    best_rows = _select_best_rows(sequence, frame_groups)
    images = _load_frames(source, sequence, set(tracks.frames[list(best_rows)].tolist()), cache)
    for frame_rows in frame_groups:
        first_row = frame_rows[0]
        frame_number = tracks.frames[first_row]
        image = images.get(int(frame_number))
        if image is None:
            continue
        source.images.append(image)
        for row in frame_rows.tolist():
            label = labels.get(int(tracks.classes.ids[row]))
            annotation = Instance(None, label).with_corners(*sequence.corners[row].tolist())
            image.annotations.append(annotation)
            if row in best_rows and label:
                track_id = int(tracks.ids[row])
                source.add_object(image, annotation, label, None if track_id == UNTRACKED else (label, track_id))
    return sequence.exclusions


def _get_labels(classes: TrackClasses) -> dict[int, str]:
    """Return the label of each class ID that can give cut-outs. Raise `InputError` if the numbering is ambiguous.

    For MOT16 and VisDrone, those are only the classes of single objects.
    """
    if classes.ambiguity:
        raise InputError(classes.ambiguity)
    if classes.numbering in (MOT16, VISDRONE):
        return {key: _BENCHMARK_LABELS[name] for key, name in classes.names.items() if name in _BENCHMARK_LABELS}
    return {key: name for key, name in classes.names.items() if key != UNLABELED}


def _load_frames(source: Source, sequence: VideoSequence, frames: set[int], cache: Path) -> dict[int, SourceImage]:
    """Return the images of `sequence` with the 1-based numbers `frames`, by number, without annotations.

    A video's frames are extracted to `cache`, and those that it lacks are added to the rejections of `source`.
    """
    if sequence.video:
        return save_frames(sequence.video, frames, cache, source.rejections)
    directory = sequence.recording.frames
    name = directory.absolute().parent.name
    files = {frame: sequence.get_frame_file(frame) for frame in frames}
    return {
        frame: SourceImage(f"{name} {file.name}", str(file), sequence.height, sequence.width, [], video=str(directory))
        for frame, file in files.items()
    }


def _select_best_rows(sequence: VideoSequence, frame_groups: list[np.ndarray]) -> set[int]:
    """Return the rows that may give cut-outs: for each track, the best row of each third of its duration.

    Rows are scored by visibility, confidence, size and isolation, and only the best `MAX_TRACKS` tracks of a class are
    kept. `frame_groups` has the rows of each frame; a long sequence is subsampled.
    """
    tracks = sequence.tracks
    visibilities = np.where(tracks.is_occluded, _FLAGGED_VISIBILITY, np.nan_to_num(tracks.visibilities, nan=1))
    scores = np.zeros(len(tracks.frames))
    scores[sequence.rows] = (visibilities**2 * tracks.confidences)[sequence.rows]
    rows_by_track = defaultdict(list)
    for rows in frame_groups[:: len(frame_groups) // _MAX_SCORED_FRAMES + 1]:
        scores[rows] *= _score_boxes(sequence.corners[rows], sequence.height, sequence.width)
        for row in rows[scores[rows] > 0].tolist():
            window = tracks.frames[row] // _UNTRACKED_WINDOW_FRAMES if tracks.ids[row] == UNTRACKED else 0
            rows_by_track[tracks.classes.ids[row], tracks.ids[row], window].append(row)

    tracks_by_class = defaultdict(list)
    for (class_id, _, _), track_rows in rows_by_track.items():
        parts = np.array_split(track_rows, min(FRAMES_PER_TRACK, len(track_rows)))
        tracks_by_class[class_id].append([int(part[scores[part].argmax()]) for part in parts])
    for class_tracks in tracks_by_class.values():
        class_tracks.sort(key=lambda rows: -scores[rows].max())
    return {row for class_tracks in tracks_by_class.values() for rows in class_tracks[:MAX_TRACKS] for row in rows}


def _score_boxes(corners: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return a score, float [N], for each of one frame's boxes, `corners` [N, 4] as xyxy pixels.

    It is sqrt(area), reduced by overlap with other boxes, and tenfold at the border of the `height` x `width` frame.
    """
    box_starts = corners[:, :2]
    box_ends = corners[:, 2:]
    areas = (box_ends - box_starts).prod(axis=1)
    intersection_areas = np.zeros(len(corners))
    for block in iterate_blocks(len(corners)):
        block_starts = box_starts[block, None]
        block_ends = box_ends[block, None]
        starts = np.maximum(block_starts, box_starts)
        ends = np.minimum(block_ends, box_ends)
        sides = ends - starts
        intersection_areas[block] = sides.clip(0).prod(axis=2).sum(axis=1)
    overlap_ratios = (intersection_areas - areas) / areas
    is_clear = ((box_starts > 2) & (box_ends < (width - 2, height - 2))).all(axis=1)
    return np.sqrt(areas) * np.where(is_clear, 1, 0.1) / (1 + 10 * overlap_ratios)
