"""Compile every variant of the fast kernels that a worker can meet, before it serves."""

from __future__ import annotations

import functools

import torch

from nsa_plugin.kernels.attention import layout, masked, sparse_mla
from nsa_plugin.kernels.attention.store import store_fp8_kv
from nsa_plugin.kernels.common.checks import INDEX
from nsa_plugin.kernels.select import indexer, topk
from nsa_plugin.serving.dsa.fast_backend import Kernels


@functools.cache
def warm_up(kernels: Kernels, fp8_store: bool, index_heads: int, device: torch.device) -> None:
    """`index_heads` is 0 unless the indexer's front is ours."""
    if device.type != "cuda":
        return
    rank = kernels.rank
    if kernels.gathered_decode or kernels.gathered_prefill:
        for heads in sparse_mla.head_shares(rank.heads):
            sparse_mla.load(rank.kv == "FP8", heads, device)
    if kernels.masked_prefill:
        masked.load(rank.key_width, rank.value_width, device)
    if kernels.topk_decode or kernels.topk_prefill:
        for threads in topk.THREADS:
            topk.load(threads, device)
    for dtype in INDEX:
        slots = torch.zeros(1, dtype=dtype, device=device)
        if fp8_store:
            token = slots.new_zeros(1, layout.LATENT + layout.ROPE, dtype=torch.bfloat16)
            cache = slots.new_zeros(1, layout.FP8_ROW_BYTES, dtype=torch.uint8)
            store_fp8_kv(token[:, : layout.LATENT], token[:, layout.LATENT :], cache, slots)
        if index_heads:
            _warm_indexer(index_heads, slots)


def _warm_indexer(heads: int, slots: torch.Tensor) -> None:
    many = indexer.MOST_NARROW_ROWS // heads + 1
    vectors = slots.new_zeros(many, heads, indexer.WIDTH, dtype=torch.bfloat16)
    gates = slots.new_zeros(many, heads, dtype=torch.float32)
    table, gain = gates.new_zeros(1, indexer.ROTARY), gates.new_zeros(indexer.WIDTH)
    cache = slots.new_zeros(1, indexer.PAGE_BYTES, dtype=torch.uint8)
    for dtype in INDEX:
        positions = slots.new_zeros(many, dtype=dtype)
        for tokens in (slice(1), slice(many)):
            indexer.index_queries(vectors[tokens], gates[tokens], positions[tokens], table, 1.0)
        key, position = vectors[:1, 0], positions[:1]
        indexer.store_index_keys(key, gain, gain, 1e-6, position, table, cache, slots)
