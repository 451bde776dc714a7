"""The arguments that all of block-sparse attention's Hopper kernels share."""

from __future__ import annotations

import ctypes
import math

import torch

from nsa_plugin.kernels.block_sparse.attention_inputs import Attending
from nsa_plugin.kernels.common.arguments import FLOAT, INT32, INT64, POINTER, structure

_Integers = structure("Integers", data=POINTER, stride=INT64, is_wide=INT32)
Batch = structure(
    "Batch",
    q=POINTER,
    k_cache=POINTER,
    v_cache=POINTER,
    blocks=POINTER,
    page_table=POINTER,
    gathered=POINTER,
    out=POINTER,
    cu_rows=_Integers,
    seq_lens=_Integers,
    table_rows=_Integers,
    q_row_stride=INT64,
    q_head_stride=INT64,
    out_row_stride=INT64,
    out_head_stride=INT64,
    k_slot_bytes=INT64,
    k_head_bytes=INT64,
    v_slot_bytes=INT64,
    v_head_bytes=INT64,
    blocks_head_stride=INT64,
    blocks_row_stride=INT64,
    table_row_stride=INT64,
    rows=INT32,
    requests=INT32,
    group=INT32,
    selected=INT32,
    block_size=INT32,
    entry_tokens=INT32,
    table_count=INT32,
    table_tokens=INT32,
    cache_slots=INT32,
    scale_log2=FLOAT,
    v_scale=FLOAT,
)


def _integers(values: torch.Tensor | None) -> ctypes.Structure:
    if values is None:
        return _Integers()
    return _Integers(data=values.data_ptr(), stride=values.stride(0), is_wide=values.itemsize == 8)


def pack(inputs: Attending, gathered: torch.Tensor | None, out: torch.Tensor) -> ctypes.Structure:
    q, k_cache, v_cache, blocks, table = inputs[:5]
    return Batch(
        q=q.data_ptr(),
        k_cache=k_cache.data_ptr(),
        v_cache=v_cache.data_ptr(),
        blocks=blocks.data_ptr(),
        page_table=table.data_ptr(),
        gathered=None if gathered is None else gathered.data_ptr(),
        out=out.data_ptr(),
        cu_rows=_integers(inputs.cu_rows),
        seq_lens=_integers(inputs.seq_lens),
        table_rows=_integers(inputs.table_rows),
        q_row_stride=q.stride(0),
        q_head_stride=q.stride(1),
        out_row_stride=out.stride(0),
        out_head_stride=out.stride(1),
        k_slot_bytes=k_cache.stride(0) * k_cache.itemsize,
        k_head_bytes=k_cache.stride(1) * k_cache.itemsize,
        v_slot_bytes=v_cache.stride(0) * v_cache.itemsize,
        v_head_bytes=v_cache.stride(1) * v_cache.itemsize,
        blocks_head_stride=blocks.stride(0),
        blocks_row_stride=blocks.stride(1),
        table_row_stride=table.stride(0),
        rows=q.shape[0],
        requests=inputs.seq_lens.shape[0],
        group=inputs.group,
        selected=blocks.shape[2],
        block_size=inputs.block_size,
        entry_tokens=inputs.entry_tokens,
        table_count=table.shape[0],
        table_tokens=inputs.table_tokens,
        cache_slots=k_cache.shape[0],
        scale_log2=inputs.scale * inputs.k_scale * math.log2(math.e),
        v_scale=inputs.v_scale,
    )
