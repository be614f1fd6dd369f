"""Synthetic scenes with box annotations in each format, and a segmenter that needs no weights."""

import json

import cv2
import numpy as np
from PIL import Image
from support.fitted_detector import draw_figure

SIZE = (288, 416)


class ColorSegmenter:
    """A fake SAM, which segments every pixel that is not gray."""

    device_name = "a test"

    def __init__(self):
        self.canvases = []

    def segment(self, canvas, corners):
        self.canvases.append(canvas.shape[:2])
        color = np.ptp(canvas, axis=2).astype(np.float32)
        return cv2.resize(color, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA) - 60, 0.95


def create_background():
    """Return a gray textured background, uint8 [288, 416, 3]."""
    cells = np.random.default_rng(0).integers(110, 140, (SIZE[0] // 8, SIZE[1] // 8), np.uint8)
    return np.repeat(cells.repeat(8, axis=0).repeat(8, axis=1)[..., None], 3, axis=2)


def draw_pedestrian(scene, left, top, seed):
    """Draw a pedestrian whose color depends on `seed` into `scene`, and return its left, top, width and height."""
    color = np.roll([215, 35 + 50 * (seed // 3 % 4), 35], seed)
    rgb, mask = draw_figure(color, seed)
    np.copyto(scene[top : top + 128, left : left + 64], rgb, where=mask[..., None] > 0)
    x, y, width, height = cv2.boundingRect(mask)
    return left + x, top + y, width, height


def draw_rectangle(scene, box, color):
    """Fill `box` of `scene` with a noisy `color`, and return `box`."""
    left, top, width, height = box
    shade = np.random.default_rng(left).uniform(0.7, 1, (height, width, 1))
    scene[top : top + height, left : left + width] = shade * color
    return box


def save_boxes(directory, annotation_format, scenes):
    """Write `scenes`, pairs of pixels and a list of (label, box), to `directory` in `annotation_format`."""
    (directory / "labels").mkdir(parents=True)
    labels = sorted({label for _, objects in scenes for label, _ in objects})
    coco = {"images": [], "annotations": [], "categories": [{"id": name, "name": name} for name in labels]}
    height, width = SIZE
    for number, (pixels, objects) in enumerate(scenes):
        name = f"scene{number}"
        Image.fromarray(pixels).save(directory / f"{name}.png", compress_level=1)
        coco["images"].append({"id": number, "file_name": f"{name}.png", "height": height, "width": width})
        shapes = []
        rows = ""
        xml = ""
        for label, (x, y, w, h) in objects:
            polygon = [[x, y, x + w, y, x + w, y + h, x, y + h]] if annotation_format == "coco rectangles" else []
            coco["annotations"].append(
                {"image_id": number, "category_id": label, "bbox": [x, y, w, h], "segmentation": polygon}
            )
            shapes.append({"label": label, "shape_type": "rectangle", "points": [[x + w, y + h], [x, y]]})
            rows += f"{labels.index(label)} {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}\n"
            edges = f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
            xml += f"<object><name>{label}</name><bndbox>{edges}</bndbox></object>"
        if annotation_format == "labelme":
            (directory / f"{name}.json").write_text(json.dumps({"shapes": shapes, "imagePath": f"{name}.png"}))
        elif annotation_format == "voc":
            (directory / f"{name}.xml").write_text(f"<annotation><filename>old.png</filename>{xml}</annotation>")
        elif annotation_format in ("yolo", "labelimg"):
            (directory / ("labels" if annotation_format == "yolo" else "") / f"{name}.txt").write_text(rows)
            (directory / "classes.txt").write_text("\n".join(labels))
    if annotation_format.startswith("coco"):
        (directory / "boxes.json").write_text(json.dumps(coco))
    return directory


def render_parallel_tracks(length=30, identity_count=3):
    """Return `length` frames of pedestrians who walk in parallel, and their rows (frame, track, *box)."""
    frames = []
    rows = []
    for frame in range(1, length + 1):
        frames.append(create_background())
        for identity in range(identity_count):
            rows.append(
                (
                    frame,
                    identity + 1,
                    *draw_pedestrian(frames[-1], 10 + 110 * identity + 3 * frame, 20 + 40 * identity, identity),
                )
            )
    return frames, rows


def save_video(file, frames, rate=5):
    """Write RGB uint8 `frames` to `file` as Motion JPEG, at `rate` frames per second."""
    file.parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(str(file), cv2.VideoWriter.fourcc(*"MJPG"), rate, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame[..., ::-1])
    writer.release()
    return file


def save_tracks(file, rows, tail=",1,-1,-1,-1"):
    """Write `rows` to `file` as comma-separated lines, each followed by `tail`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(",".join(map(str, row)) + tail + "\n" for row in rows))
    return file
