"""Graph matching and the recovery transformer, on synthetic features."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fcformer import InputError, Labelled, Recovery, score
from fcformer.descriptors import Descriptors
from fcformer.inference.recoverer import Recoverer
from fcformer.models.recovery.graph import GraphMatcher
from fcformer.models.recovery.layers import normalize_parts
from fcformer.models.recovery.losses import FeatureBank, GraphLoss, QueryBatch, TransformerLoss, ranking_loss
from fcformer.models.recovery.stages import RecoveryStages
from fcformer.recipes import load_recipe

PART_COUNT = 4
WIDTH = 8
METHODS = ["mixing", "paper"]
RECIPES = {method: load_recipe("default", [f"method={method}", "wrong_neighbours=2"]) for method in METHODS}


def sample_descriptors(ids, seed=0, occlusion_probability=0.0, noise=0.7):
    """Sample parts around one center per identity. Occluded parts are zero, as in FRT."""
    centers = torch.randn(100, PART_COUNT, WIDTH, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    features = centers[ids] + noise * torch.randn(len(ids), PART_COUNT, WIDTH, generator=generator)
    visibilities = (torch.rand(len(ids), PART_COUNT, generator=generator) >= occlusion_probability).float()
    features[:, 1:] *= visibilities[:, 1:, None]
    return Descriptors(normalize_parts(features).flatten(1), visibilities)


def sample_labeled_crops(ids, cameras=None, **options):
    features, visibilities = sample_descriptors(ids, **options)
    return Labelled(features.numpy(), ids, cameras, visibilities=visibilities.numpy())


def create_recoverer(method="mixing", weight_noise=0.0):
    torch.manual_seed(0)
    stages = RecoveryStages(RECIPES[method].recovery, PART_COUNT, WIDTH, 100).requires_grad_(False).eval()
    for parameter in stages.parameters():
        parameter += weight_noise * torch.randn_like(parameter)
    return Recoverer(type("Network", (), {"recovery": stages}), torch.device("cpu"))


def recover(model, queries, gallery, options=None):
    return model.recover(queries, gallery, model.find_shortlists(queries, gallery), options or Recovery())


def test_graph_affinities_match_worked_example():
    queries = torch.tensor([[1.0, 0], [1, 0], [1, 0], [0, 0]])
    gallery = torch.tensor([[2.0, 0], [0, 1], [0, 1], [0, 1]])
    weights = GraphMatcher(4, 2, 0.5).compute_affinities(queries, gallery, torch.tensor([0.9, 0.9, 0.4, 0.0]))
    torch.testing.assert_close(weights, torch.tensor([0.9, 1.9, 0.4, 0]) / 3.2)


def test_graph_matcher_equals_reference_loop():
    graph = create_recoverer(weight_noise=0.05).stages.graph
    queries = sample_descriptors([1, 2], occlusion_probability=0.3)
    gallery = sample_descriptors([1, 2, 3], 1, 0.3)
    rows = torch.tensor([[2, 0], [0, 0]])
    for (query, column), actual in np.ndenumerate(graph(queries, gallery, rows)):
        pair = queries.parts[query], gallery.parts[rows[query, column]]
        joint_visibilities = queries.visibilities[query].minimum(gallery.visibilities[rows[query, column]])
        weights = joint_visibilities + (joint_visibilities > 0.5) * (1 - functional.cosine_similarity(*pair))
        updated = []
        for side in pair:
            message = sum(
                weight / (weights.sum() + 1e-6) * graph.message(f) for weight, f in zip(weights, side, strict=True)
            )
            nodes = torch.stack([f + graph.from_own(f) + graph.from_message(message.relu()) for f in side])
            updated.append(
                (nodes * (5 * (graph.emphasis[0] + graph.emphasis[1] * joint_visibilities)).exp()[:, None]).flatten()
            )
        assert actual == pytest.approx(functional.cosine_similarity(*updated, dim=0).item(), abs=1e-5)


def test_untrained_paper_stages_do_not_change_scores():
    queries = sample_labeled_crops(np.arange(30), occlusion_probability=0.4, noise=1.5)
    gallery = sample_labeled_crops(np.arange(300) % 50, seed=1, noise=1.5)
    variants = [Recovery(transformer=False), Recovery(graph=False), Recovery(), Recovery(rescore=True)]
    assert (
        create_recoverer("paper").score(queries, gallery, variants)
        == [pytest.approx(score(queries, gallery), abs=0.01)] * 4
    )


def test_recovery_reconstructs_occluded_part_from_visible_neighbors():
    holistic = sample_descriptors([3], noise=0)
    gallery = sample_descriptors([3, 3, 3, 3, 3, *range(10, 60)], 1, noise=0.3)
    gallery.parts[0, 3] = 0
    query = Descriptors(
        normalize_parts(holistic.parts * torch.tensor([1, 1, 1, 0])[:, None]).flatten(1), torch.tensor([[1.0, 1, 1, 0]])
    )
    step = recover(create_recoverer(), query, gallery)
    assert sorted(step.neighbor_indices[0].tolist()) == [0, 1, 2, 3, 4]
    assert step.weights[0, 3, step.neighbor_indices[0] == 0] == 0
    assert functional.cosine_similarity(step.parts[0, 3], holistic.parts[0, 3], dim=0) > 0.9


@pytest.mark.parametrize("method", METHODS)
@given(
    size=st.integers(1, 12),
    occlusion_probability=st.sampled_from([0, 0.5, 1]),
    neighbor_count=st.integers(1, 9),
    seed=st.integers(0, 99),
)
def test_recovered_features_are_normalized_and_independent_of_batch(
    method, size, occlusion_probability, neighbor_count, seed
):
    model = create_recoverer(method, weight_noise=0.02)
    options = Recovery(neighbours=neighbor_count)
    queries = sample_descriptors([0, 1, 2], seed, occlusion_probability)
    gallery = sample_descriptors(list(range(size)), seed + 1, occlusion_probability)
    together = recover(model, queries, gallery, options)
    alone = recover(model, queries.take(slice(1, 2)), gallery, options)
    torch.testing.assert_close(together.parts.norm(dim=(1, 2)), torch.ones(3))
    torch.testing.assert_close(together.parts[1:2], alone.parts, atol=1e-4, rtol=0)
    assert together.neighbor_indices.shape == (3, min(size, neighbor_count))
    assert together.weights.min() >= 0
    assert together.weights.sum(dim=-1).max() <= 1.0001


@pytest.mark.parametrize("method", METHODS)
def test_other_cameras_excludes_query_camera_from_recovery(method):
    model = create_recoverer(method, weight_noise=0.02)
    ids = np.arange(40) % 8
    cameras = np.arange(40) // 20
    queries = sample_labeled_crops(np.arange(8), np.zeros(8))
    gallery = sample_labeled_crops(ids, cameras, seed=1)
    others = Labelled._make(None if column is None else column[20:] for column in gallery)
    cross_camera = model.recover_queries(queries, gallery, Recovery(other_cameras=True)).features
    np.testing.assert_allclose(cross_camera, model.recover_queries(queries, others, Recovery()).features, atol=1e-5)
    assert abs(cross_camera - model.recover_queries(queries, gallery, Recovery()).features).max() > 1e-3
    assert np.isfinite(
        model.recover_queries(queries, gallery._replace(cameras=0 * cameras), Recovery(other_cameras=True))[0]
    ).all()


def test_recovery_ignores_identity_labels():
    model = create_recoverer(weight_noise=0.02)
    queries = sample_labeled_crops(np.arange(8))
    gallery = sample_labeled_crops(np.arange(40) % 8, seed=1)
    relabeled = gallery._replace(ids=gallery.ids[::-1])
    assert np.array_equal(
        *(model.recover_queries(queries, split, Recovery()).features for split in (gallery, relabeled))
    )


def test_ranking_loss_is_one_minus_average_precision():
    positives = torch.tensor([[0.9, -0.1, 0.95]])
    negatives = torch.tensor([[0.5, -0.6, 0.99]])
    valid_mask = torch.tensor([[True, True, False]])
    assert ranking_loss(positives, negatives, (valid_mask, valid_mask)).item() == pytest.approx(
        1 - (1 + 2 / 3) / 2, abs=1e-4
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("stage", ["graph", "transformer"])
def test_stage_loss_decreases_and_updates_only_its_stage(method, stage):
    labels = torch.arange(120) // 4
    stages = create_recoverer(method).stages
    bank = FeatureBank(
        sample_descriptors(labels, noise=1.3), sample_descriptors(labels, 1, 0.5, 1.3), labels, torch.arange(120) % 2
    )
    classify = partial(torch.einsum, "kpc,bpc->bpk", sample_descriptors(list(range(100)), noise=0).parts)
    arguments = stages, bank, RECIPES[method].loss
    objective = GraphLoss(*arguments) if stage == "graph" else TransformerLoss(*arguments, classify)
    before = {name: tensor.clone() for name, tensor in stages.state_dict().items()}
    losses = []
    optimizer = torch.optim.Adam(objective.parameters(), 1e-3)
    for _ in range(20):
        torch.manual_seed(0)
        losses.append(sum(objective(QueryBatch(torch.arange(32), torch.arange(32) % 2 == 0)).values()))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.02
    changed = {name for name, tensor in stages.state_dict().items() if not torch.equal(tensor, before[name])}
    assert changed == {name for name in before if name.startswith(stage)}


@pytest.mark.parametrize("options", [{"neighbours": 0}, {"repeats": 2.5}, {"repeats": 10**6}])
def test_recovery_rejects_invalid_counts(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Recovery(**options)


def test_run_without_parts_recovers_and_writes_report(project):
    settings = ["parts=0", "streams=single", "width=32", "depth=2", "epochs=1", "stage_steps=2", "stage_crops=24"]
    run = project.run_json(f"fcformer train --recipe tiny --set {' --set '.join(settings)}")["run"]
    assert (project.root / run / "report.html").is_file()
    assert project.run_json(f"fcformer eval {run} --recover")["methods"]["E+G+T"]["queries"] == 15
