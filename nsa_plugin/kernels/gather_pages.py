"""Turn each KV head's selected pages, or token blocks, into a packed page table.

One program takes one head of one request. It marks the selection in a bitmap, 4,096 pages at a
time; a page's place in the result is the number of bits below its own.
"""

import math

import torch
import triton
import triton.language as tl

from nsa_plugin.checks import INDEX, INT32, check_int, check_tensor
from nsa_plugin.kernels.launch import await_previous, chained, launch

BLOCK = tl.constexpr(64)


@triton.jit
def _count_bits(word: tl.tensor) -> tl.tensor:
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _selected_pages(
    selection: tl.tuple,
    start: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Return BLOCK selected pages, or -1. Each index has SPAN places, one for each of its pages."""
    indices, places, length = selection
    place = start + tl.arange(0, BLOCK)
    index = tl.load(indices + place // SPAN, place < places, other=-1)
    chosen = (index >= 0) & (index < tl.cdiv(length, BLOCK_SIZE))
    first_token = index.to(tl.int32) * BLOCK_SIZE
    page = first_token // PAGE_SIZE + (place % SPAN).to(tl.int32)
    last_page = (tl.minimum(first_token + BLOCK_SIZE, length) - 1) // PAGE_SIZE
    return tl.where(chosen & (page <= last_page), page, -1)


@triton.jit(do_not_specialize=["batch_size", "total", "index_stride"])
def _gather_kernel(
    page_table: tl.tensor,
    seq_lens: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    pages: tl.tensor,
    lens: tl.tensor,
    batch_size: tl.tensor,
    total: tl.tensor,
    index_stride: tl.tensor,
    width: tl.tensor,
    PLANES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    WORDS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    row = tl.program_id(0)
    head, request = (row // batch_size).to(tl.int64), (row % batch_size).to(tl.int64)
    first = tl.minimum(tl.maximum(tl.load(offsets + request), 0), total).to(tl.int64)
    end = tl.minimum(tl.maximum(tl.load(offsets + request + 1), 0), total).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(seq_lens + request), 0), width * PAGE_SIZE).to(tl.int32)
    places = (end - first) * SPAN
    selection = (indices + head * index_stride + first, places, length)
    live_pages = tl.cdiv(length, PAGE_SIZE)
    table = page_table + request * PLANES * width
    packed = pages + row.to(tl.int64) * PLANES * width
    word = tl.arange(0, WORDS)
    one = tl.full((BLOCK,), 1, tl.uint32)

    count = 0
    has_last = 0
    window = 0
    while window < live_pages:
        bitmap = tl.zeros((WORDS,), tl.uint32)
        start = tl.zeros((), tl.int64)
        while start < places:
            page = _selected_pages(selection, start, PAGE_SIZE, BLOCK_SIZE, SPAN)
            bit = one << (page & 31).to(tl.uint32)
            hit = ((page - window) >> 5)[:, None] == word[None, :]
            bitmap |= tl.reduce_or(tl.where(hit, bit[:, None], 0), 0)
            start += BLOCK
        bits = _count_bits(bitmap)
        before = count + tl.cumsum(bits, 0) - bits
        start = tl.zeros((), tl.int64)
        while start < places:
            page = _selected_pages(selection, start, PAGE_SIZE, BLOCK_SIZE, SPAN)
            inside = (page >= window) & (page < window + WORDS * 32)
            its_word = tl.where(inside, (page - window) >> 5, 0)
            below = tl.gather(bitmap, its_word, 0) & ((one << (page & 31).to(tl.uint32)) - 1)
            rank = tl.gather(before, its_word, 0) + _count_bits(below)
            for plane in tl.static_range(PLANES):
                entry = tl.load(table + plane * width + page, inside)
                tl.store(packed + plane * width + rank, entry, inside)
            start += BLOCK
        last = live_pages - 1 - window
        ends_here = tl.where(word == last >> 5, (bitmap >> (last & 31).to(tl.uint32)) & 1, 0)
        counts = tl.sum(bits * 2 + ends_here.to(tl.int32), 0)
        count += counts >> 1
        has_last += counts & 1
        window += WORDS * 32
    tl.store(lens + row, count * PAGE_SIZE - has_last * (live_pages * PAGE_SIZE - length))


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
        page_table: [B, 2, P] int32 (K and V), or [B, P]. P * page_size is at most 2**30.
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
    batch_size, width, device = len(page_table), page_table.shape[-1], page_table.device
    check_tensor("seq_lens", seq_lens, [batch_size], INDEX, device)
    check_tensor("indices", indices, [None, None], INDEX, device, strided=True)
    check_tensor("offsets", offsets, [batch_size + 1], INDEX, device)
    check_int("page_size", page_size, 1, 2**30 // max(width, 1))
    block_size = page_size if block_size is None else block_size
    check_int("block_size", block_size, 1, 2**29)
    heads = len(indices)
    if out is None:
        out = (
            page_table.new_zeros(heads, *page_table.shape),
            page_table.new_empty(heads, batch_size),
        )
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise ValueError("out must be a pair of tensors, (pages, lens)")
    pages, lens = out
    check_tensor("out[0]", pages, [heads, *page_table.shape], INT32, device)
    check_tensor("out[1]", lens, [heads, batch_size], INT32, device)

    # The most pages that a block touches, starting as late in a page as a block can.
    span = triton.cdiv(page_size - math.gcd(page_size, block_size) + block_size, page_size)
    launch(
        _gather_kernel,
        (heads * batch_size,),
        device,
        *(page_table, seq_lens, indices, offsets, pages, lens),
        *(batch_size, indices.shape[1], indices.stride(0), width),
        *(1 + len(planes), page_size, block_size, span),
        WORDS=min(128, triton.next_power_of_2(max(triton.cdiv(width, 32), 2))),
        **chained(device),
    )
    return pages, lens
