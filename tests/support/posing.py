"""A mock pose model for the synthetic pedestrians, which all have one pose."""

import json

import numpy as np

import fcformer

_ROWS = [0.11, 0.09, 0.09, 0.1, 0.1, 0.22, 0.22, 0.38, 0.38, 0.52, 0.52, 0.52, 0.52, 0.72, 0.72, 0.92, 0.92]
STANDING = np.array([[0.5 + 0.15 * (-1) ** (joint + 1) * (joint > 0), y, 0.9] for joint, y in enumerate(_ROWS)])
SMALL_FRT = [
    "backbone=test_resnet",
    "pretrained=false",
    "image_size=64,32",
    "region_width=16",
    "people=4",
    "epochs=2",
    "stage_steps=3",
]


def estimate_standing_poses(crops):
    return [STANDING * (crop.shape[1], crop.shape[0], 1) for crop in crops]


def write_results(
    file,
    directory,
):
    """Write keypoints for the images in `directory` to `file`, as AlphaPose does."""
    names = [path.rpartition("/")[2] for path in fcformer.list_images(directory)]
    numbers = np.ravel(STANDING * (64, 128, 1)).tolist()
    file.write_text(
        json.dumps([{"image_id": name, "category_id": 1, "keypoints": numbers, "score": 2.9} for name in names])
    )
    return file
