"""Gathered attention: each row reads the cache rows that it selected, with no padding of heads."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from nsa_plugin.kernels.attention import sparse_mla
from nsa_plugin.kernels.attention.sparse_mla import sparse_mla_attention
from nsa_plugin.serving.dsa import costs
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import BACKEND
from nsa_plugin.serving.feature import FastFeature
from nsa_plugin.serving.route import Attention, Route
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import overrides, writes
from nsa_plugin.serving.verifier.spot_checks import SpotChecks
from nsa_plugin.verify.attention import compare_gathered
from nsa_plugin.verify.report import Place

if TYPE_CHECKING:
    from nsa_plugin.serving.dsa.backend import PluginAttentionBackend

INVARIANT_SPLITS = 8
"""Deterministic inference needs one count for every batch. This one is never far from the best."""
_FP8_ROUNDING: dict[Attention, dict[str, Any]] = {
    Attention.SPLIT: {"key_dtype": torch.bfloat16},
    Attention.PARTS: {"key_dtype": torch.bfloat16, "scale_dtype": torch.bfloat16},
}
"""How the routes through FlashMLA round an FP8 cache, which the verifier's reference must too."""

_KERNEL = overrides(
    f"{BACKEND}._forward_fa3",
    "q_rope, kv_cache, v_head_dim, q_nope, page_table, cache_seqlens, cu_seqlens_q, cu_seqlens_k, "
    "max_seqlen_q, sm_scale, logit_cap, page_size",
    "Of stock's kernels, only this one gets the queries unpadded and unjoined.",
    mirrored=True,
)
_DECODE_KERNEL = writes(f"{BACKEND}.dsa_decode_impl", 'It is set to "fa3", which leads to ours.')
_PREFILL_KERNEL = writes(f"{BACKEND}.dsa_prefill_impl", 'It is set to "fa3", which leads to ours.')
_AUTOMATIC_KERNEL = writes(
    f"{BACKEND}.enable_auto_select_prefill_impl", "Stock would otherwise choose for each batch."
)
ROUTING = overrides(
    f"{BACKEND}.set_dsa_prefill_impl", "forward_batch", "A prefill's route is made here."
)
DENSE_FORM = writes(
    f"{BACKEND}.use_mha", "Decode graphs and deterministic inference never take the dense form."
)


class Site(NamedTuple):
    """Where an attention call comes from."""

    route: Route
    layer_id: int
    place: Place


class _Gathered(FastFeature[DsaModel]):
    def obstacle(self) -> str | None:
        heads, kv = self.model.shape.heads, self.model.shape.kv
        if heads > costs.MAX_GATHERED_HEADS[kv] and not self.model.deterministic:
            return f"stock is faster at {heads} heads a rank with {kv} KV"
        return self.model.attention_obstacle()

    def warm_up(self) -> None:
        shape = self.model.shape
        for heads in sparse_mla.head_shares(shape.heads):
            sparse_mla.load(shape.kv == "FP8", heads, self.model.device, self.model.has_rope)

    def redirect(self, backend: object) -> None:
        """Have stock call the method that we replace."""
        raise NotImplementedError


class GatheredDecode(_Gathered):
    name, part = "decode attention", "decode"
    seams = (_KERNEL, _DECODE_KERNEL, ROUTING, DENSE_FORM)

    def redirect(self, backend: object) -> None:
        changes.write(backend, _DECODE_KERNEL, "fa3")


class GatheredPrefill(_Gathered):
    name, part = "gathered prefill attention", "prefill"
    seams = (_KERNEL, _PREFILL_KERNEL, _AUTOMATIC_KERNEL, ROUTING, DENSE_FORM)

    def redirect(self, backend: object) -> None:
        changes.write(backend, _PREFILL_KERNEL, "fa3")
        changes.write(backend, _AUTOMATIC_KERNEL, False)


def attend(
    backend: PluginAttentionBackend,
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    splits = INVARIANT_SPLITS if backend.fast.model.deterministic else None
    backend.launched("attention", "gathered")
    return sparse_mla_attention(q_nope, q_rope, cache, slots, scale, splits=splits)


def check(
    checks: SpotChecks,
    site: Site,
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    scale: float,
    out: torch.Tensor,
) -> None:
    """The sampled rows are spread over the batch, so after a split most are other ranks'."""
    if checks.covers(site.layer_id, len(out)):
        name, op = f"layer {site.layer_id} attention", f"{site.route.attention.value} attention"
        rounding = _FP8_ROUNDING.get(site.route.attention, {})
        compare = partial(compare_gathered, site.place, name, cache, scale, **rounding)
        checks.add(op, site.place, site.layer_id, compare, q_nope, q_rope, slots, out)
