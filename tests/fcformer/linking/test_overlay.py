from itertools import combinations
from pathlib import Path

import av
import numpy as np
import pytest

from fcformer.linking.overlay import compute_identity_color, draw_identities, write_overlay_video
from fcformer_io.errors import InputError

BACKGROUND = 40


def create_image(height=120, width=160):
    return np.broadcast_to(np.uint8(BACKGROUND), (height, width, 3))  # read-only


def draw_box(box, identity=1, is_interpolated=False):
    return draw_identities(create_image(), np.array([identity]), np.array([box], float), np.array([is_interpolated]))


@pytest.mark.parametrize(("height", "width"), [(120, 160), (119, 159)])
def test_video_has_boxes_at_their_frames_and_times(tmp_path, monkeypatch, height, width):
    monkeypatch.chdir(tmp_path)
    file = Path("12:30.partial")
    seconds = np.array([0, 0.1, 0.2, 1.5])
    rows = np.array([[4, 1, 90, 40, 40, 60], [1, 2, 90, 40, 40, 60], [9, 3, 20, 40, 40, 60], [1, 1, 20, 40, 40, 60]])
    frames = ((number, create_image(height, width)) for number in range(1, 5))
    write_overlay_video(file, frames, lambda numbers: seconds[numbers - 1], 10, rows.astype(float), rows[:, 1] == 2)

    with av.open(str(file.absolute())) as container:
        assert container.streams.video[0].cctx.name == "h264"
        assert container.duration / av.time_base == pytest.approx(1.6)
        decoded = list(container.decode())
    assert [frame.time for frame in decoded] == pytest.approx(seconds)
    assert {(frame.format.name, frame.height, frame.width) for frame in decoded} == {("yuv420p", 120, 160)}
    images = np.stack([frame.to_ndarray(format="rgb24") for frame in decoded]).astype(int)
    edge_masks = [images[:, 46:94, left].mean(axis=2) > 100 for left in (20, 90)]
    edge_fractions = np.array([mask.mean(axis=1) for mask in edge_masks])
    assert edge_fractions == pytest.approx(np.array([[1, 0, 0, 0], [0.5, 0, 0, 1]]), abs=0.1)
    for edge in (images[0, 46:94, 20], images[3, 46:94, 90]):
        assert edge.mean(axis=0) == pytest.approx(compute_identity_color(1), abs=40)


def test_video_keeps_frames_with_equal_timestamps_and_no_rows(tmp_path):
    frames = [(number, create_image()) for number in range(5)]
    write_overlay_video(tmp_path / "a.mp4", frames, np.zeros_like, 29.97, np.empty((0, 6)), np.empty(0, bool))
    with av.open(tmp_path / "a.mp4") as container:
        assert len(list(container.decode())) == 5


def test_video_requires_frames(tmp_path):
    with pytest.raises(InputError, match="`frames`"):
        write_overlay_video(tmp_path / "a.mp4", [], np.zeros_like, 25, np.empty((0, 6)), np.empty(0, bool))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("box", [(-20, -20, 40, 40), (155, 100, 40, 40), (-1e12, -1e12, 3e12, 3e12)])
def test_label_of_partly_visible_box_is_complete(box):
    text_pixel_counts = [(draw_box(item, 1234).max(axis=2) < 20).sum() for item in (box, (50, 50, 40, 40))]
    assert text_pixel_counts[0] == text_pixel_counts[1] > 0


@pytest.mark.parametrize("box", [(-50, 10, 40, 40), (160, 10, 40, 40), (10, 500, 40, 40)])
def test_box_outside_frame_is_skipped(box):
    assert (draw_box(box) == BACKGROUND).all()


def test_nearby_identities_have_distinct_colors():
    colors = np.array([compute_identity_color(identity) for identity in range(1, 11)])
    assert min(np.abs(first - second).max() for first, second in combinations(colors, 2)) > 30
