"""A figure of crops reconstructed from their tokens by an image decoder trained on the frozen model (Fig. 8)."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fcformer.figures.context import FigureContext
from fcformer_io.console import show_progress
from fcformer_io.contact_sheets import create_crop_tile, render_tile_grid

CROP_COUNT = 10
TRAINING_CROP_COUNT = 1024
TRAINING_STEPS = 400
BATCH_SIZE = 32
_WIDTH = 96
_PIXELS_PER_PATCH = 8


def draw_reconstructions(context: FigureContext) -> Image.Image:
    """Render 10 queries reconstructed from their features, to show what FCFormer's feature completion restores.

    Each column is a query. The rows are the crop, the crop with an occluder, and the reconstructions of the latter
    without and with completion. A small image decoder is first trained for each of the last two rows.
    """
    query_crops = context.sample_crops(context.data.load_test_splits()[0], CROP_COUNT, "redrawn")
    query_views = context.create_views(query_crops, "redrawn")
    training_crops = context.sample_crops(context.classifier_split, TRAINING_CROP_COUNT, "painter")
    training_views = context.create_views(training_crops, "painter", held_out=False)
    rows = {"whole": query_views.holistic, "occluded": query_views.occluded}
    for name, complete in (("not completed", False), ("completed", True)):
        maps = extract_token_maps(context, training_views.occluded if complete else training_views.holistic, complete)
        decoder = train_image_decoder(maps, context.model.to_input(training_views.holistic), context.seed)
        with torch.no_grad():
            reconstructions = decoder(extract_token_maps(context, query_views.occluded, complete))
        rows[name] = (255 * reconstructions).permute(0, 2, 3, 1).cpu().numpy().astype(np.uint8)
    return render_tile_grid([[create_crop_tile(pixels, name) for pixels in row] for name, row in rows.items()])


@torch.no_grad()
def extract_token_maps(context: FigureContext, pixels: np.ndarray, complete: bool) -> Tensor:
    """Encode `pixels`, uint8 [N, H, W, 3], as layer-normalized feature maps, float32 [N, 2C, rows, columns].

    Each patch token is concatenated with the class token, or for a CNN with the mean token. If `complete`, the tokens
    first pass through FCFormer's decoder, which predicts those of the unoccluded crop.
    """
    network = context.fcformer
    prefix_count = network.trunk.prefix
    maps = []
    for start in range(0, len(pixels), BATCH_SIZE):
        tokens = context.encode_images(pixels[start : start + BATCH_SIZE])
        tokens = nn.functional.layer_norm(network.complete(tokens) if complete else tokens, tokens.shape[-1:])
        patches = tokens[:, prefix_count:]
        global_token = tokens[:, :1] if prefix_count else tokens.mean(dim=1, keepdim=True)
        maps.append(torch.cat([patches, global_token.expand_as(patches)], dim=-1).mT.unflatten(2, network.trunk.grid))
    return torch.cat(maps)


class _ImageDecoder(nn.Module):
    """A small CNN that reconstructs images from feature maps.

    The training `maps`, [N, 2C, rows, columns], set its input shape and the statistics that standardize its input.
    """

    def __init__(self, maps: Tensor) -> None:
        super().__init__()
        # Standardize the tokens: their mean across crops is much larger than the differences between crops.
        std, self._mean = torch.std_mean(maps, dim=0, correction=0)
        self._std = std.mean(dim=(1, 2), keepdim=True) + 1e-6
        self.position = nn.Parameter(torch.zeros(_WIDTH, *(2 * side for side in maps.shape[2:])))
        self.widen = nn.Sequential(nn.Conv2d(maps.shape[1], 4 * _WIDTH, 1), nn.PixelShuffle(2))
        self.draw = nn.Sequential(
            *(nn.GELU(), nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1), nn.GELU(), nn.Conv2d(_WIDTH, 3 * 16, 3, padding=1)),
            *(nn.PixelShuffle(_PIXELS_PER_PATCH // 2), nn.Sigmoid()),
        )

    def forward(self, maps: Tensor) -> Tensor:
        """Decode `maps`, [N, 2C, rows, columns], to images [N, 3, 8 x rows, 8 x columns] in [0, 1]."""
        return self.draw(self.widen((maps - self._mean) / self._std) + 10 * self.position)


def train_image_decoder(maps: Tensor, images: Tensor, seed: int) -> nn.Module:
    """Train and return a small CNN that reconstructs `images`, [N, 3, H, W] in [0, 1], from their feature `maps`.

    `maps` is [N, 2C, rows, columns], and the output has 8 x 8 pixels per cell. `seed` sets the weights and batches.
    """
    size = [side * _PIXELS_PER_PATCH for side in maps.shape[2:]]
    targets = nn.functional.interpolate(images, size, mode="bilinear", antialias=True)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        batches = torch.randint(len(maps), (TRAINING_STEPS, BATCH_SIZE)).to(maps.device)
        decoder = _ImageDecoder(maps).to(maps.device)
    optimizer = torch.optim.AdamW(decoder.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=TRAINING_STEPS)
    with torch.enable_grad(), show_progress("Training an image decoder", TRAINING_STEPS) as advance:
        for batch in batches:
            optimizer.zero_grad()
            nn.functional.mse_loss(decoder(maps[batch]), targets[batch]).backward()
            optimizer.step()
            schedule.step()
            advance(1)
    return decoder
