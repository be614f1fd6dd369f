"""Loading third-party checkpoints into a backbone."""

import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.logs import logger
from fcformer_io.torch.weights import read_state_dict

_WRAPPER_PREFIXES = re.compile(r"^((module|_orig_mod|backbone|base|encoder|model)\.)+")
_GRID_ASPECTS = (1, 2, 3)  # height / width: ImageNet, and re-ID at 256 x 128 and 384 x 128


def read_weights(file: Path) -> dict[str, Tensor]:
    """Return the state dict in a safetensors or PyTorch `file`, without key prefixes such as "module."."""
    return {_WRAPPER_PREFIXES.sub("", name): tensor for name, tensor in read_state_dict(file).items()}


def has_ibn_stem(tensors: Mapping[str, Tensor]) -> bool:
    """Return whether the state dict `tensors` has the convolutional stem of TransReID-SSL."""
    return "patch_embed.conv.1.IN.weight" in tensors


def load_backbone(backbone: Any, tensors: dict[str, Tensor], file: Path) -> None:
    """Load `tensors`, read from `file`, into the timm model `backbone`, resampling their position embeddings.

    Unmatched tensors are logged and skipped. It raises `InputError` if under half of the elements match, or if a
    matching tensor is not finite.
    """
    load_matching(backbone, convert_tensors(backbone, tensors), file)


def convert_tensors(
    backbone: Any, tensors: dict[str, Tensor], grid: tuple[int, int] | None = None
) -> dict[str, Tensor]:
    """Return the state dict `tensors` with its position embedding resampled for the timm model `backbone`.

    `grid` is the patch grid of `tensors`. By default it is inferred, if its aspect ratio is 1, 2 or 3. For a backbone
    with no absolute position embedding, timm's `checkpoint_filter_fn` is applied instead. If the grid is not found or
    the conversion fails, `tensors` is returned unchanged.
    """
    new_grid = getattr(getattr(backbone, "patch_embed", None), "grid_size", None)
    if new_grid and getattr(backbone, "pos_embed", None) is not None:
        if "pos_embed" not in tensors or tensors["pos_embed"].ndim != 3:
            return tensors
        prefix_count = backbone.pos_embed.shape[1] - math.prod(new_grid)
        patch_count = max(0, tensors["pos_embed"].shape[1] - prefix_count)
        widths = {aspect: math.isqrt(patch_count // aspect) for aspect in _GRID_ASPECTS}
        for old_grid in [grid] if grid else [(aspect * width, width) for aspect, width in widths.items()]:
            if math.prod(old_grid) == patch_count > 0:
                positions = resample_position_embedding(tensors["pos_embed"], old_grid, new_grid, prefix_count)
                return tensors | {"pos_embed": positions}
        return tensors
    # timm converts its own downloads with this function, which resizes relative position tables and renames keys.
    convert = getattr(sys.modules[type(backbone).__module__], "checkpoint_filter_fn", lambda tensors, _: tensors)
    try:
        return convert(tensors, backbone)
    except (AssertionError, AttributeError, LookupError, RuntimeError, ValueError):
        return tensors  # those of another architecture, which `load_matching` reports


def resample_position_embedding(
    positions: Tensor, old_grid: tuple[int, int], new_grid: tuple[int, int], prefix_count: int
) -> Tensor:
    """Resample the position embedding `positions`, [1, prefix_count + N, C], from `old_grid` to `new_grid`.

    The prefix rows are kept. If the grids are equal, `positions` itself is returned.
    """
    return (
        positions
        if old_grid == new_grid
        else resample_abs_pos_embed(positions.float(), list(new_grid), list(old_grid), prefix_count)
    )


def load_matching(network: nn.Module, tensors: Mapping[str, Tensor], file: Path) -> None:
    """Load the `tensors` whose names and shapes match into `network`, and log the rest. Messages name `file`.

    Raises:
        InputError: Less than half of the network's elements match, or a matching tensor is not finite.
    """
    expected = {name: tensor for name, tensor in network.state_dict().items() if "num_batches_tracked" not in name}
    matched = {
        name: tensors[name] for name in expected if name in tensors and tensors[name].shape == expected[name].shape
    }
    unmatched = {
        "Not in the file, so randomly initialized": [name for name in expected if name not in tensors],
        "Shape mismatch, so randomly initialized": [
            f"{name} ({list(tensors[name].shape)}, expected {list(expected[name].shape)})"
            for name in expected
            if name in tensors and name not in matched
        ],
        "Not used": [name for name in tensors if name not in expected and "num_batches_tracked" not in name],
    }
    if 2 * sum(tensor.numel() for tensor in matched.values()) < sum(tensor.numel() for tensor in expected.values()):
        examples = " ".join(f"{kind}: {format_truncated_list(names, 3)}." for kind, names in unmatched.items() if names)
        raise InputError(
            f"Only {len(matched)} of this model's {len(expected)} tensors are in {file}. {examples} "
            "Set model.backbone to the network that the file holds."
        )
    non_finite = [name for name, tensor in matched.items() if not tensor.isfinite().all()]
    if non_finite:
        raise InputError(
            f"In {file}, {format_truncated_list(non_finite)} have values that are not finite. "
            "Use an earlier checkpoint."
        )
    network.load_state_dict(matched, strict=False)
    logger.info(f"Loaded {len(matched)} of {len(expected)} tensors from {file}.")
    for kind, names in unmatched.items():
        if names:
            logger.warning(f"{kind}: {', '.join(names)}.")
