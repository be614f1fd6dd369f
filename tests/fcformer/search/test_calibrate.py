import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcformer import Labelled
from fcformer._search.calibrate import select_thresholds
from fcformer._search.calibration_file import read_calibration
from fcformer._search.error_rates import THRESHOLDS, ErrorRates
from fcformer.demo.pedestrians import draw_market
from fcformer.metrics.similarity import normalize_rows


def sample_crops(rng, ids, centers, noise=1.0):
    features = centers[ids] + noise * rng.standard_normal((len(ids), centers.shape[1]))
    return Labelled(normalize_rows(features.astype(np.float32)), ids, rng.integers(3, size=len(ids)))


@given(st.integers(0, 2**32), st.integers(0, len(THRESHOLDS) - 1), st.integers(1, 4))
def test_error_rates_equal_brute_force_counts(seed, level, size):
    rng = np.random.default_rng(seed)
    queries, gallery = (sample_crops(rng, np.arange(count) % 4, rng.standard_normal((4, 3))) for count in (5, 9))
    rates = ErrorRates(queries, gallery)
    is_above = queries.features @ gallery.features.T >= THRESHOLDS[level]
    is_same_identity = queries.ids[:, None] == gallery.ids
    matches = is_same_identity & (queries.cameras[:, None] != gallery.cameras)
    assert rates.false_match_rates[level] == pytest.approx(is_above[~is_same_identity].mean())
    assert rates.miss_rates[level] == pytest.approx((~is_above)[matches].mean())
    assert rates.search_miss_rates[level] == pytest.approx(1 - (is_above & matches).any(1)[matches.any(1)].mean())
    false_alarm_rates = [
        np.mean([any(sample) for sample in itertools.combinations(row[~is_genuine], size)])
        for row, is_genuine in zip(is_above, is_same_identity, strict=True)
    ]
    assert rates.compute_false_alarm_rate(level, size) == pytest.approx(np.mean(false_alarm_rates), abs=1e-9)


def test_thresholds_generalize_to_unseen_identities_at_every_gallery_size():
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((40_000, 64))
    rates = ErrorRates(sample_crops(rng, np.arange(2000), centers), sample_crops(rng, np.arange(2000), centers))
    calibration = select_thresholds({"clean": rates}, 0.001, 0.05, "model")
    absent, distractors = (
        sample_crops(rng, ids, centers).features for ids in (np.arange(2000, 4000), np.arange(20_000, 40_000))
    )
    similarities = absent @ distractors.T
    assert (similarities >= calibration.threshold).mean() == pytest.approx(0.001, rel=0.1)
    for size in (100, 2000, 20_000):
        assert 0.02 < (similarities[:, :size].max(axis=1) >= calibration.get_search_threshold(size)).mean() < 0.065
    assert (
        similarities.max(axis=1) >= calibration.threshold
    ).mean() > 0.99  # the pair threshold is too low for a search
    assert calibration.get_search_threshold(40_000) is not None
    assert calibration.get_search_threshold(40_001) is None


def test_choose_thresholds_uses_the_harder_condition():
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((300, 16))
    ids = np.arange(300)
    gallery = sample_crops(rng, ids, centers + 1)
    rates = {
        name: ErrorRates(sample_crops(rng, ids, centers + shift), gallery)
        for name, shift in (("clean", 0), ("occluded", 2))
    }
    combined = select_thresholds(rates, 0.01, 0.1, "")
    occluded_only = select_thresholds({"clean": rates["occluded"]}, 0.01, 0.1, "")
    assert combined.threshold == occluded_only.threshold
    assert combined.pairs["clean"].false_match_rate < combined.pairs["occluded"].false_match_rate <= 0.01
    assert combined.pairs["clean"].miss_rate == rates["clean"].miss_rates[THRESHOLDS.tolist().index(combined.threshold)]
    assert combined.get_search_threshold(100) == occluded_only.get_search_threshold(100)


def test_search_uses_the_calibrated_threshold_for_its_gallery_size(project, run):
    shutil.copytree(run, "run")
    draw_market(Path("many"), train_identity_count=0, test_identity_count=40, crops_per_camera=3, seed=2)
    command = "fcformer calibrate run --data many --library data/library.oil --fmr 0.01"
    assert re.search(r"false-alarm.* 5%", project.run_command(command).stdout)
    assert "--force" in project.expect_error(command)
    calibration = project.run_json(f"{command} --force")
    assert [row["false_match_rate"] <= 0.01 for row in calibration["pairs"].values()] == [True, True]
    assert Path(calibration["plot"]).is_file()

    search = "fcformer search run img.jpg --gallery"
    by_size = {
        size: project.run_json(f"{search} {directory}")["threshold"]
        for size, directory in ((15, "data/people/query"), (240, "many/bounding_box_test"))
    }
    expected = {
        size: next(row["threshold"] for row in calibration["searches"] if row["gallery"] >= size) for size in by_size
    }
    assert by_size == expected
    assert all(row["miss_rates"]["clean"] >= row["miss_rates_of_all_crops"]["clean"] for row in calibration["searches"])
    assert by_size[15] < by_size[240]
    too_large = r"calibration\.json .* 360\b.* --threshold"
    assert re.search(too_large, project.run_command(f"{search} many").stderr)
    assert re.search(too_large, project.expect_error(f"{search} many --calibration run/calibration.json"))
    assert project.run_json(f"{search} data/people/query --feature global")["threshold"] is None


def test_calibrate_rejects_too_few_pairs_and_suggests_a_rate(project, run):
    command = f"fcformer calibrate {run} -o mine.json"
    assert re.search(r"\b180\b.*\b10\b.*--fmr 0\.11\b", project.expect_error(command))
    result = project.run_command(f"{command} --fmr 0.11 --no-occluded")
    assert read_calibration(Path("mine.json")).searches == []
    assert re.search(r"\bqueries\b.*false-alarm", result.stdout.splitlines()[-2])
    assert "occluded" not in result.stdout
    assert re.search(r"--fmr .*\b5\b", project.expect_error(f"{command} --fmr 5"))
