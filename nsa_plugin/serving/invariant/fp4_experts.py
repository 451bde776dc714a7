"""Our product in the place of Marlin's, for the FP4 experts of the published V4 and V4.1."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nsa_plugin.kernels.invariant.fp4_experts import invariant_fp4_experts
from nsa_plugin.kernels.invariant.fp4_portable import Routes
from nsa_plugin.reference.invariant import in_marlins_layout
from nsa_plugin.serving.feature import Obstacle, refuse_determinism
from nsa_plugin.serving.invariant.op import InvariantOp, has_fp4_experts
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import calls, wraps

_FORM: dict[str, Any] = {"since": "0.5.23", "differs_before": True}
_PRODUCT = wraps(
    "sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe.moe_wna16_marlin_gemm",
    "a, c_or_none, b_q_weight, b_bias_or_none, b_scales, global_scale_or_none, b_zeros_or_none, "
    "g_idx_or_none, perm_or_none, workspace, sorted_token_ids, expert_ids, num_tokens_post_padded, "
    "topk_weights, moe_block_size, top_k, mul_topk_weights, ...",
    "Where Marlin cuts a sum depends on the batch, so deterministic inference has our kernel.",
    optional=True,  # SGLang imports it only where it has a GPU
    **_FORM,
)
_REPACK = calls(
    "sglang.srt.layers.quantization.marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin",
    "layer",
    "At start-up, we see that it lays weights out as our kernel reads them.",
    **_FORM,
)


class Fp4Experts(InvariantOp):
    name, seams = "invariant FP4 experts", (_PRODUCT, _REPACK)

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return super().applies_to(launch) and has_fp4_experts(launch)

    @classmethod
    def stop_if_asked_for(cls, launch: Launch, obstacle: Obstacle) -> None:
        refuse_determinism(f"Marlin's FP4 experts follow the batch ({obstacle.reason})")

    def warm_up(self) -> None:
        if not _PRODUCT.exists():
            raise RuntimeError(f"SGLang has no {_PRODUCT.path}")
        if not is_layout_known(self.model.device):
            raise RuntimeError("SGLang lays their weights out in a way that we do not know")

    def install(self) -> None:
        changes.wrap(_PRODUCT, _product)


def is_layout_known(device: torch.device) -> bool:
    """Have SGLang repack one small expert, and compare that with the layout that we read."""
    random, layer, expected = torch.Generator().manual_seed(0), torch.nn.Module(), {}
    for name, columns in (("w13", 256), ("w2", 128)):
        codes = torch.randint(16, (1, columns, 128), generator=random, dtype=torch.uint8)
        exponents = torch.randint(100, 140, (1, columns, 4), generator=random, dtype=torch.uint8)
        packed = codes[..., ::2] | codes[..., 1::2] << 4
        layer.register_buffer(f"{name}_weight", packed.to(device).view(torch.int8))
        scales = exponents.to(device).view(torch.float8_e8m0fnu)
        layer.register_buffer(f"{name}_weight_scale_inv", scales)
        expected[name] = in_marlins_layout(codes, exponents)
    _REPACK(layer)
    return all(
        torch.equal(getattr(layer, f"{name}_weight").cpu(), words)
        and torch.equal(getattr(layer, f"{name}_weight_scale").view(torch.uint8).cpu(), scales)
        for name, (words, scales) in expected.items()
    )


def _product(stock: Callable[..., torch.Tensor], *args: Any, **options: Any) -> torch.Tensor:
    """A draft's experts may be of another format."""
    x, out, words, bias, scales, *_, order, block_experts, length, gains = args
    is_fp4 = scales.dtype == torch.float8_e8m0fnu and options["b_q_type"].size_bits == 4
    if not is_fp4 or bias is not None:
        return stock(*args, **options)
    routes = Routes(order, block_experts, length, options["moe_block_size"])
    gains = gains.float().flatten() if options["mul_topk_weights"] else None
    return invariant_fp4_experts(x, words, scales.view(torch.uint8), routes, gains, out)
