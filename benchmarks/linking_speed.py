"""Time `fcformer link` beside the decoding of its frames, and on long, crowded videos.

    python benchmarks/linking_speed.py sequence linking/ByteTrack/MOT16-11 --model osnet.onnx
    python benchmarks/linking_speed.py crowd --minutes 60

`linking.py` writes that sequence, and compares the time from features with GTA's.
"""

import resource
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from PIL import Image

import fcformer
from fcformer.linking import appearance
from fcformer_io.console import PATH

FRAME_SIZE = (1920, 1080)
FRAME_RATE = 30
TRACKS_PER_MINUTE = 5000 / 60
FEATURE_SIZE = 704
DECODE_PROGRAM = "import cv2, pathlib, sys; [cv2.imread(file).size for file in pathlib.Path(sys.argv[1]).iterdir()]"


@click.group(help=__doc__)
def main():
    pass


@main.command("sequence")
@click.argument("sequence", type=PATH)
@click.option("--model", type=PATH, help="Time this model too.")
def time_sequence(sequence, model):
    """Time whole processes, from their start, on a directory with `img1` and a tracks file."""
    from commands import run_measured  # its imports would count in the memory of `crowd`

    with tempfile.TemporaryDirectory() as temporary:
        link = ["-m", "fcformer", "link", sequence, "-o", temporary, "--force"]
        commands = {"Decoding with OpenCV": ["-c", DECODE_PROGRAM, sequence / "img1"], "link": link}
        commands |= {f"link --model {model}": [*link, "--model", model]} if model else {}
        for label, arguments in commands.items():
            seconds, mebibytes = min(run_measured(arguments) for _ in range(2))
            click.echo(f"{label}: {seconds:.1f} s, {mebibytes:.0f} MiB")


def write_crowd(directory, minutes):
    """Write tracks of 22 seconds that miss 2% of their frames, about 30 at a time, over one repeated image."""
    rng = np.random.default_rng(0)
    frame_count = round(minutes * 60 * FRAME_RATE)
    (directory / "img1").mkdir(parents=True)
    Image.fromarray(rng.integers(256, size=(27, 48, 3), dtype=np.uint8)).resize(FRAME_SIZE).save(directory / "0.jpg")
    for frame in range(1, frame_count + 1):
        (directory / "img1" / f"{frame}.jpg").symlink_to(directory / "0.jpg")
    (directory / "seqinfo.ini").write_text(f"[Sequence]\nframeRate={FRAME_RATE}\n")
    with (directory / "tracks.txt").open("w") as file:
        for track in range(1, round(minutes * TRACKS_PER_MINUTE) + 1):
            steps = np.flatnonzero(rng.random(22 * FRAME_RATE) > 0.02)
            frames = rng.integers(1, frame_count - steps[-1]) + steps
            start, end = rng.uniform(0, np.subtract(FRAME_SIZE, (60, 150)), (2, 2))
            corners = start + (end - start) * steps[:, None] / steps[-1]
            np.savetxt(file, np.column_stack([frames, corners]), f"%d,{track},%.1f,%.1f,60,150,0.9,-1,-1,-1")


@main.command("crowd")
@click.option("--minutes", default=6.0, show_default=True)
def time_crowd(minutes):
    """Link a synthetic 1080p crowd of 5,000 tracks an hour. A random projection of pixels replaces the network."""
    # `link` would ignore features this weak. Using them splits the tracks most often, which is the worst case.
    appearance._MIN_POSITIVE_Z_SCORE = -np.inf
    projection = np.random.default_rng(0).standard_normal((10 * 4 * 3, FEATURE_SIZE), np.float32)

    def embed_crops(crops):
        return np.array([np.resize(crop[7::15, 7::15], len(projection)) for crop in crops], np.float32) @ projection

    with tempfile.TemporaryDirectory() as temporary:
        write_crowd(Path(temporary, "crowd"), minutes)
        start = time.process_time()
        (summary,) = fcformer.link(Path(temporary, "crowd"), embed_crops, Path(temporary, "linked")).sequences
        seconds = time.process_time() - start
    mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    click.echo(f"{summary.track_count:,} tracks, {summary.row_count:,} rows: {seconds:.0f} CPU s, {mebibytes:.0f} MiB")


if __name__ == "__main__":
    main()
