"""Parse identities, cameras and splits from file and directory names."""

import re
import unicodedata
from typing import Literal

from fcformer_io.reid.frame_metadata import NO_FRAME_METADATA, FrameMetadata

type Role = Literal["train", "query", "gallery", "test", "val", "unsplit"]

TRAIN_DIRECTORY = "bounding_box_train"
QUERY_DIRECTORY = "query"
GALLERY_DIRECTORY = "bounding_box_test"
JUNK_IDENTITY = "-1"
"""The identity of a false detection in Market-1501, and of an unassigned box in many trackers."""

_ROLE_NAMES: dict[Role, tuple[str, ...]] = {
    "train": (TRAIN_DIRECTORY, "train", "training", "image_train", "bbox_train", "mask_train_v2"),
    "query": (QUERY_DIRECTORY, "queries", "probe", "image_query", "occluded_body_images", "partial_body_images"),
    "gallery": (GALLERY_DIRECTORY, "gallery", "image_test", "whole_body_images"),
    "test": ("test", "testing", "bbox_test", "mask_test_v2"),
    "val": ("val", "valid", "validation"),
}
ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
"""The role of each lowercase split directory name. The most common name of a role comes first."""
TEST_ROLES: tuple[Role, ...] = ("query", "gallery", "test", "val")
REID_ONLY_NAMES = {TRAIN_DIRECTORY, GALLERY_DIRECTORY, "bbox_test", "mask_test_v2", "image_query"} | {
    name for name in ROLES if name.endswith("_body_images")
}
"""The split directory names that only re-ID data sets use."""

_CROP_NAME = re.compile(r"(-1|\d{1,18})_c(\d{1,9})|(.+?)_c(\d{1,3})(?=s\d|[_.])", re.IGNORECASE)
_LTCC_NAME = re.compile(r"(\d{3})_\d{1,2}_c(\d{1,2})_\d{6}\.png")  # identity, outfit, camera, frame
_BOT_SORT_NAME = re.compile(r"(\d{7})_(.+)_(\d{7})_acc_data\.\w+")  # track, sequence, frame
_BOT_SORT_RATE = 30  # the file names have no frame rate; this is MOT17's most common one
_CAMERA_DIRECTORY = re.compile(r"cam(?:era)?(?:[ _-]?(\d+)|[ _-]([a-z]))|c(\d{1,2})", re.IGNORECASE)


def normalize_identity(identity: object) -> str:
    """Convert `identity` to a canonical string: Unicode NFC, and no leading zeros, so that 2 equals "0002"."""
    text = unicodedata.normalize("NFC", str(identity))
    if not text.isdecimal():
        return text
    digits = text if text.isascii() else "".join(str(int(digit)) for digit in text)
    return digits.lstrip("0") or "0"


def parse_labels(file_name: str) -> tuple[str, str]:
    """Return the identity and camera in a Market-1501, Duke, LTCC or BoT-SORT `file_name`, or two empty strings."""
    match = _LTCC_NAME.fullmatch(file_name) or _BOT_SORT_NAME.fullmatch(file_name)
    if match:
        return normalize_identity(match[1]), normalize_identity(match[2])
    match = _CROP_NAME.match(file_name)
    return (normalize_identity(match[1] or match[3]), normalize_identity(match[2] or match[4])) if match else ("", "")


def parse_frame_metadata(file_name: str) -> FrameMetadata:
    """Return the frame and time in a BoT-SORT crop's `file_name`, or `NO_FRAME_METADATA` for any other name.

    The name is `TRACK_SEQUENCE_FRAME_acc_data.bmp`. The time assumes 30 frames per second.
    """
    match = _BOT_SORT_NAME.fullmatch(file_name)
    # Some versions of BoT-SORT's script number frames from 0, which here means "not from video".
    return (
        FrameMetadata(int(match[3]) + 1, int(match[3]) / _BOT_SORT_RATE, is_named=False) if match else NO_FRAME_METADATA
    )


def parse_identity(file_name: str) -> str | None:
    """Return the identity in a `file_name` such as `0002_c1s1_000451_03.jpg` ("2"), or None if it has none."""
    identity, _ = parse_labels(file_name)
    return identity if identity else None


def parse_camera(directory_name: str) -> str:
    """Return the camera in a `directory_name` such as `cam2`, `camera_a` or `c2`, or an empty string."""
    match = _CAMERA_DIRECTORY.fullmatch(directory_name)
    return normalize_identity(match[1] or match[2] or match[3]) if match else ""
