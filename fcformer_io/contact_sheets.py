"""Contact sheets: grids of captioned images."""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from fcformer_io.errors import InputError
from fcformer_io.images import ImageSource, decode_shrunk, resize
from fcformer_io.output_kinds import FIGURE_KIND

GREEN = (22, 160, 60)
RED = (215, 35, 35)
GRAY = (190, 190, 190)
CROP_SIZE = (160, 80)
"""The height and width of a crop in a tile, in pixels."""
_BORDER_WIDTH = 4
_GAP = 6
_CAPTION_HEIGHT = 18


class Tile(NamedTuple):
    """One image of a contact sheet, and its caption."""

    pixels: np.ndarray
    """uint8 [H, W, 3], RGB."""
    caption: str = ""


def create_crop_tile(image: ImageSource, caption: str = "", border_color: tuple[int, int, int] | None = None) -> Tile:
    """Create a tile of `image` resized to `CROP_SIZE`, with `caption` and an RGB `border_color`, white by default.

    An unreadable image gives a gray placeholder.
    """
    (crop,) = decode_shrunk([image], *CROP_SIZE)
    pixels = np.full((*CROP_SIZE, 3), GRAY, np.uint8) if isinstance(crop, InputError) else resize(crop, *CROP_SIZE)
    bordered = np.full(
        (CROP_SIZE[0] + 2 * _BORDER_WIDTH, CROP_SIZE[1] + 2 * _BORDER_WIDTH, 3), border_color or 255, np.uint8
    )
    bordered[_BORDER_WIDTH:-_BORDER_WIDTH, _BORDER_WIDTH:-_BORDER_WIDTH] = pixels
    return Tile(bordered, caption)


def render_tile_grid(rows: Sequence[Sequence[Tile]]) -> Image.Image:
    """Render `rows` of tiles to an RGB image on white. Each caption is below its tile, clipped to the tile's width."""
    heights = [max(tile.pixels.shape[0] for tile in row) + _CAPTION_HEIGHT + _GAP for row in rows]
    width = max(sum(tile.pixels.shape[1] + _GAP for tile in row) for row in rows)
    sheet = Image.new("RGB", (width + _GAP, sum(heights) + _GAP), "white")
    font = ImageFont.load_default(size=12)
    top = _GAP
    for row, height in zip(rows, heights, strict=True):
        left = _GAP
        for pixels, caption in row:
            label = Image.new("RGB", (pixels.shape[1], _CAPTION_HEIGHT), "white")
            ImageDraw.Draw(label).text((0, 2), caption, fill="black", font=font)
            sheet.paste(Image.fromarray(pixels), (left, top))
            sheet.paste(label, (left, top + pixels.shape[0]))
            left += pixels.shape[1] + _GAP
        top += height
    return sheet


def write_figure_image(image: Image.Image, path: Path, file: BinaryIO) -> None:
    """Write `image` to `file`, as PNG if `path` ends in .png and as JPEG otherwise.

    The file gets the signature of `FIGURE_KIND` as a comment, which identifies it as an output of this package.
    """
    if path.suffix.lower() == ".png":
        text = PngImagePlugin.PngInfo()
        text.add_text("Comment", FIGURE_KIND.signature)
        image.save(file, "PNG", compress_level=1, pnginfo=text)
    else:
        image.save(file, "JPEG", quality=92, comment=FIGURE_KIND.signature)
