"""Put the fast kernels that were chosen for a model into its backends and layers."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from nsa_plugin.kernels.attention.store import store_fp8_kv
from nsa_plugin.serving.dsa import seams
from nsa_plugin.serving.dsa.choice import Choice
from nsa_plugin.serving.dsa.fast_backend import Kernels, PluginFastBackend
from nsa_plugin.serving.dsa.graph_front import GraphFront, capture_front
from nsa_plugin.serving.dsa.indexer import FusedIndexer
from nsa_plugin.serving.dsa.overlap import Overlap
from nsa_plugin.serving.dsa.pairs import Pairs, score_in_pairs
from nsa_plugin.serving.dsa.prefill_graphs import PrefillGraphs
from nsa_plugin.serving.dsa.spot_checks import SpotChecks
from nsa_plugin.serving.dsa.topk import keep_selection, select_in_place
from nsa_plugin.serving.dsa.warm_up import warm_up
from nsa_plugin.serving.features import Report
from nsa_plugin.serving.hooks import around

if TYPE_CHECKING:
    from nsa_plugin.serving.graphs import GraphWatcher

_hook_once = functools.cache(around)


class FastPath:
    """Serves one model, the target or the draft. Making it takes over the model's layers."""

    def __init__(self, choice: Choice, backend: Any, watcher: GraphWatcher | None) -> None:
        self.choice, self._watcher = choice, watcher
        self._kernels = Kernels(
            choice.rank,
            gathered_decode=choice.runs(seams.GATHERED_DECODE),
            gathered_prefill=choice.runs(seams.GATHERED_PREFILL),
            masked_prefill=choice.runs(seams.MASKED_PREFILL),
            topk_decode=choice.runs(seams.TOPK_DECODE),
            topk_prefill=choice.runs(seams.TOPK_PREFILL),
            deterministic=choice.deterministic,
        )
        selecting = [layer for layer in choice.layers if not layer.skip_topk] or choice.layers
        self._selecting_ids = [layer.layer_id for layer in selecting]
        self._overlap = Overlap(selecting) if choice.runs(seams.OVERLAP) else None
        self._graphs = PrefillGraphs(choice.layers) if choice.runs(seams.MASKED_PREFILL) else None
        self._front = GraphFront(choice.indexers) if choice.runs(seams.GRAPH_FRONT) else None
        self._hook_stock()
        if choice.runs(seams.FP8_STORE):
            backend.token_to_kv_pool._write_mla_kv_buffer = _store
        fused = choice.indexers if choice.runs(seams.INDEXER_FRONT) else []
        checks = self._front_checks()
        for indexer in fused:
            indexer.__class__ = FusedIndexer
            indexer.setup(checks, self._overlap)
        if choice.deterministic:
            for layer in choice.layers:
                layer._use_min_latency_q_b_gemm = False  # it serves batches of up to 16 rows only
        index_heads, device = fused[0].n_heads if fused else 0, backend.req_to_token.device
        warm_up(self._kernels, choice.runs(seams.FP8_STORE), index_heads, device)

    def take_over(self, step: Any) -> None:
        """`step` is a `PluginBackend` of this model."""
        pairs, draft_tokens = None, step.speculative_num_draft_tokens
        if self.choice.runs(seams.PAIRED_SCORES) and draft_tokens and draft_tokens % 2 == 0:
            pairs = Pairs(self._selecting_ids[0], draft_tokens)
        step.__class__ = PluginFastBackend
        step.setup_fast(self._kernels, self._checks(), self._overlap, pairs, self._graphs)

    def reports(self, has_decode_graphs: bool) -> list[Report]:
        """Once graphs are captured. A feature that lives in graphs is idle without them."""
        idle = {}
        if not has_decode_graphs:
            idle[seams.OVERLAP.name] = seams.NO_DECODE_GRAPHS
        if self._front and not self._front.was_captured:
            idle[seams.GRAPH_FRONT.name] = "no breakable one was captured"
        reports = [
            Report.left(r.feature, idle[r.feature]) if r.active and r.feature in idle else r
            for r in self.choice.reports()
        ]
        if self._graphs:
            obstacle = self._graphs.obstacle()
            reports.append(Report(seams.MASKED_IN_GRAPHS, not obstacle, obstacle or ""))
        return reports

    def _checks(self) -> SpotChecks | None:
        """Layers that share an index run only some of our kernels, so they are not sampled."""
        return SpotChecks(self._watcher, self._selecting_ids) if self._watcher else None

    def _front_checks(self) -> SpotChecks | None:
        """The front treats all tokens alike, so in a sample the target stands for the draft."""
        samples = self._watcher and self._watcher.verifier.is_sampling
        return None if samples and self.choice.is_draft else self._checks()

    def _hook_stock(self) -> None:
        if self.choice.runs(seams.TOPK_PREFILL):
            _hook_once(seams.PREFILL_TOPK, select_in_place)
        if self.choice.runs(seams.GRAPH_FRONT):
            _hook_once(seams.INDEXER_PAUSE, capture_front)
        if self.choice.runs(seams.PAIRED_SCORES):
            _hook_once(seams.DECODE_SCORES, score_in_pairs)
        if self.choice.runs(seams.MASKED_PREFILL):
            _hook_once(seams.PREFILL_TOPK, keep_selection)


def _store(
    cache: torch.Tensor, slots: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor
) -> None:
    # Slot 0 takes the padding rows, whose values may be NaN, and stock's kernels may read it.
    parts = (k_nope.flatten(1), k_rope.flatten(1))
    store_fp8_kv(*parts, cache.flatten(1), slots.contiguous(), first_slot=1)
