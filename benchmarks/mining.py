"""Time mining beside a plain loop over torchvision's Mask R-CNN with its default settings.

python benchmarks/mining.py DIRECTORY --weights maskrcnn_resnet50_fpn.pth
"""

import tempfile
import time
from pathlib import Path

import click
import torch
from torchvision.io import decode_image
from torchvision.models.detection import maskrcnn_resnet50_fpn

import oil
from fcformer_io.console import PATH
from fcformer_io.reid.reader import find_training_images
from fcformer_io.torch.devices import pick_device


@click.command(help=__doc__)
@click.argument("directory", type=PATH)
@click.option("--weights", type=PATH, required=True)
@click.option("--count", default=40)
def main(directory, weights, count):
    device = pick_device()
    start = time.perf_counter()
    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None).eval().to(device)
    model.load_state_dict(torch.load(weights))
    with torch.inference_mode():
        for crop in find_training_images(directory)[0][:count]:
            model([decode_image(crop.file, "RGB").to(device) / 255])[0]["masks"].cpu()
    baseline_seconds = time.perf_counter() - start
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as temporary_directory:
        mining = oil.Mining(weights=weights, limit=count)
        oil.build(
            output=Path(temporary_directory, "a.oil"),
            mine=directory,
            mining=mining,
            cache=temporary_directory,
            keep_all=True,
        )
    build_seconds = time.perf_counter() - start
    print(
        f"Per image: plain loop {baseline_seconds / count:.2f} s; whole build {build_seconds / count:.2f} s; "
        f"{baseline_seconds / build_seconds:.1f}x"
    )


if __name__ == "__main__":
    main()
