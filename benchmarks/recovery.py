"""Compare the time per query and peak memory of recovery with TransReID's re-ranking.

    python benchmarks/recovery.py --transreid CHECKOUT [--device cuda]

The features are synthetic, as in scoring.py, at FRT's size: 4 parts of 512 dimensions. The stages are untrained, which
does not affect their speed.
"""

import sys
import time
import types

import click
import numpy as np
from scoring import (
    SIZES,
    generate_splits,
    get_peak_memory_gib,
    prepare_transreid,
    run_in_subprocess,
    time_implementation,
)

from fcformer_io.console import PATH

PART_COUNT = 4


def time_recovery(size, width, method, device):
    """Return the milliseconds per query of each recovery step, and the peak host memory in GiB."""
    import torch

    from fcformer import Recovery
    from fcformer.inference.recoverer import Recoverer
    from fcformer.models.recovery.stages import RecoveryStages
    from fcformer.recipes import load_recipe
    from fcformer_io.torch.devices import synchronize

    device = torch.device(device)
    settings = load_recipe("frt", [f"method={method}"]).recovery
    stages = RecoveryStages(settings, PART_COUNT, width, 751).to(device).eval()
    recoverer = Recoverer(types.SimpleNamespace(recovery=stages), device)
    times = {}
    all_queries, gallery = (
        recoverer.to_device(split._replace(visibilities=np.ones((len(split.ids), PART_COUNT), np.float32)))
        for split in generate_splits(size, "good", PART_COUNT * width)
    )

    def time_call(name, function, *arguments):
        start = time.perf_counter()
        result = function(*arguments)
        synchronize(device)
        times[name] = 1000 * (time.perf_counter() - start) / len(arguments[0].features)
        return result

    for queries in (all_queries.take(slice(200)), all_queries):  # the first is a warm-up
        shortlists = time_call("first search", recoverer.find_shortlists, queries, gallery)
        shortlists = time_call("G", recoverer.match_graphs, queries, gallery, shortlists)
        step = time_call("T", recoverer.run_transformer, queries, gallery, shortlists, Recovery())
        time_call("last search", recoverer.find_shortlists, queries._replace(features=step.parts.flatten(1)), gallery)
    return times, get_peak_memory_gib()


@click.command(help=__doc__)
@click.option("--transreid", "checkout", type=PATH, required=True)
@click.option("--device", default="cpu", show_default=True)
@click.option("--width", default=512, show_default=True, help="The dimension of a part.")
def main(checkout, device, width):
    sys.path.insert(0, str(checkout))
    seconds, peak, _ = run_in_subprocess(
        time_implementation, prepare_transreid, "rerank", ("occluded-duke", "good", PART_COUNT * width), device
    )
    baseline_ms = 1000 * seconds / SIZES["occluded-duke"][0]
    print(f"TransReID's re-ranking, occluded-duke: {baseline_ms:.2f} ms a query, {peak:.2f} GiB", flush=True)
    for size, method in (("occluded-duke", "mixing"), ("occluded-duke", "paper"), ("msmt17", "mixing")):
        times, peak = run_in_subprocess(time_recovery, size, width, method, device)
        times |= {"G and T": times["G"] + times["T"], "all": sum(times.values())}
        print(f"Recovery by {method}, {size}: {peak:.2f} GiB")
        for name, ms in times.items():
            print(
                f"  {name:<14}{ms:7.3f} ms" + (f"{baseline_ms / ms:7.1f}x" if size == "occluded-duke" else ""),
                flush=True,
            )


if __name__ == "__main__":
    main()
