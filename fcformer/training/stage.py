"""The base class of the training stages: steps, loss bookkeeping and checkpoints."""

import time
from collections.abc import Callable, Generator
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from fcformer.recipes.settings import OptimSettings
from fcformer.training.checkpoint import Checkpoint
from fcformer.training.compiler import STEPS_BEFORE_CAPTURE, Compiler
from fcformer.training.distributed import DistributedContext
from fcformer.training.execution import Execution
from fcformer.training.optimizer import compute_lr_schedule
from fcformer.training.step import TrainingStep
from fcformer_io.errors import InputError
from fcformer_io.torch.devices import synchronize

_STEPS_BETWEEN_READS = 50
_MAX_STEPS_PER_RECORD = 500
_TIMED_STEPS = 20
_TIMED_SECONDS = 3


class DivergenceError(InputError):
    """A loss or a weight is no longer finite."""


class Stage:
    """Runs the optimizer steps of one training phase: the network, the graph matcher or the recovery transformer.

    Random numbers are seeded by the step number, so checkpoints store no generator state.

    Args:
        name: The label of its progress bar.
        start: The model and the state to continue from.
        objective: A module on the device that maps one of `batches` to the loss terms by name.
        steps: The step numbers of this stage, counted from the start of the run.
        epoch_steps: The number of steps in an epoch. Each epoch ends with a line of metrics.
        is_data_parallel: Whether the ranks split each batch. Otherwise each rank takes the same steps independently.
    """

    def __init__(
        self,
        name: str,
        start: Checkpoint,
        objective: nn.Module,
        batches: Generator[Any, None, None],
        settings: OptimSettings,
        execution: Execution,
        context: DistributedContext,
        *,
        steps: range,
        epoch_steps: int,
        is_data_parallel: bool,
    ) -> None:
        self.name = name
        self.model = start.model
        self.progress = start.progress
        self.execution = execution
        self.context = context
        self.first_step = steps.start
        self.total_steps = len(steps)
        self.epoch_steps = epoch_steps
        self._batches = batches
        step_context = context if is_data_parallel else DistributedContext(context.device)
        self._seed = settings.seed
        self._rank = step_context.rank
        self._compiler = Compiler()
        self._step = TrainingStep(objective, settings, execution, step_context, self._compiler)
        start.restore(self._step.optimizer, self._step.scaler)
        self._host_schedule = compute_lr_schedule(settings, self.total_steps)
        self._schedule = torch.from_numpy(self._host_schedule).to(context.device)
        self._buffered_losses: list[Tensor] = []
        self._last_read_time = time.perf_counter()

    @property
    def steps_left(self) -> int:
        return self.first_step + self.total_steps - self.progress.steps

    def step(self) -> None:
        """Take one optimizer step, after seeding torch's global generator from the step number.

        It appends the mean losses to `progress.metrics` every 500 steps of an epoch, and when an epoch or the stage
        ends. To avoid a device sync, losses are read only then and every 50 steps; a non-finite one raises
        `DivergenceError`.
        """
        progress = self.progress
        stage_step = progress.steps - self.first_step
        seeds = np.random.SeedSequence([self._seed, progress.steps, self._rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        self._buffered_losses.append(self._step(next(self._batches), self._schedule[stage_step]).clone())
        epoch, epoch_step = divmod(stage_step, self.epoch_steps)
        progress.steps += 1

        ends_record = epoch_step + 1 == self.epoch_steps or (epoch_step + 1) % _MAX_STEPS_PER_RECORD == 0
        if ends_record or not self.steps_left:
            self._read_losses()
            means = dict(zip(self._step.term_names, np.mean(progress.terms, axis=0).tolist(), strict=True))
            position = {"stage": progress.stage, "epoch": epoch + 1, "step": progress.steps}
            timing = {"seconds": round(progress.seconds, 3), "lr": float(self._host_schedule[stage_step])}
            progress.metrics.append({**position, **timing, "loss": sum(means.values()), **means})
            progress.terms = []
        elif progress.steps % _STEPS_BETWEEN_READS == 0:
            self._read_losses()

    def check(self) -> None:
        """Raise `DivergenceError` if a loss or a weight is not finite. A weight can diverge a step before any loss."""
        self._read_losses()
        non_finite = [name for name, tensor in self.model.state_dict().items() if not tensor.isfinite().all()]
        if non_finite:
            raise DivergenceError(
                f"Training diverged: after step {self.progress.steps:,}, {non_finite[0]} was not finite."
            )

    def get_checkpoint(self) -> Checkpoint:
        """Return the model, optimizer state and progress, without copying tensors. Call `check` first."""
        progress = msgspec.structs.replace(self.progress, scaler=self._step.scaler.state_dict())
        return Checkpoint.from_optimizer(self.model, self._step.optimizer, progress)

    def close(self) -> None:
        """Stop the threads that plan and prefetch batches."""
        self._batches.close()

    def time_first_steps(self) -> float:
        """Take the steps that compile and capture (the warm-up) and up to 20 more, and return seconds per step.

        These steps count as training. If compilation or graph capture fails, it is disabled in `execution`. If no step
        remains after the warm-up, it returns the warm-up's mean, or 0 if it took no step.
        """
        setup_steps = STEPS_BEFORE_CAPTURE + 1 if self.execution.cuda_graph else 1
        seconds = self._time_steps(lambda steps, _: steps >= setup_steps)
        if self._compiler.has_failed:
            self.execution = self.execution._replace(compile=False, compile_whole=False)
        if self._step.graph and self._step.graph.has_failed:
            self.execution = self.execution._replace(cuda_graph=False)
        return self._time_steps(lambda steps, elapsed: steps >= _TIMED_STEPS or elapsed >= _TIMED_SECONDS) or seconds

    def _time_steps(self, is_enough: Callable[[int, float], bool]) -> float:
        """Take steps until `is_enough(step_count, seconds)` on any rank, and return their mean seconds; 0 for none."""
        start = time.perf_counter()
        steps = 0
        while self.steps_left and not self.context.reduce_max(is_enough(steps, time.perf_counter() - start))[0]:
            self.step()
            steps += 1
        synchronize(self.context.device)
        return (time.perf_counter() - start) / steps if steps else 0.0

    def _read_losses(self) -> None:
        """Move the buffered losses to `progress` and update its seconds. A non-finite loss raises `DivergenceError`."""
        rows = torch.stack(self._buffered_losses).tolist() if self._buffered_losses else []
        self._buffered_losses = []
        # Only the first non-finite step identifies the term: afterward the weights, and so all terms, are non-finite.
        for step, row in enumerate(rows, self.progress.steps - len(rows) + 1):
            non_finite = [
                name for name, value in zip(self._step.term_names, row, strict=True) if not np.isfinite(value)
            ]
            if non_finite:
                raise DivergenceError(
                    f"Training diverged: at step {step:,} these losses were not finite: {', '.join(non_finite)}."
                )
        self.progress.terms += rows
        now = time.perf_counter()
        self.progress.seconds += now - self._last_read_time
        self._last_read_time = now
