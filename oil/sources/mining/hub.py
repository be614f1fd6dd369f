"""Loading and preprocessing for transformers models, from the Hugging Face Hub or a local directory."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fcformer_io.cache import get_file_version
from fcformer_io.errors import InputError
from fcformer_io.images import IMAGENET_MEAN, IMAGENET_STD

if TYPE_CHECKING:
    import torch

_MEAN = np.array(IMAGENET_MEAN, np.float32) * 255
_STD = np.array(IMAGENET_STD, np.float32) * 255


def get_model_cache_key(name: str) -> str:
    """Return a string that identifies the model `name`: its Hub name, or a directory's weight file versions."""
    files = sorted(Path(name).glob("*.safetensors")) if Path(name).is_dir() else []
    return "\0".join(map(get_file_version, files)) or name


def load_pretrained(architecture: str, name: str, parameter_name: str, device: "torch.device") -> Any:
    """Load a transformers model in evaluation mode.

    Args:
        architecture: The name of the model's class in transformers.
        name: A Hub name or a local directory.
        parameter_name: The `Mining` field that sets `name`, for error messages.
        device: The device to move the model to.

    Raises:
        InputError: The model cannot be loaded, or lacks tensors of `architecture`.
    """
    import transformers

    # Suppress the progress bar, and the warning that SAM 2's published checkpoint is of a video model.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        load = getattr(transformers, architecture).from_pretrained
        model, loading_info = load(name, use_safetensors=True, output_loading_info=True)
    except Exception as error:  # huggingface_hub, safetensors and transformers raise different exception types
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"Cannot load the model {name}: {reason} Check the name and the network; or run "
            f"`hf download NAME --local-dir DIR` on another computer, and set `{parameter_name}` to DIR."
        ) from error
    if loading_info["missing_keys"]:
        raise InputError(
            f"{name} is not a {architecture}: {len(loading_info['missing_keys'])} tensors are missing. "
            f"Set `{parameter_name}` to a model of that architecture."
        )
    return model.to(device).eval()


def normalize_images(images: np.ndarray, device: "torch.device") -> "torch.Tensor":
    """Convert `images`, RGB uint8 [N, H, W, 3], to float32 [N, 3, H, W] with ImageNet normalization."""
    import torch

    return torch.from_numpy((images - _MEAN) / _STD).to(device).permute(0, 3, 1, 2)
