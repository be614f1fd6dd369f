"""`fcformer.link_tracks` on synthetic trajectories, whose features are a noisy vector for each identity."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fcformer
from fcformer.linking import appearance, groups, merging, segments
from fcformer_io import InputError

FRAME_RATE = 10


def create_walk(identity, track, frames, lane=None, speed=10, class_id=-1):
    """Return rows of frame, track, box, confidence, class and true identity, for a walk along a horizontal lane."""
    top = 120 * (identity if lane is None else lane)
    return [[frame, track, speed * frame, top, 40, 100, 0.9, class_id, identity] for frame in frames]


def create_crowd(frame_count=60):
    return [row for identity in range(10, 16) for row in create_walk(identity, identity, range(1, frame_count + 1))]


def create_features(rows, size=64):
    rng = np.random.default_rng(0)
    return rng.normal(size=(200, size))[np.array(rows)[:, 8].astype(int)] + 0.4 * rng.normal(size=(len(rows), size))


def link_rows(rows, **options):
    return fcformer.link_tracks(rows, create_features(rows), FRAME_RATE, **options)


def assert_same_partition(actual, expected):
    assert len(set(zip(actual, expected, strict=True))) == len(set(actual)) == len(set(expected))


def assert_true_identities(rows, **options):
    assert_same_partition(link_rows(rows, **options), np.array(rows)[:, 8])


def test_track_is_joined_after_occlusion_and_after_exit():
    occluded = create_walk(1, 1, range(1, 20)) + create_walk(1, 2, range(30, 60))
    returning = create_walk(2, 3, range(1, 15)) + create_walk(2, 4, range(200, 220), speed=1)
    assert_true_identities(create_crowd() + occluded + returning)


def test_different_identity_on_the_same_path_is_not_joined():
    rows = create_walk(1, 1, range(1, 20)) + create_walk(2, 2, range(30, 60), lane=1)
    assert_true_identities(create_crowd() + rows)


def test_swapped_tracks_are_split_and_rejoined():
    before = create_walk(1, 1, range(1, 30)) + create_walk(2, 2, range(1, 30))
    after = create_walk(1, 2, range(33, 60)) + create_walk(2, 1, range(33, 60))
    assert_true_identities(create_crowd() + before + after)


def test_change_of_appearance_without_gap_is_split():
    flickering = create_walk(3, 3, range(1, 60, 2))  # so that the tracker does not seem reliable
    rows = create_walk(1, 1, range(1, 30)) + create_walk(2, 1, range(30, 60))
    identities = link_rows(rows + flickering + create_crowd())
    assert len({*identities[:27]}) == len({*identities[31:59]}) == 1
    assert identities[0] != identities[58]


def test_strictness_prevents_joins_and_keeps_correct_tracks():
    rows = create_crowd() + create_walk(1, 1, range(1, 20)) + create_walk(1, 2, range(30, 60))
    assert_same_partition(link_rows(rows, strictness=10), np.array(rows)[:, 1])


@pytest.mark.parametrize(("identity_count", "is_joined"), [(24, True), (200, False)])
def test_lookalike_is_joined_only_among_few_identities(identity_count, is_joined):
    rows = []
    for index in range(identity_count):
        turn, lane = divmod(index, 8)
        rows += create_walk(index, index, range(60 * turn, 60 * turn + 8), lane=lane, speed=0)
    features = create_features(rows)
    features[64:72] += 0.6 * features[:8]  # the ninth identity resembles the first
    identities = fcformer.link_tracks(rows, features, FRAME_RATE)
    assert (identities[0] == identities[64]) == is_joined


def test_classes_are_never_joined():
    rows = create_walk(1, 1, range(1, 20), class_id=2) + create_walk(1, 2, range(21, 40), class_id=3)
    assert link_rows(rows).tolist() == [1] * 19 + [2] * 19


def test_world_coordinates_are_not_classes():
    rows = np.array(create_walk(1, 1, range(1, 20)))
    rows[:, 7] = np.arange(19) * 0.5
    assert link_rows(rows).tolist() == [1] * 19


def test_tracks_without_negatives_are_joined_by_motion_with_warning(capsys):
    rows = create_walk(1, 1, range(1, 20)) + create_walk(2, 2, range(25, 40), lane=1) + create_walk(1, 3, range(90, 99))
    assert link_rows(rows).tolist() == [1] * 34 + [2] * 9
    assert "motion alone" in capsys.readouterr().err


@pytest.mark.parametrize(("other_left", "is_joined"), [(0, False), (2000, True)])
def test_exit_and_entry_at_the_border_are_not_joined_by_motion(other_left, is_joined):
    leaving = np.array(create_walk(1, 1, range(1, 20), speed=2))
    entering = np.array(create_walk(2, 2, range(21, 40), lane=1, speed=-2))
    entering[:, 2] += 80
    scene_corners = [[500, 3, -500, 0, 40, 100, 0.9, -1, 3], [900, 4, other_left, 900, 40, 100, 0.9, -1, 4]]
    identities = link_rows(np.vstack([leaving, entering, scene_corners]))
    assert (identities[0] == identities[19]) == is_joined


def test_features_that_do_not_distinguish_tracks_split_nothing(capsys):
    rows = create_crowd() + create_walk(3, 3, range(1, 60, 2))  # so that the tracker does not seem reliable
    features = np.random.default_rng(0).normal(size=(len(rows), 64))
    assert_same_partition(fcformer.link_tracks(rows, features, FRAME_RATE), np.array(rows)[:, 1])
    assert "motion alone" in capsys.readouterr().err


def test_fast_vehicle_is_joined_along_its_velocity():
    rows = create_walk(1, 1, range(1, 20), speed=100) + create_walk(1, 2, range(25, 45), speed=100)
    assert set(link_rows(rows)) == {1}


def test_untracked_duplicate_and_empty_rows():
    rows = create_walk(1, 7, [1, 2, 2]) + create_walk(1, -1, [3])
    rows[1][6] = 0.2
    assert link_rows(rows).tolist() == [1, 2, 1, -1]
    assert fcformer.link_tracks([], [], FRAME_RATE).shape == (0,)


def test_long_features_are_projected():
    rows = create_crowd() + create_walk(1, 1, range(1, 15)) + create_walk(1, 2, range(200, 220), speed=1)
    features = create_features(rows, appearance.MAX_FEATURE_SIZE + 1)
    assert_same_partition(fcformer.link_tracks(rows, features, FRAME_RATE), np.array(rows)[:, 8])


def test_block_sizes_do_not_change_the_result(monkeypatch):
    rows = create_crowd() + [
        row for track in range(9) for row in create_walk(track % 3, track, range(9 * track, 9 * track + 7))
    ]
    expected = link_rows(rows)
    monkeypatch.setattr(groups, "_MAX_BLOCK_PAIRS", 7)
    monkeypatch.setattr(groups, "_MAX_BLOCK_ROWS", 3)
    monkeypatch.setattr(merging, "_BLOCK_SIZE", 2)
    monkeypatch.setattr(segments, "_CHUNK_SIZE", 5)
    assert np.array_equal(link_rows(rows), expected)


@pytest.mark.parametrize(
    ("arguments", "parameter"),
    [
        ({"rows": np.ones((2, 6))}, "`rows`"),
        ({"rows": [[1.5, 1, 0, 0, 9, 9, 1]] * 2}, r"`rows\[0\]`"),
        ({"rows": [["a"] * 7] * 2}, "`rows`"),
        ({"features": np.ones((3, 4))}, "`features`"),
        ({"features": np.full((2, 4), np.nan)}, "`features`"),
        ({"frame_rate": 0}, "`frame_rate`"),
        ({"strictness": float("nan")}, "`strictness`"),
    ],
)
def test_invalid_argument_is_named(arguments, parameter):
    valid = {"rows": create_walk(1, 1, [1, 2]), "features": np.ones((2, 4)), "frame_rate": FRAME_RATE}
    with pytest.raises(InputError, match=parameter):
        fcformer.link_tracks(**valid | arguments)


@settings(max_examples=40)
@given(seed=st.integers(0, 2**32 - 1), track_count=st.integers(1, 25), strictness=st.sampled_from([-10, 0]))
def test_identities_are_valid_for_any_row_order_and_numbering(seed, track_count, strictness):
    rng = np.random.default_rng(seed)
    walks = []
    for start in rng.integers(1, 80, track_count):
        frames = start + np.append(0, np.flatnonzero(rng.random(rng.integers(30)) < 0.8))
        walks += create_walk(rng.integers(5), rng.integers(track_count), frames, class_id=rng.choice([0, 0, 0, 1]))
    rows = np.array(walks)
    rows[:, 2:6] += rng.normal(0, 3, (len(rows), 4))
    features = create_features(rows)
    identities = fcformer.link_tracks(rows, features, FRAME_RATE, strictness=strictness)
    assert (identities.dtype, identities.shape) == (np.int64, (len(rows),))
    assert set(identities) == set(range(1, identities.max() + 1))
    assert len(set(zip(rows[:, 0], identities, strict=True))) == len(rows)
    assert len(set(zip(rows[:, 7], identities, strict=True))) == identities.max()

    order = rng.permutation(len(rows))
    rows[:, 1] = 3 * rng.permutation(track_count)[rows[:, 1].astype(int)]
    shuffled = fcformer.link_tracks(rows[order], features[order], FRAME_RATE, strictness=strictness)
    assert np.array_equal(shuffled, identities[order])
