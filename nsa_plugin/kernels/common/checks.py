"""Argument checks. They read only shapes and types, and name the argument in a ValueError."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch.autograd.graph import increment_version

INT32 = (torch.int32,)
INDEX = (torch.int32, torch.int64)
BF16 = (torch.bfloat16,)
FLOAT = (torch.float32, torch.bfloat16, torch.float16)
_NUMBER = (int, float)


def check_int(name: str, value: object, least: int, most: int = 2**31 - 1) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise ValueError(f"{name} must be an integer from {least} to {most}, got {value!r}")


def check_tensor(
    name: str,
    tensor: object,
    shape: Sequence[int | None],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
    *,
    strided: bool = False,
) -> None:
    """Check a tensor against `shape`, where None is any size.

    It must be contiguous, or with `strided` have a contiguous last axis.
    """
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if not _fits(tensor.shape, shape):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], got {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")
    if not tensor.is_contiguous() and not (
        strided and (tensor.stride(-1) == 1 or tensor.shape[-1] == 1)
    ):
        where = " along its last axis" if strided else ""
        raise ValueError(f"{name} must be contiguous{where}, got strides {tensor.stride()}")


def _fits(actual: torch.Size, wanted: Sequence[int | None]) -> bool:
    """A plain loop, since a generator would double the cost of the check."""
    if len(actual) != len(wanted):
        return False
    for axis, size in enumerate(wanted):  # noqa: SIM110
        if size is not None and size != actual[axis]:
            return False
    return True


def check_scale(name: str, value: object) -> None:
    if not isinstance(value, _NUMBER) or not 1e-20 <= value <= 1e6:
        raise ValueError(f"{name} must be a number from 1e-20 to 1e6, got {value!r}")


def check_aligned(name: str, tensor: torch.Tensor, boundary: int) -> None:
    """Every run along the last axis must start at a multiple of `boundary` bytes."""
    step, itemsize, strides = tensor.data_ptr(), tensor.itemsize, tensor.stride()[:-1]
    if step % boundary == 0 and math.gcd(*strides) * itemsize % boundary == 0:
        return
    # The stride of an axis of one is never used, so it need not be aligned.
    for size, stride in zip(tensor.shape, strides, strict=False):
        if size > 1:
            step = math.gcd(step, stride * itemsize)
    if step % boundary and tensor.numel():
        raise ValueError(
            f"{name} must have rows aligned to {boundary} bytes, got strides {tensor.stride()} "
            f"and storage offset {tensor.storage_offset()}"
        )


def claim_output(name: str, output: torch.Tensor, **inputs: torch.Tensor | None) -> None:
    """Check that an op may overwrite `output`, and tell autograd that it will."""
    claim_outputs({name: output}, inputs)


def claim_outputs(
    outputs: Mapping[str, torch.Tensor], inputs: Mapping[str, torch.Tensor | None]
) -> None:
    """`claim_output` for several, which must also be apart from each other."""
    storages = [t.untyped_storage().data_ptr() for t in inputs.values() if t is not None]
    for name, output in outputs.items():
        if not output.is_contiguous():
            _check_distinct_rows(name, output)
        storage = output.untyped_storage().data_ptr()
        if storage in storages:
            others = {other: tensor for other, tensor in outputs.items() if other != name}
            check_apart(name, output, **inputs, **others)
        storages.append(storage)
    increment_version(outputs.values())


def _check_distinct_rows(name: str, rows: torch.Tensor) -> None:
    """Refuse an output whose rows share memory, such as an expanded tensor."""
    reach = 1
    for stride, size in sorted(zip(rows.stride(), rows.shape, strict=True)):
        if size > 1 and stride < reach:
            raise ValueError(f"{name} has overlapping rows: strides {rows.stride()}")
        reach += (size - 1) * stride


def check_apart(name: str, output: torch.Tensor, **inputs: torch.Tensor | None) -> None:
    """Refuse an output that lies within an input's stretch of memory, even between its rows."""
    storage = output.untyped_storage().data_ptr()
    for other, tensor in inputs.items():
        if tensor is not None and tensor.untyped_storage().data_ptr() == storage:
            own, theirs = _stretch(output), _stretch(tensor)
            if max(own.start, theirs.start) < min(own.stop, theirs.stop):
                raise ValueError(f"{name} shares memory with {other}")


def is_same_view(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and one.is_set_to(other)


def _stretch(tensor: torch.Tensor) -> range:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.itemsize if tensor.numel() else 0
    return range(tensor.data_ptr(), tensor.data_ptr() + size)
