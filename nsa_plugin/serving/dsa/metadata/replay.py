"""One launch refreshes the metadata that a decode graph reads.

Stock still lays out each graph's buffers, and builds the metadata of every other batch.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.metadata import Mode
from nsa_plugin.serving.dsa import stock
from nsa_plugin.serving.dsa.metadata.refresh import Refresh, prepare_refresh
from nsa_plugin.serving.dsa.metadata.seams import INDEXER_SCHEDULE, REFRESH
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.protocols import StockMetadata
from nsa_plugin.serving.dsa.stock import BACKEND, FIELD_NAMES, METADATA, MODULE
from nsa_plugin.serving.feature import NO_DECODE_GRAPHS, Feature, Report
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.batches import graph_batch
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import calls, fields, overrides, reads, writes

_ALLOCATE = overrides(
    f"{BACKEND}.init_cuda_graph_state",
    "max_bs, max_num_tokens",
    "It allocates the graphs' buffers, without the token table.",
)
_NO_TOKEN_TABLE = writes(
    f"{BACKEND}.dsa_drop_wide_page_table", "Graphs keep a table of pages, and none of tokens."
)
_TOKEN_TABLE = writes(
    f"{BACKEND}.req_to_token", "Stock sees it empty while it allocates its graphs' tables."
)
_MAX_CONTEXT = writes(
    f"{BACKEND}.max_kv_len|req_to_token", "Newer releases size those tables by this instead."
)
_OWN_SCHEDULE = writes(
    f"{METADATA}.flashmla_metadata", "Each graph gets its own FlashMLA schedule, filled once."
)
_SCHEDULE_CLASS = reads(f"{MODULE}.DSAFlashMLAMetadata", "It holds FlashMLA's schedule.")
_SCHEDULES = "Our schedules are compared with the library's when a graph is captured."


class ReplayMetadata(Feature[DsaModel]):
    name, switch = "fused replay metadata", None
    seams = (
        REFRESH,
        _ALLOCATE,
        _NO_TOKEN_TABLE,
        _TOKEN_TABLE,
        _MAX_CONTEXT,
        _OWN_SCHEDULE,
        _SCHEDULE_CLASS,
        stock.PLAN_IS_WRITTEN,
        reads(
            f"{BACKEND}._apply_cuda_graph_metadata",
            "It is stock's refresh, whose results ours must equal.",
            mirrored=True,
        ),
        calls(
            f"{BACKEND}._build_paged_mqa_schedule_2d_ctx_lens",
            "forward_mode, cache_seqlens_int32, seqlens_expanded, batch_size",
            _SCHEDULES,
        ),
        INDEXER_SCHEDULE,
        *fields(
            BACKEND,
            "decode_cuda_graph_metadata, dsa_topk_backend, hisparse_coordinator, "
            "physical_page_size|real_page_size",
            "They say which buffers the graphs have, and how large those are.",
        ),
        calls(f"{BACKEND}._build_topk_v2_plan", "seqlens_expanded", _SCHEDULES),
        calls(f"{BACKEND}._compute_flashmla_metadata", "cache_seqlens, seq_len_q", _SCHEDULES),
        *(
            reads(f"{METADATA}.{field}", "It is one of the buffers that we fill.")
            for field in (*FIELD_NAMES.values(), "paged_mqa_ctx_lens_2d")
        ),
    )

    def __init__(self, model: DsaModel) -> None:
        super().__init__(model)
        self._backends: list[Graphs] = []

    def for_backend(self, backend: Any, gathers_slots: bool) -> Graphs:
        self._backends.append(Graphs(backend, gathers_slots))
        return self._backends[-1]

    def reports(self) -> list[Report]:
        captured = next((graphs for graphs in self._backends if graphs.by_size), None)
        if captured is None:
            return [Report.left(self.name, NO_DECODE_GRAPHS)]
        reports = [Report.running(self.name)]
        if reader := captured.token_table_reader():
            reports.append(Report.left("the graphs' table of token slots", f"{reader} reads it"))
        return reports


class _Graph(NamedTuple):
    mode: Mode
    refresh: Refresh
    metadata: StockMetadata


class Graphs:
    """The metadata of one backend's decode graphs."""

    def __init__(self, backend: Any, gathers_slots: bool) -> None:
        self._backend, self._gathers_slots = backend, gathers_slots
        self.by_size: dict[int, _Graph] = {}

    def token_table_reader(self) -> str | None:
        """Name what reads the token-level table in a graph, if anything does."""
        backend = self._backend
        if backend.hisparse_coordinator is not None:
            return "HiSparse"
        if not backend.use_fused_topk:
            return None if self._gathers_slots else "stock's slot translation"
        paged = backend.dsa_topk_backend.should_use_topk_v2() and backend.dsa_index_topk <= 2048
        return None if paged else "this top-k kernel"

    def allocate(self, max_bs: int, max_num_tokens: int, has_tables: bool = True) -> None:
        backend, self.by_size = self._backend, {}
        if has_tables and self.token_table_reader():
            return _ALLOCATE(backend, max_bs, max_num_tokens)
        tokens = backend.req_to_token
        with contextlib.ExitStack() as shown:  # so that the tables which stock allocates are empty
            shown.enter_context(changes.written(backend, _TOKEN_TABLE, tokens[:, :0]))
            if "max_kv_len" in vars(backend):
                shown.enter_context(changes.written(backend, _MAX_CONTEXT, 0))
            _ALLOCATE(backend, max_bs, max_num_tokens)
        pages = cdiv(tokens.shape[1], stock.page_size(backend))
        table = tokens.new_zeros(max_num_tokens, pages) if has_tables else None
        changes.write(backend, _NO_TOKEN_TABLE, True)
        backend.decode_cuda_graph_metadata.update(page_table=None, real_page_table=table)

    def lay_out(self, batch_size: int, mode: Mode) -> StockMetadata:
        """Have stock create the `DSAMetadata` of a new graph, and return it."""
        backend = self._backend
        if batch_size not in backend.decode_cuda_graph_metadata:
            ones = backend.req_to_token.new_ones(batch_size, dtype=torch.int64)
            REFRESH(backend, graph_batch(mode, ones, ones - 1), True)
            # Stock shares FlashMLA's tensors between batch sizes. We fill them once, so we cannot.
            if (shared := backend.forward_metadata.flashmla_metadata) is not None:
                own = _SCHEDULE_CLASS(shared.flashmla_metadata.clone(), shared.num_splits.clone())
                changes.write(backend.forward_metadata, _OWN_SCHEDULE, own)
        return backend.decode_cuda_graph_metadata[batch_size]

    def refresh(self, batch: ForwardBatch, mode: Mode) -> None:
        graph = self.by_size.get(batch.batch_size) or self._prepare(batch.batch_size, mode)
        if graph.mode is not mode:
            raise RuntimeError(
                f"this backend has a {graph.mode.value} graph for {batch.batch_size} requests, and "
                f"stock keeps one layout a size, so it cannot add {mode.value}"
            )
        self._backend.forward_metadata, self._backend.use_mha = graph.metadata, False
        graph.refresh(batch.seq_lens, batch.req_pool_indices)

    def _prepare(self, size: int, mode: Mode) -> _Graph:
        metadata = self.lay_out(size, mode)
        self.by_size[size] = _Graph(mode, prepare_refresh(self._backend, metadata, mode), metadata)
        return self.by_size[size]
