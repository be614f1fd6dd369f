"""Blur estimation for numpy arrays and torch tensors."""

from typing import Any

_SAMPLE_ROW_COUNT = 16
_EPSILON = 1e-4


def sample_rows(images: Any) -> Any:
    """Return a view of about 12 evenly spaced rows of `images`, [..., H, W, C], without the outer 1/8 on each side.

    The margins are excluded, because padding can leave a sharp black edge there.
    """
    height, width = images.shape[-3:-1]
    return images[
        ...,
        height // 8 : height - height // 8 : max(1, height // _SAMPLE_ROW_COUNT),
        width // 8 : width - width // 8,
        :,
    ]


def estimate_blur_variance(rows: Any) -> Any:
    """Estimate the variance, in square pixels, of the Gaussian blur in `rows`: float [..., h, w] in [0, 1] to [...].

    Blur correlates adjacent gradients, so it reduces second differences relative to first differences. A sharp edge
    gives 1/8, and so does a constant image.
    """
    gradients = rows[..., 1:] - rows[..., :-1]
    curvatures = gradients[..., 1:] - gradients[..., :-1]
    ratio = ((curvatures * curvatures).sum((-2, -1)) + 2 * _EPSILON) / (
        (gradients * gradients).sum((-2, -1)) + _EPSILON
    )
    return (4 - ratio) / (8 * ratio)
