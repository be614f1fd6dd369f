"""The feature completion decoder (Sec. III-C, Eqs. 9-14)."""

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from fcformer.models.blocks import BlockStack
from fcformer.models.trunks import Trunk
from fcformer.recipes.settings import ModelSettings


class CompletionDecoder(nn.Module):
    """A transformer that predicts an unoccluded image's tokens from the tokens of its occluded copy.

    `trunk` is the encoder, which gives the token count and width.
    """

    def __init__(self, trunk: Trunk, settings: ModelSettings) -> None:
        super().__init__()
        self._prefix = trunk.prefix
        patch_count = trunk.patches
        width = settings.width or trunk.decoder_width
        head_count = settings.heads or trunk.decoder_heads
        self.input = nn.Identity() if width == trunk.width else nn.Linear(trunk.width, width)
        prototype_count = max(1, int(settings.completion_share * patch_count))
        # W1 of Eq. 9 and W2 of Eq. 10 as one matrix, whose first rows are W1.
        self.mix = nn.Parameter(torch.randn(patch_count, patch_count) * patch_count**-0.5)
        self.prototypes = nn.Parameter(1 + 0.02 * torch.randn(1, prototype_count, width))
        self.pointwise = nn.Linear(width, width)  # Eq. 11's Conv1d with kernel size 1
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, trunk.prefix + patch_count, width))
        self.stack = BlockStack(Block(width, head_count, qkv_bias=True) for _ in range(settings.decoder_depth))
        self.output = nn.Linear(width, trunk.width)

    def forward(self, tokens: Tensor) -> Tensor:
        """Predict the unoccluded tokens, float32 [B, T, C], from the encoder's `tokens` of occluded images."""
        tokens = self.input(tokens).float()
        prefix_tokens = tokens[:, : self._prefix]
        mixed = self.mix @ tokens[:, self._prefix :]
        prototype_count = self.prototypes.shape[1]
        hybrid = torch.cat(
            [prefix_tokens, mixed[:, :prototype_count] * self.prototypes, mixed[:, prototype_count:].float()], dim=1
        )
        return self.output(self.stack(hybrid + self.pointwise(hybrid) * self.pos_embed)).float()
