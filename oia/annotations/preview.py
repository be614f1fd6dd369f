"""The rows of a preview of annotated images, with their labels drawn before and after pasting."""

import os
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fcformer_io.annotations.label_maps import detect_label_map, match_label_maps
from fcformer_io.contact_sheets import Tile
from fcformer_io.directories import walk_files
from fcformer_io.errors import InputError
from fcformer_io.filenames import IMAGE_SUFFIXES
from fcformer_io.images import compute_scaled_size, read_rgb, resize
from fcformer_io.logs import logger
from oia.annotations.dataset import AnnotatedDataset
from oia.frames.frame import Frame
from oia.frames.frame_paster import SubjectLabels
from oia.frames.labels import mark_occluded_keypoints, to_corners
from oia.rendering.crop_paster import CropPaster, create_keyed_rng
from oil.library import Library

_LONGER_SIDE = 640
_TEXT_HEIGHT = 11
_UNOCCLUDED_COLOR = (40, 220, 90)
_OCCLUDED_COLOR = (255, 210, 0)
_ADDED_COLOR = (0, 200, 255)
_KEYPOINT_COLOR_BY_FLAG = {1: (255, 40, 40), 2: (255, 255, 255)}


def read_annotations(path: Path, images: list[Path], library: Library, subjects: SubjectLabels) -> AnnotatedDataset:
    """Read the annotations at `path`: one COCO, labelme or VOC file, or a data set's directory or YAML file.

    For one file, its images are searched below the common parent of that file and `images`. Raises `InputError` if
    `path` does not exist, or `subjects` matches no instance.
    """
    if not path.exists():
        raise InputError(f"There is no file or directory {path}. Pass an annotation file, or a data set's directory.")
    path = path.absolute()
    if path.suffix.lower() in (".json", ".xml"):
        root = Path(os.path.commonpath([path.parent, *(image.absolute().parent for image in images)]))
        files = [path]
    else:
        root = path if path.is_dir() else path.parent
        files = list(walk_files(root))
    map_files = {file for file in files if detect_label_map(file, root)}
    image_files = [file for file in files if file.name.lower().endswith(IMAGE_SUFFIXES) and file not in map_files]
    return AnnotatedDataset(
        root, files, image_files, match_label_maps(sorted(map_files), image_files), library, subjects
    )


def render_rows(
    paths: list[Path], dataset: AnnotatedDataset, paster: CropPaster, count: int, seed: int, amodal: bool
) -> list[list[Tile]]:
    """Return a row of tiles for each of `paths`: the original and `count` occluded versions, with labels drawn.

    Logs which pasted classes are labeled. Raises `InputError` if an image has no instance in `dataset`, or has an
    ambiguous EXIF orientation.
    """
    by_real_path = {path.resolve(): image for path, image in dataset.images.items()}
    rows = []
    for index, path in enumerate(paths):
        pixels = read_rgb(path)
        image = by_real_path.get(path.resolve())
        if image is None or not image.has_instances:
            raise InputError(f"The annotations have no instance in {path}. Pass an image of their own data set.")
        if image.has_ambiguous_orientation():
            raise InputError(f"EXIF rotates {path}, and its labels may not be rotated. Save both upright.")
        rng = create_keyed_rng(seed, str(index))
        frame, instance_pairs = image.load_frame(pixels)
        keypoints = [instance.decode_keypoints().reshape(-1, 3) for pairs in instance_pairs for instance, _ in pairs]
        row = [Tile(_render_labels(frame, keypoints, amodal), path.name)]
        for _ in range(count):
            frame = image.load_frame(pixels.copy()).frame
            image.paste(frame, paster, rng, p=1)
            row.append(
                Tile(_render_labels(frame, keypoints, amodal), ", ".join(paste.category for paste in frame.pastes))
            )
        rows.append(row)
    logger.info(dataset.describe(amodal))
    return rows


def _render_labels(frame: Frame, keypoints: list[np.ndarray], amodal: bool) -> np.ndarray:
    """Return the frame's image, resized to a longer side of 640, with its labels drawn on it: uint8 [h, w, 3].

    Unoccluded instances are green, occluded ones yellow, new ones blue, and occluded keypoints red. `keypoints` are
    float [K, 3] for each instance, as they were before pasting. With `amodal`, boxes and masks include their occluded
    parts.
    """
    scale = _LONGER_SIDE / max(frame.height, frame.width)
    canvas = Image.fromarray(resize(frame.images[0], *compute_scaled_size(frame.alpha.shape, scale)))
    draw = ImageDraw.Draw(canvas)
    font = ImageFont.load_default(size=_TEXT_HEIGHT)
    for index, frame_object in enumerate(frame.original_objects + frame.added_objects):
        is_added = index >= len(frame.original_objects)
        color = _ADDED_COLOR if is_added else _OCCLUDED_COLOR if frame_object.is_occluded else _UNOCCLUDED_COLOR
        if not frame_object.area:
            continue
        box = frame_object.instance.box if amodal else frame_object.compute_visible_box()
        corners = to_corners(box) * scale
        draw.polygon(corners.ravel().tolist(), outline=color)
        if frame_object.instance.mask:
            region = frame_object.get_label_region(amodal)
            for contour in cv2.findContours(region.mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
                points = np.add([*contour, contour[0]], (region.left + 0.5, region.top + 0.5)) * scale
                draw.line(points.ravel().tolist(), fill=color)
        if is_added or frame_object.is_occluded:
            caption = str(frame_object.instance.label) if is_added else f"{1 - frame_object.visible_fraction:.0%}"
            caption_position = (corners.min(axis=0) - (0, _TEXT_HEIGHT + 2)).clip(0).tolist()
            draw.text(caption_position, caption, color, font, stroke_width=1, stroke_fill="black")
    for points in keypoints:
        for x, y, flag in mark_occluded_keypoints(points, frame.is_occluded_at(points)).tolist():
            if flag in _KEYPOINT_COLOR_BY_FLAG:
                draw.circle((x * scale, y * scale), 2.5, _KEYPOINT_COLOR_BY_FLAG[flag], "black")
    return np.asarray(canvas)
