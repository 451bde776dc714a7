"""The buffers that a CUDA graph of DeepSeek-V4 or V4.1 reads, rebuilt in each replay."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.metadata import Mode

WINDOW = 128
PAGE_SIZE = 256
SLOT_BLOCK = 64
"""FlashMLA reads slots in blocks of this many."""
LOW_RATIOS = (1, 2)
"""V4.1 keeps a compressed token and an index key for each token, or for each two."""
SELECTIONS = ("c1_slots", "c2_slots", "c4_slots")
"""The buffers that top-k overwrites."""
_INT64 = ("c1_out", "c2_out", "c4_out", "c128_out", "pool_rows", "long_positions")


class WindowLayout(NamedTuple):
    """What fixes the buffers' shapes and meaning, whatever the batch."""

    mode: Mode
    width: int = 1
    """The rows of a request."""
    steps: int = 1
    """The draft steps that share the rows. Each stores its token in a slot of its own."""
    pages: int = 1
    """The page table's columns."""
    index_topk: int = 512
    c4_ring: int = 0
    """The ratio-4 compressor's state rows for each page of the window's cache. 0 without it."""
    c128_ring: int = 0
    """The ratio-128 compressor's state rows for each request. 0 without it."""
    window_page_size: int = PAGE_SIZE
    index_page_size: int = 0
    """The keys in a page of V4.1's index caches. 0 without ratios 1 and 2."""

    def buffers(self, batch_size: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """Return the shape and type of each buffer that this layout has."""
        rows = batch_size * self.width
        shapes: dict[str, tuple[int, ...]] = {
            "lengths": (rows,),
            "positions": (rows,),
            "window_lengths": (rows,),
            "window_slots": (rows, WINDOW),
            "window_out": (rows, self.steps),
            "page_table": (rows, self.pages),
        }
        if self.c4_ring:
            shapes |= dict.fromkeys(("c4_counts", "c4_lengths", "c4_selected"), (rows,))
            shapes["c4_slots"] = (rows, self.index_topk)
        if self.c128_ring:
            blocks = cdiv(self.pages * (PAGE_SIZE // 128), SLOT_BLOCK)
            shapes |= {"c128_lengths": (rows,), "c128_slots": (rows, blocks * SLOT_BLOCK)}
        for prefix, ring in (("c4", self.c4_ring), ("c128", self.c128_ring)):
            if ring:
                shapes |= {f"{prefix}_out": (rows,), f"{prefix}_groups": (rows, 4)}
            if ring and self.mode is not Mode.DECODE:
                shapes[f"{prefix}_writes"] = (rows, 2)
        if self.index_page_size:
            shapes |= dict.fromkeys(("requests", "pool_rows", "long_positions"), (rows,))
            for ratio in LOW_RATIOS:
                vectors = ("counts", "lengths", "selected", "out")
                shapes |= {f"c{ratio}_{name}": (rows,) for name in vectors}
                shapes[f"c{ratio}_slots"] = (rows, self.index_topk)
                per_page = PAGE_SIZE // ratio // self.index_page_size
                shapes[f"c{ratio}_pages"] = (batch_size, self.pages * per_page)
        return {
            name: (shape, torch.int64 if name in _INT64 else torch.int32)
            for name, shape in shapes.items()
        }


class WindowBatch(NamedTuple):
    """What the buffers are built from."""

    seq_lens: torch.Tensor
    """[batch_size] int32 or int64. They are clamped to [0, 2**30]."""
    req_pool_indices: torch.Tensor
    """[batch_size] int32 or int64 rows of `req_to_token`. One that does not exist counts as 0."""
    out_cache_loc: torch.Tensor
    """[rows * steps] int32 or int64: the new tokens' slots, a row's steps side by side."""
    req_to_token: torch.Tensor
    """[pool_rows, tokens] int32 slots. A negative one, or one past a row's end, counts as 0."""
    full_to_window: torch.Tensor
    """[slots] int64: each slot's place in the window's cache. A slot outside it gives -1."""


@dataclass(eq=False)
class WindowMetadata:
    """One graph's buffers, a row for each query token. `Mode` gives the rows' lengths.

    Unlike there, a draft-extend row's length may be negative, as SGLang's is in padding.
    """

    layout: WindowLayout
    lengths: torch.Tensor
    positions: torch.Tensor
    """Each length less 1."""
    window_lengths: torch.Tensor
    """Each length, at most `WINDOW`."""
    window_slots: torch.Tensor
    """The row's last tokens in the window's cache, newest first, then -1."""
    window_out: torch.Tensor
    """Where each step stores the row's token in that cache. A step's column is contiguous."""
    page_table: torch.Tensor
    """The pages of the row's request. Later entries are not touched."""

    c4_counts: torch.Tensor | None = None
    """The row's complete groups of 4 tokens."""
    c4_lengths: torch.Tensor | None = None
    """Those, at least 1."""
    c4_selected: torch.Tensor | None = None
    """Those, at most `index_topk`."""
    c4_slots: torch.Tensor | None = None
    """All -1, until a layer's top-k writes its selection."""
    c4_out: torch.Tensor | None = None
    """The compressed slot of the group that the row closes, or else 0."""
    c4_groups: torch.Tensor | None = None
    """The compressor's plan, in SGLang's format. In decode, each row has (length, the state row to
    write, two state pages to read). In verify, the rows that close a group come first, as (length,
    row + 65,536 * tokens taken from state, two state pages), and then padding."""
    c4_writes: torch.Tensor | None = None
    """In verify: (row, the state row to write)."""

    c128_lengths: torch.Tensor | None = None
    """The row's complete groups of 128 tokens, at least 1."""
    c128_slots: torch.Tensor | None = None
    """Their slots, then -1 to the end of a `SLOT_BLOCK`. Later entries are not touched."""
    c128_out: torch.Tensor | None = None
    c128_groups: torch.Tensor | None = None
    c128_writes: torch.Tensor | None = None

    requests: torch.Tensor | None = None
    """The number of the row's request in the batch. This and all that follow are V4.1's."""
    pool_rows: torch.Tensor | None = None
    """That request's row of `req_to_token`."""
    long_positions: torch.Tensor | None = None
    """`positions` as int64."""
    c1_counts: torch.Tensor | None = None
    """This and the next three are as at ratio 4."""
    c1_lengths: torch.Tensor | None = None
    c1_selected: torch.Tensor | None = None
    c1_slots: torch.Tensor | None = None
    c1_out: torch.Tensor | None = None
    """The compressed slot of the group that the row closes, or else -1."""
    c1_pages: torch.Tensor | None = None
    """With a row for each request: its pages of index keys, for as far as `page_table` is live.
    Later entries are not touched."""
    c2_counts: torch.Tensor | None = None
    c2_lengths: torch.Tensor | None = None
    c2_selected: torch.Tensor | None = None
    c2_slots: torch.Tensor | None = None
    c2_out: torch.Tensor | None = None
    c2_pages: torch.Tensor | None = None

    @classmethod
    def allocate(
        cls, layout: WindowLayout, batch_size: int, device: torch.device | str
    ) -> WindowMetadata:
        """Return zeroed buffers."""
        buffers = {
            name: torch.zeros(shape, dtype=dtype, device=device)
            for name, (shape, dtype) in layout.buffers(batch_size).items()
        }
        buffers["window_out"] = buffers["window_out"].T.contiguous().T
        return cls(layout, **buffers)

    @property
    def batch_size(self) -> int:
        return len(self.lengths) // self.layout.width

    def buffers(self) -> dict[str, torch.Tensor]:
        """Return the tensors that are present, by field name."""
        return {name: t for name, t in vars(self).items() if isinstance(t, torch.Tensor)}

    def first(self, batch_size: int) -> WindowMetadata:
        """Return the rows of a smaller batch, in the same memory."""
        views: dict[str, Any] = {
            name: getattr(self, name)[: shape[0]]
            for name, (shape, _) in self.layout.buffers(batch_size).items()
        }
        return replace(self, **views)

    def clone(self) -> WindowMetadata:
        copies: dict[str, Any] = {name: buffer.clone() for name, buffer in self.buffers().items()}
        return replace(self, **copies)
