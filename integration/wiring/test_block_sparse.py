"""MiniMax-M3's and Qwen's sparse layers, in each kind of batch, on SGLang's own classes."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from integration.wiring.served_blocks import (
    DRAFTS,
    LAYER,
    REQUESTS,
    MiniMaxLayer,
    QwenLayer,
    assert_close,
    prefix_of,
    worst_error,
)
from nsa_plugin import VerificationError, counters
from nsa_plugin.cli import main
from nsa_plugin.serving.block_sparse import sparse
from nsa_plugin.serving.block_sparse.warm_up import warm_up

pytestmark = pytest.mark.sglang("1.0.1")
DECODE, VERIFY = ForwardMode.DECODE, ForwardMode.TARGET_VERIFY
OURS = {("top-k", "blocks"), ("attention", "block_sparse")}


@pytest.fixture
def minimax(start_blocks):
    """Return a function that gives a layer whose first two requests have cached prefixes."""

    def minimax(scales=(None, None), **options):
        layer = start_blocks(MiniMaxLayer, **options)
        layer.attention.k_scale_float, layer.attention.v_scale_float = scales
        layer.store(1, 638)
        layer.store(2, 511)
        return layer

    return minimax


@pytest.fixture
def qwen(start_blocks):
    """Return a function that gives our layer, and a twin that stock serves."""

    def qwen(**options):
        return start_blocks(QwenLayer, selected=False, **options), start_blocks(
            QwenLayer, **options
        )

    return qwen


TURNS = [(1, 638, 642), (3, 0, 2), (2, 511, 512)]
"""Across a block's end, a new request, and one row as a mixed batch has them."""


@pytest.mark.parametrize(
    "options", [{}, {"fp8": True, "scales": (0.5, 2.0)}], ids=["bf16", "scaled fp8"]
)
def test_minimax_follows_the_models_rule_in_every_mode(options, minimax, watcher):
    layer = minimax(**options)
    for mode, spans in (
        (ForwardMode.MIXED, TURNS),
        (DECODE, [(2, 512, 513), (1, 642, 643)]),  # as many rows as KV heads
        (VERIFY, [(3, 2, 6), (1, 643, 647)]),
    ):
        assert_close(layer.run(spans, mode), layer.expected(spans))
    assert counters.BATCHES.counts == dict.fromkeys(OURS, 3)
    checked = {"block selection": 3, "gathered pages": 3, "attention": 3}
    assert watcher.verifier.verified_calls == checked
    assert layer.runtime.status()["backends"] == {"target": "PluginMiniMaxBackend"}


@pytest.mark.parametrize(("mode", "rows"), [(DECODE, 1), (VERIFY, DRAFTS)])
def test_minimaxs_graph_reads_no_row_of_an_earlier_replay(mode, rows, minimax):
    layer = minimax()
    replay = layer.graph(mode, 2)
    for spans in ([(1, 638, 638 + rows), (2, 511, 511 + rows)], [(2, 400, 400 + rows)]):
        assert_close(replay(spans), layer.expected(spans))


def test_rows_that_pad_a_prefill_give_zeros_in_the_graphs_own_buffer(minimax):
    layer = minimax()
    batch = layer.batch(ForwardMode.EXTEND, [*TURNS, (0, 0, 2)])
    layer.hybrid.init_forward_metadata(layer.batch(ForwardMode.EXTEND, TURNS))
    batch._attn_output = torch.full_like(layer.q[0, :9].flatten(1), torch.nan)
    assert layer.forward_on(layer.hybrid, batch).data_ptr() == batch._attn_output.data_ptr()
    assert_close(batch._attn_output[:7], layer.expected(TURNS))
    assert not batch._attn_output[7:].any()


def test_qwen_equals_stock_in_every_mode(qwen, watcher):
    stock, ours = twins = qwen()
    prefix_of(twins, [124, 60])
    for mode, spans in (
        (ForwardMode.EXTEND, [(1, 124, 130), (3, 0, 5), (2, 60, 63)]),
        (DECODE, [(2, 63, 64), (1, 130, 131)]),
        (VERIFY, [(3, 5, 9), (2, 64, 68)]),
        (DECODE, [(3, 7, 8), (2, 65, 66)]),  # after some drafts were rejected
    ):
        assert_close(ours.run(spans, mode), stock.run(spans, mode))
    assert counters.BATCHES.counts == dict.fromkeys(OURS, 4)
    assert set(watcher.verifier.verified_calls.values()) == {4}


@pytest.mark.parametrize(("mode", "rows"), [(DECODE, 1), (VERIFY, DRAFTS)])
def test_qwens_graph_reaches_the_last_page_of_the_context(mode, rows, qwen):
    stock, ours = twins = qwen()
    prefix_of(twins, [142, 62])
    replay = ours.graph(mode, 2)
    for spans in ([(1, 142, 142 + rows), (2, 62, 62 + rows)], [(2, 63, 63 + rows)]):
        assert_close(replay(spans), stock.run(spans, mode))


def test_with_an_fp8_cache_only_a_batch_with_a_prefix_reads_it(start_blocks):
    exact = start_blocks(QwenLayer, selected=False)
    ours = start_blocks(QwenLayer, fp8=True)
    first, second = [(2, 0, 3), (1, 0, 4)], [(1, 4, 7)]
    assert worst_error(ours.run(first), exact.run(first)) < 0.01
    assert 0.01 < worst_error(ours.run(second), exact.run(second)) < 0.1


def draft_backends(layer, reuses):
    """Return the backends of three draft steps and of the extend step, as EAGLE builds them."""
    from sglang.srt.layers.attention.qwen_sparse_attn_backend import QSAMTPSharedSparseIndices
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    factory = DraftBackendFactory(layer.runner, 1, 4, qsa_profile=object())
    backends = factory.create_decode_backend(), factory.create_draft_extend_backend()
    state = QSAMTPSharedSparseIndices(
        layer_ids=[LAYER],
        num_requests=REQUESTS + 1,
        token_topk=4 * layer.TOP_K + 3,
        tail_width=5,
        device=layer.device,
    )
    for backend in backends if reuses else ():
        backend.set_mtp_shared_sparse_indices(state)
    return backends


def draft_round(layer, reuses, in_graph):
    """Extend by four tokens, of which each request accepts another count, and draft three more."""
    steps, extend = draft_backends(layer, reuses)
    requests = range(1, REQUESTS + 1)
    batch = layer.batch(ForwardMode.DRAFT_EXTEND_V2, [(request, 61, 65) for request in requests])
    batch.spec_info.num_accept_tokens = batch.req_pool_indices
    extend.init_forward_metadata(batch)
    outputs = [layer.forward_on(extend, batch)]

    before = layer.batch(DECODE, [(request, 60 + request, 61 + request) for request in requests])
    if in_graph:
        steps.init_cuda_graph_state(REQUESTS, REQUESTS)
        steps.init_forward_metadata_out_graph(layer.batch(DECODE, [(0, 0, 1)] * REQUESTS), True)
        steps.init_forward_metadata_out_graph(SimpleNamespace(**vars(before), num_padding=0))
        steps.init_forward_metadata_in_graph(before)
    else:
        steps.init_forward_metadata(before)
    for step, backend in enumerate(steps.attn_backends):
        spans = [(request, 61 + request + step, 62 + request + step) for request in requests]
        outputs.append(layer.forward_on(backend, layer.batch(DECODE, spans)))
    return torch.cat(outputs)


@pytest.mark.parametrize(("reuses", "in_graph"), [(True, True), (False, False)])
def test_qwens_drafts_equal_stocks_at_every_count_accepted(reuses, in_graph, start_blocks):
    stock = start_blocks(QwenLayer, selected=False, kv_heads=1)
    ours = start_blocks(QwenLayer, kv_heads=1)
    prefix_of((stock, ours), [61] * REQUESTS)
    actual = draft_round(ours, reuses, in_graph)
    assert set(ours.runtime.backends) == {"target", "draft", "draft_extend"}
    assert ("attention", "stock") not in counters.BATCHES.counts
    ours.runtime.is_selected = False
    counted = counters.BATCHES.counts
    assert_close(actual, draft_round(stock, reuses, False))
    assert counters.BATCHES.counts == counted


def test_a_phase_that_is_switched_off_is_stocks(start_blocks):
    stock = start_blocks(QwenLayer, selected=False)
    ours = start_blocks(QwenLayer, fast=["decode"])
    for cache in ours.caches:
        cache.zero_()
    for mode, spans in ((ForwardMode.EXTEND, [(1, 0, 50)]), (DECODE, [(1, 50, 51)])):
        assert_close(ours.run(spans, mode), stock.run(spans, mode))
    assert counters.BATCHES.counts == dict.fromkeys([*OURS, ("attention", "stock")], 1)


@pytest.fixture(params=["minimax", "qwen"])
def one_row(request):
    """Return a function that decodes one row of a long request, and what it should give."""
    if request.param == "minimax":
        layer, spans = request.getfixturevalue("minimax")(kv_heads=1), [(1, 638, 639)]
        expected = layer.expected(spans)
    else:
        stock, layer = twins = request.getfixturevalue("qwen")(kv_heads=1)
        prefix_of(twins, [130])
        spans = [(1, 130, 131)]
        expected = stock.run(spans, DECODE)
    return SimpleNamespace(run=lambda: layer.run(spans, DECODE), expected=expected)


def with_one_wrong_block(blocks):
    wrong = blocks.clone()
    wrong[0, 0, 0] = min(set(range(99)) - set(blocks[0, 0].tolist()))
    return wrong


def test_one_wrong_block_in_the_selection_fails(one_row, watcher, monkeypatch):
    select = sparse.BlockSparse.select_rows
    monkeypatch.setattr(
        sparse.BlockSparse, "select_rows", lambda *inputs: with_one_wrong_block(select(*inputs))
    )
    with pytest.raises(VerificationError, match="layer 0 selection"):
        one_row.run()
    watcher.verifier.stop_on_mismatch = False
    assert worst_error(one_row.run(), one_row.expected) > 0.05


def test_attention_to_one_wrong_block_fails(one_row, monkeypatch):
    attend = sparse.block_sparse_attention

    def wrongly(q, k, v, blocks, *others, gathered, **options):
        attend(q, k, v, blocks, *others, gathered=gathered, **options)
        attend(q, k, v, with_one_wrong_block(blocks), *others, **options)

    monkeypatch.setattr(sparse, "block_sparse_attention", wrongly)
    with pytest.raises(VerificationError, match="layer 0 attention"):
        one_row.run()


def test_a_wrong_page_fails_and_its_dump_replays(one_row, monkeypatch, capsys):
    attend = sparse.block_sparse_attention
    monkeypatch.setattr(
        sparse,
        "block_sparse_attention",
        lambda *inputs, **options: attend(*inputs[:4], inputs[4].flip(1), *inputs[5:], **options),
    )
    with pytest.raises(VerificationError, match="layer 0 gathered slots") as failure:
        one_row.run()
    assert main(["replay", str(failure.value.dump_path)]) == 1
    printed = capsys.readouterr().out
    assert f"expected {failure.value.expected}," in printed.partition("Reproduced")[2]
    assert "kernel is right" in printed


@pytest.mark.parametrize("kind", [MiniMaxLayer, QwenLayer])
def test_the_warm_up_refuses_a_shape_that_the_ops_do_not_take(kind, start_blocks):
    (model,) = start_blocks(kind, fp8=True).runtime.models.values()
    warm_up(model)
    model.layout = model.layout._replace(heads=3)
    with pytest.raises(ValueError, match="cannot share 3"):
        warm_up(model)
