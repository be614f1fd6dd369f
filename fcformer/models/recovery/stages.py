"""Both recovery stages, which map queries and their gallery shortlists to recovered query features."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fcformer.descriptors import Descriptors
from fcformer.models.recovery.graph import GraphMatcher
from fcformer.models.recovery.layers import compute_cosines
from fcformer.models.recovery.transformer import MixingTransformer, PaperTransformer, StepContext
from fcformer.recipes.settings import RecoverySettings


class RecoveryStep(NamedTuple):
    """B query features after one iteration of being rebuilt from gallery neighbors, with the neighbors used."""

    parts: Tensor
    """The recovered queries, float32 [B, P, C], L2-normalized."""
    neighbor_indices: Tensor
    """int64 [B, k]: gallery indices."""
    weights: Tensor
    """float32 [B, P, k] in [0, 1]: each part's attention weight on each neighbor."""


class RecoveryStages(nn.Module):
    """FRT's feature recovery modules, which rebuild an occluded query's feature from its gallery neighbors.

    `graph` (the paper's G) scores the candidates, and `forward` iterates `transformer` (T) on the best ones. Features
    have `part_count` parts of `width` channels.
    """

    def __init__(self, settings: RecoverySettings, part_count: int, width: int, identity_count: int) -> None:
        super().__init__()
        self.settings = settings
        is_paper_method = settings.method == "paper"
        self.graph = GraphMatcher(part_count, width, settings.shared_visibility)
        self.graph_classifiers = (
            nn.Parameter(0.001 * torch.randn(part_count, identity_count, width)) if is_paper_method else None
        )
        self.transformer = (PaperTransformer if is_paper_method else MixingTransformer)(part_count, width)

    def forward(
        self,
        queries: Descriptors[Tensor],
        gallery: Descriptors[Tensor],
        shortlists: Tensor,
        scores: Tensor,
        neighbor_count: int,
        iteration_count: int,
    ) -> list[RecoveryStep]:
        """Rebuild the features of B `queries` from their neighbors in `gallery`, and return each iteration's result.

        Args:
            shortlists: int64 [B, n], each query's candidate gallery indices.
            scores: float32 [B, n], which select the first iteration's neighbors. A candidate at -inf is never used.
            neighbor_count: The number of neighbors per iteration.
            iteration_count: How often the transformer is applied. The "mixing" method selects new neighbors each
                time, by cosine similarity to the recovered query.
        """
        candidates = gallery.take(shortlists)
        is_allowed = scores > -torch.inf
        steps: list[RecoveryStep] = []
        shortlist_mean = torch.einsum("bn,bnpc->bpc", is_allowed / self.settings.shortlist, candidates.parts)
        batch_indices = torch.arange(len(scores), device=scores.device)[:, None]
        current = queries.parts
        for _ in range(iteration_count):
            if steps and self.settings.method == "mixing":
                scores = compute_cosines(current.detach(), candidates.parts).where(is_allowed, -torch.inf)
            top_indices = scores.topk(min(neighbor_count, scores.shape[1])).indices
            neighbors = candidates.take((batch_indices, top_indices))
            valid_mask = is_allowed[batch_indices, top_indices, None] & neighbors.parts.ne(0).any(dim=-1)
            current, weights = self.transformer(current, StepContext(queries, neighbors, valid_mask, shortlist_mean))
            steps.append(RecoveryStep(current, shortlists[batch_indices, top_indices], weights))
        return steps
