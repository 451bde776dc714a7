"""Block-sparse attention on Hopper, with each large block read once for all its rows."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.block_sparse.attention_batch import Batch
from nsa_plugin.kernels.block_sparse.attention_inputs import Attending
from nsa_plugin.kernels.common import arguments, cuda

WIDTH, BLOCK_SIZE, MAX_SELECTED, MAX_BINS = 128, 128, 256, 2**24
MAX_PARTS = 2**17
"""A part is a row's attention to one block, for 8 heads. Larger batches take several passes."""
_PART_BYTES, _WEIGHT_BYTES, _RECORD_BYTES = 8 * WIDTH * 2, 8 * 8, 16
_THREADS, _PAIR_THREADS, _MERGE_THREADS, _RESIDENT = 256, 256, 128, 2
_MAX_JOB_OCTETS = 256
_TILE_BYTES = 2 * WIDTH * (2 * BLOCK_SIZE + _THREADS // 2)
_SHARED_BYTES = _TILE_BYTES + _MAX_JOB_OCTETS * _RECORD_BYTES + 1024
"""The next job comes last, and is padded to the alignment of the tiles."""
_FEW_ROWS = 8
"""Up to so many rows of a request, such as its drafts, do better to read their own blocks."""
_LEAST_SORTED_PAIRS, _LEAST_SORTED_INVARIANT_PAIRS = {False: 3584, True: 7168}, 512
"""With fewer pairs of a row and a block, sorting does not pay. The key is whether KV is FP8."""
_ROUND_OCTETS = 16
_JOB_ROUNDS, _LATE_JOB_ROUNDS, _LATE_EIGHTHS = 12, 2, 2
"""The most rounds of a job, and of a late one, and the share of the blocks whose jobs are late."""


class Plan(NamedTuple):
    """A plan changes the time, never the result. A list is one row's blocks for one KV head."""

    pass_lists: int
    job_readers: int = 0
    """A thread block reads a block for at most so many rows. With 0, nothing is sorted."""
    late_job_readers: int = 0
    """The same, for the jobs that are taken last."""


class _Kernels(NamedTuple):
    gather_pairs: cuda.CudaKernel
    count_pairs: cuda.CudaKernel
    place_bins: cuda.CudaKernel
    list_pairs: cuda.CudaKernel
    by_block: cuda.CudaKernel
    merge_blocks: cuda.CudaKernel


_Arguments = arguments.structure(
    batch=Batch,
    counters=arguments.POINTER,
    bins=arguments.POINTER,
    pairs=arguments.POINTER,
    readers=arguments.POINTER,
    jobs=arguments.POINTER,
    weights=arguments.POINTER,
    parts=arguments.POINTER,
    first_list=arguments.INT32,
    lists=arguments.INT32,
    octets=arguments.INT32,
    cache_blocks=arguments.INT32,
    job_readers=arguments.INT32,
    late_job_readers=arguments.INT32,
    late_eighths=arguments.INT32,
)


def _macros(_: Mapping[str, int]) -> dict[str, int]:
    return {
        "WIDTH": WIDTH,
        "BLOCK_SIZE": BLOCK_SIZE,
        "MAX_JOB_OCTETS": _MAX_JOB_OCTETS,
        "RESIDENT": _RESIDENT,
        "LAUNCH_PAIR_THREADS": _PAIR_THREADS,
        "LAUNCH_THREADS": _THREADS,
        "LAUNCH_SHARED_BYTES": _SHARED_BYTES,
        "LAUNCH_MERGE_THREADS": _MERGE_THREADS,
    }


SOURCE = cuda.Source(Path(__file__).with_suffix(".cu"), _Arguments, _macros)


@functools.cache
def load(fp8: bool, device: torch.device) -> _Kernels:
    cubin = cuda.compile_for_hopper(SOURCE, FP8=fp8)
    return _Kernels(
        *(cuda.CudaKernel(cubin, f"{name}_kernel", device) for name in _Kernels._fields)
    )


def choose_plan(inputs: Attending, invariant: bool) -> Plan | None:
    """Return None for other shapes, and for few rows unless their bits must be those of many."""
    (kv_heads, rows, selected), (slots, _, width) = inputs.blocks.shape, inputs.k_cache.shape
    if (width, inputs.block_size) != (WIDTH, BLOCK_SIZE):
        return None
    if not 0 < selected <= MAX_SELECTED or not 0 < slots // BLOCK_SIZE * kv_heads <= MAX_BINS:
        return None
    lists, octets = kv_heads * rows, cdiv(inputs.group, 8)
    pass_lists = cdiv(lists, cdiv(lists, MAX_PARTS // (selected * octets)))
    requests = inputs.seq_lens.shape[0]
    if invariant:
        if rows <= requests or lists * selected < _LEAST_SORTED_INVARIANT_PAIRS:
            return Plan(pass_lists)
    elif kv_heads * (rows - _FEW_ROWS * requests) * selected < _LEAST_SORTED_PAIRS[inputs.is_fp8]:
        return None
    # Each thread block should get several jobs, so that all end at about the same time.
    share = pass_lists * selected * octets // (_RESIDENT * cuda.sms(inputs.q.device))
    rounds = min(max(share // (2 * _ROUND_OCTETS), 1), _JOB_ROUNDS)
    late_rounds = min(cdiv(rounds, 2), _LATE_JOB_ROUNDS)
    return Plan(pass_lists, *(max(n * _ROUND_OCTETS // octets, 1) for n in (rounds, late_rounds)))


def run_plan(plan: Plan, inputs: Attending, batch: ctypes.Structure) -> None:
    (kv_heads, rows, selected), device = inputs.blocks.shape, inputs.q.device
    octets, cache_blocks = cdiv(inputs.group, 8), inputs.k_cache.shape[0] // BLOCK_SIZE
    most_pairs = plan.pass_lists * selected
    sizes = {
        "parts": most_pairs * octets * _PART_BYTES,
        "weights": most_pairs * octets * _WEIGHT_BYTES,
        "pairs": most_pairs * _RECORD_BYTES,
        "readers": most_pairs * _RECORD_BYTES,
        "jobs": most_pairs * _RECORD_BYTES,
        "bins": kv_heads * cache_blocks * _RECORD_BYTES,
        "counters": _RECORD_BYTES,
    }
    scratch = torch.empty(sum(sizes.values()), dtype=torch.uint8, device=device)
    addresses = itertools.accumulate(sizes.values(), initial=scratch.data_ptr())
    packed = _Arguments(
        batch=batch,
        **dict(zip(sizes, addresses, strict=False)),
        octets=octets,
        cache_blocks=cache_blocks,
        job_readers=plan.job_readers,
        late_job_readers=plan.late_job_readers,
        late_eighths=_LATE_EIGHTHS,
    )
    kernels = load(inputs.is_fp8, device)
    preparations = [kernels.gather_pairs]
    if plan.job_readers:
        preparations += [kernels.count_pairs, kernels.place_bins, kernels.list_pairs]
    for first in range(0, kv_heads * rows, plan.pass_lists):
        lists = min(kv_heads * rows - first, plan.pass_lists)
        packed.first_list, packed.lists, pairs = first, lists, lists * selected
        for kernel in preparations:
            kernel.launch((cdiv(pairs, _PAIR_THREADS), 1, 1), _PAIR_THREADS, [packed])
        grid = (min(pairs, _RESIDENT * cuda.sms(device)), 1, 1)
        kernels.by_block.launch(grid, _THREADS, [packed], shared_bytes=_SHARED_BYTES)
        kernels.merge_blocks.launch((lists, octets, 1), _MERGE_THREADS, [packed])
