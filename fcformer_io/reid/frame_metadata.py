"""The frame metadata of video crops, and the identity pairs that it proves to be negatives."""

from typing import NamedTuple

import numpy as np

MIN_MATCH_GAP_SECONDS = 2.0
"""Two crops of one sequence that are closer in time are near-duplicates, and do not count as a match."""
MAX_OCCLUSION_RATIO = 0.5
"""A crop with a higher occlusion ratio can be a query, but is excluded from training and from the gallery."""


class FrameMetadata(NamedTuple):
    """The position of a crop in its video, and its occlusion. The defaults are those of a crop not from video."""

    frame: int = 0
    """The frame number in its sequence, from 1."""
    seconds: float = 0.0
    """The time since the start of its sequence."""
    occlusion_ratio: float = 0.0
    """The fraction of the box that is occluded in the source video, in [0, 1]."""
    is_named: bool = True
    """Whether the identity is a true label instead of a track ID, which changes when a person reappears."""


NO_FRAME_METADATA = FrameMetadata()
FRAME_METADATA_DTYPE = np.dtype(
    [("frame", np.int64), ("seconds", np.float64), ("occlusion_ratio", np.float32), ("is_named", bool)]
)
"""The structured dtype with the fields of `FrameMetadata`."""


def create_default_metadata(count: int) -> np.ndarray:
    """Return a read-only `FRAME_METADATA_DTYPE` [count] with the metadata of crops that are not from video."""
    return np.broadcast_to(np.array(NO_FRAME_METADATA, FRAME_METADATA_DTYPE), count)


class NegativePairs:
    """The pairs among P identities that are certainly different individuals.

    Two track IDs may be one individual, so a pair counts only if it shares a frame, or if both are true labels.

    Args:
        identities: int [N] in [0, P): the identity index of each crop.
        sequences: int [N]: the video index of each crop.
        metadata: `FRAME_METADATA_DTYPE` [N].
    """

    def __init__(self, identities: np.ndarray, sequences: np.ndarray, metadata: np.ndarray) -> None:
        from scipy.sparse import coo_array  # slow to import

        identity_count = int(identities.max(initial=-1)) + 1
        self.is_named = np.ones(identity_count, bool)
        """bool [P]: whether each identity is a true label instead of a track ID."""
        is_track = ~metadata["is_named"]
        track_identities = identities[is_track]
        self.is_named[track_identities] = False
        video_rows = np.flatnonzero(metadata["frame"])
        frame_numbers = metadata["frame"][video_rows]
        frame_keys = (sequences[video_rows].astype(np.int64) << 32) + frame_numbers
        _, frame_indices = np.unique(frame_keys, return_inverse=True)
        presence = coo_array(
            (np.ones(len(video_rows), bool), (identities[video_rows], frame_indices)),
            shape=(identity_count, len(video_rows)),
        ).tocsr()
        self.cooccurrence = (presence @ presence.T).tocsr()
        """Sparse bool [P, P]: whether two identities share a frame."""

    def get_negative_mask(self, identities: np.ndarray) -> np.ndarray:
        """Return bool [n, P]: whether each of `identities`, int [n], certainly differs from each of all P."""
        negative_mask = self.cooccurrence[identities].toarray() | (self.is_named[identities, None] & self.is_named)
        negative_mask[np.arange(len(identities)), identities] = False
        return negative_mask
