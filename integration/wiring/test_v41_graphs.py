"""V4.1 in graphs: its one break in a prefill graph, and its replay metadata in decode."""

import dataclasses
import gc
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.runner_backend_utils import breakable_cuda_graph
from sglang.srt.models import deepseek_v4 as stock_model

from integration.probe.v41_judge import Layer
from integration.wiring.recorded_graph import (
    RecordedGraph,
    attend_in_break,
    eager_on_recorded_graph,
    in_prefill_graph,
)
from integration.wiring.served_v4 import reasons
from integration.wiring.test_v4_metadata import METADATA, Operators, load
from nsa_plugin import Mode, VerificationError, counters
from nsa_plugin.check.arena import expect_equal
from nsa_plugin.reference import v4_metadata as reference
from nsa_plugin.serving.v4 import attention, costs
from nsa_plugin.serving.v4.v41_indexer.decode import KEYS
from nsa_plugin.settings import FAST_SWITCHES
from nsa_plugin.verify.dump import load_dump
from nsa_plugin.verify.v4_metadata import rebuild_row
from tests.support.standin_v4 import GraphRunner

pytestmark = pytest.mark.sglang("1.0.1")
SMALL, LARGE, DRAFTS = 6, 10, 3
INDEXER_MODULE = "sglang.srt.layers.attention.dsv4.dsv41_sparse"
IN_GRAPHS = "FP4 selection in prefill graphs"


class PrefillGraph:
    """The layers' indexers and attention, captured and replayed as SGLang's runner does."""

    def __init__(self, model, size):
        self.model, self.backend, self.size = model, model.backend, size
        batch = self.static = model.prefill([size], [size])
        q = batch.inputs.new_zeros(size, 2, 512)
        out, sinks = torch.empty_like(q), q[0, :, 0]
        self.metadata = self.backend.init_forward_metadata_for_breakable_cuda_graph_capture(batch)
        inputs = [tuple(own) for own in batch.inputs]
        with in_prefill_graph(self.backend, batch), RecordedGraph() as self.graph:
            for layer, own in zip(model.layers, inputs, strict=True):
                stock_model.bcg_deepseek_v4_low_ratio_sources(layer, *own, batch.positions)
                where = layer.layer_id, layer.compress_ratio
                attend_in_break(self.backend, batch, q, out, *where, sinks)

    def replay(self, live):
        """The rows of padding get the worst that memory could hold."""
        rows = live.extend_num_tokens
        batch = self.model.prefill(live.extend_seq_lens_cpu, live.seq_lens.tolist(), self.size)
        self.static.inputs.fill_(torch.nan)[:, :, :rows] = live.inputs
        self.static.positions.copy_(batch.positions)
        batch.global_num_token_non_padded_cpu = rows
        self.backend.prepare_forward_metadata_for_breakable_cuda_graph_replay(self.metadata, batch)
        with in_prefill_graph(self.backend, batch):
            self.graph.replay()


def test_a_layer_compresses_selects_and_attends_in_one_break(start_v41, monkeypatch):
    def attend(q, recent, compressed, *_, **__):
        steps.append("attend"), attended.append(compressed.slots.clone())

    def queries(*inputs):
        steps.append("project")
        return project(*inputs)

    steps, attended = [], []
    monkeypatch.setattr(breakable_cuda_graph, "eager_on_graph", eager_on_recorded_graph)
    monkeypatch.setattr(costs, "MAX_CAPTURED_QUERY_ROWS", SMALL)
    monkeypatch.setattr(attention, "window_sparse_attention", attend)
    monkeypatch.setattr(f"{INDEXER_MODULE}._fused_dsv41_kernels", lambda x: False)  # only torch
    model = start_v41(verify=False)
    batch = model.prefill([3, 2], [8001, 2])
    eager = model.select(batch)
    model.assert_right(eager)
    first = model.layers[0]
    first.compressor, project, first.indexer.queries = "stock's", first.indexer.queries, queries
    model.backend._low_ratio_compress = lambda layer, x, *_, **__: steps.append(f"{len(x)} rows")
    assert IN_GRAPHS not in reasons(model)
    for size, on_host in ((LARGE, ["5 rows", "project"]), (SMALL, ["5 rows"])):
        graph = PrefillGraph(model, size)
        steps.clear(), attended.clear()
        graph.replay(batch)
        assert steps == [*on_host, "attend", "attend", "attend"]
        assert torch.equal(torch.stack(attended), torch.stack([each.selected for each in eager]))
    assert not reasons(model)[IN_GRAPHS]


@pytest.mark.parametrize("fast, heads_in_graphs", [(FAST_SWITCHES, 2), (("decode",), 64)])
def test_queries_have_padded_heads_wherever_stock_may_attend(
    fast, heads_in_graphs, start_v41, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    model = start_v41(verify=False, fast=fast)
    layer, backend, batch = model.layers[0], model.backend, model.prefill([3], [3])
    layer.n_local_heads, layer.head_dim = 2, 512
    backend.init_forward_metadata(batch)
    x = batch.inputs[0][0]
    with in_prefill_graph(backend, batch):
        assert layer._zero_padded_q(x, 64, backend).shape == (3, heads_in_graphs, 512)
    is_kept = backend.forward_metadata.q_pad_buffer is not None
    assert is_kept == (heads_in_graphs == 64)
    assert layer._zero_padded_q(x, 64, backend).shape == (3, 64, 512)


@pytest.mark.parametrize("new, total", [([3], [3]), ([130, 2], [8001, 70])])
def test_a_graphs_last_rows_are_stocks_and_their_count_is_not_fetched(
    new, total, start_v41, monkeypatch
):
    def last_rows(fast):
        model = start_v41(fast, verify=False, enable_decoder_swa_bounded_replay=True)
        batch = model.prefill(new, total, padded=160)
        model.backend.init_forward_metadata(batch)
        model.backend._bcg_tail_capacity = 256
        repeat = Mock(wraps=torch.repeat_interleave)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "repeat_interleave", repeat)
            tail = model.backend._prefill_graph_tail_metadata(batch, max(total))
        waits = any("output_size" not in call.kwargs for call in repeat.call_args_list)
        return tail.low_ratio_req_indices.tolist(), tail.low_ratio_pos_i64.tolist(), waits

    *stocks, stock_waits = last_rows(())
    assert stock_waits and last_rows(FAST_SWITCHES) == (*stocks, False)


def test_under_encoder_replay_we_select_in_stocks_break(start_v41):
    found = reasons(start_v41(enable_encoder_swa_bounded_replay=True))
    assert "encoder replay" in found[IN_GRAPHS] and not found["FP4 selection in prefill"]


class DecodeGraphs(GraphRunner):
    def __init__(self, backend, mode, sizes):
        self._positions = torch.zeros(max(sizes) * DRAFTS, dtype=torch.int64, device=backend.device)
        super().__init__(backend, mode, sizes)

    def static_batch(self, size):
        """Stock's metadata for V4.1 also reads the positions, and the count of drafts."""
        batch, width = super().static_batch(size), self.new_slots
        first = batch.seq_lens[:, None] - int(self.mode is Mode.DECODE)
        positions = (first + torch.arange(width, device=first.device)).flatten()
        batch.positions = self._positions[: len(positions)].copy_(positions)
        batch.spec_info = SimpleNamespace(draft_token_num=width)
        return batch


@pytest.fixture
def start_graphs(start_v41):
    def start_graphs(mode, sizes=(1, 3), **options):
        model = start_v41(speculative_num_draft_tokens=DRAFTS, **options)
        model.graphs = DecodeGraphs(model.backend, mode, sizes)
        return model

    return start_graphs


def tables(metadata):
    """Return every tensor that V4.1's layers read, with zeros past the live pages."""
    core = metadata.core_attn_metadata
    fields = {each.name: getattr(core, each.name, None) for each in dataclasses.fields(core)}
    found = {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}
    found["raw_out_loc"] = core.raw_out_loc.long()
    found |= {"requests": metadata.low_ratio_req_indices, "positions": metadata.low_ratio_pos_i64}
    for ratio in (1, 2):
        if plans := getattr(metadata, f"c{ratio}_indexer_metadata"):
            pages = plans.page_table[:: plans.rows_per_request]
        else:
            pages = KEYS.of(metadata)[ratio].page_table
        width = len(core.seq_lens_casual) // len(pages)
        keys = torch.arange(pages.shape[1], device=pages.device) * 64
        is_live = keys < core.seq_lens_casual[width - 1 :: width, None] // ratio
        found[f"index pages at ratio {ratio}"] = pages * is_live
    del found["page_table"]
    return found


@pytest.mark.parametrize("mode", [Mode.DECODE, Mode.TARGET_VERIFY])
def test_replay_metadata_equals_stocks_and_is_verified(mode, start_graphs, watcher):
    ours, theirs = start_graphs(mode), start_graphs(mode, fast=())
    batches = [([8001, 126, 255], 3), ([2304], 1), ([1025, 2], 3)]
    for lengths, size in batches:
        (actual,) = ours.graphs.replay(load(ours.graphs, lengths, size))
        watcher.verifier.after_replay()
        (expected,) = theirs.graphs.replay(load(theirs.graphs, lengths, size))
        actual, expected = tables(actual), tables(expected)
        assert actual.keys() == expected.keys() and len(expected) >= 18
        for name in expected:
            expect_equal(name, actual[name], expected[name])
    assert watcher.verifier.verified == {mode.value: len(batches)}
    assert counters.BATCHES.counts["metadata", "fused"] == len(batches)
    assert not reasons(ours)[METADATA]
    batch = load(ours.graphs, [300], 1)
    watcher.verifier.every = 10**6
    with Operators() as operators:
        ours.backend.init_forward_metadata_out_graph(batch)
    assert not operators.called


@pytest.mark.parametrize("mode", [Mode.DECODE, Mode.TARGET_VERIFY])
def test_a_padded_replay_selects_from_our_metadata(mode, start_graphs):
    model, is_verify = start_graphs(mode), mode is Mode.TARGET_VERIFY
    width, lengths = model.graphs.new_slots, [7001, 1026]
    forward_mode = ForwardMode.TARGET_VERIFY if is_verify else ForwardMode.DECODE
    total = [length + DRAFTS * is_verify for length in lengths]
    batch = model.batch(forward_mode, [width] * 2, total, padded=3 * width)
    batch.row_requests += [0] * width
    model.graphs.replay(load(model.graphs, lengths, 3))
    found = model.run_layers(batch)
    real = [Layer(*each[:4], each.requests[: 2 * width], each.selected) for each in found]
    model.assert_right(real)


def test_a_wrong_page_of_index_keys_is_named_and_dumped(start_graphs, watcher):
    graphs = start_graphs(Mode.TARGET_VERIFY).graphs
    (metadata,) = graphs.replay(load(graphs, [9, 700], 3))
    pages = KEYS.of(metadata)[2].page_table
    right = pages[1].clone()
    pages[1, 3] += 1
    with pytest.raises(VerificationError, match=r"c2_pages\[row 1, column 3\]") as caught:
        watcher.verifier.after_replay()
    rebuilt = rebuild_row(load_dump(caught.value.dump_path), reference.build_window_metadata)
    assert torch.equal(rebuilt, right.cpu())


def test_a_captured_graph_lets_go_of_what_its_pass_left(start_graphs, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    model = start_graphs(Mode.DECODE, sizes=(3,))
    model.backend.forward_metadata.q_pad_buffer = torch.zeros(1)
    queries = weakref.ref(model.backend.forward_metadata.q_pad_buffer)
    batch = model.graphs.static_batch(2)
    del model.graphs  # unlike SGLang's runner, this keeps each graph's metadata
    model.backend.init_forward_metadata_out_graph(batch, in_capture=True)
    assert queries() is None


def test_replay_metadata_needs_our_selection(start_graphs):
    found = reasons(start_graphs(Mode.DECODE, fast=["metadata"]))
    assert "it needs FP4 selection in decode" in found[METADATA]
