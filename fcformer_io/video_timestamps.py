"""Read a video's frame timestamps from its packets, without decoding the whole stream.

OpenCV's packets lack the discard flag of an MP4 edit list, so PyAV demuxes the file.
"""

from array import array
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcformer_io.errors import InputError

DEFAULT_FRAME_RATE = 25.0


class Timeline(NamedTuple):
    """The times of the N frames that a decoder outputs."""

    timestamps: np.ndarray
    """float64 [N], increasing: seconds since the first frame."""
    frame_rate: float
    """Frames per second, from the median interval, which pauses in the recording do not affect."""
    is_estimated: bool = False
    """Whether the source has no timestamps, so that they are computed from an assumed `frame_rate`."""
    is_trimmed: bool = False
    """Whether the file has packets that are not presented. Its header then counts too many frames."""


def read_timeline(file: Path) -> Timeline:
    """Read the frame timestamps and the frame rate of the first video stream of `file`, from its packets.

    Without timestamps, frames are spaced evenly at the nominal rate, by default 25 per second. An unreadable file, or
    one without a video stream, raises `InputError`.
    """
    import av  # slow to import, and only video needs it

    presentation_ticks = array("d")
    decoding_ticks = array("d")
    first_frame = None
    is_trimmed = False
    try:
        # Without protocols, a playlist that is named like a video cannot open other files or addresses.
        with (
            file.open("rb") as source,
            av.open(source, "r", options={"protocol_whitelist": "none"}) as container,
        ):
            if not container.streams.video:
                raise InputError(f"{file} has no video stream. Convert it to H.264 in an .mp4.")
            stream = container.streams.video[0]
            time_base = stream.time_base
            nominal_rate = float(stream.guessed_rate or DEFAULT_FRAME_RATE)
            for packet in container.demux(stream):
                if first_frame is None:
                    with suppress(av.FFmpegError):  # packets before the first keyframe need not decode
                        first_frame = next(iter(packet.decode()), None)
                is_trimmed |= packet.is_discard
                if packet.size and not packet.is_discard:
                    presentation_ticks.append(np.nan if packet.pts is None else packet.pts)
                    decoding_ticks.append(np.nan if packet.dts is None else packet.dts)
    except av.FFmpegError as error:
        raise InputError(f"Cannot read the video {file}: {error.strerror}. Convert it to H.264 in an .mp4.") from error

    ticks = np.array(presentation_ticks)
    known_indices = np.flatnonzero(np.isfinite(ticks))
    if time_base is None or len(np.unique(ticks[known_indices])) < 2:
        return Timeline(np.arange(len(ticks)) / nominal_rate, nominal_rate, is_estimated=len(ticks) > 1)
    ticks = np.interp(np.arange(len(ticks)), known_indices, ticks[known_indices])
    # Packets are in decoding order. The clock restarts where recordings were concatenated.
    restart_indices = np.flatnonzero(np.diff(decoding_ticks) < 0) + 1
    segments = [np.sort(segment) for segment in np.split(ticks, restart_indices)]
    if first_frame is not None and first_frame.pts is not None:
        segments[0] = segments[0][segments[0] >= first_frame.pts]
    intervals = np.diff(np.concatenate(segments))
    is_positive = intervals > 0
    median_interval = np.median(intervals[is_positive]) if is_positive.any() else 1 / (nominal_rate * time_base)
    elapsed_ticks = np.cumsum(np.where(is_positive, intervals, median_interval))
    timestamps = np.append(0, elapsed_ticks) * time_base.numerator / time_base.denominator
    frame_rate = time_base.denominator / (median_interval * time_base.numerator)
    return Timeline(timestamps, float(frame_rate), is_trimmed=is_trimmed or len(timestamps) < len(ticks))
