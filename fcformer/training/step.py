"""One optimizer step. It has static shapes and no device-to-host read, so it can be captured as a CUDA graph."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fcformer.models.blocks import BlockStack, run_block, set_fused_attention
from fcformer.models.feature_extractor import FeatureExtractor
from fcformer.recipes.settings import OptimSettings
from fcformer.training.compiler import Compiler, GraphRunner
from fcformer.training.distributed import DistributedContext
from fcformer.training.execution import Execution
from fcformer.training.optimizer import create_optimizer, set_lr


class TrainingStep:
    """Updates the weights of `objective`, a module on the device that maps a batch to its loss terms by name.

    Call it with a named tuple of tensors and a scalar learning rate, both on the device. It returns the loss terms,
    float32 [len(term_names)], in a tensor that the next call may overwrite.

    The constructor modifies `objective`: it applies the checkpointing and compilation of `execution`, and disables
    fused attention on a CPU.
    """

    def __init__(
        self,
        objective: nn.Module,
        settings: OptimSettings,
        execution: Execution,
        context: DistributedContext,
        compiler: Compiler,
    ) -> None:
        self._context = context
        device = context.device
        self.optimizer = create_optimizer(objective, settings, capturable=execution.cuda_graph)
        self.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**12, enabled=execution.precision == "fp16")
        self.term_names: list[str] = []

        for module in objective.modules():
            if isinstance(module, FeatureExtractor) and execution.checkpointing:
                module.enable_checkpointing()
            if isinstance(module, BlockStack):
                module.checkpointing = execution.checkpointing
                compiles_blocks = execution.compile and not execution.compile_whole
                module.run_block = compiler.wrap(run_block) if compiles_blocks else run_block
        if device.type == "cpu":  # where the fused kernel's backward pass is several times slower
            set_fused_attention(objective, False)
        self._objective: Callable[[Any], dict[str, Tensor]] = objective
        if execution.compile_whole:
            self._objective = compiler.wrap(objective)
        if context.world_size > 1:
            self._objective = _wrap_in_ddp(objective)
        self.graph = GraphRunner() if execution.cuda_graph else None

    def __call__(self, batch: Any, lr: Tensor) -> Tensor:
        set_lr(self.optimizer, lr)
        return self.graph.run(self._update, batch) if self.graph else self._update(batch)

    def _update(self, batch: Any) -> Tensor:
        """Run the forward pass, backward pass and optimizer on `batch`. Return the loss terms, averaged over ranks."""
        self.optimizer.zero_grad()
        terms = self._objective(batch)
        self.term_names = list(terms)
        values = torch.stack(list(terms.values()))
        self.scaler.scale(values.sum()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return self._context.reduce_mean(values.detach())


def _wrap_in_ddp(objective: nn.Module) -> nn.Module:
    """Wrap `objective` in DDP without buffer broadcasts: each buffer is equal across ranks, or a local batch norm's."""
    ddp_class: Any = nn.parallel.DistributedDataParallel
    # The older name is deprecated, and the lowest supported PyTorch lacks the newer one.
    has_newer_keyword = "forward_sync_buffers" in inspect.signature(ddp_class).parameters
    return ddp_class(objective, **{"forward_sync_buffers" if has_newer_keyword else "broadcast_buffers": False})
