"""Time a training step beside TransReID, in one run.

    python benchmarks/peers.py --transreid CHECKOUT

CHECKOUT is your own copy of github.com/damo-cv/TransReID, which needs `pip install yacs`.
"""

import collections.abc
import contextlib
import io
import statistics
import sys
import time
import types
from functools import partial
from unittest import mock

import click
import torch

import oil
from fcformer.data.training_set import TrainingSet
from fcformer.recipes import load_recipe
from fcformer.training.distributed import DistributedContext
from fcformer.training.trainer import Trainer
from fcformer_io.console import PATH, library_option
from fcformer_io.reid import find_data
from fcformer_io.torch.devices import pick_device, synchronize


def compare(job, unit, repeats, scale=1, clock=time.perf_counter, **sides):
    """Print the median time by `clock` of each function in `sides`, interleaved, after one warm-up call each."""
    times = {name: [] for name in sides}
    for _ in range(repeats + 1):
        for name, side in sides.items():
            start = clock()
            side()
            times[name].append(clock() - start)
    medians = {name: statistics.median(durations[1:]) for name, durations in times.items()}
    print(f"{job}: " + "; ".join(f"{name} {seconds * scale:.4g} {unit}" for name, seconds in medians.items()))


def create_transreid_model(checkout):
    """Return TransReID's ViT-B for Market-1501, with random weights, and its configuration."""
    sys.path.insert(0, str(checkout))
    sys.modules["torch._six"] = types.SimpleNamespace(container_abcs=collections.abc)  # gone from PyTorch 2
    from config import cfg
    from model import make_model

    cfg.merge_from_file(checkout / "configs/Market/vit_transreid.yml")
    cfg.MODEL.PRETRAIN_CHOICE = "none"
    with contextlib.redirect_stdout(io.StringIO()):
        return make_model(cfg, num_class=751, camera_num=6, view_num=1), cfg


def create_transreid_step(checkout, device):
    """Return TransReID's training step on 128 images, without loading or augmentation. It autocasts only on CUDA."""
    model, cfg = create_transreid_model(checkout)
    from loss import make_loss
    from solver import make_optimizer

    is_cuda = device.type == "cuda"
    labels = torch.arange(128, device=device) // 4
    # TransReID moves an unused center loss to the GPU.
    with contextlib.redirect_stdout(io.StringIO()), mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor):
        loss, center_loss = make_loss(cfg, num_classes=751)
        optimizer, _ = make_optimizer(cfg, model.to(device), center_loss)
    images = torch.randn(128, 3, 256, 128, device=device)
    scaler = torch.amp.GradScaler(enabled=is_cuda)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=is_cuda):
            total = loss(*model(images, labels, cam_label=labels % 6), labels, labels % 6)
        scaler.scale(total).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def compare_steps(device, **steps):
    """Print the median time of each of `steps`. On a GPU, ten are timed together, so that the host runs ahead."""
    count, repeats = (10, 5) if device.type == "cuda" else (1, 1)

    def run_steps(step):
        for _ in range(count):
            step()
        synchronize(device)

    compare(
        "A step of 128 images",
        "ms",
        repeats,
        1000 / count,
        **{name: partial(run_steps, step) for name, step in steps.items()},
    )


@click.command(help=__doc__)
@click.option("--transreid", type=PATH, required=True)
@click.option("--data", type=PATH)
@library_option
def main(transreid, data, library):
    context = DistributedContext(pick_device())
    steps = {}
    variants = [("default",), ("fast",), *([("default", "compile=whole")] if context.device.type == "cuda" else [])]
    crops = TrainingSet.load([find_data(data)], load_recipe(), context.device)
    for name, *overrides in variants:
        recipe = load_recipe(name, [*overrides, "pretrained=false"])
        trainer = Trainer(crops, oil.Library.open(library), recipe, context)
        steps[f"{name} ({trainer.execution})"] = trainer.step
    compare_steps(context.device, TransReID=create_transreid_step(transreid, context.device), **steps)


if __name__ == "__main__":
    main()
