"""Synthetic 64 x 128 crops with known masks, for briefly training real Mask R-CNN models.

Red and blue figures have the same shape, so only a model with the correct channel order distinguishes them.
"""

import cv2
import numpy as np
from PIL import Image

RED = (215, 45, 35)
BLUE = (35, 45, 215)
_CONTOUR = [
    (27, 12), (37, 12), (39, 22), (36, 29), (48, 33), (50, 66), (43, 66), (45, 116), (35, 116), (32, 80),
    (29, 116), (19, 116), (21, 66), (14, 66), (16, 33), (28, 29), (25, 22),
]  # fmt: skip


def draw_figure(color, seed):
    """Return an image of a figure in `color`, RGB uint8 [128, 64, 3], and its binary mask, uint8 [128, 64]."""
    rng = np.random.default_rng(seed)
    mask = cv2.fillPoly(np.zeros((128, 64), np.uint8), [np.array(_CONTOUR) + rng.integers(-3, 4, 2)], 1)
    shade = np.kron(rng.uniform(-35, 35, (16, 8)), np.ones((8, 8)))[..., None]
    return np.where(mask[..., None], color + shade, 128 + shade / 3).clip(0, 255).astype(np.uint8), mask


def create_training_sample(step):
    """Return (image, mask, xyxy box, is_red) for training `step`, at the miner's input size of 192 x 384."""
    is_red = step % 2 == 0
    rgb, mask = draw_figure(RED if is_red else BLUE, 1000 + step)
    rgb = cv2.resize(rgb, (192, 384), interpolation=cv2.INTER_CUBIC)
    mask = np.kron(mask, np.ones((3, 3), np.uint8))
    left, top, width, height = cv2.boundingRect(mask)
    return rgb, mask, [left, top, left + width, top + height], is_red


def save_figures(directory, names, color=RED, seed=0):
    """Write one figure to `directory` for each of the file `names`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, name in enumerate(names):
        Image.fromarray(draw_figure(color, seed + index)[0]).save(directory / name, quality=95)


def assert_categories_match_colors(library):
    """Assert that the red cut-outs of `library` are pedestrians and the blue ones suitcases, with tight masks."""
    for cutout in library:
        red, _, blue = cutout.rgba[cutout.rgba[..., 3] > 200][:, :3].mean(axis=0)
        assert cutout.category == ("pedestrian" if red > blue else "suitcase")
        assert abs(red - blue) > 120  # the mask includes little of the gray background
        assert 80 < len(cutout.rgba) < 120  # the crop's original scale
