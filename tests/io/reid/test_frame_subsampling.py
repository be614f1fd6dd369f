"""Subsampling the test frames of video with a high frame rate."""

import numpy as np
import pytest
from support.boxes import save_tracks, save_video

import fcformer
from fcformer_io.reid import find_data, holdout


@pytest.mark.parametrize(("frame_rate", "frame_count"), [(7, 30), (10, 30), (25, 12), (30, 10)])
def test_only_scoring_skips_frames_above_ten_per_second(tmp_path, cache, monkeypatch, frame_rate, frame_count):
    video = save_video(tmp_path / "door.avi", [np.zeros((48, 96, 3), np.uint8)] * 30, frame_rate)
    rows = [(frame, track, 20 * track, 5, 16, 32) for frame in range(1, 31) for track in (1, 2)]
    save_tracks(tmp_path / "door.txt", [*rows, (2, 3, 60, 5, 16, 32)])
    assert len(find_data(video, "all").query) == 61
    monkeypatch.setattr(holdout, "_MAX_UNSAMPLED_TEST_CROPS", 60)
    dataset = find_data(video, "all")
    frames = dataset.query.frame_metadata["frame"]
    first, second, third = (frames[dataset.query.tracks == track].tolist() for track in "123")
    assert (len(first), second, third) == (frame_count, first, [2])
    skipped_count = 60 - 2 * frame_count
    exclusions = [(exclusion.reason, exclusion.row_count) for exclusion in dataset.exclusions]
    assert exclusions == ([("subsampled", skipped_count)] if skipped_count else [])
    assert len(fcformer.list_images(video)) == 61
