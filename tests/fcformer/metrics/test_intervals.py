import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcformer import InputError, Labelled, score
from fcformer.evaluation.comparison import compare_scores, format_comparison
from fcformer.metrics.scores import Outcomes, Scores, compute_interval
from fcformer_io.reid.frame_metadata import FRAME_METADATA_DTYPE, MIN_MATCH_GAP_SECONDS


def make_scores(precisions, identities, occlusion_ratios=np.nan):
    ranks = np.where(precisions > 0.5, 1, 2)
    outcomes = Outcomes(ranks, precisions, precisions, identities, np.broadcast_to(occlusion_ratios, len(identities)))
    return Scores.from_outcomes(outcomes, len(identities), 100)


@pytest.mark.parametrize(("count", "beta_parameters"), [(4, (9, 1)), (12, (9, 1)), (60, (2, 2))])
def test_compute_interval_has_95_percent_coverage(count, beta_parameters):
    rng = np.random.default_rng(0)
    identities = np.arange(count).repeat(30)
    samples = (
        100.0 * (rng.random(len(identities)) < rng.beta(*beta_parameters, count)[identities]) for _ in range(400)
    )
    low, high = np.transpose([compute_interval(values, identities, (0, 100)) for values in samples])
    true_mean = 100 * beta_parameters[0] / sum(beta_parameters)
    assert np.mean((low <= true_mean) & (true_mean <= high)) > 0.91
    assert np.mean(high - low) < 130 / np.sqrt(count)


def test_compute_interval_is_unchanged_by_repeated_queries():
    values = np.random.default_rng(0).uniform(0, 100, 20)
    identities = np.arange(20)
    assert compute_interval(values.repeat(50), identities.repeat(50), (0, 100)) == pytest.approx(
        compute_interval(values, identities, (0, 100))
    )


def test_summary_has_wide_interval_for_three_perfect_identities():
    summary = make_scores(np.ones(9), np.arange(3).repeat(3)).summary()
    assert summary["too_few_people"]
    assert summary["interval"]["rank1"][0] < 60
    assert summary["interval"]["rank1"][1] == summary["rank1"] == 100


def test_compare_has_few_false_positives_and_detects_consistent_gain():
    rng = np.random.default_rng(0)
    identities = np.arange(12)

    def simulate_scores(mean_precision, gain=0):
        return make_scores(mean_precision + gain + rng.normal(0, 0.01, 12), identities)

    mean_precisions = rng.uniform(0.2, 0.8, (200, 12))
    assert (
        np.mean(
            [
                compare_scores(simulate_scores(mean_precision), simulate_scores(mean_precision))["verdict"]
                != "not told apart"
                for mean_precision in mean_precisions
            ]
        )
        < 0.08
    )
    assert (
        compare_scores(simulate_scores(mean_precisions[0], 0.03), simulate_scores(mean_precisions[0]))["verdict"]
        == "better"
    )
    assert (
        compare_scores(simulate_scores(mean_precisions[0]), simulate_scores(mean_precisions[0], 0.03))["verdict"]
        == "worse"
    )


def test_compare_is_not_significant_with_five_identities():
    comparison = compare_scores(make_scores(np.ones(5), np.arange(5)), make_scores(np.zeros(5), np.arange(5)))
    assert comparison["verdict"] == "not told apart"
    assert re.search(r"\b5\b.*mAP \+100\.0", format_comparison(comparison))


def test_summary_bins_scores_by_occlusion_ratio():
    occlusion_ratios = (1 - np.array([1, 0.95, 0.9, 0.7, 0.2])).astype(np.float32)
    bands = make_scores(np.array([1, 0.8, 0.6, 0.4, 0.2]), np.arange(5), occlusion_ratios).summary()[
        "by_real_occlusion"
    ]
    assert {band["name"]: round(band["mAP"]) for band in bands} == {
        "0-10%": 90,
        "10-30%": 60,
        "30-50%": 40,
        "70-100%": 20,
    }


@given(st.integers(0, 2**32))
def test_score_on_video_equals_reference_loop(seed):
    rng = np.random.default_rng(seed)
    ids, cameras, frames = rng.integers((0, 0, 1), (7, 2, 12), (24, 3)).T
    features = rng.normal(size=(24, 3))
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    frame_metadata = np.array(
        [(frame, 0.1 + frame, 0, identity < 2) for frame, identity in zip(frames, ids, strict=True)],
        FRAME_METADATA_DTYPE,
    )
    frames_by_identity = {
        identity: set(zip(cameras[ids == identity], frames[ids == identity], strict=True)) for identity in ids
    }
    precisions = []
    for row, identity in enumerate(ids):
        is_match = (ids == identity) & ((cameras != cameras[row]) | (abs(frames - frames[row]) >= 2))
        is_negative = np.array(
            [
                other != identity
                and (max(other, identity) < 2 or bool(frames_by_identity[other] & frames_by_identity[identity]))
                for other in ids
            ]
        )
        if is_match.any() and is_negative.any():
            order = np.argsort(-features @ features[row])
            ranks = 1 + np.flatnonzero(is_match[order][(is_match | is_negative)[order]])
            precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
    crops = Labelled(features, ids, cameras, ids, frame_metadata=frame_metadata)
    scores = score(crops, crops)
    assert scores["queries"] == len(precisions)
    assert scores["mAP"] == pytest.approx(100 * np.mean(precisions))


def test_score_rejects_video_without_co_occurring_tracks():
    frame_metadata = np.array([(frame, frame, 0, False) for frame in (1, 5, 9, 13)], FRAME_METADATA_DTYPE)
    crops = Labelled(np.eye(4), [1, 1, 2, 2], frame_metadata=frame_metadata)
    with pytest.raises(InputError, match=f" {MIN_MATCH_GAP_SECONDS:g} seconds"):
        score(crops, crops)
