"""labelme's format: a JSON file for each image, in which the shapes of one label and group are one object."""

import io
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np
from PIL import Image

from fcformer_io.annotations.extra_fields import FieldDefaults, update_occlusion_field
from fcformer_io.annotations.image_paths import ImageFinder, get_base_name
from fcformer_io.annotations.instance import (
    ImageEdit,
    Instance,
    InstanceEdit,
    Key,
    RotatedInstance,
    encode_raw,
    shrink_box,
)
from fcformer_io.annotations.json_documents import (
    ANY_DECODER,
    Document,
    LabelmeShape,
    parse_json,
    read_content,
    read_document,
)
from fcformer_io.errors import InputError
from fcformer_io.images import read_rgb

type _Shape = dict[str, Any]

_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(48) / 48)
_BOX_TYPES = ("rectangle", "oriented_rectangle")
_MASK_TYPES = ("polygon", "circle", "mask")
_INVALID_POLYGONS = [[0.0]]  # fails to decode, so that it is counted and named like any other invalid mask


@dataclass(slots=True)
class LabelmeLabels:
    """One image's objects in a labelme JSON file. It implements `ImageLabels`."""

    file: Path
    image_name: str
    image_size: tuple[int, int]
    has_embedded_image: bool
    instances: list[Instance]
    """Each has its label as `category_id`."""
    shape_indices: list[list[int]]
    """For each instance, the indices of its shapes."""
    point_labels: list[str]
    """The label of each point and line that is not part of an instance."""
    image_file: str | None = None
    """Set by `locate_image`."""

    @property
    def category_ids(self) -> list[Key]:
        return [instance.category_id for instance in self.instances]

    @property
    def declared_size(self) -> None:
        return None

    def locate_image(self, image_root: Path, finder: ImageFinder) -> str | None:
        """Return the path of the image that `image_name` names, or None, and store it in `image_file`."""
        name = self.image_name
        # A bare name means "beside this file", so a file of that name elsewhere is another image.
        is_elsewhere = get_base_name(name) != name or not self.file.absolute().is_relative_to(image_root.absolute())
        recursive = is_elsewhere and not self.has_embedded_image
        self.image_file = finder.locate([name], [image_root, image_root / "images"], recursive).get(name)
        return self.image_file

    def read_instances(self, height: int, width: int) -> list[Instance]:
        """Return the objects. Raise `InputError` if a shape is invalid, or the file states another image size."""
        if all(self.image_size) and self.image_size != (height, width):
            raise InputError(
                f"{self.image_file} is {width} x {height}, but {self.file} has it as "
                f"{self.image_size[1]} x {self.image_size[0]}."
            )
        for instance in self.instances:
            if instance.segmentation == encode_raw(_INVALID_POLYGONS) or not (instance.has_mask or instance.bbox):
                raise InputError(f"In {self.file}, a shape labeled {instance.category_id!r} has invalid points.")
        return self.instances

    def encode_edit(self, edit: ImageEdit) -> bytes:
        """Return the file's JSON with `edit` applied. An embedded image is replaced with the occluded one."""
        document = parse_json(read_content(self.file), self.file, ANY_DECODER)
        shapes = document["shapes"]
        used_ids = [shape.get("group_id") for shape in shapes]
        group_ids = itertools.count(1 + max((item for item in used_ids if isinstance(item, int)), default=0))
        replacements: dict[int, list[_Shape]] = {}
        for indices, before, after in zip(self.shape_indices, self.instances, edit.edits, strict=True):
            replacements |= {index: [] for index in indices}
            if after:
                members = [shapes[index] for index in indices]
                replacements |= zip(indices, _update_shapes(members, before, after, edit, group_ids), strict=True)
        document["shapes"] = [new for index, shape in enumerate(shapes) for new in replacements.get(index, [shape])]
        document["shapes"] += self._create_shapes(shapes, edit.additions, group_ids)
        if self.has_embedded_image:  # labelme prefers these pixels to the file's
            document["imageData"] = edit.image_file.read_bytes()
        if self.image_file:
            document["imagePath"] = Path(os.path.relpath(self.image_file, self.file.parent)).as_posix()
        return msgspec.json.format(msgspec.json.encode(document), indent=2)

    def _create_shapes(
        self, shapes: list[_Shape], additions: list[InstanceEdit], group_ids: Iterator[int]
    ) -> Iterator[_Shape]:
        """Yield labelme shapes for the pasted `additions`: boxes if the file's `shapes` are boxes, else polygons.

        `group_ids` supplies unused values of `group_id`.
        """
        defaults = FieldDefaults(({**shape, "points": None} for shape in shapes), depth=1)
        shape_types = {shape.get("shape_type") or "polygon" for shape in shapes}
        are_grouped = all(shape.get("group_id") is not None for shape in shapes)
        for addition in additions:
            instance = addition.instance
            fields = {name: None if name == "mask" else value for name, value in defaults.create_fields().items()}
            shape = _update_flags(fields, addition) | {"label": instance.category_id}
            shape["group_id"] = next(group_ids) if are_grouped else None
            if shape_types.isdisjoint(_BOX_TYPES) or not shape_types.isdisjoint(_MASK_TYPES):
                yield from _create_polygon_shapes(shape, instance, group_ids)
            else:
                example = next(other for other in shapes if other.get("shape_type") in _BOX_TYPES)
                points = _get_box_points(instance.edges, len(example["points"]))
                yield shape | {"shape_type": example["shape_type"], "points": points}


def parse_labelme(file: Path, document: Document) -> LabelmeLabels:
    """Group the shapes of `document` into objects. Points and lines enclose no area, and belong to none."""
    shapes = document.shapes or []
    groups: dict[tuple[str, object], list[int]] = defaultdict(list)
    boxes = []
    points = []
    for index, shape in enumerate(shapes):
        key = (shape.label or "", ("single", index) if shape.group_id is None else ("group", shape.group_id))
        if shape.shape_type in _BOX_TYPES:
            boxes.append((key, index))
        elif (shape.shape_type or "polygon") in _MASK_TYPES:
            groups[key].append(index)
        else:
            points.append(key)
    instances = [
        Instance(None, label, encode_raw([polygon for index in indices for polygon in _read_polygons(shapes[index])]))
        for (label, _), indices in groups.items()
    ]
    shape_indices = list(groups.values())
    for key, index in boxes:
        if key in groups:
            groups[key].append(index)
        else:
            instances.append(_read_box(shapes[index]))
            shape_indices.append([index])
    size = (document.image_height or 0, document.image_width or 0)
    has_embedded_image = len(document.image_data) > len(b"null")
    point_labels = [key[0] for key in dict.fromkeys(points) if key not in groups]
    return LabelmeLabels(file, document.image_path, size, has_embedded_image, instances, shape_indices, point_labels)


def read_embedded_image(file: Path) -> bytes:
    """Return the encoded image in the `imageData` of `file`. Raise `InputError` if it is not Base64."""
    document = read_document(file)
    with suppress(msgspec.DecodeError):
        if isinstance(document, Document):
            return msgspec.json.decode(document.image_data, type=bytes)
    raise InputError(f"The imageData of {file} is not valid Base64.")


def _read_points(shape: LabelmeShape) -> np.ndarray:
    """Return the x and y of `shape`, float64 [n, 2]. Raise `msgspec.DecodeError` unless they are number pairs."""
    return np.array(msgspec.json.decode(shape.points, type=list[tuple[float, float]])).reshape(-1, 2)


def _read_box(shape: LabelmeShape) -> Instance:
    """Return the instance of a rectangle `shape`. It has no `bbox` if the points are invalid.

    A rectangle has two opposite corners or, in some forks of labelme, all four.
    """
    instance = Instance(None, shape.label or "")
    with suppress(msgspec.DecodeError, ValueError):
        points = _read_points(shape)
        if shape.shape_type == "oriented_rectangle" and len(points) == 4:
            instance = RotatedInstance(None, instance.category_id, corners=tuple(points.ravel().tolist()))
        return instance.with_corners(*points.min(axis=0).tolist(), *points.max(axis=0).tolist())
    return instance


def _read_polygons(shape: LabelmeShape) -> list[list[float]]:
    """Convert a polygon, circle or mask `shape` to COCO polygons, or to `_INVALID_POLYGONS` if it is invalid."""
    with suppress(msgspec.DecodeError, ValueError):
        points = _read_points(shape)
        if shape.shape_type not in ("circle", "mask"):
            return [points.ravel().tolist()]
        first, second = points
        if shape.shape_type == "circle":
            ring = complex(*first) + np.hypot(*(second - first)) * _UNIT_CIRCLE
            return [np.column_stack([ring.real, ring.imag]).ravel().tolist()]
        # The mask's top left corner is the first point. Contours run through the centers of pixels.
        mask = (read_rgb(shape.mask or b"")[..., 0] > 0).astype(np.uint8)
        contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        return [(contour[:, 0] + first + 0.5).ravel().tolist() for contour in contours]
    return _INVALID_POLYGONS


def _get_box_points(box: np.ndarray, point_count: int) -> list[list[float]]:
    """Return the four corners of `box` (left, top, right, bottom) if `point_count` is 4, else two opposite ones."""
    indices = [[0, 1], [2, 1], [2, 3], [0, 3]] if point_count == 4 else [[0, 1], [2, 3]]
    return box[indices].tolist()


def _update_flags(shape: _Shape, edit: InstanceEdit) -> _Shape:
    """Return a copy of the labelme `shape` with its occluded flags and visibility updated for `edit`."""
    return {name: update_occlusion_field(name, value, edit) for name, value in shape.items()}


def _create_polygon_shapes(template: _Shape, instance: Instance, group_ids: Iterator[int]) -> list[_Shape]:
    """Return a copy of the labelme shape `template` for each polygon of `instance`, with that polygon's points.

    Several polygons share a `group_id`: that of `template`, or else the next of `group_ids`.
    """
    polygons = instance.decode_polygons()
    shape = template | {"shape_type": "polygon"}
    if shape.get("mask"):
        shape["mask"] = None
    if len(polygons) > 1 and shape.get("group_id") is None:
        shape["group_id"] = next(group_ids)
    return [shape | {"points": points.astype(float).tolist()} for points in polygons]


def _update_shapes(
    shapes: list[_Shape], before: Instance, after: InstanceEdit, edit: ImageEdit, group_ids: Iterator[int]
) -> list[list[_Shape]]:
    """Return the new labelme shapes that replace each of one object's `shapes` after occlusion; [] removes one.

    `before` and `after` are the object's labels, and `edit` has the occlusion mask. `group_ids` supplies an unused
    `group_id` if a polygon is cut into pieces.
    """
    shapes = [_update_flags(shape, after) for shape in shapes]
    instance = after.instance
    if instance == before:
        return [[shape] for shape in shapes]
    if isinstance(instance, RotatedInstance):
        return [[shapes[0] | {"points": np.reshape(instance.corners, (4, 2)).tolist()}]]
    if not before.has_mask:
        return [[shapes[0] | {"points": _get_box_points(instance.edges, len(shapes[0]["points"]))}]]
    is_raster = all(shape.get("shape_type") in ("mask", *_BOX_TYPES) for shape in shapes)
    replacements = []
    for shape in shapes:
        if shape.get("shape_type") in _BOX_TYPES:
            replacements.append(_shrink_rectangle(shape, edit.occlusion_mask))
        elif is_raster:
            replacements.append(_erase_mask(shape, edit.occlusion_mask))
        else:
            replacements.append(_create_polygon_shapes(shape, instance, group_ids) if shape is shapes[0] else [])
    return replacements


def _shrink_rectangle(shape: _Shape, occlusion_mask: np.ndarray) -> list[_Shape]:
    """Return [`shape`] with its rectangle shrunk to the pixels outside `occlusion_mask`, bool [H, W]; [] if none.

    A rotated or invalid rectangle is not changed.
    """
    instance = _read_box(LabelmeShape(points=encode_raw(shape.get("points"))))
    if shape["shape_type"] != "rectangle" or not instance.box:
        return [shape]
    box = shrink_box(instance.edges, occlusion_mask)
    return [] if box is None else [shape | {"points": _get_box_points(box, len(shape["points"]))}]


def _erase_mask(shape: _Shape, occlusion_mask: np.ndarray) -> list[_Shape]:
    """Return [`shape`], a labelme mask, without the pixels under `occlusion_mask`, bool [H, W]; [] if none remain.

    Its embedded PNG and its two corner points are cropped to what remains.
    """
    height, width = occlusion_mask.shape
    points = np.argwhere(read_rgb(msgspec.convert(shape["mask"], bytes))[..., 0])[:, ::-1]
    points += np.array(shape["points"][0], float).astype(int)
    points = points[((points >= 0) & (points < (width, height))).all(axis=1)]
    points = points[~occlusion_mask[points[:, 1], points[:, 0]]]
    if not len(points):
        return []
    corners = np.array([points.min(axis=0), points.max(axis=0)])
    points -= corners[0]
    mask = np.zeros(points.max(axis=0)[::-1] + 1, np.uint8)
    mask[points[:, 1], points[:, 0]] = 1
    stream = io.BytesIO()
    Image.fromarray(mask).save(stream, "PNG")
    return [shape | {"points": corners.astype(float).tolist(), "mask": stream.getvalue()}]
