"""Calibrate on half of a data set's test identities, and count the errors on the other half.

python benchmarks/thresholds.py RUN
"""

import click
import numpy as np

import fcformer
from fcformer._search.calibrate import select_thresholds
from fcformer._search.error_rates import ErrorRates
from fcformer.evaluation.evaluate import select_test_dataset
from fcformer.evaluation.evaluator import Evaluator
from fcformer_io.console import PATH

FALSE_MATCH_RATE = 0.001
FALSE_ALARM_RATE = 0.05


def select_identities(split, identities):
    rows = np.flatnonzero(np.isin(split.ids, identities))
    return fcformer.Labelled(*(field[rows] for field in split[:4]))


@click.command(help=__doc__)
@click.argument("run", type=PATH)
def main(run):
    model = fcformer.load(run, precision="auto")
    rng = np.random.default_rng(0)
    evaluator = Evaluator(model, select_test_dataset(model, None))
    query = evaluator.embed_query(use_cameras=False)
    gallery = evaluator.embed_gallery(use_cameras=False)
    halves = np.array_split(rng.permutation(np.unique(query.ids)), 2)
    for calibration_ids, test_ids in (halves, halves[::-1]):
        error_rates = ErrorRates(select_identities(query, calibration_ids), select_identities(gallery, calibration_ids))
        calibration = select_thresholds({"clean": error_rates}, FALSE_MATCH_RATE, FALSE_ALARM_RATE, "")
        test_query = select_identities(query, test_ids)
        test_gallery = select_identities(gallery, test_ids)
        similarities = np.where(
            test_query.ids[:, None] == test_gallery.ids, np.nan, test_query.features @ test_gallery.features.T
        )
        is_accepted = similarities >= calibration.threshold
        false_match_rate = is_accepted.sum() / np.isfinite(similarities).sum()
        print(f"False matches: {false_match_rate:.3%}, for {FALSE_MATCH_RATE:.1%} requested")
        print(
            f"  False alarms by that threshold in {len(test_gallery.ids):,} crops: {is_accepted.any(axis=1).mean():.0%}"
        )
        for size in (100, 1000, len(test_gallery.ids)):
            samples = (rng.permutation(len(test_gallery.ids))[:size] for _ in range(20))
            alarms = np.mean(
                [(similarities[:, rows] >= calibration.get_search_threshold(size)).any(axis=1) for rows in samples]
            )
            print(f"  False alarms in {size:,} crops: {alarms:.1%}, for {FALSE_ALARM_RATE:.0%} requested")


if __name__ == "__main__":
    main()
