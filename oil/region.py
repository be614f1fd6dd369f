"""Binary masks that are stored cropped to their bounding box."""

from typing import NamedTuple

import numpy as np


class Region(NamedTuple):
    """A mask cropped to its bounding box, which starts at row `top` and column `left` of the image."""

    mask: np.ndarray
    """uint8 [h, w], 1 on the object."""
    top: int
    left: int

    @property
    def window(self) -> tuple[slice, slice]:
        """The row and column slices of the bounding box."""
        return slice(self.top, self.top + self.mask.shape[0]), slice(self.left, self.left + self.mask.shape[1])

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The top, left, bottom and right of the bounding box. Bottom and right are exclusive."""
        return self.top, self.left, self.top + self.mask.shape[0], self.left + self.mask.shape[1]


def compute_bounding_box(mask: np.ndarray) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of the nonzero pixels of `mask`, [H, W]; zeros if there are none.

    `cv2.boundingRect` is not used, because in OpenCV 4.9 it can truncate a narrow mask.
    """
    rows = np.flatnonzero(mask.max(axis=1))
    columns = np.flatnonzero(mask.max(axis=0))
    if not len(rows):
        return 0, 0, 0, 0
    return int(columns[0]), int(rows[0]), int(columns[-1] - columns[0]) + 1, int(rows[-1] - rows[0]) + 1
