"""Absorbed attention over each row's selected cache slots."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from pathlib import Path

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.attention import gathered, layout, portable
from nsa_plugin.kernels.attention.gathered import Plan, head_shares
from nsa_plugin.kernels.common import arguments, cuda
from nsa_plugin.kernels.common.checks import (
    BF16,
    INT32,
    check_aligned,
    check_scale,
    check_tensor,
    claim_output,
)
from nsa_plugin.kernels.common.operators import operator

_STAGES = 2
"""More were no faster."""
_MAX_WIDE_CLUSTERS = 7
"""So many clusters of 16 blocks run at once."""
_BF16_SPLITS = {7: 16, 22: 8, 62: 4, 70: 2, 86: 8, 136: 1, 184: 4, 264: 1, 408: 2}
_FP8_SPLITS = {
    8: {7: 16, 44: 8, 92: 4, 132: 8, 196: 2, 280: 4, 396: 1, 600: 2},
    16: {7: 16, 34: 8, 62: 4, 66: 2, 92: 4, 132: 2, 184: 4, 264: 1, 328: 2},
}
"""The fastest splits for up to so many rows, by a block's heads, on an H200. Past these it is 1.

They do not fall steadily, because what counts is how full the last wave of blocks is.
`python -m benchmarks.tune` measures them.
"""


_Arguments = arguments.structure(
    q_nope=arguments.POINTER,
    q_rope=arguments.POINTER,
    cache=arguments.POINTER,
    slots=arguments.POINTER,
    out=arguments.POINTER,
    nope_row_stride=arguments.INT64,
    nope_head_stride=arguments.INT64,
    rope_row_stride=arguments.INT64,
    rope_head_stride=arguments.INT64,
    slots_row_stride=arguments.INT64,
    out_row_stride=arguments.INT64,
    out_head_stride=arguments.INT64,
    cache_slots=arguments.INT32,
    selected=arguments.INT32,
    heads=arguments.INT32,
    splits=arguments.INT32,
    scale_log2=arguments.FLOAT,
    sinks=arguments.POINTER,
)


@functools.cache
def _shared_bytes(fp8: bool, rotary: bool) -> int:
    return gathered.shared_bytes(layout.latent_layout(fp8, rotary), _STAGES)


def _macros(variant: Mapping[str, int]) -> dict[str, int]:
    own = layout.latent_layout(bool(variant["FP8"]), bool(variant.get("ROTARY", True)))
    return gathered.macros(own, _STAGES) | {"HAS_SINKS": variant.get("HAS_SINKS", False)}


SOURCE = cuda.Source(Path(__file__).with_suffix(".cu"), _Arguments, _macros)


@operator(lambda q_nope, **_: q_nope.new_empty(q_nope.shape))
def sparse_mla_attention(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    scale: float,
    *,
    splits: int | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return softmax(scale * q . key) over each row's slots, applied to their latent channels.

    q_nope: [rows, heads, 512] bf16, and q_rope: [rows, heads, 64]. Rows and heads may be strided.
    kv_cache: [slots, 576] bf16, or [slots, 656] uint8 or float8 in SGLang's FP8 layout.
        For a model without RoPE, q_rope is [rows, heads, 0] and the cache [slots, 512] bf16.
    slots: [rows, k] int32. Entries that are negative or past the cache are skipped, wherever they
        stand, and a repeated one counts each time. A row with none left gives zeros.
    splits: how many blocks share a row: 1, 2, 4, 8 or 16. By default it follows the batch. Given,
        it makes a row's bits independent of the other rows. Where a GPU cannot run so many as a
        cluster, as an H20 may not run 16, it takes the most that it can.
    sinks: [heads] float32. exp(sink) joins the denominator once, unscaled. -inf means no sink.
    out: [rows, heads, 512] bf16.

    Nothing else is allocated, and no slot that a row does not select is read for it.
    """
    check_tensor("q_nope", q_nope, (None, None, layout.LATENT), BF16, strided=True)
    (rows, heads, _), device = q_nope.shape, q_nope.device
    rotary = getattr(q_rope, "shape", ())[-1:] != (0,)
    check_tensor("q_rope", q_rope, (rows, heads, layout.ROPE * rotary), BF16, device, strided=True)
    check_aligned("q_nope", q_nope, 4)
    check_aligned("q_rope", q_rope, 4)
    layout.check_cache(kv_cache, device, rotary=rotary)
    check_tensor("slots", slots, (rows, None), INT32, device, strided=True)
    check_scale("scale", scale)
    gathered.check_splits(splits)
    if sinks is not None:
        check_tensor("sinks", sinks, (heads,), (torch.float32,), device)
    if out is None:
        out = q_nope.new_empty(q_nope.shape)
    else:
        check_tensor("out", out, q_nope.shape, BF16, device, strided=True)
        check_aligned("out", out, 8)
        claim_output(
            "out", out, q_nope=q_nope, q_rope=q_rope, kv_cache=kv_cache, slots=slots, sinks=sinks
        )

    if not out.numel():
        return out
    if cuda.is_hopper(device):
        fp8 = kv_cache.dtype in layout.FP8
        plan = choose_plan(rows, heads, fp8, splits, device, rotary, sinks is not None)
        run_plan(plan, q_nope, q_rope, kv_cache, slots, scale, out, sinks)
    else:
        portable.sparse_mla(q_nope, q_rope, kv_cache, slots, scale, out, sinks)
    return out


@functools.cache
def load(
    fp8: bool, heads: int, device: torch.device, rotary: bool, has_sinks: bool
) -> cuda.CudaKernel:
    variant = {"FP8": fp8, "ROTARY": rotary, "HEADS": heads, "HAS_SINKS": has_sinks}
    cubin = cuda.compile_for_hopper(SOURCE, **variant)
    return cuda.CudaKernel(cubin, "sparse_mla_kernel", device)


@functools.lru_cache(maxsize=4096)
def choose_plan(
    rows: int,
    heads: int,
    fp8: bool,
    splits: int | None,
    device: torch.device,
    rotary: bool = True,
    has_sinks: bool = False,
) -> Plan:
    rows = gathered.as_tuned(rows, device)
    halves_fit = rows * cdiv(heads, 8) <= _MAX_WIDE_CLUSTERS
    own_heads = 8 if heads <= 8 or halves_fit else 16
    splits = splits or tuned_splits(rows * cdiv(heads, own_heads), own_heads, fp8)
    shared_bytes = _shared_bytes(fp8, rotary)
    blocks = [(load(fp8, n, device, rotary, has_sinks), shared_bytes) for n in head_shares(heads)]
    return gathered.fitted(Plan(own_heads, splits), blocks)


def tuned_splits(clusters: int, own_heads: int, fp8: bool) -> int:
    """Look up the splits for a launch in which each cluster has `own_heads` heads of one row."""
    table = _FP8_SPLITS[own_heads] if fp8 else _BF16_SPLITS
    return next((splits for most, splits in table.items() if clusters <= most), 1)


def run_plan(
    plan: Plan,
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    scale: float,
    out: torch.Tensor,
    sinks: torch.Tensor | None = None,
) -> None:
    """Launch the Hopper kernel, on arguments that have been checked."""
    (rows, heads, _), fp8, rotary = out.shape, kv_cache.dtype in layout.FP8, q_rope.shape[2] > 0
    nope_strides, rope_strides, out_strides = q_nope.stride(), q_rope.stride(), out.stride()
    packed = _Arguments(
        q_nope=q_nope.data_ptr(),
        q_rope=q_rope.data_ptr(),
        cache=kv_cache.data_ptr(),
        slots=slots.data_ptr(),
        out=out.data_ptr(),
        nope_row_stride=nope_strides[0],
        nope_head_stride=nope_strides[1],
        rope_row_stride=rope_strides[0],
        rope_head_stride=rope_strides[1],
        slots_row_stride=slots.stride(0),
        out_row_stride=out_strides[0],
        out_head_stride=out_strides[1],
        cache_slots=kv_cache.shape[0],
        selected=slots.shape[1],
        heads=heads,
        splits=plan.splits,
        scale_log2=scale * math.log2(math.e),
        sinks=None if sinks is None else sinks.data_ptr(),
    )
    load(fp8, plan.heads, out.device, rotary, sinks is not None).launch(
        plan.grid(rows, heads),
        gathered.THREADS,
        [packed],
        shared_bytes=_shared_bytes(fp8, rotary),
        cluster=plan.splits,
    )
