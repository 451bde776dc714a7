"""DeepSeek-V4's replay metadata, built by one kernel inside each decode graph.

Stock launches some for every replay from the host, and its tables follow the context limit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sglang.srt.speculative.ragged_verify import ragged_verify_compact_enabled

from nsa_plugin.counters import BATCHES
from nsa_plugin.kernels.metadata.v4_buffers import WindowLayout, WindowMetadata
from nsa_plugin.metadata import Mode
from nsa_plugin.serving.feature import NO_DECODE_GRAPHS, FastFeature, Report
from nsa_plugin.serving.stock import changes, flags, release
from nsa_plugin.serving.stock.batches import MODES
from nsa_plugin.serving.stock.drafts import steps_of
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import Seam, Use, calls, reads, wraps
from nsa_plugin.serving.v4.metadata.buffers import layout_of
from nsa_plugin.serving.v4.metadata.graph import GRAPH, Graph
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.route import FAST
from nsa_plugin.serving.v4.stock import BACKEND, MODULE, POOL

_BACKENDS = (BACKEND, f"{MODULE}.DeepseekV4MultiStepBackend")
_BEFORE_GRAPH = tuple(
    wraps(
        f"{owner}.init_forward_metadata_out_graph",
        "forward_batch, in_capture",
        "The host launches nothing for a replay's metadata.",
        mirrored=True,
    )
    for owner in _BACKENDS
)
_IN_GRAPH = tuple(
    wraps(
        f"{owner}.init_forward_metadata_in_graph",
        "forward_batch",
        "One captured launch builds that metadata, for all draft steps.",
        mirrored=True,
    )
    for owner in _BACKENDS
)
_RATIOS = Seam(
    Use.READ,
    f"{MODULE}.DSV4AttnMetadata.present_ratios",
    "Releases that have it lay out their metadata as we do.",
    optional=True,
)
_SEAMS = (
    *_BEFORE_GRAPH,
    *_IN_GRAPH,
    _RATIOS,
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
        f"{BACKEND}.init_forward_metadata_indexer", "core_attn_metadata", "It plans the indexer."
    ),
    calls(f"{MODULE}._create_flashmla_metadata", "", "Stock's attention fills it in."),
    calls(f"{POOL}.get_ring_size", "compress_ratio", "The compressor's plans address its rings."),
)


class ReplayMetadata(FastFeature[V4Model]):
    name, part, seams = "fused replay metadata", "metadata", _SEAMS

    def obstacle(self) -> str | None:
        if not _RATIOS.exists():
            return f"SGLang {release.SGLANG} lays it out differently: use 0.5.21 or later"
        backend: Any = self.model.backend
        resolved: Any = self.model.flags
        pool, graphs = backend.token_to_kv_pool, resolved.cuda_graph_config
        is_dspark = backend.model_runner.spec_algorithm.is_dspark()
        obstacles = {
            "we have none for V4.1's ratios": backend.is_dsv41 or backend.low_ratios,
            "DSPARK's draft has a window of its own": backend.is_dspark_draft,
            "the draft has compressed layers": backend.is_draft_runner and backend.present_ratios,
            "multi-layer EAGLE": resolved.enable_multi_layer_eagle,
            "ragged verify steps": ragged_verify_compact_enabled(),
            "SGLANG_OPT_DSV41_TARGET_METADATA_EARLY": (
                is_dspark and flags.is_on("SGLANG_OPT_DSV41_TARGET_METADATA_EARLY")
            ),
            "online ratio-128 compression": flags.is_on("SGLANG_OPT_USE_ONLINE_COMPRESS"),
            "two-batch overlap": resolved.enable_two_batch_overlap,
            "each request keeps its window in a ring": (
                pool.request_window is not None or pool.swa_req_ring_size is not None
            ),
            "bounded replay": backend.enable_decoder_swa_bounded_replay,
            "decode is not captured in whole graphs": graphs and graphs.decode.backend != "full",
        }
        return next((reason for reason, is_present in obstacles.items() if is_present), None)

    def install(self) -> None:
        self._buffers: dict[WindowLayout, WindowMetadata] = {}
        self._graphs: dict[tuple[int, Mode, int], Graph] = {}
        self._replays = BATCHES.event(("metadata", "fused"))
        for seam in _BEFORE_GRAPH:
            changes.wrap(seam, _before_graph)
        for seam in _IN_GRAPH:
            changes.wrap(seam, _in_graph)

    def reports(self) -> list[Report]:
        return [Report.unless(self.name, None if self._graphs else NO_DECODE_GRAPHS)]

    def before_capture(self, backend: Any, mode: Mode, batch: ForwardBatch) -> None:
        """Graphs of one layout share their buffers. SGLang captures the largest first."""
        steps, size = steps_of(backend), batch.batch_size
        layout = layout_of(
            backend, mode, len(batch.out_cache_loc) // size // len(steps), len(steps)
        )
        if layout not in self._buffers or self._buffers[layout].batch_size < size:
            self._buffers[layout] = WindowMetadata.allocate(layout, size, self.model.device)
        buffers = self._buffers[layout].first(size)
        self._graphs[id(backend), mode, size] = Graph(steps, buffers, batch)

    def before_replay(self, backend: Any, mode: Mode, batch: ForwardBatch) -> None:
        graph = self._graphs[id(backend), mode, batch.batch_size]
        graph.select()
        self._replays.add()
        is_idle = getattr(batch, "actual_forward_mode", batch.forward_mode).is_idle()
        if is_idle:
            graph.make_idle()
        checks = self.model.checks
        if checks and checks.verifier.is_replay_due(id(backend)):
            kind = "draft" if len(steps_of(backend)) > 1 else mode.value
            with checks.verifier.reporting():
                expected = graph.expect(None if is_idle else batch)
                checks.verifier.expect(id(backend), kind, [expected.comparisons])


def _before_graph(
    stock: Callable[..., None], backend: Any, forward_batch: ForwardBatch, in_capture: bool = False
) -> None:
    fast, mode = FAST.of(backend.model_runner), MODES.get(forward_batch.forward_mode)
    feature = fast.get(ReplayMetadata) if fast else None
    if feature is None or mode is None:
        stock(backend, forward_batch, in_capture)
    elif in_capture:
        feature.before_capture(backend, mode, forward_batch)
    else:
        feature.before_replay(backend, mode, forward_batch)


def _in_graph(stock: Callable[..., None], backend: Any, forward_batch: ForwardBatch) -> None:
    if graph := GRAPH.of(steps_of(backend)[0].forward_metadata):
        graph.build()
    else:
        stock(backend, forward_batch)
