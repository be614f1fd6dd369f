"""Validation, decoding and encoding of COCO masks: polygons, uncompressed RLE and compressed RLE."""

import math
from itertools import chain
from typing import Annotated, Any

import cv2
import msgspec
import numpy as np
from pycocotools import mask as coco_mask

from fcformer_io.errors import InputError
from oil.region import Region, compute_bounding_box


class RleMask(msgspec.Struct):
    """A mask in COCO's column-major run-length encoding. `counts` is a string if it is compressed."""

    size: tuple[int, int]
    counts: list[int] | str


_SEGMENTATION_DECODER = msgspec.json.Decoder(list[list[float] | float] | RleMask, strict=False)
_Coordinate = Annotated[float, msgspec.Meta(ge=-1e5, le=1e5)]
_SINGLE_POLYGON_DECODER = msgspec.json.Decoder(
    tuple[Annotated[list[_Coordinate], msgspec.Meta(min_length=6, max_length=4000)]]
)
_MAX_COUNT_BITS = 35
_MAX_PERIMETER = 2_000_000
"""The limit on the total perimeter of a mask's polygons, in pixels."""
_MAX_RECTANGLE_BYTES = 1000
"""The longest JSON that is tested for being a rectangle. It allows for indentation."""


def decode_mask(segmentation: msgspec.Raw, height: int, width: int, approximate: bool = False) -> Region:
    """Rasterize a COCO `segmentation` field, and return the mask cropped to its bounding box.

    Args:
        segmentation: The field's JSON: polygons or RLE.
        height: The image's height in pixels.
        width: The image's width in pixels.
        approximate: Rasterize polygons faster. The mask may be off by one pixel and have an empty margin.

    Raises:
        InputError: The mask is malformed or empty. The message is a clause for the caller to add the file name to.
    """
    try:
        decoded = _SEGMENTATION_DECODER.decode(segmentation)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"segmentation is neither polygons nor RLE ({error})") from error
    if isinstance(decoded, list):
        return _rasterize_polygons(decoded, height, width, approximate)
    if decoded.size != (height, width):
        raise InputError(f"RLE size is {decoded.size[1]} x {decoded.size[0]}, expected {width} x {height}")
    runs = _decode_counts(decoded.counts) if isinstance(decoded.counts, str) else decoded.counts
    # pycocotools does not validate counts: wrong ones overrun the mask or leave it uninitialized.
    if sum(runs) != height * width:
        raise InputError(f"RLE counts sum to {sum(runs):,}, expected {height * width:,} ({width} x {height})")
    if min(runs) < 0:
        raise InputError(f"RLE counts include {min(runs):,}, expected no negative value")
    return crop_mask(np.repeat((np.arange(len(runs)) % 2).astype(np.uint8), runs).reshape(width, height).T)


def parse_single_polygon(segmentation: msgspec.Raw) -> np.ndarray | None:
    """Return the vertices of `segmentation` as float32 [N, 2], or None unless it is exactly one valid polygon."""
    try:
        (points,) = _SINGLE_POLYGON_DECODER.decode(segmentation)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return np.array(points, np.float32).reshape(-1, 2) if len(points) % 2 == 0 else None


def parse_rectangle(segmentation: msgspec.Raw) -> tuple[float, float, float, float] | None:
    """Return the box (left, top, width, height) around a COCO polygon that is a rectangle at any angle; else None."""
    points = parse_single_polygon(segmentation) if len(segmentation) < _MAX_RECTANGLE_BYTES else None
    if points is None or len(np.unique(points, axis=0)) != 4:
        return None
    if cv2.contourArea(points) < 0.98 * math.prod(cv2.minAreaRect(points)[1]):
        return None
    left, top = points.min(axis=0).tolist()
    width, height = np.ptp(points, axis=0).tolist()
    return left, top, width, height


def encode_mask(mask: np.ndarray) -> RleMask:
    """Encode a binary `mask`, [H, W], as compressed RLE."""
    return RleMask(mask.shape, coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode())


def crop_mask(mask: np.ndarray) -> Region:
    """Crop a binary `mask`, uint8 [H, W], to its bounding box. Raise `InputError` if it is empty.

    A column-major array is fastest.
    """
    left, top, width, height = compute_bounding_box(mask)
    if not height:
        raise InputError("the mask covers no pixel")
    return Region(cv2.transpose(mask.T[left : left + width, top : top + height]), top, left)


def _rasterize_polygons(coordinate_lists: list[Any], height: int, width: int, approximate: bool) -> Region:
    """Rasterize the union of `coordinate_lists`, each [x0, y0, x1, y1, ...] in pixels, in a `height` x `width` image.

    Polygons with under 3 vertices are skipped. `approximate` is faster, but can be a pixel off. Raises `InputError` if
    coordinates are malformed or far outside the image, the perimeter is over the limit, or the mask is empty.
    """
    # Some tools omit the outer list of a single polygon.
    if all(isinstance(value, float) for value in coordinate_lists):
        coordinate_lists = [coordinate_lists]
    coordinate_lists = [points for points in coordinate_lists if isinstance(points, list) and len(points) >= 6]
    if not coordinate_lists or any(len(points) % 2 for points in coordinate_lists):
        raise InputError("a polygon needs at least 3 vertices and an even number of coordinates")
    values = coordinate_lists[0] if len(coordinate_lists) == 1 else list(chain(*coordinate_lists))
    xs = values[::2]
    ys = values[1::2]
    extent = (min(xs), min(ys), max(xs), max(ys))
    # pycocotools allocates memory in proportion to edge length, so one outlier vertex can take gigabytes.
    max_coordinate = 2 * max(height, width)
    if max(map(abs, extent)) > max_coordinate or math.isnan(sum(values)):
        raise InputError(f"a polygon has a coordinate that is NaN or far outside the {width} x {height} image")
    polygons = [np.array(points).reshape(-1, 2) for points in coordinate_lists]
    if len(xs) * 3 * max_coordinate > _MAX_PERIMETER and sum(map(_compute_perimeter, polygons)) > _MAX_PERIMETER:
        raise InputError(f"the polygons' perimeter exceeds the limit of {_MAX_PERIMETER:,} pixels")

    # Rasterizing only the bounding box is several times faster than rasterizing the whole image.
    left = max(int(extent[0]) - 1, 0)
    top = max(int(extent[1]) - 1, 0)
    box_height = min(int(extent[3]) + 2, height) - top
    box_width = min(int(extent[2]) + 2, width) - left
    if min(box_height, box_width) < 1:
        raise InputError("the mask covers no pixel")
    if approximate:
        mask = np.zeros((box_height, box_width), np.uint8)
        for points in polygons:
            cv2.fillPoly(mask, [points.astype(np.int32)], (1,), offset=(-left, -top))
        return Region(mask, top, left)
    # pycocotools rounds to fifths of a pixel. Rounding before the shift reproduces its mask, except for rare ties.
    upsampled = [np.trunc(points * 5 + 0.5) - (5 * left, 5 * top) for points in polygons]
    shifted = [((points - (points < 0)) / 5).ravel().tolist() for points in upsampled]
    rles = coco_mask.frPyObjects(shifted, box_height, box_width)
    region = crop_mask(coco_mask.decode(rles[0] if len(rles) == 1 else coco_mask.merge(rles)))
    return Region(region.mask, top + region.top, left + region.left)


def _compute_perimeter(points: np.ndarray) -> float:
    """Return the perimeter of the closed polygon `points`, float [N, 2]."""
    return cv2.arcLength(points.astype(np.float32), closed=True)


def _decode_counts(counts: str) -> list[int]:
    """Decode the `counts` string of a compressed RLE into run lengths. Raise `InputError` if it is corrupt.

    Each character holds five bits of a signed value, low bits first. From the fourth run on, the value is the
    difference from the run two positions before.
    """
    runs: list[int] = []
    value = 0
    bit_count = 0
    for character in counts:
        digit = ord(character) - ord("0")
        if not 0 <= digit < 64 or bit_count >= _MAX_COUNT_BITS:
            raise InputError(f"compressed RLE counts are corrupt at the character {character!r}")
        value += (digit % 32) << bit_count
        bit_count += 5
        if digit < 32:
            signed = value - (1 << bit_count) if digit >= 16 else value
            runs.append(signed + runs[-2] if len(runs) > 2 else signed)
            value = 0
            bit_count = 0
    return runs
