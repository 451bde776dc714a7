"""In a prefill graph, V4.1 compresses and selects in the break that a layer makes for attention.

Stock makes a second break for that, in which the host also launches the indexer's projections.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nsa_plugin.serving.feature import Feature, Report
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.ranks.shares import Rows
from nsa_plugin.serving.stock import changes, context
from nsa_plugin.serving.stock.seam import calls, reads, wraps
from nsa_plugin.serving.v4.batch import V4Batch
from nsa_plugin.serving.v4.graph_break import AttentionInGraphs, capturing_feature, live_rows
from nsa_plugin.serving.v4.model import V41Model
from nsa_plugin.serving.v4.stock import BACKEND, MODEL_MODULE, V41_FORM
from nsa_plugin.serving.v4.v41_indexer import stock
from nsa_plugin.serving.v4.v41_indexer.prefill import Fp4Prefill, project_rows
from nsa_plugin.serving.v4.v41_indexer.selection import Projected

_BREAK = wraps(
    f"{MODEL_MODULE}.bcg_deepseek_v4_low_ratio_sources",
    "...",
    "V4.1's layers make one break in a prefill graph, and their index queries are captured.",
    **V41_FORM,
)


class SelectionInGraphs(Feature[V41Model]):
    """Under bounded replay, the later layers run from graphs even in an eager prefill."""

    name, switch = "FP4 selection in prefill graphs", "indexer"
    needs = (AttentionInGraphs, Fp4Prefill)
    seams = (
        _BREAK,
        reads(
            f"{MODEL_MODULE}.deepseek_v4_low_ratio_sources",
            "It is the body of stock's break, whose steps we follow.",
            mirrored=True,
            **V41_FORM,
        ),
        calls(
            f"{BACKEND}.forward_low_ratio_sources",
            "layer, x, q_lora, positions, forward_batch, run_compressor, run_indexer",
            "It runs V4.1's compressor.",
            **V41_FORM,
        ),
    )
    _was_captured = False

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return not launch.is_draft

    def install(self) -> None:
        selection = self.model.get(Fp4Prefill)
        assert selection is not None, "we need it"
        self._selection = selection
        changes.wrap(_BREAK, _defer_break)

    def reports(self) -> list[Report]:
        return super().reports() if self._was_captured else []

    def before_break(
        self,
        backend: Any,
        layer: Any,
        x: torch.Tensor,
        q_lora: torch.Tensor,
        positions: torch.Tensor,
        captures_queries: bool,
    ) -> tuple:
        """Return a function for the break, and its arguments after the batch and tables."""
        self._was_captured, q, weights = True, None, None
        if layer.indexer is not None:
            weights = stock.weights(layer, x)
            q = stock.queries(layer, q_lora, positions) if captures_queries else None
        return self._in_break, backend, layer, x, q_lora, positions, q, weights

    def _in_break(
        self,
        batch: V4Batch,
        _tables: Any,
        backend: Any,
        layer: Any,
        x: torch.Tensor,
        q_lora: torch.Tensor,
        positions: torch.Tensor,
        q: torch.Tensor | None,
        weights: torch.Tensor | None,
    ) -> None:
        live = slice(0, live_rows(x.shape[0]))
        if layer.compressor is not None:
            backend.forward_low_ratio_sources(
                layer=layer,
                x=x[live],
                q_lora=None,
                positions=positions[live],
                forward_batch=context.replayed_batch(),
                run_indexer=False,
            )
        if weights is None:
            return

        def project(rows: Rows | None) -> Projected:
            if q is None:
                return project_rows(layer, q_lora[live], positions[live], weights, rows)
            return (rows.of_tensor(q), rows.of_tensor(weights)) if rows else (q, weights)

        self._selection.select_projected(batch, backend.forward_metadata, layer, project)


def _defer_break(stock_break: Callable[..., None], *call: Any) -> None:
    backend, feature = capturing_feature(SelectionInGraphs)
    if feature is None:
        return stock_break(*call)
    backend.batch.before_break = partial(feature.before_break, backend, *call)
