"""Deterministic inference: the fast kernels, in forms whose bits do not depend on the batch."""

from __future__ import annotations

from nsa_plugin.serving.dsa import stock
from nsa_plugin.serving.dsa.attention.gathered import GatheredDecode, GatheredPrefill
from nsa_plugin.serving.dsa.indexer.front import IndexerFront, is_fused_by_stock
from nsa_plugin.serving.dsa.indexer.prefill import TopkPrefill
from nsa_plugin.serving.dsa.indexer.topk import TopkDecode
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.feature import FastFeature
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import writes

_SMALL_BATCH_GEMM = writes(
    f"{stock.LAYER}._use_min_latency_q_b_gemm",
    "Deterministic inference turns it off, since it serves only batches of up to 16 rows.",
)


class Deterministic(FastFeature[DsaModel]):
    name, part, seams = "deterministic inference", "deterministic", (_SMALL_BATCH_GEMM,)

    def applies(self) -> bool:
        return self.model.deterministic

    def obstacle(self) -> str | None:
        obstacles = self.fast.obstacles
        for needed in (GatheredDecode, GatheredPrefill, TopkDecode, TopkPrefill):
            if obstacles[needed]:
                return f"{needed.name} cannot run ({obstacles[needed]})"
        if obstacles[IndexerFront] and not is_fused_by_stock(self.model):
            return f"the indexer is stock's ({obstacles[IndexerFront]})"
        if any(map(stock.quantises_whole_batches, self.model.layers)):
            return "kv_b_proj has one FP8 scale, so attention's input is scaled by batch"
        return None

    def install(self) -> None:
        for layer in self.model.layers:
            changes.write(layer, _SMALL_BATCH_GEMM, False)
