"""Cases for attention over each head's selected pages."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

import torch

from nsa_plugin.check.arena import Arena, expect_close
from nsa_plugin.check.cases.case import Case
from nsa_plugin.check.cases.select import SELECTIONS, Selection
from nsa_plugin.reference.attention import sparse_attention
from nsa_plugin.reference.select import selected_pages


def attention_inputs(
    selection: Selection, arena: Arena, group: int, width: int | None = None
) -> tuple[torch.Tensor, ...]:
    """Return `SparsePagedDecode`'s arguments, with NaN wherever it must not look."""
    table, seq_lens, indices, offsets = selection.inputs(arena, width)
    heads, size = len(selection.chosen), selection.page_size
    caches = torch.full((2, table.numel(), size, heads, 128), torch.nan, dtype=torch.bfloat16)
    for head, (request, length) in itertools.product(range(heads), enumerate(selection.lengths)):
        own, ids = list(selection.chosen[head][request]), table[request].tolist()
        for page in selected_pages(own, length, size, selection.block_size or size):
            live = min(size, length - page * size)
            caches[:, ids[page], :live, head] = arena.normal(2, live, 128)
    query = arena.input("query", arena.normal(len(table), heads * group, 128).bfloat16())
    return query, *arena.input("caches", caches), table, seq_lens, indices, offsets


def _attend(selection: Selection, kernel: Callable, arena: Arena, group: int = 4) -> None:
    inputs = attention_inputs(selection, arena, group)
    query, table = inputs[0], inputs[3]
    decode = kernel(
        len(query),
        query.shape[1],
        len(selection.chosen),
        128,
        table.shape[1],
        selection.page_size,
        selection.block_size,
        device=arena.device,
    )
    out = arena.output("out", *query.shape, dtype=query.dtype)
    expected = sparse_attention(*inputs, block_size=selection.block_size)
    decode(*inputs, out=out)
    expect_close("out", out, expected, 1e-2)


def _attend_head_major(kernel: Callable, arena: Arena) -> None:
    """With no `out`, and a scale of its own."""
    query, keys, values, *batch = attention_inputs(SELECTIONS["odd indices"], arena, 4)
    options = {"kv_layout": "HND", "sm_scale": 0.2, "device": arena.device}
    decode = kernel(*query.shape[:2], keys.shape[2], 128, batch[0].shape[1], **options)
    caches = (arena.input("caches", cache.transpose(1, 2)) for cache in (keys, values))
    expected = sparse_attention(query.double() * 0.2 * 128**0.5, keys, values, *batch)
    expect_close("the result", decode(query, *caches, *batch), expected, 1e-2)


CASES = [
    *(Case("SparsePagedDecode", name, partial(_attend, s)) for name, s in SELECTIONS.items()),
    Case("SparsePagedDecode", "head-major caches", _attend_head_major),
]
