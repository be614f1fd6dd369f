"""A t-SNE plot of holistic, occluded and completed features (Fig. 12)."""

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image

from fcformer.figures.context import FigureContext
from fcformer_io.plots import create_subplots, render_to_image

IDENTITY_COUNT = 10
CROPS_PER_IDENTITY = 10
_MARKERS = {"holistic": "o", "occluded": "x", "completed": "^"}


@torch.no_grad()
def draw_tsne(context: FigureContext) -> Image.Image:
    """Render a t-SNE plot of the features of up to 10 gallery identities, colored by identity.

    Markers distinguish unoccluded crops, occluded crops and, if the model has a completion decoder, the features that
    it predicts from the occluded ones.
    """
    from sklearn.manifold import TSNE

    gallery = context.data.load_test_splits()[1]
    network = context.fcformer
    ids, counts = np.unique(gallery.ids, return_counts=True)
    # Skip identities with very many crops: in Market-1501, one such label holds all the distractors.
    typical_ids = ids[(counts >= min(CROPS_PER_IDENTITY, np.median(counts))) & (counts <= 10 * np.median(counts))]
    typical_crops = gallery.take(np.flatnonzero(np.isin(gallery.ids, typical_ids)))
    identities = context.sample_crops(typical_crops, min(IDENTITY_COUNT, len(typical_ids)), "scatter").ids
    crops = [
        context.sample_crops(gallery.take(np.flatnonzero(gallery.ids == identity)), CROPS_PER_IDENTITY, "scatter")
        for identity in identities
    ]
    views = context.create_views(sum(crops[1:], crops[0]), "scatter")
    tokens = {"holistic": context.encode_images(views.holistic), "occluded": context.encode_images(views.occluded)}
    if network.decoder:
        tokens["completed"] = network.complete(tokens["occluded"])
    parts = torch.cat([network.get_head(branch)(branch_tokens).normalised for branch, branch_tokens in tokens.items()])
    features = torch.nn.functional.normalize(parts, dim=-1).flatten(1).cpu().numpy()
    tsne = TSNE(perplexity=min(30, (len(features) - 1) / 3), init="random", random_state=context.seed)
    points = tsne.fit_transform(features)

    figure, (chart,) = create_subplots([8], 7)
    colors = colormaps["tab10"](np.arange(len(crops)).repeat(list(map(len, crops))))
    for branch, branch_points in zip(tokens, np.split(points, len(tokens)), strict=True):
        chart.scatter(branch_points[:, 0], branch_points[:, 1], c=colors, marker=_MARKERS[branch], s=28, alpha=0.8)
        chart.scatter([], [], c="black", marker=_MARKERS[branch], label=branch)
    chart.set(title=f"t-SNE of the features of {len(identities)} test identities, one color each", xticks=[], yticks=[])
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return render_to_image(figure)
