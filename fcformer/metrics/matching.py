"""The matching rule: which gallery crops are a query's positives, which are its negatives, and which are neither.

Crops from cameras and from video have the same interface, so its consumers need not know which they have.
"""

import os
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from fcformer_io.errors import InputError
from fcformer_io.reid import normalize_identity
from fcformer_io.reid.frame_metadata import MIN_MATCH_GAP_SECONDS, NegativePairs, create_default_metadata

type LabelColumn = Sequence[Any] | np.ndarray
"""N strings or numbers. "", None and NaN mean unknown."""
_UNKNOWN = -1
_QUERIES_PER_SCAN = 64


class LabeledCrops(Protocol):
    """The label columns of a set of crops, as on a `Split` or a `Labelled`."""

    @property
    def ids(self) -> LabelColumn: ...
    @property
    def cameras(self) -> LabelColumn | None: ...
    @property
    def tracks(self) -> LabelColumn | None: ...
    @property
    def paths(self) -> LabelColumn | None: ...
    @property
    def frame_metadata(self) -> np.ndarray | None: ...


class Pairs(NamedTuple):
    """The P query-gallery pairs that have the same identity, ordered by query."""

    rows: np.ndarray
    """int [P]: the query's index, relative to the start of the query slice."""
    columns: np.ndarray
    """int [P]: the gallery index."""
    is_match: np.ndarray
    """bool [P]. False for an excluded pair: the same file, camera or track or, on video, too close in time."""


class Matching:
    """Decides from the labels of `query` and `gallery` which pairs are positives, negatives or ignored in scoring.

    A positive has the query's identity, and is not from its file, camera or track or, on video, from a frame that is
    close in time. A negative is known to have another identity. On video, an unlabeled track that never shares a frame
    with the query's may be the same person, so the pair is ambiguous and ignored.

    Attributes:
        shape: The numbers of queries and gallery crops, (Q, G).
        cameras: Integer codes of the cameras of the queries, [Q], and of the gallery, [G]; -1 if unknown.
        has_one_camera: Whether all crops are from the same known camera.
        has_ambiguous_pairs: Whether some identities are unlabeled tracks, two of which may be one person.
    """

    def __init__(self, query: LabeledCrops, gallery: LabeledCrops) -> None:
        self.shape = len(query.ids), len(gallery.ids)
        ids = _encode_labels(query, gallery, "ids", normalize_label)
        self.query_identities = ids[0]
        """int [Q]: each query's identity code."""
        self.cameras = _encode_labels(query, gallery, "cameras", normalize_label)
        self._tracks = _encode_labels(query, gallery, "tracks", normalize_label)
        self._files = _encode_labels(query, gallery, "paths", lambda path: os.path.normpath(str(path)) if path else "")
        cameras = np.unique(np.concatenate(self.cameras))
        self.has_one_camera = len(cameras) == 1 and int(cameras[0]) != _UNKNOWN
        self._gallery_order = np.argsort(ids[1], kind="stable")
        sorted_ids = ids[1][self._gallery_order]
        self._starts = np.searchsorted(sorted_ids, ids[0], "left")
        ends = np.searchsorted(sorted_ids, ids[0], "right")
        self._counts = np.where(ids[0] == _UNKNOWN, 0, ends - self._starts)
        self._frame_metadata = [_get_frame_metadata(query), _get_frame_metadata(gallery)]
        self._has_frames = any(split["frame"].any() for split in self._frame_metadata)
        self._identities = [split - _UNKNOWN for split in ids]
        self.has_ambiguous_pairs = self._has_frames and not all(
            split["is_named"].all() for split in self._frame_metadata
        )

    @property
    def occlusion_ratios(self) -> np.ndarray:
        """float [Q] in [0, 1]: the fraction of each query's box that is occluded in its video; NaN if not video."""
        return np.where(self._frame_metadata[0]["frame"] > 0, self._frame_metadata[0]["occlusion_ratio"], np.nan)

    @property
    def counts_same_camera(self) -> bool:
        """Whether same-camera matches count as correct: with video, a single camera or unknown cameras."""
        return self.same_camera_reason is not None

    @property
    def same_camera_reason(self) -> str | None:
        """A sentence that says why same-camera matches count as correct, for a warning; None if they do not."""
        if self._has_frames:
            return "The crops are from video tracks"
        if self.has_one_camera:
            return "Every crop is from one camera"
        has_unknown_cameras = any((split == _UNKNOWN).any() for split in self.cameras)
        return "The cameras of some or all crops are unknown" if has_unknown_cameras else None

    @property
    def no_match_message(self) -> str:
        """The error message, with advice, for the case that no query has a correct match in the gallery."""
        if self._has_frames:
            return (
                f"No query can be scored. On video, a person must be seen again at least {MIN_MATCH_GAP_SECONDS:g} "
                "seconds later, and must share a frame with someone else. Use a longer video, or one with more people."
            )
        return (
            "No query's person appears in the gallery from another camera, track or file, and matches from the query's "
            "own do not count. Check that queries and gallery use the same identity labels, and check cameras and "
            "tracks."
        )

    @cached_property
    def has_near_duplicates(self) -> bool:
        """Whether the gallery has a crop of any query's identity from the same video, close to it in time."""
        starts = range(0, self.shape[0], _QUERIES_PER_SCAN)
        return any(len(self.find_near_duplicates(slice(start, start + _QUERIES_PER_SCAN))[0]) for start in starts)

    def get_positive_mask(self, query_slice: slice) -> np.ndarray:
        """Return bool [n, G]: which gallery crops are correct matches for the n queries in `query_slice`."""
        rows, columns, is_match = self.find_pairs(query_slice)
        positive_mask = np.zeros((len(self._counts[query_slice]), self.shape[1]), bool)
        positive_mask[rows, columns] = is_match
        return positive_mask

    def get_negative_mask(self, query_slice: slice) -> np.ndarray:
        """Return bool [n, G]: which gallery crops are known to be another identity than each of `query_slice`."""
        negative_mask = np.ones((len(self._counts[query_slice]), self.shape[1]), bool)
        negative_mask[self._find_same_identity(query_slice)] = False
        self.fill_ambiguous(negative_mask, query_slice, False)
        return negative_mask

    def count_negatives(self, query_slice: slice) -> np.ndarray:
        """Return int [n]: for each query in `query_slice`, how many gallery crops are known to be someone else."""
        counts = self.shape[1] - self._counts[query_slice]
        if not self.has_ambiguous_pairs:
            return counts
        is_ambiguous, identity_rows = self._find_ambiguous_identities(query_slice)
        crop_counts = np.bincount(self._identities[1], minlength=is_ambiguous.shape[1])
        return counts - (is_ambiguous @ crop_counts)[identity_rows]

    def fill_ambiguous(self, block: np.ndarray, query_slice: slice, value: float) -> None:
        """Set `block`, [n, G] for the queries in `query_slice`, to `value` at each ambiguous pair, in place.

        A pair is ambiguous if it is of two different video tracks that may show the same person.
        """
        if self.has_ambiguous_pairs:
            is_ambiguous, identity_rows = self._find_ambiguous_identities(query_slice)
            block[is_ambiguous[:, self._identities[1]][identity_rows]] = value

    def find_pairs(self, query_slice: slice) -> Pairs:
        """Return the (query, gallery) index pairs of equal identity for `query_slice`, and which are valid matches.

        A pair from one file, track or camera is not valid, unless all crops are from one camera. On video, a pair is
        not valid if it is close in time, or if its query has no negatives.
        """
        rows, columns = self._find_same_identity(query_slice)

        def compare_codes(codes: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
            """Return two masks over the pairs: their labels in `codes` are known and equal; known and different."""
            query_codes = codes[0][query_slice][rows]
            gallery_codes = codes[1][columns]
            is_known = (query_codes != _UNKNOWN) & (gallery_codes != _UNKNOWN)
            return is_known & (query_codes == gallery_codes), is_known & (query_codes != gallery_codes)

        same_camera, other_camera = compare_codes(self.cameras)
        # Track IDs are local to a camera, so equal IDs from different cameras are different tracks.
        is_excluded = compare_codes(self._files)[0] | (compare_codes(self._tracks)[0] & ~other_camera)
        if not self.has_one_camera:
            is_excluded |= same_camera
        if self._has_frames:
            is_video_pair = (self._frame_metadata[0]["frame"][query_slice][rows] > 0) & (
                self._frame_metadata[1]["frame"][columns] > 0
            )
            is_excluded = np.where(is_video_pair, self._is_close_in_time(query_slice, rows, columns), is_excluded)
            # A query with no negatives would score 100% with any model, so skip it.
            is_excluded |= (self.count_negatives(query_slice) == 0)[rows]
        return Pairs(rows, columns, ~is_excluded)

    def find_near_duplicates(self, query_slice: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows and columns, int [P], of the same-identity pairs that are close in time in one video.

        Rows index the queries in `query_slice`, and columns the gallery. Both are empty without video.
        """
        if not self._has_frames:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        rows, columns = self._find_same_identity(query_slice)
        is_close = self._is_close_in_time(query_slice, rows, columns)
        return rows[is_close], columns[is_close]

    def _find_same_identity(self, query_slice: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return all same-identity pairs as two int [P] arrays: indices within `query_slice`, and gallery indices."""
        counts = self._counts[query_slice]
        rows = np.repeat(np.arange(len(counts)), counts)
        offsets = self._starts[query_slice] - counts.cumsum() + counts
        return rows, self._gallery_order[np.arange(len(rows)) + offsets[rows]]

    def _is_close_in_time(self, query_slice: slice, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return bool [P]: which pairs are from one video and under `MIN_MATCH_GAP_SECONDS` apart.

        `rows` index the queries in `query_slice`, and `columns` the gallery.
        """
        query = self._frame_metadata[0][query_slice][rows]
        gallery = self._frame_metadata[1][columns]
        is_same_video = (query["frame"] > 0) & (self.cameras[0][query_slice][rows] == self.cameras[1][columns])
        # Rounded, so that floating-point error cannot put an exact gap under the threshold.
        return is_same_video & (np.abs(query["seconds"] - gallery["seconds"]).round(6) < MIN_MATCH_GAP_SECONDS)

    @cached_property
    def _known_negatives(self) -> NegativePairs:
        """The pairs of identities that are certainly different people: seen in one frame, or both labeled."""
        return NegativePairs(*map(np.concatenate, (self._identities, self.cameras, self._frame_metadata)))

    def _find_ambiguous_identities(self, query_slice: slice) -> tuple[np.ndarray, np.ndarray]:
        """Find the other track IDs that may show the same person as each of the n queries in `query_slice`.

        Returns a mask, bool [distinct query identities, all identities], and each query's row in it, int [n].
        """
        identities, identity_rows = np.unique(self._identities[0][query_slice], return_inverse=True)
        is_known = self._known_negatives.get_negative_mask(identities)
        is_known[np.arange(len(identities)), identities] = True
        return ~is_known, identity_rows


def normalize_label(label: object) -> str:
    """Return `label` as a canonical string, the same for 2, 2.0, "0002" and b"2", or "" if it is unknown."""
    if isinstance(label, float | np.floating):
        label = None if np.isnan(label) else int(label) if float(label).is_integer() else label
    return "" if label is None else normalize_identity(os.fsdecode(label) if isinstance(label, bytes) else label)


def normalize_labels(labels: LabelColumn, key: Callable[[Any], str] = normalize_label) -> list[str]:
    """Apply `key` to each of `labels`, a sequence, array or tensor. The default maps 2 and "0002" to one string."""
    return list(map(cache(key), labels.tolist() if hasattr(labels, "tolist") else labels))


def _get_frame_metadata(split: LabeledCrops) -> np.ndarray:
    """Return each crop's frame number, time and occlusion as a structured array [N]; defaults if not from video."""
    return create_default_metadata(len(split.ids)) if split.frame_metadata is None else split.frame_metadata


def _encode_labels(
    query: LabeledCrops, gallery: LabeledCrops, field: str, key: Callable[[Any], str]
) -> list[np.ndarray]:
    """Return integer codes, [Q] and [G], for the label attribute `field` (such as "ids") of `query` and `gallery`.

    Labels get one code if `key` maps them to one string. An unknown label, or an absent column, is -1. Raises
    `InputError` if a column's length differs from that of `ids`.
    """
    code_by_key = {"": _UNKNOWN}
    split_codes = []
    for split in (query, gallery):
        labels = getattr(split, field)
        if labels is None:
            split_codes.append(np.full(len(split.ids), _UNKNOWN))
            continue
        if len(labels) != len(split.ids):
            raise InputError(f"There are {len(split.ids):,} ids and {len(labels):,} {field}. Pass one per crop.")
        keys = normalize_labels(labels, key)
        split_codes.append(
            np.fromiter((code_by_key.setdefault(text, len(code_by_key)) for text in keys), np.int64, len(keys))
        )
    return split_codes
