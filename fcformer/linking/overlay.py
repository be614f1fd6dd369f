"""Draw linked boxes with their identities on frames, and encode those as a video."""

import colorsys
from collections.abc import Callable, Iterable
from fractions import Fraction
from itertools import chain
from pathlib import Path

import cv2
import numpy as np

from fcformer_io.errors import InputError

_TIME_BASE = Fraction(1, 90_000)
_BT601_COLORSPACE = 6
"""FFmpeg's AVCOL_SPC_SMPTE170M, the matrix of PyAV's conversion from RGB. Players assume BT.709 for untagged HD."""


def write_overlay_video(
    file: Path,
    frames: Iterable[tuple[int, np.ndarray]],
    timestamps: Callable[[np.ndarray], np.ndarray],
    frame_rate: float,
    rows: np.ndarray,
    is_interpolated: np.ndarray,
) -> None:
    """Encode `frames`, with `rows` drawn on them, as H.264 in an MP4 file. Frames are consumed one at a time.

    Args:
        file: The output file, with any suffix.
        frames: The frame number and the RGB uint8 [H, W, 3] image of each frame, in order. An odd height or width is
            padded by one pixel, which yuv420p requires.
        timestamps: Maps frame numbers [N] to presentation times [N] in seconds.
        frame_rate: The nominal frames per second.
        rows: float64 [N, 6] in any order: frame, identity, left, top, width and height in pixels.
        is_interpolated: bool [N].
    """
    import av  # slow to import, and only video needs it

    frame_iterator = iter(frames)
    first_frame = next(frame_iterator, None)
    if first_frame is None:
        raise InputError(f"Cannot write {file}, because `frames` is empty.")
    height, width = first_frame[1].shape[:2]
    order = np.lexsort((rows[:, 1], rows[:, 0]))
    frame_numbers = rows[order, 0]
    # FFmpeg would parse a relative path with a colon as a URL. "faststart" lets a browser play a partial download.
    with av.open(str(file.absolute()), "w", "mp4", container_options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", Fraction(frame_rate).limit_denominator(10_000), {"preset": "veryfast"})
        stream.cctx.width = width + width % 2
        stream.cctx.height = height + height % 2
        stream.cctx.pix_fmt = "yuv420p"
        stream.cctx.time_base = _TIME_BASE
        stream.cctx.colorspace = _BT601_COLORSPACE
        stream.cctx.max_b_frames = 0  # with B-frames, irregular timestamps give the file a wrong duration
        previous_pts = -1
        for number, image in chain([first_frame], frame_iterator):
            indices = order[frame_numbers.searchsorted(number) : frame_numbers.searchsorted(number, "right")]
            overlay = draw_identities(image, rows[indices, 1], rows[indices, 2:], is_interpolated[indices])
            padded = cv2.copyMakeBorder(overlay, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
            frame = av.VideoFrame.from_ndarray(np.asarray(padded, np.uint8), "rgb24")
            frame.time_base = _TIME_BASE
            seconds = float(timestamps(np.array([number]))[0])
            # The muxer rejects a timestamp that does not increase.
            previous_pts = max(round(seconds / _TIME_BASE), previous_pts + 1)
            frame.pts = previous_pts
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def draw_identities(
    image: np.ndarray, identities: np.ndarray, boxes: np.ndarray, is_interpolated: np.ndarray
) -> np.ndarray:
    """Return a copy of `image` with each box outlined in its identity's color and labeled with its number.

    Args:
        image: RGB uint8 [H, W, 3]. Lines and labels scale with its shorter side.
        identities: Integer values [N].
        boxes: [N, 4]: left, top, width and height in pixels. Boxes that are entirely outside `image` are skipped.
        is_interpolated: bool [N]. These boxes are dashed.
    """
    overlay = image.copy()
    height, width = image.shape[:2]
    thickness = max(2, round(min(height, width) / 360))
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    corners = corners.clip(0, [width, height, width, height]).round().astype(int)
    labels = []
    for identity, (left, top, right, bottom), is_dashed in zip(
        identities.astype(int).tolist(), corners.tolist(), is_interpolated, strict=True
    ):
        if left >= right or top >= bottom:
            continue
        color = compute_identity_color(identity)
        region = overlay[top:bottom, left:right]
        for view in (region, region.swapaxes(0, 1)):
            is_drawn = np.arange(view.shape[1]) // (3 * thickness) % 2 == 0 if is_dashed else slice(None)
            view[:thickness, is_drawn] = color
            view[-thickness:, is_drawn] = color
        labels.append((str(identity), left, top, color))
    # Labels come last, so that no outline crosses one.
    for text, left, top, color in labels:
        _draw_label(overlay, text, left, top, color, thickness)
    return overlay


def compute_identity_color(identity: int) -> tuple[int, int, int]:
    """Return an RGB color in [0, 255] that depends only on `identity`, and is light enough for black text."""
    # Irrational steps never repeat, and the golden ratio keeps the hues of consecutive identities far apart.
    hue = identity * 0.618034 % 1
    lightness = 0.5 + 0.25 * (identity * 0.414214 % 1)
    red, green, blue = (round(70 + 185 * value) for value in colorsys.hls_to_rgb(hue, lightness, 1))
    return red, green, blue


def _draw_label(image: np.ndarray, text: str, left: int, bottom: int, color: tuple[int, int, int], margin: int) -> None:
    """Draw `text` on a rectangle of `color` whose corner is at (`left`, `bottom`), shifted to lie inside `image`."""
    font = cv2.FONT_HERSHEY_SIMPLEX
    scale = 0.3 * margin
    (text_width, text_height), _ = cv2.getTextSize(text, font, scale, 2)
    width = text_width + 2 * margin
    height = text_height + 2 * margin
    left = max(0, min(left, image.shape[1] - width))
    bottom = max(bottom, height)
    image[bottom - height : bottom, left : left + width] = color
    cv2.putText(image, text, (left + margin, bottom - 2 * margin), font, scale, (0, 0, 0), 2, cv2.LINE_AA)
