"""Translate top-k token positions into KV slots through the compact page table."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.common.checks import (
    INDEX,
    INT32,
    check_int,
    check_tensor,
    claim_output,
    is_same_view,
)
from nsa_plugin.kernels.common.launch import launch
from nsa_plugin.kernels.common.operators import operator

BLOCK = tl.constexpr(512)


@triton.jit
def slots_of(
    table: tl.tensor, token: tl.tensor, table_width: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    """Return the int64 slot of each token, by one row of a page table, or -1 where it has none."""
    known = (token >= 0) & (token // PAGE_SIZE < table_width)
    page = tl.load(table + token // PAGE_SIZE, known, -1)
    slot = page.to(tl.int64) * PAGE_SIZE + token % PAGE_SIZE
    return tl.where(known & (slot >= 0) & (slot <= 0x7FFFFFFF), slot, -1)


@triton.jit(do_not_specialize=["table_count", "table_width", "table_stride"])
def _slots_kernel(
    page_table: tl.tensor,
    token_indices: tl.tensor,
    table_rows: tl.tensor,
    out: tl.tensor,
    table_count: tl.tensor,
    table_width: tl.tensor,
    table_stride: tl.tensor,
    index_stride: tl.tensor,
    k: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> None:
    blocks = tl.cdiv(k, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    if table_rows is None:
        table_row = row
    else:
        table_row = tl.load(table_rows + row).to(tl.int64)
    is_wanted = (column < k) & (table_row >= 0) & (table_row < table_count)
    token = tl.load(token_indices + row * index_stride + column, is_wanted, other=-1)
    slot = slots_of(page_table + table_row * table_stride, token, table_width, PAGE_SIZE)
    tl.store(out + row * k + column, slot, column < k)


@operator(lambda page_table, token_indices, **_: page_table.new_empty(token_indices.shape))
def gather_kv_slots(
    page_table: torch.Tensor,
    token_indices: torch.Tensor,
    page_size: int = 64,
    *,
    table_rows: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the [rows, k] int32 KV slots of `token_indices`, for any k.

    Args:
        page_table: [rows, pages] int32. A negative page, or a slot past int32, gives -1.
        token_indices: [rows, k] int32 or int64. Negative ones and those past the table give -1.
        page_size: Tokens in a page.
        table_rows: [rows]: the row of `page_table` that each row uses, if not its own. A row that
            the table lacks gives -1.
        out: Where to write. It may be `token_indices` itself.
    """
    check_tensor("page_table", page_table, [None, None], INT32, strided=True)
    device = page_table.device
    rows = page_table.shape[0] if table_rows is None else None
    check_tensor("token_indices", token_indices, [rows, None], INDEX, device, strided=True)
    rows, k = token_indices.shape
    check_int("page_size", page_size, 1)
    if table_rows is not None:
        check_tensor("table_rows", table_rows, [rows], INDEX, device)
    if out is None:
        out = page_table.new_empty(rows, k)
    else:
        check_tensor("out", out, [rows, k], INT32, device)
        indices = None if is_same_view(out, token_indices) else token_indices
        claim_output(
            "out", out, page_table=page_table, token_indices=indices, table_rows=table_rows
        )
    launch(
        _slots_kernel,
        (rows * cdiv(k, BLOCK.value),),
        device,
        page_table,
        token_indices,
        table_rows,
        out,
        *page_table.shape,
        page_table.stride(0),
        token_indices.stride(0),
        k,
        page_size,
    )
    return out
