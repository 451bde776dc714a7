"""Launching a kernel: once, or again and again at the least cost to the host."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = not isinstance(tl.sum, triton.JITFunction)


def _keep_splats_boolean() -> None:
    """The interpreter splats a scalar comparison as integers, which 3.9 then refuses as a mask."""
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    splat = interpreter_builder.create_splat
    interpreter_builder.create_splat = lambda shape, value: splat(
        shape, TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value
    )


if INTERPRETED:
    _keep_splats_boolean()


_interpreter_turn = threading.Lock()
"""The interpreter keeps its state in globals."""
_STAY = contextlib.nullcontext()


def on_device(device: torch.device) -> contextlib.AbstractContextManager:
    """Make a GPU the current one, at little cost where it already is."""
    is_current = device.type != "cuda" or device.index == torch.cuda.current_device()
    return _STAY if is_current else torch.cuda.device(device)


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether work on `tensor` would now go into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **named: Any
) -> Any:
    """Run `kernel` on the current stream of `device`, and return its compiled form."""
    if device.type == "cuda" and not INTERPRETED:
        with on_device(device):
            compiled = kernel[grid](*args, **named)
        _trust_constants(kernel)
        return compiled
    if device.type not in ("cpu", "cuda") or not INTERPRETED:
        raise ValueError(
            f"the tensors are on device {device}: move them to a CUDA device, or set "
            "TRITON_INTERPRET=1 before Triton is imported to run on the CPU"
        )
    with _interpreter_turn:
        return kernel[grid](*args, **named)


def _trust_constants(kernel: Any) -> None:
    """Stop Triton from comparing, at every launch, each global that a compiled kernel reads.

    Ours never change, and the comparisons can cost the host as much as the rest of the launch.
    """
    if not torch.compiler.is_compiling():
        kernel.used_global_vals = {}


@functools.cache
def programs_per_row(rows: int, device: torch.device, most: int, per_sm: int = 2) -> int:
    """Return how many programs may share a row, if each SM runs at most `per_sm`."""
    is_gpu = device.type == "cuda"
    sms = torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 4
    return max(1, min(most, per_sm * sms // max(rows, 1)))


@functools.cache
def pdl_options(device: torch.device) -> dict[str, bool]:
    """Return the launch arguments that let a kernel start while the one before it drains.

    This is Hopper's programmatic dependent launch (PDL). The kernel takes `PDL` and calls
    `await_previous` before it touches anything that recent kernels write or read.
    """
    usable = (
        device.type == "cuda"
        and not INTERPRETED
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device)[0] >= 9
    )
    return {"PDL": True, "launch_pdl": True} if usable else {"PDL": False}


@triton.jit
def await_previous(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


class PreparedLaunch:
    """A kernel with all but its leading arguments fixed.

    Construction launches it once, which compiles it. `self.run(programs, *leading)` then goes
    straight to the compiled launcher, past Triton's binding and cache look-up, so later leading
    arguments must suit the same binary. Tensors may be passed as `address(tensor)`, which spares
    the launcher a question to the driver.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, int],
        device: torch.device,
        leading: tuple[Any, ...],
        fixed: tuple[Any, ...],
        **options: Any,
    ) -> None:
        compiled = launch(kernel, grid, device, *leading, *fixed, **options)
        self.programs, layers = grid
        self._keep_alive = (compiled, fixed)  # a compiled kernel unloads its code when it goes
        self.run: Callable[..., None]
        if INTERPRETED:
            self.run = lambda programs, *leading: launch(
                kernel, (programs, layers), device, *leading, *fixed
            )
            return
        if compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size:
            raise ValueError(
                f"{compiled.name} needs scratch memory, which this launch never passes"
            )
        start, function, rest = compiled.run, compiled.function, _addresses(fixed)
        stream, index = triton.runtime.driver.active.get_current_stream, device.index
        handles: tuple[Any, ...] = (compiled.packed_metadata, None, None, None)
        # `start` wraps a C function to provide scratch memory, which we never use. That costs 2 to
        # 4 µs a call, so where the function's arguments are known, we call it directly.
        if triton.__version__.startswith("3.8."):
            flags = (start.launch_cooperative_grid, start.launch_pdl)
            handles = (*flags, *handles, None, None, start.arg_annotations, start.kernel_signature)
            start = start.launch
            self.run = lambda programs, *leading: start(
                programs, layers, 1, stream(index), function, *handles, leading + rest
            )
            return
        if triton.__version__.startswith("3.6."):
            flags = (start.launch_cooperative_grid, start.launch_pdl)
            start, handles = start.launch, (*flags, None, None, *handles)
        self.run = lambda programs, *leading: start(
            programs, layers, 1, stream(index), function, *handles, *leading, *rest
        )


address: Callable[[torch.Tensor], Any] = (
    (lambda tensor: tensor) if INTERPRETED else torch.Tensor.data_ptr
)


def _addresses(value: Any) -> Any:
    """Replace tensors by their addresses, which the launcher takes without asking the driver."""
    if isinstance(value, tuple):
        return tuple(map(_addresses, value))
    return value.data_ptr() if isinstance(value, torch.Tensor) else value
