"""Compare the time and peak memory of scoring and re-ranking with TransReID's.

    python benchmarks/scoring.py --transreid CHECKOUT [--device cuda]

CHECKOUT is a clone of github.com/damo-cv/TransReID. The features are noise around one center per identity, at the sizes
of real datasets. Each implementation runs in its own process, whose peak memory includes its imports and the features.
"""

import multiprocessing
import resource
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import click
import numpy as np
import psutil

from fcformer.metrics.cmc import Labelled, score, score_blocks
from fcformer.metrics.matching import Matching
from fcformer.metrics.reranking import Reranking
from fcformer.metrics.similarity import compute_row_norms, create_similarity_backend, iter_row_slices
from fcformer_io.console import PATH

# Numbers of queries, gallery crops, identities and cameras.
SIZES = {"market": (3368, 15913, 750, 6), "occluded-duke": (2210, 17661, 1110, 8), "msmt17": (11659, 82161, 3060, 15)}
NOISE = {"good": 2.5, "weak": 10}  # at 768 dimensions: an mAP near 70, and near chance
JOBS = {"cmc": ("market", "occluded-duke"), "rerank": ("occluded-duke", "msmt17")}
TRANSREID_BYTES_PER_PAIR = 24


def generate_splits(size, model, width):
    """Yield the queries and then the gallery, at the dataset size `size` and the noise level of `model`."""
    *counts, identity_count, camera_count = SIZES[size]
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((identity_count, width), np.float32) / (NOISE[model] * (width / 768) ** 0.25)
    for count in counts:
        ids = rng.integers(identity_count, size=count)
        features = rng.standard_normal((count, width), np.float32)
        for feature, identity in zip(features, ids, strict=True):
            feature += centers[identity]
        features /= compute_row_norms(features)[:, None]
        yield Labelled(features, ids, rng.integers(camera_count, size=count))


def prepare_fcformer(task, query, gallery, device):
    """Return a function that runs `task` ("features", "distances" or "rerank") with this package and returns mAP."""
    if task == "distances":
        distances = 2 - 2 * query.features @ gallery.features.T
        query_slices = list(iter_row_slices(*distances.shape))

        def score_distances():
            blocks = ((rows, -distances[rows]) for rows in query_slices)
            return score_blocks(blocks, Matching(query, gallery))["mAP"]

        return score_distances
    create_similarity_backend(device)  # imports torch, if needed, outside the timed call
    return lambda: score(query, gallery, rerank=Reranking() if task == "rerank" else None, device=device)["mAP"]


def prepare_transreid(task, query, gallery, device):
    import torch
    from utils.metrics import euclidean_distance, eval_func, re_ranking

    warnings.filterwarnings("ignore", "This overload of addmm_")

    def compute_distances():
        tensors = [torch.from_numpy(split.features).to(device) for split in (query, gallery)]
        return re_ranking(*tensors, 20, 6, 0.3) if task == "rerank" else euclidean_distance(*tensors)

    def compute_map(distances):
        return 100 * eval_func(distances, query.ids, gallery.ids, query.cameras, gallery.cameras)[1]

    if task == "distances":
        distances = compute_distances()
        return lambda: compute_map(distances)
    return lambda: compute_map(compute_distances())


def time_implementation(prepare, task, case, device):
    """Return the median seconds, peak host GiB and mAP of the function that `prepare` builds for `task`.

    A warm-up on 200 crops comes first. Re-ranking is timed once, and other tasks five times.
    """
    query, gallery = generate_splits(*case)
    sample = [Labelled(*(field[:200] for field in split[:3])) for split in (query, gallery)]
    prepare(task, *sample, device)()
    function = prepare(task, query, gallery, device)
    times = []
    for _ in range(1 if task == "rerank" else 5):
        start_time = time.perf_counter()
        mean_average_precision = function()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times), get_peak_memory_gib(), mean_average_precision


def get_peak_memory_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(function, *arguments).result()


def compare(task, case, device):
    size, model, width = case
    title = "Re-ranking" if task == "rerank" else f"CMC and mAP from {task}"
    print(f"{title}: {size}, a {model} model, {width:,} dimensions, {device}", flush=True)
    required_bytes = TRANSREID_BYTES_PER_PAIR * sum(SIZES[size][:2]) ** 2
    seconds = []
    for name, prepare in (("transreid", prepare_transreid), ("fcformer", prepare_fcformer)):
        if prepare is prepare_transreid and task == "rerank" and required_bytes > psutil.virtual_memory().available:
            print(f"  transreid  not run: it would need about {required_bytes / 2**30:.0f} GiB")
            continue
        elapsed, peak, mean_average_precision = run_in_subprocess(time_implementation, prepare, task, case, device)
        seconds.append(elapsed)
        speed = f"  {seconds[0] / elapsed:.1f}x" if len(seconds) == 2 else ""
        print(f"  {name:9} {elapsed:8.3f} s {peak:6.2f} GiB  mAP {mean_average_precision:.3f}{speed}", flush=True)


@click.command(help=__doc__)
@click.option("--transreid", "checkout", type=PATH, required=True)
@click.option("--device", default="cpu", show_default=True, help="The device for both implementations.")
@click.option("--job", "jobs", type=click.Choice(JOBS), multiple=True, default=list(JOBS))
@click.option("--size", "sizes", type=click.Choice(SIZES), multiple=True, help="By default two for each job.")
@click.option("--model", "models", type=click.Choice(NOISE), multiple=True, default=list(NOISE))
@click.option("--width", default=768, show_default=True, help="The feature dimension.")
def main(checkout, device, jobs, sizes, models, width):
    sys.path.insert(0, str(checkout))
    for job in jobs:
        for case in ((size, model, width) for size in sizes or JOBS[job] for model in models):
            for task in ("features", "distances") if job == "cmc" else ("rerank",):
                compare(task, case, device)


if __name__ == "__main__":
    main()
