"""Tracks that never co-occur may be one person, so no loss uses them as negatives."""

import itertools
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fcformer
from fcformer.data.sampler import PKSampler
from fcformer.data.training_set import Samples
from fcformer.descriptors import Descriptors
from fcformer.models.factory import build_network
from fcformer.models.losses import identity_loss, triplet_loss
from fcformer.models.network import ModelSpec
from fcformer.models.recovery.losses import FeatureBank, GraphLoss, QueryBatch, TransformerLoss
from fcformer.models.recovery.stages import RecoveryStages
from fcformer.recipes import load_recipe
from fcformer.recipes.settings import BatchSettings
from fcformer.training.recovery import _sample_bank_crops
from fcformer_io.reid import find_data
from fcformer_io.reid.frame_metadata import FRAME_METADATA_DTYPE

LABELS = torch.arange(3).repeat_interleave(2)
ALL_NEGATIVES = LABELS[:, None] != torch.arange(3)


def create_tracks(count, group_size=4, frame_count=4):
    """Return the samples of one video with `count` tracks, which appear in consecutive groups of `group_size`."""
    labels = np.arange(count).repeat(frame_count)
    frame_metadata = np.zeros(len(labels), FRAME_METADATA_DTYPE)
    frame_metadata["frame"] = labels // group_size * frame_count + np.arange(len(labels)) % frame_count + 1
    zeros = np.zeros_like(labels)
    return Samples(np.arange(len(labels)), labels, zeros, labels, frame_metadata, zeros, ())


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Six pairs of tracks, one pair after another."""
    directory = tmp_path_factory.mktemp("video")
    (directory / "img1").mkdir()
    (directory / "gt").mkdir()
    rng = np.random.default_rng(0)
    rows = []
    for frame in range(36):
        Image.fromarray(rng.integers(256, size=(80, 100, 3), dtype=np.uint8)).save(
            directory / f"img1/{frame + 1:06}.jpg"
        )
        rows += [f"{frame + 1},{frame // 6 * 2 + side + 1},{5 + 50 * side},5,32,64,1,1,1\n" for side in (0, 1)]
    (directory / "gt/gt.txt").write_text("".join(rows))
    (directory / "seqinfo.ini").write_text("[Sequence]\nframeRate=1\n")
    return directory


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_identity_loss_uses_only_known_negatives(smoothing):
    logits = torch.randn(1, 2, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    labels = torch.tensor([0])
    loss = identity_loss(logits, labels, smoothing, negative_mask=torch.tensor([[False, True, False, True]]))
    torch.testing.assert_close(loss, identity_loss(logits[..., [0, 1, 3]], labels, smoothing))
    loss.backward()
    assert not logits.grad[..., 2].any()


def test_triplet_loss_skips_nearer_ambiguous_track():
    points = torch.tensor([0.0, 1.0, 5.0, 6.0, 0.5, 0.6])[:, None, None]
    negative_mask = torch.tensor([[0, 1, 0], [1, 0, 0], [0, 0, 0]]).bool()[LABELS]
    loss = triplet_loss(points, points, LABELS, "plain", 10, negative_mask=negative_mask)
    assert loss.item() == pytest.approx(10 + 1 - 4.5)


@pytest.mark.parametrize(("recipe", "overrides"), [("tiny", []), ("tiny", ["streams=single"]), ("frt-cpu", [])])
def test_network_losses_are_zero_without_negatives(recipe, overrides):
    settings = load_recipe(recipe, ["image_size=64,32", "pretrained=false", *overrides])
    torch.manual_seed(0)
    model = build_network(ModelSpec(settings.model, 3, ()))
    images = torch.rand(6 * settings.model.views, 3, 64, 32)
    outputs = model(images, torch.zeros(6, dtype=torch.int64), torch.rand(6, 17, 3))

    def compute_terms(negative_mask):
        terms = model.loss(outputs, LABELS, torch.zeros_like(images[:, :1]), settings.loss, negative_mask)
        return {name: value.item() for name, value in terms.items() if name not in ("completion", "visibility")}

    assert compute_terms(ALL_NEGATIVES) == pytest.approx(compute_terms(None), rel=1e-4)
    assert all(compute_terms(None).values())
    assert not any(compute_terms(ALL_NEGATIVES & False).values())


@pytest.mark.parametrize("method", ["mixing", "paper"])
def test_recovery_losses_are_zero_without_negatives(method):
    recipe = load_recipe("tiny", [f"method={method}", "wrong_neighbours=2", "neighbours=2"])
    torch.manual_seed(0)
    crops = Descriptors(torch.nn.functional.normalize(torch.randn(6, 32)), torch.ones(6, 2))
    bank = FeatureBank(crops, crops, LABELS, torch.zeros_like(LABELS))
    stages = RecoveryStages(recipe.recovery, 2, 16, 3).eval()
    objectives = GraphLoss(stages, bank, recipe.loss), TransformerLoss(stages, bank, recipe.loss, lambda x: x[..., :3])

    def compute_terms(negative_mask):
        torch.manual_seed(0)
        batch = QueryBatch(torch.arange(6), torch.zeros(6, dtype=torch.bool), negative_mask)
        return {name: value.item() for objective in objectives for name, value in objective(batch).items()}

    assert compute_terms(ALL_NEGATIVES) == pytest.approx(compute_terms(None), rel=1e-4)
    assert all(compute_terms(None).values())
    assert not any(compute_terms(ALL_NEGATIVES & False).values())


def test_sampler_finds_negatives_in_long_video_with_bounded_memory():
    samples = create_tracks(20_000)
    create_tracks(8).find_negatives()  # scipy is imported outside the measurement
    tracemalloc.start()
    negatives = samples.find_negatives()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000**2 / 20
    sampler = PKSampler(samples.labels, BatchSettings(16, 4), negatives)
    sampler.steps = 20
    for identities in samples.labels[sampler.sample_epoch(np.random.default_rng(0))[:, ::4]]:
        assert len(set(identities)) == 16
        assert negatives.get_negative_mask(identities)[:, identities].any(axis=1).all()
    banked = np.unique(samples.labels[_sample_bank_crops(samples, 160, np.random.default_rng(0))])
    assert negatives.get_negative_mask(banked)[:, banked].any(axis=1).all()


def test_sampler_skips_isolated_track_and_rejects_only_isolated_tracks():
    samples = create_tracks(9)
    sampler = PKSampler(samples.labels, BatchSettings(2, 4), samples.find_negatives())
    assert set(samples.labels[sampler.sample_epoch(np.random.default_rng(0))].flat) == set(range(8))
    alone = create_tracks(9, group_size=1)
    with pytest.raises(fcformer.InputError, match=r"people\.csv"):
        PKSampler(alone.labels, BatchSettings(2, 4), alone.find_negatives())


def test_identities_of_different_datasets_are_negatives(video, market):
    assert Samples.from_datasets([find_data(market)]).find_negatives() is None
    negative_mask = (
        Samples.from_datasets([find_data(video), find_data(market)]).find_negatives().get_negative_mask(np.arange(20))
    )
    assert negative_mask[:8, :8].sum(axis=1).tolist() == [1] * 8
    assert negative_mask[:8, 8:].all()
    assert negative_mask[8:].sum(axis=1).tolist() == [19] * 12


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_loader_sets_negative_mask_per_batch(create_trainer, video, device):
    settings = "people=4", "images=2", "epochs=2", "compile=false"
    trainer = create_trainer(*settings, data=video, device=device)
    names = np.unique(find_data(video).train.ids).astype(str)
    pairs = torch.tensor([(int(re.search(r"\d+$", name)[0]) - 1) // 2 for name in names])
    for batch in itertools.islice(trainer.loader.iter_batches(5), 3):
        labels = batch.labels.cpu()
        expected = (pairs[labels, None] == pairs) & (labels[:, None] != torch.arange(8))
        assert torch.equal(batch.negative_mask.cpu(), expected)
    while trainer.steps_left:
        trainer.step()
    trainer.check()
    assert trainer.progress.metrics[0]["identity"] > 0


def test_fine_tuning_on_video_fits_batch_to_identity_count(project, run, video):
    result = project.run_json(
        f"fcformer train --from {run} --data {video} --set epochs=1 --set stage_steps=2 --no-report"
    )
    assert load_recipe(Path(result["run"], "recipe.toml")).batch.people == 8
    assert fcformer.load(result["run"]).network.recovery is not None
    assert result["before_and_after"]["new_data"]["people"] == 4
