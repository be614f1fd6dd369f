"""A figure of the gallery neighbors that recovery uses for each part of an occluded query."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fcformer.figures.context import FigureContext
from fcformer.metrics.matching import Matching
from fcformer.recipes.recovery import Recovery
from fcformer_io.contact_sheets import GRAY, GREEN, RED, Tile, create_crop_tile, render_tile_grid

QUERY_COUNT = 6
QUERIES_PER_ROW = 2
_BAR_HEIGHT = 15
_VISIBILITY_COLOR = (250, 200, 130)
_WEIGHT_COLOR = (150, 195, 240)


def draw_neighbors(context: FigureContext) -> Image.Image:
    """Render 6 occluded queries, each beside the gallery crops from which FRT's recovery rebuilds its features.

    Bars under a query show each body part's visibility. Bars under a gallery crop show its weight for each part, and
    its border whether it has the query's identity.
    """
    query = context.sample_queries(QUERY_COUNT, "neighbours")
    gallery = context.data.load_test_splits()[1]
    model = context.model
    pixels = context.create_views(query, "neighbours").occluded
    recoverer = model.recoverer
    descriptors = model.describe(pixels)
    gallery_crops = recoverer.to_device(context.gallery)
    query_crops = recoverer.to_device(descriptors)
    matching = Matching(query, gallery)
    negative_mask = matching.get_negative_mask(slice(0, len(query)))
    step = recoverer.recover(
        query_crops, gallery_crops, recoverer.find_shortlists(query_crops, gallery_crops, matching), Recovery()
    )
    groups = []
    for query_index, (rows, weights) in enumerate(
        zip(step.neighbor_indices.tolist(), step.weights.mT.tolist(), strict=True)
    ):
        visibilities = descriptors.visibilities[query_index].tolist()
        tiles = [
            _append_bars(
                create_crop_tile(pixels[query_index], "query"),
                visibilities,
                model.network.part_names,
                _VISIBILITY_COLOR,
            )
        ]
        for row, part_weights in zip(rows, weights, strict=True):
            caption, color = ("right", GREEN) if gallery.ids[row] == query.ids[query_index] else ("unknown", GRAY)
            if negative_mask[query_index, row]:
                caption, color = "wrong", RED
            tile = create_crop_tile(gallery.paths[row], caption, color)
            tiles.append(_append_bars(tile, part_weights, [f"{weight:.2f}" for weight in part_weights], _WEIGHT_COLOR))
        groups.append([*tiles, Tile(np.full((1, 16, 3), 255, np.uint8))])
    starts = range(0, len(groups), QUERIES_PER_ROW)
    return render_tile_grid(
        [[tile for group in groups[start : start + QUERIES_PER_ROW] for tile in group] for start in starts]
    )


def _append_bars(tile: Tile, values: list[float], labels: list[str], color: tuple[int, int, int]) -> Tile:
    """Return `tile` with one labeled horizontal bar below it for each of `values`, in [0, 1]."""
    width = tile.pixels.shape[1]
    bars = Image.new("RGB", (width, _BAR_HEIGHT * len(values)), (243, 243, 243))
    font = ImageFont.load_default(size=11)
    draw = ImageDraw.Draw(bars)
    for index, (value, label) in enumerate(zip(values, labels, strict=True)):
        bar_width = round(value * width)
        draw.rectangle((0, index * _BAR_HEIGHT + 1, bar_width, (index + 1) * _BAR_HEIGHT - 1), color)
        draw.text((3, index * _BAR_HEIGHT + 1), label, "black", font)
    return Tile(np.concatenate([tile.pixels, np.asarray(bars)]), tile.caption)
