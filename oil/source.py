"""One input of a build: its candidate objects, and the properties that set how strictly it is curated."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from fcformer_io.annotations.instance import EMPTY_LIST, Instance
from oil.candidates import BAD_BOX, Candidate, Rejection, Rejections, SourceImage, Track
from oil.classes import ClassTable
from oil.masks import parse_rectangle

_MAX_HAND_PICKED_IMAGES = 4
"""In a source with at most this many images, each object is assumed to be selected manually."""
_MAX_CUSTOM_CLASSES = 30
_MAX_CUSTOM_OBJECTS = 5000
_MIN_PUBLIC_IMAGES = 20


class UnknownObject(NamedTuple):
    """An object whose label matches no class."""

    image: SourceImage
    annotation: Instance
    label: str
    track: Track | None


@dataclass(eq=False)
class Source:
    """One input of a build, such as an annotation file or a directory, and the candidate objects read from it."""

    name: str
    classes: ClassTable
    rejections: Rejections
    has_cutouts: bool = False
    """Whether its images are transparent cut-outs that the user supplied."""
    has_segmenter: bool = False
    """Whether there is a segmenter for objects that have only a box."""
    is_mined: bool = False
    is_downloaded: bool = False
    candidates: list[Candidate] = field(default_factory=list)
    images: list[SourceImage] = field(default_factory=list)
    """Every image that has an annotation of any class."""
    other_labels: Counter[str] = field(default_factory=Counter)
    """The number of objects of no known class, by their label in the source."""
    unknown_objects: list[UnknownObject] = field(default_factory=list)
    """The objects of no known class, if `has_segmenter` allows their labels to become classes."""
    labels: set[str] = field(default_factory=set)
    """Every label that the source declares."""
    skipped_box_count: int = 0
    """The number of boxes skipped because there is no segmenter."""

    @property
    def has_many_classes(self) -> bool:
        """Whether it declares more than `_MAX_CUSTOM_CLASSES` labels, as a public dataset does."""
        return len(self.labels) > _MAX_CUSTOM_CLASSES

    @property
    def is_public_dataset(self) -> bool:
        """Whether it is downloaded or has a public dataset's label or object count; False if mined or cut-outs."""
        if self.has_cutouts or self.is_mined:
            return False
        is_broad = self.has_many_classes and len(self.images) >= _MIN_PUBLIC_IMAGES
        return is_broad or self.is_downloaded or len(self.candidates) > _MAX_CUSTOM_OBJECTS

    @property
    def is_hand_picked(self) -> bool:
        """Whether the user selected each object, by supplying a cut-out or by annotating a few images."""
        if self.has_cutouts:
            return True
        if len(self.images) > _MAX_HAND_PICKED_IMAGES or self.has_many_classes or self.is_downloaded:
            return False
        is_manually_annotated = all(
            annotation.score is None for image in self.images for annotation in image.annotations
        )
        return is_manually_annotated and not any(image.video or image.is_crop for image in self.images)

    def add_image(self, image: SourceImage) -> None:
        """Add `image` as `add_images` does, for a format in which an annotation's `category_id` is its label."""
        self.add_images(
            [image], {annotation.category_id: str(annotation.category_id) for annotation in image.annotations}
        )

    def add_images(self, images: Iterable[SourceImage], labels: dict[int | str | None, str]) -> None:
        """Add the annotated `images`, and their objects of selected classes as candidates.

        `labels` maps each `category_id` to its label. Objects of an excluded class are skipped. Those of no known class
        are counted in `other_labels` and, if there is a segmenter, stored in `unknown_objects`.
        """
        self.labels.update(labels.values())
        names = {category_id: self.classes.find_class_name(label) for category_id, label in labels.items()}
        selected_names = {
            category_id: name
            for category_id, name in names.items()
            if name is not None and name in self.classes.selected_names
        }
        other_category_ids: list[int | str | None] = []
        for image in images:
            if image.annotations:
                self.images.append(image)
            for annotation in image.annotations:
                category_id = annotation.category_id
                name = selected_names.get(category_id)
                if name is not None:
                    self._add_candidate(image, annotation, name, None)
                elif self.has_segmenter and category_id in labels:
                    self._record_unknown(
                        UnknownObject(image, annotation, labels[category_id], None), names[category_id]
                    )
                else:
                    other_category_ids.append(category_id)
        for category_id, count in Counter(other_category_ids).items():
            if names.get(category_id) is None:
                self.other_labels[labels.get(category_id, f"unlisted category {category_id}")] += count

    def add_object(self, image: SourceImage, annotation: Instance, label: str, track: Track | None) -> None:
        """Add `annotation` as a candidate of the class that `label` matches. `image` is not added to `images`.

        It is skipped if that class is excluded, and recorded in `unknown_objects` if no class matches. `track` is None
        unless `image` is a video frame in which the object is tracked.
        """
        name = self.classes.find_class_name(label)
        if name in self.classes.selected_names:
            self._add_candidate(image, annotation, str(name), track)
        else:
            self._record_unknown(UnknownObject(image, annotation, label, track), name)

    def _record_unknown(self, unknown_object: UnknownObject, name: str | None) -> None:
        """Add `unknown_object` to `unknown_objects` and `other_labels` if its class `name` is None; else do nothing."""
        if name is None:
            self.other_labels[unknown_object.label] += 1
            self.unknown_objects.append(unknown_object)

    def _add_candidate(self, image: SourceImage, annotation: Instance, name: str, track: Track | None) -> None:
        """Add `annotation` as a candidate of class `name`, or count a rejection if it has no usable mask or box.

        A box is usable only with a segmenter, in which case a rectangular polygon is also converted to a box in place.
        """
        is_box = not annotation.has_mask
        if self.has_segmenter and not is_box:
            # Some tools write a box as a polygon.
            rectangle = parse_rectangle(annotation.segmentation)
            if rectangle:
                annotation.bbox = rectangle
                annotation.segmentation = EMPTY_LIST
                is_box = True
        if is_box and not self.has_segmenter:
            self.skipped_box_count += 1
            self.rejections.dropped["with no mask"] += 1
        elif is_box and annotation.box is None:
            self.rejections.record(Rejection(BAD_BOX, f"A {name} in {image.name} has an empty box, or none."))
        else:
            self.candidates.append(Candidate(image, annotation, name, is_box, track))
