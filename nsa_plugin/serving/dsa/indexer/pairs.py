"""Score a request's draft rows two at a time, so that its index keys are read half as often.

DeepGEMM has that form on Hopper, but stock gives it each row as a request of its own. The scores
are the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from nsa_plugin.metadata import Mode
from nsa_plugin.serving.batch import Batch
from nsa_plugin.serving.dsa import stock
from nsa_plugin.serving.dsa.indexer.topk import INDEXER_METADATA
from nsa_plugin.serving.dsa.metadata.seams import INDEXER_SCHEDULE
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.protocols import Backend
from nsa_plugin.serving.dsa.stock import INDEXER_MODULE
from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.launch import TWO_BATCH_OVERLAP, Launch
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import calls, wraps

_SCORES = (
    "fp8_paged_mqa_logits_fn, q_fp8, kv_cache_fp8, weights, ctx_lens_2d, block_tables, "
    "schedule_metadata, max_seq_len, q_offset"
)
_SINGLY = wraps(
    f"{INDEXER_MODULE}.deepgemm_paged_mqa_logits_split", _SCORES, "Draft rows are scored in pairs."
)
_TOGETHER = calls(
    f"{INDEXER_MODULE}.deepgemm_paged_mqa_logits_native",
    f"{_SCORES}, B, next_n",
    "It scores several rows of a request together.",
)


class PairedScores(Feature[DsaModel]):
    name, switch = "draft rows scored in pairs", "indexer"
    seams = (_SINGLY, _TOGETHER, INDEXER_SCHEDULE, INDEXER_METADATA)
    conflicts = (TWO_BATCH_OVERLAP,)

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return bool(launch.flags.speculative_num_draft_tokens) and not launch.is_draft

    def obstacle(self) -> str | None:
        is_odd = self.model.backend.speculative_num_draft_tokens % 2
        return "an odd number of draft tokens" if is_odd else None

    def install(self) -> None:
        changes.wrap(_SINGLY, score_in_pairs)

    def for_backend(self, backend: Any) -> Pairs | None:
        """Under adaptive speculation, each backend has its own number of draft tokens."""
        tokens = backend.speculative_num_draft_tokens
        is_even = tokens and tokens % 2 == 0
        return Pairs(backend, self.model.selecting[0].layer_id, tokens) if is_even else None


class Pairs:
    """Serves one backend, which calls `expect` before each layer's indexer."""

    def __init__(self, backend: Backend, first_layer: int, draft_tokens: int) -> None:
        self._backend, self._first_layer, self._draft_tokens = backend, first_layer, draft_tokens
        self._rows = 0
        self._schedule: torch.Tensor | None = None

    def expect(self, layer: int, batch: Batch) -> None:
        is_verify = batch.place.mode == Mode.TARGET_VERIFY.value
        self._rows = batch.place.batch_size * self._draft_tokens if is_verify else 0
        if layer == self._first_layer:
            self._schedule = None

    def covers(self, rows: int) -> bool:
        return rows == self._rows > 0

    def schedule(self, lengths: torch.Tensor) -> torch.Tensor | None:
        """The first layer plans for all."""
        if self._schedule is None:
            holder = SimpleNamespace(paged_mqa_schedule_metadata=None)
            self._backend._refresh_paged_mqa_schedule_metadata(holder, lengths)
            self._schedule = holder.paged_mqa_schedule_metadata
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
    pairs: Any = getattr(stock.current_backend(), "pairs", None)
    if not (pairs and pairs.covers(q_offset) and lengths.numel() == q_offset):
        return score_singly(
            kernel, queries, keys, weights, lengths, page_table, schedule, width, q_offset=q_offset
        )
    lengths = lengths.view(-1, 2)
    return _TOGETHER(
        kernel,
        queries,
        keys,
        weights,
        lengths,
        page_table,
        pairs.schedule(lengths),
        width,
        q_offset=q_offset,
        B=len(lengths),
        next_n=2,
    )
