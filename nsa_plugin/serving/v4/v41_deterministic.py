"""Deterministic inference for DeepSeek-V4.1. Stock gives small batches kernels of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nsa_plugin.serving.feature import DeterministicInference, refuse_determinism
from nsa_plugin.serving.invariant.launch import choose
from nsa_plugin.serving.launch import Launch, sglang_before
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import calls, wraps, writes
from nsa_plugin.serving.v4.attention import WindowDecode, WindowPrefill
from nsa_plugin.serving.v4.deterministic import MHC_SWITCHES, other_variables
from nsa_plugin.serving.v4.model import V41Model
from nsa_plugin.serving.v4.stock import MODEL_MODULE, V41_FORM
from nsa_plugin.serving.v4.v41_indexer.decode import Fp4Decode
from nsa_plugin.serving.v4.v41_indexer.prefill import Fp4Prefill

_MHC_KERNELS = "sglang.kernels.ops.layernorm.mhc"
_ONE_MHC = "Deterministic inference computes V4.1's mHC in one way for every batch."
_MIXING = wraps(f"{MODEL_MODULE}_mhc._mix_stats_impl", "hc, x", _ONE_MHC, **V41_FORM)
_MIXING_ROWS = wraps(f"{_MHC_KERNELS}._block_m_for", "m", _ONE_MHC, **V41_FORM)
_FUSED_MIXING = calls(
    f"{_MHC_KERNELS}.hc_mix_stats_sinkhorn",
    "x_flat, hc_fn, hc_scale, hc_base, hc_mult, sinkhorn_iters, rms_eps, hc_eps",
    _ONE_MHC,
    **V41_FORM,
)
_NO_SMALL_BATCHES = "Deterministic inference gives small batches no product of their own."
_OUTPUT_PROJECTION = wraps(
    f"{MODEL_MODULE}._apply_wo_a_bf16_matmul",
    "o, wo_a, is_decode, is_target_verify, fuse_mxfp8_quant, is_prefill, fast_path, ...",
    _NO_SMALL_BATCHES,
    **V41_FORM,
)
_SMALL_BATCH_LIMITS = tuple(
    writes(
        f"sglang.srt.layers.attention.dsv4.dsv41_sparse.DeepseekV41Indexer.{name}_small_max_m",
        _NO_SMALL_BATCHES,
        **V41_FORM,
    )
    for name in ("weights_proj", "wk")
)
_MHC_TILE_ROWS = 16
V41_SWITCHES = MHC_SWITCHES | {"SGLANG_OPT_HOPPER_BLOCK_FP8_BF16": False}
"""With the last, SGLang would keep bf16 copies of the FP8 weights. Deterministic inference never
reads them, and they rule out weight updates."""


def without_bounded_replay(launch: Launch) -> Launch:
    """It rebuilds windows from a prompt's last tokens, so they depend on where a prefill began."""
    refusal = "--enable-{}-swa-bounded-replay approximates a prefill, so it changes the bits"
    if getattr(launch.flags, "enable_encoder_swa_bounded_replay", False):
        refuse_determinism(refusal.format("encoder"))
    return choose(launch, "enable_decoder_swa_bounded_replay", False, refusal.format("decoder"))


class V41Deterministic(DeterministicInference[V41Model]):
    seams = (_MIXING, _MIXING_ROWS, _FUSED_MIXING, _OUTPUT_PROJECTION, *_SMALL_BATCH_LIMITS)
    needs = (WindowDecode, WindowPrefill, Fp4Decode, Fp4Prefill)
    conflicts = (sglang_before(V41_FORM["since"]), other_variables)

    def install(self) -> None:
        changes.wrap(_MIXING, _mix)
        changes.wrap(_MIXING_ROWS, _one_tile)
        changes.wrap(_OUTPUT_PROJECTION, _project_output)
        for indexer in self.model.indexers:
            for limit in _SMALL_BATCH_LIMITS:
                changes.write(indexer, limit, 0)


def _mix(stock: object, mixer: Any, streams: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Stock takes this kernel only for one row, and otherwise one that rounds differently."""
    config = mixer.cfg
    constants = (config.mult, config.sinkhorn_iters, config.rms_eps, config.eps)
    return _FUSED_MIXING(streams.flatten(1), mixer.fn, mixer.scale, mixer.base, *constants)


def _one_tile(stock: object, rows: int) -> int:
    return _MHC_TILE_ROWS


def _project_output(stock: Callable[..., torch.Tensor], *args: Any, **options: Any) -> torch.Tensor:
    return stock(*args, **options | {"fast_path": False})
