"""A figure of each part's identity probability, before and after completion (Fig. 14)."""

import torch
from PIL import Image
from torch import Tensor

from fcformer.figures.context import FigureContext
from fcformer_io.plots import create_subplots, plot_paired_bars, render_to_image

CROP_COUNT = 4


@torch.no_grad()
def draw_parts(context: FigureContext) -> Image.Image:
    """Render 4 occluded crops, each beside a bar chart of the identity probability from each horizontal stripe.

    The bars compare the stripe's features before and after FCFormer's decoder completes them. The identity is the one
    that the model predicts for the unoccluded crop, so no label is needed.
    """
    network = context.fcformer
    views = context.create_views(context.sample_crops(context.classifier_split, CROP_COUNT, "parts"), "parts")

    def compute_probabilities(branch: str, tokens: Tensor) -> Tensor:
        return network.get_head(branch).classifier(network.get_head(branch)(tokens).normalised).softmax(dim=-1)

    identities = compute_probabilities("holistic", context.encode_images(views.holistic)).mean(dim=1).argmax(dim=1)
    tokens = context.encode_images(views.occluded)
    series = {
        "before completion": compute_probabilities("occluded", tokens),
        "after": compute_probabilities("completed", network.complete(tokens)),
    }
    figure, charts = create_subplots([1.1, 2.6] * len(identities), 3.1)
    for index, (image_axes, chart) in enumerate(zip(charts[::2], charts[1::2], strict=True)):
        image_axes.imshow(views.occluded[index], aspect="auto")
        image_axes.set_axis_off()
        stripes = torch.from_numpy(views.masks[index]).flatten().tensor_split(network.spec.settings.parts)
        bars = {name: probabilities[index, :, identities[index]].tolist() for name, probabilities in series.items()}
        plot_paired_bars(chart, [f"{stripe.mean():.0%}" for stripe in stripes], bars)
        chart.set(xlim=(0, 1), xlabel="Probability")
    figure.suptitle("Each stripe's identity probability, labeled with its occlusion ratio")
    figure.legend(*charts[1].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return render_to_image(figure)
