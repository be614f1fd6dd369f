"""Image decoding, validation and resizing. Training, scoring and embedding all use it, so their pixels agree."""

import io
import itertools
import os
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from fcformer_io.console import show_progress
from fcformer_io.crop_cache import (
    DEFAULT_MIN_SIZE,
    CropMetadata,
    Size,
    hash_pixels,
    locate_cached_crop,
    parse_crop_metadata,
)
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.fragments import Box, ImageBox, ImagePath, parse_image_path
from fcformer_io.parallel import map_in_threads, run_in_process

type ImageSource = ImagePath | Image.Image | np.ndarray
type ImageFile = ImagePath | bytes

MAX_IMAGE_PIXELS = 80_000_000
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "AVIF", "GIF", "PPM")
IMAGES_PER_CHUNK = 32
_LOOKAHEAD_CHUNKS_AFTER_ERROR = 200
_UINT8 = np.dtype(np.uint8)
_RANGE_TOLERANCE = 0.3
_MAX_NORMALIZED_MAGNITUDE = 10
_SIXTEEN_BIT_RAW_MODE = re.compile(r";16[BLN]")
_MIN_DYNAMIC_RANGE = 64
_MIN_FLAT_FRACTION = 0.8
_RESCALE_HINT = "Scale it to 8 bits first, over the range of values that matters"


class DecodedImage(NamedTuple):
    """A decoded crop, with a content hash for detecting duplicates."""

    pixels: np.ndarray
    """uint8 [h, w, 3], RGB: the output of `shrink`."""
    hash: int
    """A signed 64-bit hash of the full-size pixels, which does not depend on the file name or lossless format."""


class ImageHeader(NamedTuple):
    """An image's stored size in pixels, and its EXIF orientation."""

    height: int
    width: int
    orientation: int
    """The EXIF orientation, from 1 (upright as stored) to 8."""

    @property
    def upright_size(self) -> tuple[int, int]:
        """The height and width after the EXIF orientation is applied."""
        return (self.width, self.height) if self.orientation >= 5 else (self.height, self.width)


def read_header(file: ImageFile, name: object = None) -> ImageHeader:
    """Read the size and orientation of `file`, a path or encoded bytes, without decoding its pixels.

    For an `ImageBox` or its text, the size is that of the clipped box. `name` replaces the path in error messages. An
    unreadable file raises `InputError`.
    """
    if metadata := _read_crop_metadata(file, name):
        return ImageHeader(metadata.height, metadata.width, 1)
    with _open_image(file, name, DEFAULT_MIN_SIZE) as (image, box):
        # Without this check, `getexif` decodes a whole PNG. Pillow applies a TIFF's orientation itself.
        orientation: Any = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else 1
        header = ImageHeader(image.height, image.width, int(orientation) if orientation in range(1, 9) else 1)
        if box:
            left, top, right, bottom = _clip_box(box, *header.upright_size)
            return ImageHeader(bottom - top, right - left, 1)
        return header


def read_rgb(file: ImageFile, name: object = None, min_size: Size | None = None) -> np.ndarray:
    """Decode `file`, a path or encoded bytes, to uint8 [H, W, 3], with its EXIF orientation applied.

    An `ImageBox` or its text gives that crop. `name` replaces the path in the `InputError` for an unreadable file.

    Args:
        min_size: The height and width to which the caller resizes the result. A box in a video frame may then be a
            lossy copy with the same aspect ratio, downsampled to no less than this on either axis. None gives exact
            pixels, for which the video is decoded a second time.
    """
    return np.asarray(read_image(file, name, min_size))


def read_image(file: ImageFile, name: object = None, min_size: Size | None = None) -> Image.Image:
    """Decode `file` like `read_rgb`, but to a PIL image in RGB mode.

    Use it to crop first: converting a whole image to an array takes as long as decoding it.
    """
    with _open_image(file, name, min_size) as (image, box):
        return _to_rgb_mode(_decode_pixels(image, box))


def read_rgba(file: ImageFile, name: object = None) -> np.ndarray:
    """Decode `file`, a path or encoded bytes, to uint8 [H, W, 4], with its EXIF orientation applied.

    Boxes, `name` and errors are as in `read_rgb`. An image without alpha is opaque.
    """
    with _open_image(file, name) as (image, box):
        return np.asarray(_decode_pixels(image, box).convert("RGBA"))


def is_label_map(file: ImageFile, has_label_name: bool) -> bool:
    """Return whether the lossless image `file` is a segmentation label map.

    It is if two of three signs hold: `has_label_name`, which says that its name suggests labels; a single channel; and
    over 80% of its pixels equal to their neighbors. An unreadable file gives False.
    """
    try:
        with _open_image(file, None) as (image, _):
            has_one_channel = len(image.getbands()) == 1
            if has_one_channel == has_label_name:
                return has_label_name
            pixels = np.atleast_3d(np.asarray(image))
    except InputError:
        return False  # the error is reported when the file is decoded
    is_flat = ((pixels[1:, 1:] == pixels[:-1, 1:]) & (pixels[1:, 1:] == pixels[1:, :-1])).all(axis=2)
    return bool(is_flat.size and is_flat.mean() > _MIN_FLAT_FRACTION)


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of the stored `pixels` [H, W, ...] with the EXIF `orientation`, from 1 to 8, applied."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::row_step, ::column_step]


def _read_crop_metadata(source: ImageSource | bytes, name: object = None) -> CropMetadata | None:
    """Return the exact size and hash of `source` if it is a box in a frame with a reduced copy, and otherwise None."""
    crop = parse_image_path(source) if isinstance(source, str | os.PathLike | ImageBox) else None
    if not (isinstance(crop, ImageBox) and crop.frame):
        return None
    with _open_image(crop, name, DEFAULT_MIN_SIZE) as (image, _):
        return parse_crop_metadata(image) if image.format == "JPEG" else None


@contextmanager
def _open_image(
    file: ImageFile, name: object, min_size: Size | None = None
) -> Iterator[tuple[Image.Image, Box | None]]:
    """Open `file` without decoding it, and yield the PIL image with the box to crop from it, or None.

    An unreadable file, an image over `MAX_IMAGE_PIXELS` and decoding errors in the block raise an `InputError` that
    names `name` or the path. `min_size` is as for `read_rgb`.
    """
    if not name:
        name = "the encoded image" if isinstance(file, bytes) else file
    try:
        source, box = _locate_pixels(file, min_size)
        with Image.open(source, formats=_FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise ValueError(f"it is {image.width} x {image.height}, over the limit of {MAX_IMAGE_PIXELS:,} pixels")
            yield image, box
    except Image.UnidentifiedImageError as error:
        raise InputError(f"Cannot read {name}: it is not an image in {', '.join(_FORMATS)} format.") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"Cannot read {name}: it is over the limit of {MAX_IMAGE_PIXELS:,} pixels.") from error
    except (OSError, ValueError, SyntaxError, RuntimeError, struct.error) as error:
        raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from error


def _locate_pixels(file: ImageFile, min_size: Size | None) -> tuple[io.BytesIO | str | Path, Box | None]:
    """Return the stream or path that Pillow opens for `file`, and the box to crop from it, or None.

    A box in a video frame gives the path of its cached crop at `min_size`, as for `read_rgb`, and None.
    """
    if isinstance(file, bytes):
        return io.BytesIO(file), None
    path = parse_image_path(file)
    if not isinstance(path, ImageBox):
        return path, None
    return (locate_cached_crop(path, min_size, read_rgb), None) if path.frame else (path.file, path.box)


def _clip_box(box: Box, height: int, width: int) -> tuple[int, int, int, int]:
    """Clip `box` to an image of `height` x `width` pixels, and return its left, top, right and bottom.

    Raise `ValueError` if the clipped box is empty.
    """
    right = min(box.left + box.width, width)
    bottom = min(box.top + box.height, height)
    if right <= box.left or bottom <= box.top:
        raise ValueError(f"its box {tuple(box)} is empty or outside the image of {width} x {height} pixels")
    return box.left, box.top, right, bottom


def _decode_pixels(image: Any, box: Box | None) -> Image.Image:
    """Decode the opened PIL `image`, apply its EXIF orientation, convert it to 8 bits, and crop it to `box`."""
    is_truncated = bool(image.tile) and _SIXTEEN_BIT_RAW_MODE.search(str(image.tile[0].args)) is not None
    ImageOps.exif_transpose(image, in_place=True)
    image.load()
    image = _to_8_bits(image, is_truncated)
    return image.crop(_clip_box(box, image.height, image.width)) if box else image


def _to_8_bits(image: Image.Image, is_truncated: bool = False) -> Image.Image:
    """Convert a 16-bit `image` to 8 bits by keeping the high byte. An 8-bit one is returned unchanged.

    Args:
        is_truncated: Whether Pillow has already dropped the low byte, as it does for 16-bit color.

    Raises:
        InputError: The image has 32 bits, or the result is nearly uniform, as with raw thermal images.
    """
    if image.mode in ("I", "F"):
        raise InputError(f"it has 32 bits per pixel, with an unknown range. {_RESCALE_HINT}")
    if image.mode.startswith("I;16"):  # Pillow's `convert` would clip values above 255
        wide_pixels = np.asarray(image)
        image = Image.fromarray((wide_pixels >> 8).astype(np.uint8))
        is_truncated = bool((wide_pixels % 257).any())  # multiples of 257 are 8-bit values
    if is_truncated and np.ptp(np.asarray(image)) < _MIN_DYNAMIC_RANGE:
        raise InputError(f"it has 16 bits per channel but uses too little of that range. {_RESCALE_HINT}")
    return image


def to_rgb(image: ImageSource, min_size: Size | None = None) -> np.ndarray:
    """Convert `image` to uint8 [H, W, 3]. It is a path, a PIL image, or an RGB array of uint8 or floats in [0, 1].

    Files and PIL images have their EXIF orientation applied. A uint8 array is returned without a copy. An unreadable
    file, or an invalid shape, dtype or range, raises `InputError`. `min_size` is as for `read_rgb`.
    """
    if isinstance(image, str | os.PathLike | ImageBox):
        return read_rgb(image, min_size=min_size)
    if isinstance(image, Image.Image):
        try:
            return np.asarray(_to_rgb_mode(_to_8_bits(ImageOps.exif_transpose(image))))
        except InputError as error:
            raise InputError(f"Cannot read a PIL image of mode {image.mode}: {error}.") from error
    if not isinstance(image, np.ndarray) or image.ndim != 3:
        actual = f"shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise InputError(f"Expected a path, a PIL image or an RGB array of shape [H, W, 3], got {actual}.")
    check_pixels(image, is_float=image.dtype.kind == "f")
    return image if image.dtype == np.uint8 else np.rint(image.clip(0, 1) * 255).astype(np.uint8)


def check_max_value(max_value: float) -> None:
    """Raise `InputError` unless `max_value`, the value of white in float images, is 1 or 255."""
    if max_value not in (1, 255):
        raise InputError(f"`max_value` must be 1 or 255, got {max_value}.")


def check_pixels(pixels: Any, *, is_float: bool, max_value: float = 1, hint: str = "divide by 255") -> None:
    """Raise `InputError` unless `pixels`, an array or tensor [..., H, W, C], is non-empty RGB in a valid range.

    Args:
        is_float: Whether `pixels` has a float dtype. If not, it must be uint8.
        max_value: The value of white in float images, 1 or 255.
        hint: The fix that the message suggests for floats in [0, 255] when `max_value` is 1.
    """
    height, width, channels = pixels.shape[-3:]
    if not height or not width:
        raise InputError(
            f"The image is empty, with height {height} and width {width}. If it was cropped with a box that extends "
            "beyond the frame, clip the box first, because a negative index counts from the end."
        )
    if channels != 3:
        raise InputError(
            f"Expected RGB, but the image has height {height}, width {width} and {channels} channels. "
            "Arrays are [H, W, 3] and tensors are [3, H, W]; convert grayscale and RGBA images to RGB."
        )
    if not is_float:
        if pixels.dtype != _UINT8 and not str(pixels.dtype).endswith("uint8"):
            raise InputError(f"Expected uint8, or floats in [0, {max_value}], got {pixels.dtype}.")
    elif 0 not in pixels.shape:
        low = pixels.min().item()
        high = pixels.max().item()
        if max_value == 255 and low >= 0 and high <= 1 + _RANGE_TOLERANCE and (pixels % 1).any():
            raise InputError(f"Expected floats in [0, 255], but the maximum is {high:.3g}. Leave out `max_value=255`.")
        # The range has a tolerance because bicubic resizing overshoots.
        is_normalized = low < -_RANGE_TOLERANCE and max(high, -low) < _MAX_NORMALIZED_MAGNITUDE
        if is_normalized or not (low >= -_RANGE_TOLERANCE * max_value and high <= (1 + _RANGE_TOLERANCE) * max_value):
            advice = ""
            if is_normalized:
                advice = "They look normalized: pass images that are not yet normalized."
            elif max_value == 1 and high < 400:
                advice = f"For floats in [0, 255], {hint}."
            raise InputError(f"Expected floats in [0, {max_value}], got values from {low:.3g} to {high:.3g}. {advice}")


def shrink(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Downsample the sides of `pixels` [H, W, C] that exceed `height` or `width`, by area averaging.

    This is the first step of `resize`, so resizing the result equals resizing the original.
    """
    size = (min(width, pixels.shape[1]), min(height, pixels.shape[0]))
    return pixels if size == pixels.shape[1::-1] else cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def resize(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize `pixels` [H, W, C] to `height` x `width`, by area averaging to shrink an axis and bicubic to grow it."""
    pixels = shrink(pixels, height, width)
    if pixels.shape[:2] == (height, width):
        return pixels
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_CUBIC)


def compute_scaled_size(shape: Sequence[int], scale: float) -> tuple[int, int]:
    """Return the height and width in `shape` (H, W, ...) multiplied by `scale`, rounded, and at least 1."""
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def decode_shrunk(images: Iterable[ImageSource], height: int, width: int) -> list[np.ndarray | InputError]:
    """Decode `images` to uint8 [h, w, 3], downsampled to at most `height` x `width` as in `shrink`.

    An unreadable image gives its `InputError` in the list, instead of raising it.
    """
    results = (_try_decode_rgb(image, (height, width)) for image in images)
    return [result if isinstance(result, InputError) else shrink(result, height, width) for result in results]


def decode_hashed(images: Iterable[ImageSource], height: int, width: int) -> list[DecodedImage | InputError]:
    """Decode `images` to uint8 [h, w, 3] of at most `height` x `width`, each with a hash of its full-size pixels.

    An unreadable image gives its `InputError` in the list, instead of raising it.
    """

    def decode_image(image: ImageSource) -> DecodedImage | InputError:
        try:
            pixels = to_rgb(image, (height, width))
            metadata = _read_crop_metadata(image)
        except InputError as error:
            return InputError(str(error))  # without the traceback, as in `_try_decode_rgb`
        return DecodedImage(shrink(pixels, height, width), metadata.hash if metadata else hash_pixels(pixels))

    return list(map(decode_image, images))


def _try_decode_rgb(image: ImageSource, min_size: Size) -> np.ndarray | InputError:
    """Return `to_rgb(image, min_size)`, or the `InputError` that says why it is unreadable."""
    try:
        return to_rgb(image, min_size)
    except InputError as error:
        return InputError(str(error))  # a copy without the traceback, which would keep the image in memory


def decode_in_chunks(
    images: Iterable[ImageSource], height: int, width: int, processes_after: int | None = None
) -> Iterator[np.ndarray]:
    """Decode and resize `images` in parallel, and yield them in order, in chunks of uint8 [n, height, width, 3].

    Args:
        processes_after: The number of images after which files are decoded in worker processes, which are slower to
            start than threads. None uses only threads.

    Raises:
        InputError: An image is unreadable. The next 200 chunks are checked first, so that one error covers them all.
    """

    def decode_chunk(job: tuple[int, list[ImageSource]]) -> tuple[np.ndarray, list[InputError]]:
        start, chunk = job
        uses_process = processes_after is not None and start >= processes_after
        # Parsed here, because some path-like objects cannot be pickled.
        files = [
            parse_image_path(image)
            for image in chunk
            if uses_process and isinstance(image, str | os.PathLike | ImageBox)
        ]
        if len(files) == len(chunk):
            crops = run_in_process(decode_shrunk, files, height, width)
        else:
            crops = decode_shrunk(chunk, height, width)
        pixels = np.empty((len(chunk), height, width, 3), np.uint8)
        for row, crop in enumerate(crops):
            pixels[row] = 0 if isinstance(crop, InputError) else resize(crop, height, width)
        errors = [
            crop if isinstance(image, str | os.PathLike | ImageBox) else InputError(f"Image {index} (from 0): {crop}")
            for index, (image, crop) in enumerate(zip(chunk, crops, strict=True), start)
            if isinstance(crop, InputError)
        ]
        return pixels, errors

    stream = iter(images)
    chunks = iter(lambda: list(itertools.islice(stream, IMAGES_PER_CHUNK)), [])
    results = map_in_threads(decode_chunk, zip(itertools.count(0, IMAGES_PER_CHUNK), chunks))
    for pixels, errors in results:
        if errors:
            for _, later_errors in itertools.islice(results, _LOOKAHEAD_CHUNKS_AFTER_ERROR):
                errors += later_errors
            raise create_unreadable_error(errors)
        yield pixels


def create_unreadable_error(failures: Sequence[object]) -> InputError:
    """Create one `InputError` from `failures`, an error or message for each unreadable image."""
    return InputError(format_truncated_list(failures, separator="\n") + "\nReplace or remove these images.")


def find_unreadable_images(paths: Sequence[ImageSource]) -> dict[int, InputError]:
    """Decode all of `paths` with a progress bar, and return the error of each unreadable one by its index."""
    chunks = (paths[start : start + IMAGES_PER_CHUNK] for start in range(0, len(paths), IMAGES_PER_CHUNK))
    errors: dict[int, InputError] = {}
    checked_count = 0
    with show_progress("Checking images", len(paths)) as advance:
        for crops in map_in_threads(lambda chunk: decode_shrunk(chunk, 1, 1), chunks):
            errors |= {index: crop for index, crop in enumerate(crops, checked_count) if isinstance(crop, InputError)}
            checked_count += len(crops)
            advance(len(crops))
    return errors


def _to_rgb_mode(image: Image.Image) -> Image.Image:
    """Convert `image` to RGB mode, without a copy if it already has that mode."""
    return image if image.mode == "RGB" else image.convert("RGB")
