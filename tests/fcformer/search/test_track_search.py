import re
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.boxes import save_tracks
from support.videos import render_tracks, save_sequence

import fcformer
from fcformer._search.calibration_file import Calibration, SearchRates
from fcformer._search.gallery import open_gallery
from fcformer._search.queries import Query, embed_queries, iter_queries
from fcformer._search.threshold import resolve_threshold
from fcformer._search.tracks import GalleryTracks
from fcformer.metrics.similarity import normalize_rows
from fcformer.metrics.topk import TopK


@pytest.fixture
def video(project):
    return save_sequence(Path("site/door.avi"))


@pytest.fixture(scope="module")
def model(run):
    return fcformer.load(run)


@pytest.mark.parametrize("options", ["--gallery site", "--gallery site.npz", "--gallery site.npz --recover"])
def test_hits_are_other_tracks_with_time_ranges(project, run, video, options):
    project.run_json(f"fcformer embed {run} site -o site.npz")
    result = project.run_json(f"fcformer search {run} site/door.avi#track=1 {options} --threshold -1")
    hits = {hit["track"]: hit for hit in result["queries"][0]["hits"]}
    assert len(result["queries"][0]["hits"]) == 4
    assert max(hits, key=lambda track: hits[track]["similarity"]) == "5"
    assert (hits["5"]["start"], hits["5"]["end"]) == (6, 11.5)
    assert {track: hit["is_match"] for track, hit in hits.items()} == {"2": False, "3": False, "4": True, "5": True}


def test_search_excludes_the_query_track_and_expands_a_video_to_tracks(project, model, video):
    crop = fcformer.list_images(video)[1]
    assert {hit.track for hit in fcformer.search(model, Path(crop).absolute(), video).answers[0].hits} == set("1345")
    results = fcformer.search(model, video, video, top=1)
    assert [answer.query for answer in results.answers] == [f"{video}#track={track}" for track in "12345"]
    assert "track 5, 0:06.0 to 0:11.5" in results.table()
    assert re.search(
        r"site\b.*track 9\b", project.expect_error(f"fcformer search {model.directory} site#track=9 --gallery site")
    )
    cooccurring_only = fcformer.search(model, crop, f"{video}#track=2")
    assert cooccurring_only.answers[0].hits == []
    assert " 24 " in cooccurring_only.table()


def test_occluded_crops_are_downweighted_and_never_hits(model, video):
    """Track 1's later boxes are moved onto the person of track 2, as when track 2 occludes it."""
    rows = render_tracks()[1]
    boxes = {row[0]: row[2:] for row in rows if row[1] == 2}
    rows = [(row[0], 1, *boxes[row[0]], 1, 1, 0.01) if row[1] == 1 and row[0] > 3 else (*row, 1, 1, 1) for row in rows]
    save_tracks(video.with_suffix(".txt"), [(*row[:2], row[2] + (row[-1] < 1), *row[3:]) for row in rows], "")
    first, second, *_ = fcformer.search(model, video, video).answers
    assert first.hits[0].track == "5"
    (hit,) = (hit for hit in second.hits if hit.track == "1")
    assert int(hit.path.partition("frame=")[2].partition("&")[0]) <= 3


def test_embed_queries_normalizes_track_features(model, video):
    descriptors, _ = embed_queries(model, list(iter_queries(video)))
    np.testing.assert_allclose(np.linalg.norm(descriptors.features, axis=1), np.ones(5), atol=1e-5)


@pytest.mark.parametrize("recover", [False, True])
def test_cooccurring_lookalike_does_not_displace_the_match(project, model, recover):
    video = save_sequence(Path("twins/door.avi"), {1: (0, 0, 1, 9), 2: (0, 1, 1, 9), 3: (4, 2, 10, 18)})
    assert fcformer.search(model, f"{video}#track=1", video, top=1).answers[0].hits[0].seen_together
    query, hits = fcformer.search(model, f"{video}#track=1", video, top=1, threshold=-1, recover=recover).answers[0]
    assert (query, [hit.track for hit in hits]) == (f"{video}#track=1", ["3"])


def test_overlapping_tracks_of_one_identity_can_match(project, model):
    video = save_sequence(Path("site/door.avi"), {1: (0, 0, 1, 9), 2: (0, 1, 9, 18)})
    Path("site/people.csv").write_text("track,person\n1,Ana\n2,Ana\n")
    assert fcformer.search(model, f"{video}#track=1", video, threshold=-1).answers[0].nobody is False


def test_gallery_directory_includes_images_and_videos(model, video):
    shutil.copy("img.jpg", "site")
    assert fcformer.search(model, f"{video}#track=1", "site").gallery == len(render_tracks()[1]) + 1


def test_summary_lists_the_same_exclusions_as_the_command(project, run, model, video):
    query = f"{video}#track=1"
    assert "excluded" not in fcformer.search(model, query, video).summary()

    untracked_row = (1, -1, 5, 5, 20, 40)
    save_tracks(video.with_suffix(".txt"), [*render_tracks()[1], untracked_row])
    expected = project.run_json(f"fcformer search {run} {query} --gallery {video}")["excluded"]
    assert [(entry["reason"], entry["row_count"]) for entry in expected] == [("untracked", 1)]
    assert fcformer.search(model, query, video).summary()["excluded"] == expected
    assert fcformer.search(model, "img.jpg", video).summary()["excluded"] == expected
    assert "excluded" not in fcformer.search(model, "img.jpg", "img.jpg").summary()


def save_gallery(file, model, features, **labels):
    padded = np.pad(features, [(0, 0), (0, model.network.feature_size - features.shape[1])])
    np.savez(file, features=padded, model=model.digest, **labels)
    return open_gallery(file, model)


@given(seed=st.integers(0, 2**32), top=st.integers(1, 6), block=st.integers(1, 30))
def test_update_top_k_keeps_the_best_crop_per_track(tmp_path_factory, model, seed, top, block):
    rng = np.random.default_rng(seed)
    track_ids = rng.permutation(np.arange(30) % 7)
    file = tmp_path_factory.getbasetemp() / "tracks.npz"
    gallery = save_gallery(file, model, np.ones((30, 1)), tracks=track_ids, paths=np.arange(30).astype(str))
    tracks = GalleryTracks(gallery, [Query(name, [name], [0]) for name in ("0", "elsewhere")])
    similarities = rng.random((2, 30), np.float32)
    nearest = TopK(2, top)
    for start in range(0, 30, block):
        tracks.update_top_k(
            nearest, similarities[:, start : start + block], np.arange(30)[start : start + block], TopK(2, 1)
        )
    for query, seen_tracks in enumerate(({track_ids[0]}, set())):
        best_rows = [
            row
            for row in np.argsort(-similarities[query])
            if track_ids[row] not in seen_tracks and not seen_tracks.add(track_ids[row])
        ]
        assert nearest.columns[query].tolist() == best_rows[:top]


@pytest.mark.parametrize("is_labeled", [True, False])
@pytest.mark.parametrize("domain_shift", [0, 3])
def test_calibration_from_other_data_is_validated_on_the_gallery(tmp_path, model, capsys, domain_shift, is_labeled):
    rng = np.random.default_rng(0)
    features = normalize_rows(rng.normal(size=(400, 32)) + domain_shift)
    gallery = save_gallery(tmp_path / "g.npz", model, features[:200], **({"ids": np.arange(200)} if is_labeled else {}))
    searches = [SearchRates(size, threshold, {}, {}) for size, threshold in ((1, 0.3), (200, 0.6))]
    (tmp_path / "c.json").write_bytes(
        msgspec.json.encode(Calibration(1, model.digest, 0.001, 0.05, 0.5, {}, 1, searches))
    )
    threshold = resolve_threshold(model, tmp_path / "c.json", gallery)
    warning = capsys.readouterr().err
    assert bool(warning) == bool(domain_shift)
    assert (str(threshold or "`threshold=0.6`") in warning) == bool(domain_shift)
    if not domain_shift:
        assert threshold == 0.6
    elif is_labeled:
        assert 0 < np.mean((features[200:] @ features[:200].T).max(axis=1) >= threshold) <= 0.1
    else:
        assert threshold is None


def test_calibrate_accepts_one_unlabeled_video(project, run):
    shutil.copytree(run, "run")
    save_sequence(Path("site/door.avi"), {1: (0, 0, 1, 40), 2: (1, 1, 1, 80), 3: (2, 2, 1, 80), 4: (0, 0, 41, 80)})
    calibration = project.run_json("fcformer calibrate run --data site --no-occluded")
    # Tracks 1 and 4 never share a frame, so they are not counted.
    assert calibration["pairs"]["clean"]["stranger_pairs"] == 2 * (4 * 40 * 80 + 80 * 80)
    answers = fcformer.search("run", "site", "site").answers
    assert [[hit.track for hit in answer.hits if hit.is_match] for answer in answers] == [["4"], [], [], ["1"]]
    assert all(row["track_threshold"] >= row["threshold"] for row in calibration["searches"])
    shutil.copy("img.jpg", "site")
    assert fcformer.search("run", "img.jpg", "site/img.jpg").threshold is None
