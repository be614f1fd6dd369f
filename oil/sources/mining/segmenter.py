"""Predicts masks from boxes for `segment=True`. SAM 2 runs on each object separately, in a window around its box."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import msgspec
import numpy as np

from fcformer_io.annotations.instance import encode_raw
from fcformer_io.cache import Store, compute_cache_key, open_store
from fcformer_io.errors import InputError
from fcformer_io.images import resize
from fcformer_io.logs import logger
from oil.candidates import Candidate, UnusableError
from oil.masks import RleMask, decode_mask, encode_mask
from oil.region import Region
from oil.source_images import create_upright_box_mask, load_source_image
from oil.sources.mining.hub import get_model_cache_key

if TYPE_CHECKING:
    from oil.sources.mining.sam import Sam

# SAM's attention windows are 224 pixels wide, and it pads its input to a multiple of that.
SMALL_CANVAS = (224, 224)
LARGE_CANVAS = (448, 448)
MAX_SMALL_WINDOW_SIDE = 200
"""The longest window side, in pixels, that uses `SMALL_CANVAS`."""
CROP_CANVAS = (224, 128)
CROP_BORDER = 16
"""Edge padding in pixels for a re-ID crop, which has no context. Without it, SAM often omits the head."""
CONTEXT_RATIO = 0.35
"""The margin of the window around the box, as a fraction of the box's side."""
MIN_BOX_AREA_RATIO = 0.5
"""The minimum ratio of the area of the mask's bounding box to that of the annotated box."""
_BOX_TOLERANCE_RATIO = 0.04
"""The distance that a mask may extend beyond its box, as a fraction of the box's side. Boxes are seldom exact."""
_POST_ASPECT = 5
_MAX_GAP_RATIO = 0.2
"""The longest vertical gap that is closed in a post's mask, as a fraction of its height."""
_LOGIT_STRIDE = 4
_MIN_COMPONENT_RATIO = 0.02
"""Connected components below this fraction of the mask's area are removed; holes below a quarter of it are filled."""
_CACHE_FILE = "masks-1.sqlite"  # increment when the row format or the mask computation changes


class _CachedMask(msgspec.Struct):
    """SAM's RLE mask and predicted IoU for one object, as stored in the cache under these field names."""

    pixels: RleMask
    expected_iou: float


class Segmenter:
    """Predicts masks for objects that have only a box, with the SAM 2 model `name` on `device`.

    Results are stored in `model_cache`, and the model is loaded on the first cache miss.
    """

    def __init__(self, name: str, device: str | None, model_cache: Store) -> None:
        self._name = name
        self._device = device
        self._model_cache = model_cache
        self._model_key = get_model_cache_key(name)

    @functools.cached_property
    def _model(self) -> "Sam":
        """The SAM 2 model, which is loaded on first access."""
        from oil.sources.mining.sam import Sam

        model = Sam(self._name, self._device)
        logger.info(f"Predicting masks from boxes on {model.device_name}. An interrupted build resumes.")
        return model

    def segment(self, candidate: Candidate) -> Candidate:
        """Return a copy of the annotated object `candidate` with SAM 2's mask (`region`) and IoU estimate for its box.

        Predictions are cached on disk. Raises `UnusableError` if the image or box is invalid, or the mask is empty or
        much smaller than the box.
        """
        image = candidate.image
        box = create_upright_box_mask(image, candidate.annotation)
        decoded, _ = load_source_image(image)
        window = _expand_box(box.box, CONTEXT_RATIO, decoded.size)
        rgb = np.asarray(decoded.crop(window))
        height, width = rgb.shape[:2]
        window_box = Region(box.mask, box.top - window[1], box.left - window[0])
        canvas, corners, border = _create_canvas(rgb, window_box, image.is_crop)
        key = compute_cache_key(self._model_key, f"{window_box.box} {height} {width}".encode() + canvas.tobytes())
        stored = self._model_cache.get(key)
        if stored:
            prediction = msgspec.json.decode(stored, type=_CachedMask)
        else:
            logits, expected_iou = self._model.segment(canvas, corners)
            logits = logits[border : len(logits) - border, border : logits.shape[1] - border]
            prediction = _CachedMask(
                encode_mask(_convert_logits_to_mask(logits, window_box, height, width)), round(expected_iou, 3)
            )
            self._model_cache.put([(key, msgspec.json.encode(prediction))])

        region = None
        with suppress(InputError):  # the mask is empty
            region = decode_mask(encode_raw(prediction.pixels), height, width)
        # A re-ID crop is looser than an annotated box.
        min_area_ratio = MIN_BOX_AREA_RATIO / 2 if image.is_crop else MIN_BOX_AREA_RATIO
        if region is None or region.mask.size < min_area_ratio * box.mask.size:
            problem = f"The mask of a {candidate.category} in {image.name} does not fit its box."
            raise UnusableError("with a mask that does not fit its box", problem)
        image_region = Region(region.mask, region.top + window[1], region.left + window[0])
        return msgspec.structs.replace(candidate, region=image_region, expected_iou=prediction.expected_iou)


@contextmanager
def open_segmenter(name: str, device: str | None, cache: Path) -> Iterator[Segmenter]:
    """Open a segmenter for the model `name` on `device`, with its masks cached in the directory `cache`."""
    with open_store(_CACHE_FILE, cache) as model_cache:
        yield Segmenter(name, device, model_cache)


def _create_canvas(rgb: np.ndarray, box: Region, is_crop: bool) -> tuple[np.ndarray, np.ndarray, int]:
    """Resize `rgb`, uint8 [H, W, 3], an object and its surroundings, to a square SAM input of 224 or 448 pixels.

    If `is_crop` (a re-ID person crop), the input is 224 x 128 instead, including a replicated border.

    Returns:
        The input image; `box` as (left, top, right, bottom) in its pixels; and the border's width in mask logit cells.
    """
    height, width = rgb.shape[:2]
    size = CROP_CANVAS if is_crop else SMALL_CANVAS if max(height, width) <= MAX_SMALL_WINDOW_SIDE else LARGE_CANVAS
    border = CROP_BORDER if is_crop else 0
    resized_height, resized_width = (side - 2 * border for side in size)
    canvas = cv2.copyMakeBorder(
        resize(rgb, resized_height, resized_width), border, border, border, border, cv2.BORDER_REPLICATE
    )
    top, left, bottom, right = box.box
    corners = border + np.multiply((left, top, right, bottom), (resized_width / width, resized_height / height) * 2)
    return canvas, corners, border // _LOGIT_STRIDE


def _expand_box(
    box: tuple[int, int, int, int], margin_ratio: float, image_size: tuple[int, int]
) -> tuple[int, int, int, int]:
    """Expand `box`, (top, left, bottom, right), by `margin_ratio` and clip it to `image_size`, (width, height).

    Returns:
        The box in Pillow's order: (left, top, right, bottom).
    """
    top, left, bottom, right = box
    # A thin object needs more context than a fraction of its width.
    min_side = math.sqrt((bottom - top) * (right - left)) / 2
    margin_y, margin_x = (math.ceil(margin_ratio * max(side, min_side)) + 1 for side in (bottom - top, right - left))
    return (
        max(left - margin_x, 0),
        max(top - margin_y, 0),
        min(right + margin_x, image_size[0]),
        min(bottom + margin_y, image_size[1]),
    )


def _convert_logits_to_mask(logits: np.ndarray, box: Region, height: int, width: int) -> np.ndarray:
    """Resize and threshold `logits` to a binary mask, uint8 [height, width], limited to slightly more than `box`.

    Small components are removed and small holes filled. In a tall, thin box, vertical gaps are closed too.
    """
    left, top, right, bottom = _expand_box(box.box, _BOX_TOLERANCE_RATIO, (width, height))
    mask = np.zeros((height, width), np.uint8)
    mask[top:bottom, left:right] = resize(logits, height, width)[top:bottom, left:right] > 0
    if len(box.mask) > _POST_ASPECT * box.mask.shape[1]:
        # A post's mask has gaps at attached objects and where its color matches the background.
        kernel = np.ones((2 * round(_MAX_GAP_RATIO * len(box.mask) / 2) + 1, 1), np.uint8)
        mask[top:bottom, left:right] = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, kernel)[top:bottom, left:right]
    min_area = _MIN_COMPONENT_RATIO * cv2.countNonZero(mask)
    return 1 - _remove_small_components(1 - _remove_small_components(mask, min_area), min_area / 4)


def _remove_small_components(mask: np.ndarray, min_area: float) -> np.ndarray:
    """Return the binary `mask` without the connected components of fewer than `min_area` pixels."""
    _, component_labels, statistics, _ = cv2.connectedComponentsWithStats(mask)
    return mask & (statistics[:, cv2.CC_STAT_AREA] >= min_area).take(component_labels.view(np.int32))
