"""Gathered attention: each row reads the cache rows that it selected, with no padding of heads."""

from __future__ import annotations

from functools import partial
from typing import ClassVar, NamedTuple

import torch

from nsa_plugin.kernels.attention import sparse_mla
from nsa_plugin.kernels.attention.sparse_mla import sparse_mla_attention
from nsa_plugin.serving.dsa import costs
from nsa_plugin.serving.dsa.attention.sinks import DecodeSinks, PrefillSinks
from nsa_plugin.serving.dsa.batch import DsaBatch
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.stock import BACKEND
from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import overrides, writes
from nsa_plugin.serving.verifier.checks import Op
from nsa_plugin.verify.attention import compare_gathered

INVARIANT_SPLITS = 8
"""Deterministic inference needs one count for every batch. This one is never far from the best."""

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
DENSE_FORM = writes(
    f"{BACKEND}.use_mha",
    "Decode graphs, deterministic inference and sinks never take the dense form.",
)
ROUTING = (
    overrides(
        f"{BACKEND}.set_dsa_prefill_impl", "forward_batch", "A prefill's route is made here."
    ),
    DENSE_FORM,
)


class Call(NamedTuple):
    """One layer's inputs."""

    q_nope: torch.Tensor
    q_rope: torch.Tensor
    cache: torch.Tensor
    slots: torch.Tensor
    scale: float
    sinks: torch.Tensor | None = None

    @property
    def inputs(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, float]:
        """What `sparse_mla_attention` takes by position."""
        return self.q_nope, self.q_rope, self.cache, self.slots, self.scale


class SlotAttention(Feature[DsaModel]):
    """A kernel that attends with absorbed queries to each row's slots."""

    kernel: ClassVar[str]
    """Its name in the counts."""
    op: ClassVar[Op]

    def attend(
        self, batch: DsaBatch, layer_id: int, call: Call, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The sampled rows are spread over the batch, so after a split most are other ranks'."""
        out = self.launch(batch, layer_id, call, out)
        batch.count("attention", self.kernel)
        if self.model.checks.is_on:
            op = self.op._replace(compare=partial(self.op.compare, sinks=call.sinks))
            shared, by_row = (call.cache, call.scale), (call.q_nope, call.q_rope, call.slots, out)
            self.model.checks.call(op, batch.place, layer_id, shared, by_row)
        return out

    def launch(
        self, batch: DsaBatch, layer_id: int, call: Call, out: torch.Tensor | None
    ) -> torch.Tensor:
        raise NotImplementedError


class _Gathered(SlotAttention):
    kernel, op = "gathered", Op("gathered attention", "attention", compare_gathered)

    def obstacle(self) -> str | None:
        heads, kv = max(self.model.head_counts), self.model.shape.kv
        if heads > costs.MAX_GATHERED_HEADS[kv] and not self.model.deterministic:
            return f"stock is faster at {heads} heads a rank with {kv} KV"
        return self.model.attention_obstacle()

    def warm_up(self) -> None:
        model, fp8 = self.model, self.model.shape.kv == "FP8"
        for heads in sparse_mla.head_shares(max(model.head_counts)):
            sparse_mla.load(fp8, heads, model.device, model.has_rope, model.has_sinks)

    def launch(
        self, batch: DsaBatch, layer_id: int, call: Call, out: torch.Tensor | None
    ) -> torch.Tensor:
        splits = INVARIANT_SPLITS if self.model.deterministic else None
        return sparse_mla_attention(*call.inputs, splits=splits, sinks=call.sinks, out=out)

    def redirect(self, backend: object) -> None:
        """Have stock call the method that we replace. Its graphs' buffers depend on this."""
        raise NotImplementedError


class GatheredDecode(_Gathered):
    name, switch, needs = "decode attention", "decode", (DecodeSinks,)
    seams = (_KERNEL, _DECODE_KERNEL, *ROUTING)

    def redirect(self, backend: object) -> None:
        changes.write(backend, _DECODE_KERNEL, "fa3")


class GatheredPrefill(_Gathered):
    name, switch, needs = "gathered prefill attention", "prefill", (PrefillSinks,)
    seams = (_KERNEL, _PREFILL_KERNEL, _AUTOMATIC_KERNEL, *ROUTING)

    def redirect(self, backend: object) -> None:
        changes.write(backend, _PREFILL_KERNEL, "fa3")
        changes.write(backend, _AUTOMATIC_KERNEL, False)
