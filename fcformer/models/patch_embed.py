"""A ViT patch embedding with overlapping patches and an optional convolutional stem."""

from typing import Any

import torch
from torch import Tensor, nn

from fcformer_io.errors import InputError

_STEM_WIDTH = 64
_STEM_LAYERS = ((3, 7, 2, False), (_STEM_WIDTH, 3, 1, False), (_STEM_WIDTH, 3, 1, True))


class PatchEmbed(nn.Module):
    """Replaces `original`, timm's `PatchEmbed`, adding a `stride` and an optional convolutional stem.

    A `stride` of 0 means the patch size. Pixels that do not fill a last patch are dropped. `ibn_stem` adds the
    IBN-based convolution stem (ICS) of "Self-Supervised Pre-Training for Transformer-Based Person Re-Identification"
    (TransReID-SSL); with it, an odd `stride` raises `InputError`.
    """

    def __init__(self, original: Any, stride: int, ibn_stem: bool) -> None:
        super().__init__()
        self.grid_size: tuple[int, int] = original.grid_size
        self.conv = nn.Sequential()
        self.proj = original.proj
        patch_size = original.patch_size[0]
        stride = stride or patch_size
        if ibn_stem:
            if stride % 2:
                raise InputError(f"model.stride must be even, not {stride}: these weights have a stem of stride 2.")
            for in_channels, kernel_size, layer_stride, is_last in _STEM_LAYERS:
                self.conv.append(
                    nn.Conv2d(in_channels, _STEM_WIDTH, kernel_size, layer_stride, kernel_size // 2, bias=False)
                )
                self.conv.extend([nn.BatchNorm2d(_STEM_WIDTH) if is_last else _HalfInstanceNorm(), nn.ReLU()])
            self.proj = nn.Conv2d(_STEM_WIDTH, self.proj.out_channels, patch_size // 2)
            stride = stride // 2
        self.proj.stride = (stride, stride)

    def forward(self, images: Tensor) -> Tensor:
        """Embed `images`, [B, 3, H, W], as patch tokens [B, N, C] in row-major order."""
        return self.proj(self.conv(images))[..., : self.grid_size[0], : self.grid_size[1]].flatten(2).mT


class _HalfInstanceNorm(nn.Module):
    """IBN: instance norm on half of the channels, and batch norm on the rest, named as in published checkpoints."""

    def __init__(self) -> None:
        super().__init__()
        self.IN = nn.InstanceNorm2d(_STEM_WIDTH // 2, affine=True)
        self.BN = nn.BatchNorm2d(_STEM_WIDTH // 2)

    def forward(self, maps: Tensor) -> Tensor:
        halves = zip((self.IN, self.BN), maps.chunk(2, dim=1), strict=True)
        return torch.cat([norm(half) for norm, half in halves], dim=1)
