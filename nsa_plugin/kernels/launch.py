"""Launching a kernel: once, or again and again at the least cost to the host."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = not isinstance(tl.sum, triton.JITFunction)


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **named: Any
) -> Any:
    """Run `kernel` on the current stream of `device`, and return its compiled form."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return kernel[grid](*args, **named)
    if device.type != "cpu" or not INTERPRETED:
        raise ValueError(
            f"the tensors are on device {device}: move them to a CUDA device, or set "
            "TRITON_INTERPRET=1 before Triton is imported to run on the CPU"
        )
    return kernel[grid](*args, **named)


@functools.cache
def programs_per_row(rows: int, device: torch.device, most: int) -> int:
    """Return how many programs may share a row, for about two programs a multiprocessor."""
    is_gpu = device.type == "cuda"
    processors = torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 4
    return max(1, min(most, 2 * processors // max(rows, 1)))


@functools.cache
def chained(device: torch.device) -> dict[str, bool]:
    """Return the launch arguments that let a kernel start while the one before it drains.

    This is Hopper's programmatic dependent launch. The kernel takes `CHAINED` and calls
    `await_previous` before it touches anything that recent kernels write or read.
    """
    usable = (
        device.type == "cuda"
        and not INTERPRETED
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device)[0] >= 9
    )
    return {"CHAINED": True, "launch_pdl": True} if usable else {"CHAINED": False}


@triton.jit
def await_previous(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


class PreparedLaunch:
    """A kernel with its grid and all but its leading arguments fixed.

    Construction launches it once, which compiles it. A call then goes straight to the compiled
    launcher, past Triton's per-call binding and cache look-up, so the kernel must not be
    specialised on anything about the leading arguments.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, int],
        device: torch.device,
        leading: tuple[Any, ...],
        fixed: tuple[Any, ...],
    ) -> None:
        self._kernel, self._grid, self._fixed = kernel, grid, fixed
        compiled = launch(kernel, grid, device, *leading, *fixed)
        if not INTERPRETED:
            self._run = compiled.run
            self._stream = functools.partial(
                triton.runtime.driver.active.get_current_stream, device.index
            )
            self._handles = (compiled.function, compiled.packed_metadata, None, None, None)
            self._addresses = _addresses(fixed)

    def __call__(self, *leading: Any) -> None:
        if INTERPRETED:
            self._kernel[self._grid](*leading, *self._fixed)
        else:
            self._run(*self._grid, 1, self._stream(), *self._handles, *leading, *self._addresses)


def _addresses(value: Any) -> Any:
    """Replace tensors by their addresses, which the launcher takes without asking the driver."""
    if isinstance(value, tuple):
        return tuple(map(_addresses, value))
    return value.data_ptr() if isinstance(value, torch.Tensor) else value
