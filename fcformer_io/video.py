"""Decode a video's frames sequentially. Frame numbers start at 1, as in MOTChallenge."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from fcformer_io.errors import InputError
from fcformer_io.exclusions import Exclusion
from fcformer_io.video_timestamps import Timeline, read_timeline

MAX_FRAME_PIXELS = 80_000_000
VIDEO_SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".avi",
    ".mkv",
    ".webm",
    ".mpg",
    ".mpeg",
    ".mts",
    ".ts",
    ".wmv",
    ".flv",
    ".h264",
)


def is_video(file: Path) -> bool:
    """Return whether `file` has a video suffix. The file need not exist."""
    return file.suffix.lower() in VIDEO_SUFFIXES


def exclude_videos(files: Iterable[Path]) -> list[Exclusion]:
    """Return a "not_read" `Exclusion` for each of the video `files`, whose directory is read as images."""
    return [Exclusion(file, "not_read", None, f"{file} is skipped: its directory is read as images.") for file in files]


def create_missing_frame_error(file: Path | str, number: int) -> InputError:
    """Return the error for the frame `number`, which has boxes but does not decode from the video `file`."""
    return InputError(
        f"{file} ends early, or is damaged: it has no frame {number:,}. "
        "Copy it again, or remove the later rows from its tracks."
    )


class Video:
    """A reader of one video file. Raises `InputError` if its first frame does not decode or is too large.

    Attributes:
        height: The height in pixels of a frame, after rotation metadata is applied.
        width: The width in pixels of such a frame.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        with self._open_capture() as capture:
            is_too_large = (
                capture.get(cv2.CAP_PROP_FRAME_HEIGHT) * capture.get(cv2.CAP_PROP_FRAME_WIDTH) > MAX_FRAME_PIXELS
            )
            if is_too_large:
                raise InputError(f"The frames of {file} are over the limit of {MAX_FRAME_PIXELS:,} pixels.")
            is_read, first_frame = capture.read()
            if not is_read:
                raise InputError(f"Cannot decode the video {file}. Copy it again, or convert it to H.264 in an .mp4.")
            self.height, self.width = np.shape(first_frame)[:2]
            self._header_length = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))

    @cached_property
    def timeline(self) -> Timeline:
        """The frame timestamps and the frame rate, read from the packets on first access."""
        return read_timeline(self.file)

    @property
    def rate(self) -> float:
        """Frames per second, not counting pauses in the recording."""
        return self.timeline.frame_rate

    @property
    def length(self) -> int:
        """The number of frames, counted without decoding them."""
        return len(self.timeline.timestamps)

    @property
    def declared_length(self) -> int:
        """The number of frames in the header, which can be an estimate; or `length` if the video is trimmed."""
        return self.length if self.timeline.is_trimmed else self._header_length

    def frames(self, numbers: Collection[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (frame number, RGB uint8 [H, W, 3]) for each of `numbers` that the video has, in order.

        The decoder never seeks, because seeking is inexact at a variable frame rate.
        """
        with self._open_capture() as capture:
            for number in range(1, max(numbers, default=0) + 1):
                if not capture.grab():
                    return
                if number in numbers:
                    is_read, pixels = capture.retrieve()
                    if is_read:
                        yield number, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)

    @contextmanager
    def _open_capture(self) -> Iterator[cv2.VideoCapture]:
        """Yield an OpenCV capture of the file, released on exit. Silences OpenCV's and FFmpeg's warnings globally."""
        # FFmpeg would print a line for each damaged block. Callers name the file once.
        os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
        # With a stream instead of a path, FFmpeg cannot interpret the file name as a URL or a pattern.
        with self.file.open("rb") as stream:
            capture = cv2.VideoCapture(stream, cv2.CAP_FFMPEG, ())  # type: ignore[call-overload]
            try:
                yield capture
            finally:
                capture.release()
