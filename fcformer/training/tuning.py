"""The `[tuning]` settings, which limit how far a model moves from its initial weights."""

from collections.abc import Mapping

from torch import Tensor, nn

from fcformer.models.network import Network
from fcformer.models.trunks import get_layer_indices
from fcformer_io.errors import InputError


def freeze_blocks(model: Network, count: int) -> None:
    """Freeze the stem and the first `count` blocks of the trunk of `model`, so that the backward pass skips them.

    It raises `InputError` if the trunk has fewer than `count` blocks.
    """
    layer_indices = get_layer_indices(model)
    block_count = max(layer_indices.values())
    if count > block_count:
        raise InputError(f"tuning.frozen_blocks is {count}, and this trunk has {block_count} blocks. Lower it.")
    for parameter, index in layer_indices.items():
        if index <= count:
            parameter.requires_grad_(False)


def freeze_statistics(model: Network) -> None:
    """Put the batch norms of `model` in eval mode, so that a small data set does not overwrite their statistics."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.eval()


def copy_weights(model: Network) -> dict[str, Tensor]:
    """Return a CPU copy of the floating-point parameters and buffers of `model`, by name."""
    tensors = model.state_dict().items()
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors if tensor.is_floating_point()}


def average_with(model: Network, initial_weights: Mapping[str, Tensor], fraction: float) -> None:
    """Move the weights of `model` toward `initial_weights` by `fraction` in 0..1, in place (arXiv:2109.01903)."""
    tensors = model.state_dict()
    for name, tensor in initial_weights.items():
        tensors[name].lerp_(tensor.to(tensors[name].device), fraction)
