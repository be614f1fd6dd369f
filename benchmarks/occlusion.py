"""Train short runs, and score them on clean crops, under real occlusion and on other cameras.

    python benchmarks/occlusion.py --data Market-1501 --partial Partial-REID --ilids Partial-iLIDS --report
    python benchmarks/occlusion.py --data Market-1501 --partial Partial-REID --seeds 1 "" "bystanders=0"
    python benchmarks/occlusion.py --data Market-1501 --cuhk CUHK --mot MOT --report --seeds 0 --model osnet.onnx

Each argument is one run's settings; with none, it compares the default with random erasing. A run is one stream of
--recipe: 800 steps of 64 crops of 500 identities, without cameras. --model adds a trained model to the table.

Settings may be chosen only on the validation sets: 120 held-out identities, Partial-REID's 1-30, CUHK03 and MOT16-09.
--report scores on the test sets: 120 other identities, Partial-REID's 31-60, Partial-iLIDS, CUHK01 and MOT16-11.
"""

import csv
import json
import random
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import click

import fcformer
import oil
from fcformer.evaluation.evaluator import Evaluator
from fcformer_io.console import PATH, library_option
from fcformer_io.reid import GALLERY_DIRECTORY, QUERY_DIRECTORY, TRAIN_DIRECTORY, find_data
from fcformer_io.tables import format_table

CUHK03_IDENTITY_COUNT = 300
TEST_IDENTITY_COUNT = 120
TRAIN_IDENTITY_COUNT = 500
SHORT_RUN_OVERRIDES = (
    "streams=single",
    "feature=global",
    "camera_weight=0",
    "epochs=100",
    "most_steps=800",
    "stage_steps=0",
)
COMPARED = {
    "Random erasing": "occluder=erasing crop=0.2 crop_sides=0 colour=0",
    "Our default": "",
}


def hold_out(train, directory, for_reporting):
    """Link 500 identities for training and 120 for testing into `directory`. One test crop per camera is a query."""
    crops = defaultdict(lambda: defaultdict(list))
    for path, identity, camera in sorted(zip(train.paths, train.ids, train.cameras, strict=True)):
        crops[identity][camera].append(Path(path))
    rng = random.Random(0)
    identities = rng.sample(list(crops), TRAIN_IDENTITY_COUNT + 2 * TEST_IDENTITY_COUNT)
    tested = (
        identities[-TEST_IDENTITY_COUNT:] if for_reporting else identities[TRAIN_IDENTITY_COUNT:-TEST_IDENTITY_COUNT]
    )
    for split in (TRAIN_DIRECTORY, QUERY_DIRECTORY, GALLERY_DIRECTORY):
        (directory / split).mkdir(parents=True)
    for identity in identities[:TRAIN_IDENTITY_COUNT] + tested:
        for paths in crops[identity].values():
            query = rng.choice(paths)
            for path in paths:
                test_split = QUERY_DIRECTORY if path == query else GALLERY_DIRECTORY
                split = test_split if identity in tested else TRAIN_DIRECTORY
                (directory / split / path.name).symlink_to(path.resolve())
    return find_data(directory)


def list_cuhk(root, file, for_reporting):
    """Write a CSV `file` of CUHK01, or of CUHK03's first identities, and open it. Camera 1 has the queries."""
    with file.open("w", newline="") as stream:
        table = csv.writer(stream)
        table.writerow(["path", "pid", "camera", "split"])
        for path in sorted(root.glob("CUHK01/campus/*.png" if for_reporting else "detected/train/*.jpg")):
            identity = int(path.stem[:4])
            is_query = int(path.stem[-2:]) <= (2 if for_reporting else 4)
            if for_reporting or identity < CUHK03_IDENTITY_COUNT:
                table.writerow([path.resolve(), identity, 1 if is_query else 2, "query" if is_query else "gallery"])
    return find_data(file)


def open_test_sets(partial, ilids, cuhk, mot, directory, for_reporting):
    """Return the validation sets, or the test sets, by name. A path that is None is skipped."""
    test_sets = {}
    if partial:
        identity_range = "31-60" if for_reporting else "1-30"
        test_sets[f"Partial-REID {identity_range}"] = find_data(partial, f"occluded-{identity_range}")
    if partial and not for_reporting:
        test_sets["... cropped"] = find_data(partial, "partial-1-30")
    if ilids and for_reporting:
        test_sets["Partial-iLIDS"] = find_data(ilids)
    if cuhk:
        test_sets["CUHK01" if for_reporting else "CUHK03"] = list_cuhk(cuhk, directory / "cuhk.csv", for_reporting)
    if mot:
        sequence = "MOT16-11" if for_reporting else "MOT16-09"
        test_sets[sequence] = find_data(mot / sequence).with_all_identities_tested()
    return test_sets


def score_model(location, test_sets):
    """Return the mAP of the model at `location` on each of `test_sets`, by name."""
    model = fcformer.load(location)
    scores = {}
    for name, dataset in test_sets.items():
        evaluator = Evaluator(model, dataset)
        scores[name] = fcformer.score(
            evaluator.embed_query(use_cameras=False), evaluator.embed_gallery(use_cameras=False)
        )["mAP"]
    return scores


def find_recorded_scores(results, key, test_sets):
    """Return the scores on `test_sets` from the line of the file `results` that has the items of `key`, or None."""
    lines = map(json.loads, results.read_text().splitlines()) if results.is_file() else []
    matches = (line["mAP"] for line in lines if key.items() <= line.items() and list(line["mAP"]) == list(test_sets))
    return next(matches, None)


def draw_chart(runs, file):
    from matplotlib.figure import Figure

    from fcformer_io.plots import BLUE

    titles = list(next(iter(runs.values()))[0])
    figure = Figure((11, 0.9 + 0.45 * len(runs)), dpi=110, layout="constrained")
    colors = ["#a9afb8"] * (len(runs) - 1) + [BLUE]
    for chart, title in zip(figure.subplots(1, len(titles), sharey=True), titles, strict=True):
        means = [statistics.fmean(scores[title] for scores in seeds) for seeds in runs.values()]
        bars = chart.barh(list(runs), means, color=colors)
        chart.bar_label(bars, fmt="%.1f", padding=4)
        chart.set(title=title, xlim=(0, 100), xlabel="mAP")
        chart.spines[["top", "right"]].set_visible(False)
    chart.invert_yaxis()
    figure.savefig(file)


@click.command(help=__doc__)
@click.argument("variants", nargs=-1)
@click.option("--data", type=PATH, required=True)
@click.option("--partial", type=PATH, help="Partial-REID.")
@click.option("--ilids", type=PATH, help="Partial-iLIDS.")
@click.option("--cuhk", type=PATH, help="A directory with CUHK01/campus and CUHK03's detected/train.")
@click.option("--mot", type=PATH, help="A directory with MOT16-09 and MOT16-11.")
@click.option("--report", "for_reporting", is_flag=True, help="Score on the test sets.")
@click.option("--recipe", default="cpu", show_default=True)
@click.option("--model", "models", type=PATH, multiple=True, help="A trained model, such as OSNet's ONNX file.")
@library_option
@click.option("--set", "overrides", multiple=True, help="For every run, such as most_steps=2400.")
@click.option("--seeds", default=3, show_default=True)
@click.option("--results", type=PATH, help="Add each run's scores to this file, and skip the runs that it has.")
@click.option("--chart", type=PATH, help="Plot the means to this image file.")
def main(variants, data, for_reporting, recipe, models, library, overrides, seeds, results, chart, **test_paths):
    compared = {variant or "default": variant for variant in variants} or COMPARED
    library = oil.Library.open(library)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        results = results or directory / "results.jsonl"
        clean = hold_out(find_data(data).train, directory / "data", for_reporting)
        test_sets = open_test_sets(**test_paths, directory=directory, for_reporting=for_reporting) | {"Clean": clean}
        runs = defaultdict(list, {model.stem: [score_model(model, test_sets)] for model in models})
        for seed in range(seeds):
            for name, variant in compared.items():
                settings = [*SHORT_RUN_OVERRIDES, *overrides, *variant.split(), f"seed={seed}"]
                key = {"recipe": recipe, "settings": settings, "library": library.checksum, "report": for_reporting}
                scores = find_recorded_scores(results, key, test_sets)
                if scores is None:
                    run = directory / "run"
                    fcformer.train(clean.root, library.path, recipe, settings, run, report=False, force=True)
                    scores = score_model(run, test_sets)
                    with results.open("a") as file:
                        print(json.dumps(key | {"mAP": scores}), file=file)
                runs[name].append(scores)
    rows = []
    for name, seed_scores in runs.items():
        columns = [[scores[title] for scores in seed_scores] for title in test_sets]
        rows.append(
            [name, *(f"{statistics.fmean(column):.1f} ({min(column):.1f}-{max(column):.1f})" for column in columns)]
        )
    print(format_table(["mAP: mean (range)", *test_sets], rows))
    if chart:
        draw_chart(runs, chart)


if __name__ == "__main__":
    main()
