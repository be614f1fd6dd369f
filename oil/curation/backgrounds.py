"""Generation of surface cut-outs from the unannotated parts of a build's images."""

import struct
from collections.abc import Generator, Iterable, Iterator, Sequence, Set
from typing import NamedTuple

import cv2
import numpy as np

from fcformer_io.images import resize
from fcformer_io.parallel import map_in_threads
from oil.candidates import SourceImage, UnusableError
from oil.choices import compute_cutout_id, hash_image_name
from oil.classes import ClassTable
from oil.curation.cutting import create_cutout
from oil.curation.lookup import get_image_key
from oil.curation.surfaces import SURFACE_SHAPES, cut_surface
from oil.library import Cutout, is_held_out
from oil.licenses import Use, is_use_allowed
from oil.source import Source
from oil.source_images import decode_upright_mask, get_upright_size, load_source_image, resolve_orientation

_CELLS_PER_IMAGE = 28
"""The number of grid cells along an image's shorter side. Patches are aligned to this grid."""
_CELLS_PER_PATCH = 7
_PIXELS_PER_CELL = 16
_MIN_CELL_SIDE = 6
_MAX_IMAGES_PER_SURFACE = 2
_PLAIN_CLASSES = ("wall", "wall", "wall", "counter", "door", "door", "pillar", "pillar", "railing")
_FOLIAGE_CLASSES = ("foliage", "foliage", "foliage", "branch")


class Patch(NamedTuple):
    """A square of an image's background."""

    row: int
    """The grid row of its top-left cell."""
    column: int
    is_foliage: bool
    quality: float
    """In [0, 1], higher for a more uniform texture."""


def generate_surfaces(
    sources: Sequence[Source], table: ClassTable, license_use: Use, max_count: int, thread_count: int | None
) -> Generator[Cutout]:
    """Yield cut-outs of walls, pillars, foliage and so on, textured with unannotated patches of the sources' images.

    Args:
        sources: The inputs of the build.
        table: Only its selected classes are yielded.
        license_use: Only images whose license allows it are read.
        max_count: The number that the caller will take. Up to twice as many images are read, each giving 0 to 2.
        thread_count: The number of threads that read images; None for the CPU count.
    """
    if set(SURFACE_SHAPES) & set(table.selected_names):
        images = _select_images(sources, license_use)[: _MAX_IMAGES_PER_SURFACE * max_count]
        yield from (
            surface
            for surface in _cut_surfaces(images, table, thread_count)
            if surface.category in table.selected_names
        )


def find_surfaces(
    sources: Sequence[Source], table: ClassTable, license_use: Use, cutout_ids: Set[str]
) -> Iterator[Cutout]:
    """Regenerate and yield the surfaces with `cutout_ids`, even of classes that `table` excludes.

    An ID is skipped if no eligible image of `sources` gives it. An image gives the same surfaces in every build.
    """
    if cutout_ids:
        image_keys = set(map(get_image_key, cutout_ids))
        images = [image for image in _select_images(sources, license_use) if hash_image_name(image.name) in image_keys]
        yield from (surface for surface in _cut_surfaces(images, table, None) if surface.id in cutout_ids)


def _select_images(sources: Sequence[Source], license_use: Use) -> list[SourceImage]:
    """Return the images of `sources` that may provide surfaces, in a deterministic pseudorandom order.

    This excludes re-ID crops, missing files, licenses that forbid `license_use`, all but one frame of each video, and
    hand-picked sources that have a segmenter.
    """
    # With a few manually boxed objects, one incidental wall would receive the paste probability of all surfaces.
    eligible_sources = [source for source in sources if not (source.has_segmenter and source.is_hand_picked)]
    images = [image for source in eligible_sources for image in source.images]
    # A re-ID crop has too little background.
    usable = [image for image in images if image.identity is None and (image.path or image.fetch)]
    # A video's frames would repeat one surface, in both the training and the held-out split.
    usable = list({image.video or image: image for image in usable}.values())
    usable = [image for image in usable if license_use == "any" or is_use_allowed(image.license, license_use)]
    # Sorting by hash separates images of one scene, which have similar names.
    return sorted(usable, key=lambda image: hash_image_name(image.name))


def _cut_surfaces(images: Iterable[SourceImage], table: ClassTable, thread_count: int | None) -> Iterator[Cutout]:
    """Yield the surfaces of `images`, cut in `thread_count` threads, skipping repeated IDs."""
    seen_ids = set()
    for surfaces in map_in_threads(lambda image: _cut_image_surfaces(image, table), images, thread_count):
        for surface in surfaces:
            if surface.id not in seen_ids:
                seen_ids.add(surface.id)
                yield surface


def _cut_image_surfaces(image: SourceImage, table: ClassTable) -> list[Cutout]:
    """Return up to two surfaces, foliage and plain, from the unannotated background of `image`; none if unreadable.

    The image's SHA-256 seeds their classes and shapes.
    """
    try:
        is_unannotated = _find_unannotated_patches(image)
        if not is_unannotated.any():
            return []
        decoded_image, digest = load_source_image(image)
    except UnusableError:
        return []  # reported only if an object is selected from this image
    pixels = resize(
        np.asarray(decoded_image),
        *((count + _CELLS_PER_PATCH - 1) * _PIXELS_PER_CELL for count in is_unannotated.shape),
    )
    rng = np.random.default_rng(list(digest))
    surfaces = []
    for patch in _find_patches(pixels, is_unannotated):
        category = str(rng.choice(_FOLIAGE_CLASSES if patch.is_foliage else _PLAIN_CLASSES))
        top = patch.row * _PIXELS_PER_CELL
        left = patch.column * _PIXELS_PER_CELL
        side = _CELLS_PER_PATCH * _PIXELS_PER_CELL
        rgba = cut_surface(pixels[top : top + side, left : left + side], category, rng)
        surface_id = compute_cutout_id(image.name, digest + struct.pack("<2I", top, left))
        prior = table.known[category].prior
        surfaces.append(create_cutout(image, rgba, surface_id, category, prior, patch.quality, is_held_out(digest)))
    return surfaces


def _find_unannotated_patches(image: SourceImage) -> np.ndarray:
    """Return bool [rows, columns]: whether the patch that starts at each grid cell overlaps no object's box.

    The grid has 28 cells along the shorter side, and a patch is 7 x 7 cells. The array is empty if `image` is too
    small. Raises `UnusableError` if its header is unusable.
    """
    resolve_orientation(image)
    height, width = get_upright_size(image)
    cell_side = min(height, width) / _CELLS_PER_IMAGE
    if cell_side < _MIN_CELL_SIDE:
        return np.zeros((0, 0), bool)
    is_annotated = np.zeros((int(height / cell_side), int(width / cell_side)), bool)
    for edges in _generate_object_boxes(image):
        top, left, bottom, right = (int(max(edge / cell_side, 0)) for edge in edges)
        is_annotated[top : bottom + 1, left : right + 1] = True
    return _average_patches(is_annotated) < 1e-3


def _average_patches(cells: np.ndarray) -> np.ndarray:
    """Return the mean of each 7 x 7 window of `cells`, [rows, columns, ...]: float32 [rows - 6, columns - 6, ...]."""
    means = cv2.blur(cells.astype(np.float32), (_CELLS_PER_PATCH, _CELLS_PER_PATCH), anchor=(0, 0))
    return means[: 1 - _CELLS_PER_PATCH, : 1 - _CELLS_PER_PATCH]


def _generate_object_boxes(image: SourceImage) -> Iterator[tuple[float, ...]]:
    """Yield the top, left, bottom and right of each object's mask in `image`, in upright pixels.

    An object with no valid mask gives its annotated box, or is skipped if it has none or the masks need reorienting.
    """
    for annotation in image.annotations:
        try:
            yield decode_upright_mask(image, annotation, approximate=True).box
        except UnusableError:
            if annotation.box and image.orientation == 1:
                left, top, width, height = annotation.box
                yield top, left, top + height, left + width


def _find_patches(pixels: np.ndarray, is_unannotated: np.ndarray) -> Iterator[Patch]:
    """Yield the most uniform foliage patch and the most uniform plain patch, other than sky, if there are any.

    `pixels` is RGB uint8 [H, W, 3], scaled to the grid, and `is_unannotated` is from `_find_unannotated_patches`.
    """
    grid = pixels.shape[1] // _PIXELS_PER_CELL, pixels.shape[0] // _PIXELS_PER_CELL
    colors = cv2.resize(pixels, grid, interpolation=cv2.INTER_AREA).astype(np.float32)
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    cell_textures = cv2.resize(cv2.absdiff(gray, cv2.blur(gray, (7, 7))), grid, interpolation=cv2.INTER_AREA)
    mean = _average_patches(colors)
    red, green, blue = np.moveaxis(mean, -1, 0)
    texture = _average_patches(cell_textures)
    # An edge in a patch, such as a window frame or the horizon, raises the variance between its cells.
    unevenness = np.sqrt((_average_patches(colors**2) - mean**2).clip(0).mean(axis=-1)) / (12 + texture)
    is_usable = is_unannotated & (green > 35) & (mean.min(axis=-1) < 225)
    is_green = (green > 1.04 * red) & (green > 1.2 * blue)
    is_sky = (blue > red + 12) & (blue > 130) & (texture < 3)
    # Print, gravel and dry grass are too textured for a wall.
    is_plain = ~is_green & ~is_sky & (texture < 8)
    for is_foliage, is_matching, max_unevenness in ((True, is_green & (texture > 7), 1.0), (False, is_plain, 0.75)):
        # Among equally uniform patches, prefer some texture, which looks more like a real material.
        cost = np.where(
            is_usable & is_matching & (unevenness < max_unevenness), unevenness - 0.1 * texture.clip(0, 6), np.inf
        )
        row, column = np.unravel_index(cost.argmin(), cost.shape)
        if np.isfinite(cost[row, column]):
            yield Patch(int(row), int(column), is_foliage, round(1 - float(unevenness[row, column]) / 2, 3))
