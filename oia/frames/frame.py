"""The state of a frame during pasting: its objects, their depth order, and the effect of each candidate paste."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from oia.frames.labels import FrameObject, Instance, compute_box, find_overlap
from oia.rendering.crop_paster import Paste
from oia.rendering.single_image import Patch, blend_patch
from oil.region import Region

MIN_OPAQUE_ALPHA = 128
"""The minimum alpha, out of 255, at which the labels count a pixel as occluded."""


class PasteCandidate(NamedTuple):
    """A rendered occluder that is not yet pasted, with the objects that it would cover and that would cover it."""

    alpha: np.ndarray
    """uint8 [h, w]: the occluder's opacity in the window of `amodal_region`."""
    ground_row: int
    """The row at which the occluder touches the ground."""
    amodal_region: Region
    """The occluder's opaque pixels."""
    visible_region: Region
    """The part of `amodal_region` that no object of `nearer_objects` occludes."""
    nearer_objects: list[FrameObject]
    """The objects that stay in front of the occluder."""
    occluded_areas: dict[FrameObject, int]
    """The number of visible pixels that each object behind the occluder would lose."""


class Frame:
    """Images that have the same instances, and on which occluders are pasted in place.

    Attributes:
        images: [T, H, W, 3] in [0, max_value]. T is 1 for a still image.
        content_mask: bool [H, W], false on padding, which no occluder may cover. None if there is no padding.
        original_objects: An object for each of `instances`, in order.
        objects: The objects of `instances`, followed by the pasted occluders.
        boxes: int64 [4, objects]: each object's top, left, bottom and right.
        alpha: uint8 [H, W]: the opacity of the pastes.
        drawn_coverage: float64 [instances]: the sampled target coverage of each subject, and NaN for other instances.
        pastes: The record of each paste, in order.
    """

    def __init__(
        self,
        images: np.ndarray,
        instances: Sequence[Instance],
        max_value: float = 255,
        content_mask: np.ndarray | None = None,
    ) -> None:
        self.images = images
        self.content_mask = content_mask
        self.max_value = max_value
        self.height, self.width = images.shape[1:3]
        self.objects = [FrameObject(instance, self.height, self.width) for instance in instances]
        self.original_objects = list(self.objects)
        self.boxes = np.array([obj.amodal_region.box for obj in self.objects], np.int64).reshape(-1, 4).T
        self.alpha = np.zeros((self.height, self.width), np.uint8)
        self.drawn_coverage = np.full(len(instances), np.nan)
        self.pastes: list[Paste] = []

    @property
    def added_objects(self) -> list[FrameObject]:
        """The pasted occluders that become new instances: those with a label and at least one visible pixel."""
        occluders = self.objects[len(self.original_objects) :]
        return [occluder for occluder in occluders if occluder.instance.label is not None and occluder.visible_area]

    def is_occluded_at(self, points: np.ndarray) -> np.ndarray:
        """Return whether a paste occludes each of `points`, float [..., 2 or 3] starting with x and y: bool [...].

        A point outside the frame is not occluded.
        """
        x = points[..., 0]
        y = points[..., 1]
        is_inside = (x >= 0) & (x < self.width) & (y >= 0) & (y < self.height)
        rows, columns = (np.where(is_inside, coordinate, 0).astype(np.intp) for coordinate in (y, x))
        return is_inside & (self.alpha[rows, columns] >= MIN_OPAQUE_ALPHA)

    def update_ground_row(self, obj: FrameObject) -> None:
        """Move `obj` forward in depth to any nearer object whose mask contains more than half of it, in place.

        Depth is `ground_row`, the image row of ground contact. A tie or a cup has that of its wearer or its table.
        """
        for other in self._find_intersecting_objects(obj.amodal_region):
            if other.instance.mask and 2 * obj.count_visible_pixels_under(other.amodal_region) > obj.area:
                obj.ground_row = max(obj.ground_row, other.ground_row)

    def simulate_paste(self, patch: Patch, ground_row: int) -> PasteCandidate | None:
        """Compute which pixels the rendered occluder `patch` would cover, without changing the frame.

        `ground_row` is the image row where it touches the ground: masked objects that stand below it stay in front.
        Returns None if any object would be occluded beyond its `max_occlusion`.
        """
        alpha = patch.alpha if self.content_mask is None else patch.alpha * self.content_mask[patch.window]
        amodal_region = Region((alpha >= MIN_OPAQUE_ALPHA).view(np.uint8), patch.top, patch.left)
        intersecting = self._find_intersecting_objects(amodal_region)
        nearer_objects = [obj for obj in intersecting if obj.instance.mask and obj.ground_row > ground_row]
        visible_region = Region(amodal_region.mask.copy(), patch.top, patch.left)
        _subtract_objects(visible_region, nearer_objects)
        occluded_areas = {}
        for obj in intersecting:
            occluded_area = 0 if obj in nearer_objects else obj.count_visible_pixels_under(visible_region)
            if not occluded_area:
                continue
            if obj.visible_area - occluded_area < (1 - obj.max_occlusion) * obj.area:
                return None
            occluded_areas[obj] = occluded_area
        return PasteCandidate(alpha, ground_row, amodal_region, visible_region, nearer_objects, occluded_areas)

    def paste(self, candidate: PasteCandidate, color: np.ndarray, label: Hashable, max_occlusion: float) -> None:
        """Blend `candidate` into the images, update the objects behind it, and append it to `objects`.

        Args:
            color: uint8 [h, w, 3]: the occluder's RGB pixels.
            label: The label of the new instance, or None to leave the occluder unlabeled.
            max_occlusion: The maximum fraction of the occluder that may be occluded.
        """
        alpha = candidate.amodal_region._replace(mask=candidate.alpha.copy())
        _subtract_objects(alpha, candidate.nearer_objects)
        for image in self.images:
            blend_patch(image[alpha.window], color.copy(), alpha.mask, self.max_value)
        np.maximum(self.alpha[alpha.window], alpha.mask, out=self.alpha[alpha.window])
        for obj in candidate.occluded_areas:
            obj.subtract_region(candidate.visible_region)
        instance = Instance(label, compute_box(candidate.amodal_region), candidate.amodal_region)
        occluder = FrameObject(instance, self.height, self.width)
        occluder.set_visible_mask(candidate.visible_region.mask)
        occluder.ground_row = candidate.ground_row
        occluder.max_occlusion = max_occlusion
        self.objects.append(occluder)
        self.boxes = np.column_stack([self.boxes, alpha.box])

    def _find_intersecting_objects(self, region: Region) -> list[FrameObject]:
        """Return the objects whose boxes intersect the box of `region`."""
        intersects = has_intersection(self.boxes, np.array(region.box)[:, None])
        return [self.objects[index] for index in np.flatnonzero(intersects).tolist()]


def _subtract_objects(region: Region, objects: list[FrameObject]) -> None:
    """Set the mask of `region` to 0, in place, under the visible pixels of `objects`."""
    for obj in objects:
        region_window, object_window = find_overlap(region, obj.amodal_region)
        region.mask[region_window] *= 1 - obj.visible_mask[object_window]


def has_intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether the boxes `first` and `second` intersect: bool [...].

    Both are [4, ...], as top, left, bottom and right, and are broadcast together.
    """
    return ((first[:2] < second[2:]) & (second[:2] < first[2:])).all(axis=0)
