"""Rejecting spatial labels that `Occlude` cannot update, and would otherwise return stale."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from fcformer_io.errors import InputError
from oia.frames.samples import (
    SamplePath,
    find_image_paths,
    format_path,
    get_part,
    is_label,
    is_list_of_images,
    is_single_image,
)
from oia.rendering.crop_paster import MIN_IMAGE_SIDE

_BOXES = (
    "must be tv_tensors.BoundingBoxes, which specify their format. Wrap it, or wrap the data set with torchvision's "
    "wrap_dataset_for_transforms_v2"
)
_MASK = "must be a tv_tensors.Mask of the image's size, or instance masks under the key 'masks'"
_KEYPOINTS = "must be under the key 'keypoints' of a target that has boxes or instance masks"
_COORDINATES = "must be tv_tensors.BoundingBoxes, a tv_tensors.Mask, or 'keypoints' beside either"
# "mask" is absent because a caption's attention_mask is not spatial. Masks are recognized by shape.
_REQUIREMENT_BY_KEY = {
    re.compile(r"(.*_)?(b?box(es)?|bndbox)"): _BOXES,
    re.compile(r"(.*_)?(segmentations?|polygons?)"): _MASK,
    re.compile(r"(.*_)?keypoints"): _KEYPOINTS,
}
_TARGET_KEYS = ("masks", "keypoints", "area", "iscrowd")
"""`Target` validates and updates these."""
_SCALAR_TYPES = frozenset((int, float, str))
_MAX_COLUMN_COUNT = 9
"""A rotated box's four corners and its class."""


def reject_stale_labels(sample: Any, has_target: bool) -> None:
    """Raise `InputError` if `sample` has boxes, masks, polygons or keypoints in a form that pasting does not update.

    They are recognized by key, or by shape and values. `has_target` is whether it also has labels that are updated.
    """
    # The usual (image, identity) sample skips the search.
    if (
        type(sample) is tuple
        and sample
        and _SCALAR_TYPES.issuperset(map(type, sample[1:]))
        and is_single_image(sample[0])
    ):
        return
    arrays = list(_find_arrays(sample, (), has_target))
    if not arrays:
        return
    image_paths = find_image_paths(sample)
    if not image_paths:
        return
    batch_shape, image_size = _get_image_shape(get_part(sample, image_paths[0]))
    for path, array in arrays:
        if path in image_paths or _is_rgb_image(array, image_size):
            continue
        if _is_mask(array, batch_shape, image_size):
            raise _create_error(path, _MASK, array)
        # In a target, the first axis is that of the instances.
        leading_shape = tuple(array.shape[:1]) if has_target else batch_shape
        item_shape = _strip_prefix(tuple(array.shape), leading_shape)
        if requirement := _classify_coordinates(array, item_shape, image_size):
            raise _create_error(path, requirement, array)


def _find_arrays(
    part: Any, path: SamplePath, has_target: bool, in_object: bool = False
) -> Iterator[tuple[SamplePath, Any]]:
    """Yield the path and value of each numeric array, tensor or list of numbers in `part`, which is at `path`.

    It searches containers and one level of attributes (`in_object`). It skips PIL images, lists of images and the
    labels that are updated, which include "masks" and "keypoints" if `has_target`. Raises `InputError` for an RLE mask,
    or another key that names boxes, polygons or keypoints.
    """
    if part is None or isinstance(part, str | int | float):
        return
    key = path[-1] if path else None
    is_updated = has_target and not in_object and key in _TARGET_KEYS
    if is_updated or (is_label(part) and not in_object) or isinstance(part, Image.Image) or is_list_of_images(part):
        return
    if isinstance(key, str) and not key.startswith(("num_", "has_")):
        for pattern, requirement in _REQUIREMENT_BY_KEY.items():
            if pattern.fullmatch(key):
                raise _create_error(path, requirement)
    if path and isinstance(part, list | tuple) and _is_numeric_sequence(part):
        with suppress(ValueError):  # ragged lists are searched row by row
            array = np.asarray(part)
            part = array if array.dtype.kind in "biuf" else part
    if isinstance(part, Tensor | np.ndarray):
        if part.ndim and (isinstance(part, Tensor) or part.dtype.kind in "biuf"):
            yield path, part
        return
    children: Any = ()
    if isinstance(part, Mapping):
        if "counts" in part and "size" in part:  # COCO's RLE
            raise _create_error(path, _MASK)
        children = part.items()
    elif isinstance(part, list | tuple):
        children = enumerate(part)
    elif not in_object:  # one level only, since objects can refer to each other
        names = (*getattr(part, "__dict__", ()), *getattr(part, "__slots__", ()))
        children = [(name, getattr(part, name, None)) for name in names]
        in_object = True
    for child_key, child in children:
        yield from _find_arrays(child, (*path, child_key), has_target, in_object)


def _is_numeric_sequence(part: Any) -> bool:
    """Return whether `part` is a number, or a non-empty list or tuple of only numbers, at any depth."""
    if isinstance(part, list | tuple):
        return bool(part) and all(map(_is_numeric_sequence, part))
    return isinstance(part, Number)


def _get_image_shape(image: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the batch and time axes of an image, clip or batch, and its (height, width)."""
    if isinstance(image, list):
        return (len(image),), _get_image_shape(image[0])[1]
    if isinstance(image, Image.Image):
        return (), (image.height, image.width)
    shape = tuple(image.shape)
    return shape[:-3], shape[-2:] if isinstance(image, Tensor) else shape[-3:-1]


def _strip_prefix(shape: tuple[int, ...], prefix: tuple[int, ...]) -> tuple[int, ...]:
    """Return `shape` without its leading axes that equal those of `prefix`, up to the first mismatch."""
    for length in prefix:
        if shape[:1] != (length,):
            break
        shape = shape[1:]
    return shape


def _is_rgb_image(array: Any, image_size: tuple[int, ...]) -> bool:
    """Return whether the shape and dtype of `array` suggest an RGB image, such as a second view, and not a label.

    The image may have any size, except that a channels-last float array must match `image_size`, (height, width).
    """
    shape = tuple(array.shape)[-3:]
    if len(shape) < 3:
        return False
    is_channels_first = shape[0] == 3 and min(shape[1:]) >= MIN_IMAGE_SIDE
    is_channels_last = shape[2] == 3 and min(shape[:2]) >= MIN_IMAGE_SIDE
    dtype_name = str(array.dtype)
    if "float" in dtype_name:  # keypoints are [N, K, 3] too
        return is_channels_first or shape == (*image_size, 3)
    # Three uint8 instance masks have an RGB image's shape, but a maximum of 1.
    return (is_channels_first or is_channels_last) and "uint8" in dtype_name and bool(array.max() != 1)


def _is_mask(array: Any, batch_shape: tuple[int, ...], image_size: tuple[int, ...]) -> bool:
    """Return whether `array`, without its `batch_shape` axes, has a plane of the aspect ratio of `image_size`.

    The plane may be channels-first or channels-last, at any scale of at least `MIN_IMAGE_SIDE` pixels a side.
    """
    shape = _strip_prefix(tuple(array.shape), batch_shape)
    height, width = image_size
    return any(
        len(plane) == 2 and min(plane) >= MIN_IMAGE_SIDE and abs(plane[0] * width - plane[1] * height) < height + width
        for plane in (shape[-2:], shape[-3:-1])
    )


def _classify_coordinates(array: Any, item_shape: tuple[int, ...], image_size: tuple[int, ...]) -> str | None:
    """If `array` looks like boxes or points, return an error message's text on how to pass them. Otherwise None.

    `item_shape` is its shape without batch axes: a box [4] that fits `image_size`, (height, width), or a table of 2 to
    9 columns. Class vectors and homogeneous matrices are not coordinates.
    """
    is_single_box = item_shape == (4,)
    is_table = len(item_shape) in (2, 3) and 2 <= item_shape[-1] <= _MAX_COLUMN_COUNT
    if not (is_single_box or is_table):
        return None
    rows = np.array(array.tolist(), float).reshape(-1, item_shape[-1])
    if not len(rows):
        return _BOXES if rows.shape[1] >= 4 else None
    is_class_vector = np.isin(rows, (0, 1)).all() or np.allclose(rows.sum(axis=1), 1, atol=0.01)
    is_homogeneous_matrix = item_shape in ((3, 3), (4, 4)) and rows[-1, -1] == 1 and not rows[-1, :-1].any()
    if is_class_vector or is_homogeneous_matrix:
        return None
    if is_table:
        return _BOXES if rows.shape[1] == 4 else _COORDINATES
    # Four numbers can also be an identity, a camera and the like, so they must be plausible as a box.
    is_normalized = (rows >= 0).all(axis=1) & (rows <= 1).all(axis=1) & (rows[:, 2:] > 0).all(axis=1)
    is_in_pixels = (rows[:, 2:] >= MIN_IMAGE_SIDE).all(axis=1) & (rows <= image_size[::-1] * 2).all(axis=1)
    return _BOXES if (is_normalized | is_in_pixels).mean() > 0.5 else None


def _create_error(path: SamplePath, requirement: str, array: Any = None) -> InputError:
    """Create the error for a label that `Occlude` cannot update, at the keys `path` of the sample.

    `requirement` is the text that says which form it must have. The shape of `array` is included, if there is one.
    """
    shape = "" if array is None else f", of shape {list(array.shape)},"
    return InputError(
        f"Occlude cannot update this label after pasting: {format_path(path)}{shape} {requirement}. "
        "If it is redundant or does not describe the image's pixels, leave it out of the call."
    )
