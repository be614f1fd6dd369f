"""A figure of queries with their top-ranked gallery crops, marked as right or wrong (Fig. 13)."""

import numpy as np
from PIL import Image

from fcformer.figures.context import FigureContext
from fcformer.metrics.matching import Matching
from fcformer_io.contact_sheets import GREEN, RED, create_crop_tile, render_tile_grid

QUERY_COUNT = 4
RESULT_COUNT = 10


def draw_ranking(context: FigureContext) -> Image.Image:
    """Render sampled queries, each followed by its 10 nearest gallery crops, marked right or wrong.

    Each query has two rows, without and with an occluder. Gallery crops that scoring excludes are omitted.
    """
    query = context.sample_queries(QUERY_COUNT, "ranking")
    gallery = context.data.load_test_splits()[1]
    views = context.create_views(query, "ranking")
    matching = Matching(query, gallery)
    positive_mask = matching.get_positive_mask(slice(None))
    is_ranked = positive_mask | matching.get_negative_mask(slice(None))
    rows = []
    for index in range(len(query)):
        for name, pixels in (("query", views.holistic[index]), ("occluded", views.occluded[index])):
            similarities = context.gallery.features @ context.model.embed(pixels)[0]
            order = np.argsort(-similarities, kind="stable")
            tiles = [create_crop_tile(pixels, name)]
            for hit in order[is_ranked[index, order]][:RESULT_COUNT].tolist():
                label, color = ("right", GREEN) if positive_mask[index, hit] else ("wrong", RED)
                tiles.append(create_crop_tile(gallery.paths[hit], f"{label} {similarities[hit]:.2f}", color))
            rows.append(tiles)
    return render_tile_grid(rows)
