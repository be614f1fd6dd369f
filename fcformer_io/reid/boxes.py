"""Parse and validate a CSV file's bounding boxes, which locate crops in larger images."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fcformer_io.errors import InputError
from fcformer_io.fragments import Box
from fcformer_io.images import read_header

_BOX_HEADERS = ("bbox", "box", "boundingbox", "xywh", "tlwh")
_CORNER_BOX_HEADERS = ("xyxy", "tlbr", "bboxxyxy")
_SIZE_COLUMN_SETS = ("x y w h", "x y width height", "left top width height", "xmin ymin width height")
_CORNER_COLUMN_SETS = ("x1 y1 x2 y2", "xmin ymin xmax ymax", "left top right bottom")
_PREFIXES = ("", "bbox", "box", "bb")
_SAMPLE_SIZE = 200
_MAX_CROP_HEIGHT = 640
_TOLERANCE = 2  # pixels, for rounding
_MIN_FRAME_WIDTH = 256
_MIN_CROP_ASPECT_RATIO = 1.4
_FORMAT_HINT = (
    "Write each box as left, top, width and height in pixels, or name four columns x1, y1, x2 and y2. "
    "If the files are crops already, remove the boxes' columns."
)


class BoxColumns(NamedTuple):
    """The columns of a CSV file that contain its boxes."""

    indices: list[int]
    """The index of one column that contains four numbers, or the indices of four columns."""
    are_corners: bool
    """Whether the last two numbers are right and bottom instead of width and height."""


def find_box_columns(names: Sequence[str]) -> BoxColumns | None:
    """Return the box columns among the header `names`, which are lowercase and alphanumeric, or None."""
    for name in (*_BOX_HEADERS, *_CORNER_BOX_HEADERS):
        if name in names:
            return BoxColumns([names.index(name)], name in _CORNER_BOX_HEADERS)
    for prefix in _PREFIXES:
        for column_set in (*_SIZE_COLUMN_SETS, *_CORNER_COLUMN_SETS):
            expected_names = [prefix + name for name in column_set.split()]
            if set(expected_names) <= set(names):
                return BoxColumns([names.index(name) for name in expected_names], column_set in _CORNER_COLUMN_SETS)
    return None


def parse_box(cells: Sequence[str], are_corners: bool) -> Box | None:
    """Parse one cell with four numbers, or four cells, to a box clipped at 0. Return None if they are empty.

    Raises:
        ValueError: With a message that continues the sentence "The box ...".
    """
    text = " ".join(cell.replace(",", ".") for cell in cells) if len(cells) > 1 else cells[0]
    tokens = [token for token in re.split(r"[\s,;\[\]()]+", text) if token]
    if not tokens:
        return None
    try:
        numbers = [float(token) for token in tokens]
        left, top, third, fourth = numbers
    except ValueError:
        raise ValueError(f"is not four numbers. {_FORMAT_HINT}") from None
    if not all(math.isfinite(number) and abs(number) < 10**8 for number in numbers):
        raise ValueError(f"is not four numbers. {_FORMAT_HINT}")
    if 0 < max(numbers) <= 1:
        raise ValueError(f"must be in pixels, but looks normalized to [0, 1]. {_FORMAT_HINT}")
    right = third if are_corners else left + third
    bottom = fourth if are_corners else top + fourth
    clipped_left = max(round(left), 0)
    clipped_top = max(round(top), 0)
    return Box(clipped_left, clipped_top, max(round(right) - clipped_left, 0), max(round(bottom) - clipped_top, 0))


def has_precropped_images(file_boxes: Sequence[tuple[Path, Box]], table: Path) -> bool:
    """Return whether the files in `file_boxes` are already crops, whose boxes refer to the original frames.

    It is judged from the image sizes of a sample of about 200. If none of them is readable, the result is False.

    Raises:
        InputError: If the boxes of the CSV file `table` fit the images neither as frames nor as crops.
    """
    sample = []
    for file, box in file_boxes[:: max(1, len(file_boxes) // _SAMPLE_SIZE)]:
        try:
            sample.append((box, *read_header(file).upright_size))
        except InputError:
            continue  # reported when the image is decoded
    if not sample:
        return False
    same_size_count = sum(
        abs(box.height - height) + abs(box.width - width) <= _TOLERANCE for box, height, width in sample
    )
    if 2 * same_size_count > len(sample):
        return True
    overflow_count = sum(
        box.left + box.width > w + _TOLERANCE or box.top + box.height > h + _TOLERANCE for box, h, w in sample
    )
    fit_as_corners = all(
        b.left < b.width <= w + _TOLERANCE and b.top < b.height <= h + _TOLERANCE for b, h, w in sample
    )
    are_small_and_upright = all(
        _MIN_CROP_ASPECT_RATIO * width <= height <= _MAX_CROP_HEIGHT for _, height, width in sample
    )
    if are_small_and_upright and 10 * overflow_count > len(sample):
        return True
    if fit_as_corners and 10 * overflow_count > len(sample):
        raise InputError(f"The boxes of {table} look like two corners each. Rename their column to xyxy.")
    if 2 * overflow_count <= len(sample):
        return False
    if 2 * sum(is_full_frame_size(height, width) for _, height, width in sample) > len(sample):
        raise InputError(f"Most boxes of {table} reach beyond their images. {_FORMAT_HINT}")
    return True


def is_box_format_ambiguous(header_name: str, boxes: Sequence[Box]) -> bool:
    """Return whether `header_name` specifies no box format and all `boxes` are also valid as x1, y1, x2, y2."""
    is_generic_name = header_name in _BOX_HEADERS and header_name not in ("xywh", "tlwh")
    return (
        is_generic_name and any(box.left for box in boxes) and all(b.left < b.width and b.top < b.height for b in boxes)
    )


def is_full_frame_size(height: int, width: int) -> bool:
    """Return whether an image is both larger and wider than a pedestrian crop."""
    return width >= _MIN_FRAME_WIDTH and height < _MIN_CROP_ASPECT_RATIO * width
