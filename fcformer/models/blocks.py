"""A stack of timm transformer blocks, with stochastic depth and activation checkpointing."""

from collections.abc import Callable, Iterable

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def run_block(block: Block, tokens: Tensor, branch_scales: Tensor | None) -> Tensor:
    """Run the transformer `block` on `tokens`, [B, T, C], with stochastic depth factors from the caller.

    `branch_scales`, [2, B, 1, 1], multiplies the attention and MLP outputs before each residual sum. None skips that.
    """
    attention_output = block.ls1(block.attn(block.norm1(tokens)))
    tokens = (
        tokens + attention_output
        if branch_scales is None
        else torch.addcmul(tokens, attention_output, branch_scales[0])
    )
    mlp_output = block.ls2(block.mlp(block.norm2(tokens)))
    return tokens + mlp_output if branch_scales is None else torch.addcmul(tokens, mlp_output, branch_scales[1])


def set_fused_attention(model: nn.Module, is_fused: bool) -> None:
    """Enable or disable fused scaled dot-product attention in every timm attention layer of `model`."""
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = is_fused  # type: ignore[assignment]


class BlockStack(nn.Module):
    """Transformer blocks with stochastic depth, whose rate rises linearly from 0 to `drop_path`.

    The drop masks are sampled here and not inside the blocks. One compiled function then serves every block, and
    recomputing a block needs no saved RNG state, which a CUDA graph cannot read.
    """

    survival: Tensor

    def __init__(self, blocks: Iterable[nn.Module], drop_path: float = 0) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.drops_paths = drop_path > 0
        self.register_buffer("survival", 1 - torch.linspace(0, drop_path, len(self.blocks)), persistent=False)
        self.run_block: Callable[..., Tensor] = run_block
        self.checkpointing = False

    def forward(self, tokens: Tensor) -> Tensor:
        """Run the blocks on `tokens`, [B, T, C]. Stochastic depth and `checkpointing` apply only in training."""
        branch_scales: Iterable[Tensor | None] = [None] * len(self.blocks)
        if self.training and self.drops_paths:
            survival = self.survival.view(-1, 1, 1, 1, 1)
            samples = torch.rand(len(self.blocks), 2, len(tokens), 1, 1, device=tokens.device)
            branch_scales = (samples < survival) / survival
        for block, scales in zip(self.blocks, branch_scales, strict=True):
            if self.training and self.checkpointing:
                tokens = checkpoint(
                    self.run_block, block, tokens, scales, use_reentrant=False, preserve_rng_state=False
                )
            else:
                tokens = self.run_block(block, tokens, scales)
        return tokens
