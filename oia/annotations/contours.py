"""Converts masks to polygons. Annotation formats have no holes, so a hole is joined by an edge of zero width."""

import cv2
import numpy as np

from fcformer_io.annotations.polygons import join_rings
from oil.region import Region

_TOLERANCE_PIXELS = 0.7


def extract_polygons(region: Region) -> list[np.ndarray]:
    """Return a polygon, int [n, 2] of x and y in the image, for each connected component of `region`, largest first."""
    # OpenCV traces the centers of the outer pixels. At twice the size, those round to the pixels' corners.
    doubled = cv2.resize(region.mask, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings_by_component: dict[int, list[np.ndarray]] = {}
    for index, contour in enumerate(contours):
        parent = int(hierarchy[0, index, 3])
        rings_by_component.setdefault(index if parent < 0 else parent, []).append(_reduce_vertices((contour + 1) // 2))
    polygons = [np.add(join_rings(rings), (region.left, region.top)) for rings in rings_by_component.values()]
    return sorted(polygons, key=lambda points: -cv2.contourArea(points.astype(np.int32)))


def _reduce_vertices(contour: np.ndarray) -> np.ndarray:
    """Simplify `contour`, int [n, 1, 2], to [m, 2]. It is kept whole if fewer than 4 vertices would remain."""
    simplified = cv2.approxPolyDP(contour, _TOLERANCE_PIXELS, closed=True)
    return (simplified if len(simplified) > 3 else contour).reshape(-1, 2)
