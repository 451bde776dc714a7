"""Our products in the place of SGLang's invariant ones, which take one tile for every shape.

Whether a product is ours depends only on its types, which are the same for every batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nsa_plugin.kernels.invariant.matmul import (
    DTYPES,
    PART,
    SCALE_BLOCKS,
    invariant_fp8_matmul,
    invariant_matmul,
)
from nsa_plugin.serving.feature import Obstacle, refuse_determinism
from nsa_plugin.serving.invariant.op import InvariantOp, fp8_block
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.stock import changes, invariance
from nsa_plugin.serving.stock.seam import wraps

Stock = Callable[..., torch.Tensor]
_REASON = "Our product's tiles follow the batch, and it copies no weights."
_MM = wraps(f"{invariance.OPS}.matmul_persistent", "a, b, bias, out_dtype?", _REASON)
_MM_TO_DTYPE = wraps(f"{invariance.OPS}._mm_dtype_compat", "mat2, out_dtype", _REASON)
_BMM = wraps(f"{invariance.OPS}.bmm_batch_invariant", "a, b, out", _REASON)
_FP8_MM = wraps(
    "sglang.srt.layers.quantization.fp8_utils.w8a8_block_fp8_matmul_triton",
    "A, B, As, Bs, block_size, output_dtype",
    "Its tiles follow the batch, and some of them round differently.",
)


class Products(InvariantOp):
    name, seams = "invariant products", (_MM, _MM_TO_DTYPE, _BMM, *invariance.SEAMS)

    def warm_up(self) -> None:
        """This shows that the kernels compile. As with stock's, each shape does on first use."""
        x = torch.zeros(1, 1, 2 * PART, dtype=torch.bfloat16, device=self.model.device)
        _product(x, x.new_zeros(1, 64, 2 * PART).mT, torch.float32)

    def install(self) -> None:
        with invariance.torchs_own_operators():
            changes.wrap(_MM, _mm)
            changes.wrap(_MM_TO_DTYPE, _mm_to_dtype)
            changes.wrap(_BMM, _bmm)


class Fp8Products(InvariantOp):
    """DeepGEMM's are invariant as they are. This is for the Triton backend."""

    name, seams = "invariant FP8 products", (_FP8_MM,)

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return super().applies_to(launch) and bool(fp8_block(launch))

    @classmethod
    def stop_if_asked_for(cls, launch: Launch, obstacle: Obstacle) -> None:
        flags: Any = launch.flags
        if flags.fp8_gemm_runner_backend == "triton":
            refuse_determinism(f"Triton's FP8 products follow the batch ({obstacle.reason})")

    def install(self) -> None:
        changes.wrap(_FP8_MM, _fp8_mm)


def _is_ours(x: torch.Tensor, weights: torch.Tensor, dtype: torch.dtype) -> bool:
    return x.dtype == weights.dtype and x.dtype in DTYPES and dtype in DTYPES


def _product(
    x: torch.Tensor, weights: torch.Tensor, dtype: torch.dtype, out: torch.Tensor | None = None
) -> torch.Tensor:
    if out is None:
        out = x.new_empty(*x.shape[:2], weights.shape[2], dtype=dtype)
    elif out.stride(2) != 1:
        return out.copy_(_product(x, weights, dtype))
    return invariant_matmul(x if x.stride(2) == 1 else x.contiguous(), weights, out)


def _mm(
    stock: Stock, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None, **options: Any
) -> torch.Tensor:
    dtype = options.get("out_dtype") or a.dtype
    if bias is not None or not _is_ours(a, b, dtype):
        return stock(a, b, bias, **options)
    out = a.new_empty(len(a), b.shape[1], dtype=dtype)  # torch's operators must not return a view
    _product(a[None], b[None], dtype, out[None])
    return out


def _mm_to_dtype(
    stock: Stock, a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    return _mm(stock, a, b, out_dtype=dtype) if _is_ours(a, b, dtype) else stock(a, b, dtype)


def _bmm(
    stock: Stock, a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    dtype = a.dtype if out is None else out.dtype
    return _product(a, b, dtype, out) if _is_ours(a, b, dtype) else stock(a, b, out=out)


def _fp8_mm(
    stock: Stock,
    x: torch.Tensor,
    weights: torch.Tensor,
    x_scales: torch.Tensor,
    weight_scales: torch.Tensor,
    block_size: Sequence[int],
    output_dtype: torch.dtype,
) -> torch.Tensor:
    """The flags have refused a target with other blocks or types, but a draft may have them."""
    columns, block = block_size
    if columns != block or block not in SCALE_BLOCKS or output_dtype != torch.bfloat16:
        return stock(x, weights, x_scales, weight_scales, block_size, output_dtype)
    return invariant_fp8_matmul(
        x, x_scales.contiguous(), weights, weight_scales.contiguous(), block
    )
