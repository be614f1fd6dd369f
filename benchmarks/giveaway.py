"""How well a small classifier tells a patch inside a paste from the same patch of the bare crop. 50% is chance.

    python benchmarks/giveaway.py Market-1501/bounding_box_train

It learns from the library's training share, and is scored on the held-out share and other crops. A patch's mean colour
is taken off, which leaves its grain: blur, noise and compression. What a surface is made of still shows, so chance is
out of reach. Bystanders come from the same cameras, and show what is left when only content and resampling differ.
"""

import click
import cv2
import numpy as np
import torch
from torch import nn

import oia
import oil
from fcformer import list_images
from fcformer_io.console import PATH, SIZE, library_option
from fcformer_io.images import read_rgb, resize

SIDE = 8
CROPS = 1500
PATCHES_IN_CROP = 6
STEPS = 800
ROWS = {
    "Objects and surfaces, realism=False": {"bystanders": 0, "realism": False},
    "Objects and surfaces": {"bystanders": 0},
    "Bystanders": {"classes": "bystander"},
    "The default mix": {},
}


def patches(occlude, crops, rng):
    """float32 [2n, 3, SIDE, SIDE], pasted and then bare, and their labels."""
    pasted, masks = occlude.pair(crops)
    inside = []
    bare = []
    for before, after, mask in zip(crops, pasted, masks[:, 0].numpy(), strict=True):
        is_whole = cv2.erode(mask, np.ones((SIDE, SIDE), np.uint8), anchor=(0, 0))[: 1 - SIDE, : 1 - SIDE] > 0.99
        for top, left in rng.permutation(np.argwhere(is_whole))[:PATCHES_IN_CROP]:
            inside.append(after[top : top + SIDE, left : left + SIDE])
            bare.append(before[top : top + SIDE, left : left + SIDE])
    pixels = torch.from_numpy(np.stack(inside + bare)).permute(0, 3, 1, 2).float()
    labels = (torch.arange(len(pixels)) < len(inside)).float()
    return (pixels - pixels.mean((2, 3), keepdim=True)).asinh(), labels


def accuracy(training, test):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 24, 3), nn.ReLU(), nn.Conv2d(24, 24, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(24, 1), nn.Flatten(0))
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS)
    for rows in torch.randint(len(training[0]), (STEPS, 128)):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(training[0][rows]), training[1][rows]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return ((model(test[0]) > 0) == test[1]).float().mean().item()


@click.command(help=__doc__)
@click.argument("folder", type=PATH)
@library_option
@click.option("--size", type=SIZE, default="128x64", show_default=True, help="The crops' height and width.")
@click.option("--noise", default=0.0, help="Add a sensor's noise to the crops, of this many grey levels.")
def main(folder, library, size, noise):
    rng = np.random.default_rng(0)
    paths = rng.permutation(list_images(folder))[: 2 * CROPS]
    crops = np.stack([resize(read_rgb(path), *size) for path in paths])
    if noise:
        crops = np.rint(crops + noise * rng.standard_normal(crops.shape, np.float32)).clip(0, 255).astype(np.uint8)
    halves = np.array_split(crops, 2)
    library = oil.Library.open(library)
    for title, options in ROWS.items():
        training, test = (
            patches(oia.Occlude(library, seed=0, held_out=held_out, **options), half, rng)
            for held_out, half in zip((False, True), halves, strict=True)
        )
        print(f"{accuracy(training, test):.1%}  {title}", flush=True)


if __name__ == "__main__":
    main()
