"""Reading and downloading other programs' weights, without running any code of theirs."""

import argparse
import hashlib
import io
import pickle
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fcformer_io.cache import compute_file_digest
from fcformer_io.errors import InputError
from fcformer_io.logs import logger

KEYPOINT_RCNN_SHA256 = "fc266e953d2b302cdcbb9ae66f71f6b0d4649928bf02dc573961e361e4918926"
MASK_RCNN_V1_SHA256 = "bf2d0c1efbc936eeee2bc95a48e80ebc86b891f61b0106485937fc29f9315fc0"
# torchvision's COCO weights from 2019. The 32-bit prefix in a file's name can be forged, so the full hash is compared.
_TRUSTED_SHA256 = {KEYPOINT_RCNN_SHA256, MASK_RCNN_V1_SHA256}

_CONTAINER_KEYS = ("model", "state_dict", "model_state_dict", "teacher")
_LEGACY_MAGIC_NUMBER = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
# It drops the training state beside the weights, which often has objects that `weights_only` rejects.
_CONVERSION_COMMAND = (
    "python -c \"import sys, torch; c = torch.load(sys.argv[1], 'cpu', weights_only=False); "
    "torch.save(c.get('state_dict', c.get('model', c)), sys.argv[2])\" OLD.pth NEW.pth"
)


class LegacyFormatError(InputError):
    """A checkpoint predates the zip format, and is not one of the trusted published files."""


def read_state_dict(file: Path) -> dict[str, Tensor]:
    """Read the tensors of a safetensors or PyTorch file, without any enclosing checkpoint or DDP's `module.` prefix.

    They are on the CPU, and other values are dropped. Raise `InputError` for a damaged file or one that could run code,
    and `LegacyFormatError` for an untrusted file from before PyTorch 1.6.
    """
    try:
        content = _load_checkpoint(file)
    except LegacyFormatError:
        raise
    except pickle.UnpicklingError as error:
        if "GLOBAL" not in str(error):  # PyTorch's term for a class or function that it will not load
            raise InputError(f"Cannot read the weights in {file}: it is not a PyTorch file. Copy it again.") from error
        raise InputError(
            f"{file} is not a PyTorch file of tensors alone, and loading anything else could run code. "
            "If you trust it, save its state_dict() by itself."
        ) from error
    except Exception as error:  # a damaged file makes PyTorch's readers raise nearly any type
        raise InputError(f"Cannot read the weights in {file}: {error}. Copy the file again.") from error
    for key in _CONTAINER_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    items = content.items() if isinstance(content, Mapping) else ()
    return {str(name).removeprefix("module."): tensor for name, tensor in items if isinstance(tensor, Tensor)}


def download_state_dict(published: Any, name: str, option: str) -> dict[str, Tensor]:
    """Return the state dict of `published`, a member of a torchvision `WeightsEnum`, from torch.hub's cache.

    It is downloaded first if it is absent. A failed download or an unreadable file raises `InputError`.

    Args:
        name: The model's name, for error messages.
        option: The parameter that takes a local file instead, for error messages.
    """
    cached_file = Path(torch.hub.get_dir(), "checkpoints", Path(published.url).name)
    hash_prefix = cached_file.stem.rpartition("-")[2]
    alternative = f"or download {published.url} and pass it with {option}"
    if not cached_file.is_file():
        logger.info(f"Downloading {published.url} to {cached_file}")
        try:
            cached_file.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(published.url, str(cached_file), hash_prefix)
        except Exception as error:  # urllib's, http.client's and torch's errors have no common base class
            raise InputError(f"Cannot get {name}'s weights: {error}. Try again; {alternative}.") from error
    try:
        return read_state_dict(cached_file)
    except InputError as error:
        if compute_file_digest(cached_file).startswith(hash_prefix):
            raise
        raise InputError(
            f"Cannot get {name}'s weights: the SHA-256 of {cached_file} does not start with {hash_prefix}, so it is "
            f"not the published file. Delete it and try again; {alternative}."
        ) from error


def _load_checkpoint(file: Path) -> Any:
    """Deserialize `file` on the CPU. Only a file in `_TRUSTED_SHA256` is unpickled without `weights_only`.

    Any other legacy file that `weights_only` rejects raises `LegacyFormatError`.
    """
    if file.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(file)
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # DINO and torchvision store their arguments
            return torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):
        if not _has_legacy_format(file):
            raise
    content = file.read_bytes()  # read once, so that the bytes that are hashed are those that are unpickled
    if hashlib.sha256(content).hexdigest() in _TRUSTED_SHA256:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
    raise LegacyFormatError(
        f"{file} is in the serialization format of PyTorch before 1.6, which cannot be loaded weights-only. "
        f"If you trust its source, convert it to the zip format, which runs any code in it: {_CONVERSION_COMMAND}"
    )


def _has_legacy_format(file: Path) -> bool:
    """Return whether `file` has one of PyTorch's two formats before zip: a sequence of pickles, or a tar archive."""
    with file.open("rb") as stream:
        header = stream.read(tarfile.BLOCKSIZE)
    if header[257:262] == b"ustar":
        with tarfile.open(file) as archive:
            return "storages" in archive.getnames()
    return _LEGACY_MAGIC_NUMBER in header[:32]
