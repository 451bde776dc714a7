"""SGLang's own indexer, with our fused projections in place of its steps."""

import copy
import importlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.layers.attention.dsa import dsa_indexer as stock
from sglang.srt.layers.rotary_embedding import base
from sglang.srt.model_executor import forward_context
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from nsa_plugin.check.arena import expect_close
from nsa_plugin.check.standin import model_runner
from nsa_plugin.reference import indexer as reference
from nsa_plugin.serving.dsa.indexer.fused_indexer import FusedIndexer
from nsa_plugin.serving.dsa.indexer.projections import is_v32s
from nsa_plugin.serving.stock.release import SGLANG
from nsa_plugin.serving.verifier.checks import Checks

TOKENS, HIDDEN, RANK = 150, 256, 128


@pytest.fixture
def pair(arena, monkeypatch):
    """Return stock's indexer, a fused copy of it, their inputs and the cache that they write."""
    device = arena.device
    cache = torch.zeros(4, 8448, dtype=torch.uint8, device=device)
    pool = SimpleNamespace(
        page_size=64, index_page_size=64, get_index_k_with_scale_buffer=lambda layer_id: cache
    )
    monkeypatch.setattr(base, "_is_cuda", True)  # so that RoPE's table is float32 on a CPU too
    for module in (stock, forward_context):
        monkeypatch.setattr(module, "get_token_to_kv_pool", lambda: pool)
    with model_runner(cache.int(), device="cuda"), torch.no_grad():
        with device:
            theirs = stock.Indexer(HIDDEN, 64, 128, 64, 2048, RANK, 4096, 10_000, 0, "ue8m0")
        for name, weight in theirs.named_parameters():
            values = arena.normal(*weight.shape).to(device)
            weight.data = values / 4 + 0.7 if "norm" in name else (values / 16).bfloat16()
        assert is_v32s(theirs)
        fused = copy.copy(theirs)
        fused.__class__ = FusedIndexer
        fused.setup(Checks())
        x, q_lora = (arena.normal(TOKENS, n).bfloat16().to(device) for n in (HIDDEN, RANK))
        slots = (arena.permutation(192)[:TOKENS] + 64).long().to(device)
        batch = SimpleNamespace(
            out_cache_loc=slots, forward_mode=ForwardMode.EXTEND, attn_cp_metadata=None
        )
        positions = torch.arange(TOKENS, device=device) * 27
        yield SimpleNamespace(**locals())


def cached_keys(pair, tokens=TOKENS):
    return torch.mul(*reference.read_index_keys(pair.cache, pair.slots[:tokens]))


def run_fused(pair, **named):
    if pair.device.type == "cpu":  # which has no product of bf16 with a float32 result
        pair.fused._gates = lambda x: pair.fused.weights_proj(x)[0].float()
    inputs = (pair.x, pair.q_lora, pair.positions, pair.batch, 0, None)
    return pair.fused._fused_q_prepare_and_store(*inputs, **named)


def test_only_the_real_tokens_of_a_padded_batch_are_prepared(pair):
    codes, weights = run_fused(pair, num_tokens=9, enable_dual_stream=False)
    indexer, table = pair.theirs, pair.theirs.rotary_emb.cos_sin_cache
    norm = (indexer.k_norm.weight, indexer.k_norm.bias, 1e-6)
    keys = reference.index_keys(indexer.wk(pair.x)[0], *norm, pair.positions, table)
    expect_close("keys", cached_keys(pair, 9), keys[:9], 0.05)
    assert not cached_keys(pair)[9:].any()
    queries = indexer.wq_b(pair.q_lora)[0].view(TOKENS, 64, 128)
    gates = indexer.weights_proj(pair.x)[0].double()[..., None] / (64 * 128) ** 0.5
    expected = reference.rotated(queries, pair.positions, table) * gates
    expect_close("weighted queries", codes.double() * weights, expected[:9], 0.05)


@pytest.mark.gpu
def test_stock_reads_our_keys_and_we_read_stocks(pair, captured):
    home = (
        "attention.dsa.triton_kernel"
        if str(SGLANG) == "0.5.17"
        else "quantization.act_quant_triton"
    )
    act_quant = importlib.import_module(f"sglang.kernels.ops.{home}").act_quant
    indexer, results = pair.theirs, []
    query, key, _ = indexer._get_q_k_bf16(pair.q_lora, pair.x, pair.positions, False, pair.batch)
    codes, scales = act_quant(query, 128, "ue8m0")
    gates = pair.fused._gates(pair.x)[..., None]
    their_queries = (codes, gates * scales / (64 * 128) ** 0.5)
    indexer._store_index_k_cache(pair.batch, 0, key, act_quant=act_quant)
    their_keys, their_bytes = cached_keys(pair), pair.cache.clone()
    graph = captured(lambda: results.append(run_fused(pair)))
    pair.cache.zero_()
    graph.replay()
    our_queries, our_keys = results[-1], cached_keys(pair)

    def scores(queries, keys):
        return ((queries[0].double() @ keys.T).relu() * queries[1]).sum(1)

    expected = scores(their_queries, their_keys)
    expect_close("stock's queries on our keys", scores(their_queries, our_keys), expected, 0.02)
    expect_close("our queries on stock's keys", scores(our_queries, their_keys), expected, 0.02)
    same = (pair.cache == their_bytes)[1:].double().mean()
    print(f"{same:.2%} of the cache's bytes equal stock's")
    assert same > 0.98


@pytest.mark.parametrize(
    ("mode", "changes_stream"), [(ForwardMode.EXTEND, False), (ForwardMode.DECODE, True)]
)
def test_glms_fused_route_keeps_to_one_stream_only_in_prefill(
    mode, changes_stream, start_fast, monkeypatch
):
    kernel = mock.Mock(return_value=(None, None))

    def as_glms(runner):
        indexer = runner.model.attention.indexer
        indexer.use_dsa_indexer_fusion, indexer.alt_stream = True, mock.Mock()
        indexer.wk_weights_proj = lambda x: (x.new_zeros(3, 128 + indexer.n_heads), None)
        indexer._fused_k_weights = lambda x: (x, x)
        indexer._fused_k_prepare_and_store = indexer._fused_q_quant = kernel

    layer = start_fast(fast=["indexer"], edit=as_glms).layer
    for name in ("current_stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(stock, "fused_q_indexer_rope_first_quant", kernel, raising=False)
    x = layer.w_kc.new_zeros(3, 128)
    batch = SimpleNamespace(forward_mode=mode, out_cache_loc=None)
    layer.indexer._fused_q_prepare_and_store(x, x, torch.arange(3), batch, 0, None)
    assert layer.indexer.alt_stream.wait_stream.called == changes_stream
