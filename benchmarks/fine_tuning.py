"""What `train --from` gains on a camera that the first model never saw, and what it costs elsewhere.

python benchmarks/fine_tuning.py lists Market-1501 work
fcformer train --data work/first.csv --recipe cpu --set streams=single --set feature=global -o work/first
fcformer train --from work/first --data work/site.csv -o work/tuned
python benchmarks/fine_tuning.py score Market-1501 Partial-REID work/first work/tuned

The first model trains on 600 of Market-1501's training identities, without camera 6. The site is their crops from
camera 6, and `small-site.csv` has 12 of them. `score --choose` is for selecting settings: it uses the other 151
training identities and Partial-REID's 1-30. Without it, the scores are on the test identities and Partial-REID's 31-60.
"""

import csv
import random
from collections import Counter

import click
import numpy as np

import fcformer
from fcformer.evaluation.comparison import compare_scores
from fcformer.inference.splits import embed_split
from fcformer_io.console import PATH
from fcformer_io.reid import find_data

CAMERA = "6"
FIRST_IDENTITY_COUNT = 600
SMALL_SITE_IDENTITY_COUNT = 12
FRAMES_BETWEEN_TRACKS = 125
"""Five seconds. Crops of one identity with no such gap are one track, and do not count as matches of each other."""


def split_identities(market):
    train = find_data(market).train
    identities = sorted(set(train.ids.tolist()), key=int)
    random.Random(0).shuffle(identities)
    is_first = np.isin(train.ids, identities[:FIRST_IDENTITY_COUNT])
    return train.take(np.flatnonzero(is_first)), train.take(np.flatnonzero(~is_first))


def infer_tracks(paths):
    """Return the track of each of `paths`, from the identity, camera, sequence and frame in 0002_c6s1_069251_03.jpg."""
    tracks = {}
    last = (None, 0)
    number = 0
    for name in sorted(path.name for path in paths):
        view, frame = name[:9], int(name[10:16])
        number += view != last[0] or frame - last[1] > FRAMES_BETWEEN_TRACKS
        tracks[name] = str(number)
        last = (view, frame)
    return np.array([tracks[path.name] for path in paths])


def write_list(file, **splits):
    with file.open("w", newline="") as stream:
        table = csv.writer(stream)
        table.writerow(["path", "id", "camera", "track", "split"])
        for role, split in splits.items():
            for path, identity, camera, track in zip(
                split.paths, split.ids, split.cameras, infer_tracks(split.paths), strict=True
            ):
                table.writerow([path.resolve(), identity, camera, track, role])


def select_crops(crops, is_kept):
    return crops.take(np.flatnonzero(is_kept))


@click.group(help=__doc__)
def main():
    pass


@main.command("lists")
@click.argument("market", type=PATH)
@click.argument("directory", type=PATH)
def write_lists(market, directory):
    first, held_out = split_identities(market)
    site = select_crops(first, first.cameras == CAMERA)
    site_test = select_crops(held_out, held_out.cameras == CAMERA)
    largest_identities = [identity for identity, _ in Counter(site.ids.tolist()).most_common(SMALL_SITE_IDENTITY_COUNT)]
    directory.mkdir(parents=True, exist_ok=True)
    write_list(directory / "first.csv", train=select_crops(first, first.cameras != CAMERA))
    write_list(directory / "site.csv", train=site, test=site_test)
    write_list(
        directory / "small-site.csv", train=select_crops(site, np.isin(site.ids, largest_identities)), test=site_test
    )


def score_site(crops):
    """Score each crop from `CAMERA` against its crops of other tracks."""
    site = select_crops(crops, crops.cameras == CAMERA)
    site = site._replace(tracks=infer_tracks(site.paths))
    return fcformer.score(site, site)


def compute_scores(run, market, partial, is_validation):
    model = fcformer.load(run)
    if is_validation:
        crops = embed_split(model, split_identities(market)[1])
        others = select_crops(crops, crops.cameras != CAMERA)
        scores = {"camera 6": score_site(crops), "other cameras": fcformer.score(others, others)}
    else:
        query, gallery = (embed_split(model, split) for split in find_data(market).load_test_splits())
        query_identity_crops = select_crops(gallery, np.isin(gallery.ids, query.ids))
        scores = {"camera 6": score_site(query_identity_crops), "Market-1501": fcformer.score(query, gallery)}
    dataset = find_data(partial, "occluded-1-30" if is_validation else "occluded-31-60")
    scores["Partial-REID"] = fcformer.score(*(embed_split(model, split) for split in dataset.load_test_splits()))
    return scores


@main.command()
@click.argument("market", type=PATH)
@click.argument("partial", type=PATH)
@click.argument("first", type=PATH)
@click.argument("runs", type=PATH, nargs=-1)
@click.option("--choose", is_flag=True, help="Score on the validation identities, for selecting settings.")
def score(market, partial, first, runs, choose):
    before = compute_scores(first, market, partial, choose)
    for run in (first, *runs):
        print(run)
        after = before if run == first else compute_scores(run, market, partial, choose)
        for name, scores in after.items():
            line = "  {:14} rank-1 {rank1:.1f}, mAP {mAP:.1f}".format(name, **scores)
            if run != first:
                change = compare_scores(scores, before[name])
                line += ": {:+.1f} ({:+.1f} to {:+.1f})".format(change["difference"]["mAP"], *change["interval"]["mAP"])
            print(line, flush=True)


if __name__ == "__main__":
    main()
