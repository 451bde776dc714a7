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


class PluginV4Backend(DeepseekV4AttnBackend):
    def setup(self, watcher: GraphWatcher | None) -> None:
        """Stands in for a constructor: the object is stock's, with its class replaced."""
        if (self.speculative_num_draft_tokens or 0) > versions.MAX_V4_DRAFT_TOKENS:
            raise ValueError(
                f"--speculative-num-draft-tokens is {self.speculative_num_draft_tokens}, but "
                f"DeepSeek-V4 on SGLang {versions.SGLANG} is only right up to "
                f"{versions.MAX_V4_DRAFT_TOKENS}: {versions.V4_DRAFT_LIMIT_REASON}"
            )
        self._watcher = watcher
        self._online = envs.SGLANG_OPT_USE_ONLINE_COMPRESS.get()
        self._mailbox = torch.zeros(MAILBOX_ROWS * 512, dtype=torch.int32, device=self.device)

    def left_to_stock(self) -> list[str]:
        fp4 = versions.foreign_store({"use_fp4_indexer": self.enable_deepseek_v4_fp4_indexer})
        return [name for name in (fp4, self._online and ONLINE) if name]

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
        if foreign:
            if foreign not in self.left_to_stock():
                warn_once(f"left to stock: {foreign}, which our compressor does not write")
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
