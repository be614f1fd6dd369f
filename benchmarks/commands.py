"""Time each command from start to finish, with its peak memory, on synthetic data of a typical size and 10x that.

    python benchmarks/commands.py

It needs a system with `wait4`, MediaPipe's pose model, and takes some minutes.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import fcformer
from fcformer.demo.pedestrians import draw_market
from fcformer.demo.scenes import draw_coco
from fcformer.metrics.similarity import normalize_rows

CLI = Path(__file__).resolve().parents[1] / "cli.py"
ONE_EPOCH = "--recipe tiny --set epochs=1 -o run --force --no-report"
WIDE = "--recipe tiny --set most_steps=1 --set width=768 --set depth=2 --set feature=global -o wide --no-report"


def run_measured(arguments):
    """Run Python with `arguments`, and return its wall time in seconds and its peak memory in MiB."""
    start = time.perf_counter()
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, *arguments], **streams).pid, 0)
    if status:
        sys.exit(f"Failed: {arguments}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def measure(label, command):
    print("{:<52}{:7.2f} s {:7.0f} MiB".format(label, *run_measured([CLI, *command.split()])), flush=True)


def write_gallery(row_count):
    model = fcformer.load("wide")
    rng = np.random.default_rng(0)
    features = normalize_rows(rng.standard_normal((row_count, model.network.feature_size), np.float32))
    paths = [f"/crops/{row:032}.jpg" for row in range(row_count)]
    visibilities = np.ones((row_count, 1), np.float32)
    np.savez("many.npz", features=features, visibilities=visibilities, paths=paths, model=model.digest)


def main():
    measure("--help", "fcformer --help")
    run_measured([CLI, "oil", "build", "--coco", draw_coco(Path("coco"))])
    measure("info", "oil info")
    for identity_count in (250, 2500):
        data = draw_market(
            Path(f"people{identity_count}"),
            train_identity_count=identity_count,
            test_identity_count=identity_count // 2,
        )
        measure(f"train, one epoch of tiny, {identity_count * 12:,} crops", f"fcformer train --data {data} {ONE_EPOCH}")
        measure(f"eval of that run, {identity_count * 6:,} crops", "fcformer eval run")
        measure("eval --recover", "fcformer eval run --recover")
        measure(f"stress of that run, {identity_count * 6:,} crops", "fcformer stress run")
        measure("report of that run", "fcformer report run --force")
        measure("calibrate", "fcformer calibrate run --force")
        measure("explain", "fcformer explain run")
        measure(f"pose by MediaPipe, {identity_count * 3 // 2:,} crops", f"fcformer pose {data}/query --pose mediapipe")
        measure("pose again, from the cache", f"fcformer pose {data}/query --pose mediapipe")
        measure(f"check, {identity_count * 18:,} crops", f"fcformer check {data}")
        measure(f"embed, {identity_count * 18:,} crops", f"fcformer embed run {data} -o all.npz --force")
        measure(f"apply, {identity_count * 18:,} crops", f"oia apply {data} copy{identity_count}")
    measure("export", "fcformer export run")
    run_measured([CLI, "fcformer", "train", "--data", data, *WIDE.split()])
    for row_count in (100_000, 1_000_000):
        # A subprocess writes the gallery, because the search would inherit this process's peak memory.
        run_measured([CLI.parent / "benchmarks" / "commands.py", str(row_count)])
        for query_count in (1, 1000):
            queries = " ".join(map(str, sorted((data / "query").iterdir())[:query_count]))
            search = f"fcformer search wide {queries} --gallery many.npz"
            measure(f"search, {query_count:,} x {row_count:,} of 768 dimensions", search)
            measure("search --recover", f"{search} --recover")
    measure("audit", "oia audit")
    measure("preview", f"oia preview {min((data / 'query').iterdir())}")
    measure("demo", "fcformer demo")


if __name__ == "__main__" and sys.argv[1:]:
    write_gallery(int(sys.argv[1]))
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        os.environ["FCFORMER_CACHE"] = temporary_directory
        main()
