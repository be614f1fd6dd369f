"""Infers occluder classes from a user's labels, so that objects such as posts and gates need no class file."""

import re
import statistics
from collections import defaultdict
from contextlib import suppress

import msgspec

from fcformer_io.annotations.instance import Instance
from fcformer_io.coco_classes import COCO_CLASS_NAMES
from oil.candidates import SourceImage, UnusableError
from oil.classes import CLASSES, OccluderClass
from oil.source import Source
from oil.source_images import create_upright_box_mask, decode_upright_mask

_SAMPLE_SIZE = 50
_POST_ASPECT = 5
_POST_DEPTH_RATIO = 4.0
_UNCONSTRAINED_CLASS = OccluderClass("strong", aspect=(0.01, 100.0), solidity=0, boxy=True)
_GROUND_WORDS_BY_HEIGHT = {
    0.7: "cone",
    1.0: "bollard bin trashcan cart trolley pram stroller planter turnstile desk sofa",
    1.2: "barrier fence gate scooter hedge bush",
    2.0: "van forklift shelf rack cabinet machine kiosk",
    3.2: "post pole lamp lamppost streetlight mast column tree bus",
}
"""Words for objects that stand on the ground, by height in meters."""
_ELEVATED_WORDS_BY_CLASS = {
    "road sign": "sign board poster banner screen monitor light",
    "handbag": "bag basket box parcel",
}
"""Words for held or hanging objects, by the built-in class whose size and elevation they inherit."""


def add_custom_classes(source: Source) -> list[str]:
    """Add the unknown labels of `source` as classes, and their objects as candidates. Return the new class names.

    Unless they were requested, it skips the labels of a source with many classes, and COCO's labels in a source that is
    not hand-picked. `source.unknown_objects` is cleared.
    """
    table = source.classes
    objects_by_label = defaultdict(list)
    for unknown in source.unknown_objects:
        objects_by_label[unknown.label].append(unknown)
    added_names = []
    for label, objects in objects_by_label.items():
        # Public data sets also label objects that are not occluders, such as bottles and pizzas.
        is_coco_label = label in COCO_CLASS_NAMES.values()
        is_user_defined = not source.has_many_classes and (source.is_hand_picked or not is_coco_label)
        if table.find_class_name(label) is None:
            if not table.can_add_class(label, is_user_defined):
                continue
            aspects = [_measure_aspect(item.image, item.annotation) for item in objects[:_SAMPLE_SIZE]]
            table.add_class(label, infer_class(label, statistics.median(aspects)))
            added_names.append(label)
        del source.other_labels[label]
        for item in objects:
            source.add_object(*item)
    source.unknown_objects.clear()
    return added_names


def infer_class(label: str, aspect: float) -> OccluderClass:
    """Return a class whose prior and size come from the last known word of `label`, such as "cone" or "sign".

    With no known word, it stands on the ground and its height follows from `aspect` (height / width). It has almost no
    shape limits.
    """
    base_class = _UNCONSTRAINED_CLASS
    if aspect > _POST_ASPECT:
        # A post occludes little unless it is near the camera.
        base_class = msgspec.structs.replace(base_class, nearness=_POST_DEPTH_RATIO)
    for token in reversed(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", label)):
        word = token.lower()
        spellings = {word, word.removesuffix("s")}
        for height_meters, words in _GROUND_WORDS_BY_HEIGHT.items():
            if spellings & set(words.split()):
                return msgspec.structs.replace(base_class, size=height_meters)
        for name, known_class in CLASSES.items():
            matching_words = spellings & {name, *known_class.aliases, *_ELEVATED_WORDS_BY_CLASS.get(name, "").split()}
            # A box that is too tall for a sign includes its post.
            if matching_words and (known_class.prior == "strong" or aspect <= known_class.aspect[1]):
                placement = {field: getattr(known_class, field) for field in ("prior", "size", "elevation", "nearness")}
                return msgspec.structs.replace(_UNCONSTRAINED_CLASS, **placement)
    height_meters = min(max(_UNCONSTRAINED_CLASS.get_height_meters(1 / aspect), 0.8), max(_GROUND_WORDS_BY_HEIGHT))
    return msgspec.structs.replace(base_class, size=round(height_meters, 1))


def _measure_aspect(image: SourceImage, annotation: Instance) -> float:
    """Return the height / width of `annotation` in the upright image, or 1 if the annotation is invalid."""
    with suppress(UnusableError):  # curation reports the error later
        region = (
            decode_upright_mask(image, annotation)
            if annotation.has_mask
            else create_upright_box_mask(image, annotation)
        )
        return region.mask.shape[0] / region.mask.shape[1]
    return 1
