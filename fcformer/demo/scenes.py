"""Synthetic street scenes with instance masks, saved as a COCO data set."""

import json
import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from fcformer.demo.canvas import SUPERSAMPLING, Canvas, apply_shading
from fcformer.demo.objects import OBJECTS, StreetObject
from fcformer.demo.street import draw_street

_HEIGHT = 240
_WIDTH = 480
_OBJECTS_PER_SCENE = 3
_STREET_LENGTH = 4 * _WIDTH
_MARGIN = 4


def draw_coco(directory: Path, scene_count: int = 70, seed: int = 0) -> Path:
    """Write `scene_count` synthetic street scenes, with 3 objects each, to `directory` as a COCO data set. Return it.

    The masks cycle through COCO's three encodings: polygons, compressed RLE and uncompressed RLE.
    """
    rng = np.random.default_rng(seed)
    (directory / "images").mkdir(parents=True)
    (directory / "annotations").mkdir()
    names = list(OBJECTS)
    images = []
    annotations = list[dict[str, Any]]()
    street = draw_street(rng, _HEIGHT, _STREET_LENGTH)
    for scene in range(scene_count):
        left = int(rng.integers(_STREET_LENGTH - _WIDTH))
        image = street.crop((left, 0, left + _WIDTH, _HEIGHT))
        for slot in range(_OBJECTS_PER_SCENE):
            annotation_index = len(annotations)
            category = annotation_index % len(names)
            polygon = _draw_object(image, OBJECTS[names[category]], slot, rng)
            fields = {"id": annotation_index + 1, "image_id": scene + 1, "category_id": category + 1, "iscrowd": 0}
            annotations.append(fields | _encode_mask(polygon, encoding=(annotation_index + scene) % 3))
        images.append({"id": scene + 1, "file_name": f"scene{scene:04d}.jpg", "height": _HEIGHT, "width": _WIDTH})
        image.save(directory / "images" / f"scene{scene:04d}.jpg", quality=95)
    categories = [{"id": index + 1, "name": name} for index, name in enumerate(names)]
    content = {"info": {"description": "Drawn scenes"}, "images": images, "annotations": annotations}
    (directory / "annotations" / "instances.json").write_text(json.dumps(content | {"categories": categories}))
    return directory


def _draw_object(image: Image.Image, street_object: StreetObject, slot: int, rng: np.random.Generator) -> list[float]:
    """Draw `street_object` on `image` in place, in its left, middle or right third for a `slot` of 0, 1 or 2.

    Returns the object's contour as a COCO polygon, [x0, y0, x1, y1, ...] in pixels.
    """
    slot_width = _WIDTH / _OBJECTS_PER_SCENE
    width = rng.uniform(0.72, 0.92) * min(slot_width, 0.86 * _HEIGHT / street_object.height_to_width)
    stretch = rng.uniform(0.88, 1.12)
    size = (math.ceil(width) + 2 * _MARGIN, math.ceil(width * street_object.height_to_width * stretch) + 2 * _MARGIN)
    canvas = Canvas(size, (width / 100, width / 100 * stretch), (_MARGIN, _MARGIN))
    street_object.draw(canvas, rng)
    # Strong mottling, because curation rejects textureless objects and near-duplicates.
    sprite = apply_shading(canvas.to_image(), bevel=width / 25, mottling=0.18, rng=rng)
    corner = (round((slot + 0.5) * slot_width - size[0] / 2), _HEIGHT - size[1] - int(rng.integers(8, 16)))
    image.paste(sprite, corner, sprite)
    alpha = np.array(canvas.supersampled_image.getchannel("A"))
    (contour,), _ = cv2.findContours(alpha, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    polygon = (cv2.approxPolyDP(contour, SUPERSAMPLING / 2, closed=True) + 0.5) / SUPERSAMPLING + corner
    return polygon.round(1).ravel().tolist()


def _encode_mask(polygon: list[float], encoding: int) -> dict[str, Any]:
    """Return COCO's "segmentation", "bbox" and "area" for `polygon`, [x0, y0, ...] in the pixels of a scene.

    `encoding` is 0 (polygon), 1 (compressed RLE) or 2 (uncompressed RLE).
    """
    rle = coco_mask.frPyObjects([polygon], _HEIGHT, _WIDTH)[0]
    segmentation: Any = [polygon]
    if encoding == 1:
        segmentation = {"size": rle["size"], "counts": rle["counts"].decode()}
    elif encoding == 2:
        run_starts = np.flatnonzero(np.diff(coco_mask.decode(rle).ravel(order="F"))) + 1
        segmentation = {"size": rle["size"], "counts": np.diff([0, *run_starts, _HEIGHT * _WIDTH]).tolist()}
    return {
        "segmentation": segmentation,
        "bbox": coco_mask.toBbox(rle).tolist(),
        "area": int(coco_mask.area(rle)),
    }
