"""How a batch begins: who serves it, and its tables. Each backend has one `Batches`."""

from __future__ import annotations

from collections.abc import Callable

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.metadata import Mode
from nsa_plugin.serving.batch import Counts
from nsa_plugin.serving.block_sparse.batch import BlockBatch, Requests, Tables
from nsa_plugin.serving.block_sparse.model import BlockSparseModel
from nsa_plugin.serving.block_sparse.sparse import BlockDecode, BlockPrefill
from nsa_plugin.serving.block_sparse.split import SplitBlocks
from nsa_plugin.serving.stock.batches import decode_mode
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.verify.block_rows import RawBatch

_MAX_UNCOUNTED = 256
"""The host's lengths leave out a round's drafts, and may be a round behind."""


class Batches:
    """Tables are made once for all layers, so none of ours reads `req_to_token` after that."""

    def __init__(
        self,
        model: BlockSparseModel,
        requests_of: Callable[[ForwardBatch], Requests],
        draft_step: int | None = None,
    ) -> None:
        self._model, self._requests_of, self._draft_step = model, requests_of, draft_step
        self._prefill, self._decode = model.get(BlockPrefill), model.get(BlockDecode)
        self._split, self._page_size = model.get(SplitBlocks), model.layout.page_size
        self._page_starts = model.backend.req_to_token[:, :: self._page_size]
        self._of_graphs: dict[tuple[Mode | None, int], BlockBatch] = {}
        self._graph_tables = self._new_tables(0)
        self.current = BlockBatch.before_any()

    def begin(self, forward_batch: ForwardBatch) -> BlockBatch:
        """Turn to a batch outside decode graphs."""
        self.current = batch = BlockBatch(forward_batch, self._draft_step, Counts(is_graph=False))
        if forward_batch.forward_mode.is_idle() or not forward_batch.batch_size:
            return batch
        batch.feature = self._prefill if batch.is_prefill else self._decode
        if batch.feature is None:
            return batch
        if batch.is_prefill:
            batch.tables = self._prefill_tables(batch, forward_batch)
            if self._split:
                self._split.route(batch, forward_batch)
        else:
            requests = self._requests_of(forward_batch)
            self._fill(batch, requests, self._new_tables(len(requests.lengths)))
        if self._model.watcher:
            batch.raw = self._raw(forward_batch)
        return batch

    def enter_graph(self, forward_batch: ForwardBatch, in_capture: bool) -> BlockBatch:
        """Turn to the batch of a decode graph, before its capture or a replay."""
        key = decode_mode(forward_batch), forward_batch.batch_size
        batch = self._of_graphs.get(key)
        if batch is None:
            batch = BlockBatch(forward_batch, self._draft_step, Counts(is_graph=True))
            batch.feature = None if batch.is_prefill else self._decode
            self._of_graphs[key] = batch
        self.current = batch
        if not (in_capture or self._draft_step):  # a draft's first step counts for all
            batch.counts.replay.add()
        if batch.feature and in_capture:
            # The largest graph comes first, so all graphs share its buffers.
            requests = len(self._requests_of(forward_batch).lengths)
            if requests > len(self._graph_tables.seq_lens):
                self._graph_tables = self._new_tables(requests)
        if batch.feature and self._model.watcher:
            batch.raw = self._raw(forward_batch, in_graph=True)
        return batch

    def build_in_graph(self, forward_batch: ForwardBatch) -> None:
        """Have the graph in capture build its tables, so that the host launches nothing for it."""
        if self.current.feature:
            self._fill(self.current, self._requests_of(forward_batch), self._graph_tables)

    def _prefill_tables(self, batch: BlockBatch, forward_batch: ForwardBatch) -> Tables:
        starts = self._page_starts[:, : cdiv(batch.longest, self._page_size)]
        pages = starts.index_select(0, forward_batch.req_pool_indices)
        ends = forward_batch.extend_seq_lens.cumsum(0, dtype=torch.int32)
        return Tables(
            pages.floor_divide_(self._page_size),
            forward_batch.seq_lens.int(),
            torch.nn.functional.pad(ends, (1, 0)),
        )

    def _new_tables(self, requests: int) -> Tables:
        starts = self._page_starts
        return Tables(starts.new_empty(requests, starts.shape[1]), starts.new_empty(requests))

    def _fill(self, batch: BlockBatch, requests: Requests, buffers: Tables) -> None:
        count = len(requests.lengths)
        pages, seq_lens = buffers.pages[:count], buffers.seq_lens[:count]
        torch.index_select(self._page_starts, 0, requests.pool_rows, out=pages)
        pages.floor_divide_(self._page_size)
        torch.add(requests.lengths, requests.uncounted, out=seq_lens)
        batch.tables, batch.rows = Tables(pages, seq_lens), count * requests.rows_each

    def _raw(self, forward_batch: ForwardBatch, in_graph: bool = False) -> RawBatch:
        """Copy what the scheduler gave, since it may change that as soon as the batch has begun."""
        size, mode = forward_batch.batch_size, decode_mode(forward_batch)
        pool_rows, lengths = forward_batch.req_pool_indices[:size], forward_batch.seq_lens[:size]
        rows_each, padding = 1, getattr(forward_batch, "num_padding", 0)
        if mode is Mode.DRAFT_EXTEND:  # only stock's layout says whose each row is
            (pool_rows, lengths, *_), padding = self._requests_of(forward_batch), 0
        elif mode is Mode.TARGET_VERIFY:
            requests = self._requests_of(forward_batch)
            rows_each = requests.rows_each * len(requests.lengths) // size
            lengths = lengths + rows_each
        elif in_graph and self._draft_step is not None:
            lengths = lengths + self._draft_step + 1
        rows = torch.full_like(lengths, rows_each) if mode else forward_batch.extend_seq_lens
        is_real = pool_rows > 0
        if padding:
            is_real[-padding:] = False
        pages = None  # a check scores every page that it is given
        if (on_host := forward_batch.seq_lens_cpu) is not None:
            pages = cdiv(int(on_host[:size].max()) + _MAX_UNCOUNTED, self._page_size)
        starts = self._page_starts[:, :pages].index_select(0, pool_rows)
        return RawBatch(starts, self._page_size, lengths.clone(), rows.clone(), is_real)
