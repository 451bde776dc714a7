"""Selection by blocks of 8 keys: each block's highest score, and the scores of chosen blocks.

`select_topk` runs between the two, and after them. A row's k best keys all lie in its k best
blocks, so together they are also an exact top-k that reads a long row only once.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.common.checks import INT32, check_int, check_tensor, claim_output
from nsa_plugin.kernels.common.launch import (
    INTERPRETED,
    await_previous,
    launch,
    pdl_options,
    programs_per_row,
)
from nsa_plugin.kernels.select.fp4_portable import BLOCK_KEYS

MAX_WIDTH = 2**30
_KEYS = tl.constexpr(BLOCK_KEYS)
_TILE = tl.constexpr(4096 if INTERPRETED else 512)
"""The blocks that a program takes at a time."""
_HIGHEST_FINITE = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def _row_length(lengths: tl.tensor, row: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(lengths + row), 0), width)


@triton.jit(
    do_not_specialize=["width", "maxima_stride"], do_not_specialize_on_alignment=["lengths"]
)
def _block_maxima_kernel(
    scores: tl.tensor,
    lengths: tl.tensor,
    maxima: tl.tensor,
    counts: tl.tensor,
    scores_stride: tl.tensor,
    maxima_stride: tl.tensor,
    width: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    await_previous(PDL)
    row = tl.program_id(0).to(tl.int64)
    count = tl.cdiv(_row_length(lengths, row, width), _KEYS)
    start = tl.program_id(1) * _TILE
    tl.store(counts + row, count, start == 0)
    while start < count:
        block = start + tl.arange(0, _TILE)
        is_older = block < count - 1  # and so whole
        keys = scores + row * scores_stride + block[:, None] * _KEYS + tl.arange(0, _KEYS)
        own = tl.load(keys, is_older[:, None], other=0)
        best = tl.minimum(tl.max(tl.where(own == own, own, -float("inf")), 1), _HIGHEST_FINITE)
        best = tl.where(is_older, best, float("inf"))
        tl.store(maxima + row * maxima_stride + block, best, block < count)
        start += tl.num_programs(1) * _TILE


@triton.jit(
    do_not_specialize=["width", "chosen", "tables", "pages", "table_stride"],
    do_not_specialize_on_alignment=["lengths", "blocks", "page_table", "table_rows", "places"],
)
def _gather_blocks_kernel(
    scores: tl.tensor,
    lengths: tl.tensor,
    blocks: tl.tensor,
    page_table: tl.tensor,
    table_rows: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    scores_stride: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
    chosen: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
    PAGE_BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_previous(PDL)
    row = tl.program_id(0).to(tl.int64)
    length, table_row = _row_length(lengths, row, width), tl.load(table_rows + row).to(tl.int64)
    column = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    entry, is_column = row * chosen + column, column < chosen
    block = tl.load(blocks + entry, is_column, other=-1)
    is_seen = (block >= 0) & (block < tl.cdiv(length, _KEYS))
    block = tl.where(is_seen, block, 0)

    key = block[:, None] * _KEYS + tl.arange(0, _KEYS)
    own = tl.load(scores + row * scores_stride + key, is_seen[:, None], other=-float("inf"))
    target = out + entry[:, None] * _KEYS + tl.arange(0, _KEYS)
    tl.store(target, tl.where(key < length, own, -float("inf")), is_column[:, None])

    is_listed = is_seen & (block // PAGE_BLOCKS < pages) & (table_row >= 0) & (table_row < tables)
    page = tl.load(page_table + table_row * table_stride + block // PAGE_BLOCKS, is_listed, -1)
    place = page.to(tl.int64) * PAGE_BLOCKS + block % PAGE_BLOCKS
    tl.store(places + entry, tl.where((page >= 0) & (place <= 0x7FFFFFFF), place, -1), is_column)


def _check_scores(scores: torch.Tensor, lengths: torch.Tensor) -> None:
    check_tensor("scores", scores, (None, None), (torch.float32,), strided=True)
    rows, width = scores.shape
    check_int("the width of scores", width, 0, MAX_WIDTH)
    if width % BLOCK_KEYS:
        raise ValueError(f"scores must have whole blocks of {BLOCK_KEYS}, got a width of {width}")
    check_tensor("lengths", lengths, (rows,), INT32, scores.device)


def block_maxima(scores: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the highest score of each block that a row sees, and the count of those blocks.

    scores: [rows, width] float32, with any row stride. The width is a multiple of 8.
    lengths: [rows] int32, clamped to the width. Later scores are not read.

    The results are [rows, width / 8] float32, of which entries past a row's count are not written,
    and [rows] int32. The newest block gets +inf and every other a lower value, so a top-k always
    keeps it. NaN counts as -inf.
    """
    _check_scores(scores, lengths)
    (rows, width), device = scores.shape, scores.device
    maxima, counts = scores.new_empty(rows, width // BLOCK_KEYS), torch.empty_like(lengths)
    programs = programs_per_row(rows, device, min(cdiv(maxima.shape[1], _TILE.value), 64), 8)
    launch(
        _block_maxima_kernel,
        (rows, programs),
        device,
        scores,
        lengths,
        maxima,
        counts,
        scores.stride(0),
        maxima.shape[1],
        width,
        **pdl_options(device),
    )
    return maxima, counts


def gather_blocks(
    scores: torch.Tensor,
    lengths: torch.Tensor,
    blocks: torch.Tensor,
    page_table: torch.Tensor,
    table_rows: torch.Tensor,
    page_size: int,
    places: torch.Tensor,
) -> torch.Tensor:
    """Return the [rows, 8n] scores of each row's blocks, and write where the cache has the blocks.

    scores, lengths: as for `block_maxima`.
    blocks: [rows, n] int32. A negative block, or a key that the row does not see, gives -inf.
    page_table: [requests, pages] int32, and `table_rows`, [rows] int32, names each row's request.
    page_size: the keys in a page, a multiple of 8.
    places: [rows, n] int32. It gets each block's first slot over 8, or -1 where the row does not
        see the block or the table lacks it. So it is the result's page table, for pages of 8.
    """
    _check_scores(scores, lengths)
    (rows, width), device = scores.shape, scores.device
    check_tensor("blocks", blocks, (rows, None), INT32, device)
    chosen = blocks.shape[1]
    check_int("the width of blocks", chosen, 0, 2**24)
    check_tensor("page_table", page_table, (None, None), INT32, device, strided=True)
    check_tensor("table_rows", table_rows, (rows,), INT32, device)
    check_int("page_size", page_size, 1)
    if page_size % BLOCK_KEYS:
        raise ValueError(f"page_size must be a multiple of {BLOCK_KEYS}, got {page_size}")
    check_tensor("places", places, (rows, chosen), INT32, device)
    inputs = {
        "scores": scores,
        "lengths": lengths,
        "blocks": blocks,
        "page_table": page_table,
        "table_rows": table_rows,
    }
    claim_output("places", places, **inputs)
    out = scores.new_empty(rows, chosen * BLOCK_KEYS)
    launch(
        _gather_blocks_kernel,
        (rows, cdiv(chosen, _TILE.value)),
        device,
        *inputs.values(),
        places,
        out,
        scores.stride(0),
        page_table.stride(0),
        width,
        chosen,
        *page_table.shape,
        page_size // BLOCK_KEYS,
        **pdl_options(device),
    )
    return out
