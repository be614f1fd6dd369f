"""Embed a video's sampled boxes in one pass over its frames, with no disk cache."""

from collections.abc import Iterator

import cv2
import numpy as np

from fcformer.inference.model import Model
from fcformer.linking.appearance import EmbeddedBoxes, limit_feature_size
from fcformer.linking.groups import mark_run_starts
from fcformer.linking.tracklets import TrackedBoxes, compute_sample_weights, select_samples
from fcformer_io.console import show_progress
from fcformer_io.errors import InputError
from fcformer_io.images import compute_scaled_size, resize, shrink
from fcformer_io.video_sequence import VideoSequence, clip_corners

_MAX_CROP_SIDE = 512
_THUMBNAIL_SIDE = 96
_MAX_THUMBNAIL_COUNT = 30_000


def embed_boxes(sequence: VideoSequence, boxes: TrackedBoxes, model: Model) -> tuple[EmbeddedBoxes, dict[int, bytes]]:
    """Embed a sample of the `boxes` of `sequence`. Return them, and a JPEG thumbnail of some by index in `boxes`."""
    indices = select_samples(boxes)
    weights = compute_sample_weights(boxes, indices)
    order = boxes.frames[indices].argsort(kind="stable")
    thumbnails = dict.fromkeys(_select_thumbnails(boxes, indices, weights).tolist(), b"")
    features = np.zeros((len(indices), 1), np.float16)
    start = 0
    with show_progress(f"Embedding {sequence.recording.frames}", len(indices)) as advance:
        crops = _iter_crops(sequence, boxes, indices[order], model.input_size, thumbnails)
        for batch in model.iter_descriptors(crops):
            positions = order[start : start + len(batch.features)]
            batch_features = limit_feature_size(batch.features)
            if not start:
                features = np.zeros((len(indices), batch_features.shape[1]), np.float16)
            features[positions] = batch_features
            if batch.visibilities.shape[1]:  # unlike overlaps of boxes, these see walls and posts
                weights[positions] *= batch.visibilities.mean(axis=1).clip(min=0.1) ** 2
            start += len(positions)
            advance(len(positions))
    return EmbeddedBoxes(indices, features, weights), thumbnails


def _select_thumbnails(boxes: TrackedBoxes, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return those of the box `indices` that have the highest of `weights` in their tracklet and period.

    A period is a second, or longer if that would exceed `_MAX_THUMBNAIL_COUNT`.
    """
    tracklets = boxes.mark_tracklet_starts().cumsum()[indices]
    seconds = boxes.seconds[indices]
    period_seconds = max(1, mark_run_starts(tracklets, seconds // 1).sum() / _MAX_THUMBNAIL_COUNT)
    is_start = mark_run_starts(tracklets, seconds // period_seconds)
    return indices[np.lexsort((-weights, is_start.cumsum()))[is_start]]


def _iter_crops(
    sequence: VideoSequence,
    boxes: TrackedBoxes,
    indices: np.ndarray,
    crop_size: tuple[int, int] | None,
    thumbnails: dict[int, bytes],
) -> Iterator[np.ndarray]:
    """Yield the crops, RGB uint8 [h, w, 3], of the `boxes` at `indices`, which are in frame order.

    A crop is reduced to at most `crop_size`. For each index that is a key of `thumbnails`, a JPEG is stored there.
    """
    numbers, starts = np.unique(boxes.frames[indices], return_index=True)
    indices_by_frame = dict(zip(numbers.tolist(), np.split(indices, starts[1:]), strict=False))
    for number, pixels in sequence.iter_frames(numbers):
        if pixels.shape[:2] != (sequence.height, sequence.width):
            raise InputError(
                f"Frame {number:,} of {sequence.recording.frames} is {pixels.shape[1]} x {pixels.shape[0]}, "
                f"but its first frame is {sequence.width} x {sequence.height}. All frames must have one size."
            )
        frame_indices = indices_by_frame[number]
        corners = clip_corners(boxes.boxes[frame_indices], sequence.height, sequence.width).round().astype(int)
        for index, (left, top, right, bottom) in zip(frame_indices.tolist(), corners.tolist(), strict=True):
            crop = pixels[top:bottom, left:right]
            reduced = shrink(crop, *(crop_size or _fit_size(crop, _MAX_CROP_SIDE)))
            if index in thumbnails:
                thumbnail = resize(reduced, *_fit_size(crop, _THUMBNAIL_SIDE))
                _, jpeg = cv2.imencode(".jpg", thumbnail[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, 80))
                thumbnails[index] = jpeg.tobytes()
            yield reduced


def _fit_size(pixels: np.ndarray, max_side: int) -> tuple[int, int]:
    """Return the height and width of `pixels` [H, W, C], reduced in proportion to at most `max_side`."""
    return compute_scaled_size(pixels.shape, min(1, max_side / max(pixels.shape[:2])))
