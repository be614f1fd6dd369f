"""`pose`: estimating and caching the keypoints of images before training, and visualizing them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import msgspec
import numpy as np
from PIL import Image

from fcformer.inference.inputs import iter_images
from fcformer.pose import RCNN, REGIONS, Pose
from fcformer.pose.keypoints import KeypointFinder
from fcformer.recipes import load_recipe
from fcformer_io.contact_sheets import CROP_SIZE, Tile, create_crop_tile, render_tile_grid
from fcformer_io.errors import InputError
from fcformer_io.fragments import ImageBox, format_image_path
from fcformer_io.images import create_unreadable_error, find_unreadable_images, read_header
from fcformer_io.tables import format_table
from fcformer_io.torch.devices import pick_device

_SHEET_ROWS = 3
_SHEET_COLUMNS = 10
_COLORS = {"head": (255, 215, 0), "torso": (0, 220, 255), "leg": (255, 60, 200)}
_SKELETON_CHAINS = ((9, 7, 5, 0, 6, 8, 10), (15, 13, 11, 5, 6, 12, 14, 16), (11, 12))  # joint indices


@dataclass(frozen=True)
class Poses:
    """The result of `find_poses`: the keypoints of each image in `paths`."""

    paths: list[str]
    keypoints: np.ndarray
    """float32 [N, 17, 3] in COCO's order: normalized x and y, and confidence. Zeros if no person was detected."""

    def summary(self) -> dict[str, Any]:
        """Return what `fcformer pose --json` prints: image counts, and the mean visibility of each body region.

        `nobody` counts the images with no detection. A region's `visibility` is its mean keypoint confidence, and
        `hidden` is the fraction of images in which that is below FRT's occlusion threshold.
        """
        min_visibility = load_recipe("frt").model.least_visibility
        regions = {}
        for name in _COLORS:
            visibilities = self.keypoints[:, REGIONS[name], 2].mean(axis=1)
            regions[name] = {
                "visibility": float(visibilities.mean()),
                "hidden": float(np.mean(visibilities < min_visibility)),
            }
        empty_count = int(np.count_nonzero(~self.keypoints[..., 2].any(axis=1)))
        return {"images": len(self.paths), "nobody": empty_count, "regions": regions}

    def table(self) -> str:
        """Return a text table of the image counts, and of each body region's mean visibility and occluded fraction."""
        summary = self.summary()
        rows = [[name, f"{row['visibility']:.2f}", f"{row['hidden']:.1%}"] for name, row in summary["regions"].items()]
        title = "{images:,} images; nobody found in {nobody:,}.".format(**summary)
        return f"{title}\n{format_table(['', 'visibility', 'occluded'], rows)}"

    def sheet(self) -> Image.Image:
        """Render a contact sheet of evenly spaced images with their keypoints, whose radius grows with confidence."""
        rows = np.unique(np.linspace(0, len(self.paths) - 1, _SHEET_ROWS * _SHEET_COLUMNS).astype(int)).tolist()
        tiles = [_render_tile(self.paths[row], self.keypoints[row]) for row in rows]
        return render_tile_grid(
            [tiles[start : start + _SHEET_COLUMNS] for start in range(0, len(tiles), _SHEET_COLUMNS)]
        )

    def write(self, file: BinaryIO) -> None:
        """Write the keypoints to `file` as COCO keypoint results in pixels, which the recipe key `model.pose` reads."""
        root = Path(os.path.commonpath([Path(path).parent for path in self.paths]))
        results = []
        for path, keypoints in zip(self.paths, self.keypoints.astype(float), strict=True):
            coordinates = (keypoints * (*read_header(path).upright_size[::-1], 1)).round(3).ravel().tolist()
            name = os.fsencode(Path(path).relative_to(root).as_posix())
            score = float(keypoints[:, 2].mean())
            results.append(
                {
                    "image_id": name.decode(errors="replace"),
                    "category_id": 1,
                    "keypoints": coordinates,
                    "score": round(score, 3),
                }
            )
        file.write(msgspec.json.encode(results))


def find_poses(
    images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], pose: Pose = RCNN, device: str | None = None
) -> Poses:
    """Estimate the 17 COCO keypoints of the person in each of `images`, and return them with the absolute paths.

    A pose model's results are cached on disk, so training and evaluation do not estimate them again. Raises
    `InputError` if an image is unreadable or is not a path.

    Args:
        images: Paths of image files or directories.
        pose: "keypoint-rcnn", "mediapipe", a weights file for either, a JSON file of COCO keypoint results, or a
            function from a list of N RGB arrays to [N, 17, 3]: x and y in pixels, and confidence.
        device: The device for Keypoint R-CNN, as for `fcformer.load`.
    """
    finder = KeypointFinder(pose, pick_device(device))
    sources = list(iter_images(images))
    paths = [
        str(Path(format_image_path(source)).absolute())
        for source in sources
        if isinstance(source, str | os.PathLike | ImageBox)
    ]
    if not paths or len(paths) < len(sources):
        raise InputError("`images` must be one or more paths of files or directories: keypoints are cached by file.")
    keypoints = finder.find(paths)
    empty_paths = [path for path, image_keypoints in zip(paths, keypoints, strict=True) if not image_keypoints.any()]
    errors = find_unreadable_images(empty_paths)
    if errors:
        raise create_unreadable_error(list(errors.values()))
    return Poses(paths, keypoints)


def _render_tile(path: str, keypoints: np.ndarray) -> Tile:
    """Return a contact sheet cell: the image at `path` with its skeleton. `keypoints` is normalized, [17, 3]."""
    tile = create_crop_tile(path, "" if keypoints[:, 2].any() else "nobody")
    border = (tile.pixels.shape[0] - CROP_SIZE[0]) / 2
    points = np.rint(keypoints[:, :2].clip(-1, 2) * CROP_SIZE[::-1] + border).astype(int).tolist()
    for start_joint, end_joint in (bone for chain in _SKELETON_CHAINS for bone in pairwise(chain)):
        if min(keypoints[start_joint, 2], keypoints[end_joint, 2]) >= 0.5:
            cv2.line(tile.pixels, points[start_joint], points[end_joint], (255, 255, 255), 1, cv2.LINE_AA)
    for name, color in _COLORS.items():
        for joint in REGIONS[name]:
            if keypoints[joint, 2] > 0:
                cv2.circle(tile.pixels, points[joint], 1 + round(2 * keypoints[joint, 2]), color, -1, cv2.LINE_AA)
    return tile
