"""Argument checks. They read only shapes and types, and name the argument in a ValueError."""

from __future__ import annotations

from collections.abc import Sequence

import torch

INT32 = (torch.int32,)
INDEX = (torch.int32, torch.int64)
FLOAT = (torch.float32, torch.bfloat16, torch.float16)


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
    if tensor.ndim != len(shape) or any(
        size not in (None, actual) for size, actual in zip(shape, tensor.shape, strict=True)
    ):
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


def check_writable(name: str, rows: torch.Tensor) -> None:
    """Refuse a 2-D output whose rows share memory, such as an expanded tensor."""
    if rows.shape[0] > 1 and rows.stride(0) < rows.shape[1]:
        raise ValueError(f"{name} has overlapping rows: strides {rows.stride()}")
