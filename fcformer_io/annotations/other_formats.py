"""Recognizing label files that no reader supports, and caches that training tools derive from images."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from fcformer_io.annotations.json_documents import read_content
from fcformer_io.errors import InputError
from fcformer_io.filenames import IMAGE_SUFFIXES
from fcformer_io.text_files import read_prefix, to_searchable_bytes

_HEADER_BYTES = 2**16
_MAX_FILES = 20
_SUFFIXES = (".json", ".ndjson", ".jsonl", ".xml", ".csv", ".zip", ".tar", ".gz", ".tfrecord")
_AS_COCO = "Export it as COCO."
_FORMATS = {
    "an archive": (rb"\APK\x03\x04|\A\x1f\x8b|\A.{257}ustar", "Unpack it, and pass the directory."),
    "CVAT's XML": (rb"<annotations>", 'Export the task as "COCO 1.0".'),
    "Label Studio's own JSON": (rb'"from_name"|"polygonlabels"|"brushlabels"', "Export the project as COCO."),
    "the VGG Image Annotator's own format": (rb"_via_|shape_attributes", "Export the annotations as COCO."),
    "Datumaro's own JSON": (rb'"dm_format_version"|"label_id"', "Convert it to coco_instances."),
    "Supervisely's own JSON": (rb'"classTitle"|"geometryType"', _AS_COCO),
    "V7 Darwin's own JSON": (rb"darwin-json|darwin\.v7labs", _AS_COCO),
    "Labelbox's own JSON": (rb'"data_row"', "Convert it to COCO."),
    "Create ML's JSON": (rb'"coordinates"\s*:\s*\{', _AS_COCO),
    "COCO's panoptic format": (rb'"segments_info"', "Pass the file of instances."),
}

_STRUCTURED_SUFFIXES = (".json", ".jsonl", ".ndjson", ".odgt", ".geojson", ".manifest", ".xml", ".yaml", ".yml")
_TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".list", ".lst", ".pts", ".gt", ".ann", ".idl")
_BINARY_SUFFIXES = (
    ".npy",
    ".npz",
    ".mat",
    ".pkl",
    ".pickle",
    ".h5",
    ".hdf5",
    ".pt",
    ".flo",
    ".pfm",
    ".vbb",
    ".parquet",
)
_PACKED_DATASET = re.compile(r".*\.(tfrecords?|record|rec)(-\d+-of-\d+)?|data\.mdb", re.IGNORECASE)
"""TFRecord, RecordIO and LMDB files, which hold labels with their own copy of the unoccluded images."""
_DEPTH_DIRECTORY = re.compile(r"depths?(_?maps?)?|disparity", re.IGNORECASE)
_GEOMETRY = (
    rb"(?:[a-z]+_)?(?:[bfv]?box(?:es)?|bounding_?box(?:es)?)|bndbox|box2d|gtboxes|poly(?:2d|gons?|line)|points|vertices"
    rb"|keypoints(?:_2d)?|pose_keypoints_2d|joints|landmarks|segmentation|segments_info|shape_attributes|rectanglelabels"
    rb"|brushlabels|coordinates|x_?min|xtl|x1"
)
_JSON_GEOMETRY_KEY = re.compile(rb'"(?:%b)"\s*:' % _GEOMETRY, re.I)
_XML_GEOMETRY_TAG = re.compile(rb"<(?:%b)[\s>]" % _GEOMETRY, re.I)
_YAML_GEOMETRY_KEY = re.compile(rb"^[ -]*(?:%b):\s*(?:$|\[)" % _GEOMETRY, re.I | re.M)
# Separately, these names are common outside labels: the position of a camera, or the size of an image.
_X_NAME = rb"(?:[a-z_]+_)?(?:c?x_?(?:\d+|c|cent(?:er|re))?|left)"
_WIDTH_NAME = rb"w|width|right"
_JSON_BOX_KEYS = [re.compile(rb'"(?:%b)"\s*:\s*"?-?\d' % name, re.I) for name in (_WIDTH_NAME, _X_NAME)]
_GEOMETRY_COLUMN = re.compile(
    rb"(?:^|[,;\t\"])(?:%b|bb(?:ox)?_[a-z]+|encodedpixels|rle)(?:$|[,;\t\"])" % _GEOMETRY, re.I
)
_PASCAL_TEXT_BOX = re.compile(rb"\(Xmin, Ymin\)")  # PASCAL's format before XML, as in Penn-Fudan and INRIA Person
_LABEL_STEM = re.compile(r"(?<![a-z])(gt|det|ground_?truth|b?box(es)?|annotations?|annot|keypoints|part_locs)(?![a-z])")
_SIDECAR_AFFIX = re.compile(r"^(gt|ann)_|_(ann|gt|labels?|keypoints|depth|seg|mask)$", re.IGNORECASE)
_IMAGE_SUFFIX = re.compile(rb"\.(?:%b)\b" % "|".join(IMAGE_SUFFIXES).replace(".", "").encode(), re.I)
_NAME_TAIL_BYTES = 12
_NUMBER = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_SEPARATORS = re.compile(rb"[\s,;\[\]()\"]+")
_MIN_COORDINATES = 4
_MIN_TRACK_COLUMNS = 6
_SAMPLED_LINES = 50


def reject_other_formats(files: Iterable[Path]) -> None:
    """Raise `InputError`, with what to export instead, if one of `files` is an archive or an unsupported label format.

    Only the start of the first 20 files with a relevant suffix is checked.
    """
    candidates = [file for file in files if file.suffix.lower() in _SUFFIXES]
    for file in candidates[:_MAX_FILES]:
        with file.open("rb") as stream:
            header = stream.read(_HEADER_BYTES)
        for name, (pattern, hint) in _FORMATS.items():
            if re.search(pattern, header, re.DOTALL):
                raise InputError(f"{file} is {name}, which is not read. {hint}")


def is_derived_cache(file: Path, image_stems: Collection[Path]) -> bool:
    """Return whether `file` is a cache of labels (`.cache`) or of a decoded image (`.npy`), as Ultralytics writes.

    The latter is uint8 [H, W, C], and its path without the suffix is in `image_stems`.
    """
    if file.name.lower().endswith((".cache", ".cache.npy", ".cache3")):
        return True
    if file.suffix != ".npy" or file.with_suffix("") not in image_stems:
        return False
    try:
        array = np.load(file, mmap_mode="r")
    except (ValueError, EOFError, OSError):
        return False
    return isinstance(array, np.ndarray) and array.dtype == np.uint8 and array.ndim == 3


def find_label_files(
    files: Iterable[Path], images: Collection[Path], modified: Collection[Path], only_crops: bool
) -> list[Path]:
    """Return the `files` that appear to have boxes, masks or keypoints for any of the `modified` images.

    Captions, class lists and split lists do not count. `images` are all of the data set's. `only_crops` says that the
    `modified` images are re-ID crops, so that a table of numbers has identities and cameras instead of boxes.
    """
    stems = {image.stem for image in images}
    modified_stems = {image.stem for image in modified}
    tails = {_get_ascii_tail(stem) for stem in modified_stems}
    ancestors = {
        parent for directory in {image.parent for image in modified} for parent in (directory, *directory.parents)
    }
    matches = []
    for file in files if modified else ():
        suffix = file.suffix.lower()
        if _PACKED_DATASET.fullmatch(file.name):
            matches.append(file)
        if suffix not in (*_STRUCTURED_SUFFIXES, *_TABLE_SUFFIXES, *_BINARY_SUFFIXES):
            continue
        file_stems = {file.stem, file.name.partition(".")[0], Path(file.stem).stem, _SIDECAR_AFFIX.sub("", file.stem)}
        is_sidecar = not stems.isdisjoint(file_stems)
        if is_sidecar and modified_stems.isdisjoint(file_stems):
            continue
        if suffix in _BINARY_SUFFIXES:
            is_label_file = is_sidecar or _LABEL_STEM.search(file.stem.lower()) is not None
        elif suffix in _STRUCTURED_SUFFIXES:
            is_label_file = _has_geometry_key(file)
        else:
            is_label_file = _has_coordinates(file, is_sidecar, file.parent.parent in ancestors, only_crops)
        if is_label_file and (is_sidecar or suffix in _BINARY_SUFFIXES or _can_refer_to(file, tails)):
            matches.append(file)
    return matches


def find_depth_maps(images: Iterable[Path], modified: Collection[Path]) -> list[Path]:
    """Return the unmodified `images` that are in a directory of depth maps and are named after a `modified` image."""
    modified_stems = {image.stem for image in modified}
    candidates = (image for image in images if image.stem in modified_stems and image not in modified)
    return [image for image in candidates if any(map(_DEPTH_DIRECTORY.fullmatch, image.parts[-3:-1]))]


def _has_geometry_key(file: Path) -> bool:
    """Return whether the JSON, XML or YAML `file` has a key or tag for geometry, such as `bbox` or `keypoints`."""
    content = to_searchable_bytes(read_content(file))
    if file.suffix.lower() == ".xml":
        return _XML_GEOMETRY_TAG.search(content) is not None
    if file.suffix.lower() in (".yaml", ".yml") and _YAML_GEOMETRY_KEY.search(content):
        return True
    header = content[:_HEADER_BYTES]
    return all(key.search(header) for key in _JSON_BOX_KEYS) or _JSON_GEOMETRY_KEY.search(content) is not None


def _has_column(header: bytes, name_pattern: bytes) -> bool:
    """Return whether a column name in the `header` line fully matches `name_pattern`, ignoring case."""
    return any(re.fullmatch(name_pattern, column, re.I) for column in _SEPARATORS.split(header))


def _has_coordinates(file: Path, is_sidecar: bool, is_near_images: bool, only_crops: bool) -> bool:
    """Return whether the text `file` has a header that names coordinates, or rows of numbers that could be some.

    Numbers count if the file names images, if it `is_sidecar` (named after an image), or if it could have tracks: it
    `is_near_images`, and the images are not `only_crops`.
    """
    lines = read_prefix(file, _HEADER_BYTES).splitlines()[:_SAMPLED_LINES]
    is_named_as_labels = _LABEL_STEM.search(file.stem.lower()) is not None
    can_be_tracks = is_near_images and not only_crops
    if is_sidecar and any(map(_PASCAL_TEXT_BOX.search, lines)):
        return True
    if file.suffix.lower() in (".csv", ".tsv") and lines:
        has_x_column = _has_column(lines[0], _X_NAME)
        if _GEOMETRY_COLUMN.search(lines[0]) or (has_x_column and _has_column(lines[0], _WIDTH_NAME)):
            return True
        has_header = not _has_column(lines[0], _NUMBER.pattern)
        if has_header and not (has_x_column or is_sidecar or is_named_as_labels):
            if only_crops:
                return False
            can_be_tracks = False  # such as the metrics in Ultralytics' results.csv
    names_images = any(map(_IMAGE_SUFFIX.search, lines[:2]))
    numeric_row_count = 0
    for line in lines:
        columns = [column for column in _SEPARATORS.split(line.lower()) if column]
        numbers = [float(column) for column in columns if _NUMBER.fullmatch(column)]
        is_numeric = len(numbers) == len(columns) > 1
        numeric_row_count += is_numeric
        if len(numbers) < _MIN_COORDINATES or 2 * len(numbers) <= len(columns):
            continue
        if is_sidecar or (is_numeric and can_be_tracks and (is_named_as_labels or len(numbers) >= _MIN_TRACK_COLUMNS)):
            return True
        # A list of attributes has small integers, such as CelebA's -1 and 1.
        if names_images and sum(abs(number) > 9 or not number.is_integer() for number in numbers) >= _MIN_COORDINATES:
            return True
    return is_sidecar and numeric_row_count > 1


def _get_ascii_tail(stem: str) -> bytes:
    """Return the last run of letters, digits and `_.-` in the file `stem`, as at most 12 lowercase ASCII bytes.

    It identifies an image in an annotation file, however that escapes or prefixes the name.
    """
    return re.split(r"[^a-z0-9_.-]", stem.lower())[-1].encode()[-_NAME_TAIL_BYTES:]


def _can_refer_to(file: Path, tails: Collection[bytes]) -> bool:
    """Return whether `file` names an image whose stem ends in one of `tails`, or contains no image file name at all."""
    content = to_searchable_bytes(read_content(file))
    has_names = False
    for match in _IMAGE_SUFFIX.finditer(content):
        text = bytes(content[max(match.start() - _NAME_TAIL_BYTES, 0) : match.start()]).lower()
        if any(text[start:] in tails for start in range(len(text) + 1)):
            return True
        has_names = True
    return not has_names
