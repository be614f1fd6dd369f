from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.videos import save_sequence

import fcformer
from fcformer import Labelled
from fcformer.metrics.centering import CameraMeans
from fcformer.metrics.similarity import normalize_rows

QUERY = "data/people/query"
GALLERY = "data/people/bounding_box_test"


def make_biased_crops(identity_count, seed=0):
    """Return one crop per identity and each of three cameras, with a camera bias larger than the identity signal."""
    rng = np.random.default_rng(seed)
    ids, cameras = np.divmod(np.arange(3 * identity_count), 3)
    features = rng.normal(size=(identity_count, 32))[ids] + 1.5 * rng.normal(size=(3, 32))[cameras]
    return Labelled(features, ids, cameras)


def test_centering_removes_camera_bias():
    crops = make_biased_crops(300)
    assert fcformer.score(crops, crops)["rank1"] < 10
    assert fcformer.score(*fcformer.centre_cameras(crops, crops))["rank1"] > 95


def test_centering_accepts_tensors():
    crops = make_biased_crops(20)
    tensors = Labelled(*map(torch.tensor, crops[:3]))
    np.testing.assert_array_equal(*(fcformer.centre_cameras(split, split)[0].features for split in (crops, tensors)))


@pytest.mark.parametrize("change", [{"cameras": [1, 2]}, {"features": np.ones(60)}, {"features": np.ones((60, 3))}])
def test_centering_rejects_mismatched_shapes(change):
    crops = make_biased_crops(20)
    for splits in ((crops, crops._replace(**change)), (crops._replace(**change), crops)):
        with pytest.raises(fcformer.InputError, match="`cameras`"):
            fcformer.centre_cameras(*splits)


def test_centering_preserves_feature_of_single_crop_camera():
    crops = make_biased_crops(300)
    crops = crops._replace(cameras=["door", *crops.cameras[1:]])
    centered, _ = fcformer.centre_cameras(crops, crops)
    assert centered.features[0] @ normalize_rows(crops.features)[0] > 0.7


@given(st.lists(st.sampled_from([1, "01", 2.0, "door", "", None, np.nan]), max_size=20), st.integers(1, 9))
def test_camera_means_ignore_block_size_and_label_spelling(cameras, block):
    cameras = [1, 2, *cameras]
    features = normalize_rows(np.random.default_rng(0).normal(1, size=(len(cameras), 8)).astype(np.float32))
    expected = CameraMeans(
        [{1: "1", "01": "1", 2: "2", "door": "door"}.get(camera, "") for camera in cameras], [features]
    )
    blockwise = CameraMeans(cameras, np.split(features, range(block, len(features), block)))
    np.testing.assert_allclose(
        blockwise.subtract(features, blockwise.gallery_camera_indices),
        expected.subtract(features, expected.gallery_camera_indices),
        atol=1e-5,
    )


def test_centering_treats_queries_independently():
    crops = make_biased_crops(20)
    alone, _ = fcformer.centre_cameras(crops.take(np.array([4])), crops)
    np.testing.assert_allclose(alone.features[0], fcformer.centre_cameras(crops, crops)[0].features[4], atol=1e-6)


def test_eval_centers_run_and_embeddings_equally(project, run):
    project.run_json(f"fcformer embed {run} {QUERY} -o q.npz")
    project.run_json(f"fcformer embed {run} {GALLERY} -o g.npz")
    centered = project.run_json(f"fcformer eval {run} --no-cameras --centre-cameras")
    assert project.run_json("fcformer eval --query q.npz --gallery g.npz --centre-cameras")["mAP"] == pytest.approx(
        centered["mAP"]
    )


@pytest.mark.parametrize("gallery", [GALLERY, "g.npz"])
def test_search_ranks_by_centered_and_thresholds_by_original_similarity(project, run, gallery):
    project.run_json(f"fcformer embed {run} {QUERY} -o q.npz")
    project.run_json(f"fcformer embed {run} {GALLERY} -o g.npz")
    original = [Labelled(*(np.load(file)[name] for name in Labelled._fields[:3])) for file in ("q.npz", "g.npz")]
    centered = fcformer.centre_cameras(*original)
    result = project.run_json(f"fcformer search {run} {QUERY} --gallery {gallery} --centre-cameras --threshold 0.5")
    for index, query in enumerate(result["queries"]):
        before, after = (splits[1].features @ splits[0].features[index] for splits in (original, centered))
        rows = [hit["row"] for hit in query["hits"]]
        assert [hit["recovered"] for hit in query["hits"]] == pytest.approx(after[rows], abs=1e-4)
        assert after[rows[:5]] == pytest.approx(np.sort(after)[::-1][:5], abs=1e-4)
        assert [hit["similarity"] for hit in query["hits"]] == pytest.approx(before[rows], abs=1e-4)
        assert query["nobody"] == (before.max() < 0.5)


def test_search_warns_about_unknown_query_camera(project, run):
    command = f"fcformer search {run} img.jpg --gallery {GALLERY} --centre-cameras"
    assert "--camera" in project.run_command(command).stderr
    assert "--camera" not in project.run_command(f"{command} --camera 1").stderr


@pytest.mark.parametrize("query", ["site", "site/north/door.avi", "site/north/door.avi#track=1"])
def test_search_resolves_video_query_to_gallery_camera(project, run, query):
    save_sequence(Path("site/north/door.avi"))
    save_sequence(Path("site/south/door.avi"))
    result = project.run_command(f"fcformer search {run} {query} --gallery site --centre-cameras")
    assert result.exit_code == 0
    assert "--camera" not in result.stderr


def test_search_reads_query_cameras_from_csv(project, run):
    Path("lists").mkdir()
    Path("lists/who.csv").write_text("path,id,camera\n../img.jpg,ana,2\n")
    command = f"fcformer search {run} {{}} --gallery {GALLERY} --centre-cameras"
    listed, named = (
        project.run_json(command.format(query))["queries"][0] for query in ("lists/who.csv", "img.jpg --camera 2")
    )
    assert listed["hits"] == named["hits"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gallery img.jpg --centre-cameras", "two cameras or more"),
        (f"--gallery {GALLERY} --camera 1", "Pass both"),
        (f"--gallery {GALLERY} --centre-cameras --recover", "--recover or --centre-cameras"),
    ],
)
def test_search_rejects_invalid_centering_options(project, run, options, message):
    assert message in project.expect_error(f"fcformer search {run} img.jpg {options}")
