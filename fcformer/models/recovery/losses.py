"""Training losses of the recovery stages. Each crop in a feature bank is a query against the others."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fcformer.descriptors import Descriptors
from fcformer.models.losses import get_negative_mask, identity_loss, triplet_loss
from fcformer.models.recovery.layers import compute_cosines, get_unit_variance_scale
from fcformer.models.recovery.stages import RecoveryStages
from fcformer.models.trunks import UNKNOWN_CAMERA
from fcformer.recipes.settings import LossSettings

_POSITIVE_COUNT = 8
_NEGATIVE_COUNT = 40
_RANK_TEMPERATURE = 0.02


class FeatureBank(NamedTuple):
    """Precomputed features and part visibilities of N training crops, both clean and synthetically occluded."""

    clean: Descriptors[Tensor]
    occluded: Descriptors[Tensor]
    labels: Tensor
    """int64 [N]."""
    cameras: Tensor
    """int64 [N]."""


class QueryBatch(NamedTuple):
    """B crops of a `FeatureBank` to use as training queries, each in its clean or its occluded version."""

    rows: Tensor
    """int64 [B]: indices into the feature bank."""
    is_occluded: Tensor
    """bool [B]."""
    negative_mask: Tensor | None = None
    """bool [B, identities]: those that may serve as each query's negatives. None allows all others."""


def ranking_loss(positives: Tensor, negatives: Tensor, valid_masks: tuple[Tensor, Tensor]) -> Tensor:
    """Return 1 minus Smooth-AP, a differentiable average precision (Brown et al., arXiv:2007.12163).

    Args:
        positives: Each query's similarities to its positives, [B, m].
        negatives: Its similarities to its negatives, [B, n].
        valid_masks: bool [B, m] and [B, n], which are False for padding.
    """

    def count_ahead(others: Tensor, valid_mask: Tensor) -> Tensor:
        is_ahead = ((others[:, None] - positives[..., None]) / _RANK_TEMPERATURE).sigmoid()
        return (is_ahead * valid_mask[:, None]).sum(dim=-1)

    positives_ahead = count_ahead(positives, valid_masks[0])
    negatives_ahead = count_ahead(negatives, valid_masks[1])
    positive_ranks = positives_ahead + 0.5  # sigmoid(0) counts a match as half ahead of itself, so add the other half
    errors = negatives_ahead / (positive_ranks + negatives_ahead) * valid_masks[0]
    losses = errors.sum(dim=1) / valid_masks[0].sum(dim=1).clamp(min=1)
    return losses.mean()


class _StageLoss(nn.Module):
    """The base of the losses that train FRT's graph matcher and recovery transformer on the features in `bank`.

    `forward` maps a `QueryBatch` to loss terms by name. The constructor freezes `stages`, and a subclass unfreezes the
    module that it trains.
    """

    def __init__(self, stages: RecoveryStages, bank: FeatureBank, loss: LossSettings) -> None:
        super().__init__()
        self.stages = stages.requires_grad_(False)
        self._bank = bank
        self._loss = loss

    def _get_queries(self, batch: QueryBatch) -> Descriptors[Tensor]:
        """Return the stored features and visibilities of the crops in `batch`: occluded if flagged, else clean."""
        clean = self._bank.clean.take(batch.rows)
        occluded = self._bank.occluded.take(batch.rows)
        return Descriptors(
            occluded.features.where(batch.is_occluded[:, None], clean.features),
            occluded.visibilities.where(batch.is_occluded[:, None], clean.visibilities),
        )

    def _compute_similarities(self, features: Tensor, batch: QueryBatch) -> Tensor:
        """Return the cosines, [B, N], of the queries' `features` to the N stored clean crops; -inf for itself."""
        similarities = features.detach().flatten(1) @ self._bank.clean.features.T
        return similarities.scatter(1, batch.rows[:, None], -torch.inf)

    def _find_negatives(self, batch: QueryBatch) -> Tensor:
        """Return bool [B, N]: which of the N stored crops are known to be another person than each query in `batch`."""
        labels = self._bank.labels
        return get_negative_mask(labels[batch.rows], labels, batch.negative_mask)

    def _mine_pairs(self, similarities: Tensor, batch: QueryBatch) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Select up to 8 random positives and the 40 hardest negatives for each query, by `similarities`, [B, N].

        Returns their indices among the N stored crops, int64 [B, m + n] with positives first, and two masks, [B, m] and
        [B, n], that are False for padding. As in scoring, a crop from the query's camera is not a positive, unless the
        identity has no other camera.
        """
        labels = self._bank.labels
        cameras = self._bank.cameras
        is_same = labels[batch.rows, None] == labels
        is_match = is_same & (similarities > -torch.inf)
        is_cross_camera = is_match & ((cameras[batch.rows, None] != cameras) | (cameras == UNKNOWN_CAMERA))
        is_match = is_cross_camera.where(is_cross_camera.any(dim=1, keepdim=True), is_match)
        positives = torch.rand_like(similarities).where(is_match, -torch.inf).topk(min(_POSITIVE_COUNT, len(labels)))
        negatives = similarities.where(self._find_negatives(batch), -torch.inf).topk(min(_NEGATIVE_COUNT, len(labels)))
        rows = torch.cat([positives.indices, negatives.indices], dim=1)
        return rows, (positives.values > -torch.inf, negatives.values > -torch.inf)

    @staticmethod
    def _compute_ranking_loss(scores: Tensor, valid_masks: tuple[Tensor, Tensor]) -> Tensor:
        """Return 1 - Smooth-AP of `scores`, [B, m + n]: similarities to m positives, then to n negatives.

        `valid_masks`, bool [B, m] and [B, n], are False for padding.
        """
        positives, negatives = scores.split([mask.shape[1] for mask in valid_masks], dim=1)
        return ranking_loss(positives, negatives, valid_masks)


class GraphLoss(_StageLoss):
    """Computes the loss terms, by name, that train FRT's graph matcher on a `QueryBatch` of features from `bank`.

    The terms are identity and triplet losses if the recovery method is "paper", and otherwise a ranking loss. All other
    parameters of `stages` are frozen.
    """

    def __init__(self, stages: RecoveryStages, bank: FeatureBank, loss: LossSettings) -> None:
        super().__init__(stages, bank, loss)
        for name, parameter in stages.named_parameters():
            parameter.requires_grad_(name.startswith("graph"))

    def forward(self, batch: QueryBatch) -> dict[str, Tensor]:
        queries = self._get_queries(batch)
        gallery = self._bank.clean
        classifiers = self.stages.graph_classifiers
        if classifiers is None:
            rows, valid_masks = self._mine_pairs(self._compute_similarities(queries.features, batch), batch)
            return {"graph_ranking": self._compute_ranking_loss(self.stages.graph(queries, gallery, rows), valid_masks)}

        labels = self._bank.labels[batch.rows]
        similarities = queries.features @ gallery.features[batch.rows].T
        is_same = labels[:, None] == labels
        is_negative = get_negative_mask(labels, labels, batch.negative_mask)
        hardest = similarities.where(is_same, 2).argmin(dim=1), similarities.where(is_negative, -2).argmax(dim=1)
        anchors, others = self.stages.graph.update(queries, gallery, batch.rows[torch.stack(hardest, dim=1)])
        logits = torch.einsum("bpc,pkc->bpk", anchors[:, 0] * get_unit_variance_scale(anchors), classifiers)
        positive, negative = (anchors * others).sum(dim=(2, 3)).unbind(dim=1)
        triplets = functional.relu(2 * (negative - positive) + self._loss.margin)
        return {
            "graph_identity": identity_loss(logits, labels, self._loss.smoothing, negative_mask=batch.negative_mask),
            "graph_triplet": (triplets * is_negative.any(dim=1)).mean(),
        }


class TransformerLoss(_StageLoss):
    """Computes the loss terms, by name, that train FRT's recovery transformer on a `QueryBatch` from `bank`.

    The method "mixing" has a ranking loss on the last iteration, and "paper" has identity and triplet losses averaged
    over the iterations. `classify` maps part features to identity logits. All other parameters of `stages` are frozen.
    """

    def __init__(
        self, stages: RecoveryStages, bank: FeatureBank, loss: LossSettings, classify: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(stages, bank, loss)
        stages.transformer.requires_grad_()
        self._classify = classify

    def forward(self, batch: QueryBatch) -> dict[str, Tensor]:
        stages = self.stages
        settings = stages.settings
        gallery = self._bank.clean
        queries = self._get_queries(batch)
        labels = self._bank.labels[batch.rows]
        shortlist_size = min(settings.shortlist, len(gallery.features) - 1)
        shortlists = self._compute_similarities(queries.features, batch).topk(shortlist_size).indices
        scores = stages.graph(queries, gallery, shortlists)
        if settings.wrong_neighbours:
            is_negative = self._find_negatives(batch).gather(1, shortlists)
            scores = _raise_negative_scores(scores, is_negative, settings.wrong_neighbours)
        steps = stages(queries, gallery, shortlists, scores, settings.neighbours, settings.repeats)
        if settings.method == "mixing":
            recovered = steps[-1].parts
            rows, valid_masks = self._mine_pairs(self._compute_similarities(recovered, batch), batch)
            similarities = compute_cosines(recovered, gallery.parts[rows])
            return {"recovery_ranking": self._compute_ranking_loss(similarities, valid_masks)}

        clean = gallery.parts[batch.rows]
        identity_losses = []
        triplet_losses = []
        is_visible = clean.ne(0).any(dim=-1)
        for step in steps:
            # Rescale each part to the norm that it has after a BNNeck, which the classifiers expect.
            parts = functional.normalize(step.parts, dim=-1) * clean.shape[-1] ** 0.5
            identity_losses.append(
                identity_loss(self._classify(parts), labels, self._loss.smoothing, None, batch.negative_mask)
            )
            valid_masks = torch.ones_like(is_visible), is_visible
            triplet_losses.append(
                triplet_loss(step.parts, clean, labels, "hinge", self._loss.margin, valid_masks, batch.negative_mask)
            )
        return {
            "recovery_identity": torch.stack(identity_losses).mean(),
            "recovery_triplet": torch.stack(triplet_losses).mean(),
        }


def _raise_negative_scores(scores: Tensor, is_negative: Tensor, max_count: int) -> Tensor:
    """Return candidate `scores`, [B, n], with each row's top 0 to `max_count` negatives (at random) ranked first.

    Training identities are retrieved more accurately than test identities, so this simulates wrong neighbors.
    """
    ranks = scores.where(is_negative, -torch.inf).argsort(dim=1, descending=True).argsort(dim=1)
    counts = torch.randint(max_count + 1, (len(scores), 1), device=scores.device)
    return scores + 3 * (is_negative & (ranks < counts))
