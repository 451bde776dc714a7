"""Cases for `build_metadata` and `copy_metadata`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from nsa_plugin.metadata import TABLES, Metadata, Mode
from nsa_plugin.reference import metadata as reference
from nsa_plugin.testing.arena import Arena, expect_equal
from nsa_plugin.testing.cases.case import Case
from nsa_plugin.verify.metadata import SCHEDULES, reference_schedules, verify_metadata


def shuffled_pool(arena: Arena, rows: int, width: int, page_size: int = 64) -> torch.Tensor:
    """Return a `req_to_token` whose pages lie in random order."""
    pages = arena.permutation(rows * -(-width // page_size)).view(rows, -1, 1) + 1
    slots = pages * page_size + torch.arange(page_size, dtype=torch.int32)
    return arena.input("req_to_token", slots.flatten(1)[:, :width])


@dataclass(frozen=True)
class Batch:
    mode: Mode
    lengths: Sequence[int]
    draft_tokens: int = 1
    extend_lens: Sequence[int] | None = None
    width: int = 2600
    page_size: int = 64
    index_topk: int = 2048
    backends: int = 1
    token_table: bool = False
    workers: int = 0
    """With any, the schedules are built too."""
    pool_rows: Sequence[int] | None = None
    dtype: torch.dtype = torch.int64

    def inputs(self, arena: Arena) -> tuple:
        """Return `build_metadata`'s arguments after `out`."""
        size = min(len(self.lengths), 16) + 1
        rows = arena.permutation(size)[torch.arange(len(self.lengths)) % size]
        return (
            arena.input("seq_lens", self.lengths, self.dtype),
            arena.input("req_pool_indices", self.pool_rows or rows, self.dtype),
            shuffled_pool(arena, size, self.width, self.page_size),
            self.index_topk,
            None if self.extend_lens is None else arena.input("extend_lens", self.extend_lens),
        )

    def outputs(self, arena: Arena) -> list[Metadata]:
        like = Metadata.allocate(
            self.mode,
            len(self.lengths),
            self.width,
            self.page_size,
            self.draft_tokens,
            self.token_table,
            "meta",
        )
        if self.workers:
            schedule, plan = torch.empty(self.workers + 1, 2), torch.empty(like.rows + 1, 2)
            like = replace(like, indexer_schedule=schedule, topk_plan=plan)
        return [arena.poisoned(f"out[{index}]", like) for index in range(self.backends)]

    def build(self, kernel: Callable, arena: Arena) -> None:
        group, inputs = self.outputs(arena), self.inputs(arena)
        out = group if self.backends > 1 else group[0]
        kernel(out, *inputs)
        verify_metadata(out, *inputs)

    def copy(self, kernel: Callable, arena: Arena) -> None:
        def with_flashmla(item: Metadata) -> Metadata:
            schedule, splits = arena.output("flashmla", 7, 8), arena.output("splits", item.rows + 1)
            return replace(item, flashmla_metadata=schedule, flashmla_num_splits=splits)

        src, inputs = with_flashmla(self.outputs(arena)[0]), self.inputs(arena)
        for name, buffer in src.buffers().items():
            if name in SCHEDULES + TABLES:
                buffer.copy_(arena.permutation(buffer.numel()).view_as(buffer))
        reference.build_metadata(src, *inputs)
        for name, schedule in reference_schedules(src, src.seqlens_expanded).items():
            getattr(src, name).copy_(schedule)
        fenced: dict = {name: arena.input(f"src.{name}", t) for name, t in src.buffers().items()}
        group = [with_flashmla(item) for item in self.outputs(arena)]
        out = group if self.backends > 1 else group[0]
        kernel(replace(src, **fenced), out)
        verify_metadata(out, *inputs)
        for item in group:
            for name in ("flashmla_metadata", "flashmla_num_splits"):
                expect_equal(name, getattr(item, name), getattr(src, name))


DECODE, VERIFY, EXTEND = Mode
_EDGES = [1, 63, 64, 65, 2047, 2048, 2049, 2500]
_LONG = [70_000] * 9 + [100_000, 400_000, 65_535, 5]

_AS_SERVED = {
    "decode at page and top-k edges": Batch(DECODE, _EDGES, token_table=True),
    "verify at page and top-k edges": Batch(VERIFY, [60, 61, 2044, 2046], 4, token_table=True),
    "draft-extend at page and top-k edges": Batch(EXTEND, _EDGES, 4, token_table=True),
    "verify at the context limit": Batch(VERIFY, range(252, 257), 4, width=260, token_table=True),
    "draft-extend on padding": Batch(EXTEND, [100, 1], 6, width=200),
    "decode with int32 inputs": Batch(DECODE, [300, 5, 77], dtype=torch.int32),
}
_OURS = {
    "ragged draft-extend": Batch(EXTEND, [2, 70, 9, 2050, 129], 5, [5, 1, 0, 3, 4], workers=7),
    "three backends": Batch(DECODE, _EDGES, backends=3, token_table=True, workers=7),
    "seven backends": Batch(VERIFY, [125, 700], 3, backends=7),
    "schedules for long rows": Batch(VERIFY, _LONG, 4, width=130, workers=132),
    "more rows than a block": Batch(EXTEND, range(90), 6, [6, 5, 6] * 30, width=99, workers=3),
    "page size 1": Batch(DECODE, [1, 700, 1100], width=1100, page_size=1, index_topk=512),
    "inputs out of range": Batch(
        VERIFY, [-5, 999, 2**30, 40], 2, width=130, token_table=True, pool_rows=[1, 2, -1, 99]
    ),
    "no requests": Batch(VERIFY, [], 4, workers=3),
}
CASES = [
    *(Case("build_metadata", name, batch.build, stock=True) for name, batch in _AS_SERVED.items()),
    *(Case("build_metadata", name, batch.build) for name, batch in _OURS.items()),
    *(
        Case("copy_metadata", name, batch.copy)
        for name, batch in (_AS_SERVED | _OURS).items()
        if len(batch.lengths) <= 8
    ),
]
