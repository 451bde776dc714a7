"""How long a collective takes between GPUs, from published measurements. We timed no link."""

from __future__ import annotations

import bisect
from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    """Each collective's time at a few sizes, with straight lines in between.

    Below the first size a collective takes that size's time, which is nearly all latency. Past the
    last one it keeps the bandwidth of the last interval.
    """

    name: str
    ranks: int
    source: str
    mebibytes: tuple[float, ...]
    all_gather_microseconds: tuple[float, ...]
    all_to_all_microseconds: tuple[float, ...]
    all_reduce_microseconds: tuple[float, ...]

    def all_gather_seconds(self, nbytes: float) -> float:
        """`nbytes` is the size of the whole gathered tensor."""
        return self._seconds(self.all_gather_microseconds, nbytes)

    def all_to_all_seconds(self, nbytes: float) -> float:
        """`nbytes` is all that one rank sends, its own share included."""
        return self._seconds(self.all_to_all_microseconds, nbytes)

    def all_reduce_seconds(self, nbytes: float) -> float:
        """`nbytes` is the size of one rank's tensor, of 16-bit values."""
        return self._seconds(self.all_reduce_microseconds, nbytes)

    def _seconds(self, microseconds: tuple[float, ...], nbytes: float) -> float:
        sizes = self.mebibytes
        size = max(nbytes / 2**20, sizes[0])
        above = min(bisect.bisect_right(sizes, size), len(sizes) - 1)
        below = above - 1
        slope = (microseconds[above] - microseconds[below]) / (sizes[above] - sizes[below])
        return (microseconds[below] + slope * (size - sizes[below])) / 1e6


NVLINK = Link(
    name="NVLink between 8 H200",
    ranks=8,
    source="nccl-tests with NCCL 2.29.2, as published in github.com/ai-dynamo/aiconfigurator",
    mebibytes=(0.25, 1, 4, 8, 16, 32, 64, 128, 256),
    all_gather_microseconds=(15, 17, 37, 43, 67, 123, 206, 380, 726),
    all_to_all_microseconds=(14, 16, 27, 40, 73, 124, 219, 404, 771),
    all_reduce_microseconds=(21, 26, 51, 78, 122, 197, 320, 565, 1053),
)
"""The source's folder is h200_sxm/comm/nccl. Its all-gathers of 4 MiB range from 33 to 41 µs."""
