"""Which gaps of an identity get interpolated rows."""

import numpy as np
import pytest

from fcformer.linking.interpolation import interpolate_gaps
from fcformer.linking.tracklets import TrackedBoxes

FRAMES = np.array([*range(1, 31), *range(41, 71)])
GAP_FRAMES = list(range(31, 41))


def list_filled_frames(frames, lefts, top=200, confidences=0.9):
    """Interpolate one identity with boxes of 40 x 100, at 10 frames a second in frames of 640 x 480."""
    zeros = np.zeros_like(frames)
    corners = np.column_stack([zeros + lefts, zeros + top, zeros + 40, zeros + 100]).astype(float)
    boxes = TrackedBoxes(np.arange(len(frames)), frames, frames / 10, zeros, zeros, corners, zeros + confidences)
    return interpolate_gaps(boxes, zeros, zeros == 0, (640, 480)).frames.tolist()


@pytest.mark.parametrize(("turn_left", "expected"), [(300, GAP_FRAMES), (620, [])])
def test_gap_is_not_filled_after_exit(turn_left, expected):
    assert list_filled_frames(FRAMES, turn_left - 4 * np.abs(FRAMES - 35)) == expected


def test_gap_is_filled_in_motion_along_edge():
    assert list_filled_frames(FRAMES, 100 + 4 * FRAMES, top=380) == GAP_FRAMES


def test_gap_is_not_filled_between_few_boxes():
    assert list_filled_frames(np.array([28, 30, 41, 42]), 300) == [29]


def test_gap_is_not_filled_between_boxes_of_low_confidence():
    assert list_filled_frames(FRAMES, 300, confidences=np.where(np.abs(FRAMES - 35) < 15, 0.4, 0.9)) == []
