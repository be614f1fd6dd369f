"""Measure how well near-duplicate detection recovers the tracklets of real crops that have no track labels.

    python benchmarks/near_identical.py vtest.avi vtest.txt det.txt Market-1501

The video is PETS 2009 S2L1, with its ground-truth tracks and public detections. The thresholds were tuned with
`--tuning`, on the video's first half and Market-1501's training identities. Without it, the rest is measured.
"""

import tempfile
import time
from collections import Counter
from pathlib import Path

import click
import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment

from fcformer_io.annotations.mot import read_tracks
from fcformer_io.console import PATH
from fcformer_io.reid import Split, find_data
from fcformer_io.reid.crops import Crop
from fcformer_io.reid.near_identical import scan_frames
from fcformer_io.tables import format_table
from fcformer_io.video import Video
from fcformer_io.video_sequence import clip_corners

IDENTITY_BY_TRACK = {19: 1, 13: 2, 11: 3, 12: 4, 9: 5, 10: 6, 14: 8, 15: 8, 18: 8}
"""The first track of the same identity, for each reappearance in the video. Model-labelled, from a contact sheet."""
MIN_IOU = 0.5
NAMINGS = ("frame", "count", "random")


def match_detections(truth, detections):
    """Return `detections` with the track IDs of the matching boxes in `truth`, or -1 below `MIN_IOU`."""
    ids = np.full(len(detections.ids), -1)
    for frame in np.unique(detections.frames):
        detection_rows = np.flatnonzero(detections.frames == frame)
        truth_rows = np.flatnonzero(truth.frames == frame)
        detection_boxes = detections.boxes[detection_rows, None]
        truth_boxes = truth.boxes[truth_rows]
        ends = np.minimum(detection_boxes[..., :2] + detection_boxes[..., 2:], truth_boxes[:, :2] + truth_boxes[:, 2:])
        intersections = (ends - np.maximum(detection_boxes[..., :2], truth_boxes[:, :2])).clip(0).prod(-1)
        ious = intersections / (detection_boxes[..., 2:].prod(-1) + truth_boxes[:, 2:].prod(-1) - intersections)
        for row, column in zip(*linear_sum_assignment(ious, maximize=True), strict=True):
            if ious[row, column] >= MIN_IOU:
                ids[detection_rows[row]] = truth.ids[truth_rows[column]]
    return detections._replace(ids=ids)


def extract_crops(video, tracks, frames):
    """Return the frame number, track ID and PIL crop of each box of `tracks` in `frames` of `video`."""
    corners = clip_corners(tracks.boxes, video.height, video.width).round().astype(int)
    crops = []
    for frame, pixels in video.frames(frames):
        for row in np.flatnonzero((tracks.frames == frame) & (tracks.ids >= 0)):
            left, top, right, bottom = corners[row]
            crops.append((frame, tracks.ids[row], Image.fromarray(pixels[top:bottom, left:right])))
    return crops


def group_crops(paths, identities):
    """Group the crops at `paths` into tracklets, using only their `identities`. Returns group labels, int [N]."""
    scan = scan_frames(
        Split.from_crops([Crop(str(path), str(identity)) for path, identity in zip(paths, identities, strict=True)])
    )
    labels = np.arange(len(paths))
    for rows in scan.groups:
        labels[rows] = rows[0]
    return labels


def save_and_group(images, identities, frames, naming):
    """Save `images` in one directory per identity, named by the scheme `naming`, and return their group labels."""
    counts = Counter()
    random_numbers = np.random.default_rng(0).permutation(len(identities))
    paths = []
    with tempfile.TemporaryDirectory() as directory:
        for image, identity, frame, random_number in zip(images, identities, frames, random_numbers, strict=True):
            counts[identity] += 1
            number = {"frame": frame, "count": counts[identity], "random": random_number}[naming]
            paths.append(Path(directory, str(identity), f"{number}.jpg"))
            paths[-1].parent.mkdir(exist_ok=True)
            image.save(paths[-1], quality=90)
        return group_crops(paths, identities)


def compute_video_metrics(crops, naming, rate):
    frames, tracks, images = zip(*crops, strict=True)
    frames = np.array(frames)
    tracks = np.array(tracks)
    identities = np.array([IDENTITY_BY_TRACK.get(track, track) for track in tracks])
    labels = save_and_group(images, identities, frames, naming)
    joined = labels[:, None] == labels
    same_identity = identities[:, None] == identities
    same_track = tracks[:, None] == tracks
    frame_offsets = frames - frames[:, None]
    is_adjacent = same_track & (frame_offsets == frame_offsets[same_track & (frame_offsets > 0)].min())
    has_leaked_match = (same_identity & ~joined & (np.abs(frame_offsets) <= rate)).any(axis=1)
    fractions = [
        joined[is_adjacent],
        has_leaked_match,
        joined[same_identity & ~same_track],
        (same_identity & ~joined).any(axis=1),
    ]
    return [f"{len(crops):,}", *(f"{fraction.mean():.1%}" for fraction in fractions)]


def compute_market_metrics(split, naming):
    """Return the table cells for `split`. If `naming` is "count", the file names do not reveal the cameras."""
    paths = split.paths
    with tempfile.TemporaryDirectory() as directory:
        if naming == "count":
            ranks = np.argsort(np.argsort([path.name for path in paths]))
            paths = [Path(directory, f"{rank}.jpg") for rank in ranks]
            for link, path in zip(paths, split.paths, strict=True):
                link.symlink_to(path.resolve())
        start = time.process_time()
        labels = group_crops(paths, split.ids)
        seconds = time.process_time() - start
    sequences = np.array([path.name.split("_")[1] for path in split.paths])
    frames = np.array([int(path.name.split("_")[2]) for path in split.paths])
    outcomes_by_pair_type = [[], [], []]
    merged_count = 0
    for identity in np.unique(split.ids):
        rows = np.flatnonzero(split.ids == identity)
        first, second = rows[np.array(np.triu_indices(len(rows), 1))]
        frame_gaps = np.where(sequences[first] == sequences[second], np.abs(frames[first] - frames[second]), np.inf)
        same_camera = split.cameras[first] == split.cameras[second]
        joined = labels[first] == labels[second]
        merged_count += joined[~same_camera].any()
        for outcomes, is_pair_type in zip(
            outcomes_by_pair_type, (frame_gaps <= 25, same_camera & (frame_gaps > 1500), ~same_camera), strict=True
        ):
            outcomes += joined[is_pair_type].tolist()
    fractions = [f"{np.mean(outcomes):.3%} of {len(outcomes):,}" for outcomes in outcomes_by_pair_type]
    return [*fractions, f"{merged_count} of {len(np.unique(split.ids))}", f"{len(paths) / seconds:,.0f}"]


@click.command(help=__doc__)
@click.argument("video", type=PATH)
@click.argument("truth", type=PATH)
@click.argument("detections", type=PATH)
@click.argument("market", type=PATH)
@click.option("--tuning", is_flag=True, help="Measure on the tuning split.")
def main(video, truth, detections, market, tuning):
    video = Video(video)
    truth = read_tracks(truth)
    middle = video.length // 2
    frames = range(1, middle + 1) if tuning else range(middle + 1, video.length + 1)
    rows = []
    for boxes, tracks in {"true": truth, "detected": match_detections(truth, read_tracks(detections))}.items():
        crops = extract_crops(video, tracks, frames)
        for naming, step in [*((naming, 1) for naming in NAMINGS), ("frame", 5)]:
            kept = [crop for crop in crops if crop[0] % step == 0]
            rows.append([boxes, naming, str(step), *compute_video_metrics(kept, naming, video.rate)])
    heading = [
        "adjacent crops joined",
        "queries with a match within 1 s",
        "two tracklets joined",
        "queries with any match",
    ]
    click.echo(format_table(["Boxes", "named by", "step", "crops", *heading], rows))

    dataset = find_data(market)
    split = dataset.train if tuning else dataset.query + dataset.gallery
    split = split.take(np.flatnonzero(split.ids.astype(int) > 0))
    rows = [[naming, *compute_market_metrics(split, naming)] for naming in ("frame", "count")]
    heading = [
        "joined within 1 s",
        "from two tracklets",
        "from two cameras",
        "identities so joined",
        "crops per CPU second",
    ]
    click.echo(format_table(["Market-1501 named by", *heading], rows))


if __name__ == "__main__":
    main()
