import itertools
import pickle
import re
from pathlib import Path

import joblib
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image, ImageSequence

import fcformer
from fcformer.inference import embedder
from fcformer_io.images import decode_in_chunks, read_rgb
from fcformer_io.reid import find_data


@pytest.fixture(scope="module")
def model(run):
    return fcformer.load(run, device="cpu")


@pytest.fixture(scope="module")
def paths(market):
    return find_data(market).train.paths


def test_embed_returns_ordered_unit_features_independent_of_batch(model, paths):
    features = model.embed(paths)
    assert features.shape == (72, 13 * 64)
    assert features.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(model.embed(str(paths[40])), features[40:41], atol=1e-5)
    assert np.abs(features[40] - features[41]).max() > 1e-3
    assert model.embed([]).shape == (0, 13 * 64)


def test_embed_matches_network_output(model, paths):
    images = model.to_input(next(decode_in_chunks(paths, 64, 32)))
    np.testing.assert_allclose(
        model.embed(paths[:32]), model.network.extract_features(images, torch.tensor([-1])).features.detach(), atol=1e-5
    )


def test_embed_gives_equal_features_for_every_input_type(model, paths):
    with Image.open(paths[0]) as image:
        array = np.array(image)
        tensor = torch.from_numpy(array).permute(2, 0, 1)
        features = model.embed([paths[0], image, array, array / 255, tensor, tensor / 255])
    np.testing.assert_allclose(features, model.embed(tensor.expand(6, -1, -1, -1)), atol=1e-5)


def test_embed_treats_unseen_camera_as_unknown(model, paths):
    known, unseen, absent = model.embed(paths[:1] * 3, cameras=[1, 99, None])
    np.testing.assert_allclose([unseen, absent], model.embed(paths[:1] * 2), atol=1e-5)
    np.testing.assert_allclose(model.embed(paths[0], cameras=1)[0], known, atol=1e-5)
    assert np.abs(known - absent).max() > 1e-3
    with pytest.raises(fcformer.InputError, match=r"\b3 images.*\b1 cameras"):
        model.embed(paths[:3], cameras=[1])


def test_model_file_is_self_contained_and_has_no_paths(model, run, paths, tmp_path):
    content = (run / "model.safetensors").read_bytes()
    (tmp_path / "shared.safetensors").write_bytes(content)
    np.testing.assert_array_equal(
        fcformer.load(tmp_path / "shared.safetensors", "cpu").embed(paths), model.embed(paths)
    )
    assert paths[0].parents[1].name.encode() not in content


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-100], "damaged"),
        (lambda content: pickle.dumps({}), "not one of our models"),
        (lambda content: safetensors.torch.save({"weight": torch.zeros(1)}), "another program"),
        (lambda content: content.replace(b'format_version\\":1', b'format_version\\":9'), "format version 9"),
    ],
)
def test_load_rejects_invalid_model_files(run, tmp_path, damage, message):
    (tmp_path / "model.safetensors").write_bytes(damage((run / "model.safetensors").read_bytes()))
    with pytest.raises(fcformer.InputError, match=message):
        fcformer.load(tmp_path)


def test_embed_keeps_order_of_directories_and_generators(model, market, paths):
    expected = model.embed(paths)
    buffer = np.empty((128, 64, 3), np.uint8)

    def iter_frames():  # reuses one buffer, as a video reader does
        for path in paths:
            buffer[:] = read_rgb(path)
            yield buffer

    assert fcformer.list_images(paths[0].parent) == list(map(str, paths))
    for images in (paths[0].parent, [str(paths[0].parent)], iter_frames()):
        np.testing.assert_allclose(model.embed(images), expected, atol=1e-5)


def test_embed_copies_pil_images_before_prefetching(model, paths, tmp_path):
    def open_images():
        for path in paths[:8]:
            with Image.open(path) as image:
                yield image

    first, *rest = (Image.fromarray(read_rgb(path)) for path in paths[:8])
    first.save(tmp_path / "clip.tif", save_all=True, append_images=rest)
    with Image.open(tmp_path / "clip.tif") as clip:
        for images in (open_images(), ImageSequence.Iterator(clip)):
            np.testing.assert_allclose(model.embed(images), model.embed(paths[:8]), atol=1e-5)
    (tmp_path / "cut.jpg").write_bytes(paths[0].read_bytes()[:1500])
    with Image.open(tmp_path / "cut.jpg") as truncated, pytest.raises(fcformer.InputError, match=r"cut\.jpg"):
        model.embed(truncated)


@pytest.mark.parametrize(("has_bf16", "expected_vit_precision"), [(True, "bf16"), (False, "fp32")])
def test_cpu_default_precision_is_bf16_only_for_vit(
    run, default_precision, create_trainer, monkeypatch, has_bf16, expected_vit_precision
):
    convnet = create_trainer("backbone=resnet18", "streams=single").model
    monkeypatch.setattr(embedder, "select_default_precision", default_precision)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert fcformer.load(run, "cpu").precision == expected_vit_precision
    assert default_precision(convnet, torch.device("cpu")) == "fp32"


def test_embed_in_batches_bounds_prefetching(model):
    read_counter = itertools.count()
    frames = (np.zeros((8, 8, 3), np.uint8) for _ in read_counter)
    assert len(next(model.embed_in_batches(frames))) == 32
    assert next(read_counter) < 2000


def test_decode_in_chunks_is_equal_in_processes_and_threads(paths, tmp_path):
    expected = np.concatenate(list(decode_in_chunks(paths, 96, 96)))
    np.testing.assert_array_equal(np.concatenate(list(decode_in_chunks(paths, 96, 96, processes_after=32))), expected)
    with pytest.raises(fcformer.InputError, match=r"gone\.jpg"):
        list(decode_in_chunks([*paths, tmp_path / "gone.jpg"], 96, 96, processes_after=0))
    assert joblib.Parallel(2)(joblib.delayed(abs)(index) for index in (-1, -2)) == [1, 2]


@pytest.mark.cuda
def test_cuda_features_match_cpu(model, run, paths):
    repeated_paths = paths * 40
    np.testing.assert_allclose(
        fcformer.load(run, "cuda", "fp32").embed(repeated_paths), model.embed(repeated_paths), atol=2e-3
    )


def test_feature_option_selects_a_subset_of_heads(model, run, paths):
    small = fcformer.load(run, "cpu", feature="occluded + global")
    full = model.embed(paths[:3])
    small.network.decoder = small.network.holistic_head = small.network.completed_head = None
    expected = np.hstack([full[:, :64], full[:, 5 * 64 : 9 * 64]])
    np.testing.assert_allclose(small.embed(paths[:3]), expected / np.linalg.norm(expected, axis=1)[:, None], atol=1e-5)
    assert fcformer.load(run, "cpu").digest == model.digest != fcformer.load(run, "cpu", feature="global").digest
    with pytest.raises(fcformer.InputError, match=r"global\+holistic\+occluded\+completed"):
        fcformer.load(run, feature="globl")


def test_embed_command_output_scores_like_eval(project, run, model):
    for name, directory in {"q": "query", "g": "bounding_box_test"}.items():
        assert project.run_json(f"fcformer embed {run} data/people/{directory} -o {name}.npz")["images"] == 15
    with np.load("g.npz") as stored:
        np.testing.assert_allclose(stored["features"], model.embed(stored["paths"].tolist()), atol=1e-5)
    expected = project.run_json(f"fcformer eval {run} --no-cameras")
    scores = project.run_json("fcformer eval --query q.npz --gallery g.npz")
    assert scores.pop("interval")["mAP"] == pytest.approx(expected.pop("interval")["mAP"])
    assert scores == pytest.approx(expected)
    project.run_json(f"fcformer embed {run} data/people/query -o other.npz --feature global")
    assert re.search(r"other\.npz.*g\.npz", project.expect_error("fcformer eval --query other.npz --gallery g.npz"))


def test_skip_broken_keeps_rows_aligned_with_labels(project, run, model, paths):
    for index, path in enumerate(paths[:40]):
        directory = Path("mine", ("Zo\u00eb", "\u5f20")[index % 2], "walk")
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{index}.jpg").write_bytes(path.read_bytes()[: 900 if index == 2 else None])
    assert "2.jpg" in project.expect_error(f"fcformer embed {run} mine")
    assert project.run_json(f"fcformer embed {run} mine img.jpg --skip-broken")["skipped"] == 1
    with np.load("embeddings.npz") as stored:
        files = list(map(Path, stored["paths"]))
        np.testing.assert_allclose(stored["features"], model.embed(files), atol=1e-5)
        assert stored["ids"].tolist() == [file.parents[1].name for file in files[:39]] + [""]
        assert "cameras" not in stored
        assert stored["tracks"][0] == "walk"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("empty", "no image in"),
        ("gone", "no image or directory"),
        ("img.jpg -o a.txt", ".npz"),
        ("data/library.oil", "not an image"),
    ],
)
def test_embed_command_rejects_invalid_arguments(project, run, arguments, message):
    Path("empty").mkdir()
    assert message in project.expect_error(f"fcformer embed {run} {arguments}")
