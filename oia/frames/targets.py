"""Reading the instances of a torchvision target, and updating its labels after pasting."""

from collections.abc import Hashable
from numbers import Real
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from fcformer_io.errors import InputError
from oia.frames.frame import MIN_OPAQUE_ALPHA, Frame
from oia.frames.labels import (
    EMPTY_REGION,
    Instance,
    compute_box,
    crop_to_region,
    find_components,
    mark_occluded_keypoints,
    to_corners,
)
from oia.frames.samples import SamplePath, format_path, is_label, iter_parts

_BoxFormat = tv_tensors.BoundingBoxFormat
_INSTANCE_KEYS = ("labels", "masks", "keypoints", "area", "iscrowd")


class Target:
    """Finds the labels of one frame in a torchvision target, converts them to instances, and computes their updates.

    Raises `InputError` if the labels' lengths or sizes disagree, or there are keypoints without boxes or masks.

    Args:
        target: A sample, or a part of one, that contains the labels.
        size: The image's height and width.
        ignore: The value of occluded pixels in a semantic mask.
        subject_labels: The labels that may be occluded. None selects all, except a semantic mask's 0 and `ignore`.

    Attributes:
        instances: One for each box or instance mask. With only a semantic mask, one for each connected component.
    """

    def __init__(self, target: Any, size: tuple[int, int], ignore: int, subject_labels: list[Any] | None) -> None:
        self._size = size
        self._ignore = ignore
        self._part_by_path = dict(iter_parts(target))
        self._path_by_field: dict[str, SamplePath] = {}
        self._semantic_mask_paths: list[SamplePath] = []
        self._find_fields()
        self._has_instances = not self._path_by_field.keys().isdisjoint(("boxes", "masks"))
        if self._has_instances:
            self.instances = self._read_instances()
            if subject_labels and "labels" in self._path_by_field:
                self._check_subjects(subject_labels, self._path_by_field["labels"])
        elif "keypoints" in self._path_by_field:
            raise InputError("The target has keypoints but no boxes or instance masks to assign them to. Add boxes.")
        elif self._semantic_mask_paths:
            path = self._semantic_mask_paths[0]
            if subject_labels:
                self._check_subjects(subject_labels, path)
            semantic_mask = _to_numpy(self._part_by_path[path]).reshape(size)
            self.instances = _extract_instances(semantic_mask, ignore, subject_labels)
        else:
            self.instances = []

    @property
    def is_missing_labels(self) -> bool:
        """Whether the target has boxes or instance masks but no class labels for them."""
        return bool(self.instances) and self._has_instances and "labels" not in self._path_by_field

    def compute_updates(self, frame: Frame, amodal: bool) -> dict[SamplePath, Any]:
        """Return the target's boxes, masks, keypoints and other labels as they are after the pastes on `frame`.

        Each keeps its type, and its key is its sequence of keys and indices in the target. If `amodal`, boxes, masks
        and areas keep their occluded parts. Labeled occluders are appended. The result is {} if nothing was pasted.
        """
        if not frame.pastes:
            return {}
        updates = {}
        if self._has_instances:
            updaters = {
                "boxes": lambda boxes: _update_boxes(boxes, frame, amodal),
                "masks": lambda masks: _update_masks(masks, frame, amodal),
                "keypoints": lambda keypoints: _update_keypoints(keypoints, frame),
                "area": lambda areas: _update_areas(areas, frame, amodal),
                "labels": lambda labels: _append_values(labels, [obj.instance.label for obj in frame.added_objects]),
                "iscrowd": lambda flags: _append_values(flags, [0] * len(frame.added_objects)),
            }
            updates = {path: updaters[field](self._part_by_path[path]) for field, path in self._path_by_field.items()}
        for path in () if amodal else self._semantic_mask_paths:
            updates[path] = self._update_semantic_mask(self._part_by_path[path], frame)
        return updates

    def find_occluded_keypoints(self, frame: Frame) -> Tensor | None:
        """Return whether each keypoint is labeled and under a paste on `frame`, or None without keypoints.

        The result is bool [instances, K], and includes the pasted instances.
        """
        if "keypoints" not in self._path_by_field:
            return None
        points = _parse_keypoints(self._get_field("keypoints"), len(frame.original_objects))
        is_labeled = (points[..., 2:] > 0).all(axis=-1)
        return torch.from_numpy(
            np.pad(frame.is_occluded_at(points) & is_labeled, ((0, len(frame.added_objects)), (0, 0)))
        )

    def _get_field(self, field: str) -> Any:
        return self._part_by_path[self._path_by_field[field]]

    def _find_fields(self) -> None:
        """Record where the target has its boxes, labels, masks, keypoints, areas and semantic masks, by type or by key.

        Raises `InputError` if a field occurs twice, or a semantic mask is not of the image's size.
        """
        for path, part in self._part_by_path.items():
            key = path[-1] if path else None
            field = key if key in _INSTANCE_KEYS else None
            if isinstance(part, tv_tensors.BoundingBoxes):
                field = "boxes"
            elif isinstance(part, tv_tensors.KeyPoints):
                field = "keypoints"
            elif is_label(part) and (key != "masks" or np.ndim(part) == 2):
                is_single_plane = isinstance(part, Image.Image) or part.shape[:-2].numel() == 1
                field = None if is_single_plane else "masks"
                if is_single_plane:
                    self._check_size(path, _to_numpy(part).shape[-2:])
                    self._semantic_mask_paths.append(path)
            if field in self._path_by_field:
                raise InputError(
                    f"The target must have one set of {field}, got both {format_path(self._path_by_field[field])} and "
                    f"{format_path(path)}. Pass only one of them."
                )
            if field:
                self._path_by_field[field] = path
        if "boxes" in self._path_by_field:
            self._find_positional_fields(len(self._get_field("boxes")))

    def _find_positional_fields(self, box_count: int) -> None:
        """Record the paths of the labels and masks of `box_count` boxes in a tuple such as (image, boxes, labels).

        Unless those fields were found by key, an integer tensor [box_count] is the labels, and a binary mask
        [box_count, H, W] that was taken as semantic becomes the instance masks.
        """
        for path, part in self._part_by_path.items():
            if not isinstance(part, Tensor) or part.shape[:1] != (box_count,) or not path or isinstance(path[-1], str):
                continue
            if part.ndim == 1 and not part.is_floating_point():
                self._path_by_field.setdefault("labels", path)
            elif (
                part.ndim == 3
                and path in self._semantic_mask_paths
                and "masks" not in self._path_by_field
                and part.max() <= 1
            ):
                self._path_by_field["masks"] = path
                self._semantic_mask_paths.remove(path)

    def _read_instances(self) -> list[Instance]:
        """Combine the per-instance fields into instances. Without boxes, each box is computed from the mask.

        Raises `InputError` if the fields' lengths or image sizes disagree, or the labels or keypoints have a wrong
        shape.
        """
        fields = {field: self._get_field(field) for field in self._path_by_field}
        reference_field = "boxes" if "boxes" in fields else "masks"
        instance_count = len(fields[reference_field])
        for field, part in fields.items():
            length = len(part) if isinstance(part, list | tuple) or getattr(part, "shape", None) else "no sequence"
            if length != instance_count:
                raise InputError(
                    f"{format_path(self._path_by_field[field])} must have one entry for each of the target's "
                    f"{instance_count} {reference_field}, got {length}. If you use SanitizeBoundingBoxes, note that "
                    "it filters only the fields that its labels_getter returns."
                )
        if "keypoints" in fields:
            _parse_keypoints(fields["keypoints"], instance_count)  # validates the shape even if nothing is pasted
        masks: list[Any] = [None] * instance_count
        if "masks" in fields:
            planes = _to_planes(fields["masks"])
            for plane in planes:
                self._check_size(self._path_by_field["masks"], plane.shape)
            masks = list(map(crop_to_region, planes))
        if "boxes" in fields:
            self._check_size(self._path_by_field["boxes"], fields["boxes"].canvas_size)
            boxes = _read_boxes(fields["boxes"])
        else:
            boxes = list(map(compute_box, masks))
            masks = [mask if mask else EMPTY_REGION for mask in masks]
        labels = _to_numpy(fields["labels"]).tolist() if "labels" in fields else [None] * instance_count
        crowd_flags = _to_numpy(fields["iscrowd"]).tolist() if "iscrowd" in fields else [False] * instance_count
        if not all(isinstance(label, Hashable) for label in labels):
            raise InputError(
                f"{format_path(self._path_by_field['labels'])} must contain one number or string for each instance, "
                f"got shape {list(_to_numpy(fields['labels']).shape)}."
            )
        return list(map(Instance, labels, boxes, masks, crowd_flags))

    def _check_subjects(self, subject_labels: list[Any], path: SamplePath) -> None:
        """Raise `InputError` if the dtype of the labels at `path` cannot represent one of `subject_labels`."""
        labels = _to_numpy(self._part_by_path[path])
        if not labels.size or labels.dtype.kind not in "biufU":
            return
        is_text = labels.dtype.kind == "U"
        for subject in subject_labels:
            if is_text:
                can_match = isinstance(subject, str)
            else:
                can_match = isinstance(subject, Real) and np.array(subject).astype(labels.dtype).item() == subject
            if not can_match:
                raise InputError(
                    f"`subjects` contains {subject!r}, which cannot match {format_path(path)}: its values are "
                    f"{'strings' if is_text else labels.dtype}, such as {labels.flat[0].item()!r}. "
                    "Specify `subjects` by the values that the target uses."
                )

    def _check_size(self, path: SamplePath, size: tuple[int, ...]) -> None:
        """Raise `InputError` unless `size`, the height and width of the label at `path`, equals the image's."""
        if tuple(size) != self._size:
            raise InputError(
                f"{format_path(path)} has height and width {tuple(size)}, expected the image's {self._size}. "
                "Apply the same transforms to the image and the target."
            )

    def _update_semantic_mask(self, mask: Any, frame: Frame) -> Any:
        """Return a copy of `mask` with `ignore` under the pastes on `frame`, or 0 if its dtype is bool or float.

        In a target without boxes or instance masks, a labeled occluder's pixels get its label instead. Raises
        `InputError` if an integer dtype cannot represent `ignore`.
        """
        values = _to_numpy(mask).copy()
        is_integer = values.dtype.kind in "iu"
        if is_integer and not np.iinfo(values.dtype).min <= self._ignore <= np.iinfo(values.dtype).max:
            raise InputError(f"`ignore` must be in the range of the mask's dtype {values.dtype}, got {self._ignore}.")
        plane = values.reshape(self._size)
        plane[frame.alpha >= MIN_OPAQUE_ALPHA] = self._ignore if is_integer else 0
        for obj in () if self._has_instances else frame.added_objects:
            plane[obj.amodal_region.window][obj.visible_mask > 0] = obj.instance.label
        return _convert_like(mask, values)


def _extract_instances(semantic_mask: np.ndarray, ignore: int, subject_labels: list[Any] | None) -> list[Instance]:
    """Return an instance for each connected component of each of `subject_labels` in `semantic_mask`, [H, W].

    If `subject_labels` is None, all values but 0 and `ignore` are merged, since they may be the parts of one body.
    """
    if subject_labels is None:
        planes = {None: (semantic_mask != 0) & (semantic_mask != ignore)}
    else:
        planes = {label: semantic_mask == label for label in subject_labels}
    return [instance for label, plane in planes.items() for instance in find_components(plane, label)]


def _get_corner_format(boxes: tv_tensors.BoundingBoxes) -> tv_tensors.BoundingBoxFormat:
    """Return XYXYXYXY if `boxes` are rotated, or else XYXY."""
    return _BoxFormat.XYXYXYXY if tv_tensors.is_rotated_bounding_format(boxes.format) else _BoxFormat.XYXY


def _read_boxes(boxes: tv_tensors.BoundingBoxes) -> list[np.ndarray]:
    """Convert each of `boxes` to float64 XYXY [4] or, if they are rotated, to corners [4, 2]."""
    if not boxes.numel():
        return []
    tensor = boxes.as_subclass(Tensor).detach().cpu().double()
    corners = convert_bounding_box_format(tensor, boxes.format, _get_corner_format(boxes)).numpy()
    return list(corners if corners.shape[1] == 4 else corners.reshape(-1, 4, 2))


def _update_boxes(boxes: tv_tensors.BoundingBoxes, frame: Frame, amodal: bool) -> Tensor:
    """Return `boxes` shrunk to their visible parts in `frame`, unless `amodal`, with pasted objects' boxes appended."""
    corner_format = _get_corner_format(boxes)
    values = _to_numpy(boxes)
    values = np.concatenate([values, np.zeros((len(frame.added_objects), values.shape[1]), values.dtype)])
    # Only the changed rows are converted between formats, so that the others get no rounding error.
    corners_by_row = {}
    for row, obj in enumerate(frame.original_objects + frame.added_objects):
        if row >= len(boxes) or (obj.is_occluded and not amodal):
            box = obj.instance.box if amodal else obj.compute_visible_box()
            corners_by_row[row] = (to_corners(box) if corner_format == _BoxFormat.XYXYXYXY else box).ravel()
    if corners_by_row:
        corners = torch.from_numpy(np.stack([*corners_by_row.values()]))
        converted = convert_bounding_box_format(corners, corner_format, boxes.format)
        values[list(corners_by_row)] = converted if boxes.is_floating_point() else converted.round()
    return _convert_like(boxes, values)


def _update_masks(masks: Any, frame: Frame, amodal: bool) -> Any:
    """Return instance `masks` without the pixels occluded in `frame`, unless `amodal`, with pasted objects' appended.

    `masks` is [N, H, W] or a sequence of N masks, and the result has its type and dtype.
    """
    planes = _to_planes(masks)
    objects = frame.original_objects + frame.added_objects
    # The pages of `np.zeros` are allocated on the first write, so only each mask's box is copied.
    result = np.zeros((len(objects), frame.height, frame.width), planes[0].dtype)
    # New masks use the foreground value of the existing ones, such as 1 or 255.
    nonempty = (
        (plane, obj)
        for plane, obj in zip(planes, frame.original_objects, strict=True)
        if obj.instance.mask and obj.area
    )
    foreground_value = next((plane[obj.amodal_region.window].max() for plane, obj in nonempty), True)
    for index, obj in enumerate(objects):
        if obj.instance.mask:
            window = obj.amodal_region.window
            is_foreground = obj.get_label_region(amodal).mask.view(bool)
            result[index][window] = is_foreground * (planes[index][window] if index < len(planes) else foreground_value)
    if isinstance(masks, list | tuple):
        return [_convert_like(masks[min(index, len(masks) - 1)], plane) for index, plane in enumerate(result)]
    return _convert_like(masks, result)


def _parse_keypoints(keypoints: Any, instance_count: int) -> np.ndarray:
    """Return `keypoints` as an array [instance_count, K, 2], or [instance_count, K, 3] with COCO's visibility flags.

    Flat rows are reshaped, and any other shape raises `InputError`.
    """
    points = _to_numpy(keypoints)
    if not instance_count and points.ndim < 3:
        return points.reshape(0, 0, 2)
    column_count = 2 if isinstance(keypoints, tv_tensors.KeyPoints) else 3
    if points.ndim == 2 and points.shape[1] % column_count == 0:
        return points.reshape(instance_count, -1, column_count)
    if points.ndim != 3 or points.shape[2] not in (2, 3):
        raise InputError(
            f"'keypoints' must have shape [N, K, 2], or COCO's [N, K, 3] or [N, 3K], got {list(points.shape)}."
        )
    return points


def _update_keypoints(keypoints: Any, frame: Frame) -> Any:
    """Return `keypoints` with the flag 1 (not visible) under a paste on `frame`, and zeros for each pasted object."""
    points = _parse_keypoints(keypoints, len(frame.original_objects))
    if points.shape[-1] == 3:
        points = mark_occluded_keypoints(points, frame.is_occluded_at(points))
    rows = points.reshape(_to_numpy(keypoints).shape)
    return _convert_like(
        keypoints, np.concatenate([rows, np.zeros((len(frame.added_objects), *rows.shape[1:]), rows.dtype)])
    )


def _update_areas(areas: Any, frame: Frame, amodal: bool) -> Any:
    """Return `areas`, [N], times their visible fractions in `frame` unless `amodal`, with pasted objects' appended."""
    values = _to_numpy(areas)
    scaled_areas = values * [1 if amodal else obj.visible_fraction for obj in frame.original_objects]
    added_areas = [obj.area if amodal else obj.visible_area for obj in frame.added_objects]
    updated = np.array([*scaled_areas, *added_areas])
    return _convert_like(areas, (updated if values.dtype.kind == "f" else np.rint(updated)).astype(values.dtype))


def _append_values(values: Any, new_values: list[Any]) -> Any:
    """Return `values`, a sequence, array or tensor [N], followed by `new_values`. `values` is not modified.

    Raises `InputError` if `values` is a tensor and a new value is not a number.
    """
    if not new_values:
        return values
    if isinstance(values, list | tuple):
        return [*values, *new_values]
    if isinstance(values, Tensor) and not all(isinstance(value, Real) for value in new_values):
        raise InputError(f"The values of `class_ids` must be numbers, like the target's labels, got {new_values}.")
    return _convert_like(values, np.concatenate([_to_numpy(values), new_values]))


def _to_planes(masks: Any) -> Any:
    """Convert `masks`, stacked or in a sequence, to N arrays [H, W]."""
    return list(map(_to_numpy, masks)) if isinstance(masks, list | tuple) else _to_numpy(masks)


def _to_numpy(part: Any) -> np.ndarray:
    """Convert `part` to an array, which may share its memory. bfloat16 becomes float32."""
    if not isinstance(part, Tensor):
        return np.asarray(part)
    tensor = part.as_subclass(Tensor)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _convert_like(reference: Any, values: np.ndarray) -> Any:
    """Convert `values` to the type of `reference`, with its palette or its dtype, device and metadata.

    A `reference` that is no PIL image, tensor or array gives a list.
    """
    if isinstance(reference, Image.Image):
        image = Image.fromarray(values)
        if reference.palette:
            image.putpalette(reference.palette)
        return image
    if isinstance(reference, Tensor):
        tensor = torch.from_numpy(values).to(reference.device, reference.dtype)
        return tv_tensors.wrap(tensor, like=reference) if isinstance(reference, tv_tensors.TVTensor) else tensor
    return values if isinstance(reference, np.ndarray) else values.tolist()
