"""V4's prefill graphs: what they capture, what their breaks do, and which batches they take."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.model_executor.runner_backend_utils import breakable_cuda_graph

from integration.wiring.recorded_graph import (
    RecordedGraph,
    attend_in_break,
    eager_on_recorded_graph,
    in_prefill_graph,
)
from integration.wiring.served_v4 import SCALE, TOKENS, reasons
from integration.wiring.test_v4_attention import HEADS, IN_GRAPHS, PADDED_HEADS, V41_RATIOS
from integration.wiring.test_v4_indexer import SHORT
from nsa_plugin import CacheRows
from nsa_plugin.check.arena import expect_close
from nsa_plugin.reference import window
from nsa_plugin.serving.v4 import costs
from nsa_plugin.settings import FAST_SWITCHES

SMALL, LARGE, LAYER, RATIO = 16, 24, 1, 4
IMAGES = "batches with images outside prefill graphs"


class LayerGraph:
    """One layer's indexer and attention, captured and replayed as SGLang's runner does."""

    def __init__(self, prefill, size, sinks):
        self.prefill, self.backend, self.size = prefill, prefill.backend, size
        batch = self.inputs = prefill.batch([size], [size])
        batch.q = sinks.new_zeros(size, PADDED_HEADS, 512).bfloat16()
        self.out = torch.empty_like(batch.q)
        self.metadata = self.backend.init_forward_metadata_for_breakable_cuda_graph_capture(batch)
        with in_prefill_graph(self.backend, batch), RecordedGraph() as self.graph:
            prefill.index(batch)
            attend_in_break(self.backend, batch, batch.q, self.out, LAYER, RATIO, sinks)

    def replay(self, live):
        """The rows of padding get the worst that memory could hold."""
        rows = live.extend_num_tokens
        for name in ("x", "q_lora", "q"):
            getattr(self.inputs, name).fill_(torch.nan)[:rows] = getattr(live, name)
        self.out.fill_(torch.nan)
        batch = self.prefill.batch(live.extend_seq_lens_cpu, live.seq_lens.tolist(), self.size)
        batch.global_num_token_non_padded_cpu = batch.num_token_non_padded_cpu = rows
        self.backend.prepare_forward_metadata_for_breakable_cuda_graph_replay(self.metadata, batch)
        with in_prefill_graph(self.backend, batch):
            self.graph.replay()
        return self.out[:, :HEADS]


@pytest.fixture
def layer(start_v4, v4_prefill, arena, monkeypatch):
    """Return a layer with full caches, and with a small graph and a large one."""
    monkeypatch.setattr(breakable_cuda_graph, "eager_on_graph", eager_on_recorded_graph)
    monkeypatch.setattr(costs, "MAX_CAPTURED_QUERY_ROWS", SMALL)
    served = start_v4(FAST_SWITCHES)
    prefill, pool = v4_prefill(served), served.backend.token_to_kv_pool
    caches = (pool.get_swa_key_buffer_radix(LAYER), 256), (pool.get_extra_key_buffer(LAYER), 64)
    for cache, count in zip(caches, (TOKENS, TOKENS // RATIO), strict=True):
        slots = torch.arange(count, device=arena.device)
        window.write_tokens(*cache, slots, arena.normal(count, 512).to(arena.device))
    sinks = arena.normal(PADDED_HEADS).to(arena.device)
    assert IN_GRAPHS not in reasons(served)
    graphs = {size: LayerGraph(prefill, size, sinks) for size in (LARGE, SMALL)}
    assert not prefill.slices, "what a graph captures must not follow the lengths"
    assert not reasons(served)[IN_GRAPHS]

    def batch(new, total):
        batch = prefill.batch(new, total)
        batch.q = arena.normal(sum(new), PADDED_HEADS, 512).bfloat16().to(arena.device)
        return batch

    return SimpleNamespace(prefill=prefill, caches=caches, sinks=sinks, graphs=graphs, batch=batch)


def test_small_and_large_graphs_select_and_attend_as_an_eager_prefill(layer):
    prefill, backend = layer.prefill, layer.prefill.backend
    for lengths in (([1, 1, 2], [2501, 3, 2052]), ([2, 3], [2, 300]), ([1], [2100])):
        batch, rows = layer.batch(*lengths), sum(lengths[0])
        q, slots = batch.q, prefill.expected(batch)
        assert torch.equal(prefill.select(batch), slots)
        attention = prefill.served.layers[LAYER]
        eager = backend.forward(q, q, q, attention, batch, RATIO, False, layer.sinks)
        tables = backend.forward_metadata.core_attn_metadata
        recent = CacheRows(*layer.caches[0], tables.swa_page_indices, tables.swa_topk_lengths)
        compressed, sinks = CacheRows(*layer.caches[1], slots, None), layer.sinks[:HEADS]
        expected = window.window_sparse_attention(q[:, :HEADS], recent, compressed, sinks, SCALE)
        expect_close("out", eager, expected, 7e-3)
        for graph in layer.graphs.values():
            out = graph.replay(batch)
            assert torch.equal(prefill.selected(batch), slots)
            assert torch.equal(out[:rows], eager) and not out[rows:].any()


def test_only_a_large_graph_leaves_the_index_queries_to_the_host(layer, monkeypatch):
    indexer, projected = layer.prefill.served.indexer, []
    project = indexer.compute_q
    monkeypatch.setattr(indexer, "compute_q", lambda *x: projected.append(len(x[0])) or project(*x))
    for size, expected in ((SMALL, []), (LARGE, [2])):
        layer.graphs[size].replay(layer.batch([2], [2100]))
        assert projected == expected


def test_a_graphs_tables_have_the_live_width_and_go_when_another_runs(layer):
    tables = {size: graph.metadata.core_attn_metadata for size, graph in layer.graphs.items()}
    for size, total, pages in ((SMALL, 2501, 10), (SMALL, 300, 2), (LARGE, 2501, 10)):
        layer.graphs[size].replay(layer.batch([1], [total]))
        assert tables[size].page_table.shape[1] == pages
    assert tables[SMALL].page_table is None and tables[SMALL].c128_page_indices is None


IMAGE_INPUTS = {
    "contains_image_inputs": lambda: True,
    "contains_audio_inputs": lambda: False,
    "contains_video_inputs": lambda: False,
}


def with_vision(runner):
    runner.model_config.is_multimodal = True


@pytest.mark.sglang("0.5.23")
@pytest.mark.parametrize("fast", [FAST_SWITCHES, ()], ids=["fast path", "no fast path"])
def test_a_batch_with_images_is_kept_out_of_the_graphs(fast, start_v4, v4_prefill, monkeypatch):
    served = start_v4(fast, ratios=V41_RATIOS, edit=with_vision)
    backend, prefill = served.backend, v4_prefill(served)
    assert not reasons(served)[IMAGES]
    text, mixed = prefill.batch(*SHORT), prefill.batch(*SHORT)
    text.mm_inputs = [None, None]
    mixed.mm_inputs = [None, SimpleNamespace(**IMAGE_INPUTS)]
    assert backend.can_run_prefill_cuda_graph(text)
    assert not backend.can_run_prefill_cuda_graph(mixed)
    monkeypatch.setattr(type(backend).__base__, "can_run_prefill_cuda_graph", lambda *_: False)
    assert not backend.can_run_prefill_cuda_graph(text), "stock's own reasons still hold"
