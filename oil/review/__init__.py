"""The review page: a self-contained HTML file for keeping, dropping and relabeling cut-outs."""

import base64
import hashlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from fcformer_io.errors import InputError
from fcformer_io.output_kinds import REVIEW_PAGE_KIND
from fcformer_io.outputs import open_output_file
from fcformer_io.parallel import map_in_threads
from oil.choices import FORMAT_VERSION, MAX_THUMBNAIL_SIDE
from oil.classes import SUBJECT_HEIGHT_METERS, OccluderClass
from oil.library import BUILTIN_LIBRARY, Cutout, Library

MAX_CUTOUTS = 20_000
_MAX_STORED_THUMBNAIL_BYTES = 2**13
"""A drop's thumbnail is stored in every later library's index, so a larger one is replaced by a downscaled copy."""
_SMALL_THUMBNAIL_SIDE = 128


class _Tile(NamedTuple):
    """The data of one occluder's card on the review page. Thumbnails are base64 WebP, or empty if there is none."""

    id: str
    category: str
    heading: str
    description: str
    thumbnail: str
    small_thumbnail: str = ""
    source: str = ""


def write_review(library: Library, path: str | os.PathLike[str] | None = None, *, force: bool = False) -> Path:
    """Write an HTML page on which a user keeps, drops or relabels the occluders of `library`, and return its path.

    The page saves those decisions, with any that `library` was built with, as a choices file for the next build.

    Args:
        library: The library to review, with at most 20,000 cut-outs.
        path: The HTML file to write; by default `review.html`, or the next unused name.
        force: Replace `path` if it is a review page.

    Raises:
        InputError: The library is the built-in one or too large, or `path` cannot be replaced.
    """
    if library.path == BUILTIN_LIBRARY:
        raise InputError(
            "No build can apply choices to the built-in library. Copy it with `fcformer-oil export builtin` and "
            "`fcformer-oil build --cutouts cutouts`, and review the copy."
        )
    if len(library) > MAX_CUTOUTS:
        raise InputError(
            f"{library.path} has {len(library):,} cut-outs, but a review page holds at most {MAX_CUTOUTS:,}. "
            "Build a smaller library."
        )
    templates = jinja2.Environment(loader=jinja2.PackageLoader("oil.review", ""), autoescape=True)
    with open_output_file(path, REVIEW_PAGE_KIND, default="review.html", force=force) as (output_path, file):
        templates.get_template("page.html").stream(
            name=library.path.name.encode(errors="replace").decode(),
            has_drops=any(not choice.keep for choice in library.choices.values()),
            tiles=_generate_tiles(library),
            page_data={
                "formatVersion": FORMAT_VERSION,
                # The key of the browser's storage. A checksum would change in a rebuild, and lose unsaved choices.
                "library": hashlib.sha256(os.fsencode(library.path.resolve())).hexdigest()[:16],
                "checksum": library.checksum,
                "cutoutCount": len(library),
                "timestamps": list(library.choice_timestamps.items()),
                "cropMeters": SUBJECT_HEIGHT_METERS,
                "classes": [_serialize_class(name, occluder_class) for name, occluder_class in library.classes.items()],
                "choices": [
                    (key, {"keep": choice.keep, "category": choice.category}) for key, choice in library.choices.items()
                ],
            },
        ).dump(file, "utf-8")
    return output_path


def _serialize_class(name: str, occluder_class: OccluderClass) -> dict[str, Any]:
    """Return the name, aliases, real-world size and placement of an occluder class, as JSON for the review page."""
    return {
        "name": name,
        "aliases": occluder_class.aliases,
        "isStrong": occluder_class.prior == "strong",
        "hasSize": bool(occluder_class.size),
        "metersIfSquare": occluder_class.get_height_meters(aspect=1),
        "elevation": occluder_class.elevation,
    }


def _generate_tiles(library: Library) -> Iterator[_Tile]:
    """Yield a review page card for each occluder in `library`, then for each earlier-reviewed one that it lacks."""
    yield from map_in_threads(_create_tile, library)
    present_ids = {entry.id for entry in library.entries}
    absent_choices = [(key, choice) for key, choice in library.choices.items() if key not in present_ids]
    for key, choice in sorted(absent_choices, key=lambda pair: (pair[1].keep, pair[1].category)):
        if choice.keep:
            heading = "Kept earlier, but not in this library"
            description = "kept earlier, but the build did not find it or had no room"
        else:
            heading = "Dropped earlier"
            description = "dropped earlier; Keep or Undecided restores it"
        yield _Tile(key, choice.category, heading, description, _encode_base64(choice.picture), source=key)


def _create_tile(cutout: Cutout) -> _Tile:
    """Return the review page card of `cutout`, with a WebP thumbnail and, if that is over 8 KiB, a smaller one too."""
    height, width = cutout.rgba.shape[:2]
    thumbnail = _encode_webp(cutout, MAX_THUMBNAIL_SIDE)
    small_thumbnail = (
        _encode_webp(cutout, _SMALL_THUMBNAIL_SIDE) if len(thumbnail) > _MAX_STORED_THUMBNAIL_BYTES else b""
    )
    return _Tile(
        cutout.id,
        cutout.category,
        heading=cutout.category,
        description=f"{width} x {height} pixels, quality {cutout.quality:.2f}",
        thumbnail=_encode_base64(thumbnail),
        small_thumbnail=_encode_base64(small_thumbnail),
        source=f"{cutout.license or 'License unknown'}: {cutout.source}",
    )


def _encode_webp(cutout: Cutout, max_side: int) -> bytes:
    """Encode `cutout` as lossy WebP with alpha, downscaled if a side exceeds `max_side`."""
    thumbnail = Image.fromarray(cutout.rgba)
    thumbnail.thumbnail((max_side, max_side))
    encoded = io.BytesIO()
    thumbnail.save(encoded, "WEBP", quality=80, method=0)
    return encoded.getvalue()


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
