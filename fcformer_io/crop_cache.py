"""The disk cache of boxes in frames, with one directory for each version of a video or of a frame's image file.

`<fragment>.png` has a crop's exact pixels. `<fragment>.<height>x<width>.jpg` is a reduced copy for readers that resize
it anyway, with the exact crop's size and hash in its JPEG comment.
"""

import hashlib
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from fcformer_io.atomic_writes import lock_file
from fcformer_io.cache import (
    VIDEO_CROPS_DIRECTORY,
    compute_cache_key,
    create_cache_directory,
    get_cache_directory,
    write_cache_file,
)
from fcformer_io.cache_eviction import mark_entries_in_use, prune_cache
from fcformer_io.errors import InputError
from fcformer_io.fragments import Box, ImageBox, parse_image_path
from fcformer_io.logs import logger
from fcformer_io.parallel import map_in_threads
from fcformer_io.video import Video, create_missing_frame_error, is_video

type Size = tuple[int, int]
"""A height and a width in pixels."""

DEFAULT_MIN_SIZE = (384, 128)
"""The largest input of the built-in recipes. Every request up to this size shares one reduced copy."""
_MAX_LOSSLESS_PIXELS = 128 * 64
"""Smaller crops are always exact: they take little space, and upsampling would magnify JPEG artifacts."""
_JPEG_QUALITY = 95
_METADATA_STRUCT = struct.Struct("<IIq")


class CropMetadata(NamedTuple):
    """The size in pixels and the `hash_pixels` of a crop before it was reduced."""

    height: int
    width: int
    hash: int


def hash_pixels(pixels: np.ndarray) -> int:
    """Return a signed 64-bit hash of the values of `pixels`, uint8 [H, W, 3]. Model files store these hashes."""
    digest = hashlib.sha256(np.ascontiguousarray(pixels).data).digest()
    return int.from_bytes(digest[:8], signed=True)


def parse_crop_metadata(reduced_image: Image.Image) -> CropMetadata:
    """Return the metadata in the comment of an opened JPEG from this cache. Raise `struct.error` if it has none."""
    return CropMetadata(*_METADATA_STRUCT.unpack(reduced_image.info.get("comment", b"")))


def get_source_directory(file: str) -> Path:
    """Return the cache directory for crops of the existing video or image `file`. It changes if `file` is modified."""
    stat_result = Path(file).stat()
    # This runs for every read of a crop, so it uses the inode: `get_file_version` resolves the path, which is slow.
    version = f"{stat_result.st_ino} {stat_result.st_size} {stat_result.st_mtime_ns} {stat_result.st_ctime_ns}"
    return get_cache_directory() / VIDEO_CROPS_DIRECTORY / compute_cache_key(version).hex()[:32]


def list_missing_crops(directory: Path, crops: Iterable[ImageBox], min_size: Size | None) -> list[ImageBox]:
    """Return the `crops` that `directory` lacks at `min_size`, which is as for `locate_cached_crop`."""
    return [crop for crop in crops if not _is_cached(directory / _format_file_name(crop, min_size))]


def locate_cached_crop(crop: ImageBox, min_size: Size | None, read_frame: Callable[[str], np.ndarray]) -> Path:
    """Return the cache file of `crop`, a box in a frame, after extracting it if it is missing.

    A miss also extracts every other cached crop of `crop.file` at `min_size`, so that a video is not decoded per crop.

    Args:
        min_size: The height and width below which the crop must not be downsampled. None requests exact pixels.
        read_frame: Decodes an image file to RGB uint8 [H, W, 3].
    """
    directory = get_source_directory(crop.file)
    path = directory / _format_file_name(crop, min_size)
    if not _is_cached(path):
        fragments = {file.name.partition(".")[0] for file in directory.glob("frame=*")}
        cached_crops = (parse_image_path(f"{crop.file}#{fragment}") for fragment in fragments)
        crops = {crop, *(cached_crop for cached_crop in cached_crops if isinstance(cached_crop, ImageBox))}
        extract_missing_crops(crop.file, crops, min_size, read_frame)
        prune_cache()
    return path


def extract_missing_crops(
    file: str,
    crops: Iterable[ImageBox],
    min_size: Size | None,
    read_frame: Callable[[str], np.ndarray],
    on_progress: Callable[[int], object] | None = None,
) -> None:
    """Decode the video or image `file` at most once, and cache those of its `crops` that are missing at `min_size`.

    It waits for other writers of `file`'s crops, and deletes the temporary files of killed ones. `min_size` and
    `read_frame` are as for `locate_cached_crop`. `on_progress` receives the number of crops written from each frame.

    Raises:
        InputError: A frame is missing, a box is outside its frame, or the cache is not writable.
    """
    directory = get_source_directory(file)
    mark_entries_in_use([directory])
    create_cache_directory(VIDEO_CROPS_DIRECTORY)
    with lock_file(directory / "crops", wait=True):
        crops_by_frame = defaultdict(list)
        for crop in list_missing_crops(directory, crops, min_size):
            crops_by_frame[crop.frame].append(crop)
        if not crops_by_frame:
            return

        def write_frame_crops(frame: tuple[int, np.ndarray]) -> int:
            number, pixels = frame
            for crop in crops_by_frame[number]:
                _write_crop(directory / _format_file_name(crop, min_size), pixels, crop.box, min_size)
            return number

        if is_video(Path(file)):
            if not on_progress:
                logger.info(f"Decoding {file} for crops at a resolution that is not cached.")
            written_frames = map_in_threads(write_frame_crops, Video(Path(file)).frames(crops_by_frame), threads=2)
        else:
            image = read_frame(file)
            written_frames = (write_frame_crops((number, image)) for number in crops_by_frame)
        missing_frames = set(crops_by_frame)
        for number in written_frames:
            missing_frames.remove(number)
            if on_progress:
                on_progress(len(crops_by_frame[number]))
    if missing_frames:
        raise create_missing_frame_error(file, min(missing_frames))


def _is_cached(path: Path) -> bool:
    """Return whether the file `path` exists and is not empty, as a power failure can leave it."""
    try:
        return path.stat().st_size > 0
    except (FileNotFoundError, NotADirectoryError):
        return False


def _compute_reduced_size(box: Box, min_size: Size | None) -> Size | None:
    """Return the smallest size with the aspect ratio of `box` that covers `min_size` and `DEFAULT_MIN_SIZE`.

    It is at most the size of `box`. None means that the crop is stored exactly.
    """
    if min_size is None or box.height * box.width <= _MAX_LOSSLESS_PIXELS:
        return None
    min_height, min_width = map(max, min_size, DEFAULT_MIN_SIZE)
    scale = min(1, max(min_height / box.height, min_width / box.width))
    return round(box.height * scale), round(box.width * scale)


def _format_file_name(crop: ImageBox, min_size: Size | None) -> str:
    """Return the name of the cache file of `crop` for a reader that needs `min_size`, or exact pixels if it is None."""
    size = _compute_reduced_size(crop.box, min_size)
    return f"{crop.fragment}.{size[0]}x{size[1]}.jpg" if size else f"{crop.fragment}.png"


def _write_crop(path: Path, frame: np.ndarray, box: Box, min_size: Size | None) -> None:
    """Write `box` of `frame`, RGB uint8 [H, W, 3], to `path` at `min_size`. Raise `InputError` if it is outside."""
    pixels = frame[box.top : box.top + box.height, box.left : box.left + box.width]
    if not pixels.size:
        raise InputError(f"The box {tuple(box)} is outside its frame of {frame.shape[1]} x {frame.shape[0]}.")
    size = _compute_reduced_size(box, min_size)
    with write_cache_file(path, sync=False) as stream:  # an empty file counts as missing
        if not size:
            stream.write(cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].data)
            return
        comment = _METADATA_STRUCT.pack(*pixels.shape[:2], hash_pixels(pixels))
        if pixels.shape[:2] == (box.height, box.width):  # a clipped box could become smaller than `min_size`
            pixels = cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_AREA)
        Image.fromarray(pixels).save(stream, "JPEG", quality=_JPEG_QUALITY, subsampling=0, comment=comment)
