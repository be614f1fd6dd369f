"""The resumable state of a run. A checkpoint file is a model file with extra tensors and metadata."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from fcformer.models.network import Network
from fcformer.runs.model_file import read_model, write_model
from fcformer_io.errors import InputError

_INITIAL_WEIGHTS_PREFIX = "origin/"


class Progress(msgspec.Struct):
    """A training run's current stage and step count, elapsed time and metrics, as stored in a checkpoint."""

    stage: int = 0
    """0 trains the network, 1 graph matching, and 2 the recovery transformer."""
    steps: int = 0
    seconds: float = 0
    metrics: list[dict[str, int | float]] = []
    """The lines of `metrics.jsonl`."""
    terms: list[list[float]] = []
    """The loss terms of each step since the last line of `metrics`."""
    scaler: dict[str, int | float] = {}


class Checkpoint(NamedTuple):
    """The state of an unfinished run: its model, its optimizer state and its progress."""

    model: Network
    optimizer_state: dict[str, Tensor]
    """The optimizer's tensors, keyed by "<parameter name>/<state key>"."""
    progress: Progress
    initial_weights: Mapping[str, Tensor] = MappingProxyType({})
    """The weights before step 0, by name, until the model is averaged with them (`tuning.kept_share`)."""

    @classmethod
    def from_optimizer(cls, model: Network, optimizer: torch.optim.Optimizer, progress: Progress) -> "Checkpoint":
        """Return a checkpoint that shares its tensors with `model` and `optimizer`."""
        states = {name: optimizer.state.get(parameter, {}) for name, parameter in model.named_parameters()}
        optimizer_state = {
            f"{name}/{state_key}": tensor for name, state in states.items() for state_key, tensor in state.items()
        }
        return cls(model, optimizer_state, progress)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """Read the checkpoint at `path` onto the CPU. Raise `InputError` if it is damaged or is only a model."""
        model, extras, progress = read_model(path)
        optimizer_state = {key: tensor for key, tensor in extras.items() if not key.startswith(_INITIAL_WEIGHTS_PREFIX)}
        initial_weights = {
            key.removeprefix(_INITIAL_WEIGHTS_PREFIX): tensor.clone()
            for key, tensor in extras.items()
            if key not in optimizer_state
        }
        try:
            return cls(model, optimizer_state, msgspec.convert(progress, Progress), initial_weights)
        except msgspec.ValidationError as error:
            raise InputError(
                f"{path} is damaged or is not a checkpoint: {error}. Start again with `force=True`."
            ) from error

    def write(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically."""
        initial_weights = {_INITIAL_WEIGHTS_PREFIX + name: tensor for name, tensor in self.initial_weights.items()}
        write_model(path, self.model, self.optimizer_state | initial_weights, self.progress)

    def restore(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler) -> None:
        """Load the saved optimizer and loss scaler state into `optimizer` and `scaler`, and empty `optimizer_state`."""
        while self.optimizer_state:
            key, tensor = self.optimizer_state.popitem()
            name, _, state_key = key.partition("/")
            parameter = self.model.get_parameter(name)
            optimizer.state[parameter][state_key] = tensor.to(parameter.device, copy=True)
        if self.progress.scaler:
            scaler.load_state_dict(self.progress.scaler)
