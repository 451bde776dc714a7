"""Deterministic inference: the fast kernels, in forms whose bits do not depend on the batch."""

from __future__ import annotations

from nsa_plugin.serving.dsa import stock
from nsa_plugin.serving.dsa.attention.gathered import GatheredDecode, GatheredPrefill
from nsa_plugin.serving.dsa.indexer.projections import FusedProjections, is_fused_by_stock
from nsa_plugin.serving.dsa.indexer.topk import TopkDecode, TopkPrefill
from nsa_plugin.serving.dsa.metadata.draft import DraftMetadata
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.feature import DeterministicInference
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import writes

_SMALL_BATCH_GEMM = writes(
    f"{stock.LAYER}._use_min_latency_q_b_gemm",
    "Deterministic inference turns it off, since it serves only batches of up to 16 rows.",
)


class Deterministic(DeterministicInference[DsaModel]):
    seams = (_SMALL_BATCH_GEMM,)
    needs = (GatheredDecode, GatheredPrefill, TopkDecode, TopkPrefill, DraftMetadata)

    def obstacle(self) -> str | None:
        model = self.model
        if not (model.get(FusedProjections) or is_fused_by_stock(model)):
            obstacle = model.obstacles.get(FusedProjections)
            return f"the indexer is stock's ({obstacle.reason if obstacle else 'it is unfused'})"
        if any(map(stock.quantises_whole_batches, model.layers)):
            return "kv_b_proj has one FP8 scale, so attention's input is scaled by batch"
        return None

    def install(self) -> None:
        for layer in self.model.layers:
            changes.write(layer, _SMALL_BATCH_GEMM, False)
