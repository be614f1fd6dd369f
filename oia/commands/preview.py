"""`preview`, which renders a contact sheet of occluded images without importing torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image

from fcformer_io.contact_sheets import Tile, render_tile_grid
from fcformer_io.errors import InputError
from fcformer_io.images import ImageSource, resize, to_rgb
from fcformer_io.logs import logger
from fcformer_io.reid import parse_identity
from oia.frames.frame_paster import SubjectLabels, is_whole_scene
from oia.planning.bystanders import is_upright
from oia.planning.placement import Placement
from oia.rendering.crop_paster import MIN_IMAGE_SIDE, CropPaster, create_keyed_rng
from oil.library import Library, resolve_library

MAX_IMAGE_COUNT = 100
_TILE_LONGER_SIDE = 256
_DEFAULT_CROP_PASTE_COUNT = 8
_DEFAULT_FRAME_PASTE_COUNT = 3


def preview(
    images: ImageSource | Sequence[ImageSource],
    library: Library | str | os.PathLike[str] | None = None,
    *,
    count: int | None = None,
    seed: int = 0,
    realism: bool = True,
    annotations: str | os.PathLike[str] | None = None,
    subjects: SubjectLabels = None,
    amodal: bool = False,
    **placement: Any,
) -> Image.Image:
    """Return a contact sheet of each image beside occluded versions, with their classes, coverage and masks.

    Args:
        images: One RGB image or path, or up to 100. Bystanders are cut from the other images.
        library: The occluder library, its path, or "builtin". The default is as in `Occlude`.
        count: The number of occluded versions of each image. By default 8, or 3 with `annotations`.
        seed: The random seed.
        realism: Match each occluder's blur, lighting, compression and noise to the image.
        annotations: The annotation file, or the data set's directory, that labels `images`. Their instances are then
            occluded as by `apply`, and the labels are drawn before and after.
        subjects: The names of the annotated classes to occlude; by default all. A dict gives their heights in meters.
        amodal: Draw the boxes and masks of whole objects.
        placement: `Occlude`'s coverage, rule, occluders, surfaces, bystanders, classes, class_weights, region,
            held_out and min_subject_area.

    Raises:
        InputError: `subjects` or `amodal` is set without `annotations`, or `annotations` with images that are no paths.
    """
    is_single_image = isinstance(images, str | os.PathLike | Image.Image) or (
        isinstance(images, np.ndarray) and images.ndim == 3
    )
    images = cast(Sequence[ImageSource], [images] if is_single_image else images)
    library = resolve_library(library)
    if not 1 <= len(images) <= MAX_IMAGE_COUNT:
        raise InputError(f"A preview shows from 1 to {MAX_IMAGE_COUNT} images, not {len(images):,}.")
    paster = CropPaster(library, Placement(**placement), realism)
    if annotations is None:
        if subjects is not None or amodal:
            raise InputError("`subjects` and `amodal` apply to labels, so they require `annotations`.")
        return render_tile_grid(
            _render_crop_rows(images, paster, _DEFAULT_CROP_PASTE_COUNT if count is None else count, seed)
        )
    if not all(isinstance(image, str | os.PathLike) for image in images):
        raise InputError("With `annotations`, `images` must be paths, since labels are matched by file name.")
    # Imported here, since a preview of crops needs neither the annotation readers nor pycocotools.
    from oia.annotations.preview import read_annotations, render_rows

    paths = [Path(cast(str, image)) for image in images]
    annotated = read_annotations(Path(annotations), paths, library, subjects)
    count = _DEFAULT_FRAME_PASTE_COUNT if count is None else count
    return render_tile_grid(render_rows(paths, annotated, paster, count, seed, amodal))


def _render_crop_rows(images: Sequence[ImageSource], paster: CropPaster, count: int, seed: int) -> list[list[Tile]]:
    """Return two rows of tiles for each image: the original with `count` occluded versions, and their masks.

    Images are resized to tiles before pasting. Bystanders are cut from the other upright images, except those whose
    file name has the same identity. Logs a warning if an image looks like a whole scene.
    """
    originals = []
    scene_count = 0
    for pixels in map(to_rgb, images):
        scene_count += is_whole_scene(*pixels.shape[:2])
        originals.append(_resize_to_tile(pixels))
    if scene_count:
        logger.warning("A whole scene was treated as one subject. To occlude the objects in it, pass `annotations`.")
    identities = [
        parse_identity(Path(image).name) if isinstance(image, str | os.PathLike) else None for image in images
    ]
    rows = []
    for index, (original, identity) in enumerate(zip(originals, identities, strict=True)):
        rng = create_keyed_rng(seed, str(index))
        candidates = [
            crop
            for crop, other_identity in zip(originals, identities, strict=True)
            if crop is not original and (identity is None or other_identity != identity) and is_upright(*crop.shape[:2])
        ]
        bystander_images = (
            [candidates[choice] for choice in rng.integers(len(candidates), size=count)] if candidates else []
        )
        image_tiles = [Tile(original, "original")]
        mask_tiles = [Tile(np.full_like(original, 255))]
        for pixels, mask, pastes in paster.occlude([original] * count, rng, [identity] * count, bystander_images):
            image_tiles.append(Tile(pixels, f"{mask.mean():.0%} {', '.join(paste.category for paste in pastes)}"))
            mask_tiles.append(Tile(np.dstack([np.rint(mask * 200).astype(np.uint8)] * 3)))
        rows += [image_tiles, mask_tiles]
    return rows


def _resize_to_tile(image: np.ndarray) -> np.ndarray:
    """Resize `image`, uint8 [H, W, 3], to a longer side of 256 and a shorter one of at least `MIN_IMAGE_SIDE`."""
    scale = _TILE_LONGER_SIDE / max(image.shape[:2])
    return resize(image, *(max(MIN_IMAGE_SIDE, round(side * scale)) for side in image.shape[:2]))
