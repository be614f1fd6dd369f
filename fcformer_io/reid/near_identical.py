"""Group near-identical frames: crops of one identity that a tracker extracted from consecutive video frames.

Pixel similarity alone cannot recover a tracklet, because a brief occlusion changes a crop more than a later
reappearance does. So if an identity's crops are continuous in file name order, gaps in the names' numbers delimit the
tracklets. `benchmarks/near_identical.py` describes how the thresholds were selected.
"""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fcformer_io.console import show_progress
from fcformer_io.errors import InputError
from fcformer_io.fragments import CropPath, ImageBox, parse_image_path
from fcformer_io.images import IMAGES_PER_CHUNK, decode_hashed, resize
from fcformer_io.parallel import map_in_threads, run_in_process
from fcformer_io.reid.crops import Split


class _VideoThresholds(NamedTuple):
    """The minimum frame count and median consecutive similarity for crops to be treated as video."""

    frames: int
    similarity: float


MIN_SIMILARITY = 0.8
"""The threshold for near-identical frames. Almost no cross-camera pair reaches it."""
_VIDEO_THRESHOLDS = _VideoThresholds(frames=20, similarity=0.63)
_STRIDED_VIDEO_THRESHOLDS = _VideoThresholds(frames=8, similarity=0.4)
"""Lower thresholds for names with a constant stride, such as 5, 10, 15, which is itself evidence of video."""
_CUT_SIMILARITY = 0.35
"""A tracklet ends where no pair from the `_CUT_WINDOW` frames on either side reaches this similarity."""
_CUT_WINDOW = 4
_GAP_FRAMES = 20
_GAP_STEPS = 4
"""A tracklet ends at a gap in the frame numbers above both `_GAP_FRAMES` and this multiple of the median step."""
_MIN_DUPLICATE_FRACTION = 0.8
_NO_TRACKLET = -1
_HEIGHT = 32
_WIDTH = 16
_UPPER_BODY_HEIGHT = 20
"""The number of top rows that are compared. The legs are excluded because they move between frames."""
_MAX_SHIFT_Y = 1
_MAX_SHIFT_X = 2
"""The maximum misalignment of two boxes, in thumbnail pixels."""
_BLOCK_SIZE = 512
_CONTINUITY_BLOCK_SIZE = 64
_MIN_CROPS_FOR_PROCESSES = 4000
"""Decoding and comparing small crops holds the GIL, but worker processes have a startup cost."""


class _ChunkScan(NamedTuple):
    """The decoding errors, pixel hashes and near-identical groups of a chunk of crops, by index in the chunk."""

    errors: dict[int, InputError]
    hashes: np.ndarray
    groups: list[np.ndarray]


class FrameScan(NamedTuple):
    """The result of `scan_frames` for the N crops of a split: unreadable files, near-identical groups and hashes."""

    unreadable: dict[CropPath, InputError]
    groups: list[np.ndarray]
    """The rows, int [n], of each group of two or more near-identical frames."""
    tracks: np.ndarray
    """str [N]: each crop's track. The crops of a group of near-identical frames share a generated one."""
    hashes: np.ndarray
    """int64 [N]: a hash of each crop's pixels."""


def scan_frames(split: Split, group: bool = True) -> FrameScan:
    """Decode and hash each crop of `split`, in parallel. An unreadable crop is listed in the result, not raised.

    If `group`, also find near-identical video frames within each identity that lacks track labels.
    """
    is_compared = np.isin(split.ids, split.ids[split.tracks == ""]) & group

    def scan(rows: np.ndarray) -> tuple[np.ndarray, _ChunkScan]:
        paths = [parse_image_path(split.paths[row]) for row in rows.tolist()]
        crops = paths, split.ids[rows], is_compared[rows], split.tracks[rows]
        return rows, _scan_chunk(*crops) if len(split) < _MIN_CROPS_FOR_PROCESSES else run_in_process(
            _scan_chunk, *crops
        )

    unreadable: dict[CropPath, InputError] = {}
    groups: list[np.ndarray] = []
    tracks = split.tracks.astype(object)
    hashes = np.zeros(len(split), np.int64)
    with show_progress("Checking images", len(split)) as advance:
        for rows, result in map_in_threads(scan, _iterate_chunks(split.ids, is_compared)):
            unreadable |= {split.paths[rows[index]]: error for index, error in result.errors.items()}
            hashes[rows] = result.hashes
            for indices in result.groups:
                tracks[rows[indices]] = f"/frames {len(groups)}"
                groups.append(rows[indices])
            advance(len(rows))
    return FrameScan(unreadable, groups, tracks.astype(str), hashes)


def _iterate_chunks(identities: np.ndarray, is_compared: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the indices of N crops in chunks of about 32, sorted by `identities`, str [N].

    The crops of an identity for which `is_compared`, bool [N], is true stay in one chunk, however many they are.
    """
    order = np.argsort(identities, kind="stable")
    sorted_identities = identities[order]
    start = 0
    while start < len(order):
        end = min(start + IMAGES_PER_CHUNK, len(order))
        if is_compared[order[end - 1]]:
            end = int(sorted_identities.searchsorted(sorted_identities[end - 1], "right"))
        yield order[start:end]
        start = end


def _scan_chunk(
    paths: list[str | ImageBox], identities: np.ndarray, is_compared: np.ndarray, tracks: np.ndarray
) -> _ChunkScan:
    """Decode and hash the n crops at `paths`, and group the near-identical frames within each identity.

    `identities` and `tracks` are str [n]. Only crops where `is_compared`, bool [n], is true are grouped.
    """
    result = _ChunkScan({}, np.zeros(len(paths), np.int64), [])
    thumbnails = np.zeros((len(paths), _HEIGHT, _WIDTH, 3), np.uint8)
    readable = defaultdict(list)
    for index, crop in enumerate(decode_hashed(paths, _HEIGHT, _WIDTH)):
        if isinstance(crop, InputError):
            result.errors[index] = crop
        else:
            result.hashes[index] = crop.hash
            if is_compared[index]:
                thumbnails[index] = create_thumbnail(crop.pixels)
                readable[identities[index]].append(index)
    for indices in map(np.array, readable.values()):
        if len(indices) > 1:
            names = [str(paths[index]).rpartition(os.sep)[2] for index in indices.tolist()]
            labels = group_frames(thumbnails[indices], tracks[indices], names)
            groups = (indices[labels == label] for label in np.flatnonzero(np.bincount(labels) > 1))
            result.groups.extend(members for members in groups if (tracks[members] == "").any())
    return result


def create_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Resize `pixels`, uint8 [H, W, 3], to uint8 [32, 16, 3]."""
    return resize(pixels, _HEIGHT, _WIDTH)


def group_frames(thumbnails: np.ndarray, tracks: np.ndarray, names: Sequence[str] = ()) -> np.ndarray:
    """Return int [n]: the connected components of crops that are near-identical or share a known track.

    Args:
        thumbnails: uint8 [n, 32, 16, 3], of one identity.
        tracks: str [n], empty where unknown.
        names: The file names. If specified, each inferred tracklet is also joined, regardless of similarity.
    """
    _, first_indices, track_indices = np.unique(tracks, return_index=True, return_inverse=True)
    labels = np.where(tracks == "", np.arange(len(tracks)), first_indices[track_indices])
    tracklets = _infer_tracklets(thumbnails, {row: name for row, name in enumerate(names) if not tracks[row]})
    is_in_tracklet = tracklets != _NO_TRACKLET
    labels[is_in_tracklet] = tracklets[is_in_tracklet]
    duplicates = np.arange(len(labels))
    blocks = [slice(start, start + _BLOCK_SIZE) for start in range(0, len(labels), _BLOCK_SIZE)]
    # Adjacent blocks come first: once a long track is connected, its distant block pairs can be skipped.
    for gap in range(len(blocks)):
        for row_block, column_block in zip(blocks, blocks[gap:], strict=False):
            if (labels[row_block] == labels[row_block][0]).all() and (
                labels[column_block] == labels[row_block][0]
            ).all():
                continue
            row_thumbnails = thumbnails[row_block]
            is_similar = (
                compute_similarities(row_thumbnails, thumbnails[column_block] if gap else row_thumbnails)
                >= MIN_SIMILARITY
            )
            pairs = np.argwhere(is_similar & (labels[row_block, None] != labels[column_block])) + np.array(
                [row_block.start, column_block.start]
            )
            is_between_tracklets = is_in_tracklet[pairs].all(axis=1)
            duplicates[pairs[is_between_tracklets]] = pairs[is_between_tracklets, ::-1]
            labels = _merge_labels(labels, *labels[pairs[~is_between_tracklets].T])
    if not is_in_tracklet.any():
        return labels
    is_repeated = _find_repeated_tracklets(tracklets, duplicates)
    return _merge_labels(labels, labels[is_repeated], labels[duplicates[is_repeated]])


def _find_repeated_tracklets(tracklets: np.ndarray, duplicates: np.ndarray) -> np.ndarray:
    """Return bool [n]: whether a crop is in a tracklet of which 80% of the frames have a near-duplicate in another.

    Two passes before a fixed camera match in a few frames. Only a tracklet that was saved twice matches in most.

    Args:
        tracklets: int [n]: each crop's tracklet ID.
        duplicates: int [n]: the index of a near-identical frame in another tracklet, or else the crop's own.
    """
    _, tracklet_indices, lengths = np.unique(tracklets, return_inverse=True, return_counts=True)
    duplicate_fractions = np.bincount(tracklet_indices, duplicates != np.arange(len(duplicates))) / lengths
    return duplicate_fractions[tracklet_indices] >= _MIN_DUPLICATE_FRACTION


def _infer_tracklets(thumbnails: np.ndarray, names: dict[int, str]) -> np.ndarray:
    """Divide one identity's crops into runs of consecutive video frames, from their file names and similarity.

    `thumbnails` is uint8 [n, 32, 16, 3], and `names` has the file name of each crop to consider, by index. Return int
    [n]: the index of the first frame of each crop's run, or -1. All are -1 if the crops do not look like video.
    """
    tracklets = np.full(len(thumbnails), _NO_TRACKLET)
    if len(names) < _STRIDED_VIDEO_THRESHOLDS.frames:
        return tracklets
    parts = {row: _split_name(name) for row, name in names.items()}
    order = np.array(sorted(parts, key=parts.__getitem__))
    steps = _compute_frame_steps([parts[row] for row in order.tolist()])
    median_step = np.median(steps[np.isfinite(steps)])
    thresholds = (
        _STRIDED_VIDEO_THRESHOLDS if median_step > 1 and np.mean(steps == median_step) >= 0.5 else _VIDEO_THRESHOLDS
    )
    if len(order) < thresholds.frames:
        return tracklets
    next_similarities, window_similarities = _compute_continuity(thumbnails, order)
    if np.median(next_similarities) < thresholds.similarity:
        return tracklets
    min_similarities = np.where(steps > max(_GAP_FRAMES, _GAP_STEPS * median_step), MIN_SIMILARITY, _CUT_SIMILARITY)
    for rows in np.split(order, np.flatnonzero(window_similarities < min_similarities) + 1):
        if len(rows) > 1:
            tracklets[rows] = rows[0]
    return tracklets


def _split_name(name: str) -> list[tuple[int, str]]:
    """Split `name` into numbers and text, as a natural sort key: `9.jpg` precedes `10.jpg`."""
    return [(int(digits or -1), text) for digits, text in re.findall(r"(\d+)|(\D+)", name)]


def _compute_frame_steps(names: list[list[tuple[int, str]]]) -> np.ndarray:
    """Return float [n - 1]: the frame number differences between n sorted file `names`, split by `_split_name`.

    The frame number is the name part that most often differs first. A difference in an earlier part, such as the
    camera, gives infinity.
    """
    part_indices, steps = np.array(list(itertools.starmap(_find_first_difference, itertools.pairwise(names))), float).T
    frame_part_index = np.bincount(part_indices.astype(int)).argmax()
    return np.select([part_indices < frame_part_index, part_indices == frame_part_index], [np.inf, steps], 0)


def _find_first_difference(name: list[tuple[int, str]], next_name: list[tuple[int, str]]) -> tuple[int, int]:
    """Return the index of the first differing part of two file names, and the difference of the numbers there.

    Each name is a list of (number, text) parts. If none differs, return (`len(name)`, 0).
    """
    for index, (part, next_part) in enumerate(zip(name, next_name, strict=False)):
        if part != next_part:
            return index, next_part[0] - part[0]
    return len(name), 0


def _compute_continuity(thumbnails: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Measure how similar the `thumbnails`, uint8 [N, 32, 16, 3], are across each boundary in `order`, int [n].

    Return two float [n - 1] in [-1, 1]: the similarity of the two adjacent frames, and the maximum between the four
    frames before the boundary and the four after it.
    """
    next_similarities = []
    window_similarities = []
    for start in range(1, len(order), _CONTINUITY_BLOCK_SIZE):
        block_start = max(start - _CUT_WINDOW, 0)
        block_rows = order[block_start : start + _CONTINUITY_BLOCK_SIZE + _CUT_WINDOW]
        block = thumbnails[block_rows]
        block_similarities = compute_similarities(block, block)
        for cut in range(start - block_start, min(start + _CONTINUITY_BLOCK_SIZE, len(order)) - block_start):
            next_similarities.append(block_similarities[cut - 1, cut])
            window_similarities.append(
                block_similarities[max(cut - _CUT_WINDOW, 0) : cut, cut : cut + _CUT_WINDOW].max()
            )
    return np.array(next_similarities), np.array(window_similarities)


def _merge_labels(labels: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the cluster `labels`, int [n] in [0, n), renumbered after uniting each `sources[i]` with `targets[i]`.

    `sources` and `targets` are cluster labels, int [m].
    """
    if not len(sources):
        return labels
    # scipy is slow to import, and most users of this package never group frames.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(len(labels), len(labels)))
    _, components = connected_components(edges, directed=False)
    return components[labels]


def compute_similarities(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return float32 [n, m] in [-1, 1]: the maximum normalized cross-correlation over small shifts.

    `first` and `second` are uint8 thumbnails, [n, 32, 16, 3] and [m, 32, 16, 3].
    """
    first_detail = _extract_detail(first)
    shifted = _stack_shifts(first_detail if second is first else _extract_detail(second))
    first_detail = first_detail.reshape(len(first), -1)
    # Each norm is computed over the overlapping region only.
    first_norms = np.sqrt(_get_overlap_masks() @ np.square(first_detail).T).clip(min=1)
    second_norms = np.sqrt(np.einsum("smd,smd->sm", shifted, shifted)).clip(min=1)
    return (shifted @ first_detail.T / second_norms[:, :, None] / first_norms[:, None]).max(axis=0).T


def _extract_detail(thumbnails: np.ndarray) -> np.ndarray:
    """Return float32 [n, 20, 16, 3]: a difference of Gaussians of the top rows of `thumbnails`.

    It removes clothing colors, which all crops of an identity share, and keeps pose and background.
    """
    pixels = thumbnails.astype(np.float32)
    detail = np.stack([cv2.GaussianBlur(image, (0, 0), 0.7) - cv2.GaussianBlur(image, (0, 0), 2) for image in pixels])
    detail = detail[:, :_UPPER_BODY_HEIGHT]
    # The square root keeps the silhouette, which is similar in every tracklet, from dominating weaker edges.
    return np.copysign(np.sqrt(np.abs(detail)), detail)


def _stack_shifts(detail: np.ndarray) -> np.ndarray:
    """Return all zero-padded shifts of `detail`, [n, H, W, 3], as float32 [shifts, n, H * W * 3]."""
    count, height, width, channel_count = detail.shape
    padded = np.zeros((count, height + 2 * _MAX_SHIFT_Y, width + 2 * _MAX_SHIFT_X, channel_count), np.float32)
    padded[:, _MAX_SHIFT_Y:-_MAX_SHIFT_Y, _MAX_SHIFT_X:-_MAX_SHIFT_X] = detail
    return sliding_window_view(padded, detail.shape).reshape(-1, count, detail[0].size)


@cache
def _get_overlap_masks() -> np.ndarray:
    """Return float32 [15, 20 * 16 * 3]: for each shift of a thumbnail's top rows, 1 at its pixels and 0 in padding."""
    return _stack_shifts(np.ones((1, _UPPER_BODY_HEIGHT, _WIDTH, 3), np.float32))[:, 0]
