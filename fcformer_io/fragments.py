"""A box in an image or in a video frame, and the path fragments that name a box or a track in input and in files.

The syntax follows W3C Media Fragments: `a.jpg#xywh=10,20,64,128`, `a.mp4#frame=12&xywh=10,20,64,128`, `a.mp4#track=7`.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_BOX_PATH = re.compile(r"(.+)#(?:frame=(\d{1,10})&)?xywh=(\d{1,9}),(\d{1,9}),(\d{1,9}),(\d{1,9})", re.DOTALL)
_TRACK_PATH = re.compile(r"(.+)#track=(\d+)", re.DOTALL)


class Box(NamedTuple):
    """A bounding box in pixels, in the coordinates of the image after its EXIF orientation is applied."""

    left: int
    top: int
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class ImageBox:
    """The `box` of the image or video `file`. The image readers accept it like a path, and `str` gives its text."""

    file: str
    box: Box
    frame: int = 0
    """The frame number in its sequence, from 1. 0 if `file` is not a video or one of a sequence's images."""

    @property
    def fragment(self) -> str:
        """The box as a path suffix without its `#`: `xywh=10,20,64,128`, after `frame=12&` if it has a frame."""
        coordinates = ",".join(map(str, self.box))
        return f"frame={self.frame}&xywh={coordinates}" if self.frame else f"xywh={coordinates}"

    @property
    def name(self) -> str:
        """The file name with the fragment, which distinguishes the boxes of one file."""
        return str(self).rpartition(os.sep)[2]

    def __str__(self) -> str:
        return f"{self.file}#{self.fragment}"


type ImagePath = str | os.PathLike[str] | ImageBox
type CropPath = Path | ImageBox


def parse_image_path(path: ImagePath) -> str | ImageBox:
    """Parse a `path` such as `a.jpg#xywh=10,20,64,128` to an `ImageBox`, and return any other path as a string.

    An `ImageBox` is returned unchanged.
    """
    if isinstance(path, ImageBox):
        return path
    text = os.fspath(path)
    match = _BOX_PATH.fullmatch(text) if "xywh=" in text else None
    return ImageBox(match[1], Box(*map(int, match.groups()[2:])), int(match[2] or 0)) if match else text


def format_image_path(path: ImagePath) -> str:
    """Return `path` as a string, with the `#` fragment of an `ImageBox`. `parse_image_path` is the inverse."""
    return str(path) if isinstance(path, ImageBox) else os.fspath(path)


def get_source_file(path: ImagePath) -> Path:
    """Return the image or video file of `path`, without any box suffix such as `#xywh=10,20,64,128`."""
    image = parse_image_path(path)
    return Path(image.file if isinstance(image, ImageBox) else image)


def parse_track_path(path: str | os.PathLike[str]) -> tuple[Path, str]:
    """Split `video.mp4#track=7` into (`video.mp4`, "7").

    Return (`path`, "") if it has no such fragment, or if a file with that whole name exists.
    """
    match = _TRACK_PATH.fullmatch(os.fspath(path))
    return (Path(match[1]), match[2]) if match and not Path(path).exists() else (Path(path), "")


def format_track_path(source: Path, track: str) -> str:
    """Return `SOURCE#track=TRACK`, the path that selects `track` of the video or sequence directory `source`."""
    return f"{source}#track={track}"
