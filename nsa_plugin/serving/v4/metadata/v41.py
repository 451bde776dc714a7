"""V4.1's replay metadata: V4's kernel, with the tables of ratios 1 and 2 and of our selection."""

from __future__ import annotations

from typing import Any

from nsa_plugin.kernels.metadata.v4_buffers import LOW_RATIOS, WindowLayout
from nsa_plugin.metadata import Mode
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import reads, writes
from nsa_plugin.serving.v4.metadata.buffers import NEW_SCHEDULE
from nsa_plugin.serving.v4.metadata.graph import Graph
from nsa_plugin.serving.v4.metadata.replay import ReplayMetadata
from nsa_plugin.serving.v4.stock import MODULE, V41_FORM
from nsa_plugin.serving.v4.v41_indexer.decode import KEYS, Fp4Decode, equal_requests

_TABLES = f"{MODULE}.DSV4AttnMetadata"
_REASON = "It is one of our buffers in V4.1's decode graphs."
_TABLE_FIELDS = {
    f"c{ratio}_{ours}": writes(f"{_TABLES}.c{ratio}_{theirs}", _REASON, **V41_FORM)
    for ratio in LOW_RATIOS
    for ours, theirs in (
        ("out", "out_loc"),
        ("lengths", "topk_lengths_clamp1"),
        ("selected", "sparse_topk_lengths"),
        ("slots", "sparse_page_indices"),
    )
}
_ROW_FIELDS = {
    ours: writes(f"{MODULE}.DSV4Metadata.{theirs}", _REASON, **V41_FORM)
    for ours, theirs in (
        ("pool_rows", "low_ratio_req_indices"),
        ("long_positions", "low_ratio_pos_i64"),
    )
}
_RATIOS, *_SCHEDULES = (
    writes(f"{_TABLES}.{name}", "Our metadata for V4.1 has it as stock's does.", **V41_FORM)
    for name in ("low_ratios", "c1_flashmla_metadata", "c2_flashmla_metadata")
)


class V41Graph(Graph):
    def as_stock(self, backend: Any, step: int) -> Any:
        metadata, ours = super().as_stock(backend, step), self.buffers
        tables, page_size = metadata.core_attn_metadata, ours.layout.index_page_size
        for owner, seams in ((tables, _TABLE_FIELDS), (metadata, _ROW_FIELDS)):
            for name, seam in seams.items():
                changes.write(owner, seam, getattr(ours, name))
        changes.write(tables, _RATIOS, LOW_RATIOS)
        for seam in _SCHEDULES:
            changes.write(tables, seam, NEW_SCHEDULE())
        held, keys = ours.buffers(), {}
        for ratio in LOW_RATIOS:
            counts, pages = held[f"c{ratio}_counts"], held[f"c{ratio}_pages"]
            keys[ratio] = equal_requests(counts, held["requests"], pages, page_size)
        KEYS.put(metadata, keys)
        return metadata


class V41Metadata(ReplayMetadata):
    """It needs our selection, since it makes no plans for stock's."""

    needs, graph_class = (Fp4Decode,), V41Graph
    seams = (
        *_TABLE_FIELDS.values(),
        *_ROW_FIELDS.values(),
        _RATIOS,
        *_SCHEDULES,
        *(
            reads(path, "It is stock's build, which ours must equal.", mirrored=True, **V41_FORM)
            for path in (
                f"{MODULE}._low_ratio_compression_metadata",
                f"{MODULE}._low_ratio_sparse_buffers",
            )
        ),
        *ReplayMetadata.seams,
    )

    def other_ratios(self) -> str | None:
        is_known = self.model.backend.present_ratios == LOW_RATIOS
        return None if is_known else "V4.1's is for layers of ratios 1 and 2 together"

    def layout(self, backend: Any, mode: Mode, width: int, steps: int) -> WindowLayout:
        selection = self.model.get(Fp4Decode)
        assert selection is not None, "we need it"
        layout = super().layout(backend, mode, width, steps)
        return layout._replace(index_page_size=selection.page_size)

    def before_graph(self, backend: Any, mode: Mode, batch: Any, in_capture: bool) -> None:
        """A pass leaves its padded queries and its candidates on the metadata: 80 KiB a row.

        So the graph that was captured last lets go of them, and the next can use their memory.
        """
        if in_capture and self.graphs:
            next(reversed(self.graphs.values())).renew()
        super().before_graph(backend, mode, batch, in_capture)
