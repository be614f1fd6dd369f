"""Selecting a torch device and precision, and managing its memory and transfers."""

import ctypes
import functools
import gc
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import psutil
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fcformer_io.errors import InputError
from fcformer_io.logs import logger
from fcformer_io.torch.nvidia import explain_unusable_gpu

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_MIN_CONVOLUTION_ROWS = 64
# The parameters of mallopt(3), and the highest mmap threshold that glibc selects by itself.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAX_MMAP_THRESHOLD = 32 * 2**20


def pick_device(requested: str | torch.device | None = None) -> torch.device:
    """Return the `requested` device or, for None, the first usable one of CUDA, MPS and the CPU.

    A CUDA device is usable only if it runs a test kernel. An unusable `requested` device raises `InputError`. For None,
    a warning says why an installed NVIDIA GPU is not used.
    """
    with warnings.catch_warnings(action="ignore"):  # `explain_unusable_gpu` reports the same problem, with a fix
        cuda_devices = [
            f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        ]
    other_devices = ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    name = {"cuda": "cuda:0", "mps:0": "mps", "None": "cuda:0"}.get(str(requested), str(requested))
    if name in other_devices:
        return torch.device(name)
    kernel_error = _run_test_kernel(name) if name in cuda_devices else None
    if name in cuda_devices and not kernel_error:
        return torch.device(name)
    if requested is None:
        _warn_unusable_gpu(kernel_error)
        return torch.device(other_devices[0])
    if kernel_error or (name.startswith("cuda") and not cuda_devices):
        reason = explain_unusable_gpu(kernel_error)
        if reason:
            raise InputError(reason)
    available = ", ".join(cuda_devices + other_devices)
    raise InputError(f"There is no device {str(requested)!r}. Set `device` to one of: {available}.")


def _run_test_kernel(device: str) -> str | None:
    """Run a trivial kernel on `device`, and return the first line of its error, or None on success.

    `torch.cuda.is_available` is true even for a GPU for which this build has no kernels.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


@functools.cache
def _warn_unusable_gpu(kernel_error: str | None) -> None:
    """Log why an installed NVIDIA GPU is not used, once for each `kernel_error`."""
    reason = explain_unusable_gpu(kernel_error)
    if reason:
        logger.warning(reason)


def pick_precision(device: torch.device, requested: str = "auto") -> str:
    """Return the `requested` precision, a key of `DTYPES`, or for "auto" the fastest that `device` has in hardware.

    An unknown name raises `InputError`.
    """
    if requested != "auto":
        if requested not in DTYPES:
            raise InputError(f"Unknown `precision` {requested!r}. Choose from: auto, {', '.join(DTYPES)}.")
        return requested
    if device.type == "cuda":
        with torch.cuda.device(device):
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


class _LinearAsConvolution(TorchFunctionMode):
    """A mode that runs large linear layers as 1 x 1 convolutions.

    PyTorch dispatches float32 matrix products to MKL and convolutions to oneDNN, which is nearly twice as fast on AMD.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.linear or kwargs or args[0].numel() < _MIN_CONVOLUTION_ROWS * args[0].shape[-1]:
            return function(*args, **(kwargs or {}))
        rows, weight, *bias = args
        pixels = rows.reshape(1, -1, 1, rows.shape[-1]).permute(0, 3, 1, 2)
        product = functional.conv2d(pixels, weight[:, :, None, None], *bias)
        return product.permute(0, 2, 3, 1).reshape(*rows.shape[:-1], -1)


@contextmanager
def use_inference_mode(device: torch.device, precision: str) -> Iterator[None]:
    """Run the block in inference mode on `device`, with autocast to `precision`, a key of `DTYPES`.

    For "fp32" on a CPU with AVX-512, large linear layers run as 1 x 1 convolutions.
    """
    has_avx512 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    linear_override = _LinearAsConvolution() if has_avx512 and precision == "fp32" else nullcontext()
    with torch.inference_mode(), use_mixed_precision(device, precision), linear_override:
        yield


@contextmanager
def use_mixed_precision(device: torch.device, precision: str) -> Iterator[None]:
    """Run the block with autocast on `device` to `precision`, "bf16" or "fp16". "fp32" changes nothing."""
    if precision == "fp32":
        yield
        return
    # Autocast's weight cache is incompatible with CUDA graph capture.
    with torch.autocast(device.type, DTYPES[precision], cache_enabled=False):
        yield


def describe_device(device: torch.device) -> str:
    """Return the name of `device` for messages, such as "the CPU (8 threads)"."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} ({device})"
    threads = torch.get_num_threads()
    return "Apple's GPU (mps)" if device.type == "mps" else f"the CPU ({threads} thread{'s' * (threads > 1)})"


def get_free_memory(device: torch.device) -> int:
    """Return the number of bytes that this process can still allocate on `device`, including its unused CUDA cache."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available


@contextmanager
def explain_out_of_memory(device: torch.device, hint: str) -> Iterator[None]:
    """Convert an out-of-memory error in the block to an `InputError` that names `device` and ends with `hint`."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"Out of memory on {describe_device(device)}. {hint}") from error


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is an allocation failure, from its message: only CUDA has an exception class for it."""
    return "out of memory" in str(error) or "can't allocate memory" in str(error)


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy the CPU `tensor` to `device`. For CUDA it uses pinned memory, so the host does not wait for queued work."""
    is_cuda = device.type == "cuda"
    return (tensor.pin_memory() if is_cuda else tensor).to(device, non_blocking=is_cuda)


def synchronize(device: torch.device) -> None:
    """Wait until all the work that is queued on `device` has finished."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextmanager
def keep_freed_memory() -> Iterator[None]:
    """Keep freed host memory in this process for the duration of the block, if its C library is glibc.

    By default, glibc returns a step's activations to the kernel, and the next step faults every page in again.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_MMAP_THRESHOLD)  # what glibc pairs with that mmap threshold
        libc.malloc_trim(0)


def release_memory() -> None:
    """Reset the `torch.compile` caches, collect garbage and empty the CUDA cache, to free deleted models' tensors."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
