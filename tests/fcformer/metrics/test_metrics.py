import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import reference_scoring

from fcformer import InputError
from fcformer.metrics import similarity
from fcformer.metrics.cmc import Labelled, check_scorable, find_unmatched_queries, score, score_blocks
from fcformer.metrics.expansion import Expansion
from fcformer.metrics.matching import Matching
from fcformer.metrics.reranking import Reranking
from fcformer.metrics.similarity import SimilarityBackend, TorchSimilarityBackend, normalize_rows
from fcformer_io.reid import Split
from fcformer_io.reid.crops import Crop

SEEDS = st.integers(0, 2**32)
METHODS = [{}, {"rerank": Reranking()}, {"expansion": Expansion()}, {"rerank": Reranking(), "expansion": Expansion()}]
parametrize_methods = pytest.mark.parametrize("method", METHODS, ids=lambda method: "+".join(method) or "plain")
parametrize_backends = pytest.mark.parametrize(
    "backend", [SimilarityBackend, lambda: TorchSimilarityBackend("cpu")], ids=["numpy", "torch"]
)


def make_crops_at_angles(degrees, *labels, **named_labels):
    radians = np.radians(degrees)
    return Labelled(np.stack([np.cos(radians), np.sin(radians)], axis=1), *labels, **named_labels)


def sample_crops(rng, count, cameras=(None, 1, 2, 3), identity_count=4):
    """Sample `count` crops around one center per identity, with unnormalized features and some unknown labels."""
    ids = rng.integers(identity_count, size=count)
    features = (np.eye(identity_count, 8)[ids] + rng.normal(0, 0.5, (count, 8))).astype(np.float32)
    choices = cameras, (None, 1, 2), (None, "a", "b", "c")
    return Labelled(features, ids, *(rng.choice(np.array(values, object), count).tolist() for values in choices))


@contextmanager
def use_small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(similarity, "_MAX_BLOCK_ELEMENTS", 70)
        patch.setattr(SimilarityBackend, "tile_size", 11)
        patch.setattr(TorchSimilarityBackend, "tile_size", 11)
        yield


def test_score_matches_worked_example():
    gallery = make_crops_at_angles([0, 10, 20, 30, 40, 50], ids=[1, 2, 1, 3, 1, 2], cameras=[1, 1, 2, 2, 3, 2])
    queries = make_crops_at_angles([0, 50, 30], ids=[1, 2, 3], cameras=[1, 3, 2])
    # Query 0 has matches at ranks 2 and 4 once its own camera is excluded, and query 1 at ranks 1 and 5.
    # Query 2 has a match only in its own camera.
    means = {"mAP": 100 * ((1 / 2 + 2 / 4) / 2 + (1 / 1 + 2 / 5) / 2) / 2, "mINP": 100 * (2 / 4 + 2 / 5) / 2}
    counts = {"queries": 2, "skipped_queries": 1, "gallery": 6}
    assert score(queries, gallery) == pytest.approx({"rank1": 50, "rank5": 100, "rank10": 100, **means, **counts})
    assert find_unmatched_queries(queries, gallery).tolist() == [False, False, True]


@given(
    SEEDS, st.integers(1, 40), st.sampled_from([(None, 1, 2, 3), (None,), (1,), (None, 1)]), st.sampled_from([3, 999])
)
def test_score_blocks_equals_reference(seed, size, cameras, levels):
    rng = np.random.default_rng(seed)
    queries = sample_crops(rng, 9, cameras)
    gallery = sample_crops(rng, size, cameras)
    distances = rng.integers(levels, size=(9, size)).astype(np.float32)
    expected = reference_scoring.compute_scores(distances, queries, gallery)
    with use_small_blocks():
        assert find_unmatched_queries(queries, gallery).sum() == (expected["skipped_queries"] if expected else 9)
        if expected:
            blocks = ((query_slice, -distances[query_slice]) for query_slice in similarity.iter_row_slices(9, size))
            assert score_blocks(blocks, Matching(queries, gallery)) == pytest.approx(expected)


@parametrize_backends
@given(SEEDS, st.integers(1, 40), st.integers(1, 25), st.integers(1, 30), st.sampled_from([0, 0.3, 1]))
def test_reranking_equals_reference(backend, seed, size, k1, k2, weight):
    features = normalize_rows(sample_crops(np.random.default_rng(seed), 5 + size).features)
    with use_small_blocks():
        blocks = [block.copy() for _, block in Reranking(k1, k2, weight).iter_reranked_blocks(features, 5, backend())]
    expected = reference_scoring.compute_reranked_distances(features, 5, k1, k2, weight)
    assert 1 - np.concatenate(blocks) == pytest.approx(expected, abs=1e-5)


@parametrize_backends
@given(SEEDS, st.integers(1, 40), st.integers(1, 15), st.sampled_from([0, 0.5, 3]))
def test_expansion_equals_reference(backend, seed, size, k, alpha):
    features = sample_crops(np.random.default_rng(seed), size).features
    with use_small_blocks():
        expanded = Expansion(k, alpha).apply(features, backend())
    assert expanded == pytest.approx(reference_scoring.expand_features(features, k, alpha), abs=1e-4)


@parametrize_methods
def test_score_equals_reference_and_does_not_modify_input(method):
    rng = np.random.default_rng(0)
    queries = sample_crops(rng, 15)
    gallery = sample_crops(rng, 60)
    queries.features.flags.writeable = gallery.features.flags.writeable = False
    features = np.concatenate([queries.features, gallery.features])
    features = reference_scoring.expand_features(features, 5, 3) if "expansion" in method else features
    distances = -reference_scoring.compute_cosines(features)[:15, 15:]
    distances = (
        reference_scoring.compute_reranked_distances(features, 15, 20, 6, 0.3) if "rerank" in method else distances
    )
    with use_small_blocks():
        assert score(queries, gallery, **method) == pytest.approx(
            reference_scoring.compute_scores(distances, queries, gallery)
        )


@pytest.mark.cuda
@parametrize_methods
def test_score_on_cuda_equals_cpu(method):
    rng = np.random.default_rng(0)
    splits = sample_crops(rng, 15), sample_crops(rng, 60)
    with use_small_blocks():
        assert score(*splits, **method, device="cuda:0") == pytest.approx(score(*splits, **method))


@parametrize_methods
@pytest.mark.parametrize("length", [0, 1])
@pytest.mark.parametrize("size", [2, 7, 50])
def test_score_ranks_match_last_among_duplicate_features(method, length, size):
    feature = length * np.random.default_rng(0).normal(size=(1, 768))
    for index in (0, size // 2, size - 1):
        scores = score(Labelled(feature, [index]), Labelled(feature.repeat(size, 0), range(size)), **method)
        assert scores["rank1"] == 0
        assert scores["mAP"] == pytest.approx(100 / size)


@parametrize_methods
def test_check_scorable_warns_about_ranks_above_gallery_size(method, capsys):
    splits = make_crops_at_angles([0], ["a"]), make_crops_at_angles([180, 90], ["a", "b"])
    assert score(*splits, **method)["rank10"] == 100
    check_scorable(*splits)
    assert "rank-5 and rank-10" in capsys.readouterr().err


def test_check_scorable_rejects_single_identity_gallery():
    with pytest.raises(InputError, match="'a'"):
        check_scorable(make_crops_at_angles([0], ["a"]), make_crops_at_angles([1, 2], ["a", "a"]))


@pytest.mark.parametrize(
    ("query", "crop", "is_match"),
    [
        ((2, 1, 7, "a"), ("0002", 2, 7, "b"), True),
        ((2.0, 1, "", "a"), (b"2", "01", "", "b"), False),
        (("李", "", "", "a"), ("李", "", "", "b"), True),
        ((2, np.nan, None, None), (2, np.nan, None, None), True),
        ((2, None, 7, "a"), (2, 2, "007", "b"), False),
        ((2, 1, 7, Path("x/a")), (2, 2, 8, "./x/a"), False),
        ((None, 1, 7, "a"), (None, 2, 8, "b"), False),
    ],
)
def test_matching_compares_identity_camera_track_and_path(query, crop, is_match):
    other = ("other", "another camera", "", "c")
    splits = make_crops_at_angles([0], *zip(query)), make_crops_at_angles([0, 1], *zip(crop, other, strict=True))
    assert find_unmatched_queries(*splits).tolist() == [not is_match]


def test_single_camera_is_ignored_with_one_warning(capsys):
    split = Split.from_crops([Crop(name, identity, "door") for name, identity in zip("abc", "112", strict=True)])
    crops = make_crops_at_angles([0, 20, 30], split.ids, split.cameras, split.tracks, split.paths)
    assert score(crops, crops)["mAP"] == 75
    assert capsys.readouterr().err == ""
    check_scorable(split, split)
    assert capsys.readouterr().err.count("one camera") == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: score(make_crops_at_angles([0], [1], [1]), make_crops_at_angles([0, 1], [1, 2], [1, 2])),
            "another camera",
        ),
        (lambda: check_scorable(make_crops_at_angles([0], [1]), make_crops_at_angles([0], [2])), "another camera"),
        (lambda: score(make_crops_at_angles([], []), make_crops_at_angles([0], [1])), "another camera"),
        (lambda: score(make_crops_at_angles([np.nan], [1]), make_crops_at_angles([0], [1])), "not finite"),
        (lambda: score(Labelled(np.ones((1, 3)), [1]), make_crops_at_angles([0], [1])), "same model"),
        (lambda: score(make_crops_at_angles([0, 1], [1]), make_crops_at_angles([0], [1])), "`features`"),
        (lambda: score(make_crops_at_angles([0], [1], [1, 2]), make_crops_at_angles([0], [1])), "1 ids and 2 cameras"),
        (lambda: score(make_crops_at_angles([0], [1]), make_crops_at_angles([0], [1]), device="cuda:99"), "no device"),
        (lambda: Reranking(k1=0), "k1"),
        (lambda: Reranking(k2=1.5), "k2"),
        (lambda: Reranking(weight=np.nan), "weight"),
        (lambda: Expansion(k=0), "`k`"),
        (lambda: Expansion(alpha=-1), "alpha"),
    ],
)
def test_scoring_rejects_invalid_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_score_on_cpu_does_not_import_torch():
    program = """
import sys
from fcformer import Expansion, Labelled, Reranking, score
crops = Labelled([[1, 0], [1, 1]], [1, 1])
score(crops, crops, rerank=Reranking(), expansion=Expansion(), device="cpu")
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
