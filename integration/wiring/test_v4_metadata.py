"""V4's replay metadata and the clearing of rejected drafts, beside stock's real backends."""

import contextlib
import dataclasses
import inspect
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention import deepseek_v4_backend as stock
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from torch.utils._python_dispatch import TorchDispatchMode

from integration.wiring.served import start_runtime
from integration.wiring.served_v4 import reasons
from integration.wiring.test_v4_attention import ROWS, attend
from nsa_plugin import Mode, VerificationError, counters
from nsa_plugin.check.arena import expect_close, expect_equal
from nsa_plugin.check.cases.metadata import shuffled_pool
from nsa_plugin.check.cases.v4_metadata import shuffled_mapping
from nsa_plugin.serving import model
from nsa_plugin.serving.feature import NO_DECODE_GRAPHS
from nsa_plugin.serving.stock.drafts import steps_of
from nsa_plugin.serving.v4 import attention
from nsa_plugin.serving.v4.metadata import rejected
from nsa_plugin.settings import Settings
from nsa_plugin.verify.dump import load_dump
from nsa_plugin.verify.replays import ReplayVerifier
from tests.support.standin_v4 import HEADS, GraphRunner, base_runner, create_backends, v4_runner

NEWER = pytest.mark.sglang("0.5.21")
METADATA, CLEARING = "fused replay metadata", "clearing rejected drafts"
REQUESTS, PAGES = 5, 36


@pytest.fixture
def serve(hopper, arena, watcher, monkeypatch, tmp_path):
    """Return a function that creates a server's backends and captures their graphs."""
    monkeypatch.setattr(model, "is_hopper", lambda device: True)
    monkeypatch.setattr(counters.BATCHES, "_events", {})
    watcher.verifier = ReplayVerifier(1, tmp_path)
    table = shuffled_pool(arena, REQUESTS, PAGES * 256 - 200, 256)
    mapping = shuffled_mapping(arena, REQUESTS * PAGES + 1).clone()

    def serve(steps=0, sizes=(3,), fast=("metadata",), verify=True, edit=None, **flags):
        base = stack.enter_context(base_runner(table, steps, **flags))
        target, draft = v4_runner(base, (4, 128, 128), mapping), v4_runner(base, (0,), mapping)
        if edit:
            edit(target), edit(draft)
        settings = Settings(int(verify), True, False, tmp_path, frozenset(fast))
        runtime = start_runtime(monkeypatch, target, settings, watcher if verify else None)
        backends = create_backends(target, draft, steps, selected=True)
        graphs = {mode: GraphRunner(each, mode, sizes) for mode, each in backends.items() if sizes}
        pool = target.token_to_kv_pool
        return SimpleNamespace(
            runtime=runtime, backends=backends, graphs=graphs, pool=pool, draft=draft
        )

    with contextlib.ExitStack() as stack:
        if arena.device.type == "cpu":  # these planners are CUDA, so only a GPU compares them
            stack.enter_context(envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.override(True))
            stack.enter_context(envs.SGLANG_OPT_USE_TOPK_V2.override(False))
            monkeypatch.setattr(stock, "create_paged_compressor_data", lambda **_: None)
            monkeypatch.setattr(stock, "_create_flashmla_metadata", object)
            # Stock's kernels run in the interpreter. Their torch twins pad differently.
            kernels = inspect.getmodule(stock.BuildCausalSwaPageIndices)
            monkeypatch.setattr(kernels, "_inputs_on_cuda", lambda *_, **__: True)
        yield serve


def load(graphs, lengths, size):
    """Give the requests the slots that follow their last tokens, as the scheduler does."""
    table = graphs.backend.req_to_token
    seq_lens = torch.tensor(lengths, device=table.device)
    requests = torch.arange(len(lengths), 0, -1, device=table.device)
    positions = seq_lens[:, None] + torch.arange(graphs.new_slots, device=table.device)
    if graphs.new_slots == 1 or graphs.mode is Mode.DRAFT_EXTEND:
        positions -= graphs.new_slots
    slots = table[requests[:, None], positions].flatten().long()
    return graphs.load(size, seq_lens, requests, slots)


def tables(metadata, has_indexer):
    """Return every tensor of stock's metadata, with zeros where nothing reads it."""
    core = metadata.core_attn_metadata
    fields = {each.name: getattr(core, each.name, None) for each in dataclasses.fields(core)}
    found = {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}
    del found["raw_out_loc"]  # only stock's own build reads it
    if not has_indexer:
        del found["page_table"]
        return found
    for name, live in (
        ("page_table", -(-core.seq_lens_casual // 256)),
        ("c128_page_indices", -(-core.c128_topk_lengths_clamp1 // 64) * 64),
    ):
        columns = torch.arange(found[name].shape[1], device=live.device)
        found[name] = found[name] * (columns < live[:, None])
    indexer = metadata.indexer_metadata
    assert indexer.page_table is core.page_table
    found["the indexer's lengths"] = indexer.compressed_seq_lens
    if core.page_table.is_cuda:
        found["the indexer's schedule"] = indexer.deep_gemm_metadata
        for plan in (metadata.c4_compress_metadata, metadata.c128_compress_metadata):
            for part in ("plan_d",) if plan.is_decode else ("plan_c", "plan_w"):
                entries = sorted(getattr(plan, part).tolist())  # stock's order comes from atomics
                found[f"{part} at ratio {plan.compress_ratio}"] = torch.tensor(entries)
    return found


def expect_the_same(mode, ours, theirs):
    """Stock does not refresh the last of several draft steps, which never runs."""
    for step in range(max(len(ours) - 1, 1)):
        has_indexer = theirs[step].indexer_metadata is not None
        actual, expected = tables(ours[step], has_indexer), tables(theirs[step], has_indexer)
        assert actual.keys() == expected.keys() and len(expected) >= 5
        for name in expected:
            expect_equal(f"{mode.value}, step {step}: {name}", actual[name], expected[name])


@NEWER
@pytest.mark.parametrize("steps", [0, 3, pytest.param(8, marks=pytest.mark.gpu)])
def test_tables_equal_stocks_and_every_replay_is_verified(steps, serve, watcher):
    ours, theirs = serve(steps, (1, 3)), serve(steps, (1, 3), fast=())
    batches = [([8318, 126, 255], 3), ([2304], 1), ([128, 9], 3)]
    for lengths, size in batches:
        for mode, graphs in ours.graphs.items():
            actual = graphs.replay(load(graphs, lengths, size))
            watcher.verifier.after_replay()
            rival = theirs.graphs[mode]
            expect_the_same(mode, actual, rival.replay(load(rival, lengths, size)))
    kinds = ("draft", "target_verify", "draft_extend") if steps else ("decode",)
    assert watcher.verifier.verified == dict.fromkeys(kinds, len(batches))
    assert counters.BATCHES.counts["metadata", "fused"] == len(batches) * len(kinds)
    assert reasons(ours)[METADATA] == "" and "is off" in reasons(theirs)[METADATA]


@NEWER
def test_an_idle_rank_gets_stocks_padding(serve, watcher, device):
    results = []
    for served in (serve(sizes=(2,)), serve(sizes=(2,), fast=())):
        graphs = served.graphs[Mode.DECODE]
        lengths, requests, slots = torch.tensor([[300, 40], [2, 1], [0, 0]], device=device)
        batch = graphs.load(2, lengths, requests, slots)
        batch.actual_forward_mode = ForwardMode.IDLE
        results.append(graphs.replay(batch))
        watcher.verifier.after_replay()
    expect_the_same(Mode.DECODE, *results)
    assert results[0][0].core_attn_metadata.seq_lens_casual.tolist() == [1, 1]
    assert counters.BATCHES.counts == {("metadata", "fused"): 1}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.called = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.called.append(function)
        return function(*args, **kwargs or {})


@NEWER
def test_the_host_runs_no_operator_before_a_replay_where_stock_does(serve):
    for fast in (["metadata"], []):
        for graphs in serve(3, (1,), fast, verify=False).graphs.values():
            batch = load(graphs, [300], 1)
            with Operators() as operators:
                graphs.backend.init_forward_metadata_out_graph(batch)
            assert bool(operators.called) != bool(fast)


@NEWER
def test_an_eager_batch_after_a_replay_is_stocks(serve):
    graphs = serve(sizes=(1,)).graphs[Mode.DECODE]
    (replayed,) = graphs.replay(load(graphs, [300], 1))
    batch = load(graphs, [41], 1)
    unset = "encoder_swa_replay encoder_swa_row_floor max_seq_len_override extend_num_tokens"
    vars(batch).update(dict.fromkeys(unset.split()))
    graphs.backend.init_forward_metadata(batch)
    assert graphs.backend.forward_metadata.core_attn_metadata.seq_lens_casual.tolist() == [41]
    assert replayed.core_attn_metadata.seq_lens_casual.tolist() == [300]


@NEWER
def test_a_wrong_entry_is_named_and_dumped(serve, watcher):
    graphs = serve(3, (2,)).graphs[Mode.TARGET_VERIFY]
    (metadata,) = graphs.replay(load(graphs, [9, 700], 2))
    metadata.core_attn_metadata.c128_page_indices[6, 3] += 1
    place = r"mode target_verify, batch size 2, draft step none: c128_slots\[row 6, column 3\]"
    with pytest.raises(VerificationError, match=place) as caught:
        watcher.verifier.after_replay()
    assert load_dump(caught.value.dump_path).evidence.tensors["seq_lens"].tolist() == [9, 700]


@NEWER
def test_a_batch_that_never_reached_the_graphs_inputs_is_found(serve, watcher):
    graphs = serve(sizes=(1,)).graphs[Mode.DECODE]
    batch = load(graphs, [300], 1)
    batch.seq_lens = batch.seq_lens + 1
    graphs.replay(batch)
    with pytest.raises(VerificationError, match=r"lengths\[row 0, column 0\] expected 301"):
        watcher.verifier.after_replay()


def reject(served, arena):
    """Return the ratio-128 states before and after a verify step's drafts are rejected."""
    pools = [pool for pool in served.pool.compress_state_pools if pool and pool.ratio == 128]
    states = [pool.kv_score_buffer.kv_score.fill_(1 + index) for index, pool in enumerate(pools)]
    before = torch.stack(states)
    requests, lengths, accepted = torch.tensor([[3, 1], [254, 9], [1, 3]], device=arena.device)
    served.pool.clear_unaccepted_c128_draft_states(requests, lengths, accepted.int(), 4)
    return before, torch.stack(states)


def test_rejected_drafts_are_cleared_as_stock_clears_them(serve, arena, watcher):
    ours = serve(3, ())
    (before, actual), (_, expected) = reject(ours, arena), reject(serve(3, (), fast=()), arena)
    assert torch.equal(actual, expected) and (actual != before).any(2).sum() == 2 * 4
    watcher.verifier.after_replay()
    assert watcher.verifier.verified_calls == {CLEARING: 1}
    assert reasons(ours)[CLEARING] == "" and CLEARING not in reasons(serve(0, ()))


def test_the_verifier_finds_a_draft_that_was_not_cleared(serve, arena, watcher, monkeypatch):
    monkeypatch.setattr(rejected, "PreparedClear", lambda *_: lambda *_: None)
    reject(serve(3, ()), arena)
    with pytest.raises(VerificationError, match=r"ratio-128 state 0\[row 1, column 0\]"):
        watcher.verifier.after_replay()


def test_each_of_the_drafts_backends_attends_with_our_kernel(serve, arena):
    served = serve(3, (), fast=["prefill", "decode"])
    backends = [
        (served.draft.attn_backend, ForwardMode.EXTEND),
        (served.backends[Mode.DRAFT_EXTEND], ForwardMode.DRAFT_EXTEND_V2),
        *((step, ForwardMode.DECODE) for step in steps_of(served.backends[Mode.DECODE])),
    ]
    for backend, mode in backends:
        draft = SimpleNamespace(backend=backend, runner=served.draft, layers=[served.draft.model])
        out, expected = attend(draft, 0, arena, mode)
        expect_close("out", out[:ROWS], expected[:ROWS], 7e-3)
    status = served.runtime.status()
    assert status["batches"] == {"attention gathered": 5}
    assert status["backends"].keys() == {"target", "draft_prefill", "draft", "draft_extend"}


@pytest.mark.parametrize("fast", [["decode"], pytest.param(["decode", "metadata"], marks=NEWER)])
def test_the_draft_steps_of_a_graph_count_as_one_batch_in_each_replay(fast, serve, monkeypatch):
    monkeypatch.setattr(attention, "window_sparse_attention", lambda *_, **__: None)
    served = serve(3, (), fast, verify=False)
    backend = served.backends[Mode.DECODE]
    graphs = GraphRunner(backend, Mode.DECODE, [1])
    q, batch = torch.zeros(1, HEADS, 512, device=backend.device), graphs.static_batch(1)
    backend.init_forward_metadata_in_graph(batch)
    for step in steps_of(backend)[:-1]:  # as the capture runs them
        step.forward(q, q, q, served.draft.model, batch, 0, False, q[0, :, 0])
    assert not counters.BATCHES.counts
    for length in (300, 301):
        graphs.replay(load(graphs, [length], 1))
    assert counters.BATCHES.counts["attention", "gathered"] == 2


def with_dspark(runner):
    runner.spec_algorithm = SpeculativeAlgorithm.DSPARK


def as_v41(runner):
    runner.model_config.hf_config.model_type = "deepseek_v41"


@pytest.mark.parametrize(
    ("flags", "left", "cause"),
    [
        ({"fast": ["decode"]}, METADATA, "does not list metadata"),
        pytest.param({}, METADATA, NO_DECODE_GRAPHS, marks=NEWER),
        pytest.param({"edit": as_v41}, METADATA, "ratios 1 and 2", marks=NEWER),
        pytest.param({"enable_two_batch_overlap": True}, METADATA, "two-batch", marks=NEWER),
        pytest.param(
            {"edit": with_dspark, "steps": 3}, f"the draft's {METADATA}", "DSPARK", marks=NEWER
        ),
    ],
)
def test_what_is_left_to_stock_is_named(flags, left, cause, serve):
    served = serve(sizes=(), **flags)
    if "steps" in flags:
        GraphRunner(served.backends[Mode.TARGET_VERIFY], Mode.TARGET_VERIFY, [1])
    assert cause in reasons(served)[left]


def test_only_a_release_with_another_layout_is_told_to_upgrade(serve):
    is_older = "present_ratios" not in stock.DSV4AttnMetadata.__dataclass_fields__
    assert ("needs SGLang 0.5.21 or newer" in reasons(serve(sizes=()))[METADATA]) == is_older
