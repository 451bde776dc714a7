"""Block-sparse attention on Hopper, with neighbouring rows sharing the union of their blocks."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.block_sparse.attention_batch import Batch
from nsa_plugin.kernels.block_sparse.attention_inputs import Attending
from nsa_plugin.kernels.common import arguments, cuda

MAX_UNION, MAX_CONTEXT_BLOCKS = 6144, 2**18
"""A tile whose rows select, or see, more blocks is left to the kernel that goes by row."""
_QUERIES, _TOKENS, _THREADS, _LIST_THREADS = 128, 64, 256, 512
_MAX_TILE_ROWS = 32
_LISTED_WORDS = 4
_LIST_SHARED_BYTES = 6 * MAX_CONTEXT_BLOCKS // 32 + 4 * MAX_UNION + 8 * _LIST_THREADS // 32
_COST_IN_READS = {True: 6.0, False: 3.0}
"""A block of a union takes as long as so many rows' own reads of it, with FP8 KV and without."""


class Plan(NamedTuple):
    tile_rows: int
    least_sharing: float
    """A tile's union is listed if the blocks there have so many rows, on average."""


class Unions(NamedTuple):
    served: torch.Tensor
    """[kv_heads, tiles]. The tiles that have 0 here are still to be done."""
    tile_rows: int


_Arguments = arguments.structure(
    batch=Batch,
    lists=arguments.POINTER,
    sizes=arguments.POINTER,
    served=arguments.POINTER,
    tile_rows=arguments.INT32,
    capacity=arguments.INT32,
    sms=arguments.INT32,
    cost_in_reads=arguments.FLOAT,
    least_sharing=arguments.FLOAT,
)


def _shared_bytes(width: int) -> int:
    """The masks follow the tiles, and are padded to their alignment."""
    return 2 * width * (_QUERIES + 4 * _TOKENS) + 1024


def _macros(variant: Mapping[str, int]) -> dict[str, int]:
    return {
        "QUERIES": _QUERIES,
        "TOKENS": _TOKENS,
        "MAX_UNION": MAX_UNION,
        "BITMAP_WORDS": MAX_CONTEXT_BLOCKS // 32,
        "LAUNCH_LIST_THREADS": _LIST_THREADS,
        "LAUNCH_LIST_SHARED_BYTES": _LIST_SHARED_BYTES,
        "LAUNCH_THREADS": _THREADS,
        "LAUNCH_SHARED_BYTES": _shared_bytes(variant["WIDTH"]),
    }


SOURCE = cuda.Source(Path(__file__).with_suffix(".cu"), _Arguments, _macros)


@functools.cache
def load(width: int, fp8: bool, device: torch.device) -> list[cuda.CudaKernel]:
    cubin = cuda.compile_for_hopper(SOURCE, WIDTH=width, FP8=fp8)
    return [
        cuda.CudaKernel(cubin, name, device) for name in ("list_union_kernel", "by_union_kernel")
    ]


def choose_plan(inputs: Attending) -> Plan | None:
    """Return None where not even rows that mostly select alike would gain."""
    kv_heads, rows, selected = inputs.blocks.shape
    tile_rows = min(_QUERIES // inputs.group, _MAX_TILE_ROWS)
    if not tile_rows or not selected or rows < tile_rows * inputs.seq_lens.shape[0]:
        return None
    # A tile has one SM, so with few tiles the others idle, which single rows would not let them.
    tiles, sms = kv_heads * cdiv(rows, tile_rows), cuda.sms(inputs.q.device)
    least_sharing = _COST_IN_READS[inputs.is_fp8] * max(sms / tiles, 1)
    return Plan(tile_rows, least_sharing) if 1.5 * least_sharing < tile_rows else None


def run_plan(plan: Plan, inputs: Attending, batch: ctypes.Structure) -> Unions:
    (kv_heads, rows, selected), width = inputs.blocks.shape, inputs.q.shape[2]
    tiles = cdiv(rows, plan.tile_rows)
    capacity = min(int(plan.tile_rows * selected / plan.least_sharing), MAX_UNION)
    lists = inputs.blocks.new_empty(kv_heads, tiles, capacity, _LISTED_WORDS)
    sizes, served = lists.new_empty(kv_heads, tiles, 2), lists.new_empty(kv_heads, tiles)
    packed = _Arguments(
        batch=batch,
        lists=lists.data_ptr(),
        sizes=sizes.data_ptr(),
        served=served.data_ptr(),
        tile_rows=plan.tile_rows,
        capacity=capacity,
        sms=cuda.sms(inputs.q.device),
        cost_in_reads=_COST_IN_READS[inputs.is_fp8],
        least_sharing=plan.least_sharing,
    )
    list_union, attend = load(width, inputs.is_fp8, inputs.q.device)
    grid = (tiles, kv_heads, 1)
    list_union.launch(grid, _LIST_THREADS, [packed], shared_bytes=_LIST_SHARED_BYTES)
    attend.launch(grid, _THREADS, [packed], shared_bytes=_shared_bytes(width))
    return Unions(served, plan.tile_rows)
