"""One annotated image: converts its labels to a `Frame`, and the occluded frame to an edit of each label file."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from fcformer_io.annotations.instance import ImageEdit, ImageLabels, Instance, InstanceEdit, RotatedInstance, encode_raw
from fcformer_io.annotations.label_maps import LabelMap
from fcformer_io.errors import InputError
from fcformer_io.images import read_header
from oia.annotations.class_mapping import ClassMapping
from oia.annotations.contours import extract_polygons
from oia.frames.frame import MIN_OPAQUE_ALPHA, Frame
from oia.frames.frame_paster import FramePaster
from oia.frames.labels import FrameObject, compute_box, find_components, mark_occluded_keypoints
from oia.frames.labels import Instance as FrameInstance
from oia.rendering.crop_paster import CropPaster
from oil.classes import SUBJECT_HEIGHT_METERS
from oil.masks import decode_mask, encode_mask
from oil.region import Region

FOREGROUND = "foreground"
"""The label of a label map's regions, unless the subjects name its values."""
_MAX_EDGE_DISTANCE_PIXELS = 1.5
"""The maximum edge distance at which two files' boxes are one object. VOC's coordinates are 1-based, others 0-based."""


class LabelSource(NamedTuple):
    """One image's objects in one annotation file, with the mapping from occluder classes to that file's categories."""

    labels: ImageLabels
    classes: ClassMapping
    uses_rle: bool = False
    """Whether the masks of pasted objects are written as RLE instead of polygons."""


class Subjects(NamedTuple):
    """The annotated classes whose instances get occluders, with their real heights, which scale the occluders."""

    heights: dict[str, float]
    """Each subject class's real height in meters, by the data set's class name."""
    is_exhaustive: bool
    """True if only the classes in `heights` are occluded. Otherwise any other class is too, with a person's height."""


class LoadedImage(NamedTuple):
    """An image as a `Frame` to paste on, with the object in it that corresponds to each annotation."""

    frame: Frame
    instance_pairs: list[list[tuple[Instance, FrameObject]]]
    """For each `LabelSource`: each instance that was read, with its object in `frame`."""


class AnnotatedImage(NamedTuple):
    """An image's path, with its labels from each annotation file, its segmentation masks and the classes to occlude."""

    path: Path
    sources: list[LabelSource]
    label_maps: list[LabelMap]
    subjects: Subjects

    @property
    def has_instances(self) -> bool:
        """Whether an annotation file lists an object in the image or, without such files, it has a label map."""
        if self.sources:
            return any(source.labels.category_ids for source in self.sources)
        return bool(self.label_maps)

    def has_ambiguous_orientation(self) -> bool:
        """Return whether EXIF rotates or flips the image, while its labels may refer to the stored orientation."""
        sizes = [source.labels.declared_size for source in self.sources if source.labels.declared_size]
        if not sizes and not self.label_maps:
            return False
        header = read_header(self.path)
        if header.orientation == 1:
            return False
        sizes += [read_header(label_map.file)[:2] for label_map in self.label_maps]
        return not all(size == header.upright_size != header[:2] for size in sizes)

    def load_frame(self, pixels: np.ndarray) -> LoadedImage:
        """Create a frame that shares `pixels`, uint8 [H, W, 3], with one object for each distinct annotated instance.

        Without `sources`, the objects are the connected components of the first label map.

        Raises:
            InputError: A label file is invalid, or declares another image size.
        """
        height, width = pixels.shape[:2]
        merged: list[FrameInstance] = []
        indices = []
        for labels, classes, _ in self.sources:
            size = labels.declared_size
            if size and all(size) and size != (height, width):
                raise InputError(
                    f"{self.path} is {width} x {height}, but {labels.file} has it as {size[1]} x {size[0]}."
                )
            instances = labels.read_instances(height, width)
            decoded = [_decode_instance(instance, classes, height, width) for instance in instances]
            indices.append(list(zip(instances, _merge_instances(merged, decoded), strict=True)))
        if not self.sources:
            merged = self._extract_connected_components(height, width)
        frame = Frame(pixels[None], merged)
        return LoadedImage(
            frame, [[(instance, frame.original_objects[index]) for instance, index in pairs] for pairs in indices]
        )

    def paste(self, frame: Frame, paster: CropPaster, rng: np.random.Generator, p: float) -> None:
        """Paste occluders on `frame`, in place: on each instance of the `subjects` classes with probability `p`.

        `paster` supplies the occluder library and the settings. A pasted object becomes a labeled instance if any of
        the image's annotation files has a category for its class.
        """
        class_ids = {name: name for source in self.sources for name in source.classes.category_ids}
        ambiguous = {name for source in self.sources for name in source.classes.ambiguous}
        heights = self.subjects.heights
        if not self.subjects.is_exhaustive:
            labels = {str(frame_object.instance.label) for frame_object in frame.original_objects}
            heights = {label: heights.get(label, SUBJECT_HEIGHT_METERS) for label in labels}
        FramePaster(paster, heights, class_ids, ambiguous).paste([frame], rng, p)

    def encode_edits(self, loaded: LoadedImage, image_file: Path, amodal: bool) -> list[bytes]:
        """Return the new content of each of the image's annotation files, after pasting on `loaded.frame`.

        For a COCO file, it is only this image's part. `image_file` is the occluded image. With `amodal`, boxes and
        masks still describe whole objects.
        """
        frame = loaded.frame
        occlusion_mask = frame.alpha >= MIN_OPAQUE_ALPHA
        contents = []
        for source, pairs in zip(self.sources, loaded.instance_pairs, strict=True):
            edits = [_update_instance(instance, frame_object, frame, amodal) for instance, frame_object in pairs]
            added = [
                frame_object
                for frame_object in frame.added_objects
                if frame_object.instance.label in source.classes.category_ids
            ]
            additions = [_create_addition(frame_object, source, frame, amodal) for frame_object in added]
            contents.append(source.labels.encode_edit(ImageEdit(edits, additions, occlusion_mask, image_file, amodal)))
        return contents

    def _extract_connected_components(self, height: int, width: int) -> list[FrameInstance]:
        """Return an instance for each connected component of the subjects' pixel values in the first label map.

        If no subjects were specified, all values other than 0 and the fill value are one class, `FOREGROUND`.
        """
        label_map = self.label_maps[0]
        values = label_map.read_values(height, width)
        planes = {FOREGROUND: (values != 0) & (values != label_map.fill_value)}
        if self.subjects.is_exhaustive:
            planes = {label: values == int(label) for label in self.subjects.heights if label.isdecimal()}
        return [instance for label, plane in planes.items() for instance in find_components(plane, label)]


def _decode_instance(instance: Instance, classes: ClassMapping, height: int, width: int) -> FrameInstance:
    """Convert the annotation `instance` to a class name, a box or corners, and a mask decoded at `height` x `width`.

    An invalid mask is dropped, and a missing box is computed from the mask. A crowd or "__ignore__" instance gets
    `is_crowd`.
    """
    name = classes.names.get(instance.category_id, str(instance.category_id))
    if isinstance(instance, RotatedInstance):
        return FrameInstance(name, np.reshape(instance.corners, (4, 2)))
    mask = None
    if instance.has_mask:
        with suppress(InputError):  # COCO itself has polygons of zero area. Their boxes are used instead.
            mask = decode_mask(instance.segmentation, height, width)
    is_ignored = bool(instance.iscrowd) or name == "__ignore__"  # labelme's convention
    return FrameInstance(name, instance.edges if instance.box else compute_box(mask), mask, is_ignored)


def _merge_instances(merged: list[FrameInstance], instances: list[FrameInstance]) -> list[int]:
    """Append one file's `instances` to `merged`, in place, and return the index of each in `merged`.

    An instance with the label and box of a previous file's is not appended. It replaces that one if only it has a mask.
    """
    unmatched = dict(enumerate(merged))
    indices = []
    for instance in instances:
        distances = {
            index: np.abs(other.box - instance.box).max()
            for index, other in unmatched.items()
            if other.label == instance.label and other.box.shape == instance.box.shape
        }
        index = min(distances, key=distances.__getitem__, default=-1)
        if distances.get(index, np.inf) <= _MAX_EDGE_DISTANCE_PIXELS:
            if not unmatched.pop(index).mask and instance.mask:
                merged[index] = instance
        else:
            index = len(merged)
            merged.append(instance)
        indices.append(index)
    return indices


def _update_instance(instance: Instance, frame_object: FrameObject, frame: Frame, amodal: bool) -> InstanceEdit | None:
    """Return `instance` with its box, area and mask reduced to the visible part of `frame_object`, or None if none is.

    Occluded keypoints get the visibility flag 1. With `amodal`, nothing else changes and the result is never None.
    """
    edited = msgspec.structs.replace(instance)
    keypoints = instance.decode_keypoints().reshape(-1, 3)
    marked = mark_occluded_keypoints(keypoints, frame.is_occluded_at(keypoints))
    changed = np.flatnonzero(marked[:, 2] < keypoints[:, 2]).tolist()
    if changed:
        values = np.array(msgspec.json.decode(instance.keypoints), object)  # keeps integers as integers
        values.reshape(-1, 3)[changed, 2] = 1
        edited.keypoints = encode_raw(values.tolist())
    if amodal or not frame_object.is_occluded:
        return InstanceEdit(edited, frame_object.visible_fraction)
    if not frame_object.visible_area:
        return None
    box = frame_object.compute_visible_box()
    if isinstance(edited, RotatedInstance):
        edited.corners = tuple(box.ravel().tolist())
        return InstanceEdit(edited, frame_object.visible_fraction)
    if instance.box and (box != frame_object.instance.box).any():
        edited.bbox = _to_bbox(np.where(box == frame_object.instance.box, instance.edges, box))
    elif instance.bbox and not instance.box:  # invalid, so the object's box was computed from its mask
        edited.bbox = _to_bbox(box)
    if isinstance(instance.area, float):
        edited.area = round(instance.area * frame_object.visible_fraction, 2)
    if instance.has_mask and frame_object.instance.mask:
        edited.segmentation = _encode_segmentation(frame_object.visible_region, frame, instance.has_rle)
    return InstanceEdit(edited, frame_object.visible_fraction)


def _create_addition(frame_object: FrameObject, source: LabelSource, frame: Frame, amodal: bool) -> InstanceEdit:
    """Create the annotation of the pasted `frame_object`, with the category ID and mask encoding of the file `source`.

    Its box and mask are those of its visible part, or of the whole object if `amodal`.
    """
    region = frame_object.get_label_region(amodal)
    instance = Instance(
        category_id=source.classes.category_ids[str(frame_object.instance.label)],
        segmentation=_encode_segmentation(region, frame, source.uses_rle),
        bbox=_to_bbox(compute_box(region)),
        area=int(np.count_nonzero(region.mask)),
    )
    return InstanceEdit(instance, frame_object.visible_fraction)


def _to_bbox(box: np.ndarray) -> tuple[float, ...]:
    """Convert `box`, left, top, right and bottom, to left, top, width and height, rounded to 0.01 pixels."""
    start = box[:2]
    size = box[2:] - start
    return tuple(np.round([*start, *size], 2).tolist())


def _encode_segmentation(region: Region, frame: Frame, as_rle: bool) -> msgspec.Raw:
    """Encode `region` as COCO polygons or, with `as_rle`, as an RLE mask of the size of `frame`."""
    if not as_rle:
        return encode_raw([points.ravel().tolist() for points in extract_polygons(region)])
    mask = np.zeros((frame.height, frame.width), np.uint8, order="F")
    mask[region.window] = region.mask
    return encode_raw(encode_mask(mask))
