"""The replay metadata of all draft steps. They see the same lengths, so they can share buffers."""

from __future__ import annotations

from typing import Any, NamedTuple

from nsa_plugin.kernels.metadata.copy import prepare_copy
from nsa_plugin.metadata import Mode
from nsa_plugin.serving.batch import Counts
from nsa_plugin.serving.dsa import stock
from nsa_plugin.serving.dsa.metadata.buffers import as_metadata
from nsa_plugin.serving.dsa.metadata.refresh import Refresh, prepare_refresh
from nsa_plugin.serving.dsa.metadata.replay import ReplayMetadata
from nsa_plugin.serving.dsa.model import DsaModel
from nsa_plugin.serving.dsa.protocols import StockMetadata
from nsa_plugin.serving.feature import Feature, Report
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import overrides


class DraftMetadata(Feature[DsaModel]):
    name, switch, needs = "the draft steps' replay metadata", None, (ReplayMetadata,)
    seams = (
        overrides(
            f"{stock.DRAFT_BACKEND}.init_cuda_graph_state",
            "max_bs, max_num_tokens",
            "Draft steps share one set of buffers.",
            mirrored=True,
        ),
        overrides(
            f"{stock.DRAFT_BACKEND}.init_forward_metadata_out_graph",
            "forward_batch, in_capture",
            "One launch refreshes them for all steps.",
            mirrored=True,
        ),
    )
    _graphs: DraftGraphs | None = None

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return bool(launch.flags.speculative_num_draft_tokens)

    def for_steps(self, steps: list[Any]) -> DraftGraphs:
        self._graphs = DraftGraphs(steps, self.model.launch.settings.share_steps)
        return self._graphs

    def reports(self) -> list[Report]:
        if not (self._graphs and self._graphs.by_size):
            return []
        how = "share" if self._graphs.shares_buffers else "have their own"
        return [Report.running(f"draft steps {how} buffers")]


class _Graph(NamedTuple):
    refreshes: list[Refresh]
    layouts: list[StockMetadata]
    counts: Counts


class DraftGraphs:
    def __init__(self, steps: list[Any], may_share: bool) -> None:
        """Each of `steps` is a backend of ours."""
        self._steps, self._steps_differ = steps, any(map(stock.length_offset, steps))
        self.shares_buffers = may_share and not self._steps_differ
        self.by_size: dict[int, _Graph] = {}

    def allocate(self, max_bs: int, max_num_tokens: int) -> None:
        self.by_size = {}
        for index, step in enumerate(self._steps):
            has_tables = not (index and self.shares_buffers)
            step.init_cuda_graph_state(max_bs, max_num_tokens, has_tables)

    def refresh(self, batch: ForwardBatch) -> Counts:
        """Return the counts of the batch's graph."""
        graph = self.by_size.get(batch.batch_size) or self._prepare(batch.batch_size)
        for refresh in graph.refreshes:
            refresh(batch.seq_lens, batch.req_pool_indices)
        for step, layout in zip(self._steps, graph.layouts, strict=True):
            step.forward_metadata, step.use_mha = layout, False
            step.enter_graph(batch, Mode.DECODE, graph.counts)
        return graph.counts

    def _prepare(self, size: int) -> _Graph:
        steps = self._steps
        if self.shares_buffers:
            for step in steps[1:]:
                step.decode_cuda_graph_metadata[size] = steps[0].graphs.lay_out(size, Mode.DECODE)
        layouts = [step.graphs.lay_out(size, Mode.DECODE) for step in steps]
        built = len(steps) if self._steps_differ else 1
        refreshes = [prepare_refresh(steps[i], layouts[i], Mode.DECODE) for i in range(built)]
        if not self.shares_buffers and built < len(steps):
            source, *targets = (as_metadata(layout, Mode.DECODE) for layout in layouts)
            copy_to_rest = prepare_copy(source, targets)
            refreshes.append(lambda seq_lens, req_pool_indices: copy_to_rest())
        self.by_size[size] = _Graph(refreshes, layouts, Counts(is_graph=True))
        return self.by_size[size]
