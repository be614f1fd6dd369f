"""Diagnosing why PyTorch cannot use an NVIDIA GPU, and which PyTorch build can."""

import os
import shutil
import subprocess
from typing import NamedTuple

import torch

_MIN_DRIVER_VERSION = {12: 525, 13: 580}  # by CUDA major version
# The minimum compute capability of each GPU architecture.
_MAXWELL = 5.0
_TURING = 7.5
_BLACKWELL = 10.0
_INSTALL_COMMAND = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{}"


class GpuInfo(NamedTuple):
    """The properties of an NVIDIA GPU that `nvidia-smi` reports."""

    name: str
    driver: int
    """The driver's major version."""
    capability: float
    """The compute capability, such as 8.9."""


def explain_unusable_gpu(kernel_error: str | None = None) -> str | None:
    """Return a message that says why PyTorch cannot use the GPU, and how to fix it.

    Returns None if there is no GPU, or if CUDA_VISIBLE_DEVICES disables it.

    Args:
        kernel_error: The error message of a failed test kernel, if one was run.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (kernel_error or shutil.which("nvidia-smi")):
        return None
    if kernel_error and "out of memory" in kernel_error:
        return "The NVIDIA GPU has no free memory. Stop other programs that use it, or choose another `device`."
    gpu = _detect_first_gpu()
    if gpu is None:
        return f"PyTorch cannot use the GPU: {kernel_error}. Check that `nvidia-smi` works." if kernel_error else None
    cuda = int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None
    if cuda is None:
        reason = "this PyTorch was built without CUDA"
    elif gpu.driver < _MIN_DRIVER_VERSION.get(cuda, 0):
        reason = f"this PyTorch needs driver {_MIN_DRIVER_VERSION[cuda]}, and the driver is {gpu.driver}"
    elif (cuda >= 13 and gpu.capability < _TURING) or (kernel_error and "no kernel image" in kernel_error):
        reason = f"this PyTorch has no kernels for its compute capability, {gpu.capability}"
    else:
        reason = kernel_error if kernel_error else "PyTorch does not see it"
        return f"The {gpu.name} is not used: {reason}. Check CUDA_VISIBLE_DEVICES and the driver."
    return f"The {gpu.name} is not used: {reason}. {_suggest_installation(gpu)}"


def _suggest_installation(gpu: GpuInfo) -> str:
    """Return instructions for installing a driver and a PyTorch build that support `gpu`."""
    if gpu.capability < _MAXWELL:
        return "No supported PyTorch version runs on this GPU architecture."
    uses_cuda_13 = gpu.capability >= _BLACKWELL or (gpu.capability >= _TURING and gpu.driver >= _MIN_DRIVER_VERSION[13])
    cuda = 13 if uses_cuda_13 else 12
    build = "cu130" if uses_cuda_13 else "cu126"
    if gpu.driver < _MIN_DRIVER_VERSION[cuda]:
        return (
            f"Install NVIDIA's driver {_MIN_DRIVER_VERSION[cuda]} or later, and run: {_INSTALL_COMMAND.format(build)}"
        )
    return f"Run: {_INSTALL_COMMAND.format(build)}"


def _detect_first_gpu() -> GpuInfo | None:
    """Query the first GPU with `nvidia-smi`. Return None if that fails."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        output = subprocess.run(query, capture_output=True, text=True, check=True, timeout=10).stdout
        name, driver, capability = output.splitlines()[0].rsplit(",", 2)
        return GpuInfo(name.strip(), int(driver.partition(".")[0]), float(capability))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None
