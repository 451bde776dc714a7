"""Dense grouped-query attention, with the same bits for a row in prefill, verify and decode.

A request's tokens are dealt out to 16 parts, 1,024 at a time, by their positions alone. One kernel
with one tile attends to each part, and a second merges a row's parts. So a decoding request still
has many SMs, and no sum depends on the batch.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.block_sparse.attention_inputs import Attending
from nsa_plugin.kernels.common.checks import (
    BF16,
    check_aligned,
    check_int,
    check_tensor,
    claim_outputs,
)
from nsa_plugin.kernels.common.cuda import is_hopper
from nsa_plugin.kernels.common.launch import INTERPRETED, launch
from nsa_plugin.kernels.common.rounding import narrow, widen_e4m3
from nsa_plugin.kernels.invariant.dot import add_product

WIDTH, TILE_TOKENS, TILE_QUERIES = 128, 64, 128
"""A query is one head of one row."""
PARTS, STRETCH_TILES = 16, 16
PASS_QUERIES = 2**15
"""Their parts take 256 MiB. A larger batch takes several passes."""
_WIDTH, _TOKENS, _QUERIES, _PARTS, _STRETCH = map(
    tl.constexpr, (WIDTH, TILE_TOKENS, TILE_QUERIES, PARTS, STRETCH_TILES)
)
_NO_SCORE_YET, _INTERPRETED = tl.constexpr(-1e30), tl.constexpr(INTERPRETED)
_CACHE_TYPES = (torch.bfloat16, torch.float8_e4m3fn)


@triton.jit
def _bound(cu_rows: tl.tensor, request: tl.tensor, first_row: int, rows: int) -> tl.tensor:
    """Return where a request begins among the rows of this pass."""
    return tl.minimum(tl.maximum(tl.load(cu_rows + request) - first_row, 0), rows).to(tl.int32)


@triton.jit
def _read(cache: tl.tensor, seen: tl.tensor) -> tl.tensor:
    if cache.dtype.element_ty == tl.uint8:
        values = widen_e4m3(tl.load(cache, seen[:, None], 0))
    else:
        values = tl.load(cache, seen[:, None], 0.0)
    return values.to(tl.bfloat16)


@triton.jit(do_not_specialize=["table_stride", "table_tokens", "requests", "first_row", "rows"])
def _dense_parts_kernel(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    page_table: tl.tensor,
    cu_rows: tl.tensor,
    seq_lens: tl.tensor,
    part_sums: tl.tensor,
    part_weights: tl.tensor,
    q_row_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_slot_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_slot_stride: tl.tensor,
    v_head_stride: tl.tensor,
    table_stride: tl.tensor,
    table_tokens: int,
    cache_slots: int,
    requests: int,
    first_row: int,
    rows: int,
    scale_log2: float,
    PAGE_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """A tile holds rows of one request. Each request has a spare one, so no sum numbers them."""
    tile, part, kv_head = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    request, beyond = tile * 0, tile * 0 + requests
    while beyond - request > 1:
        middle = (request + beyond) // 2
        has_begun = _bound(cu_rows, middle, first_row, rows) // TILE_ROWS + middle <= tile
        request, beyond = tl.where(has_begun, middle, request), tl.where(has_begun, beyond, middle)
    start = _bound(cu_rows, request, first_row, rows)
    skipped = (tile - start // TILE_ROWS - request) * TILE_ROWS
    end = tl.minimum(_bound(cu_rows, request + 1, first_row, rows), start + skipped + TILE_ROWS)
    length = tl.minimum(tl.maximum(tl.load(seq_lens + request), 0), table_tokens)
    row_to_position = (length - tl.load(cu_rows + request + 1) + first_row).to(tl.int32)
    visible = tl.where((skipped >= 0) & (start + skipped < end), end + row_to_position, 0)
    if visible <= part * _STRETCH * _TOKENS:
        return

    query, channel = tl.arange(0, _QUERIES), tl.arange(0, _WIDTH)[None, :]
    row, head = start + skipped + query // GROUP, kv_head * GROUP + query % GROUP
    is_query, position = row < end, row + row_to_position
    q += (first_row + row).to(tl.int64)[:, None] * q_row_stride + head[:, None] * q_head_stride
    queries = tl.load(q + channel, is_query[:, None], 0.0)
    k_cache += kv_head * k_head_stride
    v_cache += kv_head * v_head_stride
    page_table += request.to(tl.int64) * table_stride

    highest = tl.full([_QUERIES], _NO_SCORE_YET, tl.float32)
    total, sums = tl.zeros([_QUERIES], tl.float32), tl.zeros([_QUERIES, _WIDTH], tl.float32)
    tiles = tl.cdiv(visible, _TOKENS)
    last_stretch = tl.minimum(
        tl.maximum(tiles % (_PARTS * _STRETCH) - part * _STRETCH, 0), _STRETCH
    )
    steps = tiles // (_PARTS * _STRETCH) * _STRETCH + last_stretch
    # Only `for` overlaps loads with products, and for that the interpreter needs a plain number.
    # A tile that only later rows see leaves a row's sums exactly as they are.
    for step in range(steps.handle.data.item() if _INTERPRETED else steps):
        first_token = ((step // _STRETCH * (_PARTS - 1) + part) * _STRETCH + step) * _TOKENS
        page = tl.load(page_table + first_token // PAGE_SIZE).to(tl.int64)
        first_slot, inside = page * PAGE_SIZE + first_token % PAGE_SIZE, tl.arange(0, _TOKENS)
        is_cached = (first_slot >= 0) & (first_slot + _TOKENS <= cache_slots)
        token = tl.where(is_cached, first_token, table_tokens) + inside
        slot = (first_slot + inside)[:, None]
        keys = _read(k_cache + slot * k_slot_stride + channel, token < visible)
        scores = add_product(tl.zeros([_QUERIES, _TOKENS], tl.float32), queries, keys)
        scores = tl.where(token[None, :] <= position[:, None], scores * scale_log2, float("-inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights = narrow(tl.exp2(scores - raised[:, None]), tl.bfloat16)
        correction = tl.exp2(highest - raised)
        values = _read(v_cache + slot * v_slot_stride + channel, token < visible)
        sums = add_product(sums * correction[:, None], weights, tl.trans(values))
        highest, total = raised, total * correction + tl.sum(weights.to(tl.float32), 1)

    place = (row * tl.num_programs(2) * GROUP + head) * _PARTS + part
    tl.store(part_sums + place[:, None] * _WIDTH + channel, sums, is_query[:, None])
    tl.store(part_weights + 2 * place, highest, is_query)
    tl.store(part_weights + 2 * place + 1, total, is_query)


@triton.jit(do_not_specialize=["first_row"])
def _merge_dense_parts_kernel(
    part_sums: tl.tensor,
    part_weights: tl.tensor,
    out: tl.tensor,
    out_row_stride: tl.tensor,
    out_head_stride: tl.tensor,
    first_row: int,
    v_scale: float,
) -> None:
    """A part without tokens has a total of 0, and its sums were never written."""
    row, head, channel = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, _WIDTH)
    place = (row * tl.num_programs(1) + head) * _PARTS + tl.arange(0, _PARTS)
    totals = tl.load(part_weights + 2 * place + 1)
    highest = tl.load(part_weights + 2 * place, totals != 0, _NO_SCORE_YET)
    sums = tl.load(part_sums + place[:, None] * _WIDTH + channel, totals[:, None] != 0, 0.0)
    shares = tl.exp2(highest - tl.max(highest))
    total = tl.sum(shares * totals)
    result = tl.sum(shares[:, None] * sums, 0) * (v_scale / tl.where(total == 0, 1, total))
    out += (first_row + row) * out_row_stride + head.to(tl.int64) * out_head_stride
    tl.store(out + channel, narrow(result, tl.bfloat16))


def invariant_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    cu_rows: torch.Tensor | None,
    seq_lens: torch.Tensor,
    scale: float,
    *,
    page_size: int,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return each row's attention to all of its request's tokens, up to its own position.

    A row's bits depend only on its query and those tokens. The arguments are those of
    `block_sparse_attention`, but heads are 128 wide, at most 128 of them share a KV head, and
    `page_size` is a multiple of 64. The values at a request's rows must be finite.
    """
    inputs = _checked(
        q, k_cache, v_cache, page_table, cu_rows, seq_lens, scale, k_scale, v_scale, page_size
    )
    if out is None:
        out = q.new_empty(q.shape)
    else:
        check_tensor("out", out, q.shape, BF16, q.device, strided=True)
        check_aligned("out", out, 16)
        claim_outputs({"out": out}, inputs.tensors())
    if not (len(q) and len(seq_lens)):
        return out.zero_()
    if cu_rows is None:
        each = len(q) // len(seq_lens)
        cu_rows = torch.arange(0, len(q) + 1, each, dtype=torch.int32, device=q.device)
    inputs = inputs._replace(cu_rows=cu_rows, seq_lens=seq_lens.contiguous())
    if inputs.is_fp8 and not is_hopper(q.device):
        k_cache, v_cache = k_cache.view(torch.uint8), v_cache.view(torch.uint8)
        inputs = inputs._replace(k_cache=k_cache, v_cache=v_cache)
    pass_rows = PASS_QUERIES // q.shape[1]
    for first_row in range(0, len(q), pass_rows):
        _run_pass(inputs, first_row, min(len(q) - first_row, pass_rows), out)
    return out


def _checked(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    cu_rows: torch.Tensor | None,
    seq_lens: torch.Tensor,
    scale: float,
    k_scale: float,
    v_scale: float,
    page_size: int,
) -> Attending:
    """Describe the work as block-sparse attention's, with a list of blocks that nothing reads."""
    check_tensor("q", q, (None, None, WIDTH), BF16, strided=True)
    check_tensor("k_cache", k_cache, (None, None, WIDTH), _CACHE_TYPES, q.device, strided=True)
    check_int("page_size", page_size, TILE_TOKENS)
    if page_size % TILE_TOKENS:
        raise ValueError(f"page_size must be a multiple of {TILE_TOKENS}, got {page_size}")
    no_blocks = q.new_empty(k_cache.shape[1], len(q), 0, dtype=torch.int32)
    inputs = Attending(
        *(q, k_cache, v_cache, no_blocks, page_table, cu_rows, seq_lens, None),
        *(scale, k_scale, v_scale, TILE_TOKENS, page_size),
        token_table=False,
    )
    inputs.check()
    check_int("the heads of q for each KV head", inputs.group, 1, TILE_QUERIES)
    return inputs


def _run_pass(inputs: Attending, first_row: int, rows: int, out: torch.Tensor) -> None:
    q, k_cache, v_cache, requests = inputs.q, inputs.k_cache, inputs.v_cache, len(inputs.seq_lens)
    heads, tile_rows = q.shape[1], TILE_QUERIES // inputs.group
    sums = q.new_empty(rows, heads, PARTS, WIDTH, dtype=torch.float32)
    weights = q.new_zeros(rows, heads, PARTS, 2, dtype=torch.float32)
    parts = min(cdiv(inputs.table_tokens, STRETCH_TILES * TILE_TOKENS), PARTS)
    launch(
        _dense_parts_kernel,
        (rows // tile_rows + requests, parts, k_cache.shape[1]),
        q.device,
        *(q, k_cache, v_cache, inputs.page_table, inputs.cu_rows, inputs.seq_lens, sums, weights),
        *(*q.stride()[:2], *k_cache.stride()[:2], *v_cache.stride()[:2]),
        *(inputs.page_table.stride(0), inputs.table_tokens, len(k_cache), requests),
        *(first_row, rows, inputs.scale * inputs.k_scale * math.log2(math.e)),
        PAGE_SIZE=inputs.page_size,
        GROUP=inputs.group,
        TILE_ROWS=tile_rows,
        num_warps=8,
        num_stages=4,
        enable_fp_fusion=False,  # so that a row's place in its tile cannot change a rounding
    )
    launch(
        _merge_dense_parts_kernel,
        (rows, heads),
        q.device,
        *(sums, weights, out, *out.stride()[:2], first_row, float(inputs.v_scale)),
        num_warps=1,
        enable_fp_fusion=False,
    )
