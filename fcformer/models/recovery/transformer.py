"""The feature recovery transformer (T): one iteration of reconstructing a query from its gallery neighbors."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fcformer.descriptors import Descriptors
from fcformer.models.recovery.layers import Correction, compute_cosines, get_unit_variance_scale, normalize_parts

_EMBEDDING_WIDTHS = (3, 32, 64, 128, 256)
_HEAD_COUNT = 4
_LAYER_COUNT = 2
_MASKED_LOGIT = -1e4


class StepContext(NamedTuple):
    """The inputs with which the recovery transformer rebuilds B queries: their features and gallery neighbors."""

    query: Descriptors[Tensor]
    """The extractor's original descriptors of the queries."""
    neighbors: Descriptors[Tensor]
    """Each query's k nearest gallery crops, [B, k, ...]."""
    valid_mask: Tensor
    """bool [B, k, P]: False for a neighbor's part that is zeroed or excluded."""
    shortlist_mean: Tensor
    """[B, P, C]: the mean of the shortlist, which estimates what similar-looking identities have in common."""


class _Transformer(nn.Module):
    """The base of FRT's recovery transformers, which update a query's part features from its gallery neighbors.

    `forward` takes the current query parts, [B, P, C], and a `StepContext`. It returns the updated parts and each
    part's weight on each neighbor, [B, P, k].
    """

    def __init__(self, part_count: int, width: int) -> None:
        super().__init__()
        layers = [layer for sizes in pairwise(_EMBEDDING_WIDTHS) for layer in (nn.Linear(*sizes), nn.ReLU())]
        self.embedding = nn.Sequential(*layers, Correction(_EMBEDDING_WIDTHS[-1], width))
        self.projections = nn.ModuleList(Correction(width, width, bias=False) for _ in range(part_count))

    def _embed_tokens(self, current: Tensor, context: StepContext) -> tuple[Tensor, Tensor]:
        """Return the attention inputs: [B, P, C] for the queries' `current` parts, [B, k, P, C] for their neighbors.

        A token is a part's feature plus an embedding of its position, its image's similarity to `current`, and its
        visibility.
        """
        query = context.query
        neighbors = context.neighbors
        features = torch.cat([current[:, None], neighbors.parts], dim=1)
        visibilities = torch.cat([query.visibilities[:, None], neighbors.visibilities], dim=1)
        positions = torch.arange(current.shape[1], device=current.device)
        similarities = compute_cosines(current, features)[..., None]
        attributes = torch.stack(torch.broadcast_tensors(positions, similarities, visibilities), -1)
        tokens = features * get_unit_variance_scale(current) + self.embedding(attributes)
        return tokens[:, 0], tokens[:, 1:]

    def _project(self, parts: Tensor) -> Tensor:
        """Add a learned linear residual to each of `parts`, [B, P, C], and L2-normalize them jointly."""
        residuals = [layer(parts[:, index]) for index, layer in enumerate(self.projections)]
        return normalize_parts(parts + torch.stack(residuals, dim=1))


class PaperTransformer(_Transformer):
    """FRT's recovery transformer as published: a query's parts attend to all parts of its gallery neighbors.

    It has two layers, each of cross-attention and an MLP. Untrained, it is the identity.
    """

    def __init__(self, part_count: int, width: int) -> None:
        super().__init__(part_count, width)
        self.attentions = nn.ModuleList(
            nn.MultiheadAttention(width, _HEAD_COUNT, batch_first=True) for _ in range(_LAYER_COUNT)
        )
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(2 * width, 2 * width), nn.ReLU(), Correction(2 * width, width))
            for _ in range(_LAYER_COUNT)
        )

    def forward(self, current: Tensor, context: StepContext) -> tuple[Tensor, Tensor]:
        tokens, neighbor_tokens = self._embed_tokens(current, context)
        neighbor_tokens = neighbor_tokens.flatten(1, 2)
        valid_mask = context.valid_mask.flatten(1)
        has_neighbor = valid_mask.any(dim=1)[:, None, None]
        for attention, mlp in zip(self.attentions, self.mlps, strict=True):
            message, weights = attention(
                tokens, neighbor_tokens, neighbor_tokens, key_padding_mask=~valid_mask * _MASKED_LOGIT
            )
            tokens = tokens + mlp(torch.cat([tokens, message * has_neighbor], dim=-1))
        return self._project(tokens), weights.unflatten(2, context.valid_mask.shape[1:]).sum(dim=-1) * has_neighbor


class MixingTransformer(_Transformer):
    """A recovery transformer that blends each query part with the same part of its gallery neighbors.

    Attention gives the blend weights, and the values are not projected, so copying need not be learned. A multiple of
    the mean feature of all the query's candidates is then subtracted.
    """

    _KEY_WIDTH = 32
    _INITIAL_LOGIT_SCALE = 16
    _INITIAL_GATE_LOGIT = 1.4
    _INITIAL_MEAN_WEIGHT = 0.4
    _PARAMETER_SCALE = 3

    def __init__(self, part_count: int, width: int) -> None:
        super().__init__(part_count, width)
        self.to_query = Correction(width, self._KEY_WIDTH)
        self.to_key = nn.Linear(width, self._KEY_WIDTH, bias=False)
        self.to_pull = Correction(2 * width, 1)  # the gate on the neighbors' total weight
        # Per-part offsets of the logit scale, the gate's logit and the shortlist mean's weight.
        self.dials = nn.Parameter(torch.zeros(3, part_count, 1))

    def forward(self, current: Tensor, context: StepContext) -> tuple[Tensor, Tensor]:
        tokens, neighbor_tokens = self._embed_tokens(current, context)
        original = context.query.parts
        neighbors = context.neighbors
        log_scale, gate_bias, mean_weight = self._PARAMETER_SCALE * self.dials
        logits = torch.einsum("bpd,bkpd->bpk", self.to_query(tokens), self.to_key(neighbor_tokens)) / self._KEY_WIDTH
        logit_scale = self._INITIAL_LOGIT_SCALE * log_scale.exp()
        logits = logits + logit_scale * compute_cosines(original, neighbors.parts)[:, None]
        weights = logits.where(context.valid_mask.mT, _MASKED_LOGIT).softmax(dim=-1) * context.valid_mask.mT
        gate_inputs = torch.cat([tokens, torch.einsum("bpk,bkpc->bpc", weights, neighbor_tokens)], dim=-1)
        weights = weights * (self._INITIAL_GATE_LOGIT + gate_bias + 0.1 * self.to_pull(gate_inputs)).sigmoid()
        neighbor_sum = torch.einsum("bpk,bkpc->bpc", weights, neighbors.parts)
        mixed = (1 - weights.sum(dim=-1, keepdim=True)) * original + neighbor_sum
        return self._project(mixed - (self._INITIAL_MEAN_WEIGHT + mean_weight) * context.shortlist_mean), weights
