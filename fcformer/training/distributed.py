"""Distributed training under `torchrun`. Without it the world size is 1, and the collectives are no-ops."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from fcformer_io.errors import InputError
from fcformer_io.torch.devices import pick_device

_COLLECTIVE_TIMEOUT = timedelta(hours=6)  # other ranks wait while rank zero caches, prompts or evaluates


class DistributedContext(NamedTuple):
    """The device and rank of this process, and the collectives between the processes of one run."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    def get_local_rows(self, batch_size: int) -> slice:
        """Return this process's rows of a global batch of `batch_size` crops.

        The batch is split, not replicated, so a recipe trains the same model at any world size. It raises
        `InputError` unless `world_size` divides `batch_size`.
        """
        if batch_size % self.world_size:
            raise InputError(
                f"A batch of {batch_size} crops cannot be split over {self.world_size} processes. Change batch.people."
            )
        return slice(self.rank * batch_size // self.world_size, (self.rank + 1) * batch_size // self.world_size)

    def run_on_rank_zero[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank zero only, and return its result on all ranks.

        With several processes, an `InputError` or `OSError` from it is raised on every rank, as `InputError`.
        """
        if self.world_size == 1:
            return function()
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = function() if self.rank == 0 else None
        except (InputError, OSError) as error:
            outcome[1] = str(error)
        distributed.broadcast_object_list(outcome, device=torch.device("cpu"))
        if outcome[1] is not None:
            raise InputError(outcome[1])
        return outcome[0]

    def reduce_max(self, *values: int) -> list[int]:
        """Return the maximum of each of `values` over all ranks. It runs on the CPU, without a device sync."""
        if self.world_size == 1:
            return list(values)
        maxima = torch.tensor(values, dtype=torch.int64)
        distributed.all_reduce(maxima, distributed.ReduceOp.MAX)
        return maxima.tolist()

    def reduce_mean(self, values: Tensor) -> Tensor:
        """Return the elementwise mean of `values` over all ranks."""
        if self.world_size > 1:
            values = values / self.world_size
            distributed.all_reduce(values)
        return values

    def gather(self, local_rows: Tensor) -> Tensor:
        """Concatenate `local_rows` [n, ...] of all ranks into [world_size * n, ...], in rank order.

        Every rank then computes the same loss, and backpropagates only through its local rows. DDP averages gradients
        where this needs their sum, so the gradient is scaled by the world size.
        """
        if self.world_size == 1:
            return local_rows
        detached = local_rows.detach().contiguous()
        rows = [torch.empty_like(detached) for _ in range(self.world_size)]
        distributed.all_gather(rows, detached)
        rows[self.rank] = detached + self.world_size * (local_rows - detached)
        return torch.cat(rows)


@contextlib.contextmanager
def init_distributed(device: str | None) -> Iterator[DistributedContext]:
    """Yield the context for `device`, in a process group if `WORLD_SIZE` is above 1, as under `torchrun`.

    In a group, "cuda" means the GPU of `LOCAL_RANK`, and standard error is discarded on all ranks but zero. A missing
    `LOCAL_RANK`, "mps" or a device index raises `InputError`. A group created here is destroyed on a normal exit.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext(pick_device(device))
        return
    # Each process probes only its local GPU. Otherwise all would allocate memory on cuda:0.
    is_cuda = device == "cuda" or (device is None and torch.cuda.is_available())
    local_device = pick_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if is_cuda else device)
    if "LOCAL_RANK" not in os.environ or local_device.type == "mps" or ":" in (device or ""):
        raise InputError(
            'WORLD_SIZE is set. Start several processes with torchrun, and `device="cuda"` or `device="cpu"`.'
        )
    if is_cuda:
        torch.cuda.set_device(local_device)
    with contextlib.ExitStack() as stack:
        owns_process_group = not distributed.is_initialized()
        if owns_process_group:
            distributed.init_process_group(
                "cpu:gloo,cuda:nccl" if local_device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT
            )
        if distributed.get_rank():
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield DistributedContext(local_device, distributed.get_rank(), distributed.get_world_size())
    # Skipped after an error: it would block on the other ranks, which torchrun stops only after this process exits.
    if owns_process_group:
        distributed.destroy_process_group()
