"""One decode graph's metadata: what is captured, and the little that the host does in a replay."""

from __future__ import annotations

from typing import Any

import torch

from nsa_plugin.kernels.metadata.v4_buffers import WindowBatch, WindowMetadata
from nsa_plugin.kernels.metadata.v4_metadata import build_window_metadata
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.v4.metadata.buffers import as_stock
from nsa_plugin.verify.v4_metadata import ExpectedWindowMetadata

GRAPH: changes.Mark[Graph] = changes.Mark("nsa_plugin_graph")
"""On the metadata that is ours to build. An eager batch's is stock's, and has none."""


class Graph:
    def __init__(self, backends: list[Any], buffers: WindowMetadata, batch: ForwardBatch) -> None:
        """`backends` has one for each draft step. `batch` is the one that will be captured.

        SGLang copies every later batch into its tensors, so the graph reads them there.
        """
        self._backends, self.buffers = backends, buffers
        self._inputs = self._inputs_of(batch)
        self.renew()

    def build(self) -> None:
        """Launch our kernel, and then stock's planners for the indexer. This is captured."""
        self.renew()
        build_window_metadata(self.buffers, self._inputs)
        for backend, metadata in zip(self._backends, self._metadata, strict=True):
            if backend.has_c4:
                core = metadata.core_attn_metadata
                metadata.indexer_metadata = backend.init_forward_metadata_indexer(core)

    def select(self) -> None:
        for backend, metadata in zip(self._backends, self._metadata, strict=True):
            backend.forward_metadata = metadata

    def make_idle(self) -> None:
        """An idle rank's rows must all be padding, whatever SGLang made up for them."""
        self._inputs.seq_lens.fill_(1)
        self._inputs.req_pool_indices.zero_()
        self._inputs.out_cache_loc.zero_()

    def expect(self, batch: ForwardBatch | None) -> ExpectedWindowMetadata:
        """Work from a replay's own batch, so that a copy which SGLang left out is found too."""
        inputs = self._inputs if batch is None else self._inputs_of(batch)
        padding = len(self._inputs.out_cache_loc) - len(inputs.out_cache_loc)
        new_slots = torch.nn.functional.pad(inputs.out_cache_loc, (0, padding))
        return ExpectedWindowMetadata(self.buffers, inputs._replace(out_cache_loc=new_slots))

    def _inputs_of(self, batch: ForwardBatch) -> WindowBatch:
        backend, size = self._backends[0], batch.batch_size
        return WindowBatch(
            batch.seq_lens[:size],
            batch.req_pool_indices[:size],
            batch.out_cache_loc,
            backend.req_to_token,
            backend.token_to_kv_pool.full_to_swa_index_mapping,
        )

    def as_stock(self, backend: Any, step: int) -> Any:
        return as_stock(backend, self.buffers, step, self._inputs.out_cache_loc)

    def renew(self) -> None:
        """Stock caches a forward pass's results on its metadata, so each pass needs its own."""
        self._metadata = [self.as_stock(each, step) for step, each in enumerate(self._backends)]
        GRAPH.put(self._metadata[0], self)
        self.select()
