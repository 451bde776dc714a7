"""Products and norms in plain torch and float64, and Marlin's layout of MXFP4 weights."""

from __future__ import annotations

import torch

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def matmul(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return x.double() @ weights.double()


def fp8_matmul(
    x: torch.Tensor,
    x_scales: torch.Tensor,
    weights: torch.Tensor,
    weight_scales: torch.Tensor,
    block: int,
) -> torch.Tensor:
    columns, depth = weights.shape
    by_channel = x_scales.repeat_interleave(block, 1)[:, :depth]
    by_weight = weight_scales.repeat_interleave(block, 0).repeat_interleave(block, 1)
    return (x.double() * by_channel) @ (weights.double() * by_weight[:columns, :depth]).T


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, epsilon: float, residual: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    total = x.double() if residual is None else x.double() + residual.double()
    return total * (total.square().mean(1, keepdim=True) + epsilon).rsqrt() * weight.double(), total


def fp4_experts(
    x: torch.Tensor, codes: torch.Tensor, exponents: torch.Tensor, choices: torch.Tensor
) -> torch.Tensor:
    """Return a row for each of `choices`, which is [rows, routes]. A negative one gives zeros.

    `codes` is [experts, columns, depth], and `exponents` has an entry for every 32 channels.
    """
    sizes = torch.tensor(_E2M1, dtype=torch.float64, device=x.device)
    out = sizes.new_zeros(*choices.shape, codes.shape[1])
    for expert in choices[choices >= 0].unique().tolist():
        scales = (exponents[expert].double() - 127).exp2().repeat_interleave(32, 1)
        weights = torch.cat([sizes, -sizes])[codes[expert].long()] * scales
        row, route = (choices == expert).nonzero().T
        out[row, route] = x[row].double() @ weights.T
    return out.flatten(0, 1)


def in_marlins_layout(
    codes: torch.Tensor, exponents: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the words and the scales that Marlin's repacking makes of those two."""
    experts, columns, depth = codes.shape
    # A column is (tile, strip, which of a thread's two, thread's row), and a channel is
    # (step, early or late, thread's place in its row, which of a pair).
    parts = codes.view(experts, columns // 64, 4, 2, 8, depth // 16, 2, 4, 2)
    nibbles = parts.permute(0, 5, 1, 4, 7, 2, 8, 3, 6).reshape(experts, depth // 16, -1, 2)
    words = (nibbles[..., 0] | nibbles[..., 1] << 4).contiguous().view(torch.int32)
    scales = exponents.view(experts, columns // 64, 2, 2, 2, 8, depth // 32)
    return words, scales.permute(0, 6, 1, 5, 2, 4, 3).reshape(experts, depth // 32, columns)
