"""Finding and replacing the images and labels in a torchvision sample: nested tuples, lists and dicts."""

import copy
import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors

type SamplePath = tuple[Any, ...]
"""The path from a sample to one of its parts, as keys and indices."""

_BOX_KEYS = ("boxes", "bboxes", "bbox")
_LEAF_KEYS = (*_BOX_KEYS, "labels", "masks", "keypoints", "area", "iscrowd", "segmentation", "category_id")


def iter_parts(sample: Any, path: SamplePath = ()) -> Iterator[tuple[SamplePath, Any]]:
    """Yield the keys and indices that lead to each leaf of the nested `sample`, after `path`, and the leaf's value.

    A list of images is one leaf, and so is the value of a standard target key such as "masks".
    """
    is_leaf = (path and path[-1] in _LEAF_KEYS) or is_list_of_images(sample)
    if is_leaf or not isinstance(sample, Mapping | tuple | list):
        yield path, sample
        return
    for key, part in sample.items() if isinstance(sample, Mapping) else enumerate(sample):
        yield from iter_parts(part, (*path, key))


def get_part(sample: Any, path: SamplePath) -> Any:
    """Return the part of `sample` that indexing by each key of `path` in turn gives; `sample` for an empty `path`."""
    return functools.reduce(operator.getitem, path, sample)


def format_path(path: SamplePath) -> str:
    """Format `path` for an error message: its last key if that is a string, or else all of its indices."""
    return repr(path[-1]) if path and isinstance(path[-1], str) else f"the sample's part {list(path)}"


def replace_parts(sample: Any, part_by_path: Mapping[SamplePath, Any]) -> Any:
    """Return a copy of the nested `sample` with new values, keyed in `part_by_path` by tuples of keys and indices.

    Only the containers on those paths are copied.
    """
    if () in part_by_path:
        return part_by_path[()]
    result = list(sample) if isinstance(sample, tuple) else copy.copy(sample)
    for key in {path[0] for path in part_by_path}:
        nested_parts = {path[1:]: part for path, part in part_by_path.items() if path[0] == key}
        result[key] = replace_parts(sample[key], nested_parts)
    return getattr(type(sample), "_make", tuple)(result) if isinstance(sample, tuple) else result


def contains_labels(sample: Any) -> bool:
    """Return whether `sample` contains spatial labels: boxes, masks or keypoints.

    A dict with only "image_id" counts, because torchvision's COCO wrapper returns it for an image without instances.
    """
    if isinstance(sample, Mapping) and sample.keys() == {"image_id"}:
        return True
    if isinstance(sample, Mapping) and not sample.keys().isdisjoint((*_BOX_KEYS, "masks")):
        return True
    if isinstance(sample, Mapping | tuple | list):
        return any(map(contains_labels, sample.values() if isinstance(sample, Mapping) else sample))
    return is_label(sample)


def is_label(part: Any) -> bool:
    """Return whether `part` is a spatial label: a single-channel PIL mask, or a `TVTensor` but no image or video."""
    if isinstance(part, Image.Image):
        return len(part.getbands()) == 1
    return isinstance(part, tv_tensors.TVTensor) and not isinstance(part, tv_tensors.Image | tv_tensors.Video)


def is_single_image(part: Any) -> bool:
    """Return whether `part` is one color image: a PIL image, an array [H, W, 3] or a tensor [3, H, W]."""
    if isinstance(part, np.ndarray):
        return part.ndim == 3 and part.shape[-1] == 3
    if isinstance(part, Image.Image):
        return not is_label(part)
    return (_is_plain_array(part) or isinstance(part, tv_tensors.Image)) and part.ndim == 3 and len(part) == 3


def _is_plain_array(part: Any) -> bool:
    """Return whether `part` is an array, or a tensor other than a `TVTensor`, such as an `nn.Parameter`."""
    return isinstance(part, Tensor | np.ndarray) and not isinstance(part, tv_tensors.TVTensor)


def is_list_of_images(part: Any) -> bool:
    """Return whether `part` is a non-empty list of single color images."""
    return isinstance(part, list) and bool(part) and all(map(is_single_image, part))


def find_image_paths(sample: Any, include_all_arrays: bool = False) -> list[SamplePath]:
    """Return the tuple of keys and indices that leads to each image, clip or batch in the nested `sample`.

    As in torchvision, plain tensors and arrays count only if there is no image of another type, and then only the first
    one counts, unless `include_all_arrays` is true.
    """
    parts = [(path, part) for path, part in iter_parts(sample) if not (path and path[-1] in _LEAF_KEYS)]
    image_types = Image.Image | tv_tensors.Image | tv_tensors.Video | list
    typed_paths = [path for path, part in parts if isinstance(part, image_types) and not is_label(part)]
    if typed_paths:
        return typed_paths
    array_paths = [path for path, part in parts if _is_plain_array(part) and part.ndim > 2]
    return array_paths if include_all_arrays else array_paths[:1]
