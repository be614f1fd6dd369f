"""Selection of precision, compilation, CUDA graphs and checkpointing. They affect the result only by rounding."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fcformer.models.network import Network
from fcformer.recipes.settings import Recipe, Switch
from fcformer.training.distributed import DistributedContext
from fcformer_io.errors import InputError
from fcformer_io.torch.devices import get_free_memory, pick_precision

# Fitted to the peaks that benchmarks/step.py measures. Gradients are allocated as activations are freed.
_BYTES_PER_PARAMETER = 14  # weight and two moments in float32, and a half-precision copy
_BYTES_PER_BLOCK_VALUE = {"bf16": 40, "fp16": 40, "fp32": 68}  # kept for the backward pass, per token and channel
_BYTES_PER_CONVOLVED_VALUE = {"bf16": 4, "fp16": 4, "fp32": 8}  # each result, before and after its batch norm
_HEADROOM = 1.15  # for workspaces and allocator fragmentation


class Execution(NamedTuple):
    """How a training step runs: its precision, `torch.compile` mode, CUDA graph and activation checkpointing."""

    precision: str
    compile: bool
    cuda_graph: bool
    checkpointing: bool
    compile_whole: bool = False

    def __str__(self) -> str:
        extras = {"one CUDA graph": self.cuda_graph, "recomputing activations to fit in memory": self.checkpointing}
        enabled = [name for name, is_enabled in extras.items() if is_enabled]
        mode = "compiled whole" if self.compile_whole else "compiled" if self.compile else "eager"
        return ", ".join([self.precision, mode, *enabled])


def choose_execution(model: Network, recipe: Recipe, context: DistributedContext) -> Execution:
    """Decide the precision, compilation, CUDA graph and activation checkpointing, by `recipe.speed` and the device.

    "auto" enables compilation on CUDA, a CUDA graph where capture is possible, and checkpointing if a step would not
    fit in free memory. So call it after the data is on the device and before `model` is. It raises `InputError` for a
    requested graph without CUDA or with fp16, and for a graph or `compile = "whole"` in several processes.
    """
    speed = recipe.speed
    device = context.device
    on_cuda = device.type == "cuda"
    precision = pick_precision(device, speed.precision)
    # PyTorch's manual keeps fp16's loss scaler out of graphs. GPUs that need it are compute-bound anyway.
    can_capture = on_cuda and precision != "fp16" and context.world_size == 1
    if speed.cuda_graph is True and not can_capture:
        raise InputError('speed.cuda_graph needs a CUDA device, one process, and bf16 or fp32. Set it to "auto".')
    if speed.compile == "whole" and context.world_size > 1:
        raise InputError('speed.compile = "whole" needs one process. Set it to "auto".')
    compiles = speed.compile == "whole" or _resolve_switch(speed.compile, on_cuda)
    if speed.checkpointing == "auto":
        required_bytes = _HEADROOM * estimate_step_memory(model, recipe.batch.size // context.world_size, precision)
        checkpointing = required_bytes > get_free_memory(device)
    else:
        checkpointing = speed.checkpointing
    return Execution(
        precision,
        compile=compiles,
        compile_whole=compiles and speed.compile == "whole",
        cuda_graph=_resolve_switch(speed.cuda_graph, can_capture),
        checkpointing=checkpointing,
    )


def estimate_step_memory(model: Network, crop_count: int, precision: str) -> float:
    """Estimate the peak bytes of one training step of `model` on `crop_count` crops in `precision`, such as "bf16".

    It counts weights, optimizer state and activations without checkpointing, but not the data set.
    """
    activations = crop_count * model.count_block_activations() * _BYTES_PER_BLOCK_VALUE[precision]
    activations += (
        crop_count * model.spec.settings.views * _count_layer_outputs(model) * _BYTES_PER_CONVOLVED_VALUE[precision]
    )
    return activations + _BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in model.parameters())


class _OutputCounter(TorchFunctionMode):
    """Counts the output elements of convolutions and linear layers, including those that are called as functions."""

    count = 0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        if function in (functional.conv2d, functional.linear):
            self.count += result.numel()
        return result


def _count_layer_outputs(model: Network) -> int:
    """Return how many activations the convolutions and linear layers of `model` output for one image.

    The transformer blocks of a plain ViT are not counted.
    """
    image = model.mean.new_zeros(1, 3, *model.spec.settings.image_size)
    was_training = model.training
    model.eval()  # so that the batch norm statistics are not updated
    with torch.no_grad(), _OutputCounter() as counter:
        model.run_convolutions(image)
    model.train(was_training)
    return counter.count


def _resolve_switch(switch: Switch, auto_value: bool) -> bool:
    return auto_value if switch == "auto" else switch
