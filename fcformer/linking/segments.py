"""Split one class's tracks into segments that each show one identity, and summarize each segment."""

import numpy as np

from fcformer.linking.appearance import Metric, Samples, find_appearance_changes
from fcformer.linking.groups import mark_run_starts
from fcformer.linking.merging import Segments
from fcformer.linking.motion import fit_endpoints
from fcformer.linking.tracklets import TrackedBoxes

_CHUNK_SIZE = 8192
_TRACKER_EVIDENCE = 0.4
_RELIABLE_TRACKER_EVIDENCE = 3.0
_RELIABLE_JOIN_PENALTY = 0.4
"""A tracker that never loses its targets rarely ends a track by mistake."""
_UNRELIABLE_GAP_INTERVAL_SECONDS = 30.0


def split_tracks(
    boxes: TrackedBoxes, sample_indices: np.ndarray, samples: Samples, metric: Metric | None, track_labels: np.ndarray
) -> tuple[np.ndarray, Segments]:
    """Split the tracks of `boxes` at gaps and at changes of appearance. Without a `metric`, no track is split.

    Args:
        sample_indices: int64 [S], increasing: the index in `boxes` of each of `samples`.
        track_labels: int64 [T]: the known identity of each track, or `UNLABELED`.

    Returns:
        The segment of each box, int64 [N], and the segments.
    """
    is_track_start = mark_run_starts(boxes.tracks)
    is_start = boxes.mark_tracklet_starts() if metric else is_track_start
    if metric:
        tracklets = is_start.cumsum()[sample_indices]
        # Chunks of whole tracklets bound the memory for float32 copies of the features.
        chunk_starts = np.unique(tracklets.searchsorted(tracklets[::_CHUNK_SIZE])).tolist()
        for chunk in map(slice, chunk_starts, [*chunk_starts[1:], None]):
            changes = chunk.start + find_appearance_changes(samples.take(chunk), tracklets[chunk], metric)
            is_start[(sample_indices[changes - 1] + sample_indices[changes] + 1) // 2] = True

    box_segments = is_start.cumsum() - 1
    sample_segments = box_segments[sample_indices]
    reliability = _estimate_reliability(boxes)
    tracker_evidence = _TRACKER_EVIDENCE + _RELIABLE_TRACKER_EVIDENCE * reliability
    return box_segments, Segments(
        *fit_endpoints(boxes, is_start),
        samples,
        sample_segments,
        np.bincount(sample_segments, samples.weights, int(is_start.sum())).astype(float),
        tracker_evidence * ~is_track_start[is_start],
        track_labels[boxes.tracks[is_start]],
        np.sort(boxes.seconds[is_track_start]),
        _RELIABLE_JOIN_PENALTY * reliability if metric else 0,  # joining by motion alone is already strict
    )


def _estimate_reliability(boxes: TrackedBoxes) -> float:
    """Return 1 if no track of `boxes` skips a few frames, and a value that tends to 0 the more often they do.

    A tracker that often loses its targets also confuses them. Annotated or already linked tracks do neither. Long
    gaps are not counted, since they are deliberate re-identifications.
    """
    intervals = np.diff(boxes.seconds)[np.diff(boxes.tracks) == 0]
    if not len(intervals):
        return 1.0
    frame_interval = boxes.frame_interval
    is_short_gap = (intervals > 1.5 * frame_interval) & (intervals <= max(1, 5 * frame_interval))
    gap_rate = is_short_gap.mean() / max(frame_interval, 1e-6)
    return float(np.exp(-_UNRELIABLE_GAP_INTERVAL_SECONDS * gap_rate))
