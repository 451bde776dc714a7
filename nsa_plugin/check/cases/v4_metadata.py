"""Cases for `build_window_metadata` and `clear_rejected_drafts`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from nsa_plugin.check.arena import Arena, expect_equal
from nsa_plugin.check.cases.case import Case
from nsa_plugin.check.cases.metadata import shuffled_pool
from nsa_plugin.kernels.metadata.v4_buffers import (
    PAGE_SIZE,
    WindowBatch,
    WindowLayout,
    WindowMetadata,
)
from nsa_plugin.metadata import Mode
from nsa_plugin.reference import v4_metadata as reference


def shuffled_mapping(arena: Arena, pages: int) -> torch.Tensor:
    """Return a `full_to_window` whose pages lie in random order."""
    slots = arena.permutation(pages).long()[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)
    return arena.input("full_to_window", slots.flatten())


@dataclass(frozen=True)
class Batch:
    layout: WindowLayout
    lengths: Sequence[int]
    pool_rows: Sequence[int] | None = None
    new_slots: Sequence[int] | None = None
    dtype: torch.dtype = torch.int64
    mapped_pages: int | None = None

    def inputs(self, arena: Arena) -> WindowBatch:
        size, pages = min(len(self.lengths), 6) + 1, self.layout.pages
        rows = arena.permutation(size)[torch.arange(len(self.lengths)) % size]
        count = len(self.lengths) * self.layout.width * self.layout.steps
        new_slots = torch.randint(size * pages * PAGE_SIZE, (count,), generator=arena.random)
        return WindowBatch(
            arena.input("seq_lens", self.lengths, self.dtype),
            arena.input("req_pool_indices", self.pool_rows or rows, self.dtype),
            arena.input("out_cache_loc", self.new_slots or new_slots, self.dtype),
            shuffled_pool(arena, size, pages * PAGE_SIZE, PAGE_SIZE)[:, :-100],
            shuffled_mapping(arena, self.mapped_pages or size * pages + 1),
        )

    def outputs(self, arena: Arena) -> WindowMetadata:
        buffers = {}
        for name, (shape, dtype) in self.layout.buffers(len(self.lengths)).items():
            if name == "window_out":
                buffers[name] = arena.output_rows(name, *shape[::-1], spare=3, dtype=dtype).T
            else:
                buffers[name] = arena.output(name, *shape, dtype=dtype)
        return WindowMetadata(self.layout, **buffers)

    def build(self, kernel: Callable, arena: Arena) -> None:
        batch, out = self.inputs(arena), self.outputs(arena)
        expected = out.clone()
        reference.build_window_metadata(expected, batch)
        kernel(out, batch)
        for name, buffer in expected.buffers().items():
            expect_equal(name, getattr(out, name), buffer)


def _clear(
    kernel: Callable,
    arena: Arena,
    batch: Sequence[tuple[int, int, int]],
    layers: int = 3,
    channels: int = 1024,
    dtype: torch.dtype = torch.float32,
) -> None:
    """`batch` has each request's ring, length and accepted tokens."""
    ring_size, draft_tokens = 8, 4
    values = arena.normal(layers, 3 * ring_size + 1, channels).to(arena.device, dtype)
    states = [arena.output("state", *each.shape, dtype=dtype).copy_(each) for each in values]
    rings, lengths, accepted = torch.tensor(batch, dtype=torch.int64).view(-1, 3).T
    vectors = (
        arena.input("req_pool_indices", rings),
        arena.input("seq_lens", lengths),
        arena.input("accept_lens", accepted, torch.int32),
    )
    reference.clear_rejected_drafts(list(values), *vectors, draft_tokens, ring_size)
    kernel(states, *vectors, draft_tokens, ring_size)
    expect_equal("states", torch.stack(states), values)


DECODE = WindowLayout(Mode.DECODE, pages=10, c4_ring=8, c128_ring=128)
VERIFY = WindowLayout(Mode.TARGET_VERIFY, 4, pages=10, c4_ring=16, c128_ring=256)
V41_DECODE = WindowLayout(Mode.DECODE, pages=10, index_page_size=64)
V41_VERIFY = V41_DECODE._replace(mode=Mode.TARGET_VERIFY, width=6)
BATCHES = {
    "decode": Batch(DECODE, [1, 4, 127, 128, 129, 256, 257, 2052]),
    "verify": Batch(VERIFY, [1, 126, 254, 2049]),
    "the draft's steps": Batch(WindowLayout(Mode.DECODE, steps=3), [1, 129, 150]),
    "draft-extend, with padding": Batch(WindowLayout(Mode.DRAFT_EXTEND, 4), [130, 1]),
    "nine drafts, in int32": Batch(VERIFY._replace(width=9), [123], dtype=torch.int32),
    "long requests": Batch(DECODE._replace(pages=530), [8191, 8192, 8320, 135_000]),
    "ratio 4 alone, with small pages": Batch(
        DECODE._replace(c128_ring=0, index_topk=1024, window_page_size=128), [132, 2400]
    ),
    "ratio 128 alone": Batch(VERIFY._replace(width=2, c4_ring=0), [383]),
    "inputs out of range": Batch(
        DECODE, [-5, 2560, 2**40, 300], [1, 2, -1, 2**32 + 1], [-1, 2**35, 8, 9], mapped_pages=20
    ),
    "no requests": Batch(VERIFY, []),
    "V4.1's decode": Batch(V41_DECODE, [1, 2, 255, 256, 257, 513, 1026, 2400]),
    "V4.1's verify": Batch(V41_VERIFY, [1, 252, 1021], dtype=torch.int32),
    "V4.1's long requests, in large pages": Batch(
        V41_DECODE._replace(pages=530, index_page_size=128), [70_001, 135_000]
    ),
    "V4.1's inputs out of range": Batch(
        V41_DECODE, [-5, 2560, 2**40, 300], [1, 2, -1, 2**32 + 1], [-1, 2**35, 8, 9]
    ),
}
_REJECTIONS = {
    "around the ring's end": partial(_clear, batch=[(2, 6, 1), (0, 15, 3), (1, 9, 4)]),
    "one narrow layer in bf16": partial(
        _clear, batch=[(1, 3, 2)], layers=1, channels=6, dtype=torch.bfloat16
    ),
    "inputs out of range": partial(
        _clear, batch=[(3, 0, 1), (-1, 0, 1), (2**32, 0, 1), (1, -3, -1), (2, 2**40, 2)], layers=2
    ),
    "no requests": partial(_clear, batch=[]),
}
CASES = [
    *(Case("build_window_metadata", name, batch.build) for name, batch in BATCHES.items()),
    *(Case("clear_rejected_drafts", name, body) for name, body in _REJECTIONS.items()),
]
