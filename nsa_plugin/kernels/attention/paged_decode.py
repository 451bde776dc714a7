"""Attention over each KV head's selected pages: our gathering, then FlashInfer's paged decode.

FlashInfer splits long rows by the lengths that it was planned with, on the host, so a row that
grows under a captured graph loses tokens. Here its splitting is off. Each (head, request) is cut
on the device into a fixed number of even parts, each a request of its own to FlashInfer, and
the parts are merged afterwards. No plan depends on a length.
"""

from __future__ import annotations

import math
import weakref
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_plugin.kernels.common.checks import INDEX, INT32, check_int, check_tensor, claim_output
from nsa_plugin.kernels.common.launch import await_previous, launch, pdl_options, programs_per_row
from nsa_plugin.kernels.common.operators import operator
from nsa_plugin.kernels.common.rounding import narrow
from nsa_plugin.kernels.select.pages import gather_kv_pages

BLOCK = tl.constexpr(512)


@triton.jit
def _part_starts(length: tl.tensor, PAGE_SIZE: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    """Return the first page of each part, and the page after its last."""
    pages = tl.cdiv(length, PAGE_SIZE).to(tl.int64)
    part = tl.arange(0, PARTS)
    return (pages * part // PARTS).to(tl.int32), (pages * (part + 1) // PARTS).to(tl.int32)


@triton.jit
def _fold_kernel(
    pages: tl.tensor,
    lens: tl.tensor,
    query: tl.tensor,
    indptr: tl.tensor,
    page_ids: tl.tensor,
    last_page_len: tl.tensor,
    part_query: tl.tensor,
    batch_size: tl.tensor,
    width: tl.tensor,
    cache_pages: tl.tensor,
    page_step: tl.tensor,
    head_step: tl.tensor,
    query_stride: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write FlashInfer's ragged page lists and queries for the parts of one (head, request)."""
    await_previous(PDL)
    row = tl.program_id(0)
    head, request = row // batch_size, (row % batch_size).to(tl.int64)
    lane, part = tl.arange(0, BLOCK), row.to(tl.int64) * PARTS + tl.arange(0, PARTS)
    length = tl.load(lens + row)
    count = tl.cdiv(length, PAGE_SIZE)
    for chunk in tl.static_range(0, GROUP_WIDTH, BLOCK):
        inside = chunk + lane < GROUP_WIDTH
        group = tl.load(query + request * query_stride + head * GROUP_WIDTH + chunk + lane, inside)
        copies = part_query + part[:, None] * GROUP_WIDTH + chunk + lane[None, :]
        tl.store(copies, group[None, :], inside[None, :])
    first = 0
    start = 0
    while start < row:
        earlier = tl.load(lens + start + lane, start + lane < row, other=0)
        first += tl.sum(tl.cdiv(earlier, PAGE_SIZE), 0)
        start += BLOCK
    _, end = _part_starts(length, PAGE_SIZE, PARTS)
    tl.store(indptr + part + 1, first + end)
    tl.store(last_page_len + part, tl.where(end == count, (length - 1) % PAGE_SIZE + 1, PAGE_SIZE))
    start = 0
    while start < count:
        page = tl.load(pages + row.to(tl.int64) * width + start + lane, start + lane < count)
        page = tl.minimum(tl.maximum(page, 0), cache_pages - 1)
        folded = page * page_step + head * head_step
        tl.store(page_ids + first + start + lane, folded, start + lane < count)
        start += BLOCK


@triton.jit
def _merge_kernel(
    part_out: tl.tensor,
    part_lse: tl.tensor,
    lens: tl.tensor,
    out: tl.tensor,
    batch_size: tl.tensor,
    kv_heads: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Weigh one query head's parts by their base-2 log-sums. With no token, write zeros."""
    await_previous(PDL)
    row, member = (tl.program_id(0) // GROUP).to(tl.int64), tl.program_id(0) % GROUP
    begin, end = _part_starts(tl.load(lens + row), PAGE_SIZE, PARTS)
    part, channel = (row * PARTS + tl.arange(0, PARTS)) * GROUP + member, tl.arange(0, HEAD_DIM)
    values = tl.load(part_out + part[:, None] * HEAD_DIM + channel[None, :]).to(tl.float32)
    lse = tl.where(end > begin, tl.load(part_lse + part), -1e38)
    weight = tl.exp2(lse - tl.max(lse, 0))
    values = tl.where((end > begin)[:, None], values * weight[:, None], 0)
    merged = tl.sum(values, 0) / tl.sum(weight, 0)
    query_head = ((row % batch_size) * kv_heads + row // batch_size) * GROUP + member
    tl.store(out + query_head * HEAD_DIM + channel, narrow(merged, out.dtype.element_ty))


class _PageLists(NamedTuple):
    """FlashInfer's ragged description of each part's pages."""

    indptr: torch.Tensor
    page_ids: torch.Tensor
    last_page_len: torch.Tensor


_DECODERS: weakref.WeakValueDictionary[int, SparsePagedDecode] = weakref.WeakValueDictionary()
"""A torch operator cannot take an object, so it takes the object's number."""


@operator(lambda query, **_: query.new_empty(query.shape))
def _sparse_paged_decode(
    decoder: int,
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    inputs = (query, key_cache, value_cache, page_table, seq_lens, indices, offsets)
    return _DECODERS[decoder]._decode(*inputs, out)


class SparsePagedDecode:
    """Decode attention in which each KV head sees only the pages selected for it.

    It is planned once, here, for a batch size. Calls can be captured in a CUDA graph, and are
    right for any later lengths and selections. One object runs one call at a time.

    Args:
        batch_size: Requests in a call.
        num_qo_heads: Query heads, a multiple of `num_kv_heads`.
        num_kv_heads: KV heads.
        head_dim: 64, 128 or 256.
        max_pages: The width of the page table.
        page_size: Tokens in a page.
        block_size: Tokens that an index names, a page by default.
        kv_layout: "NHD" for [pages, page_size, heads, head_dim] caches, or "HND".
        dtype: bfloat16 or float16, for queries, caches and results.
        sm_scale: The factor on the logits, head_dim ** -0.5 by default.
    """

    def __init__(
        self,
        batch_size: int,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        max_pages: int,
        page_size: int = 64,
        block_size: int | None = None,
        *,
        kv_layout: str = "NHD",
        dtype: torch.dtype = torch.bfloat16,
        sm_scale: float | None = None,
        device: torch.device | str = "cuda",
    ) -> None:
        check_int("batch_size", batch_size, 0)
        check_int("num_kv_heads", num_kv_heads, 1)
        check_int("num_qo_heads", num_qo_heads, num_kv_heads)
        rows = num_kv_heads * batch_size
        check_int("max_pages", max_pages, 1, (2**31 - 1) // max(rows, 1))
        check_int("page_size", page_size, 1, 2**29 // max_pages)
        for name, value, allowed in (
            ("num_qo_heads % num_kv_heads", num_qo_heads % num_kv_heads, (0,)),
            ("head_dim", head_dim, (64, 128, 256)),
            ("kv_layout", kv_layout, ("NHD", "HND")),
            ("dtype", dtype, (torch.bfloat16, torch.float16)),
            ("device", torch.device(device).type, ("cuda",)),
        ):
            if value not in allowed:
                raise ValueError(f"{name} must be {' or '.join(map(str, allowed))}, got {value}")
        try:
            from flashinfer import BatchDecodeWithPagedKVCacheWrapper
        except ImportError as error:
            raise ImportError("SparsePagedDecode needs this package's flashinfer extra") from error

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self._number = id(self)
        _DECODERS[self._number] = self
        self._page_size, self._block_size, self._layout = page_size, block_size, kv_layout
        self._query_shape = [batch_size, num_qo_heads, head_dim]
        self._pages = zeros(num_kv_heads, batch_size, max_pages)
        self._lens = zeros(num_kv_heads, batch_size)
        wanted = programs_per_row(rows, self._lens.device, min(max_pages, 64))
        self._parts = 1 << (wanted.bit_length() - 1)
        parts, group = rows * self._parts, num_qo_heads // num_kv_heads
        self._lists = _PageLists(zeros(parts + 1), zeros(max(rows * max_pages, 1)), zeros(parts))
        self._part_query = zeros(parts, group, head_dim, dtype=dtype)
        self._part_out = zeros(parts, group, head_dim, dtype=dtype)
        self._part_lse = zeros(parts, group, dtype=torch.float32)
        if not rows:
            return
        # Outside its graph mode, FlashInfer keeps the device tensors that it is planned with and
        # reads them on every run. In that mode, with splitting off, it launches spare blocks
        # that follow uninitialised indices.
        self._wrapper = BatchDecodeWithPagedKVCacheWrapper(
            zeros(2**20, dtype=torch.uint8), "NHD", use_tensor_cores=True, backend="fa2"
        )
        torch.arange(parts + 1, out=self._lists.indptr)
        self._lists.last_page_len.fill_(1)
        with torch.cuda.device(self._lens.device):
            self._wrapper.plan(
                *self._lists,
                group,
                1,
                head_dim,
                page_size,
                q_data_type=dtype,
                sm_scale=sm_scale,
                non_blocking=False,
                disable_split_kv=True,
            )

    def __call__(
        self,
        query: torch.Tensor,
        key_cache: torch.Tensor,
        value_cache: torch.Tensor,
        page_table: torch.Tensor,
        seq_lens: torch.Tensor,
        indices: torch.Tensor,
        offsets: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return [batch_size, num_qo_heads, head_dim]; zeros for a head with nothing selected.

        `query` has that shape too, and the two caches share their shape and strides.
        `page_table` is [batch_size, max_pages]; the rest are as for `gather_kv_pages`.
        """
        inputs = (query, key_cache, value_cache, page_table, seq_lens, indices, offsets)
        return _sparse_paged_decode(self._number, *inputs, out=out)

    def _decode(
        self,
        query: torch.Tensor,
        key_cache: torch.Tensor,
        value_cache: torch.Tensor,
        page_table: torch.Tensor,
        seq_lens: torch.Tensor,
        indices: torch.Tensor,
        offsets: torch.Tensor,
        out: torch.Tensor | None,
    ) -> torch.Tensor:
        heads, batch_size, width = self._pages.shape
        group, head_dim = self._part_query.shape[1:]
        device, dtypes = self._pages.device, (self._part_query.dtype,)
        check_tensor("query", query, self._query_shape, dtypes, device, strided=True)
        if query.stride(1) != head_dim:
            raise ValueError(f"query's heads must be contiguous, got strides {query.stride()}")
        check_tensor("page_table", page_table, [batch_size, width], INT32, device)
        check_tensor("indices", indices, [heads, None], INDEX, strided=True)
        if out is None:
            out = query.new_empty(self._query_shape)
        else:
            check_tensor("out", out, self._query_shape, dtypes, device)
            claim_output("out", out)
        caches, steps = self._fold_heads(key_cache, value_cache)
        gather_kv_pages(
            page_table,
            seq_lens,
            indices,
            offsets,
            self._page_size,
            self._block_size,
            out=(self._pages, self._lens),
        )
        if not batch_size:
            return out
        launch(
            _fold_kernel,
            (heads * batch_size,),
            device,
            self._pages,
            self._lens,
            query,
            *self._lists,
            self._part_query,
            batch_size,
            width,
            len(key_cache),
            *steps,
            query.stride(0),
            self._page_size,
            self._parts,
            group * head_dim,
            **pdl_options(device),
        )
        self._wrapper.run(
            self._part_query,
            caches,
            out=self._part_out,
            lse=self._part_lse,
            return_lse=True,
            enable_pdl=False,  # its kernel reads the page lists before it waits
        )
        launch(
            _merge_kernel,
            (heads * batch_size * group,),
            device,
            self._part_out,
            self._part_lse,
            self._lens,
            out,
            batch_size,
            heads,
            self._page_size,
            self._parts,
            group,
            head_dim,
            num_warps=1,
            **pdl_options(device),
        )
        return out

    def _fold_heads(
        self, key_cache: torch.Tensor, value_cache: torch.Tensor
    ) -> tuple[tuple[torch.Tensor, ...], tuple[int, int]]:
        """View the caches as having one head. Return them and a page id's (page, head) steps."""
        heads, head_dim = len(self._pages), self._part_query.shape[2]
        inner = [self._page_size, heads] if self._layout == "NHD" else [heads, self._page_size]
        dtypes, device = (self._part_query.dtype,), self._pages.device
        check_tensor("key_cache", key_cache, [None, *inner, head_dim], dtypes, device, strided=True)
        check_tensor("value_cache", value_cache, key_cache.shape, dtypes, device, strided=True)
        if value_cache.stride() != key_cache.stride():
            raise ValueError(f"value_cache must have key_cache's strides, {key_cache.stride()}")
        page_stride, token_stride, head_stride, _ = (
            key_cache if self._layout == "NHD" else key_cache.transpose(1, 2)
        ).stride()
        unit = math.gcd(page_stride, head_stride)
        if math.gcd(unit, token_stride) % 8 or (key_cache.data_ptr() | value_cache.data_ptr()) % 16:
            raise ValueError("key_cache and value_cache must have rows aligned to 16 bytes")
        ids = ((len(key_cache) - 1) * page_stride + (heads - 1) * head_stride) // unit + 1
        check_int("key_cache's pages, with its heads folded in,", ids, 1)
        shape, strides = (ids, self._page_size, 1, head_dim), (unit, token_stride, head_dim, 1)
        caches = tuple(cache.as_strided(shape, strides) for cache in (key_cache, value_cache))
        return caches, (page_stride // unit, head_stride // unit)
