"""Cases for `build_metadata` and `copy_metadata`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.check.arena import POISON, Arena, expect_equal
from nsa_plugin.check.cases.case import Case
from nsa_plugin.metadata import TABLES, TOPK_LIMITS, Metadata, Mode, TopkLimits
from nsa_plugin.reference import metadata as reference
from nsa_plugin.verify.metadata import SCHEDULES, verify_metadata


def shuffled_pool(arena: Arena, rows: int, width: int, page_size: int = 64) -> torch.Tensor:
    """Return a `req_to_token` whose pages lie in random order."""
    pages = arena.permutation(rows * cdiv(width, page_size)).view(rows, -1, 1) + 1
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
    length_offset: int = 0
    topk_limits: TopkLimits = TOPK_LIMITS
    spare_columns: int = 0
    """After each row of `req_to_token`."""

    def inputs(self, arena: Arena) -> tuple:
        """Return `build_metadata`'s arguments after `out`."""
        size = min(len(self.lengths), 16) + 1
        rows = arena.permutation(size)[torch.arange(len(self.lengths)) % size]
        return (
            arena.input("seq_lens", self.lengths, self.dtype),
            arena.input("req_pool_indices", self.pool_rows or rows, self.dtype),
            shuffled_pool(arena, size, self.width + self.spare_columns, self.page_size)[
                :, : self.width
            ],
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

    def _options(self) -> dict:
        """Only those that differ from the defaults, since stock's kernel takes none."""
        options = {"length_offset": self.length_offset, "topk_limits": self.topk_limits}
        return {name: value for name, value in options.items() if value != getattr(Batch, name)}

    def _expect_tails_untouched(self, group: Sequence[Metadata], inputs: tuple) -> None:
        poison = torch.full((4,), POISON, dtype=torch.uint8).view(torch.int32).item()
        for item in group:
            fresh: dict = {name: torch.full_like(t, poison) for name, t in item.buffers().items()}
            expected = replace(item, **fresh)
            reference.build_metadata(expected, *inputs, **self._options())
            for name in TABLES & item.buffers().keys():
                expect_equal(name, getattr(item, name), getattr(expected, name))

    def build(self, kernel: Callable, arena: Arena, is_stock_input: bool = False) -> None:
        """Stock's kernel writes past a request's length, so its inputs spare it that check."""
        group, inputs = self.outputs(arena), self.inputs(arena)
        out = group if self.backends > 1 else group[0]
        kernel(out, *inputs, **self._options())
        verify_metadata(out, *inputs, **self._options())
        if not is_stock_input:
            self._expect_tails_untouched(group, inputs)

    def copy(self, kernel: Callable, arena: Arena) -> None:
        def with_flashmla(item: Metadata) -> Metadata:
            schedule, splits = arena.output("flashmla", 7, 8), arena.output("splits", item.rows + 1)
            return replace(item, flashmla_metadata=schedule, flashmla_num_splits=splits)

        src, inputs = with_flashmla(self.outputs(arena)[0]), self.inputs(arena)
        for name, buffer in src.buffers().items():
            if name in SCHEDULES + TABLES:
                buffer.copy_(arena.permutation(buffer.numel()).view_as(buffer))
        reference.build_metadata(src, *inputs, **self._options())
        fenced: dict = {name: arena.input(f"src.{name}", t) for name, t in src.buffers().items()}
        group = [with_flashmla(item) for item in self.outputs(arena)]
        out = group if self.backends > 1 else group[0]
        kernel(replace(src, **fenced), out)
        verify_metadata(out, *inputs, **self._options())
        self._expect_tails_untouched(group, inputs)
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
    "int64 inputs past 32 bits": Batch(
        EXTEND,
        [2**32 + 5, 9 - 2**32, 70],
        2,
        [2**32, 1, 1 - 2**32],
        130,
        pool_rows=[1, 2**32 + 1, 0],
    ),
    "a length offset, and a strided pool": Batch(
        DECODE, [62, 130], length_offset=3, spare_columns=70
    ),
    "other top-k limits": Batch(
        DECODE, [50, 150, 250], workers=3, topk_limits=((100, 1), (200, 2))
    ),
    "verify that ends on a page": Batch(VERIFY, [62], 2, token_table=True),
    "no requests": Batch(VERIFY, [], 4, workers=3),
}
CASES = [
    *(
        Case("build_metadata", name, partial(batch.build, is_stock_input=True), stock=True)
        for name, batch in _AS_SERVED.items()
    ),
    *(Case("build_metadata", name, batch.build) for name, batch in _OURS.items()),
    *(
        Case("copy_metadata", name, batch.copy)
        for name, batch in (_AS_SERVED | _OURS).items()
        if len(batch.lengths) <= 8
    ),
]
