"""Build every backend's replay metadata from the raw batch, in one launch.

Programs take roles: lengths and offsets, the top-k plan, the indexer schedule, and then the
tables. Each works from the inputs alone, so none waits for another.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.common.checks import check_int
from nsa_plugin.kernels.common.launch import PreparedLaunch, address, launch, programs_per_row
from nsa_plugin.kernels.metadata.checks import check_batch, check_metadata, check_outputs_apart
from nsa_plugin.kernels.metadata.rows import (
    Batch,
    cache_length,
    load_index,
    pick,
    row_count,
    row_lengths,
    row_numbers,
)
from nsa_plugin.kernels.metadata.schedules import (
    limit_vectors,
    write_indexer_schedule,
    write_topk_plan,
)
from nsa_plugin.metadata import TOPK_LIMITS, Metadata, Mode, TopkLimits

BLOCK = tl.constexpr(512)
SCHEDULE_ENTRIES = tl.constexpr(4)
"""Entries of the indexer schedule that one program writes."""


class _Request(NamedTuple):
    """One request's rows in a table, and its row of `req_to_token`."""

    first_row: tl.tensor
    row_count: tl.tensor
    slots: tl.tensor
    has_slots: tl.tensor
    tokens: tl.tensor


@triton.jit
def _write_request_lengths(lengths: tl.tensor, offsets: tl.tensor, batch: Batch) -> None:
    tl.store(offsets, 0)
    total = 0
    start = 0
    while start < batch.size:
        request = start + tl.arange(0, BLOCK)
        length = cache_length(batch, request)
        tl.store(lengths + request, length, request < batch.size)
        tl.store(offsets + 1 + request, total + tl.cumsum(length, 0), request < batch.size)
        total += tl.sum(length, 0)
        start += BLOCK


@triton.jit
def _write_row_lengths(
    lengths: tl.tensor,
    sparse_lengths: tl.tensor,
    sparse_offsets: tl.tensor,
    batch: Batch,
    index_topk: tl.tensor,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    tl.store(sparse_offsets, 0)
    places = batch.size * WIDTH
    total = 0
    rows_before = 0
    start = 0
    while start < places:
        place = start + tl.arange(0, BLOCK)
        length, is_row = row_lengths(batch, place, WIDTH, RAGGED)
        row, rows_before = row_numbers(place, is_row, rows_before, RAGGED)
        sparse = tl.minimum(length, index_topk)
        tl.store(lengths + row, length, is_row)
        tl.store(sparse_lengths + row, sparse, is_row)
        tl.store(sparse_offsets + 1 + row, total + tl.cumsum(sparse, 0), is_row)
        total += tl.sum(sparse, 0)
        start += BLOCK
    if RAGGED:
        while rows_before < places:
            unused = rows_before + tl.arange(0, BLOCK)
            tl.store(lengths + unused, 0, unused < places)
            tl.store(sparse_lengths + unused, 0, unused < places)
            tl.store(sparse_offsets + 1 + unused, total, unused < places)
            rows_before += BLOCK


@triton.jit
def _write_table(
    table: tl.tensor,
    table_width: tl.tensor,
    request: _Request,
    part: tl.tensor,
    parts: tl.tensor,
    TOKENS_PER_ENTRY: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write this program's part of one request's live entries, to each of its rows."""
    entries = tl.cdiv(request.tokens, TOKENS_PER_ENTRY)
    start = part * BLOCK
    while start < entries:
        column = start + tl.arange(0, BLOCK)
        live = column < entries
        source = request.slots + column.to(tl.int64) * TOKENS_PER_ENTRY
        slot = tl.load(source, live & request.has_slots, other=0)
        entry = tl.where(slot < 0, slot - (TOKENS_PER_ENTRY - 1), slot) // TOKENS_PER_ENTRY
        for nth in tl.static_range(WIDTH):
            target = table + (request.first_row + nth) * table_width + column
            tl.store(target, entry, live & (nth < request.row_count))
        start += parts * BLOCK


@triton.jit(
    do_not_specialize=[
        "seq_lens",
        "seq_step",
        "req_pool_indices",
        "pool_step",
        "extend_lens",
        "extend_step",
        "batch_size",
        "length_offset",
        "index_topk",
        "parts",
    ]
)
def _build_kernel(
    seq_lens: tl.tensor,
    seq_step: tl.tensor,
    req_pool_indices: tl.tensor,
    pool_step: tl.tensor,
    extend_lens: tl.tensor,
    extend_step: tl.tensor,
    batch_size: tl.tensor,
    length_offset: tl.tensor,
    index_topk: tl.tensor,
    parts: tl.tensor,
    req_to_token: tl.tensor,
    pool_rows: tl.tensor,
    pool_width: tl.tensor,
    pool_stride: tl.tensor,
    page_table_width: tl.tensor,
    token_table_width: tl.tensor,
    cache_seqlens: tl.tuple,
    cu_seqlens_k: tl.tuple,
    seqlens_expanded: tl.tuple,
    sparse_seqlens: tl.tuple,
    sparse_cu_seqlens_k: tl.tuple,
    page_table: tl.tuple,
    token_table: tl.tuple,
    indexer_schedule: tl.tuple,
    topk_plan: tl.tuple,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
    WORKERS: tl.constexpr,
    FIRST_TABLE_PROGRAM: tl.constexpr,
    LIMITS: tl.constexpr,
) -> None:
    role, backend = tl.program_id(0), tl.program_id(1)
    batch = Batch(seq_lens, seq_step, extend_lens, extend_step, batch_size, length_offset)
    if role == 0:
        _write_request_lengths(pick(cache_seqlens, backend), pick(cu_seqlens_k, backend), batch)
    elif role == 1:
        _write_row_lengths(
            pick(seqlens_expanded, backend),
            pick(sparse_seqlens, backend),
            pick(sparse_cu_seqlens_k, backend),
            batch,
            index_topk,
            WIDTH,
            RAGGED,
        )
    elif role == 2:
        if topk_plan is not None:
            plan = pick(topk_plan, backend)
            write_topk_plan(plan, batch, limit_vectors(LIMITS), WIDTH, RAGGED, BLOCK)
    elif role < FIRST_TABLE_PROGRAM:
        if indexer_schedule is not None:
            entry = (role - 3) * SCHEDULE_ENTRIES + tl.arange(0, SCHEDULE_ENTRIES)
            schedule = pick(indexer_schedule, backend)
            write_indexer_schedule(schedule, entry, batch, WIDTH, RAGGED, WORKERS, BLOCK)
    else:
        request = (role - FIRST_TABLE_PROGRAM) // parts
        part = (role - FIRST_TABLE_PROGRAM) % parts
        first_row = request * WIDTH
        if RAGGED:
            first_row = 0
            start = 0
            while start < request:
                earlier = start + tl.arange(0, BLOCK)
                counts = row_count(batch, earlier, WIDTH, RAGGED)
                first_row += tl.sum(tl.where(earlier < request, counts, 0), 0)
                start += BLOCK
        own_row, rows = first_row.to(tl.int64), row_count(batch, request, WIDTH, RAGGED)
        pool_row = load_index(req_pool_indices, pool_step, request, request < batch_size)
        in_pool = (pool_row >= 0) & (pool_row < pool_rows)
        slots = req_to_token + pool_row.to(tl.int64) * pool_stride
        tokens = tl.minimum(cache_length(batch, request), pool_width)
        own = _Request(own_row, rows, slots, in_pool, tokens)
        pages = pick(page_table, backend)
        _write_table(pages, page_table_width, own, part, parts, PAGE_SIZE, WIDTH)
        if token_table is not None:
            wide = pick(token_table, backend)
            _write_table(wide, token_table_width, own, part, parts, 1, WIDTH)


_FIELDS = (
    "cache_seqlens",
    "cu_seqlens_k",
    "seqlens_expanded",
    "sparse_seqlens",
    "sparse_cu_seqlens_k",
    "page_table",
    "token_table",
    "indexer_schedule",
    "topk_plan",
)


def _with_step(vector: torch.Tensor) -> tuple[torch.Tensor, int]:
    return vector, vector.stride(0) * 2 + (vector.itemsize == 8)


def _arguments(
    out: Metadata | Sequence[Metadata],
    seq_lens: torch.Tensor,
    req_pool_indices: torch.Tensor,
    req_to_token: torch.Tensor,
    index_topk: int,
    extend_lens: torch.Tensor | None,
    length_offset: int,
    topk_limits: TopkLimits,
) -> tuple[tuple[int, int], tuple[Any, ...], tuple[Any, ...]]:
    """Check the call; return the grid, the arguments that vary by replay, and the rest."""
    group = check_metadata("out", out)
    first = group[0]
    check_batch(first, seq_lens, req_pool_indices, req_to_token, index_topk, extend_lens)
    check_outputs_apart(
        group,
        seq_lens=seq_lens,
        req_pool_indices=req_pool_indices,
        req_to_token=req_to_token,
        extend_lens=extend_lens,
    )
    check_int("length_offset", length_offset, 0, 2**20)
    check_int("len(topk_limits)", len(topk_limits), 1, 8)
    for threshold, most in topk_limits:
        check_int("a threshold of topk_limits", threshold, 0)
        check_int("a count of topk_limits", most, 0)

    workers = 0 if first.indexer_schedule is None else len(first.indexer_schedule) - 1
    first_table_program = 3 + (cdiv(workers + 1, SCHEDULE_ENTRIES.value) if workers else 0)
    parts = programs_per_row(first.batch_size, req_to_token.device, 16)
    present = first.buffers()
    fixed = (
        *_with_step(first.cache_seqlens if extend_lens is None else extend_lens),
        first.batch_size,
        length_offset + (first.draft_tokens if first.mode is Mode.TARGET_VERIFY else 0),
        index_topk,
        parts,
        req_to_token,
        *req_to_token.shape,
        req_to_token.stride(0),
        first.page_table.shape[1],
        0 if first.token_table is None else first.token_table.shape[1],
        *(
            tuple(getattr(item, field) for item in group) if field in present else None
            for field in _FIELDS
        ),
        first.page_size,
        first.rows_per_request,
        extend_lens is not None,
        workers,
        first_table_program,
        topk_limits,
    )
    grid = (first_table_program + first.batch_size * parts, len(group))
    return grid, (*_with_step(seq_lens), *_with_step(req_pool_indices)), fixed


def build_metadata(
    out: Metadata | Sequence[Metadata],
    seq_lens: torch.Tensor,
    req_pool_indices: torch.Tensor,
    req_to_token: torch.Tensor,
    index_topk: int = 2048,
    extend_lens: torch.Tensor | None = None,
    *,
    length_offset: int = 0,
    topk_limits: TopkLimits = TOPK_LIMITS,
) -> None:
    """Fill one `Metadata`, or several of the same layout, in one launch.

    Args:
        out: The buffers. `indexer_schedule` and `topk_plan` are filled where present.
            Table entries past a request's cache length are not touched.
        seq_lens: [batch_size] int32 or int64. They are clamped to [0, 2**30].
        req_pool_indices: [batch_size] int32 or int64 rows of `req_to_token`. A request whose
            row does not exist gets slot 0 throughout.
        req_to_token: [pool_rows, width] int32 KV slots.
        index_topk: The most tokens that a row attends to.
        extend_lens: [batch_size] rows per request of a ragged `Mode.DRAFT_EXTEND`, clamped to
            [0, draft_tokens]. Rows are packed, and those left over get length 0.
        length_offset: Added to every length, for draft steps that attend to their own chain.
        topk_limits: How `topk_plan` chooses its threshold.
    """
    grid, batch, fixed = _arguments(
        out,
        seq_lens,
        req_pool_indices,
        req_to_token,
        index_topk,
        extend_lens,
        length_offset,
        topk_limits,
    )
    launch(_build_kernel, grid, req_to_token.device, *batch, *fixed)


class PreparedBuild:
    """`build_metadata` for one `out`, checked and compiled once, then called with each batch.

    A call costs one raw launch. Its tensors may be fresh, of either dtype, and longer than the
    batch. They must be on the current device, which is not checked.
    """

    def __init__(
        self,
        out: Metadata,
        seq_lens: torch.Tensor,
        req_pool_indices: torch.Tensor,
        req_to_token: torch.Tensor,
        index_topk: int = 2048,
        *,
        length_offset: int = 0,
        topk_limits: TopkLimits = TOPK_LIMITS,
    ) -> None:
        grid, batch, fixed = _arguments(
            out,
            seq_lens,
            req_pool_indices,
            req_to_token,
            index_topk,
            None,
            length_offset,
            topk_limits,
        )
        self._batch_size = out.batch_size
        self._launch = PreparedLaunch(_build_kernel, grid, req_to_token.device, batch, fixed)

    def __call__(self, seq_lens: torch.Tensor, req_pool_indices: torch.Tensor) -> None:
        if seq_lens.numel() < self._batch_size or req_pool_indices.numel() < self._batch_size:
            raise ValueError(f"seq_lens and req_pool_indices need {self._batch_size} entries")
        self._launch.run(
            self._launch.programs,
            address(seq_lens),
            seq_lens.stride()[0] * 2 + (seq_lens.itemsize == 8),
            address(req_pool_indices),
            req_pool_indices.stride()[0] * 2 + (req_pool_indices.itemsize == 8),
        )
