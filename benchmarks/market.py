"""Train `default` and `fast` on Market-1501 from a cold start, and print each figure beside its target.

    python benchmarks/market.py --data Market-1501 --library library.oil --partial Partial-REID --transreid CHECKOUT

The targets are for an H100, where this should take under ten minutes. CHECKOUT is as for peers.py.
The most important figures come first. Each is added to `--results` immediately, so an interruption loses none.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import click
import torch
from peers import compare_steps, create_transreid_step

import fcformer
from fcformer.evaluation.evaluate import select_test_dataset
from fcformer.evaluation.evaluator import Evaluator
from fcformer.runs.record import open_run_library, read_metrics, read_run_record
from fcformer_io.console import PATH, library_option
from fcformer_io.torch.devices import describe_device, pick_device, release_memory
from oia.planning.placement import Placement
from oia.rendering.crop_paster import CropPaster
from oil.library import resolve_library_path


def train_cold(run, *arguments):
    """Train `run` with an empty compiler cache, and return the minutes. Pretrained weights may be cached."""
    start = time.perf_counter()
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(run.with_name(f"{run.name}-compiled"))}
    command = [sys.executable, "-m", "fcformer", "train", *arguments, "--no-report", "-o", run]
    subprocess.run(command, env=os.environ | caches, stdout=sys.stderr, check=True)
    return (time.perf_counter() - start) / 60


def read_step_ms(run):
    """Return the milliseconds per step in the median epoch of `run`, which excludes compilation."""
    lines = [{"seconds": 0, "step": 0}, *(line for line in read_metrics(run) if line["stage"] == 0)]
    return 1000 * statistics.median(
        (line["seconds"] - previous["seconds"]) / (line["step"] - previous["step"])
        for previous, line in pairwise(lines)
    )


def measure(run, partial):
    """Yield the name, the value and the target of each accuracy figure of `run`."""
    model = fcformer.load(run, precision="auto")
    evaluator = Evaluator(model, select_test_dataset(model, None))
    clean = model.score(evaluator.embed_query(), evaluator.embed_gallery())
    yield "rank-1", clean["rank1"], ">= 96"
    yield "mAP", clean["mAP"], ">= 90"
    if partial:
        real = fcformer.evaluate(run, partial, protocol="occluded-31-60")
        yield "Partial-REID 31-60, rank-1", real["rank1"], ">= 88"
    paster = CropPaster(open_run_library(run, None), Placement(rule="box", held_out=True))
    occluded_query = evaluator.embed_query(paster=paster)
    occluded = model.score(occluded_query, evaluator.embed_gallery())["mAP"]
    yield "mAP lost under the box rule", clean["mAP"] - occluded, "<= 3.5"
    if model.network.recovery:
        recovered = model.score(occluded_query, evaluator.embed_gallery(), fcformer.Recovery())["mAP"]
        yield "mAP regained by --recover", recovered - occluded, ">= 5"
    if getattr(model.network, "decoder", None):
        no_decoder = Evaluator(fcformer.load(run, precision="auto", feature="global+occluded"), evaluator.dataset)
        no_decoder_map = no_decoder.model.score(no_decoder.embed_query(paster=paster), no_decoder.embed_gallery())[
            "mAP"
        ]
        yield "mAP from the decoder, occluded", occluded - no_decoder_map, ">= 2"


def iter_figures(recipe, run, arguments, partial):
    yield "minutes from typing the command", train_cold(run, "--recipe", recipe, *arguments), "<= 3, to 95.0 / 88.2"
    yield "ms a step of 128 images", read_step_ms(run), "<= 22"
    yield from measure(run, partial)


@click.command(help=__doc__)
@click.option("--data", type=PATH, required=True)
@library_option
@click.option("--partial", type=PATH, help="Partial-REID.")
@click.option("--transreid", "checkout", type=PATH, help="A TransReID checkout, to time its step too.")
@click.option("--recipe", "recipes", multiple=True, default=["default", "fast"], show_default=True)
@click.option("--set", "overrides", multiple=True)
@click.option("-o", "--output", type=PATH, help="Keep the runs in this directory.")
@click.option("--results", type=PATH, default="market.jsonl", show_default=True, help="Add each figure to this file.")
def main(data, library, partial, checkout, recipes, overrides, output, results):
    device = pick_device()
    arguments = [
        "--data",
        data,
        "--library",
        resolve_library_path(library),
        *(f"--set={override}" for override in overrides),
    ]
    machine = {"device": describe_device(device), "torch": torch.__version__}
    with tempfile.TemporaryDirectory() as temporary_directory, results.open("a") as file:
        for recipe in recipes:
            run = Path(output or temporary_directory, Path(recipe).stem)
            print(f"{recipe} on {machine['device']}; torch {machine['torch']}", flush=True)
            for name, value, target in iter_figures(recipe, run, arguments, partial):
                print(f"  {name:<34}{value:8.1f}   target {target}", flush=True)
                settings = {"recipe": recipe, "set": overrides, "execution": read_run_record(run).execution}
                print(json.dumps({"figure": name, "value": value, **settings, **machine}), file=file, flush=True)
            release_memory()
    if checkout:
        compare_steps(device, TransReID=create_transreid_step(checkout, device))


if __name__ == "__main__":
    main()
