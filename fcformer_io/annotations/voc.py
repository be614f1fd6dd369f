"""Pascal VOC's format, which LabelImg writes too: an XML file of boxes for each image."""

import copy
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from fcformer_io.annotations.image_paths import ImageFinder
from fcformer_io.annotations.instance import ImageEdit, Instance, InstanceEdit, Key, shrink_box
from fcformer_io.errors import InputError
from fcformer_io.filenames import IMAGE_SUFFIXES
from fcformer_io.text_files import parse_number, read_prefix

MAX_BYTES = 2**24
_HEADER_BYTES = 1024
_ROOT_TAGS = (b"<annotation>", b"<annotation ")
_EDGES = ("xmin", "ymin", "xmax", "ymax")
_OTHER_GEOMETRY_TAGS = ("polygon", "robndbox", "segm", "segmentation", "keypoints")
_MAX_UNTRUNCATED_AREA_LOSS = 0.15
"""The fraction of its box that an object may lose before it is marked as truncated."""
_CLASS_LIST_ROW = re.compile(rb"^(\S+)[ \t]+(?:-1|0)(?=\s*$)", re.MULTILINE)


@dataclass(slots=True)
class VocLabels:
    """One image's boxes in a Pascal VOC XML file. It implements `ImageLabels`."""

    file: Path
    image_name: str
    declared_size: tuple[int, int]
    instances: list[Instance]
    """Each has its class name as `category_id`."""
    other_geometry: str | None
    """A tag, such as `polygon`, that gives an object a shape which is not read."""

    @property
    def category_ids(self) -> list[Key]:
        return [instance.category_id for instance in self.instances]

    def locate_image(self, image_root: Path, finder: ImageFinder) -> str | None:
        """Return the path of the image with this file's stem or else its <filename>, or None if neither is found."""
        # Users rename images together with their XML files, so the file's stem takes precedence over <filename>.
        names = [*(self.file.stem + suffix for suffix in IMAGE_SUFFIXES), self.image_name]
        candidates = [self.file.parent, image_root / "JPEGImages", image_root / "images", image_root]
        matches = finder.locate(names, candidates, recursive=False) or finder.locate([self.image_name], candidates)
        return next((matches[name] for name in names if name in matches), None)

    def read_instances(self, height: int, width: int) -> list[Instance]:
        """Return the boxes. Raise `InputError` if one is invalid, or has another shape too, such as a polygon."""
        if self.other_geometry:
            raise InputError(
                f"{self.file} has a <{self.other_geometry}>, which cannot be rewritten. Export it as COCO."
            )
        for instance in self.instances:
            if not np.isfinite(np.array(instance.bbox)).all():
                raise InputError(
                    f"In {self.file}, an object named {instance.category_id!r} needs a <bndbox> with numbers for "
                    f"{', '.join(_EDGES)}."
                )
        return self.instances

    def encode_edit(self, edit: ImageEdit) -> bytes:
        """Return the file's XML, in UTF-8, with the objects that `edit` updates, removes and adds."""
        root = _parse_xml(self.file)
        objects = root.findall("object")
        try:
            new_objects = [_create_object(objects, addition, edit.occlusion_mask.shape) for addition in edit.additions]
            for element, before, after in zip(objects, self.instances, edit.edits, strict=True):
                if after is None:
                    root.remove(element)
                else:
                    _update_object(element, before, after, edit)
            root.extend(new_objects)
            # lxml, which many loaders use, refuses text that has an encoding declaration. UTF-8 needs none.
            return ElementTree.tostring(root, encoding="unicode").encode() + b"\n"
        except RecursionError as error:
            raise InputError(f"{self.file} is nested too deeply to rewrite. Export it again.") from error


def is_voc_file(file: Path) -> bool:
    """Return whether `file` is an .xml file with an <annotation> tag in its first KiB."""
    if file.suffix.lower() != ".xml":
        return False
    header = read_prefix(file, _HEADER_BYTES)
    return any(tag in header for tag in _ROOT_TAGS)


def read_voc(file: Path) -> VocLabels:
    """Parse the VOC `file`. An invalid box has NaN edges, and invalid XML raises `InputError`."""
    root = _parse_xml(file)
    objects = root.findall("object")
    instances = [
        Instance(None, element.findtext("name", "").strip()).with_corners(*_read_box(element).tolist())
        for element in objects
    ]
    sides = [_parse_number(root.findtext(f"size/{side}")) for side in ("height", "width")]
    height, width = (round(side) if 0 < side < 2**31 else 0 for side in sides)
    other_geometry = next(
        (child.tag for element in objects for child in element if child.tag in _OTHER_GEOMETRY_TAGS), None
    )
    return VocLabels(file, root.findtext("filename", "").strip(), (height, width), instances, other_geometry)


def mark_class_present(content: bytes, stems: Collection[str]) -> bytes:
    """Return the `content` of a VOC class list such as car_train.txt, with the images `stems` flagged 1 (positive)."""
    encoded = {stem.encode() for stem in stems}
    return _CLASS_LIST_ROW.sub(lambda row: row[1] + b"  1" if row[1] in encoded else row[0], content)


def _parse_xml(file: Path) -> Element:
    """Return the root element of `file`, with comments. Invalid XML, or over 16 MiB, raises `InputError`."""
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_BYTES // 2**20} MiB for one image's boxes.")
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    try:
        return ElementTree.parse(file, parser).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(
            f"Cannot parse {file}: {error}. It must be well-formed XML, saved in UTF-8 and declaring no other encoding."
        ) from error


def _parse_number(text: str | None) -> float:
    """Parse `text`, which may have a decimal comma, as a float. Return NaN if it is None or not a finite number."""
    return parse_number((text or "").replace(",", "."))


def _read_box(element: Element) -> np.ndarray:
    """Return xmin, ymin, xmax and ymax of the <bndbox> of `element`, float64 [4], with NaN for an invalid one."""
    return np.array([_parse_number(element.findtext(f"bndbox/{edge}")) for edge in _EDGES])


def _write_box(element: Element, box: np.ndarray) -> None:
    """Write the edges of `box`, left, top, right and bottom, that differ from the <bndbox> of `element`.

    They are rounded, since many loaders accept only integers.
    """
    for edge, before, after in zip(_EDGES, _read_box(element), box.tolist(), strict=True):
        if not abs(after - before) < 0.02:
            _set_text(element, f"bndbox/{edge}", round(after))


def _set_text(element: Element, path: str, value: object) -> None:
    """Set the text of each descendant of `element` at the XPath `path` to `value`. No element is created."""
    for child in element.findall(path):
        child.text = str(value)


def _update_object(element: Element, before: Instance, after: InstanceEdit, edit: ImageEdit) -> None:
    """Update the box, the occluded and truncated flags and the parts of the <object> `element`, in place."""
    if after.is_occluded:
        _set_text(element, "occluded", 1)
    if after.instance.bbox != before.bbox:
        _write_box(element, after.instance.edges)
        area_before, area_after = (np.array(item.bbox, float)[2:].prod() for item in (before, after.instance))
        if area_after < (1 - _MAX_UNTRUNCATED_AREA_LOSS) * area_before:
            _set_text(element, "truncated", 1)
    for part in () if edit.amodal else element.findall("part"):
        box = shrink_box(_read_box(part), edit.occlusion_mask)
        if box is None:
            element.remove(part)
        elif np.isfinite(box).all():
            _write_box(part, box)


def _create_object(objects: list[Element], addition: InstanceEdit, image_size: tuple[int, ...]) -> Element:
    """Create the VOC <object> for the pasted object `addition`, in an image of `image_size`, (height, width).

    Any other tag that the file's existing `objects` have is added as 0 or empty.
    """
    element = Element("object")
    if objects:
        element.text = objects[0].text
        element.tail = objects[0].tail
    for child in (child for other in objects for child in other):
        if isinstance(child.tag, str) and child.tag not in ("part", "point", *(known.tag for known in element)):
            element.append(copy.deepcopy(child))
    if not objects:
        for tag, text in (("name", ""), ("pose", ""), ("truncated", "0"), ("difficult", "0")):
            ElementTree.SubElement(element, tag).text = text
        ElementTree.SubElement(element, "bndbox").extend([Element(edge) for edge in _EDGES])
    for leaf in element.iter():
        is_attribute_name = leaf in element.findall("attributes/attribute/name")  # CVAT's name and value pairs
        if not len(leaf) and not is_attribute_name:
            leaf.text = "0" if np.isfinite(_parse_number(leaf.text)) else ""
    box = addition.instance.edges
    is_at_border = box[:2].min() <= 0 or (box[2:] >= image_size[::-1]).any()
    _set_text(element, "name", addition.instance.category_id)
    _set_text(element, "pose", "Unspecified")
    _set_text(element, "occluded", int(addition.is_occluded))
    _set_text(element, "truncated", int(is_at_border))
    _write_box(element, box.clip(min=1))  # VOC's pixels start at 1, and loaders subtract that
    return element
