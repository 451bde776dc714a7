"""Launching block selection on Hopper: one kernel scores the blocks, and one finds the best."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.block_sparse.selection_inputs import CHANNELS, POOLED_HEADS, Selecting
from nsa_plugin.kernels.common import arguments, cuda

_TILE_KEYS, _RUN = 128, 16
_QUAD_RUNS, _THREAD_BIN_BYTES = 8, 16
_SM_WARPS, _QUICKEST_WARPS = 32, 16
"""An SM holds so many searching warps. More than so many on one query lose time at barriers."""
_BARRIER_BYTES = 256
_LAYOUT = {"RUN": _RUN, "TILE_KEYS": _TILE_KEYS}


class Plan(NamedTuple):
    """A variant of the kernels."""

    pooled: bool
    few_rows: bool
    """Memory sets the pace then, and otherwise the tensor cores do. It never changes the result."""
    fp8_keys: bool

    @property
    def warpgroups(self) -> int:
        """An SM has two that multiply, so with few rows it runs two thread blocks."""
        return 1 if self.few_rows else 2

    @property
    def parts(self) -> int:
        """A warpgroup holds 64 query heads in each."""
        return 1 if self.few_rows and not self.pooled else 2

    @property
    def group_queries(self) -> int:
        """So many selections share the reading of their keys."""
        return self.warpgroups * self.parts * 64 // (POOLED_HEADS if self.pooled else 1)

    @property
    def wide_stages(self) -> int:
        """There is room for so many tiles of keys that have been widened."""
        return self.warpgroups + 1 if self.fp8_keys and not self.pooled else 0

    @property
    def stages(self) -> int:
        """There is room for so many tiles of keys as the cache has them."""
        if self.fp8_keys:
            return 3 if self.few_rows and self.wide_stages else 6
        return 3 if self.few_rows else 4

    @property
    def shared_bytes(self) -> int:
        fp8_tiles = self.stages * (1 if self.fp8_keys else 2) + 2 * self.wide_stages
        return fp8_tiles * _TILE_KEYS * CHANNELS + _BARRIER_BYTES

    def search_variant(self) -> dict[str, int]:
        return {"POOLED": self.pooled, "FEW_ROWS": self.few_rows}

    def scores_variant(self) -> dict[str, int]:
        return self.search_variant() | {"FP8_KEYS": self.fp8_keys}


PLANS = tuple(Plan(*choices) for choices in itertools.product((False, True), repeat=3))

_Integers = arguments.structure(
    "Integers", words=arguments.POINTER, word_stride=arguments.INT64, is_wide=arguments.INT32
)
_Divisor = arguments.structure(
    "Divisor", value=arguments.INT32, multiplier=arguments.INT32, shift=arguments.INT32
)
_Arguments = arguments.structure(
    **dict.fromkeys(("q", "page_table", "scores", "out"), arguments.POINTER),
    **dict.fromkeys(("cu_rows", "seq_lens", "positions", "table_rows"), _Integers),
    q_row_bytes=arguments.INT64,
    q_head_bytes=arguments.INT64,
    table_row_stride=arguments.INT64,
    out_head_stride=arguments.INT64,
    out_row_stride=arguments.INT64,
    request_rows=_Divisor,
    request_groups=_Divisor,
    row_queries=_Divisor,
    group_rows=_Divisor,
    scoring_blocks=_Divisor,
    searching_quads=_Divisor,
    block_size=_Divisor,
    page_keys=_Divisor,
    tile_copies=_Divisor,
    first_row=arguments.INT32,
    end_row=arguments.INT32,
    rows=arguments.INT32,
    requests=arguments.INT32,
    table_count=arguments.INT32,
    table_tokens=arguments.INT32,
    token_table=arguments.INT32,
    page_size=arguments.INT32,
    cache_keys=arguments.INT32,
    k=arguments.INT32,
    first_blocks=arguments.INT32,
    last_blocks=arguments.INT32,
    unforced=arguments.INT32,
    query_words=arguments.INT32,
    maxima_offset=arguments.INT32,
)
_NO_INTEGERS = _Integers()


def _scores_macros(variant: Mapping[str, int]) -> dict[str, int]:
    plan = Plan._make(variant[name.upper()] for name in Plan._fields)
    return _LAYOUT | {
        "WARPGROUPS": plan.warpgroups,
        "PARTS": plan.parts,
        "STAGES": plan.stages,
        "WIDE_STAGES": plan.wide_stages,
        "LAUNCH_SHARED_BYTES": plan.shared_bytes,
    }


def _best_macros(variant: Mapping[str, int]) -> dict[str, int]:
    return _LAYOUT | {"QUAD_RUNS": _QUAD_RUNS, "LAUNCH_THREAD_BYTES": _THREAD_BIN_BYTES}


SCORES_SOURCE = cuda.Source(
    Path(__file__).with_name("selection_scores.cu"), _Arguments, _scores_macros
)
BEST_SOURCE = cuda.Source(Path(__file__).with_name("selection_best.cu"), _Arguments, _best_macros)


@functools.cache
def _load(plan: Plan, device: torch.device) -> tuple[cuda.CudaKernel, cuda.CudaKernel]:
    scorer = cuda.compile_for_hopper(SCORES_SOURCE, **plan.scores_variant())
    search = cuda.compile_for_hopper(BEST_SOURCE, **plan.search_variant())
    return (
        cuda.CudaKernel(scorer, "block_scores_kernel", device),
        cuda.CudaKernel(search, "best_blocks_kernel", device),
    )


def choose_plan(inputs: Selecting) -> Plan:
    plan = Plan(inputs.pooled, few_rows=True, fp8_keys=inputs.keys.itemsize == 1)
    request_queries = inputs.q.shape[0] // inputs.seq_lens.shape[0] * inputs.selections
    is_regular = inputs.cu_rows is None and inputs.positions is None
    if is_regular and request_queries <= plan.group_queries:
        return plan
    return plan._replace(few_rows=False)


def search_threads(inputs: Selecting, queries: int) -> int:
    """Return enough threads to hold any search. Few queries get more, and so finish sooner."""
    runs = cdiv(inputs.table_blocks, _RUN)
    if inputs.pooled and runs > inputs.k:
        runs = max(inputs.k, cdiv(runs, _RUN))
    spare_warps = _SM_WARPS * cuda.sms(inputs.q.device) // queries
    quickest = min(cdiv(inputs.table_blocks, 32), spare_warps, _QUICKEST_WARPS)
    return 32 * max(cdiv(runs, 8 * _QUAD_RUNS), quickest)


def _integers(tensor: torch.Tensor | None) -> ctypes.Structure:
    if tensor is None:
        return _NO_INTEGERS
    words = tensor.itemsize // 4
    return _Integers(tensor.data_ptr(), tensor.stride(0) * words, words == 2)


@functools.lru_cache(maxsize=4096)
def _divisor(value: int) -> ctypes.Structure:
    """Multiplying by so many bits of the reciprocal, rounded up, is exact below 2^31."""
    shift = 31 + (value - 1).bit_length()
    return _Divisor(value, cdiv(1 << shift, value), shift)


def select(inputs: Selecting, out: torch.Tensor) -> None:
    """Launch both kernels for each slice of rows, on arguments that have been checked."""
    q, keys, table, device = inputs.q, inputs.keys, inputs.page_table, out.device
    rows, requests, row_queries = q.shape[0], inputs.seq_lens.shape[0], inputs.selections
    plan = choose_plan(inputs)
    if inputs.pooled:  # both the scores and their maxima fill whole lines of the L2 cache
        width = cdiv(inputs.table_blocks, 32 * _RUN) * 32 * _RUN
        query_words, table_tiles = width + width // _RUN, width // _TILE_KEYS
    else:
        width = query_words = table_tiles = cdiv(inputs.table_blocks, _RUN) * _RUN
    slice_rows = inputs.slice_rows(4 * row_queries * query_words)
    scores = out.new_empty(slice_rows * row_queries * query_words)
    page_keys = inputs.page_size // inputs.key_tokens
    copy_keys = math.gcd(page_keys, _TILE_KEYS)
    tile_map = cuda.tile_map(keys.view(torch.bfloat16) if plan.fp8_keys else keys, copy_keys)
    request_rows, group_rows = cdiv(rows, requests), plan.group_queries // row_queries
    most_tiles = (slice_rows // group_rows + requests) * table_tiles
    grid = (min(most_tiles, 2 // plan.warpgroups * cuda.sms(device)), 1, 1)
    threads = search_threads(inputs, slice_rows * row_queries)
    packed = _Arguments(
        q=q.data_ptr(),
        page_table=table.data_ptr(),
        scores=scores.data_ptr(),
        out=out.data_ptr(),
        cu_rows=_integers(inputs.cu_rows),
        seq_lens=_integers(inputs.seq_lens),
        positions=_integers(inputs.positions),
        table_rows=_integers(inputs.table_rows),
        q_row_bytes=q.stride(0) * q.itemsize,
        q_head_bytes=q.stride(1) * q.itemsize,
        table_row_stride=table.stride(0),
        out_head_stride=out.stride(0),
        out_row_stride=out.stride(1),
        request_rows=_divisor(request_rows),
        request_groups=_divisor(cdiv(request_rows, group_rows)),
        row_queries=_divisor(row_queries),
        group_rows=_divisor(group_rows),
        scoring_blocks=_divisor(grid[0]),
        searching_quads=_divisor(threads // 4),
        block_size=_divisor(inputs.block_size),
        page_keys=_divisor(page_keys),
        tile_copies=_divisor(_TILE_KEYS // copy_keys),
        rows=rows,
        requests=requests,
        table_count=table.shape[0],
        table_tokens=inputs.table_tokens,
        token_table=inputs.token_table,
        page_size=inputs.page_size,
        cache_keys=keys.shape[0],
        k=inputs.k,
        first_blocks=inputs.first_blocks,
        last_blocks=inputs.last_blocks,
        unforced=inputs.k - inputs.first_blocks - inputs.last_blocks,
        query_words=query_words,
        maxima_offset=width,
    )
    scorer, search = _load(plan, device)
    for first, end in inputs.slices(slice_rows):
        packed.first_row, packed.end_row = first, end
        scorer.launch(
            grid, 128 * (1 + plan.warpgroups), [packed, tile_map], shared_bytes=plan.shared_bytes
        )
        search.launch(
            ((end - first) * row_queries, 1, 1),
            threads,
            [packed],
            shared_bytes=threads * _THREAD_BIN_BYTES + 8 * inputs.k,
        )
