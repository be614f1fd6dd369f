"""Matting: from an image and an approximate mask to a cut-out with a soft edge and no background color."""

import cv2
import numpy as np

from fcformer_io.images import compute_scaled_size, resize
from oil.region import compute_bounding_box

MAX_CUTOUT_SIDE = 384
"""The maximum side of a cut-out, in pixels: three widths of a 256 x 128 crop, which is the largest paste on one."""


def extract_cutout(rgb: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the object under `mask` as uint8 [H, W, 4], cropped to its alpha and at most `MAX_CUTOUT_SIDE` long.

    Annotated contours overshoot by a pixel or two, and pixels on the true edge are mixed with the background. So alpha
    falls to zero inside the contour, and outer pixels get the color of the nearest interior pixel. No later resampling
    can then reveal the background.

    Args:
        rgb: uint8 [h, w, 3].
        mask: uint8 [h, w] of 0 and 1.
    """
    scale = MAX_CUTOUT_SIDE / max(mask.shape)
    if scale < 1:
        height, width = compute_scaled_size(mask.shape, scale)
        resized_mask = resize(mask * 255, height, width)
        rgb = resize(rgb, height, width)
        mask = (resized_mask > resized_mask.max() // 2).astype(np.uint8)
    # A mask so thin that downscaling erases it is kept as a line.
    if not mask.any():
        mask = np.ones_like(mask)

    depth = cv2.distanceTransform(np.pad(mask, 1), cv2.DIST_L2, cv2.DIST_MASK_5)[1:-1, 1:-1]
    edge_width = float(np.clip(np.sqrt(mask.sum()) / 60, 1.5, 3))
    # Legs, straps and handles are thinner than `edge_width`, so the trim is limited to preserve their center.
    local_max_depth = cv2.dilate(depth, np.ones((7, 7), np.uint8))
    trim = np.minimum(edge_width, local_max_depth * 0.5)
    alpha = np.clip(depth - trim + 0.5, 0, 1) * mask
    alpha = np.minimum(cv2.GaussianBlur(alpha, (3, 3), 0.7, borderType=cv2.BORDER_CONSTANT) * 1.1, mask)

    min_interior_depth = np.minimum(edge_width + 1, local_max_depth * 0.8)
    is_interior = (depth >= min_interior_depth) & (mask > 0)
    rgba = _fill_with_nearest_color(rgb, is_interior, np.rint(alpha * 255).astype(np.uint8))

    left, top, width, height = compute_bounding_box(alpha >= alpha.max() / 4)
    return np.ascontiguousarray(rgba[top : top + height, left : left + width])


def normalize_cutout(rgba: np.ndarray) -> np.ndarray:
    """Crop and downscale a supplied cut-out, uint8 [h, w, 4], and recolor its transparent pixels.

    At least one pixel of `rgba` must have a nonzero alpha.
    """
    left, top, width, height = compute_bounding_box(rgba[..., 3])
    rgba = rgba[top : top + height, left : left + width]
    # Editors leave black, white or the old background under transparent pixels, which resampling would reveal.
    rgba = _fill_with_nearest_color(rgba[..., :3], rgba[..., 3] > 0, rgba[..., 3])
    scale = MAX_CUTOUT_SIDE / max(height, width)
    return resize(rgba, *compute_scaled_size(rgba.shape, scale)) if scale < 1 else rgba


def _fill_with_nearest_color(rgb: np.ndarray, is_valid: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return uint8 [h, w, 4] with `alpha`, and the color of the nearest `is_valid` pixel of `rgb`."""
    _, nearest_labels = cv2.distanceTransformWithLabels(
        (~is_valid).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_3, labelType=cv2.DIST_LABEL_PIXEL
    )
    # Indexing pixels as uint32 is several times faster than as three bytes.
    colors = cv2.cvtColor(rgb, cv2.COLOR_RGB2RGBA).view(np.uint32)[..., 0]
    palette = np.empty(int(nearest_labels.max()) + 1, np.uint32)
    palette[nearest_labels[is_valid]] = colors[is_valid]
    rgba = palette.take(nearest_labels.view(np.int32))[..., None].view(np.uint8)
    rgba[..., 3] = alpha
    return rgba
