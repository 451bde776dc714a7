"""Our backends inside real SGLang, driven as its graph runners drive them, without a server."""

import logging
import operator
from dataclasses import replace
from functools import partial, wraps
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention import dsa_backend as stock
from sglang.srt.layers.attention.dsa import utils as dsa_utils
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from integration.wiring.served import is_ours, plan_on_cpu
from integration.wiring.served_fast import features, prefill_batch
from nsa_plugin import Mode, VerificationError
from nsa_plugin.kernels.metadata import build as metadata_build
from nsa_plugin.metadata import TOPK_LIMITS
from nsa_plugin.serving import runtime
from nsa_plugin.serving.dsa import stock as dsa
from nsa_plugin.serving.dsa.metadata.buffers import as_metadata
from nsa_plugin.serving.dsa.metadata.draft import DraftMetadata
from nsa_plugin.serving.stock import seam
from nsa_plugin.serving.verifier.graphs import start_watcher
from nsa_plugin.settings import Settings
from tests.support.standin_dsa import capture, create_backends

LAYER = SimpleNamespace(layer_id=0)


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 4, 5, 7])
def test_any_draft_depth_is_ours_and_holds_no_token_table(steps, start):
    served = start(steps)
    served.round([256, 3500, 61], 4)
    served.round([257, 3501, 65, 9])
    assert served.verifier.replays == served.verifier.verified.total() == 2 * len(served.backends)
    for mode in served.backends:
        assert all(map(is_ours, served.steps(mode)))
        assert all(step.forward_metadata.page_table_1 is None for step in served.steps(mode))
        assert served.backends[mode].needs_cpu_seq_lens is False
    assert runtime.current.status()["token_table_bytes"] == 0
    if steps > 1:
        assert is_ours(served.backends[Mode.DECODE])
        assert len(served.steps(Mode.DECODE)) == steps - 1
        assert len({id(step.forward_metadata) for step in served.steps(Mode.DECODE)}) == 1


def test_unselected_it_changes_nothing(start, caplog):
    with caplog.at_level(logging.DEBUG, "nsa_plugin"):
        served = start(3, selected=False, verify=False)
    assert type(served.backends[Mode.DECODE]) is stock.DeepseekSparseAttnMultiStepBackend
    for mode, backend in served.backends.items():
        assert all(type(step) is stock.DeepseekSparseAttnBackend for step in served.steps(mode))
        assert "init_forward_metadata_out_graph" not in vars(backend)
    assert not [record for record in caplog.records if record.name == "nsa_plugin"]


def test_switched_off_the_verifier_wraps_nothing(start):
    served = start(3, verify=False)
    assert not any("init_forward_metadata_out_graph" in vars(b) for b in served.backends.values())


@pytest.mark.parametrize("mode", Mode)
def test_we_write_what_stock_writes(mode, start, monkeypatch):
    expand = stock.seqlens_expand_triton

    def in_the_interpreter_too(*args):
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            return expand(*args)

    monkeypatch.setattr(stock, "seqlens_expand_triton", in_the_interpreter_too)
    steps = 0 if mode is Mode.DECODE else 3
    ours, theirs = start(steps, verify=False), start(steps, selected=False, verify=False)
    results = []
    for served in (ours, theirs):
        served.refresh(mode, [2046, 3, 640], 4)
        results.append(as_metadata(served.backends[mode].forward_metadata, mode))
    for name in list(dsa.FIELD_NAMES)[:5]:
        assert torch.equal(*(getattr(result, name) for result in results)), name
    lengths = results[1].cache_seqlens.repeat_interleave(steps + 1)
    live = torch.arange(57).to(lengths) * 64 < lengths[:, None]
    assert torch.equal(*(result.page_table[live] for result in results))


@pytest.mark.parametrize(
    "kernel", ["fa3", "tilelang", pytest.param("trtllm", marks=pytest.mark.gpu)]
)
def test_each_inner_kernel_is_given_what_stock_would_give_it(kernel, start):
    """The FlashMLA kernels run in the live tests."""
    ours, theirs = (
        start(selected=on, verify=False, dsa_decode_backend=kernel) for on in (True, False)
    )
    for served in (ours, theirs):
        served.refresh(Mode.DECODE, [3590] * 4)
    actual, expected = (served.backends[Mode.DECODE].forward_metadata for served in (ours, theirs))
    assert ours.backends[Mode.DECODE].dsa_decode_impl == kernel
    for name in vars(expected).keys() - {"page_table_1", "topk_v2_plan"}:
        value = getattr(expected, name)
        same = torch.equal if isinstance(value, torch.Tensor) else operator.eq
        assert same(getattr(actual, name), value), name


def test_context_parallel_prefill_keeps_stocks_slot_translation(start, monkeypatch):
    with envs.SGLANG_DSA_FUSE_TOPK.override(False):
        served = start()
    backend, prefill = served.backends[Mode.DECODE], prefill_batch(served, [3], [3000])
    backend.init_forward_metadata(prefill)
    monkeypatch.setattr(dsa_utils, "is_dsa_enable_prefill_cp", lambda: True)
    monkeypatch.setattr(
        stock.DeepseekSparseAttnBackend, "forward_extend", lambda *_, **named: named
    )
    passed = backend.forward_extend(0, 0, 0, LAYER, prefill, topk_indices="given")
    assert passed == {"topk_indices": "given"}


def test_unshared_steps_have_their_own_buffers_and_a_failure_names_its_step(start):
    served = start(4, share=False)
    served.round([256, 70], 4)
    steps = served.steps(Mode.DECODE)
    assert len({step.forward_metadata.real_page_table.data_ptr() for step in steps}) == 3
    served.refresh(Mode.DECODE, [257, 71], 4)
    steps[2].forward_metadata.real_page_table[1, 1] += 1
    with pytest.raises(VerificationError, match=r"draft step 2: page_table\[row 1, column 1\]"):
        served.replay()


def test_steps_that_attend_to_their_own_chain_do_not_share(start, monkeypatch):
    """SGLang 1.0.1 gives step i a `draft_decode_len` of i + 1. Before it, we stand in for that."""
    if not hasattr(stock.DeepseekSparseAttnBackend, "draft_decode_len"):
        length = property(lambda self: self.speculative_num_steps and self.speculative_step_id + 1)
        monkeypatch.setattr(stock.DeepseekSparseAttnBackend, "draft_decode_len", length, False)

    def edit(runner):
        runner.model_config.hf_config.dsa_draft_attends_to_own_chain = True

    served = start(4, sizes=(2,), edit=edit)
    served.round([63, 255])
    lengths = [
        step.forward_metadata.cache_seqlens_int32.tolist() for step in served.steps(Mode.DECODE)
    ]
    assert lengths == [[64, 256], [65, 257], [66, 258]]


def test_addresses_survive_other_batches_and_a_rebound_buffer_is_flagged(start):
    served = start(0, sizes=(4, 8))
    backend, seen = served.backends[Mode.DECODE], []
    for size in (4, 8, 4):
        served.round([100] * size)
        seen.append(backend.forward_metadata.cache_seqlens_int32.data_ptr())
        backend.init_forward_metadata(eager_batch(served, [5, 6, 7]))
    assert seen[0] == seen[2] != seen[1]

    served.refresh(Mode.DECODE, [100] * 4)
    right_values = backend.forward_metadata.cu_seqlens_k.clone()
    object.__setattr__(backend.forward_metadata, "cu_seqlens_k", right_values)
    with pytest.raises(VerificationError, match=r"cu_seqlens_k.*rebound"):
        served.replay()


def eager_batch(served, lengths):
    batch = served.batch(Mode.DECODE, lengths, None)
    batch.seq_lens = batch.seq_lens[: len(lengths)]
    batch.req_pool_indices = batch.req_pool_indices[: len(lengths)]
    batch.global_num_tokens_cpu = None
    return batch


def test_a_batch_above_the_largest_graph_is_served_eagerly(start):
    served = start(0, sizes=(1, 2))
    backend = served.backends[Mode.DECODE]
    backend.init_forward_metadata(eager_batch(served, [70, 5, 129]))
    assert backend.forward_metadata.cu_seqlens_k.tolist() == [0, 70, 75, 204]
    assert torch.equal(backend.forward_metadata.page_table_1[2, :129], served.pool[1, :129])
    served.round([71, 6])


@pytest.mark.parametrize("where", [(0, 2), (5, 0)], ids=["past the length", "past the batch"])
def test_a_write_outside_the_live_region_is_flagged(where, start):
    served = start(0, sizes=(4, 8))
    served.refresh(Mode.DECODE, [100] * 4)
    served.backends[Mode.DECODE].decode_cuda_graph_metadata["real_page_table"][where] += 1
    with pytest.raises(VerificationError, match=rf"row {where[0]}, .*outside the live region"):
        served.replay()


def test_padding_reads_only_the_reserved_slot(start):
    served = start(3)
    served.round([3500] * 4)
    served.round([200, 300, 400], 4)
    table = served.steps(Mode.DECODE)[1].forward_metadata
    assert table.cache_seqlens_int32[3] == 1
    assert table.real_page_table[3, 0] == served.pool[0, 0] // 64


@pytest.mark.parametrize(("requests", "size"), [(1, 2), (3, 4)])
def test_a_padded_batch_has_rows_for_its_whole_graph(requests, size, start):
    served = start(5, sizes=(size,))
    served.round([100] * requests, size)
    for mode in (Mode.TARGET_VERIFY, Mode.DRAFT_EXTEND):
        metadata = served.backends[mode].forward_metadata
        rows = {len(metadata.dsa_cache_seqlens_int32), len(metadata.real_page_table)}
        assert rows == {size * 6}


def test_an_idle_data_parallel_rank_then_a_normal_replay(start):
    served = start(3)
    for mode, backend in served.backends.items():
        batch = served.batch(mode, [], 4)
        if mode is Mode.DECODE:
            batch.forward_mode = ForwardMode.IDLE
        backend.init_forward_metadata_out_graph(batch)
        served.replay()
    served.round([900, 64], 4)
    assert served.verifier.verified == {"draft": 2, "target_verify": 2, "draft_extend": 2}


def test_two_batch_overlap_gives_each_half_its_own_metadata(start):
    from sglang.srt.layers.attention.tbo_backend import TboAttnBackend

    served = start(0)
    halves = [create_backends(served.runner, 0, True)[Mode.DECODE] for _ in range(2)]
    for half in halves:
        assert is_ours(half)
        capture(served.runner, {Mode.DECODE: half}, [2])
    batch = eager_batch(served, [10, 200, 3000, 40])
    batch.seq_lens_cpu, batch.actual_forward_mode = batch.seq_lens.cpu(), batch.forward_mode
    batch.max_seq_len_override = None
    TboAttnBackend(served.backends[Mode.DECODE], halves).init_forward_metadata_out_graph(batch)
    served.replay()
    assert [h.forward_metadata.cache_seqlens_int32.tolist() for h in halves] == [
        [10, 200],
        [3000, 40],
    ]


@pytest.mark.parametrize("reader", ["HiSparse", "this top-k kernel"])
@pytest.mark.parametrize("share", [True, False])
def test_a_token_table_is_kept_and_filled_where_something_reads_it(reader, share, start, caplog):
    def edit(runner):
        runner.hisparse_coordinator = object() if reader == "HiSparse" else None

    with envs.SGLANG_OPT_USE_TOPK_V2.override(reader == "HiSparse"), caplog.at_level(logging.INFO):
        served = start(3, sizes=(2,), share=share, edit=edit, width=600)
        served.round([500, 3])
        runtime.current.finish_start_up()
    assert f"the graphs' table of token slots ({reader} reads it)" in caplog.text
    assert runtime.current.status()["token_table_bytes"] == (8 + 8 + (2 if share else 4)) * 600 * 4


@pytest.mark.parametrize("k", [2048, 100])
def test_unfused_topk_gets_its_slots_through_the_page_table(k, start, monkeypatch):
    """Disaggregated index sharing turns fusion off in the same way. Two rows are TP padding."""

    def attention(self, *args, topk_indices):
        assert self.use_fused_topk
        return self._get_fused_topk_page_table(topk_indices)

    with envs.SGLANG_DSA_FUSE_TOPK.override(False):
        served = start(0, sizes=(2,), dsa_topk_backend="torch")
    monkeypatch.setattr(stock.DeepseekSparseAttnBackend, "forward_decode", attention)
    served.round([3000, 2500])
    positions = torch.randint(-1, 2500, (4, k), dtype=torch.int32, device=served.pool.device)
    backend, batch = served.backends[Mode.DECODE], served.batch(Mode.DECODE, [1, 1], 2)
    slots = backend.forward_decode(0, 0, 0, LAYER, batch, topk_indices=positions)
    expected = served.pool[[2, 1]].gather(1, positions[:2].long().clamp(min=0))
    assert torch.equal(slots, expected.masked_fill(positions[:2] < 0, -1))
    assert backend.forward_metadata.page_table_1 is None and not backend.use_fused_topk


def test_a_schedule_that_differs_from_the_librarys_is_left_to_it(start, monkeypatch, caplog):
    monkeypatch.setattr(dsa, "topk_limits", lambda _: ((65536, 3), (99_999, 128)))
    served = start(7, sizes=(6, 8))
    served.refresh(Mode.TARGET_VERIFY, [80_000] * 8)
    served.replay()
    assert served.verifier.verified == {"target_verify": 1}
    assert caplog.text.count("left to stock: topk_plan") == 1


@pytest.mark.parametrize("rows", [45, 48])
def test_the_top_k_planners_limits_are_probed(rows, start, monkeypatch):
    limits = tuple((dict(TOPK_LIMITS) | {98304: rows}).items())
    backend = start().backends[Mode.DECODE]
    monkeypatch.setattr(
        backend, "_build_topk_v2_plan", partial(plan_on_cpu, backend, limits=limits)
    )
    assert dsa.topk_limits(backend) == limits


def test_a_kernel_that_does_not_build_stops_the_capture_and_not_a_later_request(start, monkeypatch):
    class Broken:
        def __getitem__(self, grid):
            raise RuntimeError("ptxas fatal")

    monkeypatch.setattr(metadata_build, "_build_kernel", Broken())
    served = start(3, sizes=())
    with pytest.raises(RuntimeError, match="ptxas fatal"):
        capture(served.runner, served.backends, [4])
    assert features()["fused replay metadata"] == "no decode CUDA graph was captured"
    assert not any("draft steps" in name for name in features())


def test_the_verifier_refuses_the_glue_graph(monkeypatch):
    monkeypatch.setattr(
        envs, "SGLANG_ENABLE_METADATA_GLUE_GRAPH", SimpleNamespace(get=lambda: 1), False
    )
    with pytest.raises(RuntimeError, match="SGLANG_ENABLE_METADATA_GLUE_GRAPH"):
        start_watcher(replace(Settings.from_env(), verify_every=1), is_selected=True)


def test_draft_steps_whose_refresh_has_changed_are_neither_ours_nor_audited(start, monkeypatch):
    monkeypatch.setattr(seam, "DECLARED", [])
    monkeypatch.setattr(DraftMetadata, "seams", (seam.reads("sglang.gone", "For a test."),))
    served = start(3, all_taken=False)
    for mode in served.backends:
        served.refresh(mode, [500, 40], 4)
        served.replay()
    assert "has no sglang.gone" in features()["the draft steps' replay metadata"]
    assert served.verifier.verified == {"target_verify": 1, "draft_extend": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("share", [True, False])
def test_a_replay_allocates_nothing_waits_for_nothing_and_compiles_nothing(share, start, compiles):
    served = start(4, sizes=(1, 4, 8), verify=False, share=share, fp8=True)
    batches = [served.batch(mode, [99] * n, n) for mode in served.backends for n in (1, 4, 8)]
    batches[0].seq_lens = batches[0].seq_lens.int()[1:]
    compiles.clear()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for index, batch in enumerate(batches):
            list(served.backends.values())[index // 3].init_forward_metadata_out_graph(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (torch.cuda.memory_stats()["allocation.all.allocated"], compiles) == (allocations, [])


@pytest.mark.gpu
@pytest.mark.parametrize("share", [True, False])
def test_every_steps_schedules_follow_the_lengths(share, start, caplog):
    served = start(5, sizes=(1, 8), share=share, fp8=True)
    schedules = []
    for lengths in ([256], [257], [70_000, 200_000] * 4):
        served.round(lengths)
        schedules.append(
            served.steps(Mode.DECODE)[0].forward_metadata.paged_mqa_schedule_metadata.tolist()
        )
    assert schedules[0] != schedules[1]
    assert served.verifier.verified.total() == 9
    assert "left to stock:" not in caplog.text


@pytest.mark.gpu
def test_the_refresh_can_itself_be_captured_as_the_glue_graph_does(start, captured):
    served = start(3, verify=False)
    batch, backend = (
        served.batch(Mode.TARGET_VERIFY, [5] * 4, 4),
        served.backends[Mode.TARGET_VERIFY],
    )
    graph = captured(lambda: backend.init_forward_metadata_out_graph(batch))
    batch.seq_lens += 3000
    graph.replay()
    assert backend.forward_metadata.cache_seqlens_int32.tolist() == [3009] * 4


@pytest.mark.gpu
def test_blackwells_two_dimensional_lengths_go_to_the_library(start, monkeypatch):
    original = stock.DeepseekSparseAttnBackend._build_paged_mqa_schedule_2d_ctx_lens

    @wraps(original)
    def shaped(self, mode, cache, expanded, size):
        if mode.is_target_verify():
            return cache[:, None].repeat(1, 2)
        return original(self, mode, cache, expanded, size)

    monkeypatch.setattr(
        stock.DeepseekSparseAttnBackend, "_build_paged_mqa_schedule_2d_ctx_lens", shaped
    )
    served = start(1, sizes=(2,))
    served.refresh(Mode.TARGET_VERIFY, [300, 3000])
    served.replay()
    lengths = served.backends[Mode.TARGET_VERIFY].forward_metadata.paged_mqa_ctx_lens_2d
    assert lengths.tolist() == [[302, 302], [3002, 3002]]
    assert served.verifier.verified == {"target_verify": 1}


def test_one_backend_cannot_have_two_layouts_at_one_size(start):
    served = start(3, sizes=(2,))
    with pytest.raises(RuntimeError, match="has a target_verify graph for 2 requests"):
        served.backends[Mode.TARGET_VERIFY].init_forward_metadata_out_graph(
            served.batch(Mode.DECODE, [5, 5], 2), in_capture=True
        )
