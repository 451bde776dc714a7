"""Our exact top-k for DeepSeek-V4: what prefill and decode share, and its place in decode."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch

from nsa_plugin.kernels.select import topk as kernel
from nsa_plugin.kernels.select.topk import select_topk
from nsa_plugin.serving.feature import FastFeature
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.batches import MODES, place_of
from nsa_plugin.serving.stock.protocols import HfConfig
from nsa_plugin.serving.stock.seam import wraps
from nsa_plugin.serving.v4.model import V4Model, is_v41
from nsa_plugin.serving.v4.route import FAST, launched
from nsa_plugin.serving.v4.stock import INDEXER_MODULE
from nsa_plugin.serving.verifier.spot_checks import SpotChecks
from nsa_plugin.verify.attention import compare_topk
from nsa_plugin.verify.report import Place

INDEXING = wraps(
    f"{INDEXER_MODULE}.C4IndexerBackendMixin.forward_c4_indexer",
    "x, q_lora, c4_indexer, forward_batch, alt_streams, enable_multi_stream, q_lora_ready, "
    "skip_compressor, q_lora_quant?",
    "We score and select in prefill, and in decode we learn the layer that selects.",
    mirrored=True,
)
_ARGUMENTS = "scores, seq_lens, page_tables, out_page_indices, page_size, ..."
_KERNELS = tuple(
    wraps(
        f"{INDEXER_MODULE}.topk_transform_paged{suffix}|topk_transform_512{suffix}",
        _ARGUMENTS,
        "Deterministic inference has our top-k in its place.",
    )
    for suffix in ("", "_v2")
)
PAGE_SIZE = 64


class Topk(FastFeature[V4Model]):
    part = "indexer"

    @staticmethod
    def mismatch(config: HfConfig) -> str | None:
        return "V4.1 selects among blocks of FP4 keys" if is_v41(config) else None

    def applies(self) -> bool:
        return not self.model.is_draft

    def obstacle(self) -> str | None:
        model = self.model
        if model.backend.enable_deepseek_v4_fp4_indexer:
            return "the index keys are FP4"
        if not model.backend.dsa_topk_backend.is_sgl_kernel():
            return "--dsa-topk-backend names another"
        if model.flags.enable_return_indexer_topk:
            return "--enable-return-indexer-topk needs positions as well as slots"
        return None if model.indexers else "these layers have no indexer"

    def warm_up(self) -> None:
        for threads in kernel.THREADS:
            kernel.load(threads, self.model.device)

    @cached_property
    def checks(self) -> SpotChecks | None:
        layers, watcher = [each.layer_id for each in self.model.indexers], self.model.watcher
        return SpotChecks(watcher, layers) if watcher else None

    def check(
        self,
        place: Place,
        layer_id: int,
        picked: torch.Tensor,
        by_row: Mapping[str, torch.Tensor],
        in_batch: Callable[[int], int] = int,
        **shared: torch.Tensor,
    ) -> None:
        """Have the verifier repeat a call of `select_topk`, whose arguments these are."""
        if self.checks and self.checks.covers(layer_id, len(picked)):
            name, inputs = f"layer {layer_id} top-k", (picked, *by_row.values())
            compare = partial(compare_topk, place, name, PAGE_SIZE, list(by_row), **shared)
            # The next layer writes its selection in the same place.
            self.checks.add(
                "top-k", place, layer_id, compare, *inputs, in_batch=in_batch, may_hold=False
            )


class TopkDecode(Topk):
    name, seams = "exact top-k in decode", (INDEXING, *_KERNELS)

    def obstacle(self) -> str | None:
        return super().obstacle() if self.model.deterministic else "stock's is faster"

    def install(self) -> None:
        changes.wrap(INDEXING, _with_our_topk)

    def select(
        self,
        place: Place,
        layer_id: int,
        scores: torch.Tensor,
        lengths: torch.Tensor,
        page_table: torch.Tensor,
        out: torch.Tensor,
        *unused: object,
    ) -> None:
        """Stock also passes the page size, its own plan, and no place for positions."""
        by_row = {"scores": scores, "lengths": lengths.view(-1), "page_table": page_table}
        arguments: dict[str, Any] = by_row
        select_topk(**arguments, k=out.shape[1], page_size=PAGE_SIZE, out=out)
        self.check(place, layer_id, out, by_row)


def _with_our_topk(stock: Callable[..., None], backend: Any, **call: Any) -> None:
    fast, batch = FAST.of(backend.model_runner), call["forward_batch"]
    feature = fast and fast.get(TopkDecode)
    if not feature or batch.forward_mode not in MODES:
        return stock(backend, **call)
    launched(backend, "top-k", "exact")
    ours = partial(feature.select, place_of(batch), call["c4_indexer"].layer_id)
    with changes.replaced(_KERNELS[0], ours), changes.replaced(_KERNELS[1], ours):
        return stock(backend, **call)
