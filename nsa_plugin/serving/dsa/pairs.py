"""Score a request's draft rows two at a time, so that its index keys are read half as often.

DeepGEMM has that form on Hopper, but stock gives it each row as a request of its own. The scores
are the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.attention.dsa import dsa_indexer as stock
from sglang.srt.model_executor.forward_context import get_attn_backend

from nsa_plugin.kernels.select.indexer import PAGE_SIZE
from nsa_plugin.serving.protocols import ForwardBatch


class Pairs:
    """Serves one backend, which calls `expect` before each layer's indexer."""

    def __init__(self, first_layer: int, draft_tokens: int) -> None:
        self._first_layer, self._draft_tokens = first_layer, draft_tokens
        self._rows = 0
        self._schedule: torch.Tensor | None = None

    def expect(self, layer: int, batch: ForwardBatch) -> None:
        is_verify = batch.forward_mode.is_target_verify()
        self._rows = batch.batch_size * self._draft_tokens if is_verify else 0
        if layer == self._first_layer:
            self._schedule = None

    def covers(self, rows: int) -> bool:
        return rows == self._rows > 0

    def schedule(self, lengths: torch.Tensor) -> torch.Tensor:
        """The first layer plans for all."""
        if self._schedule is None:
            workers = stock.deep_gemm.get_num_sms()
            self._schedule = stock.deep_gemm.get_paged_mqa_logits_metadata(
                lengths, PAGE_SIZE, workers
            )
        return self._schedule


def score_in_pairs(
    score_singly: Callable[..., torch.Tensor],
    kernel: Callable[..., torch.Tensor],
    queries: torch.Tensor,
    keys: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    page_table: torch.Tensor,
    schedule: torch.Tensor,
    width: int,
    *,
    q_offset: int,
) -> torch.Tensor:
    """Wraps stock's call of DeepGEMM. Rows from `q_offset` on are padding."""
    pairs: Any = getattr(get_attn_backend(), "pairs", None)
    shared = (kernel, queries, keys, weights)
    if not (pairs and pairs.covers(q_offset) and lengths.numel() == q_offset):
        return score_singly(*shared, lengths, page_table, schedule, width, q_offset=q_offset)
    lengths = lengths.view(-1, 2)
    return stock.deepgemm_paged_mqa_logits_native(
        *shared,
        lengths,
        page_table,
        pairs.schedule(lengths),
        width,
        q_offset=q_offset,
        B=len(lengths),
        next_n=2,
    )
