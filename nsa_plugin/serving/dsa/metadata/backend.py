"""The backends for DeepSeek-V3.2 and GLM: stock's, with replay metadata from our kernels.

Stock still lays out each graph's buffers, and builds the metadata of every other batch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
from sglang.srt.layers.attention.dsa.utils import is_dsa_enable_prefill_cp
from sglang.srt.layers.attention.dsa_backend import (
    DeepseekSparseAttnMultiStepBackend,
    DSAFlashMLAMetadata,
)

from nsa_plugin.kernels.metadata.copy import prepare_copy
from nsa_plugin.kernels.select.slots import gather_kv_slots
from nsa_plugin.metadata import Mode
from nsa_plugin.serving.dsa import stock as compat
from nsa_plugin.serving.dsa.counted import CountedBackend
from nsa_plugin.serving.dsa.metadata import features as seams
from nsa_plugin.serving.dsa.metadata.buffers import as_metadata
from nsa_plugin.serving.dsa.metadata.refresh import Refresh, prepare_refresh
from nsa_plugin.serving.dsa.protocols import StockMetadata
from nsa_plugin.serving.route import Work
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.batches import MODES, graph_batch
from nsa_plugin.serving.stock.protocols import ForwardBatch, ForwardMode
from nsa_plugin.verify.slots import check_slots

if TYPE_CHECKING:
    from nsa_plugin.serving.verifier.graphs import GraphWatcher


class _Graph(NamedTuple):
    forward_mode: ForwardMode
    refresh: Refresh
    metadata: StockMetadata
    work: Work


class _DraftGraph(NamedTuple):
    refreshes: list[Refresh]
    steps: list[tuple[PluginBackend, StockMetadata]]
    work: Work


class PluginBackend(CountedBackend):
    """Serves the target model, draft-extend, or one draft step."""

    use_fused_topk: bool

    def setup(self, watcher: GraphWatcher | None, may_gather_slots: bool) -> None:
        """Stands in for a constructor: the object is stock's, with its class replaced."""
        self._watcher = watcher
        self._graphs: dict[int, _Graph] = {}
        self.gathers_slots = (
            may_gather_slots and not self.use_fused_topk and self.hisparse_coordinator is None
        )

    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def token_table_reader(self) -> str | None:
        """Name what reads the token-level table in a graph, if anything does."""
        if self.hisparse_coordinator is not None:
            return "HiSparse"
        if not self.use_fused_topk:
            return None if self.gathers_slots else "stock's slot translation"
        paged = self.dsa_topk_backend.should_use_topk_v2() and self.dsa_index_topk <= 2048
        return None if paged else "this top-k kernel"

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int, tables: bool = True) -> None:
        self._graphs = {}
        if tables and self.token_table_reader():
            return super().init_cuda_graph_state(max_bs, max_num_tokens)
        no_tokens = self.req_to_token[:, :0]
        with contextlib.ExitStack() as shown:  # so that the tables which stock allocates are empty
            shown.enter_context(changes.written(self, seams.TOKEN_TABLE, no_tokens))
            if "max_kv_len" in vars(self):
                shown.enter_context(changes.written(self, seams.MAX_CONTEXT, 0))
            super().init_cuda_graph_state(max_bs, max_num_tokens)
        pages = -(-self.req_to_token.shape[1] // compat.page_size(self))
        table = self.req_to_token.new_zeros(max_num_tokens, pages) if tables else None
        changes.write(self, seams.NO_TOKEN_TABLE, True)
        self.decode_cuda_graph_metadata.update(page_table=None, real_page_table=table)

    def lay_out(self, batch_size: int, mode: Mode) -> StockMetadata:
        """Have stock create the `DSAMetadata` of a new graph, and return it."""
        if batch_size not in self.decode_cuda_graph_metadata:
            ones = self.req_to_token.new_ones(batch_size, dtype=torch.int64)
            super().init_forward_metadata_out_graph(graph_batch(mode, ones, ones - 1), True)
            # Stock shares FlashMLA's tensors between batch sizes. We fill them once, so we cannot.
            if (flashmla := self.forward_metadata.flashmla_metadata) is not None:
                own = DSAFlashMLAMetadata(
                    flashmla.flashmla_metadata.clone(), flashmla.num_splits.clone()
                )
                changes.write(self.forward_metadata, seams.OWN_SCHEDULE, own)
        return self.decode_cuda_graph_metadata[batch_size]

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        forward_mode, size = forward_batch.forward_mode, forward_batch.batch_size
        graph = self._graphs.get(size)
        if graph is None or graph.forward_mode is not forward_mode:
            if (mode := MODES.get(forward_mode)) is None:
                return super().init_forward_metadata_out_graph(forward_batch, in_capture)
            if graph is not None and MODES[graph.forward_mode] is not mode:
                raise RuntimeError(
                    f"this backend has a {MODES[graph.forward_mode].value} graph for {size} "
                    f"requests, and stock keeps one layout a size, so it cannot add {mode.value}"
                )
            if graph is None:
                stock = self.lay_out(size, mode)
                refresh = prepare_refresh(self, stock, mode)
                work = self.begin_work(stock, "fused", is_graph=True)
                graph = self._graphs[size] = _Graph(forward_mode, refresh, stock, work)
        self.forward_metadata, self.use_mha = graph.metadata, False
        graph.refresh(forward_batch.seq_lens, forward_batch.req_pool_indices)
        if not in_capture:
            graph.work.replay.add()

    def _attend(self, forward: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        """With unfused top-k, turn positions into slots here, and have stock take them as fused."""
        if not self.gathers_slots or kwargs.get("topk_indices") is None:
            return forward(*args, **kwargs)
        layer, batch = self.layer_and_batch(args, kwargs)
        metadata, mode = self.forward_metadata, MODES.get(batch.forward_mode)
        paged = self.get_topk_transform_method(batch.forward_mode) is TopkTransformMethod.PAGED
        if mode is None and (not paged or is_dsa_enable_prefill_cp()):
            return forward(*args, **kwargs)

        table, owners = metadata.real_page_table, None if mode else metadata.token_to_batch_idx
        # Rows past the metadata's are padding for parallel ranks; stock adds them back as -1.
        positions = kwargs["topk_indices"][: len(table if owners is None else owners)]
        slots = gather_kv_slots(table, positions, metadata.page_size, table_rows=owners)
        if self._watcher and mode:
            place = self.place_of(batch)
            check = partial(check_slots, place, layer.layer_id, table, metadata.page_size)
            self._watcher.record((id(self), layer.layer_id), mode.value, check, positions, slots)
        with changes.written(self, seams.FUSED_TOPK, True):
            return forward(*args, **kwargs | {"topk_indices": slots})

    def _get_fused_topk_page_table(self, topk_indices: torch.Tensor) -> torch.Tensor:
        if self.gathers_slots:
            return topk_indices
        return super()._get_fused_topk_page_table(topk_indices)


class PluginDraftBackend(DeepseekSparseAttnMultiStepBackend):
    """Serves all draft steps. They see the same lengths, so they can read the same buffers."""

    def setup(self, share_steps: bool) -> None:
        """Stands in for a constructor, once every step is a `PluginBackend`."""
        self._steps_differ = any(map(compat.length_offset, self.attn_backends))
        self.shares_buffers = share_steps and not self._steps_differ
        self._graphs: dict[int, _DraftGraph] = {}

    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._graphs = {}
        for index, step in enumerate(self.attn_backends):
            step.init_cuda_graph_state(max_bs, max_num_tokens, not (index and self.shares_buffers))

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        size = forward_batch.batch_size
        refreshes, steps, work = self._graphs.get(size) or self._prepare(size)
        for refresh in refreshes:
            refresh(forward_batch.seq_lens, forward_batch.req_pool_indices)
        for step, stock in steps:
            step.forward_metadata, step.use_mha = stock, False
        if not in_capture:
            work.replay.add()

    def _prepare(self, size: int) -> _DraftGraph:
        steps = self.attn_backends
        if self.shares_buffers:
            for step in steps[1:]:
                step.decode_cuda_graph_metadata[size] = steps[0].lay_out(size, Mode.DECODE)
        layouts = [step.lay_out(size, Mode.DECODE) for step in steps]
        built = len(steps) if self._steps_differ else 1
        refreshes = [prepare_refresh(steps[i], layouts[i], Mode.DECODE) for i in range(built)]
        if not self.shares_buffers and built < len(steps):
            source, *targets = (as_metadata(stock, Mode.DECODE) for stock in layouts)
            copy_to_rest = prepare_copy(source, targets)
            refreshes.append(lambda seq_lens, req_pool_indices: copy_to_rest())
        work = steps[0].begin_work(layouts[0], "fused", is_graph=True)
        self._graphs[size] = _DraftGraph(refreshes, list(zip(steps, layouts, strict=True)), work)
        return self._graphs[size]
