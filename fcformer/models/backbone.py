"""Creation and validation of the timm backbone."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import timm
import torch
from huggingface_hub import constants
from msgspec.structs import replace
from safetensors import SafetensorError
from timm.models import Eva, MobileNetV3
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from fcformer.models.feature_extractor import SEQUENTIAL_CNNS, FeatureExtractor
from fcformer.models.patch_embed import PatchEmbed
from fcformer.recipes.settings import MAX_SIDE_LENGTH, ModelSettings
from fcformer_io.errors import InputError, suggest_choice
from fcformer_io.logs import logger

RESIZABLE_TRANSFORMERS = VisionTransformer, Eva
"""The timm classes to which `model.patch_size`, `width`, `depth` and `heads` apply."""
_BUILD_ERRORS = AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError


def create_backbone(
    settings: ModelSettings, *, pretrained: bool = False, ibn_stem: bool = False, allow_vit_trunk: bool = True
) -> nn.Module:
    """Create the timm backbone that `settings` names, for its image size.

    On the meta device it also runs the backbone, which validates the image size without weights or memory.

    Args:
        pretrained: Download and load timm's pretrained weights.
        ibn_stem: Give a plain ViT the convolutional stem of TransReID-SSL.
        allow_vit_trunk: Replace a plain ViT's patch embedding with one that supports overlapping patches.

    Raises:
        InputError: The backbone or its settings are unsupported, or the download fails.
    """
    name = settings.backbone
    if not timm.is_model(name):
        raise InputError(f"model.backbone {name!r} is not in timm. {suggest_choice(name, timm.list_models())}")
    is_dry_run = torch.get_default_device().type == "meta"
    resolve_options = partial(_resolve_options, allow_vit_trunk=allow_vit_trunk, is_dry_run=is_dry_run)
    with torch.device("meta"):  # validates the settings before any download
        try:
            options, uses_vit_trunk = resolve_options(settings)
        except InputError:
            raise
        except _BUILD_ERRORS as error:
            raise InputError(_explain_build_error(settings, error, resolve_options)) from error
    try:
        backbone = _create_model(name, pretrained=pretrained, **options)
    except SafetensorError as error:
        raise InputError(
            f"The downloaded weights of {name} are truncated or corrupt ({error}). "
            f"Delete that model's directory in {constants.HF_HUB_CACHE}, and try again."
        ) from error
    except Exception as error:  # an interrupted download raises the HTTP library's exception types
        if not pretrained:
            raise
        raise InputError(
            f"Cannot get the weights of {name} from huggingface.co: {error}\n"
            'Try again, set model.backbone=NAME or model.weights=FILE, or use `recipe="tiny"`.'
        ) from error
    if pretrained and "quickgelu" in str(backbone.pretrained_cfg.get("notes")) and "quickgelu" not in name:
        quickgelu_name = name.replace("_clip_", "_clip_quickgelu_")
        logger.warning(
            f"These weights were trained with QuickGELU, which {name} lacks. Set model.backbone={quickgelu_name}."
        )
    if uses_vit_trunk:
        backbone.patch_embed = PatchEmbed(backbone.patch_embed, settings.stride, ibn_stem)
    return backbone


def _create_model(name: str, drop_path: float = 0, **options: Any) -> Any:
    """Call `timm.create_model`, with stochastic depth if the model takes that argument."""
    if drop_path:
        with suppress(TypeError):
            return timm.create_model(name, drop_path_rate=drop_path, **options)
    return timm.create_model(name, **options)


@cache  # a run validates its settings several times, and each builds the model twice
def _resolve_options(settings: ModelSettings, allow_vit_trunk: bool, is_dry_run: bool) -> tuple[dict[str, Any], bool]:
    """Validate the backbone `settings`. Return the keyword arguments for timm, and whether to wrap it as a plain ViT.

    The second value is always False without `allow_vit_trunk`. `is_dry_run` also runs other backbones once, to check
    the image size. Invalid settings raise `InputError` or timm's own errors.
    """
    name = settings.backbone
    options: dict[str, Any] = {"num_classes": 0}
    model: Any = timm.create_model(name, **options)
    if settings.depth and settings.pretrained and not settings.weights and not isinstance(model, MobileNetV3):
        raise InputError(f"model.depth must be 0 for {name}, not {settings.depth}, unless pretrained = false.")
    sizes = {"patch_size": settings.patch_size, "embed_dim": settings.width, "depth": settings.depth}
    sizes = {key: size for key, size in (sizes | {"num_heads": settings.heads}).items() if size}
    if sizes and isinstance(model, RESIZABLE_TRANSFORMERS):
        options |= sizes
        model = timm.create_model(name, **options)
    if allow_vit_trunk and _is_plain_vit(model):
        return options | {"img_size": _resolve_vit_image_size(model, settings)}, True

    if settings.stride:
        raise InputError(f"model.stride is {settings.stride}, but applies only to a plain ViT. Set it to 0 for {name}.")
    if bool(settings.width) != bool(settings.heads) or settings.width % (settings.heads or 1):
        raise InputError(
            f"model.width is {settings.width} and model.heads is {settings.heads}. "
            f"For {name}, set model.width to a multiple of model.heads, or both to 0."
        )
    if model.pretrained_cfg.get("fixed_input_size"):
        options["img_size"] = settings.image_size
    if isinstance(model, Eva):
        # With a dynamic size, DINOv3 copies its rotary embedding from the host in each step, which a CUDA graph cannot.
        options |= {"img_size": settings.image_size, "dynamic_img_size": False}
    if not isinstance(model, SEQUENTIAL_CNNS):
        options["drop_path"] = settings.drop_path
    if is_dry_run:
        model = _create_model(name, **options) if "img_size" in options else model
        _check_grid(FeatureExtractor(model, settings).grid, settings)
    return options, False


def _is_plain_vit(model: Any) -> bool:
    """Return whether `model` is a standard timm ViT: class token, absolute position embedding and ordinary blocks."""
    return (
        isinstance(model, VisionTransformer)
        and model.has_class_token
        and model.global_pool == "token"
        and model.pos_embed is not None
        and type(model.patch_embed) is timm.layers.PatchEmbed
        and all(type(block) is Block for block in model.blocks)
        and {name.partition(".")[0] for name, _ in model.blocks[-1].get_submodule("attn").named_parameters()}
        == {"qkv", "proj"}
    )


def _resolve_vit_image_size(vit: Any, settings: ModelSettings) -> tuple[int, int]:
    """Return the `img_size` to pass to timm so that `vit` has as many patches as `settings.stride` yields.

    timm assumes patches that do not overlap, so it exceeds `settings.image_size` if they do. Raises `InputError` if the
    depth, pooling or stride is invalid for a ViT.
    """
    if len(vit.blocks) < 2:
        raise InputError(f"model.depth must be at least 2, not {len(vit.blocks)}: the last block becomes the heads.")
    if settings.pooling != "mean":
        raise InputError(f'model.pooling must be "mean" for {settings.backbone}, whose heads pool by attention.')
    patch_size = vit.patch_embed.patch_size[0]
    if settings.stride > patch_size:
        raise InputError(
            f"model.stride {settings.stride} would skip pixels between patches of {patch_size}. "
            f"Set it to at most {patch_size}."
        )
    rows, columns = (max(0, (side - patch_size) // (settings.stride or patch_size) + 1) for side in settings.image_size)
    _check_grid((rows, columns), settings)
    return rows * patch_size, columns * patch_size


def _check_grid(grid: tuple[int, int], settings: ModelSettings) -> None:
    """Raise `ValueError` if the patch `grid` (rows, columns) has fewer cells than FCFormer's `settings.parts`, or 2."""
    if settings.network == "fcformer" and math.prod(grid) < max(settings.parts, 2):
        raise ValueError(f"its {grid[0]} x {grid[1]} patches are too few for {settings.parts} parts")


def _explain_build_error(settings: ModelSettings, error: Exception, build: Callable[[ModelSettings], Any]) -> str:
    """Return an error message for a backbone that `build(settings)` failed to create with `error`.

    It retries `build` with other image sizes, and suggests the first that works.
    """
    name = settings.backbone
    height, width = settings.image_size
    sizes = []
    for multiple in (16, 14, 32, 64, 128, 256, 512):
        new_width = math.ceil(width / multiple) * multiple
        sizes.append((math.ceil(height * new_width / width / multiple) * multiple, new_width))
    with suppress(*_BUILD_ERRORS):
        config: Any = timm.models.get_pretrained_cfg(name)
        sizes.append(config.input_size[1:])
    for size in dict.fromkeys(size for size in sizes if size != (height, width) and max(size) <= MAX_SIDE_LENGTH):
        with suppress(*_BUILD_ERRORS):
            build(replace(settings, image_size=size))
            return (
                f"model.image_size {[height, width]} does not fit {name}: {str(error).rstrip('.') or repr(error)}. "
                f"Set model.image_size={size[0]},{size[1]}."
            )
    return f"timm cannot build {name} with these model settings: {error}"
