"""The automatic split of a data set that has none."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcformer.metrics.cmc import find_unmatched_queries
from fcformer_io.reid import Split
from fcformer_io.reid.crops import Crop
from fcformer_io.reid.holdout import choose_queries, hold_out


@given(
    st.lists(st.text(min_size=1), min_size=2, max_size=12, unique=True),
    st.lists(st.tuples(st.sampled_from("12"), st.sampled_from("xyz")), min_size=2, max_size=8),
    st.booleans(),
    st.booleans(),
)
def test_hold_out_gives_disjoint_splits_and_matchable_queries(names, views, has_cameras, has_tracks):
    views = [("1", "x"), ("2", "y"), *views[2:]]
    crops = [
        Crop(f"{number}/{shot}.jpg", name, camera * has_cameras, track * has_tracks)
        for number, name in enumerate(f"_{name.encode().hex()}" for name in names)
        for shot, (camera, track) in enumerate(views)
    ]
    train, test = hold_out(crops)
    query, gallery = choose_queries(test)
    assert sorted(train + query + gallery) == sorted(crops)
    assert train
    assert {crop.identity for crop in train}.isdisjoint(crop.identity for crop in test)
    assert test
    assert {crop.identity for crop in query} == {crop.identity for crop in test}
    assert not find_unmatched_queries(Split.from_crops(query), Split.from_crops(gallery)).any()


@given(st.integers(0, 10**6), st.integers(12, 60), st.integers(1, 200))
def test_hold_out_keeps_training_identities_when_others_are_added(first_id, count, added_count):
    def get_test_identities(count):
        crops = [Crop(shot, str(identity)) for identity in range(first_id, first_id + count) for shot in "ab"]
        return {int(crop.identity) for crop in hold_out(crops)[1]}

    assert {
        identity for identity in get_test_identities(count + added_count) if identity < first_id + count
    } <= get_test_identities(count)


def test_hold_out_selects_20_percent_of_identities():
    assert len(hold_out([Crop("a", str(identity)) for identity in range(5000)])[1]) == pytest.approx(1000, rel=0.1)
