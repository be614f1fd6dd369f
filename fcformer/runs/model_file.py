"""Writing, reading and verifying the safetensors file of a model or a checkpoint."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from fcformer.models.factory import build_network
from fcformer.models.network import ModelSpec, Network
from fcformer.recipes.versioning import serialize_section
from fcformer.runs import CHECKPOINT_FILE, FORMAT_VERSION, MODEL_FILE
from fcformer_io.atomic_writes import write_atomically
from fcformer_io.cache import compute_file_digest
from fcformer_io.errors import InputError
from fcformer_io.parallel import map_in_threads
from fcformer_io.records import Record, decode_record

_METADATA_KEY = "fcformer"
_TRAINED_CROPS = "training/crops"


class _ModelHeader(Record):
    """The JSON in a model file's metadata."""

    spec: ModelSpec
    progress: Any = None
    checksum: int | None = None
    """The CRC-32 of all the file's tensors."""


def write_model(file: Path, model: Network, extras: Mapping[str, Tensor] | None = None, progress: Any = None) -> None:
    """Write `model` to the safetensors `file` atomically, with its architecture, training image hashes and a checksum.

    Args:
        extras: Other tensors, such as optimizer state. Their names must contain a slash, as no weight's name does.
        progress: JSON-serializable training progress.
    """
    all_tensors = {**model.state_dict(), **(extras or {}), _TRAINED_CROPS: torch.from_numpy(model.trained_crops)}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in all_tensors.items()}
    spec = msgspec.to_builtins(model.spec) | {"settings": serialize_section("model", model.spec.settings)}
    if model.spec.recovery:
        spec["recovery"] = serialize_section("recovery", model.spec.recovery)
    header = msgspec.json.encode(_ModelHeader(FORMAT_VERSION, spec, progress, _compute_checksum(tensors)))
    with write_atomically(file) as stream:
        stream.write(safetensors.torch.save(tensors, {_METADATA_KEY: header.decode()}))


def read_model(file: Path) -> tuple[Network, dict[str, Tensor], Any]:
    """Read a file from `write_model`. Return the network on the CPU, the extra tensors, and the training progress.

    A finished model has no extra tensors, and its progress is None. Raises `InputError` if `file` is another program's,
    is too new, or fails its checksum.
    """
    header = _read_header(file)
    with _translate_errors(file):
        model = build_network(header.spec)
        tensors = safetensors.torch.load_file(file)
        if header.checksum not in (None, _compute_checksum(tensors)):
            raise RuntimeError("its checksum does not match its tensors")
        if _TRAINED_CROPS in tensors:
            model.trained_crops = tensors.pop(_TRAINED_CROPS).numpy().copy()
        model.load_state_dict({name: tensor for name, tensor in tensors.items() if "/" not in name})
    return model, {name: tensor for name, tensor in tensors.items() if "/" in name}, header.progress


def load_model(run: Path) -> Network:
    """Load a network, in evaluation mode on the CPU, from a training output directory or a safetensors file `run`.

    Raises `InputError` if the model is missing or damaged, or if the directory has only a checkpoint.
    """
    return read_model(_find_model_file(run))[0].eval()


def load_spec(run: Path) -> ModelSpec:
    """Read a saved network's architecture and training data summary, but no weights, from its directory or file."""
    return _read_header(_find_model_file(run)).spec


def is_native_checkpoint(path: Path) -> bool:
    """Return whether `path` is fcformer's output: any directory, or a safetensors file with fcformer's metadata.

    A missing `path` or a corrupt safetensors file raises `InputError`.
    """
    if not path.exists():
        raise InputError(f"There are no weights at {path}. Pass a weights file or a run's directory.")
    return path.is_dir() or (path.suffix.lower() == ".safetensors" and _METADATA_KEY in _read_metadata(path))


def compute_weights_digest(path: Path) -> str:
    """Return the SHA-256, in hex, of the weights file `path`, or of its `model.safetensors` if it is a directory."""
    return compute_file_digest(_find_model_file(path) if is_native_checkpoint(path) else path)


def _compute_checksum(tensors: Mapping[str, Tensor]) -> int:
    """Return the CRC-32 of the CRC-32s of `tensors`, in name order."""
    arrays = (tensors[name].detach().numpy().reshape(-1).data for name in sorted(tensors))
    return zlib.crc32(b"".join(checksum.to_bytes(4) for checksum in map_in_threads(zlib.crc32, arrays)))


def _find_model_file(run: Path) -> Path:
    """Return the `model.safetensors` in the directory `run`, or `run` itself if it is a file.

    It raises `InputError` if there is none, as in a run that has only a checkpoint.
    """
    file = run / MODEL_FILE if run.is_dir() else run
    if file.is_file():
        return file
    if (run / CHECKPOINT_FILE).is_file():
        raise InputError(
            f"{run} is not finished. Finish it with `fcformer train --resume`, or pass {run / CHECKPOINT_FILE} to use "
            "it as it is."
        )
    raise InputError(f"There is no model at {file}. Pass the directory that `fcformer train` wrote, under runs/.")


def _read_header(file: Path) -> _ModelHeader:
    """Decode fcformer's JSON header in `file`. Raise `InputError` if it is absent, damaged or too new."""
    header = _read_metadata(file).get(_METADATA_KEY)
    if header is None:
        raise InputError(f"{file} holds another program's weights. Pass a model that `fcformer train` wrote.")
    with _translate_errors(file):
        return decode_record(header, _ModelHeader, FORMAT_VERSION, file)


def _read_metadata(file: Path) -> dict[str, str]:
    """Return the metadata of the safetensors `file`, or {} if it has none. Raise `InputError` if it is corrupt."""
    with _translate_errors(file), safetensors.safe_open(file, "pt") as archive:
        return archive.metadata() or {}


@contextmanager
def _translate_errors(file: Path) -> Iterator[None]:
    """Convert the errors from reading a corrupt `file` to `InputError`."""
    try:
        yield
    except (safetensors.SafetensorError, msgspec.DecodeError, RuntimeError) as error:
        raise InputError(
            f"{file} is damaged, too new, or not one of our models ({error}). Copy it again, or upgrade fcformer."
        ) from error
