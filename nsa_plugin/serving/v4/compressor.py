"""V4's compressor as one kernel, under stock's plans and on its paged state."""

from __future__ import annotations

import math
from typing import Any

import torch

from nsa_plugin.kernels.compress import compress_into_cache
from nsa_plugin.metadata import Mode
from nsa_plugin.serving.feature import Feature, Report, refuse_determinism
from nsa_plugin.serving.launch import variable_on
from nsa_plugin.serving.log import warn_once
from nsa_plugin.serving.stock.seam import calls, overrides
from nsa_plugin.serving.v4 import stock
from nsa_plugin.serving.v4.batch import V4Batch
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.stock import BACKEND
from nsa_plugin.verify.compress import check_compress

RATIOS = {4, 128}
MAILBOX_ROWS = 2048
"""4 MiB. A step with more rows in its plan gets a fresh mailbox, which costs a launch."""
MAX_PREFILL = 8192
"""At ratio 128, past this many tokens the input is out of L2, and stock's wider reads win."""
ONLINE_COMPRESSION = variable_on("SGLANG_OPT_USE_ONLINE_COMPRESS", "online ratio-128 compression")
_LAYER = "It tells us the layer, which stock does not pass on to the compressor."


class Compressor(Feature[V4Model]):
    name, switch = "fused compressor", None
    seams = (
        *(
            overrides(f"{BACKEND}.{name}", "x, forward_batch, layer_id, compressor", _LAYER)
            for name in ("forward_unified", "forward_core_compressor", "forward_indexer_compressor")
        ),
        overrides(
            f"{BACKEND}._forward_compress_all_in_one",
            "kv_score_buffer, kv_score_input, ape, head_dim, norm, freqs_cis_cache, kv_cache, "
            "is_indexer, rotate, compress_ratio, page_size, out_loc, use_fp4_indexer, bf16_store, "
            "kv_scale_cache?, rope_cache?, kv_layout?, fp8_2buff?, kv_cache_rope?",
            "One kernel pools, normalises, rotates and stores.",
            mirrored=True,
        ),
        calls(f"{BACKEND}._get_paged_compress_metadata", "compress_ratio", "It has stock's plan."),
        stock.RAGGED_VERIFY,
    )

    def obstacle(self) -> str | None:
        """If stock's field has moved, this fails before `install`."""
        self._has_fp4_keys = self.model.backend.enable_deepseek_v4_fp4_indexer
        return None

    def install(self) -> None:
        model = self.model
        self._max_prefill = math.inf if model.deterministic else MAX_PREFILL
        self._online, self._is_ragged = ONLINE_COMPRESSION(model.launch), stock.RAGGED_VERIFY()
        self._has_run = False
        fp4 = stock.foreign_store({"use_fp4_indexer": self._has_fp4_keys})
        self._lacking = [variant for variant in (fp4, self._online) if variant]
        """The variants in use that our kernel lacks, as far as they are known by now."""

    def reports(self) -> list[Report]:
        if self.model.launch.is_draft and not self._has_run:
            return []
        ratios = set(getattr(self.model.launch.config, "compress_ratios", ())) - {0}
        lacking = [*self._lacking, *(f"ratio {ratio}" for ratio in sorted(ratios - RATIOS))]
        reports = [Report.left(variant, "our compressor lacks it") for variant in lacking]
        if self._is_ragged and self.model.watcher:
            reason = "they may overwrite state that they read, so they cannot be verified"
            reports.append(Report.left("checking ragged verify steps", reason))
        # A cache format shows itself in the first step, which graph capture has run by now.
        if self._has_run or not self._lacking:
            reports.append(Report.running(self.name))
            if not self.model.deterministic:
                long_steps = f"ratio-128 steps above {MAX_PREFILL:,} tokens"
                reports.append(Report.left(long_steps, "stock's is faster"))
        return reports

    def new_mailbox(self) -> torch.Tensor:
        """Each backend has its own, since several may run at once."""
        return torch.zeros(MAILBOX_ROWS * 512, dtype=torch.int32, device=self.model.device)

    def count_prefill_graph(self, batch: V4Batch) -> None:
        """The compressor is captured there, so no launch counts the batch."""
        if self._has_run:
            batch.count("compressor", "fused")
        if self._lacking or batch.rows > self._max_prefill:
            batch.count("compressor", "stock")

    def serves(self, call: dict[str, Any]) -> bool:
        """`call` has the arguments of stock's `_forward_compress_all_in_one`."""
        is_wide = call["compress_ratio"] == 128
        foreign = (is_wide and self._online) or stock.foreign_store(call)
        if foreign and self.model.deterministic:
            refuse_determinism(f"stock's compressor would serve {foreign}")
        if foreign and foreign not in self._lacking:
            self._lacking.append(foreign)
            warn_once(f"left to stock: {foreign}, which our compressor lacks")
        return not foreign and not (is_wide and call["kv_score_input"].shape[0] > self._max_prefill)

    def compress(
        self,
        batch: V4Batch,
        layer_id: int,
        plan: Any,
        mailbox: torch.Tensor | None,
        call: dict[str, Any],
    ) -> None:
        self._has_run = True
        groups, writes = (plan.plan_d, None) if plan.is_decode else (plan.plan_c, plan.plan_w)
        kv_score, out_loc, cache = call["kv_score_input"], call["out_loc"], call["kv_cache"]
        state = call["kv_score_buffer"].view(-1, kv_score.shape[1])
        norm, page_size = call["norm"], call["page_size"]
        weights = ape, gain, freqs_cis, eps = (
            call["ape"],
            norm.weight,
            call["freqs_cis_cache"],
            norm.variance_epsilon,
        )
        # The family has seen to it that a verify step fits in the ring beside the window it reads.
        # But in a ragged step, padding makes the last request longer than any draft.
        is_verify = batch.place.mode == Mode.TARGET_VERIFY.value
        disjoint = plan.is_decode or (is_verify and not self._is_ragged)
        compress_into_cache(
            kv_score,
            state,
            groups,
            writes,
            ape,
            gain,
            freqs_cis,
            out_loc,
            cache,
            ratio=call["compress_ratio"],
            page_size=page_size,
            eps=eps,
            disjoint=disjoint,
            mailbox=mailbox,
            invariant=self.model.deterministic,
        )
        batch.count("compressor", "fused")
        if disjoint:
            name = f"layer {layer_id} {'indexer' if call['is_indexer'] else 'attention'}"
            shared = (batch.place, name, state, cache, page_size, weights)
            copied = [each for each in (kv_score, out_loc, groups, writes) if each is not None]
            self.model.checks.in_graph(name, batch.place.mode, check_compress, shared, copied)
