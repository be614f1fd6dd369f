"""`torch.compile` and CUDA graphs, each with a fallback to eager execution if it fails."""

import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as autograd_config

from fcformer_io.logs import logger
from fcformer_io.torch.devices import is_out_of_memory

STEPS_BEFORE_CAPTURE = 3


class Compiler:
    """Wraps functions in `torch.compile`. After any compilation fails, those not yet compiled run eagerly."""

    def __init__(self) -> None:
        self.has_failed = False
        self._has_started = False

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a wrapper that compiles `function` on its first call, or runs it eagerly if compilation fails.

        Every call must use the same tensor shapes.
        """
        implementation = None

        def run(*arguments: Any) -> Any:
            nonlocal implementation
            if implementation is None:
                implementation, result = self._compile_and_call(function, arguments)
                return result
            return implementation(*arguments)

        return run

    def _compile_and_call(
        self, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> tuple[Callable[..., Any], Any]:
        """Compile `function` and call it on `arguments`. Return the callable for later calls, and the result.

        A failure logs a warning and sets `has_failed`, after which `function` itself is called and returned. An
        out-of-memory error is raised.
        """
        if not self._has_started:
            self._has_started = True
            logger.info("Compiling, which can take a few minutes. Set speed.compile=false to skip it.")
        if not self.has_failed:
            try:
                # By default the backward pass compiles on first use, which is too late to fall back to eager mode.
                with autograd_config.patch(force_non_lazy_backward_lowering=True):
                    compiled = torch.compile(function, dynamic=False)
                    return compiled, compiled(*arguments)
            except Exception as error:  # Triton, the C compiler and the driver raise unrelated exception types
                if is_out_of_memory(error):
                    raise
                self.has_failed = True
                logger.warning(f"torch.compile failed, so steps run eagerly: {_get_first_line(error)}")
        return function, function(*arguments)


class GraphRunner:
    """Runs a step `STEPS_BEFORE_CAPTURE` times as a warm-up, and then replays it as a CUDA graph.

    It holds no reference to the step, which owns it. With a reference cycle, the garbage collector could free the graph
    during another capture.
    """

    def __init__(self) -> None:
        self.has_failed = False
        self._call_count = 0
        self._graph = torch.cuda.CUDAGraph()
        self._stream = torch.cuda.Stream()

    def run(self, step: Callable[[Any], Tensor], batch: Any) -> Tensor:
        """Return `step(batch)`: eagerly during the warm-up or if the capture failed, and otherwise by graph replay.

        `batch` is a named tuple of tensors, with the same shapes in every call. The next replay overwrites the result.
        """
        if self._call_count == 0:
            self._input = batch._make(map(torch.empty_like, batch))
        for static_tensor, tensor in zip(self._input, batch, strict=True):
            static_tensor.copy_(tensor)
        self._call_count += 1
        if self._call_count == STEPS_BEFORE_CAPTURE + 1:
            self._capture(step)
        if self._call_count <= STEPS_BEFORE_CAPTURE or self.has_failed:
            return self._run_without_graph(step)
        self._graph.replay()  # capture only records
        return self._output

    def _run_without_graph(self, step: Callable[[Any], Tensor]) -> Tensor:
        """Return the result of `step` on the stored batch, run eagerly on the CUDA stream that capture uses."""
        # Capture may not use the default stream, and autograd remembers the stream that it first ran on.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*capturable=True.*")
            result = step(self._input)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def _capture(self, step: Callable[[Any], Tensor]) -> None:
        """Record `step` on the stored batch as a CUDA graph. On failure, log a warning and set `has_failed`."""
        gc.collect()  # freeing another graph during the capture would invalidate it
        generators = torch.cuda.default_generators[torch.cuda.current_device() :][:1]
        states = [generator.clone_state() for generator in generators]
        try:
            # A capture that fails restores neither the current stream nor the generator, so both are done here.
            with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(self._graph, stream=self._stream):
                self._output = step(self._input)
        except RuntimeError as error:
            for generator, state in zip(generators, states, strict=True):
                generator.graphsafe_set_state(state)
            self.has_failed = True
            del self._graph
            logger.warning(
                f"The step cannot be captured as a CUDA graph, so it runs without one: {_get_first_line(error)}"
            )


def _get_first_line(error: Exception) -> str:
    """Return the first line of the message of `error`, or its class name if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
