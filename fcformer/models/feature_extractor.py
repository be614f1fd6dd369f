"""Any timm model as a map from images to feature maps, with layer groups, stochastic depth and checkpointing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from timm.layers import DropPath
from timm.models import MobileNetV3, ResNet, group_parameters
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fcformer.recipes.settings import ModelSettings
from fcformer_io.errors import InputError

SEQUENTIAL_CNNS = ResNet, MobileNetV3
"""The timm classes that run their children in order, so that blocks can be changed and moved.

They follow the re-ID baselines: a last stride of 1, one learning rate and no stochastic depth.
"""
_SEQUENTIAL_STRIDE = 16


class FeatureExtractor(nn.Module):
    """Maps normalized images, [B, 3, H, W], to the output of `backbone.forward_features` as maps [B, width, *grid].

    It modifies `backbone`: its classifier head is removed, its dropout is disabled, and a ResNet or MobileNet gets a
    last stride of 1. Class and register tokens are not returned. A backbone with several outputs raises `InputError`.

    Attributes:
        head_block: With `split_last_block`, the last block of such a CNN, which the caller runs; else identity.
        layer_indices: The layer of each parameter, by name, from timm's `group_matcher`. The stem is layer 0.
    """

    head_block: nn.Module
    grid: Any
    """The (rows, columns) of the maps."""

    def __init__(self, backbone: Any, settings: ModelSettings, split_last_block: bool = False) -> None:
        super().__init__()
        images = next(backbone.parameters()).new_zeros(1, 3, *settings.image_size)
        groups = group_parameters(backbone, backbone.group_matcher(), return_values=True).values()
        self.backbone_class = type(backbone)
        self.is_sequential = isinstance(backbone, SEQUENTIAL_CNNS)
        self._is_channels_last = getattr(backbone, "output_fmt", "NCHW") == "NHWC"
        self._drop_paths: list[_PresampledDropPath] = []
        head_block: nn.Module = nn.Identity()
        backbone.eval()  # so that these passes update no statistics
        with torch.no_grad():
            if self.is_sequential:
                head_names = _find_head_names(backbone, images.new_zeros(1, backbone.num_features, 1, 1))
                layers = [layer for name, layer in backbone.named_children() if name not in head_names]
                head_block = _convert_sequential_layers(layers, settings, split_last_block)
                for index, layer in enumerate(layers):
                    self.add_module(str(index), layer)
                # Its stride is known, so a small image is enough to measure its width.
                width = self(images.new_zeros(1, 3, 32, 32)).shape[1]
                self.grid = tuple(math.ceil(side / _SEQUENTIAL_STRIDE) for side in settings.image_size)
            else:
                self.backbone = backbone
                features = backbone.forward_features(images)
                if not isinstance(features, Tensor):
                    raise InputError(f"{settings.backbone} has no single feature map. Set another model.backbone.")
                for name in _find_head_names(backbone, features):
                    setattr(backbone, name, nn.Identity())
                if features.ndim == 3:  # the shape of a token sequence does not determine its grid
                    self.grid = backbone.forward_intermediates(images, 1, intermediates_only=True)[0].shape[2:]
                _, width, *grid = self._to_maps(features).shape
                self.grid = tuple(grid)
        backbone.train()
        self.width: int = width
        object.__setattr__(self, "head_block", head_block)  # not a submodule, since each head stores its own copy

        names = {parameter: name for name, parameter in self.named_parameters()}
        name_groups = filter(None, ([names[member] for member in group if member in names] for group in groups))
        self.layer_indices = {name: index for index, group in enumerate(name_groups) for name in group}
        for name, module in list(self.named_modules()):
            if isinstance(module, DropPath):
                self._drop_paths.append(_PresampledDropPath(module.drop_prob))
                self.set_submodule(name, self._drop_paths[-1])
            elif isinstance(module, nn.Dropout):
                module.p = 0.0  # a recomputed block would sample another mask
        self.drops_paths = bool(self._drop_paths)

    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            images = images.contiguous(memory_format=torch.channels_last)  # which convolutions are faster in
            for drop_path in self._drop_paths:
                drop_path.sample_scales(images)
        if not self.is_sequential:
            return self._to_maps(self.backbone.forward_features(images))
        for layer in self.children():
            images = layer(images)
        return images

    def _to_maps(self, features: Tensor) -> Tensor:
        """Convert patch tokens [B, T, C] or NHWC maps to [B, C, rows, columns], dropping class and register tokens."""
        if features.ndim == 3:
            return features[:, -self.grid[0] * self.grid[1] :].mT.unflatten(2, self.grid)
        return features.permute(0, 3, 1, 2) if self._is_channels_last else features

    def enable_checkpointing(self) -> None:
        """Make each layer after the stem store only its input in training, and recompute the rest in the backward pass.

        timm's `set_grad_checkpointing` reads the RNG state, which a CUDA graph cannot, and counts each batch twice in
        the running statistics of batch norms.
        """
        pending: list[tuple[str, nn.Module]] = [("", self)]
        while pending:
            name, module = pending.pop()
            indices = {self.layer_indices[key] for key, _ in module.named_parameters(name)}
            if len(indices) > 1 or isinstance(module, nn.ModuleList):
                pending += [(f"{name}.{key}".lstrip("."), child) for key, child in module.named_children()]
            elif any(indices):
                module.forward = partial(_run_checkpointed, module)


def _find_head_names(backbone: Any, features: Tensor) -> set[str]:
    """Return the names of the classifier layers of the timm `backbone`: those that `forward_head(features)` calls."""
    names: set[str] = set()
    hooks = [
        child.register_forward_pre_hook(lambda *_, name=name: names.add(name))
        for name, child in backbone.named_children()
    ]
    backbone.forward_head(features)
    for hook in hooks:
        hook.remove()
    return names


def _convert_sequential_layers(layers: list[Any], settings: ModelSettings, split_last_block: bool) -> nn.Module:
    """Adapt the top-level `layers` of a ResNet or MobileNet for re-ID, in place: the last stride becomes 1.

    A MobileNet keeps only `settings.depth` blocks, unless that is 0; a depth outside its last stage raises
    `InputError`. With `split_last_block`, the last block is removed and returned. Otherwise it returns `nn.Identity`.
    """
    *blocks, last_block = layers[-1]
    if isinstance(last_block, nn.Sequential):  # stages of blocks, of which the last only expands the channels
        stages, blocks = blocks, [block for stage in blocks for block in stage]
        min_depth = len(blocks) - len(stages[-1]) + 1
        if settings.depth and not min_depth <= settings.depth <= len(blocks):
            raise InputError(
                f"model.depth is {settings.depth}, but it can only shorten the last stage of {settings.backbone}: "
                f"use {min_depth} to {len(blocks)}, or 0."
            )
        blocks = blocks[: settings.depth or None]
    strided_layers = (
        [layer for layer in block.modules() if getattr(layer, "stride", 1) in (2, (2, 2))]
        for block in reversed([*blocks, last_block])
    )
    for layer in next(filter(None, strided_layers), []):
        layer.stride = (1, 1)
        if isinstance(layer, nn.AvgPool2d):
            layer.kernel_size = 1
            layer.padding = 0
    layers[-1] = nn.Sequential(*blocks) if split_last_block else nn.Sequential(*blocks, last_block)
    return last_block if split_last_block else nn.Identity()


class _PresampledDropPath(nn.Module):
    """Stochastic depth whose mask is sampled before its block runs, so that a recomputed block reuses it."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self._survival = 1 - probability

    def sample_scales(self, images: Tensor) -> None:
        """Sample the next forward pass's factor for each of `images`: 0 if dropped, else 1 / survival probability."""
        self._scales = (torch.rand(len(images), 1, device=images.device) < self._survival) / self._survival

    def forward(self, branch: Tensor) -> Tensor:
        if not self.training:
            return branch
        scales = self._scales.expand(-1, len(branch) // len(self._scales))  # an image may be split into windows
        return branch * scales.reshape(-1, *[1] * (branch.ndim - 1)).to(branch.dtype)


def _run_checkpointed(block: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    """Return the output of `block` on the arguments, with activation checkpointing if it is in training mode.

    The recomputation does not update the running statistics of batch norms.
    """
    forward = partial(type(block).forward, block, **keywords)
    if not block.training:
        return forward(*arguments)
    norms = [layer for layer in block.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)]
    # torch.compile cannot trace a custom context, so it is passed only where it is needed.
    options: Any = {"context_fn": lambda: (nullcontext(), _freeze_running_statistics(norms))} if norms else {}
    return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **options)


@contextmanager
def _freeze_running_statistics(norms: list[Any]) -> Iterator[None]:
    """Stop the batch norms `norms` from updating their running statistics until the block exits."""
    saved_state = [(norm.momentum, norm.num_batches_tracked) for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
        norm.num_batches_tracked = None
    try:
        yield
    finally:
        for norm, (momentum, count) in zip(norms, saved_state, strict=True):
            norm.momentum = momentum
            norm.num_batches_tracked = count
