"""Time steps fed from the cache beside steps fed from the device, and train on 300,000 crops.

    python benchmarks/streaming.py --data Market-1501 --library library.oil

The large set is the data's own crops, symlinked repeatedly under new identities. Its cache, of about 7 GiB for
Market-1501's, goes in the temporary directory. The reported memory is private memory: it excludes the cache's
mapped pages, which the system can reclaim.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil

import oil
from fcformer.data.training_set import TrainingSet
from fcformer.recipes import load_recipe
from fcformer.training.distributed import DistributedContext
from fcformer.training.trainer import Trainer
from fcformer_io.console import PATH, library_option
from fcformer_io.reid import find_data
from fcformer_io.torch.devices import pick_device, synchronize
from oil.library import resolve_library_path

REPEATS = 5


def compare(dataset, library, recipe, overrides, steps):
    context = DistributedContext(pick_device())
    trainers = {}
    for name, streaming in (("resident", "false"), ("streaming", "true")):
        settings = load_recipe(recipe, [*overrides, "pretrained=false", f"streaming={streaming}"])
        trainers[name] = Trainer(TrainingSet.load([dataset], settings, context.device), library, settings, context)
        trainers[name].time_first_steps()
    times = {name: [] for name in trainers}
    for _, (name, trainer) in itertools.product(range(REPEATS), trainers.items()):
        start = time.perf_counter()
        for _ in range(steps):
            trainer.step()
        synchronize(context.device)
        times[name].append(1000 * (time.perf_counter() - start) / steps)
    resident, streaming = map(statistics.median, times.values())
    print(f"Resident {resident:.1f} ms a step, streaming {streaming:.1f}: {resident / streaming:.0%} of the speed")


def link_crops(split, count, directory):
    for number, row in zip(range(count), itertools.cycle(range(len(split)))):
        identity_directory = directory / "train" / f"{number // len(split)}-{split.ids[row]}"
        identity_directory.mkdir(parents=True, exist_ok=True)
        (identity_directory / f"{row}{split.paths[row].suffix}").symlink_to(split.paths[row].resolve())
    return directory


def train_measured(title, arguments):
    start = time.perf_counter()
    peak = 0
    with psutil.Popen([sys.executable, "-m", "fcformer", "train", *arguments], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.1)
    if process.returncode:
        sys.exit(f"Failed: {arguments}")
    print(f"{title}: {time.perf_counter() - start:.0f} s, {peak / 2**30:.2f} GiB", flush=True)


@click.command(help=__doc__)
@click.option("--data", type=PATH)
@library_option
@click.option("--recipe", default="default")
@click.option("--set", "overrides", multiple=True)
@click.option("--steps", default=30, help="Steps in each timing, and in each run on the large set.")
@click.option("--crops", default=300_000, help="Crops in the large set; 0 skips it.")
def main(data, library, recipe, overrides, steps, crops):
    dataset = find_data(data)
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["FCFORMER_CACHE"] = temporary_directory
        compare(dataset, oil.Library.open(library), recipe, overrides, steps)
        if crops:
            large = link_crops(dataset.train, crops, Path(temporary_directory, "large"))
            settings = [f"--set={setting}" for setting in (*overrides, "pretrained=false", f"most_steps={steps}")]
            arguments = [
                "--data",
                large,
                "--library",
                resolve_library_path(library),
                "--recipe",
                recipe,
                "-o",
                Path(temporary_directory, "run"),
                *settings,
            ]
            for title in ("making the cache", "with the cache"):
                train_measured(f"{steps} steps on {crops:,} crops, {title}", [*arguments, "--force", "--no-report"])


if __name__ == "__main__":
    main()
