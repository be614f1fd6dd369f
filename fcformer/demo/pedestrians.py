"""Synthetic pedestrian crops from several cameras, saved in Market-1501's layout."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from fcformer.demo.canvas import (
    BLACK,
    WHITE,
    Canvas,
    Color,
    apply_shading,
    choose_color,
    interpolate_point,
    sample_color,
    scale_color,
)
from fcformer.demo.street import draw_street
from fcformer_io.reid import GALLERY_DIRECTORY, QUERY_DIRECTORY, TRAIN_DIRECTORY

CAMERA_COUNT = 3
_HEIGHT = 128
_WIDTH = 64
_STREET_HEIGHT = 144
_STREET_LENGTH = 640
_SKIN_COLORS = ((240, 204, 176), (212, 164, 126), (164, 116, 82), (112, 78, 56))
_HAIR_COLORS = ((34, 30, 30), (70, 48, 34), (122, 78, 44), (196, 160, 96), (168, 168, 170))


class _Appearance(NamedTuple):
    """The colors and clothing of one synthetic pedestrian, which are the same in all crops of that identity."""

    skin: Color
    hair: Color
    top: Color
    trim: Color
    trousers: Color
    shoes: Color
    has_long_hair: bool
    has_long_sleeves: bool
    has_long_trousers: bool
    has_open_jacket: bool


def draw_market(
    directory: Path,
    train_identity_count: int = 96,
    test_identity_count: int = 40,
    crops_per_camera: int = 4,
    seed: int = 0,
) -> Path:
    """Write a synthetic re-ID data set of 128 x 64 JPEG crops to `directory`, and return `directory`.

    It has Market-1501's layout and `CAMERA_COUNT` cameras. An existing split directory raises `FileExistsError`.

    Args:
        train_identity_count: The number of training identities.
        test_identity_count: The number of test identities. The first crop of each from each camera is a query.
        crops_per_camera: The number of crops of each identity from each camera.
        seed: The random seed.
    """
    rng = np.random.default_rng(seed)
    for split in (TRAIN_DIRECTORY, QUERY_DIRECTORY, GALLERY_DIRECTORY):
        (directory / split).mkdir(parents=True)
    camera_gains = rng.uniform(0.92, 1.08, (CAMERA_COUNT, 3))
    street = draw_street(rng, _STREET_HEIGHT, _STREET_LENGTH)
    # Crops slice one noise array, because sampling noise per crop would double the time.
    noise = rng.normal(0, 2.5, (_STREET_HEIGHT, _STREET_LENGTH, 3)).astype(np.float32)
    for identity in range(1, train_identity_count + test_identity_count + 1):
        appearance = sample_appearance(rng)
        for camera, crop_index in np.ndindex(CAMERA_COUNT, crops_per_camera):
            split = (
                TRAIN_DIRECTORY
                if identity <= train_identity_count
                else GALLERY_DIRECTORY
                if crop_index
                else QUERY_DIRECTORY
            )
            top, left = rng.integers((_STREET_HEIGHT - _HEIGHT, _STREET_LENGTH - _WIDTH)).tolist()
            crop = street.crop((left, top, left + _WIDTH, top + _HEIGHT))
            sprite = draw_pedestrian(appearance, rng)
            crop.paste(sprite, mask=sprite)
            tinted = cv2.transform(np.asarray(crop), np.diag(camera_gains[camera] * rng.uniform(0.88, 1.12)))
            pixels = cv2.add(tinted, noise[top : top + _HEIGHT, left : left + _WIDTH], dtype=cv2.CV_8U)
            name = f"{identity:04d}_c{camera + 1}s1_{crop_index:06d}_00.jpg"
            Image.fromarray(pixels).save(directory / split / name, quality=92)
    return directory


def sample_appearance(rng: np.random.Generator) -> _Appearance:
    return _Appearance(
        skin=choose_color(rng, *_SKIN_COLORS),
        hair=choose_color(rng, *_HAIR_COLORS),
        top=sample_color(rng, (28, 78), (18, 58)),
        trim=choose_color(rng, WHITE, BLACK, sample_color(rng), sample_color(rng)),
        trousers=sample_color(rng, (15, 60), (6, 30)),
        shoes=choose_color(rng, WHITE, BLACK, (96, 62, 40)),
        has_long_hair=rng.random() < 0.4,
        has_long_sleeves=rng.random() < 0.6,
        has_long_trousers=rng.random() < 0.75,
        has_open_jacket=rng.random() < 0.5,
    )


def draw_pedestrian(appearance: _Appearance, rng: np.random.Generator) -> Image.Image:
    """Draw a front view of a walking pedestrian with `appearance`, in a random pose, as an RGBA image."""
    scale = rng.uniform(0.9, 1.0)
    canvas = Canvas((_WIDTH, _HEIGHT), (scale, scale), (_WIDTH / 2 + rng.uniform(-5, 5), rng.uniform(-1, 5)))
    stride = rng.uniform(-1, 1)
    canvas.draw_ellipse((0, 0, 0, 60), 0, 120, 17, 3.5)
    for side in (-1, 1):
        _draw_leg(canvas, appearance, side, max(side * stride, 0))
    if appearance.has_long_hair:
        canvas.draw_box(appearance.hair, -8, 6, 8, 30, 6)
    for side in (-1, 1):
        _draw_arm(canvas, appearance, side, side * stride)
    waist = ((10.5, 52), (12, 68), (-12, 68), (-10.5, 52))
    canvas.draw_polygon(appearance.top, (-14, 26.5), (0, 22.5), (14, 26.5), *waist, rounding=0.15)
    if appearance.has_open_jacket:
        canvas.draw_polygon(appearance.trim, (-4, 24), (4, 24), (3, 40), (4.5, 67), (-4.5, 67), (-3, 40))
    else:
        canvas.draw_polygon(appearance.trim, (-12.2, 38), (12.2, 38), (11.4, 45), (-11.4, 45))
    _draw_head(canvas, appearance, rng.uniform(-1.5, 1.5))
    return apply_shading(canvas.to_image(), bevel=2.5, mottling=0.07, rng=rng)


def _draw_leg(canvas: Canvas, appearance: _Appearance, side: int, lag: float) -> None:
    """Draw a leg on the image's left (`side` -1) or right (1). `lag` in [0, 1] is how far back its foot is."""
    knee = (side * (6.5 - lag), 91 - 2 * lag)
    ankle = (side * (7 - 3 * lag), 116 - 8 * lag)
    trousers = scale_color(appearance.trousers, 1 - 0.2 * lag)
    canvas.draw_ellipse(appearance.shoes, ankle[0] + side * 0.7, ankle[1] + 3.2, 4, 3)
    if appearance.has_long_trousers:
        canvas.draw_line(trousers, knee, interpolate_point(knee, ankle, 0.92), 4.4, 3.2)
    else:
        canvas.draw_line(scale_color(appearance.skin, 1 - 0.2 * lag), knee, ankle, 3.7, 2.1)
    canvas.draw_line(trousers, (side * 5.5, 67), (knee[0], knee[1] - 2), 6.1, 4.5)


def _draw_arm(canvas: Canvas, appearance: _Appearance, side: int, swing: float) -> None:
    """Draw an arm on the image's left (`side` -1) or right (1). `swing` in [-1, 1] moves the hand, as in walking."""
    shoulder = (side * 12, 29.5)
    elbow = (side * 15.5, 48)
    wrist = (side * (16 - 1.5 * swing), 64 - 2 * abs(swing))
    sleeve = scale_color(appearance.top, 0.86)
    canvas.draw_ellipse(appearance.skin, wrist[0], wrist[1] + 3.5, 2.1, 3.4)
    if appearance.has_long_sleeves:
        canvas.draw_line(sleeve, elbow, interpolate_point(elbow, wrist, 0.92), 3.2, 2.5)
        canvas.draw_line(sleeve, shoulder, elbow, 3.8, 3.2)
    else:
        canvas.draw_line(appearance.skin, elbow, wrist, 2.6, 1.8)
        canvas.draw_line(appearance.skin, shoulder, elbow, 3, 2.6)
        canvas.draw_line(sleeve, shoulder, interpolate_point(shoulder, elbow, 0.5), 3.8, 3.6)


def _draw_head(canvas: Canvas, appearance: _Appearance, yaw: float) -> None:
    """Draw the head, with the face shifted horizontally by `yaw` drawing units."""
    canvas.draw_box(scale_color(appearance.skin, 0.82), -2.8, 17, 2.8, 26.5, 2.6)
    canvas.draw_ellipse(appearance.hair, 0, 10.5, 7, 7.5)
    canvas.draw_ellipse(appearance.skin, yaw / 2, 14, 5.6, 7.2)
    canvas.draw_ellipse(appearance.hair, -yaw, 7, 5.4, 3.2)
    for side in (-1, 1):
        canvas.draw_ellipse(scale_color(appearance.skin, 0.35), yaw + side * 2.3, 13.4, 0.7, 0.55)
    canvas.draw_box(scale_color(appearance.skin, 0.7), yaw - 1.5, 17.6, yaw + 1.5, 18.1)
