"""Loading of source images and their masks in the same, upright orientation."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from fcformer_io.annotations.instance import Instance
from fcformer_io.errors import InputError
from fcformer_io.images import MAX_IMAGE_PIXELS, ImageHeader, apply_orientation, read_header, read_image, read_rgb
from oil.candidates import BAD_BOX, BAD_IMAGE, BAD_MASK, Candidate, SourceImage, UnusableError
from oil.masks import crop_mask, decode_mask
from oil.region import Region

_MAX_COMPARED_MASKS = 8
_MIN_EDGE_STRENGTH_RATIO = 1.25


def resolve_orientation(image: SourceImage) -> None:
    """Set `image.orientation`, and a missing size, from the file's header. Do nothing if it is already set.

    Some tools annotate the upright image and others the stored pixels, so it is set to the EXIF orientation that the
    masks need, or 1. A remote image with an annotated size gets 1 without a download.

    Raises:
        UnusableError: The file is unreadable, or the annotated size is over the limit or differs from the file's.
    """
    if image.orientation is not None:
        return
    with reject_image_on_error():
        annotated_size = (image.height, image.width)
        if min(annotated_size) < 0 or image.height * image.width > MAX_IMAGE_PIXELS:
            raise InputError(
                f"{image.name} is annotated as {image.width} x {image.height}; the limit is {MAX_IMAGE_PIXELS:,} "
                "pixels."
            )
        if image.is_remote and all(annotated_size):
            image.orientation = 1  # avoids a download; `load_source_image` checks the size
            return
        header = read_header(image.pixel_path if image.path else _read_content(image), _get_display_name(image))
        if not all(annotated_size):
            annotated_size = header.upright_size
            image.height, image.width = annotated_size
        if annotated_size not in (header.upright_size, header[:2]):
            raise _create_size_error(image, header.upright_size)
        is_as_stored = header.orientation != 1 and annotated_size == header[:2]
        if is_as_stored and annotated_size == header.upright_size:
            is_as_stored = _is_annotated_as_stored(image, header.orientation)
        image.orientation = header.orientation if is_as_stored else 1


def load_source_image(image: SourceImage) -> tuple[Image.Image, bytes]:
    """Return `image` decoded as upright RGB, cropped to its `box` if it has one, and its whole file's SHA-256.

    Raises `UnusableError` if it is unreadable or its size differs from the annotated one.
    """
    content = _read_content(image)
    with reject_image_on_error():
        decoded_image = read_image(image.pixel_path if image.box else content, _get_display_name(image))
        if decoded_image.size[::-1] != get_upright_size(image):
            raise _create_size_error(image, decoded_image.size[::-1])
    return decoded_image, hashlib.sha256(content).digest()


def crop_region(decoded_image: Image.Image, region: Region) -> np.ndarray:
    """Return the pixels of `decoded_image` in the bounding box of `region`: uint8 [h, w, 3]."""
    top, left, bottom, right = region.box
    return np.asarray(decoded_image.crop((left, top, right, bottom)))


def get_upright_size(image: SourceImage) -> tuple[int, int]:
    """Return the height and width of `image` with its orientation applied."""
    return ImageHeader(image.height, image.width, image.orientation or 1).upright_size


def decode_upright_mask(image: SourceImage, annotation: Instance, approximate: bool = False) -> Region:
    """Rasterize the mask of `annotation`, an object of `image`, in the coordinates of the EXIF-upright image.

    `approximate` is faster, but can be a pixel off. Raises `UnusableError` if the mask is malformed or empty, or the
    image's header is unusable.
    """
    resolve_orientation(image)
    try:
        return _apply_region_orientation(
            decode_mask(annotation.segmentation, image.height, image.width, approximate), image, image.orientation or 1
        )
    except InputError as error:
        raise UnusableError(BAD_MASK, f"An object in {image.name} has a bad mask: {error}.") from error


def create_upright_box_mask(image: SourceImage, annotation: Instance) -> Region:
    """Return the box of `annotation`, clipped to `image`, as a filled mask in upright coordinates.

    Raises `UnusableError` if there is no box, a clipped side is under 2 pixels, or the image's header is unusable.
    """
    resolve_orientation(image)
    left, top, width, height = annotation.box or (0, 0, 0, 0)
    upper_bounds = (image.width, image.height) * 2
    left, top, right, bottom = (
        np.rint(np.clip((left, top, left + width, top + height), 0, upper_bounds)).astype(int).tolist()
    )
    if min(right - left, bottom - top) < 2:
        raise UnusableError(BAD_BOX, f"A box in {image.name} lies outside its {image.width} x {image.height} pixels.")
    return _apply_region_orientation(
        Region(np.ones((bottom - top, right - left), np.uint8), top, left), image, image.orientation or 1
    )


def decode_region(candidate: Candidate) -> Region:
    """Return the mask of `candidate` in upright coordinates, or its filled box if it is not yet segmented.

    Raises `UnusableError` for an invalid mask, box or image.
    """
    if candidate.region is not None:
        return candidate.region
    return (create_upright_box_mask if candidate.is_box else decode_upright_mask)(candidate.image, candidate.annotation)


def _apply_region_orientation(region: Region, image: SourceImage, orientation: int) -> Region:
    """Return `region`, a mask in the stored pixels of `image`, rotated or flipped by the EXIF `orientation`."""
    if orientation == 1:
        return region
    full_mask = np.zeros((image.height, image.width), np.uint8)
    full_mask[region.window] = region.mask
    return crop_mask(apply_orientation(full_mask, orientation))


def _is_annotated_as_stored(image: SourceImage, orientation: int) -> bool:
    """Return whether the masks follow the image's edges better once the EXIF `orientation` is applied to them.

    This decides for orientations that preserve the size, such as a 180 degree rotation.
    """
    gray = cv2.cvtColor(read_rgb(_read_content(image), image.name), cv2.COLOR_RGB2GRAY)
    edges = cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    edge_strengths = {1: 0.0, orientation: 0.0}
    for annotation in image.annotations[:_MAX_COMPARED_MASKS]:
        with suppress(InputError):
            decoded_region = decode_mask(annotation.segmentation, image.height, image.width)
            for tested_orientation in edge_strengths:
                region = _apply_region_orientation(decoded_region, image, tested_orientation)
                boundary = region.mask > cv2.erode(region.mask, np.ones((3, 3), np.uint8), borderValue=(0,))
                edge_strengths[tested_orientation] += float(edges[region.window][boundary].sum())
    return edge_strengths[orientation] > _MIN_EDGE_STRENGTH_RATIO * edge_strengths[1]


def _read_content(image: SourceImage) -> bytes:
    """Return the encoded bytes of `image` from its `fetch`, or else its file. Raise `UnusableError` if unreadable."""
    if image.fetch:
        return image.fetch()
    try:
        return Path(str(image.path)).read_bytes()
    except OSError as error:
        raise UnusableError(BAD_IMAGE, f"Cannot read {image.path}: {error.strerror}.") from error


def _get_display_name(image: SourceImage) -> str:
    """Return the path of `image`, with its box if it has one, or its name if it has no path."""
    return str(image.pixel_path) if image.path else image.name


def _create_size_error(image: SourceImage, size: tuple[int, ...]) -> InputError:
    """Return the error for an `image` whose actual `size`, (height, width), differs from its annotated size."""
    actual_size = f"{size[1]} x {size[0]}"
    return InputError(
        f"{_get_display_name(image)} is {actual_size} but is annotated as {image.width} x {image.height}."
    )


@contextmanager
def reject_image_on_error() -> Iterator[None]:
    """Convert an `InputError` to an `UnusableError`, which rejects one image and lets the build continue."""
    try:
        yield
    except UnusableError:
        raise
    except InputError as error:
        raise UnusableError(BAD_IMAGE, str(error)) from error
