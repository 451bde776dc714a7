"""Cases for deterministic inference's dense attention. It is that to every block of a request."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nsa_plugin.check.arena import Arena, expect_close, expect_equal
from nsa_plugin.check.cases.block_sparse_attention import ERROR, MINIMAX, Batch
from nsa_plugin.check.cases.case import Case
from nsa_plugin.reference.block_sparse_attention import block_sparse_attention

_CHECKED_ROWS = 64


def expected(q: torch.Tensor, only_rows: list[int] | None = None, **named: Any) -> torch.Tensor:
    every_page = torch.arange(named["page_table"].shape[1], dtype=torch.int32, device=q.device)
    blocks = every_page.expand(named["k_cache"].shape[1], len(q), -1)
    return block_sparse_attention(
        q, **named, blocks=blocks, block_size=named["page_size"], only_rows=only_rows
    )


def _attend(batch: Batch, kernel: Callable, arena: Arena) -> tuple[dict[str, Any], torch.Tensor]:
    arguments = batch.arguments(arena)
    del arguments["blocks"], arguments["block_size"]
    out = arena.output_rows("out", *arguments["q"].shape, spare=8)
    kernel(**arguments, out=out)
    rows = list(range(len(out)))[:: -max(len(out) // _CHECKED_ROWS, 1)]
    expect_close("out", out[rows], expected(**arguments, only_rows=rows), ERROR)
    return arguments, out


def _same_bits(batch: Batch, kernel: Callable, arena: Arena) -> None:
    """Attend for the whole batch, then for a later chunk of its last request, then for one row."""
    arguments, whole = _attend(batch, kernel, arena)
    first, end = arguments["cu_rows"][-2:].tolist()
    for start, stop in (((first + end) // 2, end), (first + 1, first + 2)):
        alone = {
            "q": arguments["q"][start:stop],
            "page_table": arguments["page_table"][-1:],
            "cu_rows": None,
            "seq_lens": arguments["seq_lens"][-1:] - (end - stop),
        }
        result = kernel(**arguments | alone)
        expect_equal(f"the result for {stop - start} rows", result, whole[start:stop])


def _case(name: str, batch: Batch, body: Callable[..., Any] = _attend) -> Case:
    return Case("invariant_attention", name, partial(body, batch))


_SHAPE = MINIMAX._replace(selected=1)
CASES = [
    _case("decode in a graph", Batch(_SHAPE, [(1, 129), (1, 1), (1, 0)], equal_rows=True)),
    _case("draft rows, FP8", Batch(_SHAPE, [(4, 66), (4, 4)], fp8=True, equal_rows=True)),
    _case(
        "two KV heads of 12 heads, and rows that no request owns",
        Batch(
            _SHAPE._replace(group=12, kv_heads=2),
            [(11, 20), (0, 70), (1, 1)],
            growth=200,
            padding_rows=2,
        ),
    ),
    _case("pages outside the cache", Batch(_SHAPE, [(2, 650)], odd_entries=True)),
    _case("no rows", Batch(_SHAPE, [(0, 9)])),
    _case("no requests", Batch(_SHAPE, [], padding_rows=1)),
    _case(
        "the same bits in any batch, across the end of a part",
        Batch(_SHAPE, [(1, 9), (5, 1026)], growth=4000),
        _same_bits,
    ),
]
