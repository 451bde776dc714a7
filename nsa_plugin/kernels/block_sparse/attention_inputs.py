"""The arguments of `block_sparse_attention`, as its kernels take them, and their checks."""

from __future__ import annotations

from typing import NamedTuple

import torch

from nsa_plugin.kernels.common.checks import (
    BF16,
    INDEX,
    INT32,
    check_aligned,
    check_int,
    check_scale,
    check_tensor,
)

WIDTHS = (128, 256)
MAX_ROWS, MAX_HEADS, MAX_PAGE_SIZE, MAX_TOKENS = 2**20, 1024, 2**16, 2**28
MAX_SELECTED_TOKENS = 2**24
_CACHE_TYPES = (torch.bfloat16, torch.float8_e4m3fn)


class Attending(NamedTuple):
    """See `block_sparse_attention`."""

    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    blocks: torch.Tensor
    page_table: torch.Tensor
    cu_rows: torch.Tensor | None
    seq_lens: torch.Tensor
    table_rows: torch.Tensor | None
    scale: float
    k_scale: float
    v_scale: float
    block_size: int
    page_size: int
    token_table: bool

    @property
    def group(self) -> int:
        """The query heads of one KV head."""
        return self.q.shape[1] // self.k_cache.shape[1]

    @property
    def is_fp8(self) -> bool:
        return self.k_cache.dtype == torch.float8_e4m3fn

    @property
    def entry_tokens(self) -> int:
        """An entry of the table stands for so many tokens."""
        return 1 if self.token_table else self.page_size

    @property
    def table_tokens(self) -> int:
        return self.page_table.shape[1] * self.entry_tokens

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: t for name, t in self._asdict().items() if isinstance(t, torch.Tensor)}

    def check(self) -> None:
        self._check_queries_and_caches()
        (rows, _, _), device = self.q.shape, self.q.device
        check_int("page_size", self.page_size, 1, MAX_PAGE_SIZE)
        check_int("block_size", self.block_size, 1, self.page_size)
        if self.page_size % self.block_size:
            raise ValueError(
                f"block_size must divide page_size, got {self.block_size} and {self.page_size}"
            )
        shape = (self.k_cache.shape[1], rows, None)
        check_tensor("blocks", self.blocks, shape, INT32, device, strided=True)
        most_blocks = MAX_SELECTED_TOKENS // self.block_size
        check_int("the width of blocks", self.blocks.shape[2], 0, most_blocks)
        check_requests(self.q, self.page_table, self.cu_rows, self.seq_lens, self.table_rows)
        check_int("the tokens in a row of page_table", self.table_tokens, 0, MAX_TOKENS)
        for name in ("scale", "k_scale", "v_scale"):
            check_scale(name, getattr(self, name))
        check_scale("scale times k_scale", self.scale * self.k_scale)

    def _check_queries_and_caches(self) -> None:
        q, k_cache, v_cache = self.q, self.k_cache, self.v_cache
        check_tensor("q", q, (None, None, None), BF16, strided=True)
        rows, heads, width = q.shape
        if width not in WIDTHS:
            raise ValueError(f"q must have heads of 128 or 256 channels, got {width}")
        check_int("the rows of q", rows, 0, MAX_ROWS)
        check_int("the heads of q", heads, 1, MAX_HEADS)
        check_tensor("k_cache", k_cache, (None, None, width), _CACHE_TYPES, q.device, strided=True)
        check_tensor("v_cache", v_cache, k_cache.shape, (k_cache.dtype,), q.device, strided=True)
        slots, kv_heads, _ = k_cache.shape
        check_int("the slots of k_cache", slots, 0)
        if not kv_heads or heads % kv_heads:
            raise ValueError(f"k_cache has {kv_heads} heads, which cannot share {heads} of q")
        check_aligned("q", q, 16)
        check_aligned("k_cache", k_cache, 16)
        check_aligned("v_cache", v_cache, 16)


def check_requests(
    q: torch.Tensor,
    page_table: torch.Tensor,
    cu_rows: torch.Tensor | None,
    seq_lens: torch.Tensor,
    table_rows: torch.Tensor | None,
) -> None:
    """Attention and selection describe a batch alike."""
    rows, device = q.shape[0], q.device
    _check_each_request("seq_lens", seq_lens, None, device)
    requests = seq_lens.shape[0]
    check_int("the length of seq_lens", requests, 0, MAX_ROWS)
    if cu_rows is not None:
        check_tensor("cu_rows", cu_rows, (requests + 1,), INDEX, device)
    elif rows and (not requests or rows % requests):
        raise ValueError(f"seq_lens has {requests} requests, which cannot share {rows} rows")
    if table_rows is not None:
        _check_each_request("table_rows", table_rows, requests, device)
    shape = (requests if table_rows is None else None, None)
    check_tensor("page_table", page_table, shape, INT32, device, strided=True)
    check_int("the rows of page_table", page_table.shape[0], 0)


def _check_each_request(
    name: str, values: torch.Tensor, requests: int | None, device: torch.device
) -> None:
    """Any stride is fine, so that a batch with an entry for each draft row needs no copy."""
    if isinstance(values, torch.Tensor) and values.ndim == 1 and not values.is_contiguous():
        check_tensor(name, values[:, None], (requests, 1), INDEX, device, strided=True)
    else:
        check_tensor(name, values, (requests,), INDEX, device)
