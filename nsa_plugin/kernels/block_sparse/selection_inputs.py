"""The arguments of block selection, as its kernels take them, and their checks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.block_sparse.attention_inputs import check_requests
from nsa_plugin.kernels.common.checks import (
    BF16,
    INDEX,
    check_aligned,
    check_int,
    check_tensor,
)

CHANNELS = 128
BLOCK_TOKENS = 128
"""In a block of `select_blocks`."""
POOLED_HEADS = 4
MAX_ROWS, MAX_HEADS, MAX_K, MAX_PAGE_SIZE, MAX_TOKENS = 2**20, 16, 2048, 2**16, 2**21
MAX_SCRATCH_BYTES = 256 * 2**20
"""Rows are scored in slices, so that their scores never take more."""
_LEAST_POOLED_TOKENS, _LEAST_PAGE_KEYS = 4, 8
_KEY_TYPES = (torch.bfloat16, torch.float8_e4m3fn)


class Selecting(NamedTuple):
    """See `select_blocks` and `select_pooled_blocks`."""

    q: torch.Tensor
    keys: torch.Tensor
    page_table: torch.Tensor
    cu_rows: torch.Tensor | None
    seq_lens: torch.Tensor
    positions: torch.Tensor | None
    table_rows: torch.Tensor | None
    k: int
    page_size: int
    token_table: bool
    pooled: bool
    block_size: int = BLOCK_TOKENS
    first_blocks: int = 0
    last_blocks: int = 0

    @property
    def selections(self) -> int:
        """So many selections are made for each row."""
        return 1 if self.pooled else self.q.shape[1]

    @property
    def key_tokens(self) -> int:
        """A key stands for so many tokens."""
        return self.block_size if self.pooled else 1

    @property
    def table_tokens(self) -> int:
        return self.page_table.shape[1] * (1 if self.token_table else self.page_size)

    @property
    def table_blocks(self) -> int:
        return cdiv(self.table_tokens, self.block_size)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: t for name, t in self._asdict().items() if isinstance(t, torch.Tensor)}

    def slice_rows(self, row_bytes: int) -> int:
        """Return the rows in each of as few equal slices as fit in the scratch memory."""
        rows = self.q.shape[0]
        return cdiv(rows, cdiv(rows, MAX_SCRATCH_BYTES // row_bytes))

    def slices(self, slice_rows: int) -> Iterator[tuple[int, int]]:
        """Yield each slice's first row, and the row after its last."""
        rows = self.q.shape[0]
        return ((first, min(first + slice_rows, rows)) for first in range(0, rows, slice_rows))

    def check(self) -> None:
        self._check_queries_and_keys()
        check_int("k", self.k, 1, MAX_K)
        check_int("page_size", self.page_size, 1, MAX_PAGE_SIZE)
        if self.pooled:
            check_int("block_size", self.block_size, _LEAST_POOLED_TOKENS, MAX_PAGE_SIZE)
        else:
            check_int("last_blocks", self.last_blocks, 1, self.k)
            check_int("first_blocks", self.first_blocks, 0, self.k - self.last_blocks)
        unit = self.block_size * (_LEAST_PAGE_KEYS if self.pooled else 1)
        if self.page_size % unit:
            raise ValueError(f"page_size must be a multiple of {unit}, got {self.page_size}")
        check_requests(self.q, self.page_table, self.cu_rows, self.seq_lens, self.table_rows)
        check_int("the tokens in a row of page_table", self.table_tokens, 0, MAX_TOKENS)
        if self.positions is not None:
            check_tensor("positions", self.positions, self.q.shape[:1], INDEX, self.q.device)

    def _check_queries_and_keys(self) -> None:
        q, keys = self.q, self.keys
        heads, types = (POOLED_HEADS, _KEY_TYPES) if self.pooled else (None, BF16)
        check_tensor("q", q, (None, heads, CHANNELS), types, strided=True)
        check_int("the rows of q", q.shape[0], 0, MAX_ROWS)
        check_int("the heads of q", q.shape[1], 1, MAX_HEADS)
        key_types = (q.dtype,) if self.pooled else _KEY_TYPES
        check_tensor("keys", keys, (None, 1, CHANNELS), key_types, q.device, strided=True)
        check_int("the slots of keys", keys.shape[0], 1)
        check_aligned("q", q, 16)
        check_aligned("keys", keys, 16)
