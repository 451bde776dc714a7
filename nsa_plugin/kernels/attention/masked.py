"""Prefill attention in multi-head form: every pair is computed, and unselected ones are masked."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from pathlib import Path

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.attention import portable
from nsa_plugin.kernels.common import arguments, cuda
from nsa_plugin.kernels.common.checks import (
    BF16,
    INT32,
    check_aligned,
    check_int,
    check_scale,
    check_tensor,
    claim_output,
)
from nsa_plugin.kernels.common.operators import operator

KEYS_PER_TILE = {(192, 128): 128, (256, 256): 64}
"""By the widths of a head's key and value: DeepSeek-V3.2's, and GLM's."""
MAX_QUERIES, MAX_REQUESTS = 2**22, 2**14
"""The grid numbers query tiles and requests together, in 16 bits."""
_QUERIES_PER_TILE, _SPAN, _STAGES, _BARRIER_BYTES = 128, 128, 2, 128
_MASK_THREADS, _ATTENTION_THREADS = 128, 3 * 128
_HEADS_TOGETHER = 4
"""So few that their keys and values stay in the L2 cache from one query tile to the next."""


_Arguments = arguments.structure(
    indices=arguments.POINTER,
    cu_seqlens_q=arguments.POINTER,
    cu_seqlens_k=arguments.POINTER,
    mask=arguments.POINTER,
    out=arguments.POINTER,
    indices_row_stride=arguments.INT64,
    out_row_stride=arguments.INT64,
    out_head_stride=arguments.INT64,
    requests=arguments.INT32,
    queries=arguments.INT32,
    keys=arguments.INT32,
    selected=arguments.INT32,
    heads=arguments.INT32,
    spans=arguments.INT32,
    scale_log2=arguments.FLOAT,
    sinks=arguments.POINTER,
)


def _shared_bytes(key_width: int, value_width: int, keys: int) -> int:
    """Return the size of a tile of queries, the stages of keys and values, and the barriers."""
    values = _QUERIES_PER_TILE * key_width + _STAGES * keys * (key_width + value_width)
    return 2 * values + _BARRIER_BYTES


def _macros(variant: Mapping[str, int]) -> dict[str, int]:
    shared_bytes = _shared_bytes(variant["KEY_WIDTH"], variant["VALUE_WIDTH"], variant["KEYS"])
    return {
        "HAS_SINKS": variant.get("HAS_SINKS", False),
        "QUERIES": _QUERIES_PER_TILE,
        "SPAN": _SPAN,
        "STAGES": _STAGES,
        "LAUNCH_MASK_THREADS": _MASK_THREADS,
        "LAUNCH_THREADS": _ATTENTION_THREADS,
        "LAUNCH_SHARED_BYTES": shared_bytes,
    }


SOURCE = cuda.Source(Path(__file__).with_suffix(".cu"), _Arguments, _macros)


@operator(lambda q, v, **_: q.new_empty(*q.shape[:2], v.shape[2]))
def masked_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    indices: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    scale: float,
    *,
    max_seqlen_k: int | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return softmax(scale * q . k) v, over the keys that each query selected.

    q: [new, heads, d], k: [total, heads, d] and v: [total, heads, dv], in bf16 and packed by
        request, with (d, dv) of (192, 128) or (256, 256). Tokens and heads may be strided.
    indices: [new, top_k] int32, rows of `k`. Entries that are negative, in another request or in
        the query's future are skipped, and a repeated one counts once. A query with none left
        gives zeros.
    cu_seqlens_q, cu_seqlens_k: [requests + 1] int32, ascending from 0. A request's queries are its
        last tokens. Queries after the last request give zeros.
    max_seqlen_k: at least the longest request, by default `total`. The mask is a temporary of
        new * max_seqlen_k bits.
    sinks: [heads] float32. exp(sink) joins the denominator once, unscaled. -inf means no sink.
    out: [new, heads, dv] bf16.

    A request's values must be finite, unselected ones too. Other requests' need not be.
    """
    _check_heads(q, k, v)
    (new, heads, _), device = q.shape, q.device
    check_tensor("indices", indices, (new, None), INT32, device, strided=True)
    check_tensor("cu_seqlens_q", cu_seqlens_q, (None,), INT32, device)
    check_tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, INT32, device)
    check_int("the length of cu_seqlens_q", cu_seqlens_q.shape[0], 1, MAX_REQUESTS + 1)
    check_scale("scale", scale)
    if max_seqlen_k is not None:
        check_int("max_seqlen_k", max_seqlen_k, 0)
    if sinks is not None:
        check_tensor("sinks", sinks, (heads,), (torch.float32,), device)
    shape = (new, heads, v.shape[2])
    if out is None:
        out = q.new_empty(shape)
    else:
        check_tensor("out", out, shape, BF16, device, strided=True)
        check_aligned("out", out, 4)
        bounds = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
        claim_output("out", out, q=q, k=k, v=v, indices=indices, sinks=sinks, **bounds)

    total = k.shape[0]
    longest = total if max_seqlen_k is None else min(max_seqlen_k, total)
    if not out.numel() or not longest:
        return out.zero_()
    run = _run_on_hopper if cuda.is_hopper(device) else portable.masked
    run(q, k, v, indices, cu_seqlens_q, cu_seqlens_k, scale, longest, out, sinks)
    return out


def constants_for(key_width: int, value_width: int) -> dict[str, int]:
    keys = KEYS_PER_TILE[key_width, value_width]
    return {"KEY_WIDTH": key_width, "VALUE_WIDTH": value_width, "KEYS": keys}


@functools.cache
def load(
    key_width: int, value_width: int, device: torch.device, has_sinks: bool
) -> tuple[cuda.CudaKernel, cuda.CudaKernel]:
    """Return the kernel that builds the mask, and the one that attends."""
    variant = constants_for(key_width, value_width)
    cubin = cuda.compile_for_hopper(SOURCE, **variant, HAS_SINKS=has_sinks)
    return cuda.CudaKernel(cubin, "mask_kernel", device), cuda.CudaKernel(
        cubin, "masked_kernel", device
    )


def _check_heads(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    check_tensor("q", q, (None, None, None), BF16, strided=True)
    check_tensor("k", k, (None, *q.shape[1:]), BF16, q.device, strided=True)
    check_tensor("v", v, (*k.shape[:2], None), BF16, q.device, strided=True)
    if (widths := (q.shape[2], v.shape[2])) not in KEYS_PER_TILE:
        known = " or ".join(map(str, KEYS_PER_TILE))
        raise ValueError(f"q and v must have heads of {known} channels, got {widths}")
    check_int("the length of q", q.shape[0], 0, MAX_QUERIES)
    check_int("the length of k", k.shape[0], 0, 2**30)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_aligned(name, tensor, 16)


def _run_on_hopper(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    indices: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    scale: float,
    longest: int,
    out: torch.Tensor,
    sinks: torch.Tensor | None,
) -> None:
    (new, heads, key_width), value_width = q.shape, v.shape[2]
    requests, spans = cu_seqlens_q.shape[0] - 1, cdiv(longest, _SPAN)
    mask = indices.new_empty(new, spans * _SPAN // 32)
    packed = _Arguments(
        indices=indices.data_ptr(),
        cu_seqlens_q=cu_seqlens_q.data_ptr(),
        cu_seqlens_k=cu_seqlens_k.data_ptr(),
        mask=mask.data_ptr(),
        out=out.data_ptr(),
        indices_row_stride=indices.stride(0),
        out_row_stride=out.stride(0),
        out_head_stride=out.stride(1),
        requests=requests,
        queries=new,
        keys=k.shape[0],
        selected=indices.shape[1],
        heads=heads,
        spans=spans,
        scale_log2=scale * math.log2(math.e),
        sinks=None if sinks is None else sinks.data_ptr(),
    )
    keys, together = KEYS_PER_TILE[key_width, value_width], min(heads, _HEADS_TOGETHER)
    maps = [cuda.tile_map(q, _QUERIES_PER_TILE), cuda.tile_map(k, keys), cuda.tile_map(v, keys)]
    build_mask, attend = load(key_width, value_width, q.device, sinks is not None)
    build_mask.launch((new, 1, 1), _MASK_THREADS, [packed])
    attend.launch(
        (together, new // _QUERIES_PER_TILE + requests + 1, cdiv(heads, together)),
        _ATTENTION_THREADS,
        [*maps, packed],
        shared_bytes=_shared_bytes(key_width, value_width, keys),
    )
