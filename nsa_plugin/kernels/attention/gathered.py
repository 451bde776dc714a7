"""What the launchers of the kernels built on gathered.cuh share."""

from __future__ import annotations

from typing import NamedTuple

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.common import cuda
from nsa_plugin.kernels.layouts import CacheLayout

SPLITS = (1, 2, 4, 8, 16)
THREADS, TILE = 256, 32
_TUNED_SMS = 132


class Plan(NamedTuple):
    heads: int
    """A block attends with so many heads, 8 or 16."""
    splits: int
    """So many blocks share a row's selection. This alone changes the result's bits."""

    def grid(self, rows: int, heads: int) -> tuple[int, int, int]:
        return rows * self.splits, cdiv(heads, self.heads), 1


def head_shares(heads: int) -> tuple[int, ...]:
    """Return the values that `Plan.heads` takes."""
    return (8,) if heads <= 8 else (8, 16)


def check_splits(splits: int | None) -> None:
    if splits not in (None, *SPLITS):
        raise ValueError(f"splits must be one of {SPLITS}, got {splits!r}")


def as_tuned(rows: int, device: torch.device) -> int:
    """Return the rows that load an H100 or H200, where plans are tuned, as these load `device`."""
    return cdiv(rows * _TUNED_SMS, cuda.sms(device))


def fitted(plan: Plan, blocks: list[tuple[cuda.CudaKernel, int]]) -> Plan:
    """Narrow the clusters until the GPU runs them, whichever kernel a batch gets.

    `blocks` has each of those kernels with its shared bytes.
    """
    widest = min(kernel.widest_cluster(THREADS, size) for kernel, size in blocks)
    return plan._replace(splits=min(int(plan.splits), widest))


def shared_bytes(layout: CacheLayout, stages: int) -> int:
    """Return the size of the stages, whose rows are padded to an odd multiple of 16 bytes."""
    return stages * TILE * (layout.row_bytes | 16)


def macros(layout: CacheLayout, stages: int) -> dict[str, int]:
    launch = {"LAUNCH_THREADS": THREADS, "LAUNCH_SHARED_BYTES": shared_bytes(layout, stages)}
    return layout.macros() | launch | {"STAGES": stages, "MAX_SPLITS": max(SPLITS)}
