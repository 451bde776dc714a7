"""Cases for absorbed attention over selected slots, and for the FP8 store that it reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from nsa_plugin.check.arena import Arena, expect_close, expect_equal, expect_within
from nsa_plugin.check.cases.case import Case
from nsa_plugin.reference import attention as reference

ERROR = 5e-3
"""Of a head's output, relative to its norm. Rounding it to bf16 alone gives up to 0.002."""
CACHE_SLOTS = 3000


def _everywhere(slots: torch.Tensor) -> None:
    """Leave every entry valid."""


def _only_the_last(slots: torch.Tensor) -> None:
    slots[:, :-1] = -1


def _holes(slots: torch.Tensor) -> None:
    """A row each: none valid, a short prefix, a long gap, every other tile, and strays."""
    slots[0], slots[1, 70:], slots[2, 3:-40] = -1, -1, -1
    slots[3, torch.arange(slots.shape[1]) // 32 % 2 == 0] = -1
    slots[4, ::3], slots[4, 1::7], slots[4, 2::11] = CACHE_SLOTS, -(2**31), 2**31 - 1


def _open_group(slots: torch.Tensor) -> None:
    """A row each: up to three tokens in the last columns, after a short history and the filler."""
    for row, own in enumerate(slots):
        own[4 * row : -3], own[len(own) - 2 + row % 3 :] = -1, -1


def _repeats(slots: torch.Tensor) -> None:
    slots[:, ::2] = slots[:, :1]


def sink_options(arena: Arena, heads: int, size: float | None) -> dict[str, torch.Tensor]:
    """Return a call's `sinks` unless `size` is None. They lie round it, and one head has none."""
    if size is None:
        return {}
    sinks = size + 2 * arena.normal(heads)
    sinks[1:2] = -torch.inf
    return {"sinks": arena.input("sinks", sinks)}


@dataclass(frozen=True)
class Gather:
    rows: int
    heads: int
    k: int
    edit: Callable[[torch.Tensor], None] = _everywhere
    scale: float = 0.1
    query_size: float = 1
    key_sizes: float = 0
    """Each token's groups of channels are scaled by up to 2 to the power of this, either way."""
    splits: int | None = None
    strided: bool = False
    give_out: bool = True
    rotary: bool = True
    sink_size: float | None = None

    def inputs(self, arena: Arena, fp8: bool) -> tuple[torch.Tensor, ...]:
        """Return (q_nope, q_rope, kv_cache, slots), with NaN in every slot that is not selected."""
        slots = torch.zeros(self.rows, self.k, dtype=torch.int32)
        for row in slots:
            row.copy_(arena.permutation(CACHE_SLOTS - 1)[: self.k] + 1)
        self.edit(slots)
        keys = arena.normal(CACHE_SLOTS, 9, 64)
        sizes = torch.rand(CACHE_SLOTS, 4, 1, generator=arena.random).repeat_interleave(2, 1)
        keys[:, :8] *= 2 ** (self.key_sizes * (2 * sizes - 1))
        keys[::13, :8] = 0  # so FP8 has scales of 0
        width = 576 if self.rotary else 512
        cache = keys.flatten(1)[:, :width].bfloat16()
        unused = ~torch.isin(torch.arange(CACHE_SLOTS), slots)
        cache[unused] = torch.nan
        if fp8:
            cache = reference.as_fp8_rows(cache[:, :512], cache[:, 512:])
        queries = (arena.normal(self.rows, self.heads, width) * self.query_size).bfloat16()
        q_nope, q_rope = queries.tensor_split([512], 2)
        if self.strided:
            q_nope = arena.input("q_nope", q_nope.transpose(0, 1)).transpose(0, 1)
            q_rope = arena.input("q_rope", queries)[..., 512:]
            slots = arena.input("slots", slots.repeat(1, 2))[:, : self.k]
            cache = cache.view(torch.float8_e4m3fn) if fp8 else cache
        else:
            q_nope, q_rope = arena.input("q_nope", q_nope), arena.input("q_rope", q_rope)
            slots = arena.input("slots", slots)
        return q_nope, q_rope, arena.input("kv_cache", cache), slots

    def attend(self, kernel: Callable, arena: Arena, fp8: bool) -> None:
        inputs: tuple = (*self.inputs(arena, fp8), self.scale)
        out = arena.output_rows("out", self.rows, self.heads, 512, spare=8 * self.strided)
        sinks: dict = sink_options(arena, self.heads, self.sink_size)
        result = kernel(*inputs, splits=self.splits, out=out if self.give_out else None, **sinks)
        expect_close("the result", result, reference.sparse_mla_attention(*inputs, **sinks), ERROR)
        if self.give_out:
            expect_equal("out", out, result)


def _far_slots(kernel: Callable, arena: Arena) -> None:
    """The two slots start just past 2^31 and 2^32 bytes. The rest is never touched."""
    far = [3_273_604, 6_547_207]
    cache = torch.empty(far[-1] + 1, 656, dtype=torch.uint8, device=arena.device)
    keys = arena.normal(2, 576).bfloat16()
    cache[far] = reference.as_fp8_rows(keys[:, :512], keys[:, 512:]).to(arena.device)
    queries = arena.input("queries", arena.normal(1, 8, 576).bfloat16())
    slots = arena.input("slots", [far], torch.int32)
    inputs: tuple = (*queries.split([512, 64], 2), cache, slots, 0.02)
    expect_close("out", kernel(*inputs), reference.sparse_mla_attention(*inputs), ERROR)


def _nan_query(kernel: Callable, arena: Arena, fp8: bool) -> None:
    """The first row has no valid entry, and the second has some."""
    q_nope, q_rope, cache, slots = Gather(5, 16, 100, _holes).inputs(arena, fp8)
    result = kernel(q_nope * torch.nan, q_rope * torch.nan, cache, slots, 0.1)
    expected = torch.zeros_like(result[:2])
    expected[1] = torch.nan
    expect_equal("the result", result[:2], expected)


def _outlier(kernel: Callable, arena: Arena, fp8: bool, size: float) -> None:
    """One token is far larger than the rest. Odd heads give it no weight, and even heads all."""
    keys, queries = arena.normal(200, 576), arena.normal(1, 16, 576)
    keys[70, :512] = size
    queries[:, 0::2, :512] += 0.25
    queries[:, 1::2, :512] -= 0.25
    cache = keys.bfloat16()
    cache = reference.as_fp8_rows(cache[:, :512], cache[:, 512:]) if fp8 else cache
    inputs: tuple = (
        *arena.input("queries", queries.bfloat16()).split([512, 64], 2),
        arena.input("kv_cache", cache),
        arena.input("slots", arena.permutation(200)[None]),
        0.05,
    )
    result = kernel(*inputs, splits=1)
    expect_close("the result", result, reference.sparse_mla_attention(*inputs), ERROR)


def _alone_or_not(kernel: Callable, arena: Arena, fp8: bool) -> None:
    q_nope, q_rope, cache, slots = Gather(40, 16, 160).inputs(arena, fp8)
    together = kernel(q_nope, q_rope, cache, slots, 0.1, splits=2)
    alone = kernel(q_nope[7:8], q_rope[7:8], cache, slots[7:8], 0.1, splits=2)
    expected = reference.sparse_mla_attention(q_nope[7:8], q_rope[7:8], cache, slots[7:8], 0.1)
    expect_close("the row alone", alone, expected, ERROR)
    expect_equal("the row among others", together[7:8], alone)


def _last_token_alone(kernel: Callable, arena: Arena, lengths: range) -> None:
    """Only each row's last token has a value, and its query makes every other token negligible.

    Whole groups of four come first. The open group stands in the last of 2,051 columns.
    """
    cache = torch.zeros(max(lengths) + len(lengths), 512, dtype=torch.bfloat16)
    values = cache[-len(lengths) :] = arena.normal(len(lengths), 512).bfloat16()
    slots = torch.full((len(lengths), 2051), -1, dtype=torch.int32)
    for row, length in enumerate(lengths):
        own, whole = torch.arange(length), length // 4 * 4
        own[-1] = max(lengths) + row
        history = own[:whole][-2048:]
        slots[row, : len(history)], slots[row, 2048 : 2048 + length % 4] = history, own[whole:]
    q_nope = arena.input("q_nope", values[:, None].expand(-1, 8, -1))
    inputs = (arena.input("kv_cache", cache), arena.input("slots", slots))
    expect_close(
        "the result", kernel(q_nope, q_nope[..., :0], *inputs, 0.1), q_nope.double(), ERROR
    )


def _store(
    kernel: Callable, arena: Arena, slots: list[int], dtype: torch.dtype, first: int
) -> None:
    keys = arena.normal(len(slots), 640) * 10.0 ** (torch.arange(640) // 128 - 2)
    keys[1:2, 128:256] = 0
    keys = arena.input("keys", keys.bfloat16())
    k_nope, k_rope = keys[:, :512], keys[:, 576:]
    where = arena.input("slots", slots, dtype)
    cache = arena.output("kv_cache", 9, 656, dtype=torch.uint8)
    expected = cache.clone()
    reference.store_fp8_kv(k_nope, k_rope, expected, where, first_slot=first)
    kernel(k_nope, k_rope, cache, where, first_slot=first)

    kept = (where >= first) & (where < len(cache))
    written = where[kept].long()
    scales = expected[written, 512:528].view(torch.float32)
    expect_within("scales", cache[written, 512:528].view(torch.float32), scales, scales * 1e-6)
    # Half a step of e4m3, which has three bits of fraction and a least step of 2^-9.
    bound = k_nope[kept].abs() / 15.99 + scales.repeat_interleave(128, 1) / 1023
    expect_within("latent", reference.read_kv(cache, written)[:, :512], k_nope[kept], bound)
    expected[written, :528] = cache[written, :528]
    expect_equal("the rotary channels, and other slots", cache, expected)


GATHERS = {
    "a full selection": Gather(2, 16, 2048),
    "8 heads, and no out": Gather(3, 8, 100, give_out=False),
    "strided arguments": Gather(3, 16, 65, strided=True),
    "21 heads": Gather(2, 21, 33),
    "one head and one entry": Gather(1, 1, 1),
    "no entries": Gather(2, 16, 0),
    "no rows": Gather(0, 16, 64),
    "only the last entry is valid": Gather(2, 16, 2048, _only_the_last),
    "repeated entries": Gather(1, 8, 64, _repeats, scale=0.02),
    "scores near 200": Gather(2, 16, 300, scale=3),
    "queries above fp16's range": Gather(2, 16, 300, scale=1e-7, query_size=1e6),
    "queries below fp16's range": Gather(2, 16, 300, scale=1e5, query_size=1e-6),
    "keys of many sizes": Gather(2, 16, 300, scale=0.002, key_sizes=7),
    **{
        f"skipped entries, {splits} splits": Gather(5, heads, 700, _holes, splits=splits)
        for splits, heads in ((1, 16), (2, 8), (4, 16), (8, 16), (16, 8))
    },
    "sinks, a full selection": Gather(2, 8, 2048, sink_size=10),
    "sinks, 4 heads, strided arguments": Gather(3, 4, 65, strided=True, sink_size=6),
    "sinks, 21 heads": Gather(9, 21, 33, sink_size=5),
    "sinks, no entries": Gather(2, 8, 0, sink_size=0),
    "sinks far above the scores": Gather(2, 8, 40, sink_size=40),
    "sinks, keys of many sizes": Gather(2, 16, 100, scale=0.002, key_sizes=7, sink_size=5),
    **{
        f"sinks, skipped entries, {n} splits": Gather(5, heads, 200, _holes, splits=n, sink_size=7)
        for n, heads in ((1, 16), (16, 8))
    },
}
WITHOUT_ROPE = {
    "a full selection with its open group": Gather(2, 8, 2051, rotary=False),
    "strided arguments": Gather(3, 16, 65, strided=True, rotary=False),
    "21 heads, and no out": Gather(2, 21, 33, give_out=False, rotary=False),
    "no rows": Gather(0, 8, 64, rotary=False),
    "sinks": Gather(2, 8, 65, rotary=False, sink_size=6),
    "skipped entries": Gather(5, 16, 700, _holes, splits=1, rotary=False),
    "the open group after the filler": Gather(3, 8, 2051, _open_group, splits=16, rotary=False),
}
_OP = "sparse_mla_attention"
_CACHES = {"bf16": False, "FP8": True}
CASES = [
    *(
        Case(_OP, f"{name}, {cache}", partial(gather.attend, fp8=fp8))
        for name, gather in GATHERS.items()
        for cache, fp8 in _CACHES.items()
    ),
    *(
        Case(_OP, f"{name}, {cache}", partial(body, fp8=fp8))
        for name, body in (
            ("a row alone or among others", _alone_or_not),
            ("a query of NaN", _nan_query),
            ("one token 1e7 times the others", partial(_outlier, size=1e7)),
            ("one token 1e20 times the others", partial(_outlier, size=1e20)),
        )
        for cache, fp8 in _CACHES.items()
    ),
    *(
        Case(_OP, f"{name}, no RoPE", partial(gather.attend, fp8=False))
        for name, gather in WITHOUT_ROPE.items()
    ),
    *(
        Case(
            _OP, f"the last of {name} tokens, no RoPE", partial(_last_token_alone, lengths=lengths)
        )
        for name, lengths in (("1 to 9", range(1, 10)), ("2,047 to 2,053", range(2047, 2054)))
    ),
    Case(_OP, "slots past 4 GiB", _far_slots),
    *(
        Case("store_fp8_kv", name, partial(_store, slots=slots, dtype=dtype, first=first))
        for name, slots, dtype, first in (
            ("int32 slots", [3, 8, 0, -1, 9], torch.int32, 0),
            ("int64 slots", [5, 2, 2**32 + 3, 1], torch.int64, 2),
            ("no tokens", [], torch.int64, 0),
        )
    ),
]
