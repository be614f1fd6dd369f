"""Initialization of a model from timm's weights, a backbone checkpoint, or a parent run."""

from pathlib import Path
from typing import cast

import msgspec
import torch
from timm.models import MobileNetV3
from torch import Tensor

from fcformer.data.training_set import Samples
from fcformer.models.backbone import RESIZABLE_TRANSFORMERS
from fcformer.models.factory import build_network, get_network_class
from fcformer.models.feature_extractor import FeatureExtractor
from fcformer.models.network import ModelSpec, Network
from fcformer.models.trunks import VitTrunk
from fcformer.models.weights import (
    convert_tensors,
    has_ibn_stem,
    load_backbone,
    load_matching,
    read_weights,
    resample_position_embedding,
)
from fcformer.pose import get_pose_kind
from fcformer.recipes.settings import ModelSettings, Recipe
from fcformer.runs.model_file import is_native_checkpoint, load_model
from fcformer.training.optimizer import supports_layer_decay
from fcformer_io.logs import logger


def create_initial_model(settings: ModelSettings, samples: Samples) -> Network:
    """Build the network of `settings` for the identities and cameras of `samples`, with its initial weights.

    `settings.weights` names a model from `fcformer train`, whose weights are adapted, or a backbone checkpoint. If it
    is empty, the backbone has timm's weights with `settings.pretrained`, and else random ones.
    """

    def build(ibn_stem: bool, backbone: torch.nn.Module | None = None) -> Network:
        # Model files are shared, so they store no path. Without `weights`, a resized backbone needs pretrained=False.
        shareable = msgspec.structs.replace(settings, weights="", pretrained=False, pose=get_pose_kind(settings.pose))
        return build_network(ModelSpec(shareable, samples.identity_count, samples.sources, ibn_stem), backbone)

    if not settings.weights:
        return build(False, get_network_class(settings).create_backbone(settings, pretrained=settings.pretrained))
    path = Path(settings.weights)
    if is_native_checkpoint(path):
        parent = load_model(path)
        model = build(parent.spec.ibn_stem)
        load_matching(model, _convert_parent_weights(parent, model), path)
        model.trained_crops = parent.trained_crops
        return model
    tensors = read_weights(path)
    backbone = get_network_class(settings).create_backbone(settings, ibn_stem=has_ibn_stem(tensors))
    load_backbone(backbone, tensors, path)
    return build(has_ibn_stem(tensors), backbone)


def log_unused_settings(model: Network, recipe: Recipe) -> None:
    """Log the settings of `recipe` that the backbone of `model` ignores, such as `model.drop_path` for a ResNet."""
    extractor = next((module for module in model.modules() if isinstance(module, FeatureExtractor)), None)
    if extractor is None:
        return
    settings = recipe.model
    is_resized = issubclass(extractor.backbone_class, RESIZABLE_TRANSFORMERS)
    is_unused = {
        "model.camera_weight": settings.camera_weight and settings.network == "fcformer",
        "model.drop_path": settings.drop_path and not extractor.drops_paths,
        "model.patch_size": settings.patch_size and not is_resized,
        "model.depth": settings.depth and not (is_resized or issubclass(extractor.backbone_class, MobileNetV3)),
        "optim.layer_decay": recipe.optim.layer_decay < 1 and not supports_layer_decay(model),
    }
    keys = [key for key in is_unused if is_unused[key]]
    if keys:
        logger.info(f"Not applicable to {settings.backbone}, so ignored: {', '.join(keys)}.")


def _convert_parent_weights(parent: Network, model: Network) -> dict[str, Tensor]:
    """Return the state dict of `parent`, adapted to the identities, cameras and image size of `model`.

    The identity classifiers are those of `model`. In a plain ViT, the camera embeddings of data sets that both models
    share are kept, and other cameras start at the parent's mean. It sets `parent.recovery` to None.
    """
    parent.recovery = None  # the stages are retrained, on the new features

    def is_classifier(name: str) -> bool:
        return name.endswith(".classifier.weight") and "head" in name

    tensors = {name: tensor for name, tensor in parent.state_dict().items() if not is_classifier(name)}
    tensors |= {name: tensor for name, tensor in model.state_dict().items() if is_classifier(name)}
    for name, extractor in model.named_modules():
        if isinstance(extractor, FeatureExtractor) and not extractor.is_sequential:
            prefix = f"{name}.backbone."
            backbone_tensors = {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
            if backbone_tensors and parent.spec.settings.image_size != model.spec.settings.image_size:
                parent_grid = cast(FeatureExtractor, parent.get_submodule(name)).grid
                adapted = convert_tensors(extractor.backbone, backbone_tensors, parent_grid)
                tensors |= {prefix + key: adapted[key] for key in adapted.keys() & backbone_tensors.keys()}
    parent_trunk = parent.trunk
    trunk = model.trunk
    if not (isinstance(parent_trunk, VitTrunk) and isinstance(trunk, VitTrunk)) or parent_trunk.width != trunk.width:
        return tensors

    # Fold the mean camera embedding into the position embedding, so a new camera starts as the parent's unknown one.
    camera_offsets = parent.spec.settings.camera_weight * tensors.pop(
        "trunk.camera_embed", torch.zeros(1, parent_trunk.width)
    )
    tensors["trunk.pos_embed"] = resample_position_embedding(
        parent_trunk.pos_embed.data + camera_offsets.mean(dim=0), parent_trunk.grid, trunk.grid, parent_trunk.prefix
    )
    if trunk.camera_embed is not None:
        rows = torch.zeros_like(trunk.camera_embed)
        tensors["trunk.camera_embed"] = rows
        for source_index, source in enumerate(model.spec.sources):
            if parent_trunk.camera_embed is not None and source in parent.spec.sources:
                parent_rows = list(parent.spec.get_camera_indices(parent.spec.sources.index(source)).values())
                model_rows = list(model.spec.get_camera_indices(source_index).values())
                rows[model_rows] = (
                    camera_offsets[parent_rows] - camera_offsets.mean(dim=0)
                ) / model.spec.settings.camera_weight
    return tensors
