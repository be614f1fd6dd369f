"""Measure a model's scores and thresholds on a video with tracks, and the time to read such a video.

    python benchmarks/video.py scores RUN VIDEO
    python benchmarks/video.py thresholds RUN VIDEO --elsewhere calibration.json
    python benchmarks/video.py reading LONG_VIDEO

Each VIDEO needs its tracks file in the same directory.
"""

import os
import resource
import tempfile
import time
from pathlib import Path

import click
import cv2
import numpy as np

import fcformer
from fcformer._search.calibration_file import read_calibration
from fcformer._search.error_rates import pool_tracks
from fcformer._search.gallery import open_gallery
from fcformer._search.threshold import resolve_threshold
from fcformer.evaluation.score_text import format_scores
from fcformer.inference.embeddings_file import read_embeddings
from fcformer.metrics.matching import Matching
from fcformer_io.annotations.mot import read_tracks
from fcformer_io.console import PATH
from fcformer_io.images import decode_in_chunks, read_rgb, resize
from fcformer_io.reid import find_data
from fcformer_io.reid.frame_metadata import MAX_OCCLUSION_RATIO
from fcformer_io.tracks import find_recordings


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("run", type=PATH)
@click.argument("video", type=PATH)
def scores(run, video):
    """Compare a model's scores with those of raw pixels at 32 x 16."""
    splits = []
    for split in find_data(video, "all").load_test_splits():
        pixels = np.stack([resize(read_rgb(path, min_size=(32, 16)), 32, 16).ravel() for path in split.paths]).astype(
            np.float32
        )
        pixels -= pixels.mean(axis=1, keepdims=True)
        splits.append(fcformer.Labelled(pixels, split.ids, split.cameras, frame_metadata=split.frame_metadata))
    print("Raw pixels", format_scores(fcformer.score(*splits).summary()), sep="\n")
    print(run, format_scores(fcformer.evaluate(run, video)), sep="\n")


def write_halves(video, directory):
    """Yield two copies of `video` in `directory`, with the tracks of its first and of its second half."""
    (recording,) = find_recordings(video)
    tracks = read_tracks(recording.tracks)
    is_first = tracks.frames <= tracks.frames.max() // 2
    for name, rows in (("first", is_first), ("second", ~is_first)):
        copy = directory / f"{name}{video.suffix}"
        copy.write_bytes(video.read_bytes())
        table = np.column_stack([tracks.frames, tracks.ids, tracks.boxes])[rows]
        np.savetxt(copy.with_suffix(".txt"), table, "%g", ",")
        yield copy


def format_error_rates(embeddings, threshold, track_threshold):
    """Format the error rates of the unoccluded crops in the file `embeddings`, and of their tracks.

    A false alarm matches a known impostor. A miss matches none of the other crops of its track.
    """
    crops = read_embeddings(embeddings)
    crops = crops.take(np.flatnonzero(crops.frame_metadata["occlusion_ratio"] <= MAX_OCCLUSION_RATIO))
    matching = Matching(crops, crops)
    all_rows = slice(0, len(crops.ids))
    is_accepted = crops.features @ crops.features.T >= threshold
    positive_mask = matching.get_positive_mask(all_rows)
    misses = 1 - (is_accepted & positive_mask).any(axis=1).sum() / positive_mask.any(axis=1).sum()
    tracks = pool_tracks(crops)
    negative_mask = Matching(tracks, crops).get_negative_mask(slice(None))
    track_false_alarms = ((tracks.features @ crops.features.T >= track_threshold) & negative_mask).any(axis=1).mean()
    false_alarms = (is_accepted & matching.get_negative_mask(all_rows)).any(axis=1).mean()
    crop_summary = f"at {threshold}: {false_alarms:.1%} false alarms and {misses:.1%} misses"
    return f"{crop_summary}; tracks at {track_threshold}: {track_false_alarms:.1%}"


@main.command()
@click.argument("run", type=PATH)
@click.argument("video", type=PATH)
@click.option("--elsewhere", type=PATH, help="A calibration of RUN on other data.")
def thresholds(run, video, elsewhere):
    """Calibrate on each half of the video, and count the errors on the other."""
    model = fcformer.load(run)
    with tempfile.TemporaryDirectory() as temporary_directory:
        first, second = write_halves(video, Path(temporary_directory))
        for calibration_video, test_video in ((first, second), (second, first)):
            _, calibration_file = fcformer.calibrate(
                model, calibration_video, output=calibration_video.with_suffix(".json")
            )
            embeddings = Path(fcformer.embed(model, test_video, test_video.with_suffix(".npz"))["path"])
            gallery = open_gallery(embeddings, model)
            for file in filter(None, (calibration_file, elsewhere)):
                print(f"On the {test_video.stem} half, with {file.name}")
                stored_thresholds = [
                    read_calibration(file).get_search_threshold(gallery.size, for_tracks)
                    for for_tracks in (False, True)
                ]
                print("  as stored", format_error_rates(embeddings, *stored_thresholds))
                validated_thresholds = [
                    resolve_threshold(model, file, gallery, for_tracks) for for_tracks in (False, True)
                ]
                print(
                    "  as validated by search",
                    format_error_rates(embeddings, *validated_thresholds)
                    if all(validated_thresholds)
                    else "no match is declared",
                )


@main.command()
@click.argument("video", type=PATH)
def reading(video):
    """Time reading a video as a data set, compared with decoding every frame in OpenCV, and then loading its crops.

    VIDEO may also be a MOTChallenge sequence's directory.
    """

    def decode():
        if video.is_dir():
            return f"{sum(cv2.imread(str(file)) is not None for file in video.glob('img1/*')):,} frames"
        capture = cv2.VideoCapture(str(video))
        return f"{sum(iter(lambda: capture.read()[0], False)):,} frames"

    paths = []

    def read():
        paths[:] = fcformer.list_images(video)
        return f"{len(paths):,} crops"

    def load():
        return f"{sum(map(len, decode_in_chunks(paths, 256, 128))):,} crops at 256 x 128"

    with tempfile.TemporaryDirectory() as cache:
        os.environ["FCFORMER_CACHE"] = cache
        for name, function in (("Decoding", decode), ("Reading", read), ("Reading again", read), ("Loading", load)):
            start = time.perf_counter(), time.process_time()
            outcome = function()
            times = f"{time.perf_counter() - start[0]:.1f} s, {time.process_time() - start[1]:.1f} s of CPU"
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
            print(f"{name}: {outcome} in {times}; {peak:,.0f} MiB at the peak so far", flush=True)
        cache_size = sum(file.stat().st_size for file in Path(cache).glob("video-crops/*/*"))
        print(f"The cache: {cache_size / 2**20:,.0f} MiB")


if __name__ == "__main__":
    main()
