"""Deterministic inference's ops outside attention, beside SGLang's default and its invariant ones.

The shapes are those of one rank of eight. Marlin has no invariant form.
"""

from functools import partial

import torch
from sgl_kernel import fused_add_rmsnorm
from sgl_kernel.scalar_type import scalar_types
from sglang.kernels.ops.gemm.fp8_kernel import w8a8_block_fp8_matmul_triton
from sglang.kernels.ops.moe.moe_wna16_marlin import moe_wna16_marlin_gemm
from sglang.srt.batch_invariant_ops import batch_invariant_ops as stock

from benchmarks.timing import cold_us, gpu_us
from nsa_plugin.check.cases.invariant import sorted_routes
from nsa_plugin.kernels.invariant.fp4_experts import invariant_fp4_experts
from nsa_plugin.kernels.invariant.matmul import invariant_fp8_matmul, invariant_matmul
from nsa_plugin.kernels.invariant.norm import invariant_rms_norm

ROWS = (4, 128, 8192)
PRODUCTS = {
    "V3.2's router": (1, 256, 7168, torch.float32),
    "V4's compressor": (1, 2048, 4096, torch.float32),
    "absorbing 16 heads": (16, 512, 128, torch.bfloat16),
}
EXPERTS, CHOICES = 256, 6
EXPERT_PRODUCTS = {"up": (512, 4096), "down": (4096, 256)}


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def times(rivals, inputs):
    """Each call of a rival gets other inputs, so that none finds its weights in the L2 cache."""
    return {
        name: cold_us([partial(call, each) for each in inputs]) for name, call in rivals.items()
    }


def product(name, rows):
    matrices, columns, depth, dtype = PRODUCTS[name]
    x, out = normal(matrices, rows, depth), normal(matrices, rows, columns, dtype=dtype)
    if matrices == 1:
        rivals = {
            "default": lambda weights: torch.mm(x[0], weights[0], out_dtype=dtype),
            "invariant": lambda weights: stock._mm_dtype_compat(x[0], weights[0], dtype),
        }
    else:
        rivals = {
            "default": partial(torch.bmm, x),
            "invariant": partial(stock.bmm_batch_invariant, x),
        }
    rivals["plugin"] = lambda weights: invariant_matmul(x, weights, out)
    weights = [normal(matrices, columns, depth).mT for _ in range(4)]
    return {"op": name, "rows": rows, "us": times(rivals, weights)}


def fp8_product(rows, columns=1792, depth=5120, block=32):
    fp8, scales = torch.float8_e4m3fn, torch.rand(columns // block, depth // block, device="cuda")
    x, x_scales = normal(rows, depth, dtype=fp8), torch.rand(rows, depth // block, device="cuda")
    rivals = {
        "default": lambda weights: w8a8_block_fp8_matmul_triton(
            x, weights, x_scales, scales, [block, block], torch.bfloat16
        ),
        "plugin": lambda weights: invariant_fp8_matmul(x, x_scales, weights, scales, block),
    }
    weights = [normal(columns, depth, dtype=fp8) for _ in range(4)]
    return {"op": "V4.1's first projection, in Triton", "rows": rows, "us": times(rivals, weights)}


def fp4_experts(name, rows):
    (columns, depth), block, is_up = EXPERT_PRODUCTS[name], 8 if rows <= 256 else 64, name == "up"
    words = torch.empty(
        EXPERTS, depth // 16, 2 * columns, dtype=torch.int32, device="cuda"
    ).random_()
    scales = torch.full((EXPERTS, depth // 32, columns), 120, dtype=torch.uint8, device="cuda")
    x, out = normal(rows if is_up else rows * CHOICES, depth), normal(rows * CHOICES, columns)
    gains, locks = torch.rand(len(out), device="cuda"), words.new_zeros(1024)

    def routes():
        """Marlin reads a second length: that of the blocks for other ranks."""
        choices = torch.rand(rows, EXPERTS, device="cuda").topk(CHOICES).indices
        own = sorted_routes(choices, block)
        return own._replace(length=torch.nn.functional.pad(own.length, (0, 1)))

    def marlin(own):
        moe_wna16_marlin_gemm(
            *(
                x,
                out,
                words,
                None,
                scales.view(torch.float8_e8m0fnu),
                None,
                None,
                None,
                None,
                locks,
            ),
            *(*own[:3], gains, block, CHOICES if is_up else 1, not is_up, False),
            *(scalar_types.float4_e2m1f, len(x), columns, depth),
            use_fp32_reduce=True,
            expert_ids_are_sorted=True,
            zero_inactive_output=not is_up,
            has_inactive_prefix_count=True,
        )

    def ours(own):
        invariant_fp4_experts(x, words, scales, own, None if is_up else gains, out)

    us = times(
        {"default": marlin, "plugin": ours}, [routes() for _ in range(4 if rows < 100 else 1)]
    )
    return {"op": f"V4-Flash's FP4 experts, {name}", "rows": rows, "us": us}


def norm(rows, width=7168):
    x, residual, weight = normal(rows, width), normal(rows, width), normal(width)
    rivals = {
        "default": lambda: fused_add_rmsnorm(x, residual, weight, 1e-6),
        "invariant": lambda: stock.fused_add_rms_norm_batch_invariant(x, residual, weight),
        "plugin": lambda: invariant_rms_norm(x, weight, 1e-6, residual),
    }
    us = {name: gpu_us(call, 20 if rows < 1000 else 2) for name, call in rivals.items()}
    return {"op": "V3.2's residual and norm", "rows": rows, "us": us}


def run():
    measures = [partial(product, name) for name in PRODUCTS]
    measures += [fp8_product, *(partial(fp4_experts, name) for name in EXPERT_PRODUCTS), norm]
    return [measure(rows) for measure in measures for rows in ROWS]
