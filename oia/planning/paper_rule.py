"""The FCFormer paper's placement (Sec. III-A), which `rule="box"` selects."""

import numpy as np

from oil.library import SILHOUETTE_SIDE, Library

_MIN_SOLID_ALPHA = 0.3 * 255
_COLUMNS = np.arange(SILHOUETTE_SIDE, dtype=np.float32)


class PaperRule:
    """Samples boxes of a specified area: on the bottom edge for a strong prior, and anywhere for a weak one."""

    def __init__(self, library: Library) -> None:
        self._aspect_ratios = np.array([entry.width / entry.height for entry in library.entries], np.float32)
        self._is_strong = np.array([entry.prior == "strong" for entry in library.entries])
        # For each column of a silhouette, the normalized y of the top of its lowest solid cell.
        is_solid = library.silhouettes >= _MIN_SOLID_ALPHA
        rows = np.arange(SILHOUETTE_SIDE, dtype=np.uint8)[:, None]
        self._column_bases = (is_solid * rows).max(axis=1) / np.float32(SILHOUETTE_SIDE)

    def sample_boxes(
        self,
        rng: np.random.Generator,
        cutout: np.ndarray,
        area: np.ndarray,
        aspect_ratio: np.ndarray,
        region: np.ndarray | None,
    ) -> np.ndarray:
        """Sample a box of `area` for each cut-out, with its aspect ratio, inside the subject's box if it fits.

        A strong prior stands on the bottom edge, and a weak one is anywhere. With `region`, each box is centered on it.

        Args:
            cutout: int [N]: indices into the library.
            area: float32 [N] in (0, 1]: each box's area, as a fraction of the subject's.
            aspect_ratio: float32 [N]: each subject's width / height.
            region: float32 [4, N]: the normalized top, left, bottom and right on which to center each box, or None.

        Returns:
            float32 [4, N]: top, left, height and width, normalized to the subject's box.
        """
        y_quantile, x_quantile = rng.random((2, len(cutout)), np.float32)
        height = np.sqrt(area * aspect_ratio / self._aspect_ratios[cutout])
        width = area / height
        if region is not None:
            region_end = region[2:]
            center = (region[:2] + region_end) / 2
            return np.stack([center[0] - height / 2, center[1] - width / 2, height, width])
        left = x_quantile * (1 - width)
        # The lowest point among the columns inside the image touches the edge: a car's wheels may be outside it.
        start_column = (-left / width * SILHOUETTE_SIDE)[:, None]
        end_column = ((1 - left) / width * SILHOUETTE_SIDE)[:, None]
        is_inside = (start_column <= _COLUMNS) & (end_column >= _COLUMNS + 1)
        base = (self._column_bases[cutout] * is_inside).max(axis=-1)
        base = np.where(base > 0, base, 1 - 1 / SILHOUETTE_SIDE)  # no solid cell is inside the image
        top = np.where(self._is_strong[cutout], 1 - base * height, y_quantile * (1 - height))
        return np.stack([top, left, height, width])
