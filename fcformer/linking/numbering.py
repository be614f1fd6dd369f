"""Give the identities of all videos their output IDs."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fcformer.linking.cross_video import VideoIdentities, match_identities
from fcformer.linking.link_tracks import Assignment
from fcformer.linking.merging import LABELED_JOIN_SCORE, Clustering
from fcformer.linking.sequence import InputSequence
from fcformer_io.logs import logger
from fcformer_io.reid.names import JUNK_IDENTITY


class AssignedSequence(NamedTuple):
    """A video that was linked by itself."""

    source: InputSequence
    assignment: Assignment
    thumbnails: dict[int, bytes]
    """JPEG files, by index in `source.boxes`."""
    identities_by_class: dict[str, VideoIdentities]
    """What matching across videos needs, by class name. Empty if that is not requested."""


def assign_output_ids(
    sequences: Sequence[AssignedSequence], strictness: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for the K identities of each of `sequences`, their output IDs and their joins to earlier videos.

    The IDs are int64 [K], from 1, and the joins float64 [K]: a score, or NaN. Named identities are joined by name only.
    """
    offsets = np.cumsum([0, *(sequence.assignment.identities.max() + 1 for sequence in sequences)])
    clustering = _match_videos(sequences, offsets, strictness)
    numbers_by_key: dict[Hashable, int] = {}
    for (source, assignment, _, _), offset in zip(sequences, offsets, strict=False):
        numbers = []
        join_scores = []
        name_counts: Counter[tuple[str, str]] = Counter()
        for index, (class_id, name) in enumerate(source.list_identity_labels(assignment.identities), offset):
            key: Hashable = clustering.labels[index]
            join_score = clustering.join_scores[index]
            if name not in ("", JUNK_IDENTITY):
                # Tracks of one name that overlap in time are several identities, and must keep different IDs.
                label = (source.tracks.classes.names[class_id], name)
                name_counts[label] += 1
                key = (label, name_counts[label])
                join_score = LABELED_JOIN_SCORE
            join_scores.append(join_score if key in numbers_by_key else np.nan)
            numbers.append(numbers_by_key.setdefault(key, len(numbers_by_key) + 1))
        yield np.array(numbers), np.array(join_scores)


def _match_videos(sequences: Sequence[AssignedSequence], offsets: np.ndarray, strictness: float) -> Clustering:
    """Cluster the concatenated identities of `sequences` by appearance. Those of sequence i start at `offsets[i]`."""
    labels = np.arange(offsets[-1])
    join_scores = np.full(offsets[-1], np.nan)
    for class_name in dict.fromkeys(name for sequence in sequences for name in sequence.identities_by_class):
        videos = {
            offset: sequence.identities_by_class[class_name]
            for sequence, offset in zip(sequences, offsets, strict=False)
            if class_name in sequence.identities_by_class
        }
        if len(videos) < 2:
            continue
        clustering = match_identities(list(videos.values()), strictness)
        if clustering is None:
            logger.warning(f"Too few tracks of the class {class_name!r} are visible together to match across videos.")
            continue
        indices = np.concatenate([offset + video.identities for offset, video in videos.items()])
        labels[indices] = indices[clustering.labels]
        join_scores[indices] = clustering.join_scores
    return Clustering(labels, join_scores)
