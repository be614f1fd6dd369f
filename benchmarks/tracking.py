"""Track a fixed camera's video with BoxMOT's BoT-SORT, with no re-ID and with each model, and score it with TrackEval.

    python benchmarks/tracking.py vtest.avi det.txt vtest.txt people.onnx

Run it in a separate environment, with `pip install "boxmot[onnx,trackeval]"`. It needs nothing of this project.
The detections and the ground-truth tracks are in MOT15's format.
"""

import tempfile
from pathlib import Path

import click
import cv2
import numpy as np
from boxmot import BotSort
from trackeval.datasets import MotChallenge2DBox
from trackeval.metrics import CLEAR, HOTA, Count, Identity

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def track(video, detections, tracker):
    """Run `tracker` on the MOTChallenge `detections` of `video`, and return MOTChallenge rows, [N, 10]."""
    corners = np.column_stack([detections[:, 2:4], detections[:, 2:4] + detections[:, 4:6]])
    boxes = np.column_stack([corners, detections[:, 6], np.zeros(len(detections))])
    capture = cv2.VideoCapture(str(video))
    rows = []
    for frame, _ in enumerate(iter(capture.grab, False), 1):
        _, pixels = capture.retrieve()
        for left, top, right, bottom, track_id, confidence, *_ in tracker.update(
            boxes[detections[:, 0] == frame], pixels
        ):
            rows.append([frame, track_id, left, top, right - left, bottom - top, confidence, -1, -1, -1])
    return np.array(rows)


def score(rows, truth, benchmark="MOT15"):
    """Score the MOTChallenge `rows` against the file `truth`, and return TrackEval's metrics by name.

    With the `benchmark` "MOT16", boxes on its distractor classes are ignored.
    """
    length = max(rows[:, 0].max(), np.loadtxt(truth, delimiter=",", usecols=0).max())
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "tracker", "data", "video.txt")
        output.parent.mkdir(parents=True)
        np.savetxt(output, rows, "%.8g", ",")
        settings = {
            "BENCHMARK": benchmark,
            "GT_FOLDER": str(truth.resolve().parent),
            "GT_LOC_FORMAT": "{gt_folder}/" + truth.resolve().name,
            "TRACKERS_FOLDER": directory,
            "SEQ_INFO": {"video": int(length)},
            "SKIP_SPLIT_FOL": True,
            "PRINT_CONFIG": False,
        }
        dataset = MotChallenge2DBox(settings)
        sequence = dataset.get_preprocessed_seq_data(dataset.get_raw_seq_data("tracker", "video"), "pedestrian")
    metrics = [Identity({"PRINT_CONFIG": False}), CLEAR({"PRINT_CONFIG": False}), HOTA(), Count()]
    return {name: value for metric in metrics for name, value in metric.eval_sequence(sequence).items()}


@click.command(help=__doc__)
@click.argument("video", type=FILE)
@click.argument("detections", type=FILE)
@click.argument("truth", type=FILE)
@click.argument("models", type=FILE, nargs=-1)
@click.option("--moving-camera", is_flag=True, help="Leave BoT-SORT's compensation for the camera's motion on.")
def main(video, detections, truth, models, moving_camera):
    boxes = np.loadtxt(detections, delimiter=",", ndmin=2)
    appearances = {"No re-ID": {"use_embeddings": False}}
    appearances |= {str(model): {"reid_weights": model.resolve()} for model in models}
    for name, appearance in appearances.items():
        scores = score(track(video, boxes, BotSort(use_cmc=moving_camera, **appearance)), truth)
        click.echo(
            f"{name}: IDF1 {scores['IDF1']:.3f}, {scores['IDSW']} identity switches, MOTA {scores['MOTA']:.3f}, "
            f"HOTA {scores['HOTA'].mean():.3f}; {scores['IDs']} tracks for {scores['GT_IDs']} in the ground truth"
        )


if __name__ == "__main__":
    main()
