"""Time one training step and its pasting, and measure the memory that its tensors take at their peak.

    python benchmarks/step.py --set speed.checkpointing=true

It starts from random weights, which cost the same and need no download.
"""

import itertools
import statistics
import time
from functools import partial

import click
import numpy as np
import torch
from torch.utils.benchmark import Timer

import oia
import oil
from fcformer.data.augment import AugmentParams
from fcformer.data.loader import BASELINES
from fcformer.data.training_set import TrainingSet
from fcformer.models.blocks import set_fused_attention
from fcformer.recipes import load_recipe
from fcformer.training.distributed import DistributedContext
from fcformer.training.execution import estimate_step_memory
from fcformer.training.trainer import Trainer
from fcformer_io.console import PATH, library_option
from fcformer_io.reid import find_data
from fcformer_io.torch.devices import describe_device, pick_device, synchronize


def measure_peak_bytes(trainer, resident):
    """Return the allocator's reserved peak on a GPU; on a CPU, `resident` bytes, the weights and one step's peak."""
    if trainer.context.device.type == "cuda":
        return torch.cuda.max_memory_reserved()
    trainer.model.zero_grad()
    set_fused_attention(trainer.model, True)  # as on a GPU, which is what the figure is for
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        trainer.step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    weights_and_moments = 3 * sum(parameter.nbytes for parameter in trainer.model.parameters())
    return resident + weights_and_moments + max(itertools.accumulate(event.nbytes() for event in events))


@click.command(help=__doc__)
@click.option("--data", type=PATH)
@library_option
@click.option("--recipe", default="default")
@click.option("--set", "overrides", multiple=True)
@click.option("--steps", default=5)
def main(data, library, recipe, overrides, steps):
    settings = load_recipe(recipe, [*overrides, "model.pretrained=false"])
    dataset = find_data(data)
    occluders = oil.Library.open(library)
    device = pick_device()
    crops = TrainingSet.load([dataset], settings, device)
    trainer = Trainer(
        crops, occluders if settings.occluder == "library" else None, settings, DistributedContext(device)
    )
    trainer.time_first_steps()
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        trainer.step()
        synchronize(device)
        times.append(time.perf_counter() - start)

    choices = trainer.loader.planner.plan_epoch(0)
    rows = np.hstack([choices[..., 0], choices[..., AugmentParams._fields.index("bystander_image")]])
    batch = torch.from_numpy(choices[0]).to(device)
    rows = rows if settings.occluder == "library" else choices[..., 0]
    views = partial(
        trainer.loader._make_views,
        next(crops.crops.iter_batches(rows)),
        batch,
        *((0, choices[0, :, 1].tolist()) if settings.occluder in BASELINES else ()),
    )
    occlude = oia.Occlude(occluders, p=1)
    images = torch.rand(2 * len(batch), 3, *settings.model.image_size, device=device)
    for name, work in {"Its augmentation": views, f"Occlude on {len(images)} images": partial(occlude, images)}.items():
        seconds = Timer("work()", globals={"work": work}, num_threads=torch.get_num_threads()).timeit(20).mean
        print(f"{name}: {1000 * seconds:.2f} ms, {seconds / statistics.median(times):.1%} of a step")

    height, width = settings.model.image_size
    resident = len(dataset.train) * height * width * 3 + occluders.pixels.nbytes
    estimate = resident + estimate_step_memory(trainer.model, settings.batch.size, trainer.execution.precision)
    print(f"{settings.model.backbone} on {describe_device(device)}; {trainer.execution}")
    print(f"{1000 * statistics.median(times):,.1f} ms a step of {settings.batch.size} pairs")
    print(f"{measure_peak_bytes(trainer, resident) / 2**30:.2f} GiB at the peak, {resident / 2**30:.2f} of it data")
    print(f"{estimate / 2**30:.2f} GiB is the estimate that decides whether to recompute activations")


if __name__ == "__main__":
    main()
