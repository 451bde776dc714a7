"""What the verifier is told of each selection and attention. `verify/` has the comparisons."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from nsa_plugin.serving.block_sparse.batch import BlockBatch
from nsa_plugin.serving.block_sparse.model import BlockSparseModel
from nsa_plugin.serving.verifier.checks import Compare, Op, sampled_rows
from nsa_plugin.verify.block_attention import compare_attention, compare_gathered
from nsa_plugin.verify.block_rows import SampledRows
from nsa_plugin.verify.block_selection import compare_blocks
from nsa_plugin.verify.comparison import Comparison
from nsa_plugin.verify.report import Place

if TYPE_CHECKING:
    from nsa_plugin.serving.block_sparse.sparse import Kv


def _on_sampled_rows(compare: Compare, of_attention: bool) -> Compare:
    """The rows are looked up when the check runs, which in a graph is after each replay."""

    def on_rows(
        place: Place, name: str, batch: BlockBatch, count: int, *arguments: Any
    ) -> list[Comparison]:
        raw = batch.raw
        if of_attention and batch.own_keys:
            raw = raw.in_own_keys()
        rows = torch.arange(count, device=raw.lengths.device)[sampled_rows(count)]
        return [*compare(place, name, SampledRows.of(raw, rows), *arguments)]

    return on_rows


_SELECTION = Op("block selection", "selection", _on_sampled_rows(compare_blocks, False))
_GATHERED = Op("gathered pages", "gathered slots", _on_sampled_rows(compare_gathered, True))
_ATTENTION = Op("attention", "attention", _on_sampled_rows(compare_attention, True), may_hold=False)
"""Qwen's gate is then applied in place."""


def selection(
    model: BlockSparseModel,
    batch: BlockBatch,
    layer_id: int,
    q: torch.Tensor,
    keys: torch.Tensor,
    blocks: torch.Tensor,
) -> None:
    shared = (batch, len(q), model.rule, keys)
    by_row = (q, blocks.transpose(0, 1))
    model.selection_checks.call(_SELECTION, batch.place, layer_id, shared, by_row)


def attention(
    model: BlockSparseModel,
    batch: BlockBatch,
    layer_id: int,
    q: torch.Tensor,
    kv: Kv,
    scale: float,
    blocks: torch.Tensor,
    gathered: torch.Tensor,
    out: torch.Tensor,
) -> None:
    shared, blocks = (batch, len(q), model.rule.block_size), blocks.transpose(0, 1)
    by_row = (blocks, gathered.transpose(0, 1))
    model.checks.call(_GATHERED, batch.place, layer_id, (*shared, len(kv.k)), by_row)
    inputs = (*shared, kv.k, kv.v, scale * kv.k_scale, kv.v_scale)
    model.checks.call(_ATTENTION, batch.place, layer_id, inputs, (blocks, q, out))
