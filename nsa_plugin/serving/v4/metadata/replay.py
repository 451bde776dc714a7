"""DeepSeek-V4's replay metadata, built by one kernel inside each decode graph.

Stock launches some for every replay from the host, and its tables follow the context limit.
"""

from __future__ import annotations

from typing import Any, ClassVar

from nsa_plugin.kernels.metadata.v4_buffers import WindowLayout, WindowMetadata
from nsa_plugin.metadata import Mode
from nsa_plugin.serving.feature import NO_DECODE_GRAPHS, Feature, Report
from nsa_plugin.serving.launch import TWO_BATCH_OVERLAP, conflict
from nsa_plugin.serving.stock import flags
from nsa_plugin.serving.stock.drafts import steps_of
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import Seam, calls, overrides, reads
from nsa_plugin.serving.v4 import stock
from nsa_plugin.serving.v4.compressor import ONLINE_COMPRESSION
from nsa_plugin.serving.v4.metadata import buffers
from nsa_plugin.serving.v4.metadata.graph import GRAPH, Graph
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.stock import BACKEND, DRAFT_BACKEND, MODULE, POOL


class ReplayMetadata(Feature[V4Model]):
    name, switch = "fused replay metadata", "metadata"
    graph_class: ClassVar[type[Graph]] = Graph
    seams: ClassVar[tuple[Seam, ...]] = (
        reads(
            f"{MODULE}.DSV4AttnMetadata.present_ratios",
            "Releases that have it lay out their metadata as we do.",
            since="0.5.21",
        ),
        *(
            overrides(f"{owner}.{name}", parameters, reason, mirrored=True)
            for owner in (BACKEND, DRAFT_BACKEND)
            for name, parameters, reason in (
                (
                    "init_forward_metadata_out_graph",
                    "forward_batch, in_capture",
                    "The host launches nothing for a replay's metadata.",
                ),
                (
                    "init_forward_metadata_in_graph",
                    "forward_batch",
                    "One captured launch builds that metadata, for all draft steps.",
                ),
            )
        ),
        *(
            reads(f"{BACKEND}.{name}", "It is stock's build, which ours must equal.", mirrored=True)
            for name in (
                "make_forward_metadata_from_raw_decode",
                "make_forward_metadata_from_raw_verify",
                "init_forward_metadata_draft_extend",
                "make_core_attn_metadata",
            )
        ),
        calls(
            f"{BACKEND}.init_forward_metadata_indexer",
            "core_attn_metadata",
            "It plans the indexer.",
        ),
        calls(
            f"{POOL}.get_ring_size", "compress_ratio", "The compressor's plans address its rings."
        ),
        stock.RAGGED_VERIFY,
        *buffers.SEAMS,
    )
    conflicts = (
        TWO_BATCH_OVERLAP,
        ONLINE_COMPRESSION,
        conflict("multi-layer EAGLE", lambda launch: launch.flags.enable_multi_layer_eagle),
    )

    def obstacle(self) -> str | None:
        backend, graphs = self.model.backend, self.model.launch.flags.cuda_graph_config
        pool, is_dspark = backend.token_to_kv_pool, backend.model_runner.spec_algorithm.is_dspark()
        obstacles = {
            "DSPARK's draft has a window of its own": backend.is_dspark_draft,
            "the draft has compressed layers": backend.is_draft_runner and backend.present_ratios,
            "ragged verify steps": stock.RAGGED_VERIFY(),
            "SGLANG_OPT_DSV41_TARGET_METADATA_EARLY": (
                is_dspark and flags.is_on("SGLANG_OPT_DSV41_TARGET_METADATA_EARLY")
            ),
            "each request keeps its window in a ring": (
                pool.request_window is not None or pool.swa_req_ring_size is not None
            ),
            "decode is not captured in whole graphs": graphs and graphs.decode.backend != "full",
        }
        found = (reason for reason, is_present in obstacles.items() if is_present)
        return next(found, None) or self.other_ratios()

    def other_ratios(self) -> str | None:
        """Say why the model's layers need tables that this class does not build."""
        backend = self.model.backend
        is_known = not (backend.is_dsv41 or backend.low_ratios)
        return None if is_known else "we have none for ratios 1 and 2 beside V4's"

    def layout(self, backend: Any, mode: Mode, width: int, steps: int) -> WindowLayout:
        return buffers.layout_of(backend, mode, width, steps)

    def __init__(self, model: V4Model) -> None:
        super().__init__(model)
        self._buffers: dict[WindowLayout, WindowMetadata] = {}
        self.graphs: dict[tuple[int, Mode, int], Graph] = {}

    def reports(self) -> list[Report]:
        return [Report.unless(self.name, None if self.graphs else NO_DECODE_GRAPHS)]

    def before_graph(self, backend: Any, mode: Mode, batch: ForwardBatch, in_capture: bool) -> None:
        """`backend` may be the draft's, with a backend for each step."""
        if in_capture:
            return self._before_capture(backend, mode, batch)
        graph = self.graphs[id(backend), mode, batch.batch_size]
        graph.select()
        is_idle = getattr(batch, "actual_forward_mode", batch.forward_mode).is_idle()
        if is_idle:
            graph.make_idle()
        kind = "draft" if len(steps_of(backend)) > 1 else mode.value
        self.model.checks.before_replay(
            id(backend), kind, lambda: graph.expect(None if is_idle else batch).comparisons
        )

    def build_in_graph(self, backend: Any) -> bool:
        """Launch the build, if the backend's metadata is ours. An eager batch's is stock's."""
        graph = GRAPH.of(steps_of(backend)[0].forward_metadata)
        if graph:
            graph.build()
        return graph is not None

    def _before_capture(self, backend: Any, mode: Mode, batch: ForwardBatch) -> None:
        """Graphs of one layout share their buffers. SGLang captures the largest first."""
        steps, size = steps_of(backend), batch.batch_size
        width = len(batch.out_cache_loc) // size // len(steps)
        layout = self.layout(backend, mode, width, len(steps))
        if layout not in self._buffers or self._buffers[layout].batch_size < size:
            self._buffers[layout] = WindowMetadata.allocate(layout, size, self.model.device)
        own = self._buffers[layout].first(size)
        self.graphs[id(backend), mode, size] = self.graph_class(steps, own, batch)
