"""The contact sheet of a library."""

from collections import defaultdict
from itertools import batched

import numpy as np
from PIL import Image, ImageOps

from fcformer_io.contact_sheets import Tile, render_tile_grid
from oil.library import Cutout, Library

_TILE_SIDE = 112
_COLUMN_COUNT = 14
_CHECKER_SIDE = 8


def contact_sheet(library: Library, per_class: int = _COLUMN_COUNT) -> Image.Image:
    """Render up to `per_class` cut-outs of each class of `library`, evenly spaced by quality rank, as an RGB image."""
    indices_by_class = defaultdict(list)
    for index, entry in enumerate(library.entries):
        indices_by_class[entry.category].append(index)
    tiles = [
        _render_tile(library[indices[position]])
        for indices in indices_by_class.values()
        for position in np.linspace(0, len(indices) - 1, min(per_class, len(indices))).round().astype(int)
    ]
    return render_tile_grid(list(batched(tiles, _COLUMN_COUNT)))


def _render_tile(cutout: Cutout) -> Tile:
    """Render `cutout` on a checkerboard, captioned with its class, its quality and * if it is held out."""
    squares = (np.indices((_TILE_SIDE, _TILE_SIDE)) // _CHECKER_SIDE).sum(axis=0) % 2
    tile = Image.fromarray((150 + 25 * squares).astype(np.uint8)).convert("RGB")
    # The transparent margin prevents a one-pixel-wide cut-out from being resized to zero width.
    thumbnail = ImageOps.contain(ImageOps.expand(Image.fromarray(cutout.rgba), 3), tile.size)
    tile.paste(thumbnail, ((_TILE_SIDE - thumbnail.width) // 2, (_TILE_SIDE - thumbnail.height) // 2), thumbnail)
    return Tile(np.asarray(tile), f"{cutout.category} {cutout.quality:.2f}{' *' if cutout.held_out else ''}")
