"""One step of a product, in the form whose bits are the same at any tile size."""

import triton
import triton.language as tl

from nsa_plugin.kernels.common.launch import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
LEAST_COLUMNS = 64
"""Hopper's warpgroup instruction needs a left operand of 64 rows, but takes 16 on the right. With
the weights on the left, a batch of any size gets that one instruction, and so one rounding."""


@triton.jit
def add_product(total: tl.tensor, weights: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Return `total + weights @ x.T`, as [columns, rows]."""
    if _INTERPRETED:
        # NumPy has no small floats, and the order of its sums follows the shapes.
        left, right = weights.to(tl.float32).to(tl.float64), x.to(tl.float32).to(tl.float64)
        return total + tl.dot(left, tl.trans(right), out_dtype=tl.float64).to(tl.float32)
    else:
        return tl.dot(weights, tl.trans(x), total)
