"""Extraction of cut-outs from the picks of one image."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcformer_io.images import read_rgba
from oil.candidates import BAD_MASK, CutoutImage, Rejection, SourceImage, UnusableError
from oil.classes import OccluderClass, Prior
from oil.curation.candidate_ranking import Pick
from oil.curation.duplicates import Fingerprint, compute_fingerprint
from oil.curation.matting import extract_cutout, normalize_cutout
from oil.curation.measures import measure_pixels
from oil.curation.rules import find_pixel_defect
from oil.library import Cutout, is_held_out
from oil.source_images import crop_region, decode_region, load_source_image, reject_image_on_error


class Cut(NamedTuple):
    """A cut-out, with the pick that it was extracted from."""

    pick: Pick
    cutout: Cutout
    fingerprint: Fingerprint | None
    """The key for near-duplicate detection. None if the pick allows duplicates."""


def cut_image(picks: list[Pick], classes: dict[str, OccluderClass]) -> Sequence[Cut | Rejection]:
    """Decode the image that all `picks` share, and return a `Cut` or a `Rejection` for each pick.

    All are rejected if the image is unusable. One with `source_statistics` is rejected for low contrast or blur.
    `classes` gives each cut-out its class's prior.
    """
    image = picks[0].candidate.image
    try:
        if isinstance(image, CutoutImage):
            rgba, digest = _load_cutout(image)
            held_out = is_held_out(digest) if image.held_out is None else image.held_out
            return [_create_cut(picks[0], rgba, digest, (0, 0, 1, 1), held_out, classes)]
        decoded_image, digest = load_source_image(image)
    except UnusableError as error:
        return [error.rejection] * len(picks)

    outcomes: list[Cut | Rejection] = []
    for pick in picks:
        region = decode_region(pick.candidate)
        rgb = crop_region(decoded_image, region)
        defect = (
            find_pixel_defect(measure_pixels(rgb, region.mask), pick.source_statistics)
            if pick.source_statistics
            else None
        )
        if defect:
            outcomes.append(Rejection(defect))
        else:
            rgba = extract_cutout(rgb, region.mask)
            outcomes.append(_create_cut(pick, rgba, digest, region.box, is_held_out(digest), classes))
    return outcomes


def _load_cutout(image: CutoutImage) -> tuple[np.ndarray, bytes]:
    """Return the pixels of the cut-out file `image`, cropped and downscaled to RGBA uint8 [H, W, 4], and its SHA-256.

    Raises:
        UnusableError: The file is unreadable, fully transparent, or fully opaque without `image.may_be_opaque`.
    """
    content = Path(str(image.path)).read_bytes()
    with reject_image_on_error():
        rgba = read_rgba(content, image.path)
    alpha = rgba[..., 3]
    if alpha.max() == 0:
        raise UnusableError(BAD_MASK, f"{image.path} is fully transparent.")
    if alpha.min() == 255 and not image.may_be_opaque:
        raise UnusableError(BAD_MASK, f"{image.path} has no transparency. Remove its background, or use `mine`.")
    return normalize_cutout(rgba), hashlib.sha256(content).digest()


def _create_cut(
    pick: Pick,
    rgba: np.ndarray,
    digest: bytes,
    box: tuple[int, int, int, int],
    held_out: bool,
    classes: dict[str, OccluderClass],
) -> Cut:
    """Return `pick` with its cut-out of `rgba` and, unless it allows duplicates, its fingerprint.

    `digest` is the source image's SHA-256, and `box` the object's top, left, bottom and right in it.
    """
    category = pick.candidate.category
    cutout = create_cutout(
        pick.candidate.image, rgba, pick.id, category, classes[category].prior, pick.quality, held_out
    )
    fingerprint = None if pick.allows_duplicates else compute_fingerprint(rgba, digest, box, pick.candidate)
    return Cut(pick, cutout, fingerprint)


def create_cutout(
    image: SourceImage, rgba: np.ndarray, cutout_id: str, category: str, prior: Prior, quality: float, held_out: bool
) -> Cutout:
    """Return a `Cutout` of `rgba`, uint8 [H, W, 4], with the URL or name, license and identity of its source `image`.

    The other arguments become the fields of the same names.
    """
    source = image.url or image.name
    return Cutout(
        id=cutout_id,
        category=category,
        prior=prior,
        # A file name can contain surrogates, which JSON cannot encode.
        source=source.encode(errors="replace").decode(),
        license=image.license.name,
        license_url=image.license.url,
        person=image.identity,
        quality=quality,
        held_out=held_out,
        rgba=rgba,
    )
