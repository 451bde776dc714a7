"""Turn each KV head's selected pages, or token blocks, into a packed page table.

One program takes one head of one request. It sorts the selection and drops the repeats, so its
cost follows the selection and not the length of the sequence. A selection larger than a block
takes several passes, each of which keeps the smallest pages not yet written. That grows with the
square, so where it would cost more, the program marks its pages in a scratch row and scans that.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.common.checks import INDEX, INT32, check_int, check_tensor, claim_outputs
from nsa_plugin.kernels.common.launch import await_previous, launch, pdl_options
from nsa_plugin.kernels.common.operators import operator

NO_PAGE = tl.constexpr(2**30 - 1)
MAX_PASSES = tl.constexpr(2)
"""That are sorted whatever the sequence's length."""


@triton.jit
def _merge(values: tl.tensor, descending: tl.tensor, LEVEL: tl.constexpr) -> tl.tensor:
    """Sort each run of 2**LEVEL values that first rises and then falls, or the reverse."""
    lane = tl.arange(0, values.shape[0])
    for step in tl.static_range(LEVEL - 1, -1, -1):
        pairs = tl.reshape(values, (values.shape[0] >> (step + 1), 2, 1 << step))
        partner = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, values.shape)
        takes_larger = ((lane >> step) & 1) != descending
        values = tl.where(takes_larger, tl.maximum(values, partner), tl.minimum(values, partner))
    return values


@triton.jit
def _selected_pages(
    indices: tl.tensor,
    place: tl.tensor,
    places: tl.tensor,
    length: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Return the page at each place, or NO_PAGE. An index has SPAN places, one for each page."""
    index = tl.load(indices + place // SPAN, place < places, other=-1)
    chosen = (index >= 0) & (index < tl.cdiv(length, BLOCK_SIZE))
    first_token = index.to(tl.int32) * BLOCK_SIZE
    page = first_token // PAGE_SIZE + (place % SPAN).to(tl.int32)
    last_page = (tl.minimum(first_token + BLOCK_SIZE, length) - 1) // PAGE_SIZE
    return tl.where(chosen & (page <= last_page), page, NO_PAGE)


@triton.jit
def _mark(
    marked: tl.tensor,
    indices: tl.tensor,
    places: tl.tensor,
    length: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Leave a byte for each of the request's pages, which is 1 if the page is selected."""
    lane, pages = tl.arange(0, BLOCK), tl.cdiv(length, PAGE_SIZE)
    first_page = 0
    while first_page < pages:
        tl.store(marked + first_page + lane, 0, first_page + lane < pages)
        first_page += BLOCK
    tl.debug_barrier()
    start = tl.zeros((), tl.int64)
    while start < places:
        page = _selected_pages(indices, start + lane, places, length, PAGE_SIZE, BLOCK_SIZE, SPAN)
        tl.store(marked + page, 1, page < NO_PAGE)
        start += BLOCK
    tl.debug_barrier()


@triton.jit
def _append(
    page: tl.tensor,
    is_new: tl.tensor,
    tokens: tl.tensor,
    table: tl.tensor,
    packed: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    PLANES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    """Pack ascending pages after those that hold `tokens`, and return the new count of tokens."""
    rank = tl.cdiv(tokens, PAGE_SIZE) + tl.cumsum(is_new.to(tl.int32), 0) - 1
    for plane in tl.static_range(PLANES):
        entry = tl.load(table + plane * width + page, is_new)
        tl.store(packed + plane * width + rank, entry, is_new)
    filled = tl.minimum(length - page * PAGE_SIZE, PAGE_SIZE)
    return tokens + tl.sum(tl.where(is_new, filled, 0), 0)


@triton.jit(do_not_specialize=["batch_size", "total", "index_stride", "width"])
def _gather_kernel(
    page_table: tl.tensor,
    seq_lens: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    pages: tl.tensor,
    lens: tl.tensor,
    marks: tl.tensor,
    batch_size: tl.tensor,
    total: tl.tensor,
    index_stride: tl.tensor,
    width: tl.tensor,
    PLANES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    LEVELS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_previous(PDL)
    BLOCK: tl.constexpr = 1 << LEVELS
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    head, request = (row // batch_size).to(tl.int64), (row % batch_size).to(tl.int64)
    first = tl.minimum(tl.maximum(tl.load(offsets + request), 0), total).to(tl.int64)
    end = tl.minimum(tl.maximum(tl.load(offsets + request + 1), 0), total).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(seq_lens + request), 0), width * PAGE_SIZE).to(tl.int32)
    own, places = indices + head * index_stride + first, (end - first) * SPAN
    table = page_table + request * PLANES * width
    packed = pages + row.to(tl.int64) * PLANES * width

    tokens, done_up_to = 0, -1
    if marks is not None:
        passes, own_pages = tl.cdiv(places, BLOCK), tl.cdiv(length, PAGE_SIZE)
        if (passes > MAX_PASSES) & (2 * passes * passes > own_pages // BLOCK):
            marked = marks + row.to(tl.int64) * width
            _mark(marked, own, places, length, PAGE_SIZE, BLOCK_SIZE, SPAN, BLOCK)
            first_page = 0
            while first_page < own_pages:
                page = first_page + lane
                is_marked = tl.load(marked + page, page < own_pages, other=0) != 0
                tokens = _append(
                    page, is_marked, tokens, table, packed, width, length, PLANES, PAGE_SIZE
                )
                first_page += BLOCK
            done_up_to += NO_PAGE + 1
    while done_up_to < NO_PAGE:
        smallest = tl.full((BLOCK,), NO_PAGE, tl.int32)
        start = tl.zeros((), tl.int64)
        while start < places:
            more = _selected_pages(own, start + lane, places, length, PAGE_SIZE, BLOCK_SIZE, SPAN)
            more = tl.where(more > done_up_to, more, NO_PAGE)
            for level in tl.static_range(1, LEVELS + 1):
                more = _merge(more, ((lane >> level) & 1) ^ 1, level)
            # An ascending and a descending block, lane by lane, yield the smaller half of both.
            smallest = _merge(tl.minimum(smallest, more), 0, LEVELS)
            start += BLOCK
        previous = tl.gather(smallest, tl.maximum(lane - 1, 0), 0)
        is_new = (smallest < NO_PAGE) & ((lane == 0) | (smallest != previous))
        tokens = _append(smallest, is_new, tokens, table, packed, width, length, PLANES, PAGE_SIZE)
        done_up_to = tl.where(places > BLOCK, tl.max(smallest, 0), NO_PAGE)
    tl.store(lens + row, tokens)


def _empty_results(
    page_table: torch.Tensor, indices: torch.Tensor, **_: object
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (indices.shape[0], *page_table.shape)
    return page_table.new_zeros(shape), page_table.new_empty(shape[:2])


@operator(_empty_results, results=2)
def gather_kv_pages(
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    page_size: int = 64,
    block_size: int | None = None,
    *,
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each head's selected pages, unique and ascending, and the tokens in them.

    Args:
        page_table: [B, 2, P] int32 (K and V), or [B, P]. P * page_size is at most 2**29.
        seq_lens: [B] int32 or int64, clamped to what the table holds.
        indices: [H, total] int32 or int64. Negative ones and those past the sequence are skipped.
        offsets: [B + 1]: request b owns columns `offsets[b]:offsets[b + 1]` of `indices`.
        page_size: Tokens in a page.
        block_size: Tokens that an index names, a page by default. Their pages are taken whole.
        out: (pages, lens) to write to. The tail of each row of pages is not touched.

    Returns:
        pages: [H, B, 2, P] or [H, B, P] int32, packed at the front; the tail is 0 when fresh.
        lens: [H, B] int32.
    """
    planes = [2] if isinstance(page_table, torch.Tensor) and page_table.ndim == 3 else []
    check_tensor("page_table", page_table, [None, *planes, None], INT32)
    batch_size, width, device = page_table.shape[0], page_table.shape[-1], page_table.device
    check_tensor("seq_lens", seq_lens, [batch_size], INDEX, device)
    check_tensor("indices", indices, [None, None], INDEX, device, strided=True)
    check_tensor("offsets", offsets, [batch_size + 1], INDEX, device)
    check_int("page_size", page_size, 1, 2**29 // max(width, 1))
    block_size = page_size if block_size is None else block_size
    check_int("block_size", block_size, 1, 2**29)
    heads, total = indices.shape
    if out is None:
        pages, lens = _empty_results(page_table, indices)
    elif not isinstance(out, tuple | list) or len(out) != 2:
        raise ValueError("out must be a pair of tensors, (pages, lens)")
    else:
        pages, lens = out
        check_tensor("out[0]", pages, [heads, *page_table.shape], INT32, device)
        check_tensor("out[1]", lens, [heads, batch_size], INT32, device)
        inputs = {
            "page_table": page_table,
            "seq_lens": seq_lens,
            "indices": indices,
            "offsets": offsets,
        }
        claim_outputs({"out[0]": pages, "out[1]": lens}, inputs)

    # The most pages that a block touches, starting as late in a page as a block can.
    span = cdiv(page_size - math.gcd(page_size, block_size) + block_size, page_size)
    # A block of 64 to 2,048 places, to hold the average request's selection.
    levels = min(max((total * span // max(batch_size, 1) - 1).bit_length(), 6), 11)
    may_mark = total * span > MAX_PASSES.value << levels
    marks = page_table.new_empty(heads * batch_size * width, dtype=torch.int8) if may_mark else None
    launch(
        _gather_kernel,
        (heads * batch_size,),
        device,
        page_table,
        seq_lens,
        indices,
        offsets,
        pages,
        lens,
        marks,
        batch_size,
        total,
        indices.stride(0),
        width,
        1 + len(planes),
        page_size,
        block_size,
        span,
        levels,
        num_warps=max(1 << levels >> 8, 1),
        **pdl_options(device),
    )
    return pages, lens
