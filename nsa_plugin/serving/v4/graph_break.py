"""The one break that a prefill graph makes in each layer, in which we select and then attend.

In stock's graphs for V4, the indexer's scores and the tables of slots are as wide as the context
limit. We select in the break instead, so nothing that is captured follows a length.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nsa_plugin.serving.feature import Feature, Report
from nsa_plugin.serving.launch import DATA_PARALLEL_ATTENTION, TWO_BATCH_OVERLAP, Launch, conflict
from nsa_plugin.serving.model import F
from nsa_plugin.serving.stock import changes, context
from nsa_plugin.serving.stock.batches import is_prefill
from nsa_plugin.serving.stock.seam import reads, wraps
from nsa_plugin.serving.v4 import costs
from nsa_plugin.serving.v4.attention import WindowPrefill, own_heads
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.stock import MODEL_MODULE

_BREAK = wraps(
    f"{MODEL_MODULE}.bcg_deepseek_v4_attention_with_output",
    "...",
    "In a prefill graph's break we select too, and attention writes straight into its result.",
)
_LIVE_ROWS = reads(
    "sglang.srt.model_executor.forward_batch_info.ForwardBatch."
    "global_num_token_non_padded_cpu|num_token_non_padded_cpu",
    "It counts a layer's rows, which under V4.1's bounded replay are not the batch's new tokens.",
)


class AttentionInGraphs(Feature[V4Model]):
    """Stock's break would copy our result, with its padded heads.

    Under V4.1's bounded replay, the later layers run from graphs even in an eager prefill.
    """

    name, switch, needs = "attention in prefill graphs", "prefill", (WindowPrefill,)
    seams = (
        _BREAK,
        _LIVE_ROWS,
        *context.BREAK_SEAMS,
        reads(
            f"{MODEL_MODULE}.deepseek_v4_attention_with_output",
            "It is the body of stock's break, whose steps we follow.",
            mirrored=True,
        ),
    )
    conflicts = (
        DATA_PARALLEL_ATTENTION,
        TWO_BATCH_OVERLAP,
        conflict(
            "this kind of prefill graph has no breaks",
            lambda launch: (
                launch.flags.cuda_graph_config.prefill.backend not in ("disabled", "breakable")
            ),
        ),
        conflict(
            "under encoder replay, stock's break also saves each request's window",
            lambda launch: getattr(launch.flags, "enable_encoder_swa_bounded_replay", False),
        ),
    )
    was_captured = False

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return not launch.is_draft

    def install(self) -> None:
        attention = self.model.get(WindowPrefill)
        assert attention is not None, "we need it"
        self._attention = attention
        self._graph_break = context.graph_break(self._select_and_attend)
        changes.wrap(_BREAK, _capture_break)

    def reports(self) -> list[Report]:
        return super().reports() if self.was_captured else []

    def capture(
        self,
        backend: Any,
        q: torch.Tensor,
        kv: torch.Tensor,
        out: torch.Tensor,
        layer_id: int,
        ratio: int,
        sinks: torch.Tensor,
        save_kv_cache: bool,
    ) -> None:
        """Capture what the host need not launch in each replay, and then break the graph."""
        self.was_captured = True
        if save_kv_cache:
            backend.store_cache(layer_id, kv, context.replayed_batch())
        q, out = own_heads(q, self.model.heads), own_heads(out, self.model.heads)
        is_small = len(q) <= costs.MAX_CAPTURED_QUERY_ROWS
        if is_small:
            out.zero_()  # for its rows of padding
        before_break, backend.batch.before_break = backend.batch.before_break, None
        selecting = before_break(is_small) if before_break else ()
        self._graph_break(backend, layer_id, ratio, q, sinks, out, is_small, *selecting)

    def _select_and_attend(
        self,
        backend: Any,
        layer_id: int,
        ratio: int,
        q: torch.Tensor,
        sinks: torch.Tensor,
        out: torch.Tensor,
        is_zeroed: bool,
        *selecting: Any,
    ) -> None:
        batch, tables = backend.batch, backend.tables
        if selecting:
            select, *inputs = selecting
            select(batch, tables, *inputs)
        rows = live_rows(min(q.shape[0], tables.swa_page_indices.shape[0]))
        if not is_zeroed and rows < out.shape[0]:
            out[rows:].zero_()
        self._attention.attend_into(out, batch, tables, layer_id, ratio, q, sinks, rows)


def live_rows(rows: int) -> int:
    """In a break, return how many of the first `rows` are not padding."""
    live = getattr(context.replayed_batch(), _LIVE_ROWS.name)
    return rows if live is None else min(rows, live)


def capturing_feature(kind: type[F]) -> tuple[Any, F | None]:
    """Return the backend that is about to break its graph, and for a prefill its feature."""
    backend = context.ATTENTION_BACKEND()
    model = getattr(backend, "served_model", None)
    if model is None or not is_prefill(context.replayed_batch().forward_mode):
        return backend, None
    return backend, model.get(kind)


def _capture_break(stock_break: Callable[..., None], *call: Any) -> None:
    backend, feature = capturing_feature(AttentionInGraphs)
    if feature is None:
        return stock_break(*call)
    return feature.capture(backend, *call)
