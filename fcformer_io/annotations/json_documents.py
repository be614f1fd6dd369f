"""Parsing JSON annotation files. One structure covers every dialect, so one pass also identifies the format."""

import codecs
import re
from pathlib import Path

import msgspec
import numpy as np

from fcformer_io.annotations.instance import EMPTY_LIST, Instance
from fcformer_io.errors import InputError

MAX_BYTES = 4 * 2**30
_MIN_MAPPED_BYTES = 2**26
# Python's json module writes these, though JSON has no such numbers.
_NOT_A_NUMBER = re.compile(rb"(?<=[\[,:\s])(NaN|-?Infinity)(?=\s*[\],}])")

type RawObject = dict[str, msgspec.Raw]
"""A JSON object whose values are unparsed, so that a writer keeps them byte for byte."""


class ImageRecord(msgspec.Struct, gc=False):
    """One entry of a COCO file's `images`, with the loose types that tools write."""

    id: int | str
    file_name: str | None = None
    height: float | str | None = None
    width: float | str | None = None
    license: int | str | None = None
    flickr_url: str | None = None
    coco_url: str | None = None


class NamedRecord(msgspec.Struct):
    """One entry of a COCO file's `categories` or `licenses`."""

    id: int | str | None = None
    name: str | int | None = None
    url: str | None = None


class CocoResult(Instance):
    """One entry of a model's list of results, which has no `images` to name its file."""

    file_name: str | None = None


class LabelmeShape(msgspec.Struct):
    """One entry of a labelme file's `shapes`."""

    label: str | None = None
    points: msgspec.Raw = EMPTY_LIST
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: bytes | None = None


class Document(msgspec.Struct):
    """An annotation file of COCO, LVIS or labelme. The fields that are set identify the format."""

    # COCO and LVIS
    images: list[ImageRecord] | None = None
    annotations: list[Instance] | None = None
    categories: list[NamedRecord] | None = None
    licenses: list[NamedRecord | str] | NamedRecord | str | None = None
    # labelme
    shapes: list[LabelmeShape] | None = None
    image_path: str = msgspec.field(name="imagePath", default="")
    image_data: msgspec.Raw = msgspec.field(name="imageData", default=msgspec.Raw(b"null"))
    image_height: int | None = msgspec.field(name="imageHeight", default=None)
    image_width: int | None = msgspec.field(name="imageWidth", default=None)


_DOCUMENT_DECODER = msgspec.json.Decoder(Document | list[CocoResult], strict=False)
OBJECT_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])
LIST_DECODER = msgspec.json.Decoder(list[msgspec.Raw])
ANY_DECODER = msgspec.json.Decoder()


def read_content(file: Path) -> bytes | memoryview:
    """Return the bytes of `file`, memory-mapped above 64 MiB. Raise `InputError` above 4 GiB."""
    size = file.stat().st_size
    if size > MAX_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_BYTES // 2**30} GiB for an annotation file. Split it.")
    # A memory map avoids copying hundreds of megabytes, but holds its file open; labelme has thousands of small files.
    return np.memmap(file, mode="r").data if size > _MIN_MAPPED_BYTES else file.read_bytes()


def read_document(file: Path) -> Document | list[CocoResult]:
    return parse_document(read_content(file), file)


def parse_document(content: bytes | memoryview, file: Path) -> Document | list[CocoResult]:
    """Parse the `content` of `file`: a JSON object as a `Document`, and a JSON list as COCO results.

    Unknown keys are ignored. Raises `InputError` if the JSON is invalid, or a known key has another type.
    """
    return parse_json(content, file, _DOCUMENT_DECODER)


def parse_json[Parsed](
    content: bytes | memoryview | msgspec.Raw, file: Path, decoder: msgspec.json.Decoder[Parsed]
) -> Parsed:
    """Decode `content`, all or part of the JSON `file`, with `decoder`. NaN and infinities are read as null.

    Invalid JSON, or a value of the wrong type, raises `InputError`.
    """
    content = memoryview(content)
    if content[:3] == codecs.BOM_UTF8:
        content = content[3:]
    try:
        try:
            return decoder.decode(content)
        except msgspec.DecodeError:
            if not re.search(b"NaN", content) and not re.search(b"Infinity", content):
                raise
            return decoder.decode(_NOT_A_NUMBER.sub(b"null", content))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(
            f"{file} is not a COCO annotation file, nor labelme's: {error}. "
            "It must be JSON in UTF-8 with the lists images, annotations and categories, or with shapes."
        ) from error
