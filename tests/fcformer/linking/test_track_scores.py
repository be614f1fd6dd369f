"""IDF1 and identity switches, on cases that can be counted by hand."""

import numpy as np
import pytest
from support.boxes import save_tracks

from fcformer.linking.scoring import read_truth, score_tracks
from fcformer_io import InputError
from fcformer_io.annotations.mot_settings import read_settings


def score_rows(directory, rows, truth_rows):
    """Score rows of (frame, track, left) against rows of (frame, track, left, MOT16 class)."""
    lines = [
        (frame, track, left, 0, 10, 20, int(class_id == 1), class_id, 0.5)
        for frame, track, left, class_id in truth_rows
    ]
    truth = read_truth(save_tracks(directory / "gt.txt", lines, tail=""), read_settings(directory))
    frames, ids, lefts = np.array(rows).T
    return score_tracks(frames, ids, np.array([(left, 0, 10, 20) for left in lefts], float), truth)


TARGET = [(frame, 1, 0, 1) for frame in range(1, 11)]


@pytest.mark.parametrize(
    ("rows", "idf1", "switches"),
    [
        ([(frame, 5, 0) for frame in range(1, 11)], 100, 0),
        ([(frame, 5 if frame <= 7 else 6, 0) for frame in range(1, 11)], 70, 1),
        ([(frame, 5, 4) for frame in range(1, 11)], 0, 0),  # an IoU of 3 / 7
        ([(1, 5, 0), (2, 5, 0), (9, 6, 0), (10, 5, 0)], 100 * 6 / 14, 2),
        ([(1, 5, 0), (2, 5, 2), (2, 6, 0)], 100 * 4 / 13, 0),  # a continued match beats a better overlap
    ],
)
def test_scores(tmp_path, rows, idf1, switches):
    assert score_rows(tmp_path, rows, TARGET) == {"IDF1": pytest.approx(idf1), "switches": switches}


def test_box_on_distractor_is_ignored_and_box_on_car_is_false(tmp_path):
    rows = [(frame, 5, 0) for frame in range(1, 11)] + [(1, 6, 50), (1, 7, 90)]
    scores = score_rows(tmp_path, rows, [*TARGET, (1, 2, 50, 7), (1, 3, 90, 3)])
    assert scores["IDF1"] == pytest.approx(100 * 20 / 21)


def test_missing_truth_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.txt"):
        read_truth(tmp_path / "absent.txt", read_settings(tmp_path))
