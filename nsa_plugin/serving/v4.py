"""The backend for DeepSeek-V4: stock's, with our compressor under its plans and paged state."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend

from nsa_plugin.kernels.compress import compress_into_cache
from nsa_plugin.serving import versions
from nsa_plugin.serving.buffers import MODES
from nsa_plugin.serving.hooks import warn_once
from nsa_plugin.verify.in_graph import check_compress

if TYPE_CHECKING:
    from nsa_plugin.serving.watch import GraphWatcher

MAILBOX_ROWS = 2048
"""4 MiB. A step with more rows in its plan gets a fresh mailbox, which costs a launch."""
ONLINE = "online ratio-128 compression"
LONGEST_PREFILL = 8192
"""At ratio 128, past this many tokens the input is out of L2, and stock's wider reads win."""


class PluginV4Backend(DeepseekV4AttnBackend):
    def setup(self, watcher: GraphWatcher | None) -> None:
        """Stands in for a constructor: the object is stock's, with its class replaced."""
        versions.require_v4_draft_depth(self.speculative_num_draft_tokens)
        self._watcher = watcher
        self._online = envs.SGLANG_OPT_USE_ONLINE_COMPRESS.get()
        self._mailbox = torch.zeros(MAILBOX_ROWS * 512, dtype=torch.int32, device=self.device)

    def uncovered(self) -> list[str]:
        """Name the variants in use that our compressor lacks, as far as they are known by now."""
        fp4 = versions.foreign_store({"use_fp4_indexer": self.enable_deepseek_v4_fp4_indexer})
        ratios = set(self.model_runner.model_config.hf_config.compress_ratios) - {0, 4, 128}
        names = (fp4, self._online and ONLINE, *(f"ratio {ratio}" for ratio in sorted(ratios)))
        return [name for name in names if name]

    def forward_unified(self, x: Any, forward_batch: Any, layer_id: int, compressor: Any) -> None:
        """Note the batch and the layer, which stock does not pass on to the compressor."""
        self._step = forward_batch, layer_id
        try:
            super().forward_unified(x, forward_batch, layer_id, compressor)
        finally:
            del self._step

    forward_core_compressor = forward_indexer_compressor = forward_unified

    def _forward_compress_all_in_one(self, **call: Any) -> None:
        ratio = call["compress_ratio"]
        foreign = ONLINE if self._online and ratio == 128 else versions.foreign_store(call)
        if foreign and foreign not in self.uncovered():
            warn_once(f"left to stock: {foreign}, which our compressor lacks")
        if foreign or (ratio == 128 and len(call["kv_score_input"]) > LONGEST_PREFILL):
            return super()._forward_compress_all_in_one(**call)

        batch, layer_id = self._step
        plan = self._get_paged_compress_metadata(ratio)
        groups, writes = plan[1], None if plan.is_decode else plan[2]
        kv_score, out_loc, cache = call["kv_score_input"], call["out_loc"], call["kv_cache"]
        state = call["kv_score_buffer"].view(-1, kv_score.shape[1])
        norm, page_size = call["norm"], call["page_size"]
        weights = (call["ape"], norm.weight, call["freqs_cis_cache"])
        # `setup` has seen to it that a verify step fits in the ring beside the window it reads.
        disjoint = plan.is_decode or batch.forward_mode.is_target_verify()
        compress_into_cache(
            *(kv_score, state, groups, writes, *weights, out_loc, cache),
            ratio=ratio,
            page_size=page_size,
            eps=norm.variance_epsilon,
            disjoint=disjoint,
            mailbox=self._mailbox,
        )
        if self._watcher and disjoint:
            kind = MODES[batch.forward_mode].value if batch.forward_mode in MODES else "decode"
            name = f"layer {layer_id} {'indexer' if call['is_indexer'] else 'attention'}"
            check = partial(
                check_compress,
                *((kind, batch.batch_size, None), name, state, cache, page_size),
                (*weights, norm.variance_epsilon),
            )
            inputs = (kv_score, out_loc, groups) + (() if writes is None else (writes,))
            self._watcher.record((id(self), name), kind, check, *inputs)
