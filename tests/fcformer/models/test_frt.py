"""FRT's feature extractor, and recovery through the commands."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.posing import SMALL_FRT, STANDING, estimate_standing_poses, write_results
from support.stopping import interrupt_at_step, read_run_outputs

import fcformer
from fcformer import InputError, Labelled, Recovery
from fcformer.data.augment import AugmentParams, arrange_views, flip_and_shift, move_keypoints
from fcformer.models.factory import build_network
from fcformer.models.losses import identity_loss, triplet_loss
from fcformer.models.network import ModelSpec
from fcformer.pose import FLIPPED_JOINT_INDICES
from fcformer.recipes import load_recipe, override_recipe
from fcformer.training import stage
from fcformer.training.optimizer import compute_lr_schedule
from fcformer.workflows.ablation.scorer import subsample_gallery

SET_OPTIONS = " ".join(f"--set {setting}" for setting in [*SMALL_FRT, "pose=poses.json", "precision=fp32"])


@pytest.fixture(scope="module")
def frt(market, library, tmp_path_factory):
    directory = tmp_path_factory.mktemp("frt")
    overrides = [*SMALL_FRT, f"pose={write_results(directory / 'secret-poses.json', market)}"]
    return fcformer.train(market, library.path, "frt-cpu", overrides, directory / "run")


def test_frt_recipe_has_published_shapes_and_schedule():
    with torch.device("meta"):
        model = build_network(ModelSpec(load_recipe("frt").model, 751, ())).eval()
        images = torch.empty(2, 3, 384, 128)
        assert model.trunk(images).shape == (2, 2048, 24, 8)
        assert [tensor.shape for tensor in model.extract_features(images, None, torch.empty(2, 17, 3))] == [
            (2, 2048),
            (2, 4),
        ]
    rates = compute_lr_schedule(load_recipe("frt").optim, 120 * 202)
    np.testing.assert_allclose(rates[[2000, 40 * 202 - 1, 40 * 202, 90 * 202]], np.array([1, 1, 0.1, 0.01]) * 3.5e-4)


def test_frt_pools_regions_at_joints_and_zeroes_low_confidence_regions(frt):
    network = fcformer.load(frt, "cpu").network
    keypoints = torch.tensor(STANDING).float().repeat(3, 1, 1)
    rows = network.compute_pooling_weights(keypoints, 24, 8)[0].view(3, 24, 8).sum(dim=-1) @ (torch.arange(24) / 24)
    assert 0 < rows[0] < 0.2 < rows[1] < 0.6 < rows[2]
    keypoints[1, 13:, 2] = 0.1
    keypoints[2] = 0
    features, visibilities = network.extract_features(torch.rand(3, 3, 64, 32), None, keypoints)
    torch.testing.assert_close(visibilities[1], torch.tensor([(8 * 0.9 + 0.4) / 12, 0.9, 0.9, 0.1]))
    lengths = torch.tensor([[1.0, 1, 1, 1], [1, 1, 1, 0], [1, 0, 0, 0]])
    torch.testing.assert_close(features.view(3, 4, -1).norm(dim=-1), lengths / lengths.norm(dim=1, keepdim=True))


@pytest.mark.parametrize("seed", range(8))
def test_move_keypoints_follows_augmented_pixels(seed):
    rng = np.random.default_rng(seed)
    crop = torch.zeros(1, 64, 32, 3, dtype=torch.uint8)
    row = rng.integers(8, 30)
    column = rng.integers(10, 22)
    flip = seed % 2
    kept_rows = rng.integers(40, 65)
    crop[0, row, column] = 255
    keypoints = torch.zeros(1, 17, 3)
    keypoints[0, 5] = torch.tensor([(column + 0.5) / 32, (row + 0.5) / 64, 0.8])
    shift = dict(zip(("shift_y", "shift_x"), rng.integers(-4, 5, 2), strict=True))
    box = {"is_cropped": 1, "kept_rows": kept_rows, "first_column": rng.integers(4), "kept_columns": 28}
    choices = {"flip": flip, "is_occluded": 1, **shift, **box}
    batch = torch.tensor([[choices.get(name, 0) for name in AugmentParams._fields]])
    moved = flip_and_shift(crop, batch)
    view = arrange_views(moved, moved, batch, views=1)[0, 0]
    x, y, confidence = move_keypoints(keypoints, batch, torch.zeros(1, 1, 64, 32), torch.tensor(FLIPPED_JOINT_INDICES))[
        0, 5 + flip
    ]
    assert view[int(y * 64), int(x * 32)] > 0.7 * view.max()
    assert confidence == pytest.approx(0.8)
    assert not move_keypoints(keypoints, batch, (view > 0).float()[None, None], torch.tensor(FLIPPED_JOINT_INDICES))[
        ..., 2
    ].any()


def test_cosine_margin_raises_only_frt_identity_loss():
    recipe = load_recipe("frt", ["pretrained=false", "backbone=resnet10t", "cosine_classifiers=true"])
    model = build_network(ModelSpec(recipe.model, 4, ()))
    labels = torch.arange(8) // 2
    outputs = model(torch.rand(8, 3, 64, 32), labels, torch.rand(8, 17, 3))
    without_margin, with_margin = (
        model.loss(outputs, labels, None, override_recipe(recipe, [f"cosine_margin={margin}"]).loss)
        for margin in (0, 0.2)
    )
    assert with_margin["identity"] > without_margin["identity"] + 0.5
    assert with_margin["triplet"] == without_margin["triplet"]


def test_losses_ignore_masked_parts():
    labels = torch.tensor([0, 0, 1, 1, 1])
    points = torch.tensor([0.0, 3, 2, 9, 50]).view(5, 1, 1).requires_grad_()
    valid_mask = torch.tensor([True, True, True, False, False])[:, None]
    # Sample 2 has no visible positive, so it is used only as a negative.
    assert triplet_loss(points, points, labels, "plain", 0.3, (valid_mask, valid_mask)).item() == pytest.approx(1.8)
    logits = torch.randn(5, 1, 2)
    assert identity_loss(logits, labels, 0, valid_mask) == pytest.approx(identity_loss(logits[:3], labels[:3]))
    fully_masked_loss = triplet_loss(points, points, labels, "plain", 0.3, (valid_mask & False,) * 2)
    assert fully_masked_loss.item() == 0
    assert torch.autograd.grad(fully_masked_loss, points)[0].abs().sum().item() == 0


@pytest.mark.parametrize(("recipe", "method"), [("frt", "paper"), ("frt-cpu", "mixing")])
def test_run_resumed_in_every_stage_equals_uninterrupted_run(project, monkeypatch, recipe, method):
    monkeypatch.setattr(stage, "_TIMED_STEPS", 1)
    write_results(Path("poses.json"), "data/people")
    command = f"fcformer train --device cpu --recipe {recipe} --no-report {SET_OPTIONS} --set method={method}"
    project.run_json(f"{command} -o unbroken")
    for step in (5, 10, 12):  # 8 steps of the extractor, and 3 of each stage
        interrupt_at_step(project, step, f"{command} -o stopped --resume")
    keypoints = Path("poses.json").read_text()
    Path("poses.json").write_text(keypoints.replace("0.9", "0.8"))
    assert "keypoints" in project.expect_error("fcformer train --resume -o stopped")
    Path("poses.json").write_text(keypoints)
    project.run_json("fcformer train --resume -o stopped --device cpu --no-report")
    assert read_run_outputs("stopped") == read_run_outputs("unbroken")
    assert [(line["stage"], line["step"]) for line in read_run_outputs("stopped")[1]] == [
        (0, 4),
        (0, 8),
        (1, 11),
        (2, 14),
    ]


def test_eval_reports_every_recovery_variant(project, frt):
    result = project.run_json(f"fcformer eval {frt}")
    methods = result.pop("methods")
    assert list(methods) == ["E", "E+G", "E+T", "E+G+T", "E+G+T, other cameras", "E, query expansion", "E, re-ranking"]
    assert methods["E+G+T"] == result != methods["E"] == project.run_json(f"fcformer eval {frt} --no-recover")
    assert methods["E, re-ranking"] == project.run_json(f"fcformer eval {frt} --no-recover --rerank")
    assert project.run_json(f"fcformer eval {frt} --rerank")["mAP"] not in (
        result["mAP"],
        methods["E, re-ranking"]["mAP"],
    )
    table = project.run_command(f"fcformer eval {frt}").stdout
    assert all(name in table for name in methods)


def test_frt_files_omit_pose_path_and_commands_require_pose(project, frt):
    assert "with recovery" in (frt / "report.html").read_text()
    assert not any(b"secret" in (frt / name).read_bytes() for name in ("model.safetensors", "report.html"))
    shutil.copy(frt / "model.safetensors", ".")
    assert "Pass --pose" in project.expect_error("fcformer eval model.safetensors")
    write_results(Path("poses.json"), "data/people")
    assert project.run_json("fcformer eval model.safetensors --pose poses.json") == project.run_json(
        f"fcformer eval {frt}"
    )
    assert re.search(r"poses\.json.*img\.jpg.*image_id", project.expect_error(f"fcformer embed {frt} img.jpg"))
    assert re.search(r"FRT.*ONNX.*pose", project.expect_error(f"fcformer export {frt}"))
    assert re.search(r"poses\.json.*--pose", project.expect_error(f"fcformer stress {frt}"))
    assert "--feature" in project.expect_error(f"fcformer eval {frt} --feature global")


def test_stress_estimates_pose_after_pasting(frt, library, market):
    seen = []
    model = fcformer.load(
        frt, pose=lambda crops: seen.extend(crop.tobytes() for crop in crops) or estimate_standing_poses(crops)
    )
    rows = fcformer.stress(model, market, library, by="coverage").rows["coverage"]
    assert len(set(seen)) == 15 + 15 * len(rows)
    assert rows[0].mAP == pytest.approx(fcformer.evaluate(frt)["mAP"], abs=0.01)


def test_frt_uses_global_feature_without_keypoints(frt, market):
    model = fcformer.load(frt, pose=lambda crops: np.zeros((len(crops), 17, 3)))
    features, visibilities = model.describe(market / "query")
    assert not visibilities.any()
    assert not features[:, 16:].any()
    hits = fcformer.search(model, market / "query", market / "bounding_box_test").answers[0].hits
    assert np.isfinite([(hit.similarity, hit.recovered) for hit in hits]).all()


@pytest.mark.parametrize("kind", ["frt", "run"])
def test_search_recovery_equals_eval_for_directory_and_file(project, request, kind):
    run = request.getfixturevalue(kind)
    gallery = "data/people/bounding_box_test"
    project.run_json(f"fcformer embed {run} {gallery} -o g.npz")
    model = fcformer.load(run)
    stored = np.load("g.npz")
    assert stored["parts"].tolist() == model.network.part_names
    query_descriptors = model.describe("data/people/query")
    splits = [
        Labelled(features, [0] * 15, visibilities=visibilities)
        for features, visibilities in (query_descriptors, (stored["features"], stored["visibilities"]))
    ]
    expected = model.recoverer.recover_queries(*splits, Recovery()).features @ stored["features"].T
    plain = query_descriptors.features @ stored["features"].T
    for source in (gallery, "g.npz"):
        result = project.run_json(
            f"fcformer search {run} data/people/query --gallery {source} --recover --threshold 0.5"
        )
        for query, answer in enumerate(result["queries"]):
            rows, recovered, similarities, verdicts = (
                [hit[key] for hit in answer["hits"]] for key in ("row", "recovered", "similarity", "is_match")
            )
            np.testing.assert_allclose(recovered, -np.sort(-expected[query])[:10], atol=1e-4)
            np.testing.assert_allclose(similarities, plain[query, rows], atol=1e-5)
            assert verdicts == [similarity >= 0.5 for similarity in similarities]
    np.savez("bad.npz", **{**stored, "visibilities": stored["visibilities"] * np.nan})
    assert "from 0 to 1" in project.expect_error(f"fcformer search {run} data/people/query --gallery bad.npz --recover")


def test_recovery_does_not_change_no_match_decision(run, market):
    def search_answers(**options):
        return fcformer.search(run, market / "query", market / "bounding_box_train", top=1, **options).answers

    best = [answer.hits[0] for answer in search_answers()]
    assert [hit.row for hit in best] != [answer.hits[0].row for answer in search_answers(recover=True)]
    for hit in best:
        threshold = hit.similarity - 1e-5
        expected = [top_hit.similarity < threshold for top_hit in best]
        assert [answer.nobody for answer in search_answers(recover=True, threshold=threshold)] == expected


def test_fine_tuning_preserves_network_type_and_pose(project, frt, run):
    project.run_json(f"fcformer train --from {frt} --recipe frt-cpu --set people=4 --set epochs=0 --no-report -o tuned")
    assert load_recipe("tuned/recipe.toml").model.pose == load_recipe(frt / "recipe.toml").model.pose
    assert re.search(
        "'fcformer'.*frt-cpu.*'frt'", project.expect_error(f"fcformer train --from {run} --recipe frt-cpu")
    )
    assert re.search("'frt'.*tiny.*'fcformer'", project.expect_error(f"fcformer train --from {frt} --recipe tiny"))


def test_fcformer_recovery_is_opt_in_and_requires_trained_feature(project, run):
    plain = project.run_json(f"fcformer eval {run}")
    recovered = project.run_json(f"fcformer eval {run} --recover --occluded")
    assert "methods" not in plain
    occluded = project.run_json(f"fcformer eval {run} --occluded")
    del occluded["library"], occluded["library_checksum"]
    assert occluded != plain
    del occluded["without_cameras"]
    assert recovered["methods"]["E"] == occluded
    assert re.search("stage_steps.*--feature", project.expect_error(f"fcformer eval {run} --recover --feature global"))
    assert re.search("--pose.*FCFormer", project.expect_error(f"fcformer eval {run} --pose mediapipe"))
    Path("one").mkdir()
    shutil.copy("img.jpg", "one")
    assert len(project.run_json(f"fcformer search {run} img.jpg --gallery one --recover")["queries"][0]["hits"]) == 1
    with pytest.raises(InputError, match=r"`recover`.*graph"):
        fcformer.search(run, "img.jpg", "one", recover=Recovery(rescore=True))


def test_visibility_probe_learns_from_paste_masks(create_trainer):
    """A two-block model trained for seconds can detect only pastes that are not harmonized."""
    plain_pastes = ["crop=0", "colour=0", "bystanders=0", "surfaces=0", "rule=box", "realism=false"]
    trainer = create_trainer("epochs=40", "depth=2", "decoder_depth=0", "feature=occluded", *plain_pastes)
    while trainer.steps_left:
        trainer.step()
    batch = next(trainer.loader.iter_batches(0))
    visibilities = trainer.model.eval().extract_features(batch.views, batch.cameras.repeat(2)).visibilities.detach()
    assert (
        np.corrcoef(visibilities.flatten(), 1 - batch.masks.reshape(len(visibilities), 4, -1).mean(dim=-1).flatten())[
            0, 1
        ]
        > 0.3
    )


def test_explain_renders_only_frt_figures(project, frt):
    files = fcformer.explain(fcformer.load(frt, pose=estimate_standing_poses))
    assert list(files) == ["ranking", "neighbours"]
    assert Image.open(files["neighbours"]).width > 12 * 88
    assert re.search("'tsne'.*FCFormer.*--figures", project.expect_error(f"fcformer explain {frt} --figures tsne"))


def test_frt_ablations_reuse_one_run(project):
    write_results(Path("poses.json"), "data/people")
    names = ("stages", "neighbours", "repeats", "gallery", "threshold --rows 20,50")
    tables = [project.run_json(f"fcformer ablate frt-{name} --no-report {SET_OPTIONS}")["rows"] for name in names]
    stages, neighbors, repeats, _, thresholds = tables
    runs = [row["seeds"][0]["run"] for table in tables for row in table]
    assert len(set(runs)) == 2
    assert json.loads(Path(runs[0], "run.json").read_text())["library"] is None
    methods = project.run_json(f"fcformer eval {runs[0]}")["methods"]
    assert [row["mAP"] for row in stages[:4]] == pytest.approx([scores["mAP"] for scores in methods.values()][:4])
    assert neighbors[2]["mAP"] == repeats[2]["mAP"] == thresholds[0]["mAP"] == stages[3]["mAP"] != neighbors[0]["mAP"]
    assert re.search("frt-stages.*tiny.*frt-cpu", project.expect_error("fcformer ablate frt-stages --recipe tiny"))


def test_thin_keeps_distractors_and_gives_nested_subsets():
    ids = np.array(list("aaaabbbbzzzz"))
    gallery = Labelled(np.arange(12), ids, ids, ids, ids, ids)
    fewer, more = (subsample_gallery(gallery, np.array(["a", "b"]), max_crops) for max_crops in (1, 3))
    assert "".join(fewer.ids) == "abzzzz"
    assert "".join(more.ids) == "aaabbbzzzz"
    assert set(fewer.features) < set(more.features)
