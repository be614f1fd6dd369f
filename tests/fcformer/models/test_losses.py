"""Each loss against a worked example."""

from math import exp, log
from types import SimpleNamespace

import pytest
import torch

from fcformer.models.fcformer import FCFormer, Outputs
from fcformer.models.heads import Classifier, Features
from fcformer.models.losses import completion_loss, consistency_loss, identity_loss, triplet_loss
from fcformer.recipes import load_recipe

LABELS = torch.tensor([0, 0, 1, 1])
EAST = [1.0, 0.0]
NORTH = [0.0, 1.0]
WEST = [-1.0, 0.0]
SOUTH = [0.0, -1.0]


def make_single_part(rows):
    return torch.tensor(rows, dtype=torch.float32)[:, None]


def test_identity_loss_averages_over_images_and_parts():
    logits = torch.tensor([[[3.0, 1.0], [1.0, 1.0]], [[1.0, 4.0], [9.0, 1.0]]]).log()
    expected = -(log(3 / 4) + log(1 / 2) + log(4 / 5) + log(1 / 10)) / 4
    assert identity_loss(logits, torch.tensor([0, 1])).item() == pytest.approx(expected)


@pytest.mark.parametrize("negative_mask", [None, torch.tensor([[False, True]])])
def test_identity_loss_margin_lowers_only_target_logit(negative_mask):
    loss = identity_loss(
        make_single_part([[6, 1]]).log(), torch.tensor([0]), negative_mask=negative_mask, margin=log(2)
    )
    assert loss.item() == pytest.approx(-log(3 / 4))


def test_hinge_triplet_mines_other_branch_on_normalized_features():
    anchors = make_single_part([EAST, EAST, WEST, NORTH]) * 5
    others = make_single_part([EAST, NORTH, WEST, SOUTH]) * 3
    # Squared distances of the hardest positive and negative: (2, 2), (2, 2), (2, 2) and (4, 0).
    assert triplet_loss(anchors, others, LABELS, "hinge", 0.3).item() == pytest.approx((0.3 * 3 + 4.3) / 4)


def test_triplet_loss_mines_parts_separately():
    easy = make_single_part([EAST, EAST, WEST, WEST])
    hard = make_single_part([EAST, WEST, EAST, WEST])
    both = torch.cat([easy, hard], dim=1)
    assert triplet_loss(both, both, LABELS, "hinge", 0.3).item() == pytest.approx((0 + 4.3) / 2)


def test_soft_triplet_uses_euclidean_distances():
    points = make_single_part([[0], [1], [3], [7]])
    gaps = [1 - 3, 1 - 2, 4 - 2, 4 - 6]
    assert triplet_loss(points, points, LABELS, "soft", 0).item() == pytest.approx(
        sum(log(1 + exp(g)) for g in gaps) / 4
    )


def test_soft_triplet_has_finite_gradient_at_zero_distance():
    points = torch.ones(4, 1, 8, requires_grad=True)
    triplet_loss(points, points, LABELS, "soft", 0).backward()
    assert points.grad.isfinite().all()


@pytest.mark.parametrize(("normalize", "expected"), [(False, (9 + 1) / 2), (True, (4 + 4) / 2)])
def test_completion_loss_is_mse_with_detached_target(normalize, expected):
    completed = make_single_part([[1, 3]]).requires_grad_()
    holistic = make_single_part([[4, 2]]).requires_grad_()
    loss = completion_loss(completed, holistic, normalize)  # after layer norm, they are (-1, 1) and (1, -1)
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=1e-4)
    assert holistic.grad is None


def test_consistency_loss_is_kl_with_detached_target():
    completed, holistic = (make_single_part([odds]).log().requires_grad_() for odds in ([1, 1], [9, 1]))
    loss = consistency_loss(completed, holistic)
    loss.backward()
    assert loss.item() == pytest.approx(0.5 * log(0.5 / 0.9) + 0.5 * log(0.5 / 0.1))
    assert holistic.grad is None


def test_paper_losses_use_expected_branches():
    head = SimpleNamespace(classifier=torch.nn.Identity())
    head.classifier.scale = 0.0
    model = SimpleNamespace(
        global_head=head, holistic_head=head, occluded_head=head, completed_head=head, get_head=lambda branch: head
    )
    apart = make_single_part([EAST, WEST])
    swapped = make_single_part([WEST, EAST])
    outputs = Outputs(
        global_=Features(None, torch.cat([2 * torch.eye(2), 3 * torch.eye(2)])[:, None]),
        holistic=Features(apart, make_single_part([[9, 1], [1, 9]]).log()),
        occluded=Features(apart, make_single_part([[3, 1], [1, 3]]).log()),
        completed=Features(swapped, torch.zeros(2, 1, 2)),
        holistic_tokens=torch.zeros(2, 3, 2),
        completed_tokens=torch.full((2, 3, 2), 2.0),
    )
    terms = FCFormer.compute_paper_losses(model, outputs, torch.tensor([0, 1]), load_recipe("paper").loss)
    assert {name: value.item() for name, value in terms.items()} == pytest.approx(
        {
            "identity": log(1 + exp(-2 * 3)) - log(0.9) - log(0.75),
            "cross_triplet": 0 + 4.3,
            "completion": 4,
            "consistency": 0.5 * log(0.5 / 0.9) + 0.5 * log(0.5 / 0.1),
        }
    )


def test_cosine_classifier_ignores_norms_and_scales_with_identity_count():
    classifier = Classifier(2, 20, is_cosine=True)
    classifier.weight.data[:2] = torch.tensor([[5.0, 0], [0.1, 0.1]])
    assert classifier(torch.tensor([[[7.0, 0]]]))[0, 0, :2].tolist() == pytest.approx(
        [3 * log(20), 3 * log(20) / 2**0.5]
    )


def test_default_triplet_loss_uses_features_after_bnneck(create_trainer):
    """Before the BNNeck, the features' common mean can keep the hinge at its margin."""
    trainer = create_trainer("precision=fp32")
    batch = next(trainer.loader.iter_batches(0))
    outputs = trainer.model(batch.views, batch.cameras)
    retrieval_features = outputs.global_.normalised
    labels = batch.labels.repeat(2)
    term = trainer.model.compute_paper_losses(outputs, batch.labels, load_recipe().loss)["global_triplet"]
    assert term == triplet_loss(retrieval_features, retrieval_features, labels, "hinge", 0.3)
