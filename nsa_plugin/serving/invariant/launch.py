"""From one flag to a launch that is known to give the same bits.

What the operator left open is set. What they chose is refused by name, unless it has been tested.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch

from nsa_plugin.kernels.common.cuda import is_hopper
from nsa_plugin.kernels.invariant.matmul import SCALE_BLOCKS
from nsa_plugin.serving.feature import refuse_determinism
from nsa_plugin.serving.invariant.op import fp8_block, has_fp4_experts
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.log import warn_once
from nsa_plugin.serving.stock import changes, flags
from nsa_plugin.serving.stock.seam import calls, first_misfit

_REASON = "Deterministic inference chooses tested kernels where the operator named none."
_DECLARE = calls(
    "sglang.srt.arg_groups.overrides.declare_resolution",
    "server_args, source, ...",
    _REASON,
    since="0.5.23",
)
_GIVEN = calls(
    "sglang.srt.arg_groups.model_override_base.record_of", "view", _REASON, since="0.5.23"
)
SEAMS = (_DECLARE, _GIVEN)
_UNTESTED = "has not been shown to give the same bits"
_OTHER_PRODUCTS = {
    "SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_DEEPGEMM": False,
    "SGLANG_ENABLE_DETERMINISTIC_FLASHINFER_BI_KERNELS": False,
    "SGLANG_ENABLE_FP8_BLOCK_GEMV": False,
}
_REFUSED_FLAGS = {
    "enable_fused_moe_sum_all_reduce": "adds the experts' results in no fixed order",
    "enable_eplb": "moves experts between ranks, which changes the order of their sum",
    "ep_num_redundant_experts": "lets the batch decide which rank has a token's expert",
    "enable_two_batch_overlap": _UNTESTED,
    "enable_torch_compile": _UNTESTED,
    "enable_lora": _UNTESTED,
    "lora_paths": _UNTESTED,
    "enable_symm_mem": _UNTESTED,
    "enable_mscclpp": _UNTESTED,
    "enable_nccl_nvls": _UNTESTED,
}
_ON = ("1", "true", "yes", "y")
_STOCKS_CHANNELS = "SGLANG_DETERMINISTIC_NCCL_NCHANNELS"


def settle(launch: Launch, variables: Mapping[str, bool] | None = None) -> Launch:
    """Call this once SGLang has resolved the flags, and go on with the launch that it returns.

    `variables` are those of SGLang's that the family needs on or off.
    """
    needed = {**_OTHER_PRODUCTS, **(variables or {})}
    _refuse_flags(launch.flags)
    _refuse_weights(launch)
    _refuse_variables(needed)
    launch = _choose_kernels(launch)
    _limit_channels(launch.flags)
    for name, is_on in needed.items():
        if flags.variable(name) != is_on and changes.default_variable(name, f"{is_on:d}"):
            warn_once(f"deterministic inference sets {name}={is_on:d}")
    return launch


def choose(launch: Launch, field: str, value: object, refusal: str) -> Launch:
    """Give a flag another value than SGLang did. If the operator gave it, raise the `refusal`."""
    if getattr(launch.flags, field, value) == value:
        return launch
    if first_misfit(SEAMS) or getattr(_GIVEN(launch.flags), field) not in (None, "auto"):
        refuse_determinism(refusal)
    warn_once(f"deterministic inference sets {field} to {value}")
    return _declared(launch, **{field: value})


def _declared(launch: Launch, **fields: object) -> Launch:
    server_args = _GIVEN(launch.flags)
    _DECLARE(server_args, "nsa_plugin", **fields)
    return Launch.of_flags(server_args, launch.settings)


def _refuse_flags(resolved: Any) -> None:
    for field, reason in _REFUSED_FLAGS.items():
        if getattr(resolved, field, None):
            refuse_determinism(f"--{field.replace('_', '-')} {reason}")
    if max(resolved.attn_cp_size, getattr(resolved, "dcp_size", 1)) > 1:
        refuse_determinism(f"context parallelism {_UNTESTED}")
    if resolved.moe_a2a_backend not in (None, "none"):
        refuse_determinism(
            f"--moe-a2a-backend {resolved.moe_a2a_backend} {_UNTESTED}: leave it out"
        )
    is_compiled = resolved.cuda_graph_config.prefill.backend == "tc_piecewise"
    if is_compiled and is_hopper(torch.device(resolved.device)):  # elsewhere, the GPU is the cause
        refuse_determinism(f"--cuda-graph-backend-prefill tc_piecewise {_UNTESTED}: use breakable")


def _refuse_weights(launch: Launch) -> None:
    method, block = getattr(launch.model_config, "quantization", None), fp8_block(launch)
    if method not in (None, "fp8"):
        refuse_determinism(f"quantisation by {method} {_UNTESTED}")
    if method and block not in [(size, size) for size in SCALE_BLOCKS]:
        refuse_determinism(f"FP8 without scales for square blocks of weights {_UNTESTED}")


def _refuse_variables(needed: Mapping[str, bool]) -> None:
    """Older releases do not declare them all, so this reads the environment itself."""
    for name, is_on in needed.items():
        if (os.getenv(name, f"{is_on:d}").lower() in _ON) != is_on:
            refuse_determinism(f"it needs {name}={is_on:d}, which it sets if you do not")


def _choose_kernels(launch: Launch) -> Launch:
    resolved: Any = launch.flags
    runner, products = resolved.moe_runner_backend, resolved.fp8_gemm_runner_backend
    tested = "marlin" if has_fp4_experts(launch) else "triton"
    if (runner, tested) != ("auto", "triton"):
        refusal = f"--moe-runner-backend {runner} {_UNTESTED} with these experts: use {tested}"
        launch = choose(launch, "moe_runner_backend", tested, refusal)
        if runner != tested and resolved.speculative_moe_runner_backend == runner:
            launch = _declared(launch, speculative_moe_runner_backend=tested)
    block = fp8_block(launch)
    if block and not (block == (128, 128) and products in ("auto", "deep_gemm")):
        refusal = f"--fp8-gemm-backend {products} {_UNTESTED} with these weights: use triton"
        launch = choose(launch, "fp8_gemm_runner_backend", "triton", refusal)
    return launch


def _limit_channels(resolved: Any) -> None:
    """Between hosts, half of NCCL's channels sum along a second tree.

    The order of a token's sum would then follow its place in the batch. `NCCL_HOSTID` can make NCCL
    take one host for several.
    """
    if resolved.tp_size == 1 or not (resolved.nnodes > 1 or os.getenv("NCCL_HOSTID")):
        return
    if os.getenv(_STOCKS_CHANNELS, "1") != "1":
        refuse_determinism(
            f"between hosts it needs {_STOCKS_CHANNELS}=1, which it sets if you do not"
        )
    # SGLang has set NCCL's two variables by now, and does so again wherever it resolves the flags.
    for name in (_STOCKS_CHANNELS, "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS"):
        changes.set_variable(name, "1")
    warn_once("deterministic inference limits NCCL to one channel, since the ranks span hosts")
