"""Converting the supported kinds of image input to one iterator of images."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.fragments import ImageBox
from fcformer_io.images import ImageSource, to_rgb
from fcformer_io.reid.csv_layout import is_table_file
from fcformer_io.reid.reader import CropReader, is_video_source_path
from fcformer_io.video_crops import cache_crops


def list_images(folder: str | os.PathLike[str]) -> list[str]:
    """Return the paths of the images in a directory and its subdirectories, in the order in which they are embedded.

    If a CSV file there lists boxes, each box is an image, named like `frame.jpg#xywh=10,20,64,128`. So is each box of a
    video's tracks, named like `video.mp4#frame=12&xywh=10,20,64,128`. Raises `InputError` if there is no image.
    """
    return [str(crop.path) for crop in CropReader(needs_labels=False).read_collection(Path(folder))]


def iter_inputs(images: Any) -> Iterable[Any]:
    """Return `images` as an iterable, wrapping a single image or path in a list. Directories are not expanded.

    If `images` is a list, tuple or array, its entries that refer to a box in a video frame are first decoded into the
    disk cache.
    """
    is_one_array = getattr(images, "ndim", None) in (2, 3)
    if is_one_array or isinstance(images, str | os.PathLike | Image.Image) or not isinstance(images, Iterable):
        return [images]
    if isinstance(images, list | tuple | np.ndarray):  # in one call, so that a video is decoded once
        cache_crops(image for image in images if isinstance(image, str | os.PathLike | ImageBox))
    return images


def iter_images(images: Any) -> Iterator[ImageSource]:
    """Yield the paths, PIL images or arrays [H, W, 3] in `images`, expanding directories and data sets lazily.

    A tensor [3, H, W] becomes an array, an in-memory image is copied, and a box in a video frame is cached on disk.
    """
    reader = CropReader(needs_labels=False)
    for image in iter_inputs(images):
        if isinstance(image, str | os.PathLike) and _is_collection(image):
            yield from (crop.path for crop in reader.read_collection(Path(image)))
        elif isinstance(image, str | os.PathLike | ImageBox):
            cache_crops([image])
            yield image
        elif hasattr(image, "detach"):
            tensor = image.detach().cpu().movedim(0, -1)
            yield (tensor.float() if tensor.is_floating_point() else tensor).numpy().copy()
        else:
            yield _copy_image(image)


def extract_crops(frame: Any, boxes: Any) -> list[np.ndarray]:
    """Return the crops, uint8 [h, w, 3], of `frame` in `boxes`: [N, 4] of left, top, right and bottom in pixels.

    Boxes are rounded and clipped to the frame. No boxes give []. Raises `InputError` if `frame` is not one image, or if
    the boxes are malformed, look normalized, or include one that is empty after clipping.
    """
    frames = [frame] if isinstance(frame, np.ndarray) else list(itertools.islice(iter_images(frame), 2))
    corners = np.asarray(boxes.detach().cpu() if hasattr(boxes, "detach") else boxes, float)
    if not corners.size:
        return []
    if len(frames) != 1 or corners.ndim != 2 or corners.shape[1] != 4 or not np.isfinite(corners).all():
        raise InputError(
            "With `boxes`, `images` must be one frame and `boxes` finite numbers [N, 4] of left, top, right and "
            f"bottom in pixels. Their shape is {corners.shape}."
        )
    if corners.max() <= 1:
        raise InputError(f"`boxes` must be in pixels, but look normalized to [0, 1] (maximum {corners.max():.2f}).")
    pixels = to_rgb(frames[0])
    height, width = pixels.shape[:2]
    clipped_boxes = corners.round().clip(0, (width, height, width, height)).astype(int)
    empty_rows = np.flatnonzero((clipped_boxes[:, 2:] <= clipped_boxes[:, :2]).any(axis=1)).tolist()
    if empty_rows:
        raise InputError(
            f"`boxes` at indices {format_truncated_list(empty_rows)} are empty, "
            f"or outside the frame of {width} x {height}. "
            "Specify each as left, top, right and bottom."
        )
    return [pixels[top:bottom, left:right] for left, top, right, bottom in clipped_boxes.tolist()]


def _is_collection(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a directory, a CSV file or a video, each of which stands for many images."""
    return os.path.isdir(path) or is_table_file(path) or is_video_source_path(path)  # noqa: PTH112


def _copy_image(image: Any) -> Any:
    """Return a copy of an array, or an upright copy of a PIL image. Any other `image` is returned unchanged.

    Images are prefetched, and the caller may reuse its buffer or close its file. An unreadable PIL image raises
    `InputError`.
    """
    if isinstance(image, Image.Image):
        try:
            return ImageOps.exif_transpose(image)  # which always copies
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {getattr(image, 'filename', '') or 'a PIL image'}: {error}.") from error
    return image.copy() if isinstance(image, np.ndarray) else image
