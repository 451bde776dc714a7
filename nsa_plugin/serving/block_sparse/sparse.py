"""Selecting blocks and attending to them. They are one feature, since stock's formats differ."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch

from nsa_plugin.kernels.block_sparse.attention import block_sparse_attention
from nsa_plugin.serving.block_sparse import checks
from nsa_plugin.serving.block_sparse.batch import BlockBatch, Tables
from nsa_plugin.serving.block_sparse.model import BlockSparseModel
from nsa_plugin.serving.block_sparse.warm_up import warm_up
from nsa_plugin.serving.feature import Feature

if TYPE_CHECKING:
    from nsa_plugin.serving.block_sparse.split import SplitBlocks


class Kv(NamedTuple):
    """A layer's keys and values, each [slots, KV heads, width]."""

    k: torch.Tensor
    v: torch.Tensor
    k_scale: float = 1.0
    v_scale: float = 1.0


class BlockSparse(Feature[BlockSparseModel]):
    split: SplitBlocks | None = None
    """That feature sets it."""

    def warm_up(self) -> None:
        warm_up(self.model)

    def select(
        self, batch: BlockBatch, layer_id: int, q: torch.Tensor, keys: torch.Tensor
    ) -> torch.Tensor:
        """Return the blocks of the batch's real rows. See `BlockSparseModel.select`."""
        if q.shape[0] > batch.rows:
            q = q[: batch.rows]
        batch.count("top-k", "blocks")
        if batch.split and self.split:
            blocks = self.split.select_blocks(batch, layer_id, q, keys)
        else:
            blocks = self.select_rows(q, keys, batch.tables)
        if self.model.selection_checks.is_on:
            checks.selection(self.model, batch, layer_id, q, keys, blocks)
        return blocks

    def select_rows(self, q: torch.Tensor, keys: torch.Tensor, tables: Tables) -> torch.Tensor:
        return self.model.select(q, keys, tables)

    def attend(
        self,
        batch: BlockBatch,
        layer_id: int,
        q: torch.Tensor,
        kv: Kv,
        blocks: torch.Tensor,
        scale: float,
        out: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return [rows, heads * width]. Rows past those of `blocks` are padding, and give zeros.

        `out` is the place that a prefill graph has for the result, if any.
        """
        model, tables, rows = self.model, batch.tables, blocks.shape[1]
        whole = mixed = q.new_empty(q.shape) if out is None else out.view(q.shape)
        if q.shape[0] > rows:
            whole[rows:].zero_()
            q, mixed = q[:rows], whole[:rows]
        gathered = blocks.new_empty(blocks.shape) if model.checks.is_on else None
        batch.count("attention", "block_sparse")
        block_sparse_attention(
            q,
            kv.k,
            kv.v,
            blocks,
            (batch.own_keys or tables).pages,
            tables.cu_rows,
            tables.seq_lens,
            scale,
            block_size=model.rule.block_size,
            page_size=model.layout.page_size,
            k_scale=kv.k_scale,
            v_scale=kv.v_scale,
            invariant=model.deterministic,
            gathered=gathered,
            out=mixed,
        )
        if gathered is not None:
            checks.attention(model, batch, layer_id, q, kv, scale, blocks, gathered, mixed)
        return whole.flatten(1)


class BlockPrefill(BlockSparse):
    name, switch = "block-sparse prefill", "prefill"


class BlockDecode(BlockSparse):
    """It also serves the steps of speculation: draft, verify and draft extend."""

    name, switch = "block-sparse decode", "decode"
