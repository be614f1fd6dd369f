"""Grad-CAM in the completion decoder (Fig. 15; Selvaraju et al., 2017)."""

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor
from torch.nn import functional

from fcformer.figures.context import FigureContext
from fcformer.models.fcformer import FCFormer
from fcformer_io.contact_sheets import create_crop_tile, render_tile_grid

CROP_COUNT = 10


def draw_attention(context: FigureContext) -> Image.Image:
    """Render 10 sampled queries, without and with an occluder, each above a Grad-CAM heatmap.

    The heatmap shows the patches from which FCFormer's decoder predicts the unoccluded crop's features.
    """
    crops = context.sample_crops(context.data.load_test_splits()[0], CROP_COUNT, "attention")
    views = context.create_views(crops, "attention")
    network = context.fcformer
    rows = []
    with torch.no_grad():
        target = network.get_head("holistic")(context.encode_images(views.holistic)).normalised
    for name, pixels in (("whole", views.holistic), ("occluded", views.occluded)):
        patch_heatmaps = compute_grad_cam(network, context.encode_images(pixels), target)
        heatmaps = functional.interpolate(patch_heatmaps[:, None], pixels.shape[1:3], mode="bicubic")[:, 0]
        colors = np.asarray(colormaps["turbo"](heatmaps.clamp(0, 1).cpu().numpy()))[..., :3]
        overlaid = (0.5 * pixels + 0.5 * 255 * colors).astype(np.uint8)
        rows += [
            [create_crop_tile(crop, name) for crop in pixels],
            [create_crop_tile(crop, "Grad-CAM") for crop in overlaid],
        ]
    return render_tile_grid(rows)


def compute_grad_cam(network: FCFormer, tokens: Tensor, target: Tensor) -> Tensor:
    """Compute Grad-CAM heatmaps of the patches from which FCFormer's completion decoder predicts `target`.

    The score is the cosine similarity of the predicted part features with `target`. Its gradient is taken at the
    decoder's input, since the decoder mixes tokens and they lose their spatial meaning.

    Args:
        tokens: The trunk's output, [B, T, C].
        target: Part features, [B, M, C].

    Returns:
        float32 [B, rows, columns] in [0, 1], each map scaled by its maximum.
    """
    assert network.decoder is not None
    prefix_count = network.trunk.prefix
    with torch.enable_grad():
        tokens = tokens.clone().requires_grad_()
        completed = network.get_head("completed")(network.decoder(tokens)).normalised
        (gradient,) = torch.autograd.grad(functional.cosine_similarity(completed, target, dim=-1).sum(), tokens)
    # The mean token dominates each token's norm, and would add a constant offset to the whole map.
    patches = tokens.detach()[:, prefix_count:]
    patches = patches - patches.mean(dim=1, keepdim=True)
    heatmaps = (gradient[:, prefix_count:].mean(dim=1, keepdim=True) * patches).sum(dim=-1).relu()
    return (heatmaps / heatmaps.amax(dim=1, keepdim=True).clamp(min=1e-20)).unflatten(1, network.trunk.grid)
