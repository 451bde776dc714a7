"""Lay out a rank's queries for an all-to-all that gives each rank a block of rows."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.common.checks import BF16, check_int, check_tensor
from nsa_plugin.kernels.common.launch import launch

_ROWS = 8
_WIDTHS = frozenset(2**power for power in range(13))
_MAX_GRID = 2**16 - 1
"""CUDA's limit on the second and third axis of a grid."""


@triton.jit(do_not_specialize=["rows", "block"])
def _pack_kernel(
    q_nope: tl.tensor,
    q_rope: tl.tensor,
    out: tl.tensor,
    nope_row_stride: int,
    nope_head_stride: int,
    rope_row_stride: int,
    rope_head_stride: int,
    rows: int,
    block: int,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    head, rank = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    place = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    row = rank * block + place
    in_block = place < block
    exists = in_block & (row < rows)
    latent = tl.arange(0, LATENT)[None, :]
    nope = tl.load(q_nope + row * nope_row_stride + head * nope_head_stride + latent, exists, 0)
    if ROPE > 0:
        rotary = tl.arange(0, ROPE)[None, :]
        rope = tl.load(q_rope + row * rope_row_stride + head * rope_head_stride + rotary, exists, 0)
    target = out + ((rank * tl.num_programs(1) + head) * block + place) * (LATENT + ROPE)
    tl.store(target + latent, nope, in_block)
    if ROPE > 0:
        tl.store(target + LATENT + rotary, rope, in_block)


def pack_queries(q_nope: torch.Tensor, q_rope: torch.Tensor, ranks: int) -> torch.Tensor:
    """Return the queries as [ranks, heads, block, latent + rope], with zeros past the last row.

    q_nope: [rows, heads, latent] and q_rope: [rows, heads, rope], in bf16. Rows and heads may be
        strided, and both widths are powers of two, up to 4,096. `rope` may also be 0.

    A block has ceil(rows / ranks) rows. Heads come before rows, so that what a rank receives is
    [all heads, block, width] with no further copy.
    """
    check_tensor("q_nope", q_nope, (None, None, None), BF16, strided=True)
    (rows, heads, latent), device = q_nope.shape, q_nope.device
    check_tensor("q_rope", q_rope, (rows, heads, None), BF16, device, strided=True)
    check_int("ranks", ranks, 1, _MAX_GRID)
    check_int("the heads of q_nope", heads, 0, _MAX_GRID)
    block, rope = cdiv(rows, ranks), q_rope.shape[2]
    if latent not in _WIDTHS or (rope and rope not in _WIDTHS):
        raise ValueError(
            f"the widths of q_nope and q_rope must be powers of two up to {max(_WIDTHS)}, got "
            f"{latent} and {rope}"
        )
    out = q_nope.new_empty(ranks, heads, block, latent + rope)
    if out.numel():
        launch(
            _pack_kernel,
            (cdiv(block, _ROWS), heads, ranks),
            device,
            q_nope=q_nope,
            q_rope=q_rope,
            out=out,
            nope_row_stride=q_nope.stride(0),
            nope_head_stride=q_nope.stride(1),
            rope_row_stride=q_rope.stride(0),
            rope_head_stride=q_rope.stride(1),
            rows=rows,
            block=block,
            LATENT=latent,
            ROPE=rope,
            ROWS=_ROWS,
        )
    return out
