"""The backend for DeepSeek-V4: stock's, with our compressor under its plans and paged state."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
from sglang.srt.speculative.ragged_verify import ragged_verify_compact_enabled

from nsa_plugin.counters import BATCHES
from nsa_plugin.kernels.compress import compress_into_cache
from nsa_plugin.serving.family import refuse_determinism
from nsa_plugin.serving.log import warn_once
from nsa_plugin.serving.route import WORK, Work
from nsa_plugin.serving.stock.batches import MODES
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.v4 import stock as compat
from nsa_plugin.verify.compress import check_compress
from nsa_plugin.verify.report import Place

if TYPE_CHECKING:
    from nsa_plugin.serving.verifier.graphs import GraphWatcher

MAILBOX_ROWS = 2048
"""4 MiB. A step with more rows in its plan gets a fresh mailbox, which costs a launch."""
ONLINE = "online ratio-128 compression"
MAX_PREFILL = 8192
"""At ratio 128, past this many tokens the input is out of L2, and stock's wider reads win."""


class _Step(NamedTuple):
    batch: ForwardBatch
    layer_id: int


class PluginV4Backend(DeepseekV4AttnBackend):
    def setup(self, watcher: GraphWatcher | None, invariant: bool = False) -> None:
        """Stands in for a constructor: the object is stock's, with its class replaced."""
        self._watcher, self._invariant = watcher, invariant
        self._longest_prefill = math.inf if invariant else MAX_PREFILL
        self._online = envs.SGLANG_OPT_USE_ONLINE_COMPRESS.get()
        self._mailbox = torch.zeros(MAILBOX_ROWS * 512, dtype=torch.int32, device=self.device)
        self._graph_work: dict[tuple[object, int], Work] = {}
        self.has_compressed = False
        self.is_ragged = ragged_verify_compact_enabled()
        self.uncovered: list[str] = []
        """The variants in use that our compressor lacks, as far as they are known by now."""
        if fp4 := compat.foreign_store({"use_fp4_indexer": self.enable_deepseek_v4_fp4_indexer}):
            self.uncovered.append(fp4)
        if self._online:
            self.uncovered.append(ONLINE)

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata(forward_batch)
        WORK.put(self, Work(is_graph=False))
        self._count_batch(forward_batch.extend_num_tokens or 0)

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        super().init_forward_metadata_out_graph(forward_batch, in_capture)
        graph = MODES.get(forward_batch.forward_mode), forward_batch.batch_size
        if in_capture:
            WORK.put(self, self._graph_work.setdefault(graph, Work(is_graph=True)))
            return
        self._count_batch(forward_batch.batch_size)
        if work := self._graph_work.get(graph):
            work.replay.add()

    def prepare_forward_metadata_for_breakable_cuda_graph_replay(
        self, capture_metadata: object, forward_batch: ForwardBatch, **options: object
    ) -> None:
        super().prepare_forward_metadata_for_breakable_cuda_graph_replay(
            capture_metadata, forward_batch, **options
        )
        self._count_batch(forward_batch.extend_num_tokens or 0)

    def _count_batch(self, tokens: int) -> None:
        """The draft model has no compressor, and so is never counted."""
        if self.has_compressed:
            is_shared = self.uncovered or tokens > self._longest_prefill
            BATCHES.add("compressor", "fused and stock" if is_shared else "fused")

    def forward_unified(
        self, x: torch.Tensor, forward_batch: ForwardBatch, layer_id: int, compressor: object
    ) -> None:
        """Note the batch and the layer, which stock does not pass on to the compressor."""
        self._step = _Step(forward_batch, layer_id)
        try:
            super().forward_unified(x, forward_batch, layer_id, compressor)
        finally:
            del self._step

    forward_core_compressor = forward_indexer_compressor = forward_unified

    def _forward_compress_all_in_one(self, **call: Any) -> None:
        ratio = call["compress_ratio"]
        foreign = ONLINE if self._online and ratio == 128 else compat.foreign_store(call)
        if foreign and self._invariant:
            refuse_determinism(f"stock's compressor would serve {foreign}")
        if foreign and foreign not in self.uncovered:
            self.uncovered.append(foreign)
            warn_once(f"left to stock: {foreign}, which our compressor lacks")
        if foreign or (ratio == 128 and len(call["kv_score_input"]) > self._longest_prefill):
            return super()._forward_compress_all_in_one(**call)

        batch, layer_id = self._step
        self.has_compressed = True
        plan = self._get_paged_compress_metadata(ratio)
        groups, writes = (plan.plan_d, None) if plan.is_decode else (plan.plan_c, plan.plan_w)
        kv_score, out_loc, cache = call["kv_score_input"], call["out_loc"], call["kv_cache"]
        state = call["kv_score_buffer"].view(-1, kv_score.shape[1])
        norm, page_size = call["norm"], call["page_size"]
        ape, freqs_cis = call["ape"], call["freqs_cis_cache"]
        # The adapter has seen to it that a verify step fits in the ring beside the window it reads.
        # But in a ragged step, padding makes the last request longer than any draft.
        disjoint = plan.is_decode or (batch.forward_mode.is_target_verify() and not self.is_ragged)
        compress_into_cache(
            kv_score,
            state,
            groups,
            writes,
            ape,
            norm.weight,
            freqs_cis,
            out_loc,
            cache,
            ratio=ratio,
            page_size=page_size,
            eps=norm.variance_epsilon,
            disjoint=disjoint,
            mailbox=self._mailbox,
            invariant=self._invariant,
        )
        if self._watcher and disjoint:
            kind = "target_verify" if batch.forward_mode.is_target_verify() else "decode"
            name = f"layer {layer_id} {'indexer' if call['is_indexer'] else 'attention'}"
            check = partial(
                check_compress,
                Place(kind, batch.batch_size),
                name,
                state,
                cache,
                page_size,
                (ape, norm.weight, freqs_cis, norm.variance_epsilon),
            )
            inputs = [kv_score, out_loc, groups]
            if writes is not None:
                inputs.append(writes)
            self._watcher.record((id(self), name), kind, check, *inputs)
