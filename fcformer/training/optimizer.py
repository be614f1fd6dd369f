"""Learning rate schedules, and fused optimizers whose learning rate is a tensor that a CUDA graph can read."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fcformer.models.feature_extractor import FeatureExtractor
from fcformer.models.trunks import get_layer_indices
from fcformer.recipes.settings import OptimSettings

_INITIAL_LR_FACTOR = 0.01
_FINAL_LR_FACTOR = 0.002
_DECAY_MILESTONES = (1 / 3, 3 / 4)


def compute_lr_schedule(settings: OptimSettings, step_count: int) -> np.ndarray:
    """Return the learning rate of each of `step_count` steps, float32: linear warm-up, then cosine or step decay."""
    warmup_steps = round(settings.warmup_share * step_count)
    warmup = np.linspace(_INITIAL_LR_FACTOR, 1, warmup_steps, endpoint=False)
    cosine = (1 + np.cos(np.linspace(0, np.pi, step_count - warmup_steps))) / 2
    decay = _FINAL_LR_FACTOR + (1 - _FINAL_LR_FACTOR) * cosine
    if settings.schedule == "steps":
        decay = 0.1 ** np.searchsorted(
            np.multiply(_DECAY_MILESTONES, step_count), np.arange(warmup_steps, step_count), "right"
        )
    return (settings.lr * np.concatenate([warmup, decay])).astype(np.float32)


def create_optimizer(model: nn.Module, settings: OptimSettings, capturable: bool) -> torch.optim.Optimizer:
    """Create the optimizer of `settings` for the trainable parameters of `model`. Call `set_lr` before each step.

    Parameters are grouped by weight decay, which AdamW applies only to weight matrices, and by the product of the
    bias, classifier and layer decay factors of the learning rate. `capturable` allows capture in a CUDA graph.
    """
    parameters_by_group: dict[tuple[float, float], list[Tensor]] = {}
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    layer_indices = get_layer_indices(model) if supports_layer_decay(model) else {}
    head_index = max(layer_indices.values(), default=0) + 1
    for name, parameter in trainable.items():
        is_weight_matrix = parameter.ndim > 1 and name.endswith((".weight", ".mix"))
        decay = settings.weight_decay if is_weight_matrix or settings.optimizer != "adamw" else 0.0
        factor = settings.bias_lr_factor if name.endswith(".bias") else 1.0
        factor *= settings.classifier_lr_factor if ".classifier." in name else 1.0
        factor *= settings.layer_decay ** (head_index - layer_indices.get(parameter, head_index))
        parameters_by_group.setdefault((factor, decay), []).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": group, "lr": group[0].new_zeros(()), "lr_factor": factor, "weight_decay": decay}
        for (factor, decay), group in parameters_by_group.items()
    ]
    if settings.optimizer != "sgd":
        optimizer_class = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
        return optimizer_class(groups, betas=(settings.momentum, 0.999), fused=True, capturable=capturable)
    optimizer = torch.optim.SGD(groups, momentum=settings.momentum, fused=True)
    # Fused SGD leaves these uninitialized if its first step is skipped, as fp16's first steps usually are.
    for parameter in trainable.values():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def supports_layer_decay(model: nn.Module) -> bool:
    """Return whether `optim.layer_decay` applies to `model`: false if its backbone is a ResNet or MobileNet V3/V4."""
    return not any(isinstance(module, FeatureExtractor) and module.is_sequential for module in model.modules())


def set_lr(optimizer: torch.optim.Optimizer, lr: Tensor) -> None:
    """Set the learning rate of each group of `optimizer`, in place, to the scalar `lr` times the group's factor."""
    for group in optimizer.param_groups:
        group["lr"].copy_(lr * group["lr_factor"])
