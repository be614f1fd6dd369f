"""Extracts selected video frames to JPEG files in the cache, so that a video is decoded only once."""

from collections.abc import Collection
from pathlib import Path

from PIL import Image

from fcformer_io.cache import compute_cache_key, create_cache_directory, get_file_version, write_cache_file
from fcformer_io.console import show_progress
from fcformer_io.video import Video
from oil.candidates import Rejections, SourceImage

_JPEG_QUALITY = 97


def save_frames(
    video: Video, frame_numbers: Collection[int], cache: Path, rejections: Rejections
) -> dict[int, SourceImage]:
    """Save the frames of `video` with the 1-based `frame_numbers` under `cache`, unless they are already there.

    Returns:
        The frames by number, without annotations. Frames that cannot be decoded are recorded in `rejections`.
    """
    directory = create_cache_directory("frames", cache) / compute_cache_key(get_file_version(video.file)).hex()[:32]
    files = {number: directory / f"{number}.jpg" for number in sorted(frame_numbers)}
    pending = {number for number, file in files.items() if not file.is_file()}
    with show_progress("Decoding", len(pending)) as advance:
        for number, pixels in video.frames(pending):
            with write_cache_file(files[number]) as stream:
                Image.fromarray(pixels).save(stream, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
            pending.remove(number)
            advance(1)
    if pending:
        rejections.dropped["frames past a video's end"] += len(pending)
        rejections.add_problem(f"{video.file} is truncated or damaged: it has no frame {min(pending):,}.")
    return {
        number: SourceImage(
            f"{video.file.name} frame {number}",
            str(file),
            video.height,
            video.width,
            [],
            video=str(video.file),
            orientation=1,
        )
        for number, file in files.items()
        if number not in pending
    }
