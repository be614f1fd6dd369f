"""Keypoints for images, from a pose model with a disk cache or from a COCO keypoint results file."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from fcformer.pose import JOINT_COUNT, MEDIAPIPE, RCNN, RESULTS, Pose, get_pose_kind
from fcformer.pose.coco_results import KeypointResults
from fcformer.pose.estimators import BlazePose, Estimator, FunctionEstimator, KeypointRcnn
from fcformer_io.cache import compute_cache_key, open_store
from fcformer_io.console import show_progress
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.fragments import ImageBox
from fcformer_io.images import ImageSource, shrink, to_rgb
from fcformer_io.logs import logger
from fcformer_io.parallel import map_in_threads

CACHE_FILE = "poses-1.sqlite"  # increment the number when the row format or the crop preprocessing changes
_BATCH_SIZE = 256
_MAX_IMAGE_SIDE = 512


class KeypointFinder:
    """Finds the keypoints of images with a pose model, a results file or a user's function.

    Raises `InputError` if `pose` is neither a function, a model name nor an existing file.

    Args:
        pose: "keypoint-rcnn", "mediapipe", a weights file of either, a COCO results `.json` file, or a function.
        device: The device that Keypoint R-CNN runs on.
    """

    def __init__(self, pose: Pose, device: torch.device) -> None:
        self._source: Estimator | KeypointResults
        if callable(pose):
            self._source = FunctionEstimator(pose)
            return
        file = None if pose in (RCNN, MEDIAPIPE) else Path(pose)
        if file and not file.is_file():
            raise InputError(
                f"There is no pose model or file {str(pose)!r}. Set `pose`, or model.pose in a recipe, to {RCNN}, "
                f"{MEDIAPIPE}, a weights file for either, or a .json file of COCO keypoint results."
            )
        kind = get_pose_kind(str(pose))
        if file and kind == RESULTS:
            self._source = KeypointResults(file)
        else:
            self._source = BlazePose(file) if kind == MEDIAPIPE else KeypointRcnn(file, device)

    @property
    def identity(self) -> str:
        """A string that identifies the keypoint source: its type, a space, and a hash of its weights or file.

        For a user's function it is "function ", with no hash.
        """
        return self._source.identity or "function "

    def find(self, images: Sequence[ImageSource]) -> np.ndarray:
        """Return COCO keypoints, float32 [N, 17, 3] of normalized x, y and confidence, with a progress bar."""
        keypoints = np.empty((len(images), JOINT_COUNT, 3), np.float32)
        with show_progress("Finding poses", len(images)) as advance:
            for row, image_keypoints in enumerate(self.iter_keypoints(images)):
                keypoints[row] = image_keypoints
                advance(1)
        return keypoints

    def iter_keypoints(self, images: Iterable[ImageSource]) -> Iterator[np.ndarray]:
        """Yield the COCO keypoints of each of `images`, float32 [17, 3]: normalized x and y, and confidence.

        An unreadable image yields zeros and no error, since the caller reports it when it decodes the pixels.
        Non-finite joints become zeros, and confidences are clipped to 0..1.
        """
        source = self._source
        if isinstance(source, KeypointResults):
            batches: Iterable[np.ndarray] = [_read_stored_keypoints(source, images)]
        else:
            batches = (_estimate_keypoints(source, chunk) for chunk in itertools.batched(images, _BATCH_SIZE))
        for batch in batches:
            batch[~np.isfinite(batch).all(axis=-1)] = 0
            batch[..., 2] = batch[..., 2].clip(0, 1)
            yield from batch


def _read_stored_keypoints(results: KeypointResults, images: Iterable[ImageSource]) -> np.ndarray:
    """Return the keypoints of `images` in `results`, float32 [N, 17, 3], with zeros for a missing image.

    Pose tools omit images in which they detect no person, so missing images only log a warning.

    Raises:
        InputError: More than half are missing, which suggests that the file belongs to other images.
    """
    lookups = [(image, results.find_keypoints(image)) for image in images]
    missing_images = [image for image, keypoints in lookups if keypoints is None]
    if 2 * len(missing_images) > len(lookups):
        raise results.create_missing_error(missing_images, len(lookups))
    if missing_images:
        logger.warning(
            f"{results.file} has no keypoints that fit {format_truncated_list(missing_images, 3)}. "
            "Only the global feature of those images is used."
        )
    rows = [np.zeros((JOINT_COUNT, 3)) if keypoints is None else keypoints for _, keypoints in lookups]
    return np.array(rows, np.float32).reshape(-1, JOINT_COUNT, 3)


def _estimate_keypoints(estimator: Estimator, images: Sequence[ImageSource]) -> np.ndarray:
    """Return the keypoints of `images`, float32 [N, 17, 3], from the cache or else from `estimator`.

    The cache key is a hash of the pixels. Only results for image files are stored, since crops from video would fill
    the disk. An unreadable image gets zeros.
    """

    def prepare_crop(image: ImageSource) -> tuple[bytes, np.ndarray] | None:
        """Return the cache key and RGB pixels of `image`, downscaled if large and cacheable; None if unreadable."""
        try:
            crop = to_rgb(image)
        except InputError:
            return None
        downscale_factor = max(crop.shape[:2]) / _MAX_IMAGE_SIDE
        if estimator.identity and downscale_factor > 1:
            crop = shrink(crop, *(max(1, round(side / downscale_factor)) for side in crop.shape[:2]))
        return compute_cache_key(f"{estimator.identity} {crop.shape}".encode() + crop.tobytes())[:16], crop

    keypoints = np.zeros((len(images), JOINT_COUNT, 3), np.float32)
    prepared = {row: entry for row, entry in enumerate(map_in_threads(prepare_crop, images)) if entry}
    with open_store(CACHE_FILE, table="poses") as cache:
        for row, (key, _) in list(prepared.items()):
            stored = cache.get(key)
            if stored:
                keypoints[row] = np.frombuffer(stored, "<f4").reshape(JOINT_COUNT, 3)
                del prepared[row]
        if prepared:
            keypoints[list(prepared)] = estimator([crop for _, crop in prepared.values()])
        file_rows = [
            row for row in prepared if estimator.identity and isinstance(images[row], str | os.PathLike | ImageBox)
        ]
        cache.put((prepared[row][0], keypoints[row].astype("<f4").tobytes()) for row in file_rows)
    return keypoints
