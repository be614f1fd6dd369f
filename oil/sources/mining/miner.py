"""The `mine` input of a build: batched, cached detection on images and video frames."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import msgspec
import numpy as np

from fcformer_io.annotations.instance import Instance, encode_raw
from fcformer_io.cache import Store, compute_cache_key, get_file_version, open_store
from fcformer_io.console import format_duration, show_progress
from fcformer_io.directories import walk_files
from fcformer_io.errors import InputError, format_truncated_list, suggest_choice
from fcformer_io.filenames import IMAGE_SUFFIXES
from fcformer_io.fragments import ImageBox, get_source_file
from fcformer_io.images import compute_scaled_size, read_rgb, resize
from fcformer_io.logs import logger
from fcformer_io.parallel import map_in_threads
from fcformer_io.reid.split_roles import find_enclosing_split
from fcformer_io.video import Video, is_video
from oil.candidates import Rejection, SourceImage
from oil.masks import encode_mask
from oil.region import compute_bounding_box
from oil.source import Source
from oil.sources.crops import is_reid_dataset, list_shuffled_training_images, read_crops, to_source_image
from oil.sources.frames import save_frames
from oil.sources.mining.detector import Detection, Detector

DETECTORS = ("torchvision", "detectron2", "detr")
SECONDS_BETWEEN_FRAMES = 2
MAX_FRAMES = 200
"""The limit per video. A longer video is sampled at a larger interval."""
MAX_UPSCALE_FACTOR = 3
"""Upscales a 64 x 128 crop to 192 x 384, at which a person has a size typical of COCO images."""
_SIZE_DIVISOR = 32  # torchvision and detectron2 pad a batch to a multiple of this
_BATCH_PIXELS = {"cpu": 600_000, "gpu": 6_000_000}
_ROI_PIXELS = 140_000  # the RoI heads take as much memory as this many pixels, at any image size
_MAX_PENDING_BATCHES = 8
_SECONDS_BEFORE_ESTIMATE = 10
_DUPLICATE_OVERLAP_RATIO = 0.7
"""A mask is a duplicate if higher-scoring masks of its class cover this fraction of it."""
_MIN_FRAME_COUNT_RATIO = 0.9
"""A video with less than this fraction of its declared frame count is reported as truncated."""
_CACHE_FILE = "detections-2.sqlite"  # increment when the row format or the preprocessing changes


@dataclass(frozen=True, kw_only=True)
class Mining:
    """Settings of the detector and the segmenter that `build` runs on unlabeled images and on boxes.

    Attributes:
        detector: The library that runs Mask R-CNN; or "detr", whose boxes are passed to the segmenter.
        model: For detectron2, a model-zoo name or a YAML config. For DETR, a Hugging Face Hub name or a directory.
        segmenter: The Hub name or directory of a SAM 2 model.
        weights: The detector's checkpoint. By default the published COCO weights, downloaded on first use.
        labels: The model's class names in order, without the background, if they are not COCO's.
        device: By default the first available of CUDA, MPS and the CPU.
        batch_size: Images per batch. By default it depends on the image size and the device.
        limit: The maximum number of images per directory or video. A directory's sample for a larger limit includes
            that for a smaller one.
    """

    detector: Literal["torchvision", "detectron2", "detr"] = "torchvision"
    model: str | None = None
    segmenter: str = "facebook/sam2.1-hiera-tiny"
    weights: str | os.PathLike[str] | None = None
    labels: Sequence[str] = ()
    device: str | None = None
    batch_size: int | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        if self.detector not in DETECTORS:
            raise InputError(f"There is no detector {self.detector!r}. {suggest_choice(self.detector, DETECTORS)}")
        if self.model and self.detector == "torchvision":
            raise InputError(
                '`model` requires `detector="detectron2"` or `detector="detr"`. '
                "torchvision's architecture is inferred from `weights`."
            )
        if self.detector == "detr" and (self.weights or self.labels):
            raise InputError('`weights` and `labels` do not apply to `detector="detr"`, which reads both from `model`.')
        if self.weights is not None and not Path(self.weights).is_file():
            raise InputError(f"There is no file {self.weights}. Set `weights` to a Mask R-CNN checkpoint.")
        for name, value in (("batch_size", self.batch_size), ("limit", self.limit)):
            if value is not None and value < 1:
                raise InputError(f"`{name}` must be at least 1, but is {value}.")


class _ImageDetections(msgspec.Struct):
    """The cached detections of one upright image. Each `category_id` is the detector's class name."""

    height: int
    width: int
    annotations: list[Instance]


class _ResizedImage(NamedTuple):
    """An image resized for the detector. `height` and `width` are the original size."""

    path: str | ImageBox
    height: int
    width: int
    pixels: np.ndarray
    """RGB uint8 [H, W, 3], resized."""


def mine_sources(sources: dict[Path, Source], settings: Mining, cache: Path) -> None:
    """Run an object detector on each directory or video that is a key of `sources`, to find occluders to cut out.

    The images and their detections are added to the `Source` values, in place. Detections and extracted frames are
    stored in the directory `cache`. Re-ID crops skip detection if their source has a segmenter. Raises `InputError` if
    a path has no images, or the detector has none of the selected classes.
    """
    images_by_path = {path: _list_images(path, source, settings.limit, cache) for path, source in sources.items()}
    if not any(images_by_path.values()):
        return
    detector = _load_detector(settings)
    classes = next(iter(sources.values())).classes
    if not any(classes.find_class_name(label) in classes.selected_names for label in detector.labels):
        raise InputError(f"The detector predicts none of the selected classes: {', '.join(classes.selected_names)}.")
    with open_store(_CACHE_FILE, cache) as model_cache:
        for path, source in sources.items():
            source.is_mined = True
            _mine_images(source, images_by_path[path], detector, model_cache, settings.batch_size)


def _list_images(path: Path, source: Source, limit: int | None, cache: Path) -> list[SourceImage]:
    """Return the images to run the detector on: up to `limit` under `path`, plus frames sampled from each video.

    Frames are written to the directory `cache`. Test splits are skipped, and unusable videos are recorded in `source`.
    If `path` holds re-ID crops and `source` has a segmenter, they are added to `source` directly, and the result is
    empty. Raises `InputError` if nothing is found.
    """
    still_images = list_shuffled_training_images(path) if path.is_dir() else []
    if source.has_segmenter and is_reid_dataset(still_images):
        read_crops(source, still_images[:limit])
        return []
    images = list(map(to_source_image, still_images[:limit]))
    error_messages = []
    for file in filter(is_video, walk_files(path) if path.is_dir() else [path]):
        try:
            if find_enclosing_split(file.parent).is_reid_test:
                raise InputError(f"{file} is in a test split. To mine it, copy it elsewhere.")
            images += _sample_frames(Video(file), source, limit, cache)
        except InputError as error:
            error_messages.append(str(error))
            source.rejections.record(Rejection("unusable videos", str(error)))
    if not images:
        no_images_message = f"Found no images ({', '.join(IMAGE_SUFFIXES)}) or videos to mine in {path}."
        raise InputError(format_truncated_list(error_messages, 3, "\n") or no_images_message)
    return images


def _sample_frames(video: Video, source: Source, limit: int | None, cache: Path) -> Iterable[SourceImage]:
    """Extract evenly spaced frames of `video` to `cache` and return them: at most `limit`, or else `MAX_FRAMES`.

    They are at least `SECONDS_BETWEEN_FRAMES` apart. A video that looks truncated is reported in `source`.
    """
    if video.length < _MIN_FRAME_COUNT_RATIO * video.declared_length:
        source.rejections.add_problem(
            f"{video.file} may be truncated: it has {video.length:,} frames, but declares {video.declared_length:,}."
        )
    step = max(1, round(SECONDS_BETWEEN_FRAMES * video.rate), math.ceil(video.length / (limit or MAX_FRAMES)))
    return save_frames(video, range(1, video.length + 1, step), cache, source.rejections).values()


def _load_detector(settings: Mining) -> Detector:
    """Import and load the detector backend that `settings` names, with its weights and labels, on its device."""
    from fcformer_io.torch.devices import pick_device

    weights = Path(settings.weights) if settings.weights else None
    device = pick_device(settings.device)
    if settings.detector == "detr":
        from oil.sources.mining.detr_detector import DetrDetector

        return DetrDetector(settings.model, device)
    if settings.detector == "detectron2":
        from oil.sources.mining.detectron2_detector import Detectron2Detector

        return Detectron2Detector(settings.model, weights, settings.labels, device)
    from oil.sources.mining.torchvision_detector import TorchvisionDetector

    return TorchvisionDetector(weights, settings.labels, device)


def _mine_images(
    source: Source, images: list[SourceImage], detector: Detector, model_cache: Store, batch_size: int | None
) -> None:
    """Add `images` to `source` with their detections, running `detector` on those not in `model_cache`.

    New detections are cached after each batch. Unreadable images are recorded as rejections.
    """
    from fcformer_io.torch.devices import describe_device, explain_out_of_memory

    paths = [image.pixel_path for image in images]
    keys = {}
    for path in paths:
        file = get_source_file(path)
        name = path.name if isinstance(path, ImageBox) else file.name  # a file may contain several boxes
        if file.is_file():
            keys[path] = compute_cache_key(detector.cache_key, get_file_version(file) + name)
    cached_results = {path: model_cache.get(key) for path, key in keys.items()}
    results = {path: msgspec.json.decode(row, type=_ImageDetections) for path, row in cached_results.items() if row}
    pending_paths = [path for path in paths if path not in results]
    if pending_paths:
        cached_suffix = f"; {len(results):,} more are cached" if results else ""
        device_name = describe_device(detector.device)
        logger.info(f"Mining {len(pending_paths):,} images in {source.name} on {device_name}{cached_suffix}.")
    start_time = time.perf_counter()
    processed_count = 0
    has_estimated = False
    with (
        show_progress("Mining", len(pending_paths)) as advance,
        explain_out_of_memory(detector.device, "Lower `batch_size`."),
    ):
        for batch in _iterate_batches(_load_resized_images(pending_paths, detector, source), detector, batch_size):
            detections = detector.detect([resized.pixels for resized in batch])
            results |= {
                resized.path: _to_annotations(resized, objects)
                for resized, objects in zip(batch, detections, strict=True)
            }
            model_cache.put((keys[resized.path], msgspec.json.encode(results[resized.path])) for resized in batch)
            advance(len(batch))
            processed_count += len(batch)
            elapsed_seconds = time.perf_counter() - start_time
            if not has_estimated and elapsed_seconds > _SECONDS_BEFORE_ESTIMATE:
                has_estimated = True
                remaining_time = format_duration(
                    elapsed_seconds / processed_count * (len(pending_paths) - processed_count)
                )
                logger.info(
                    f"About {remaining_time} remaining. An interrupted build resumes. Set `limit` to mine fewer images."
                )

    for path, image in zip(paths, images, strict=True):
        if path in results:
            source.add_image(msgspec.structs.replace(image, **msgspec.structs.asdict(results[path])))


def _load_resized_images(paths: list[str | ImageBox], detector: Detector, source: Source) -> Iterator[_ResizedImage]:
    """Yield the images at `paths`, resized for `detector`. Record unreadable ones in `source`."""

    def load_image(path: str | ImageBox) -> _ResizedImage | InputError:
        try:
            rgb = read_rgb(path)
        except InputError as error:
            return error
        size = rgb.shape[:2]
        scale = min(detector.shorter_side / min(size), detector.max_longer_side / max(size), MAX_UPSCALE_FACTOR)
        return _ResizedImage(path, size[0], size[1], resize(rgb, *compute_scaled_size(size, scale)))

    for result in map_in_threads(load_image, paths):
        if isinstance(result, InputError):
            source.rejections.record(Rejection("unreadable images", str(result)))
        else:
            yield result


def _iterate_batches(
    images: Iterable[_ResizedImage], detector: Detector, batch_size: int | None
) -> Iterator[list[_ResizedImage]]:
    """Yield batches of `images` with equal padded size, so that detections do not depend on the batch.

    If `batch_size` is None, a pixel budget for the device sets it. Batches can be smaller, and the order can change.
    """
    pixel_budget = _BATCH_PIXELS["cpu" if detector.device.type == "cpu" else "gpu"]
    pending_batches = defaultdict(list)
    for image in images:
        padded_size = tuple(math.ceil(side / _SIZE_DIVISOR) * _SIZE_DIVISOR for side in image.pixels.shape[:2])
        pending_batches[padded_size].append(image)
        max_batch_size = batch_size or pixel_budget // max(math.prod(padded_size), _ROI_PIXELS)
        if len(pending_batches[padded_size]) >= max_batch_size:
            yield pending_batches.pop(padded_size)
        elif len(pending_batches) > _MAX_PENDING_BATCHES:
            yield pending_batches.pop(next(iter(pending_batches)))
    yield from pending_batches.values()


def _to_annotations(image: _ResizedImage, detections: list[Detection]) -> _ImageDetections:
    """Convert `detections` to box or RLE annotations at the original size of `image`, by descending score.

    A mask is dropped if it is empty, unlabeled, or mostly covered by higher-scoring masks of its class.
    """
    annotations = []
    masks_by_label: dict[str, np.ndarray] = {}
    for label, score, soft_mask, corners in sorted(detections, key=lambda detection: -detection.score):
        if soft_mask is None:
            pixel_corners = np.clip(corners, 0, 1) * ((image.width, image.height) * 2)
            annotations.append(
                Instance(None, label, score=round(score, 3)).with_corners(*pixel_corners.round(1).tolist())
            )
            continue
        mask = (resize(soft_mask, image.height, image.width) >= 0.5).astype(np.uint8)
        box = compute_bounding_box(mask)
        area = cv2.countNonZero(mask)
        class_mask = masks_by_label.setdefault(label, np.zeros_like(mask))
        # Box NMS keeps a second detection of half a person, which curation would count as occluding the first.
        if label and cv2.countNonZero(mask & class_mask) < _DUPLICATE_OVERLAP_RATIO * area:
            class_mask |= mask
            segmentation = encode_raw(encode_mask(mask))
            annotations.append(Instance(None, label, segmentation, bbox=box, area=area, score=round(score, 3)))
    return _ImageDetections(image.height, image.width, annotations)
