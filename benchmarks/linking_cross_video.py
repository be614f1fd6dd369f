"""Measure the precision and recall of `fcformer link --cross-video`, over pairs of tracks in different videos.

    python benchmarks/linking_cross_video.py pets PETS09-S2L1 --model osnet.onnx
    python benchmarks/linking_cross_video.py market Market-1501/bounding_box_test --model osnet.onnx

Each command builds videos with true tracks in a temporary directory, and links them as a user would.
"""

import itertools
import tempfile
from collections import defaultdict
from pathlib import Path

import click
import numpy as np
from PIL import Image

import fcformer
from fcformer_io.console import PATH

PETS_IDENTITIES = {19: 1, 13: 2, 11: 3, 12: 4, 9: 5, 10: 6, 14: 8, 15: 8, 18: 8}
"""The earlier track of each person who returns (model-labelled)."""
CLIP_FRAMES = 105
CLIP_PERIOD_FRAMES = 170
LANE_COUNT = 8
MAX_TRACKLET_LENGTH = 6


def save_tracks(directory, rows, frame_rate):
    np.savetxt(directory / "tracks.txt", rows, "%.8g", ",")
    (directory / "seqinfo.ini").write_text(f"[Sequence]\nframeRate={frame_rate}\n")


def report_pairs(root, model, true_identities):
    """Link the videos in `root`, and print the scores of the pairs. `true_identities` maps tracks that differ."""
    result = fcformer.link(root, model, root.with_name("linked"), cross_video=True)
    box_counts = defaultdict(lambda: defaultdict(int))
    for identity in result.identities:
        for appearance in identity.appearances:
            box_counts[appearance.sequence, appearance.source_track][identity.number] += appearance.box_count
    videos = np.array([video for video, _ in box_counts])
    expected = np.array([true_identities.get(track, track) for _, track in box_counts])
    actual = np.array([max(counts, key=counts.get) for counts in box_counts.values()])
    is_cross_video = videos[:, None] < videos
    is_expected = is_cross_video & (expected[:, None] == expected)
    is_joined = is_cross_video & (actual[:, None] == actual)
    correct_count = (is_expected & is_joined).sum()
    precision = correct_count / max(is_joined.sum(), 1)
    click.echo(
        f"{len(videos):,} tracks in {len(set(videos))} videos, {is_expected.sum():,} true pairs, {is_joined.sum():,} "
        f"joined: precision {precision:.1%}, recall {correct_count / is_expected.sum():.1%}"
    )


@click.group(help=__doc__)
def main():
    pass


@main.command("pets")
@click.argument("sequence", type=PATH)
@click.option("--model", type=PATH)
def score_pets(sequence, model):
    """Cut PETS into five clips of 15 seconds, with 9 seconds between them."""
    rows = np.loadtxt(sequence / "gt" / "gt.txt", delimiter=",")[:, :7]
    with tempfile.TemporaryDirectory() as temporary:
        for start in range(0, int(rows[:, 0].max()), CLIP_PERIOD_FRAMES):
            directory = Path(temporary, "clips", f"clip{start}")
            directory.mkdir(parents=True)
            (directory / "img1").symlink_to(sequence.resolve() / "img1")
            save_tracks(directory, rows[(rows[:, 0] > start) & (rows[:, 0] <= start + CLIP_FRAMES)], frame_rate=7)
        report_pairs(Path(temporary, "clips"), model, PETS_IDENTITIES)


@main.command("market")
@click.argument("crops", type=PATH)
@click.option("--model", type=PATH)
@click.option("--identities", "identity_count", default=750, show_default=True)
def score_market(crops, model, identity_count):
    """Make a video of each camera, in which eight identities at a time each show up to six of their crops."""
    tracklets = defaultdict(lambda: defaultdict(list))
    files = sorted(file for file in crops.glob("*.jpg") if int(file.name.partition("_")[0]) > 0)
    for identity, group in itertools.islice(itertools.groupby(files, lambda file: file.name[:4]), identity_count):
        for file in group:
            tracklets[file.name[5:7]][int(identity)].append(file)
    with tempfile.TemporaryDirectory() as temporary:
        for camera, files_by_identity in tracklets.items():
            directory = Path(temporary, "cameras", camera)
            (directory / "img1").mkdir(parents=True)
            frames = defaultdict(lambda: Image.new("RGB", (64 * LANE_COUNT, 128)))
            rows = []
            for index, (identity, tracklet) in enumerate(files_by_identity.items()):
                turn, lane = divmod(index, LANE_COUNT)
                # The next identity in a lane comes a minute later, so that motion joins nothing.
                for frame, file in enumerate(tracklet[:MAX_TRACKLET_LENGTH], 1 + 120 * turn):
                    frames[frame].paste(Image.open(file), (64 * lane, 0))
                    rows.append((frame, identity, 64 * lane, 0, 64, 128, 1))
            for frame, image in frames.items():
                image.save(directory / "img1" / f"{frame}.bmp")
            save_tracks(directory, rows, frame_rate=2)
        report_pairs(Path(temporary, "cameras"), model, {})


if __name__ == "__main__":
    main()
