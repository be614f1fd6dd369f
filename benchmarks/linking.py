"""Score `fcformer link` beside BoxMOT's GTA on six real sequences, with TrackEval.

    python benchmarks/linking.py SEQUENCES DETECTIONS osnet.onnx -o linking

SEQUENCES has the six in MOTChallenge's layout, and DETECTIONS is SORT's `data/train`. Run it in a separate
environment that has this project, boxmot and trackeval. Tracks and features are kept in the output directory.
"""

import shutil
import time
from collections import defaultdict

import click
import numpy as np
from boxmot import BotSort, ByteTrack
from boxmot.postprocessing import gta
from linking_cross_video import PETS_IDENTITIES
from tracking import score, track

import fcformer
from fcformer_io.annotations.mot_settings import read_settings
from fcformer_io.console import PATH
from fcformer_io.tables import format_table

TUNING_SEQUENCES = ("PETS09-S2L1", "MOT16-09")
SEQUENCES = (*TUNING_SEQUENCES, "MOT16-11", "TUD-Stadtmitte", "TUD-Campus", "KITTI-17")


def read_truth(sequence):
    """Return the ground truth rows of `sequence`. Those of PETS are numbered by person, so that a return counts."""
    rows = np.loadtxt(sequence / "gt" / "gt.txt", delimiter=",")
    if sequence.name.startswith("PETS"):
        rows[:, 1] = [PETS_IDENTITIES.get(track_id, track_id) for track_id in rows[:, 1]]
    return rows


def create_tracks(sequence, detections_directory, source):
    """Return the MOTChallenge rows, [N, 10], of `source`: "ByteTrack", "BoT-SORT" or "true"."""
    rows = np.loadtxt(sequence / "gt" / "gt.txt", delimiter=",")
    rows = rows[rows[:, 6] > 0]
    if source == "true":
        return np.column_stack([rows[:, :7], np.full((len(rows), 3), -1)])
    is_moving = sequence.name == "MOT16-11"
    if is_moving:  # it has no good detections, so its visible true boxes are jittered
        detections = rows[rows[:, 8] >= 0.3]
        detections[:, 2:6] += np.random.default_rng(0).normal(0, 0.04, (len(detections), 4)) * detections[:, [4, 5] * 2]
        detections[:, 6] = 0.9
    else:
        name = "ADL-Rundle-6" if sequence.name == "MOT16-09" else sequence.name
        detections = np.loadtxt(detections_directory / name / "det" / "det.txt", delimiter=",")
    tracker = ByteTrack() if source == "ByteTrack" else BotSort(use_embeddings=False, use_cmc=is_moving)
    return track(sequence / "img1" / "%06d.jpg", detections, tracker)


def embed_rows(sequence, rows, model):
    """Return the features, [N, D], of all `rows`, which are in frame order."""
    corners = np.column_stack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]])
    return np.concatenate(
        [
            model.embed(sequence / "img1" / f"{frame:06.0f}.jpg", boxes=corners[rows[:, 0] == frame])
            for frame in np.unique(rows[:, 0])
        ]
    )


def run_gta(rows, features):
    """Return each row's identity by GTA, with BoxMOT's default thresholds and the whole frame as its spatial range."""
    tracklets = {}
    for track_id in np.unique(rows[:, 1]).astype(int).tolist():
        indices = np.flatnonzero(rows[:, 1] == track_id)
        # GTA carries scores along without using them, so they hold the row indices.
        columns = (rows[indices, 0].astype(int), indices, rows[indices, 2:6])
        lists = [column.tolist() for column in columns]
        tracklets[track_id] = gta.Tracklet(track_id, *lists, list(features[indices]), [0] * len(indices))
    tracklets = gta.split_tracklets(tracklets)
    tracklets = gta.merge_tracklets_batched(tracklets, 50, *gta.get_spatial_constraints(tracklets, 1), 0.4)
    identities = 10**5 + rows[:, 1]
    for identity, tracklet in enumerate(tracklets.values(), 1):
        identities[tracklet.scores] = identity
    return identities


def measure_cpu_time(function, *arguments):
    """Return the result of `function`, and the least CPU time in seconds of three calls."""
    durations = []
    for _ in range(3):
        start = time.process_time()
        result = function(*arguments)
        durations.append(time.process_time() - start)
    return result, min(durations)


def link_sequence(sequence, directory, model):
    """Run `fcformer.link` on the tracks in `directory`, and return the rows that it writes."""
    output = fcformer.link(directory, model, directory.with_name("linked"), force=True).path
    return np.loadtxt(output / f"{sequence.name}.txt", delimiter=",")


@click.command(help=__doc__)
@click.argument("sequences_directory", type=PATH)
@click.argument("detections_directory", type=PATH)
@click.argument("model_file", type=PATH)
@click.option("-o", "--output", type=PATH, required=True)
@click.option("--sources", default="ByteTrack,BoT-SORT,true", show_default=True)
def main(sequences_directory, detections_directory, model_file, output, sources):
    model = fcformer.load(model_file)
    for source in sources.split(","):
        scores = defaultdict(list)
        for name in SEQUENCES:
            sequence = sequences_directory.resolve() / name
            directory = output / source / name
            if not (directory / "tracks.txt").exists():
                directory.mkdir(parents=True)
                (directory / "img1").symlink_to(sequence / "img1")
                shutil.copy(sequence / "seqinfo.ini", directory)
                np.savetxt(directory / "tracks.txt", create_tracks(sequence, detections_directory, source), "%.8g", ",")
            rows = np.loadtxt(directory / "tracks.txt", delimiter=",")
            results = {source: rows}
            for label, link_model in (("no model", None), (model_file.stem, model)):
                linked_rows = link_sequence(sequence, directory, link_model)
                results |= {f"link, {label}": linked_rows, f"... {label}, no interpolation": linked_rows[: len(rows)]}
            if source == "ByteTrack":
                features_file = output / f"{name}-{model.digest}.npy"
                if not features_file.exists():
                    np.save(features_file, embed_rows(sequence, rows, model))
                features = np.load(features_file)
                identities, gta_seconds = measure_cpu_time(run_gta, rows, features)
                _, seconds = measure_cpu_time(fcformer.link_tracks, rows, features, read_settings(sequence).frame_rate)
                click.echo(f"{name}, from features: {seconds:.3f} s; GTA {gta_seconds:.3f} s")
                results["GTA"] = np.column_stack([rows[:, 0], identities, rows[:, 2:]])
            np.savetxt(output / "truth.txt", read_truth(sequence), "%.8g", ",")
            for label, result in results.items():
                plain = score(result, output / "truth.txt")
                standard = score(result, output / "truth.txt", "MOT16") if name.startswith("MOT16") else plain
                scores[label].append((standard["IDF1"], standard["HOTA"].mean(), plain["IDF1"], standard["IDSW"]))
        table = []
        for label, values in scores.items():
            idf1, hota, plain_idf1, switches = np.array(values).T
            means = (idf1.mean(), idf1[len(TUNING_SEQUENCES) :].mean(), plain_idf1.mean(), hota.mean())
            table.append([label, *(f"{100 * value:.1f}" for value in (*idf1, *means)), f"{switches.sum():.0f}"])
        header = ["IDF1", *SEQUENCES, "Mean", "Last four", "Distractors counted", "HOTA", "Switches"]
        click.echo(format_table(header, table))


if __name__ == "__main__":
    main()
