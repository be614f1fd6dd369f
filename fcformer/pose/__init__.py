"""Human pose keypoints: their layout, the body regions that FRT pools, and the kinds of pose source.

Keypoints are float32 [..., 17, 3] in COCO's joint order: x and y normalized by the image's width and height, and a
confidence in [0, 1]. All values are 0 for an image in which no person is detected.
"""

import os
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

type Pose = str | os.PathLike[str] | Callable[[list[Any]], Any]
"""A pose model's name, its weights file, a COCO keypoint results file, or a function of a list of RGB arrays."""

JOINT_COUNT = 17
FLIPPED_JOINT_INDICES = (0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15)
"""For each joint, the index of the joint that it becomes under a horizontal flip."""
REGIONS = {
    "global": tuple(range(5, 17)),
    "head": tuple(range(7)),
    "torso": (5, 6, 7, 8, 11, 12),
    "leg": (13, 14, 15, 16),
}
"""The joint indices of each body region."""
RCNN = "keypoint-rcnn"
MEDIAPIPE = "mediapipe"
RESULTS = "results"


def get_pose_kind(pose: str) -> str:
    """Return the type of keypoint source that the name or path `pose` is: "results", "mediapipe" or "keypoint-rcnn".

    A `.json` file is "results" (precomputed keypoints), a `.tflite` file "mediapipe", and any other "keypoint-rcnn".
    """
    kind_by_suffix = {".json": RESULTS, ".tflite": MEDIAPIPE}
    return pose if pose in (MEDIAPIPE, RESULTS) else kind_by_suffix.get(PurePath(pose).suffix.lower(), RCNN)
