"""File name conventions: image suffixes, label map names and Hugging Face Hub URLs."""

import re
from collections.abc import Sequence

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".jpe")
LOSSLESS_SUFFIXES = (".png", ".bmp", ".tif", ".tiff")
IMAGE_SUFFIXES = (*JPEG_SUFFIXES, *LOSSLESS_SUFFIXES, ".webp", ".avif")
UNSUPPORTED_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".jp2", ".gif", ".ppm", ".pgm", ".pnm", ".tga", ".psd", ".exr", ".hdr", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
)
"""The suffixes of unsupported image formats. Commands report such files instead of skipping them silently."""


HUB_URL_PATTERN = re.compile(r"hf:[/\\]+(.*)", re.DOTALL)
"""Matches `hf://owner/name`, a run on the Hugging Face Hub, also after `Path` has collapsed its two slashes."""

_LABEL_DIRECTORY = re.compile(
    r"(.*[_ -])?(labels?|masks?|annotations?|trimaps?|segmentations?)|gt(fine|coarse)?|ground_?truth|seg"
    r"|segmentation(class|object).*|(panoptic|stuff|labeledapproved)_.*",
    re.IGNORECASE,
)
_LABEL_FILE = re.compile(r".*[_.-](mask|label|seg|gt|(label|instance)(train)?ids)\.\w+", re.IGNORECASE)


def is_named_as_label_map(name: str, directory_names: Sequence[str] = ()) -> bool:
    """Return whether the file `name` is a lossless image that is named like a segmentation mask.

    One of its `directory_names` may say so instead. Examples are `a_mask.png`, and any PNG file in `annotations/`.
    """
    if not name.lower().endswith(LOSSLESS_SUFFIXES):
        return False
    return _LABEL_FILE.fullmatch(name) is not None or any(map(_LABEL_DIRECTORY.fullmatch, directory_names))
