"""Part pooling: one feature for each horizontal stripe of tokens."""

import copy
from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

_GEM_OFFSET = 0.376
"""Makes the output of ReLU, SiLU and hard-swish (at least -0.375) positive. Lower values are clamped."""
_GEM_DIVISOR = 8
"""Keeps the cubes of activations up to 300 within the float16 range, for an fp16 export."""


def compute_stripe_masks(patch_count: int, part_count: int) -> Tensor:
    """Return which patches, in row-major order, belong to each horizontal stripe: bool [part_count, patch_count].

    If the rows do not divide evenly, a stripe ends in the middle of a row, so that no patch is dropped.
    """
    return torch.arange(patch_count) * part_count // patch_count == torch.arange(part_count)[:, None]


def compute_stripe_weights(patch_count: int, part_count: int) -> Tensor:
    """Return the weights that average the patches of each stripe: float32 [part_count, patch_count]."""
    masks = compute_stripe_masks(patch_count, part_count)
    return masks / masks.sum(dim=1, keepdim=True)


class AveragePartPooling(nn.Module):
    """Pools tokens [B, N, C] into one feature per horizontal stripe, [B, part_count, C'], after a copy of `block`.

    `grid` is the (rows, columns) of the N tokens. `is_cubic` selects GeM with p = 3 (arXiv:1711.02512) over the mean.
    """

    stripe_weights: Tensor

    def __init__(self, block: nn.Module, grid: tuple[int, int], part_count: int, is_cubic: bool) -> None:
        super().__init__()
        self.block = copy.deepcopy(block)
        self._grid = grid
        self._is_cubic = is_cubic
        self.register_buffer("stripe_weights", compute_stripe_weights(grid[0] * grid[1], part_count), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        cells = self.block(tokens.mT.unflatten(2, self._grid)).flatten(2).mT
        if not self._is_cubic:
            return self.stripe_weights @ cells
        # Use float32: a mean that underflows to zero gives the cube root an infinite gradient.
        with torch.autocast(cells.device.type, enabled=False):
            cubes = ((cells.float() + _GEM_OFFSET).clamp(min=1e-4) / _GEM_DIVISOR) ** 3
            return _GEM_DIVISOR * (self.stripe_weights @ cubes) ** (1 / 3)


class AttentionPartPooling(nn.Module):
    """Pools ViT tokens [B, T, C] into one feature per horizontal stripe, [B, part_count, C].

    Copies of the last `block` and `norm` run on the class token once per stripe, attending only to that stripe's
    patches and to the `prefix_count` class and register tokens.
    """

    outside_stripe: Tensor

    def __init__(self, block: Block, norm: nn.Module, prefix_count: int, patch_count: int, part_count: int) -> None:
        super().__init__()
        self.block = copy.deepcopy(block)
        self.norm = copy.deepcopy(norm)
        outside = nn.functional.pad(~compute_stripe_masks(patch_count, part_count), (prefix_count, 0))
        self.register_buffer("outside_stripe", outside, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        block = self.block
        part_features = tokens[:, :1] + block.ls1(self._compute_attention(block.norm1(tokens)))
        return self.norm(part_features + block.ls2(block.mlp(block.norm2(part_features))))

    def _compute_attention(self, tokens: Tensor) -> Tensor:
        """Return the class token's attention output for each stripe, [B, M, C], from `tokens`, [B, T, C].

        With a single query, it is much cheaper to project the query back through the key weights, and the pooled token
        through the value weights, than to project every token. The key bias cancels in the softmax.
        """
        attention: Any = self.block.attn
        head_count = attention.num_heads
        width = tokens.shape[-1]
        to_query, to_key, to_value = attention.qkv.weight.chunk(3)
        query_bias, _, value_bias = (None,) * 3 if attention.qkv.bias is None else attention.qkv.bias.chunk(3)

        query = nn.functional.linear(tokens[:, 0], to_query, query_bias)
        query = query.unflatten(1, (head_count, -1)) * attention.scale
        probe = torch.einsum("bhd,hdc->bhc", query, to_key.view(head_count, -1, width))
        tokens = tokens.to(probe.dtype)
        scores = (probe @ tokens.mT)[:, None].float().masked_fill(self.outside_stripe[:, None], -torch.inf)
        pooled = torch.einsum("bmht,btc->bmhc", scores.softmax(dim=-1), tokens)
        values = torch.einsum("bmhc,hdc->bmhd", pooled, to_value.view(head_count, -1, width)).flatten(2)
        return attention.proj(values if value_bias is None else values + value_bias)
