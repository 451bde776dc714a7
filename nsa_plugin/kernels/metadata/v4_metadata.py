"""Build the replay metadata of DeepSeek-V4 or V4.1 from the raw batch, in one launch.

Each row has a program for its window, one for each compressor, and some for its tables. Each
works from the inputs alone, so none waits for another.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.common.checks import INDEX, INT32, check_int, check_tensor, claim_outputs
from nsa_plugin.kernels.common.launch import launch, programs_per_row
from nsa_plugin.kernels.metadata import v4_buffers
from nsa_plugin.kernels.metadata.v4_buffers import WindowBatch, WindowLayout, WindowMetadata
from nsa_plugin.metadata import MAX_LENGTH, Mode

BLOCK = tl.constexpr(512)
WINDOW = tl.constexpr(v4_buffers.WINDOW)
PAGE_SIZE = tl.constexpr(v4_buffers.PAGE_SIZE)
SLOT_BLOCK = tl.constexpr(v4_buffers.SLOT_BLOCK)
FIRST_TABLE_PROGRAM = tl.constexpr(3)
_MAX_LENGTH = tl.constexpr(MAX_LENGTH)
MAX_ROWS = 2**16
"""A plan has 16 bits for a row's number."""
INDEX_PAGE_SIZES = (0, 64, 128)


class _Row(NamedTuple):
    number: tl.tensor
    length: tl.tensor
    pool_row: tl.tensor
    slots: tl.tensor
    """Its request's row of `req_to_token`."""
    pool_width: tl.tensor
    full_to_window: tl.tensor
    mapped_slots: tl.tensor


@triton.jit
def _request_lengths(seq_lens: tl.tensor, request: tl.tensor, mask: tl.tensor) -> tl.tensor:
    given = tl.load(seq_lens + request, mask, other=0)
    return tl.minimum(tl.maximum(given, 0), _MAX_LENGTH).to(tl.int32)


@triton.jit
def _slot(row: _Row, position: tl.tensor) -> tl.tensor:
    inside = (position >= 0) & (position < row.pool_width)
    return tl.maximum(tl.load(row.slots + position, inside, other=0), 0)


@triton.jit
def _in_window_cache(row: _Row, slot: tl.tensor) -> tl.tensor:
    inside = (slot >= 0) & (slot < row.mapped_slots)
    return tl.load(row.full_to_window + slot, inside, other=-1).to(tl.int32)


@triton.jit
def _state_row(
    row: _Row, position: tl.tensor, RATIO: tl.constexpr, RING: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    """Ratio 4 keeps a ring of state for each page of the window's cache, and 128 one a request."""
    position = tl.maximum(position, 0)
    if RATIO == 4:
        slot = tl.maximum(_in_window_cache(row, _slot(row, position)), 0)
        state_row = slot // PAGE * RING + slot % RING
    else:
        state_row = row.pool_row * RING + position % RING
    return state_row


@triton.jit
def _closing_rows(
    seq_lens: tl.tensor,
    batch_size: tl.tensor,
    number: tl.tensor,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
) -> tl.tuple:
    """Count the verify rows that close a group: those before row `number`, and all."""
    before = 0
    total = 0
    start = 0
    while start < batch_size * WIDTH:
        other = start + tl.arange(0, BLOCK)
        is_row = other < batch_size * WIDTH
        length = _request_lengths(seq_lens, other // WIDTH, is_row) + other % WIDTH + 1
        closes = (is_row & (length % RATIO == 0)).to(tl.int32)
        before += tl.sum(tl.where(other < number, closes, 0), 0)
        total += tl.sum(closes, 0)
        start += BLOCK
    return before, total


@triton.jit
def _store_entry(plan: tl.tensor, index: tl.tensor, values: tl.tuple, mask: tl.tensor) -> None:
    for column in tl.static_range(len(values)):
        tl.store(plan + index * len(values) + column, values[column], mask)


@triton.jit
def _write_plan(
    out: tl.tensor,
    groups: tl.tensor,
    writes: tl.tensor,
    row: _Row,
    new_slot: tl.tensor,
    seq_lens: tl.tensor,
    batch_size: tl.tensor,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    RING: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    closes = row.length % RATIO == 0
    own = _state_row(row, row.length - 1, RATIO, RING, PAGE)
    earlier = _state_row(row, row.length - 1 - RATIO, RATIO, RING, PAGE)
    tl.store(out + row.number, tl.where(closes, tl.maximum(new_slot, 0) // RATIO, 0))
    if writes is None:
        _store_entry(groups, row.number, (row.length, own, earlier // RATIO, own // RATIO), None)
    else:
        before, total = _closing_rows(seq_lens, batch_size, row.number, WIDTH, RATIO)
        from_state = tl.maximum((8 if RATIO == 4 else RATIO) - 1 - row.number % WIDTH, 0)
        # Where no state is read, SGLang leaves -1 and the request's number.
        first_page = tl.where(from_state > 0, earlier // RATIO, -1)
        second_page = tl.where(from_state > 0, own // RATIO, row.number // WIDTH)
        group = (row.length, row.number + (from_state << 16), first_page, second_page)
        _store_entry(groups, before, group, closes)
        column = tl.arange(0, 4)
        padding = tl.where(column == 1, 0, -1)
        tl.store(groups + row.number * 4 + column, padding, row.number + column * 0 >= total)
        _store_entry(writes, row.number, (row.number, own), None)


@triton.jit
def _start_selection(
    counts: tl.tensor,
    lengths: tl.tensor,
    selected: tl.tensor,
    slots: tl.tensor,
    row: _Row,
    RATIO: tl.constexpr,
    TOPK: tl.constexpr,
) -> None:
    count = row.length // RATIO
    tl.store(counts + row.number, count)
    tl.store(lengths + row.number, tl.maximum(count, 1))
    tl.store(selected + row.number, tl.minimum(tl.maximum(count, 1), TOPK))
    for block in tl.static_range(0, TOPK, BLOCK):
        column = block + tl.arange(0, BLOCK)
        tl.store(slots + row.number * TOPK + column, -1, column < TOPK)


@triton.jit
def _write_index_pages(
    table: tl.tensor,
    column: tl.tensor,
    page: tl.tensor,
    mask: tl.tensor,
    PER_PAGE: tl.constexpr,
) -> None:
    """A page of tokens has its index keys in `PER_PAGE` neighbouring pages."""
    for part in tl.static_range(PER_PAGE):
        tl.store(table + column * PER_PAGE + part, page * PER_PAGE + part, mask)


@triton.jit
def _write_tables(
    page_table: tl.tensor,
    c128_slots: tl.tensor,
    c1_pages: tl.tensor,
    c2_pages: tl.tensor,
    row: _Row,
    request_length: tl.tensor,
    pages: tl.tensor,
    c128_width: tl.tensor,
    WIDTH: tl.constexpr,
    INDEX_PAGE: tl.constexpr,
) -> None:
    """Write this program's part of the row's live entries, going by groups of 128 tokens."""
    per_page: tl.constexpr = PAGE_SIZE // 128
    live_pages = tl.minimum(tl.cdiv(request_length, PAGE_SIZE), pages)
    complete = tl.maximum(row.length, 0) // 128
    padded = tl.minimum(tl.cdiv(tl.maximum(complete, 1), SLOT_BLOCK) * SLOT_BLOCK, c128_width)
    start = (tl.program_id(1) - FIRST_TABLE_PROGRAM) * BLOCK
    while start < tl.maximum(live_pages * per_page, padded):
        group = start + tl.arange(0, BLOCK)
        column = group // per_page
        is_live = column < live_pages
        page = _slot(row, tl.where(is_live, column * PAGE_SIZE, -1)) // PAGE_SIZE
        target = page_table + row.number.to(tl.int64) * pages + column
        tl.store(target, page, is_live & (group % per_page == 0))
        if INDEX_PAGE:
            is_own = is_live & (group % per_page == 0) & (row.number % WIDTH == 0)
            entry = (row.number // WIDTH).to(tl.int64) * pages + column
            _write_index_pages(c1_pages, entry, page, is_own, PAGE_SIZE // INDEX_PAGE)
            _write_index_pages(c2_pages, entry, page, is_own, PAGE_SIZE // 2 // INDEX_PAGE)
        if c128_slots is not None:
            slot = tl.where(is_live & (group < complete), page * per_page + group % per_page, -1)
            target = c128_slots + row.number.to(tl.int64) * c128_width + group
            tl.store(target, slot, group < padded)
        start += (tl.num_programs(1) - FIRST_TABLE_PROGRAM) * BLOCK


@triton.jit(do_not_specialize=["batch_size", "step_stride"])
def _v4_metadata_kernel(
    seq_lens: tl.tensor,
    req_pool_indices: tl.tensor,
    out_cache_loc: tl.tensor,
    req_to_token: tl.tensor,
    full_to_window: tl.tensor,
    batch_size: tl.tensor,
    pool_size: tl.tensor,
    pool_width: tl.tensor,
    pool_stride: tl.tensor,
    mapped_slots: tl.tensor,
    step_stride: tl.tensor,
    pages: tl.tensor,
    c128_width: tl.tensor,
    lengths: tl.tensor,
    positions: tl.tensor,
    window_lengths: tl.tensor,
    window_slots: tl.tensor,
    window_out: tl.tensor,
    page_table: tl.tensor,
    c4_counts: tl.tensor,
    c4_lengths: tl.tensor,
    c4_selected: tl.tensor,
    c4_slots: tl.tensor,
    c4_out: tl.tensor,
    c4_groups: tl.tensor,
    c4_writes: tl.tensor,
    c128_lengths: tl.tensor,
    c128_slots: tl.tensor,
    c128_out: tl.tensor,
    c128_groups: tl.tensor,
    c128_writes: tl.tensor,
    requests: tl.tensor,
    pool_rows: tl.tensor,
    long_positions: tl.tensor,
    c1_counts: tl.tensor,
    c1_lengths: tl.tensor,
    c1_selected: tl.tensor,
    c1_slots: tl.tensor,
    c1_out: tl.tensor,
    c1_pages: tl.tensor,
    c2_counts: tl.tensor,
    c2_lengths: tl.tensor,
    c2_selected: tl.tensor,
    c2_slots: tl.tensor,
    c2_out: tl.tensor,
    c2_pages: tl.tensor,
    ADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
    TOPK: tl.constexpr,
    C4_RING: tl.constexpr,
    C128_RING: tl.constexpr,
    PAGE: tl.constexpr,
    INDEX_PAGE: tl.constexpr,
) -> None:
    number, role = tl.program_id(0), tl.program_id(1)
    request = number // WIDTH
    request_length = _request_lengths(seq_lens, request, request < batch_size) + ADDED
    length = request_length - (WIDTH - 1) + number % WIDTH
    pool_row = tl.load(req_pool_indices + request).to(tl.int64)
    pool_row = tl.where((pool_row >= 0) & (pool_row < pool_size), pool_row, 0)
    slots = req_to_token + pool_row * pool_stride
    row = _Row(
        number, length, pool_row.to(tl.int32), slots, pool_width, full_to_window, mapped_slots
    )
    new_slots = out_cache_loc + number * STEPS
    if role == 0:
        age = tl.arange(0, WINDOW)
        recent = _in_window_cache(row, _slot(row, length - 1 - age))
        for step in tl.static_range(STEPS):
            stored = _in_window_cache(row, tl.load(new_slots + step))
            tl.store(window_out + step * step_stride + number, stored)
        tl.store(window_slots + number * WINDOW + age, tl.where(age < length, recent, -1))
        tl.store(lengths + number, length)
        tl.store(positions + number, length - 1)
        tl.store(window_lengths + number, tl.minimum(length, WINDOW))
        if INDEX_PAGE:
            tl.store(requests + number, request)
            tl.store(pool_rows + number, pool_row)
            tl.store(long_positions + number, length - 1)
    elif role == 1:
        if C4_RING:
            _write_plan(
                c4_out,
                c4_groups,
                c4_writes,
                row,
                tl.load(new_slots),
                seq_lens,
                batch_size,
                WIDTH,
                4,
                C4_RING,
                PAGE,
            )
            _start_selection(c4_counts, c4_lengths, c4_selected, c4_slots, row, 4, TOPK)
        if INDEX_PAGE:
            _start_selection(c1_counts, c1_lengths, c1_selected, c1_slots, row, 1, TOPK)
            tl.store(c1_out + number, tl.maximum(tl.load(new_slots), 0))
    elif role == 2:
        if C128_RING:
            _write_plan(
                c128_out,
                c128_groups,
                c128_writes,
                row,
                tl.load(new_slots),
                seq_lens,
                batch_size,
                WIDTH,
                128,
                C128_RING,
                PAGE,
            )
            tl.store(c128_lengths + number, tl.maximum(length // 128, 1))
        if INDEX_PAGE:
            _start_selection(c2_counts, c2_lengths, c2_selected, c2_slots, row, 2, TOPK)
            pair = tl.maximum(tl.load(new_slots), 0) // 2
            tl.store(c2_out + number, tl.where(length % 2 == 0, pair, -1))
    else:
        _write_tables(
            page_table,
            c128_slots,
            c1_pages,
            c2_pages,
            row,
            request_length,
            pages,
            c128_width,
            WIDTH,
            INDEX_PAGE,
        )


def check_layout(layout: WindowLayout) -> None:
    if not isinstance(layout.mode, Mode):
        raise ValueError(f"mode must be a Mode, got {layout.mode!r}")
    check_int("width", layout.width, 1, 1 if layout.mode is Mode.DECODE else 256)
    check_int("steps", layout.steps, 1, 256)
    check_int("pages", layout.pages, 1, 2**17)
    check_int("index_topk", layout.index_topk, 1, 4096)
    check_int("window_page_size", layout.window_page_size, 1, 2**16)
    is_draft = layout.mode is Mode.DRAFT_EXTEND or layout.steps > 1
    for name, ring in (("c4_ring", layout.c4_ring), ("c128_ring", layout.c128_ring)):
        check_int(name, ring, 0, 0 if is_draft else 2**12)
    sizes = (0,) if is_draft else INDEX_PAGE_SIZES
    if layout.index_page_size not in sizes:
        raise ValueError(f"index_page_size must be one of {sizes}, got {layout.index_page_size!r}")


def _check_call(out: WindowMetadata, batch: WindowBatch) -> None:
    if not isinstance(out, WindowMetadata) or not isinstance(batch, WindowBatch):
        raise ValueError(
            "out and batch must be a WindowMetadata and a WindowBatch, got "
            f"{type(out).__name__} and {type(batch).__name__}"
        )
    check_layout(out.layout)
    check_tensor("req_to_token", batch.req_to_token, [None, None], INT32, strided=True)
    device = batch.req_to_token.device
    check_int("len(req_to_token)", len(batch.req_to_token), 1, 2**19)
    check_tensor("full_to_window", batch.full_to_window, [None], (torch.int64,), device)
    check_tensor("seq_lens", batch.seq_lens, [None], INDEX, device)
    size = len(batch.seq_lens)
    rows = size * out.layout.width
    check_int("the count of rows", rows, 0, MAX_ROWS)
    check_tensor("req_pool_indices", batch.req_pool_indices, [size], INDEX, device)
    check_tensor("out_cache_loc", batch.out_cache_loc, [rows * out.layout.steps], INDEX, device)
    wanted, buffers = out.layout.buffers(size), out.buffers()
    if odd := sorted(wanted.keys() ^ buffers.keys()):
        raise ValueError(f"out.{odd[0]} must be {'a tensor' if odd[0] in wanted else None}")
    for name, (shape, dtype) in wanted.items():
        if name == "window_out":
            check_tensor(
                f"out.{name}.T", buffers[name].T, shape[::-1], [dtype], device, strided=True
            )
        else:
            check_tensor(f"out.{name}", buffers[name], shape, [dtype], device)
    claim_outputs({f"out.{name}": buffer for name, buffer in buffers.items()}, batch._asdict())


def build_window_metadata(out: WindowMetadata, batch: WindowBatch) -> None:
    """Fill `out` for `batch`, in one launch whose work follows the requests' lengths.

    The two classes' fields are the contract. The launch can be captured, and a graph then reads the
    batch anew in each replay.
    """
    _check_call(out, batch)
    layout, rows, device = out.layout, len(out.lengths), batch.req_to_token.device
    if not rows:
        return
    c128_width = 0 if out.c128_slots is None else out.c128_slots.shape[1]
    blocks = cdiv(layout.pages * PAGE_SIZE.value // 128, BLOCK.value)
    launch(
        _v4_metadata_kernel,
        (rows, FIRST_TABLE_PROGRAM.value + programs_per_row(rows, device, min(blocks, 16), 8)),
        device,
        *batch,
        len(batch.seq_lens),
        *batch.req_to_token.shape,
        batch.req_to_token.stride(0),
        len(batch.full_to_window),
        out.window_out.stride(1),
        layout.pages,
        c128_width,
        **{name: buffer for name, buffer in vars(out).items() if name != "layout"},
        ADDED=layout.width if layout.mode is Mode.TARGET_VERIFY else 0,
        WIDTH=layout.width,
        STEPS=layout.steps,
        TOPK=layout.index_topk,
        C4_RING=layout.c4_ring,
        C128_RING=layout.c128_ring,
        PAGE=layout.window_page_size,
        INDEX_PAGE=layout.index_page_size,
    )
