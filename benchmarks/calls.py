"""Time the Python entry points in a program that is already running, on a small and a large input.

    python benchmarks/calls.py RUN --data Market-1501 --library library.oil

The entry points that write a run, a report or a library are timed as commands, by commands.py and library.py.
"""

import contextlib
import itertools
import os
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image

import fcformer
import oia
import oil
from fcformer.inference.splits import embed_split
from fcformer_io.console import PATH, library_option
from fcformer_io.images import read_rgb, resize
from fcformer_io.reid import find_data

MIN_MEASUREMENT_SECONDS = 1
CROPS_PER_IDENTITY = 4


def measure(label, function):
    """Call `function` for a second, and print `label` and the median time without the first, warm-up call."""
    times = []
    while sum(times) < MIN_MEASUREMENT_SECONDS:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    print(f"{label:<52}{1000 * statistics.median(times[1:] or times):12,.2f} ms", flush=True)


def create_identity_directories(identity_count, paths):
    """Create `identity_count` directories of crops copied from `paths`, and return their root.

    Random bytes are appended to each file, so that none is a duplicate.
    """
    root = Path(f"people{identity_count}")
    contents = itertools.cycle([path.read_bytes() for path in paths])
    for identity in range(identity_count):
        (root / str(identity)).mkdir(parents=True)
        for crop in range(CROPS_PER_IDENTITY):
            (root / str(identity) / f"{crop}.jpg").write_bytes(next(contents) + os.urandom(8))
    return root


def time_embedding(run, model, paths):
    measure("load", partial(fcformer.load, run))
    for count in (1, 8, 1000):
        measure(f"Model.embed, {count:,} files", partial(model.embed, paths[:count]))
    frame = np.asarray(Image.open(paths[0]).resize((1920, 1080)))
    for count in (8, 80):
        boxes = [(20 * box, 200, 20 * box + 120, 500) for box in range(count)]
        measure(f"Model.embed, {count} boxes in 1080p", partial(model.embed, frame, boxes=boxes))


def time_ranking(model, query, gallery):
    for stride in (10, 1):
        splits = [split.take(np.arange(0, len(split.ids), stride)) for split in (query, gallery)]
        size = "{:,} x {:,}".format(*(len(split.ids) for split in splits))
        measure(f"score, {size}", partial(fcformer.score, *splits))
        measure("... with Expansion", partial(fcformer.score, *splits, expansion=fcformer.Expansion()))
        measure("... with Reranking", partial(fcformer.score, *splits, rerank=fcformer.Reranking()))
        measure("centre_cameras", partial(fcformer.centre_cameras, *splits))
        features, paths = splits[1].features, list(map(str, splits[1].paths))
        labels = {"ids": splits[1].ids, "cameras": splits[1].cameras}
        np.savez("gallery.npz", features=features, paths=paths, model=model.digest, **labels)
        measure(f"search, 1 in {len(paths):,}", partial(fcformer.search, model, query.paths[0], "gallery.npz"))
        measure(
            "score_embeddings, those against themselves",
            partial(fcformer.score_embeddings, "gallery.npz", "gallery.npz"),
        )


def time_directory_scans(paths):
    for count in (5000, 50_000):
        root = create_identity_directories(count, paths)
        measure(f"list_images, {count * CROPS_PER_IDENTITY:,}", partial(fcformer.list_images, root))
        measure(f"check, {count:,} identities", partial(fcformer.check, root))
        shutil.rmtree(root)


def time_occluding(library, paths):
    measure("Library.open", partial(oil.Library.open, library))
    measure("contact_sheet", partial(oil.contact_sheet, oil.Library.open(library)))
    measure("Occlude, constructor", partial(oia.Occlude, library))
    occlude = oia.Occlude(library, p=1)
    crops = np.stack([resize(read_rgb(path), 128, 64) for path in paths[:640]])
    measure("Occlude, 1 array", partial(occlude, crops[0]))
    for count in (64, 640):
        measure(f"Occlude, a tensor of {count}", partial(occlude, torch.from_numpy(crops[:count]).permute(0, 3, 1, 2)))
    measure("preview", partial(oia.preview, paths[:4], library))
    for count in (1000, 10_000):
        measure(f"audit, {count:,} pastes", partial(oia.audit, library, count=count))


@click.command(help=__doc__)
@click.argument("run", type=PATH)
@click.option("--data", type=PATH, required=True)
@library_option
def main(run, data, library):
    run, library = run.absolute(), oil.Library.open(library).path
    model = fcformer.load(run)
    query, gallery = find_data(data.absolute()).load_test_splits()
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        time_embedding(run, model, gallery.paths)
        time_ranking(model, embed_split(model, query), embed_split(model, gallery))
        time_occluding(library, gallery.paths)
        time_directory_scans(gallery.paths)


if __name__ == "__main__":
    main()
