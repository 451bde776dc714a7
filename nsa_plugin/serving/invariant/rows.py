"""Our norm and log-softmax in the place of SGLang's invariant ones, which loop over each row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nsa_plugin.kernels.common.checks import FLOAT
from nsa_plugin.kernels.invariant.norm import MAX_WIDTH, VECTOR, invariant_rms_norm
from nsa_plugin.kernels.softmax import log_softmax
from nsa_plugin.serving.invariant.op import InvariantOp
from nsa_plugin.serving.stock import changes, invariance
from nsa_plugin.serving.stock.seam import wraps

_MODULE = "sglang.srt.layers.layernorm"
_REASON = "Our norm reads a row once, where it lies."
_NORM = wraps(f"{_MODULE}.rms_norm_batch_invariant", "input, weight, eps", _REASON)
_ADD_AND_NORM = wraps(
    f"{_MODULE}.fused_add_rms_norm_batch_invariant",
    "input, residual, weight, eps, addend, out_dtype, residual_dtype",
    _REASON,
    optional=True,
)
_LOG_SOFTMAX = wraps(
    f"{invariance.OPS}.log_softmax", "input, dim", "Ours shares a row among many SMs."
)


class Norms(InvariantOp):
    name, seams = "invariant norms", (_NORM, _ADD_AND_NORM)

    def warm_up(self) -> None:
        width = self.model.runner.model_config.hf_text_config.hidden_size
        x = torch.zeros(1, width, dtype=torch.bfloat16, device=self.model.device)
        invariant_rms_norm(x, x[0], 1.0)

    def install(self) -> None:
        changes.wrap(_NORM, _norm)
        if _ADD_AND_NORM.exists():
            changes.wrap(_ADD_AND_NORM, _add_and_norm)


class LogSoftmax(InvariantOp):
    name, seams = "invariant log-softmax", (_LOG_SOFTMAX,)

    def install(self) -> None:
        changes.wrap(_LOG_SOFTMAX, _log_softmax)


def _is_ours(x: torch.Tensor) -> bool:
    """The answer is the same for every batch."""
    return x.dtype == torch.bfloat16 and x.shape[-1] % VECTOR == 0 and x.shape[-1] <= MAX_WIDTH


def _aligned_rows(x: torch.Tensor) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1])
    is_aligned = rows.stride(1) == 1 and rows.stride(0) % VECTOR == rows.data_ptr() % 16 == 0
    return rows if is_aligned else rows.clone(memory_format=torch.contiguous_format)


def _norm(
    stock: Callable[..., torch.Tensor], x: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    if not _is_ours(x):
        return stock(x, weight, eps)
    return invariant_rms_norm(_aligned_rows(x), weight, eps)[0].view(x.shape)


def _add_and_norm(
    stock: Callable[..., tuple[torch.Tensor, torch.Tensor]],
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    dtypes = {residual.dtype, options.get("out_dtype"), options.get("residual_dtype")} - {None}
    if not _is_ours(x) or dtypes != {x.dtype} or options.get("addend") is not None:
        return stock(x, residual, weight, eps, **options)
    out, total = invariant_rms_norm(_aligned_rows(x), weight, eps, _aligned_rows(residual))
    return out.view(x.shape), total.view(x.shape)


def _log_softmax(
    stock: Callable[..., torch.Tensor], x: torch.Tensor, dim: int = -1
) -> torch.Tensor:
    if x.ndim != 2 or dim not in (1, -1) or x.dtype not in FLOAT:
        return stock(x, dim)
    return log_softmax(x.detach().contiguous())
