"""Trunks: the part of a backbone that the holistic and occluded views share (Eq. 4)."""

import math
from typing import Any

import torch
from timm.models import ResNet
from torch import Tensor, nn

from fcformer.models.blocks import BlockStack
from fcformer.models.feature_extractor import FeatureExtractor
from fcformer.models.part_pooling import AttentionPartPooling, AveragePartPooling
from fcformer.models.patch_embed import PatchEmbed
from fcformer.recipes.settings import ModelSettings

UNKNOWN_CAMERA = -1
_MAX_DECODER_WIDTH = 768  # at ResNet-50's width, the decoder would be four times the size of the backbone


class Trunk(nn.Module):
    """The encoder that all heads share: normalized images [B, 3, H, W] and cameras [B] to tokens [B, T, width].

    Any class and register tokens come first, then the patch tokens in row-major order.
    """

    grid: tuple[int, int]
    prefix: int
    """The number of tokens before the patch tokens. The first, if any, is the class token."""
    width: int
    part_width: int
    decoder_width: int
    decoder_heads: int
    """`decoder_width` and `decoder_heads` are the completion decoder's defaults."""

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    def create_part_pooling(self, backbone: Any, part_count: int) -> nn.Module:
        """Return a new module that pools tokens into horizontal stripe features, [B, part_count, part_width].

        It holds a copy of the final layers of `backbone` that the trunk leaves out.
        """
        raise NotImplementedError


def create_trunk(backbone: Any, settings: ModelSettings, camera_count: int) -> Trunk:
    """Wrap `backbone` as an encoder from images to tokens: `VitTrunk` for a plain ViT, and otherwise `PooledTrunk`.

    Only a `VitTrunk` gets a camera embedding, with `camera_count` rows; 0 means none.
    """
    if isinstance(getattr(backbone, "patch_embed", None), PatchEmbed):
        return VitTrunk(backbone, settings, camera_count)
    return PooledTrunk(backbone, settings)


def get_layer_indices(model: nn.Module) -> dict[nn.Parameter, int]:
    """Map each backbone parameter of `model` to its depth: 0 for the stem, then 1, 2, ... for the blocks."""
    return {
        module.get_parameter(name): index
        for module in model.modules()
        if isinstance(module, VitTrunk | FeatureExtractor)
        for name, index in module.layer_indices.items()
    }


class VitTrunk(Trunk):
    """An encoder from the timm `vit` without its last block, plus an embedding of `camera_count` cameras (SIE)."""

    def __init__(self, vit: Any, settings: ModelSettings, camera_count: int) -> None:
        super().__init__()
        self.grid = vit.patch_embed.grid_size
        self.prefix = vit.num_prefix_tokens
        self.width = vit.embed_dim
        self.part_width = vit.embed_dim
        self.patch_embed = vit.patch_embed
        self.norm_pre = vit.norm_pre
        self._camera_weight = settings.camera_weight
        self.decoder_width = vit.embed_dim
        self.decoder_heads = vit.blocks[-1].attn.num_heads
        prefix_tokens = [vit.cls_token, getattr(vit, "dist_token", None), vit.reg_token]
        self.prefix_tokens = nn.Parameter(
            torch.cat([token.data for token in prefix_tokens if token is not None], dim=1)
        )
        # Some ViTs have no position embedding for prefix tokens, which is equivalent to rows of zeros.
        self.pos_embed = nn.Parameter(
            nn.functional.pad(vit.pos_embed.data, (0, 0, vit.no_embed_class * self.prefix, 0))
        )
        self.camera_embed = nn.Parameter(0.02 * torch.randn(camera_count, self.width)) if camera_count else None
        self.stack = BlockStack(vit.blocks[:-1], settings.drop_path)
        self.layer_indices = {
            name: int(name.split(".")[2]) + 1 if name.startswith("stack.blocks.") else 0
            for name, _ in self.named_parameters()
            if name != "camera_embed"
        }
        """As in `FeatureExtractor`. The camera embedding is not pretrained, so it is in no layer."""

    def create_part_pooling(self, backbone: Any, part_count: int) -> nn.Module:
        return AttentionPartPooling(backbone.blocks[-1], backbone.norm, self.prefix, self.patches, part_count)

    def forward(self, images: Tensor, cameras: Tensor) -> Tensor:
        """Return the tokens, [B, T, C], of normalized `images`. `UNKNOWN_CAMERA` gets the mean camera embedding."""
        patches = self.patch_embed(images).float()
        tokens = torch.cat([self.prefix_tokens.expand(images.shape[0], -1, -1), patches], dim=1) + self.pos_embed
        if self.camera_embed is not None:
            # An unknown camera gets the mean embedding. Unlike indexing, a weighted sum needs no sort in backward.
            rows = torch.arange(len(self.camera_embed), device=cameras.device)
            weights = torch.where(cameras[:, None] == UNKNOWN_CAMERA, 1 / len(rows), (cameras[:, None] == rows).float())
            tokens = tokens + self._camera_weight * (weights[..., None] * self.camera_embed).sum(1, True)
        return self.stack(self.norm_pre(tokens))


class PooledTrunk(Trunk):
    """An encoder from any timm backbone but a plain ViT. Each feature map cell is a token, and cameras are ignored.

    The last block of a ResNet or a MobileNet is left to the heads, which pool stripes by mean or GeM.
    """

    def __init__(self, backbone: Any, settings: ModelSettings) -> None:
        super().__init__()
        self.layers = FeatureExtractor(backbone, settings, split_last_block=True)
        self.grid = self.layers.grid
        self.prefix = 0
        self.width = self.layers.width
        self.part_width = backbone.num_features if self.layers.is_sequential else self.width
        is_wide = self.width >= _MAX_DECODER_WIDTH or isinstance(backbone, ResNet)
        self.decoder_width = _MAX_DECODER_WIDTH if is_wide else self.width
        self.decoder_heads = 12 if is_wide else math.gcd(self.width, 4)
        self._is_cubic = settings.pooling == "gem"

    def create_part_pooling(self, backbone: Any, part_count: int) -> nn.Module:
        return AveragePartPooling(self.layers.head_block, self.grid, part_count, self._is_cubic)

    def forward(self, images: Tensor, cameras: Tensor) -> Tensor:
        return self.layers(images).flatten(2).mT.float()
