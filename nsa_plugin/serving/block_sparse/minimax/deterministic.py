"""Deterministic inference for MiniMax: its dense layers on our kernel, and one activation kernel.

Selection is invariant as it is, and sparse attention has a mode for it. So are the model's Gemma
norms, its fused norm and rotation, and its router's top-k, whose kernels follow only a row's width.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nsa_plugin.kernels.common.cuda import is_hopper
from nsa_plugin.kernels.invariant.attention import WIDTH, invariant_attention
from nsa_plugin.serving.block_sparse.minimax.model import MiniMaxModel
from nsa_plugin.serving.block_sparse.minimax.stock import POOL
from nsa_plugin.serving.block_sparse.sparse import BlockDecode, BlockPrefill
from nsa_plugin.serving.block_sparse.stock import FORM, output_place
from nsa_plugin.serving.feature import DeterministicInference
from nsa_plugin.serving.launch import Launch, conflict
from nsa_plugin.serving.stock import changes, flags
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import calls, fields, reads, wraps, writes

_HYBRID = "sglang.srt.layers.attention.minimax_sparse.hybrid_backend.MiniMaxHybridAttnBackend"
_DENSE = "SGLang's dense backends need not give a token the same bits in prefill as in decode."
_ROUTE = wraps(
    f"{_HYBRID}.forward", "q, k, v, layer, forward_batch, save_kv_cache, kwargs", _DENSE, **FORM
)
_DENSE_SEAMS = (
    _ROUTE,
    *fields(
        _HYBRID, "sparse, sparse_layer_ids", "They tell a dense layer from the others.", **FORM
    ),
    calls(
        f"{POOL}.set_kv_buffer",
        "layer, loc, cache_k, cache_v, k_scale, v_scale",
        "It stores a dense layer's new keys.",
        **FORM,
    ),
    calls(f"{POOL}.get_kv_buffer", "layer_id", "It has a dense layer's KV.", **FORM),
)

_MLP = "sglang.srt.models.minimax_m3.MiniMaxM3MLP"
_ONE_ACTIVATION = (
    "Past torch.compile's limit of variants, new shapes would run eagerly and round differently."
)
_MLP_CLASS = reads(_MLP, _ONE_ACTIVATION, **FORM)
_MLP_ACTIVATION = writes(f"{_MLP}.act_fn", _ONE_ACTIVATION, **FORM)
_EXPERTS_ACTIVATION = wraps(
    "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe"
    ".swiglu_no_interleaved_with_alpha_and_limit",
    "x, gemm1_alpha, gemm1_limit",
    _ONE_ACTIVATION,
    **FORM,
)
_SWIGLU = calls(
    "sglang.kernels.ops.activation.minimax_m3_swiglu.swiglu_oai_split",
    "gate_up, alpha, beta, limit",
    "It computes the activation in one way for every batch.",
    **FORM,
)
_ACTIVATION_SEAMS = (_MLP_CLASS, _MLP_ACTIVATION, _EXPERTS_ACTIVATION, _SWIGLU)
_UNTESTED = "has not been shown to give the same bits for MiniMax"


def _quantised(launch: Launch) -> str | None:
    method = launch.flags.quantization or getattr(launch.model_config, "quantization", None)
    if method == "minimax_m3_nvfp4":
        return "M3.1's NVFP4 experts run on Marlin, which cuts its sums by the batch"
    return method and f"quantisation by {method} {_UNTESTED}: use the bf16 checkpoint"


class MiniMaxDeterministic(DeterministicInference[MiniMaxModel]):
    seams = (*_DENSE_SEAMS, *_ACTIVATION_SEAMS)
    needs = (BlockPrefill, BlockDecode)
    conflicts = (
        conflict(
            "the kernels are for Hopper GPUs",
            lambda launch: not is_hopper(torch.device(launch.flags.device)),
        ),
        _quantised,
        conflict(
            f"data-parallel attention {_UNTESTED}",
            lambda launch: flags.attention_dp_size(launch.flags) > 1,
        ),
        conflict(f"expert parallelism {_UNTESTED}", lambda launch: launch.flags.ep_size > 1),
        conflict(
            "MiniMax's drafts must form a chain: pass --speculative-eagle-topk 1",
            lambda launch: (launch.flags.speculative_eagle_topk or 1) > 1,
        ),
    )

    def obstacle(self) -> str | None:
        width = self.model.layout.width
        return None if width == WIDTH else f"its heads are {width} wide"

    def warm_up(self) -> None:
        layout, device = self.model.layout, self.model.device
        q = torch.zeros(1, layout.heads, WIDTH, dtype=torch.bfloat16, device=device)
        cache = q.new_zeros(layout.page_size, layout.kv_heads, WIDTH).to(layout.kv_dtype)
        pages = torch.zeros(1, 1, dtype=torch.int32, device=device)
        invariant_attention(
            q, cache, cache, pages, None, pages[0] + 1, 1.0, page_size=layout.page_size
        )

    def install(self) -> None:
        changes.wrap(_ROUTE, _route)
        changes.wrap(_EXPERTS_ACTIVATION, _activate)
        config = self.model.launch.model_config.hf_text_config
        for module in self.model.modules:
            if isinstance(module, _MLP_CLASS.get()) and config.hidden_act == "swigluoai":
                constants = {"alpha": config.swiglu_alpha, "limit": config.swiglu_limit}
                changes.write(module, _MLP_ACTIVATION, partial(_activate, None, **constants))


def _activate(stock: object, x: torch.Tensor, alpha: float, limit: float) -> torch.Tensor:
    return _SWIGLU(x, alpha, 1.0, limit)


def _route(
    stock: Callable[..., Any],
    hybrid: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layer: Any,
    forward_batch: ForwardBatch,
    *others: Any,
    **options: Any,
) -> Any:
    if layer.layer_id in hybrid.sparse_layer_ids:
        return stock(hybrid, q, k, v, layer, forward_batch, *others, **options)
    return _attend_to_all(hybrid.sparse, q, k, v, layer, forward_batch)


def _attend_to_all(
    backend: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layer: Any,
    forward_batch: ForwardBatch,
) -> torch.Tensor:
    """Serve a dense layer. It has the same slots as the sparse ones, and so takes their tables."""
    batch, pool = backend.batches.current, backend.kv_pool
    k_scale, v_scale = layer.k_scale_float, layer.v_scale_float
    pool.set_kv_buffer(layer, forward_batch.out_cache_loc, k, v, k_scale, v_scale)
    q, out, tables = q.view(len(q), -1, WIDTH), output_place(forward_batch), batch.tables
    k_cache, v_cache = pool.get_kv_buffer(layer.layer_id)
    batch.count("attention", "invariant dense")
    return invariant_attention(
        *(q, k_cache, v_cache, tables.pages, tables.cu_rows, tables.seq_lens, layer.scaling),
        page_size=backend.page_size,
        k_scale=k_scale or 1.0,
        v_scale=v_scale or 1.0,
        out=None if out is None else out.view(q.shape),
    ).flatten(1)
