"""The fast backend without a server: one real attention layer of SGLang's, and its KV pool."""

import contextlib
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt import utils
from sglang.srt.layers.rotary_embedding import base as rotary_embedding
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mla
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from sglang.srt.runtime_context import get_parallel

from nsa_plugin import Mode, counters
from nsa_plugin.reference import attention, select
from nsa_plugin.serving import model, runtime
from nsa_plugin.serving.dsa import costs
from nsa_plugin.serving.dsa.costs import Attention
from nsa_plugin.serving.selection import paged
from nsa_plugin.settings import FAST_SWITCHES

TOP_K, SCALE, HIDDEN, INDEX_HEADS = 64, 192**-0.5, 128, 32


def attention_layer(runner, arena):
    """Return DeepSeek-V3.2's layer, narrow but with full-size heads, and with random weights."""
    config, heads = runner.model_config.hf_config, runner.model_config.num_attention_heads
    vars(config).update(index_n_heads=INDEX_HEADS, index_head_dim=128, rms_norm_eps=1e-6)
    vars(config).update(num_hidden_layers=1, model_type="deepseek_v32", hidden_size=HIDDEN)
    with arena.device, get_parallel().override(tp_size=1, tp_rank=0, attn_tp_rank=0):
        layer = DeepseekV2AttentionMLA(
            config, HIDDEN, heads, 128, 64, 128, 128, 512, reduce_results=False, layer_id=0
        )
    for name, weight in layer.named_parameters():
        if "norm" not in name:
            weight.data = (
                (arena.normal(*weight.shape) / weight.shape[1] ** 0.5).to(weight).bfloat16()
            )
        elif "indexer" not in name:
            weight.data = weight.data.bfloat16()
    by_head = layer.kv_b_proj.weight.data.unflatten(0, (-1, 256))
    layer.w_kc, layer.w_vc = by_head[:, :128], by_head[:, 128:].contiguous().mT
    layer.current_attention_backend = "dsa"
    return layer


def filled_pool(runner, arena):
    """Return SGLang's KV pool. Its `keys` are the one layer's rows, and torch stores them."""
    fp8 = runner.token_to_kv_pool.dsa_kv_cache_store_fp8
    pool = DSATokenToKVPool(
        size=int(runner.req_to_token_pool.req_to_token.max()) // 64 * 64,
        page_size=64,
        kv_lora_rank=512,
        dtype=runner.kv_cache_dtype,
        qk_rope_head_dim=64,
        layer_num=1,
        device=str(arena.device),
        index_head_dim=128,
        enable_memory_saver=False,
        kv_cache_dim=runner.token_to_kv_pool.kv_cache_dim,
    )
    pool.keys = pool.get_key_buffer(0)[:, 0].view(torch.uint8 if fp8 else torch.bfloat16)

    def store(_, slots, latent, k_rope):
        parts = latent.flatten(1), k_rope.flatten(1)
        rows = attention.as_fp8_rows(*parts).view(torch.uint8) if fp8 else torch.cat(parts, 1)
        pool.keys[slots] = rows

    values = arena.normal(1021, 576).bfloat16().to(arena.device)  # a prime, to repeat them
    store(None, slice(1021), *values.split(512, 1))
    pool.keys[:] = pool.keys[torch.arange(len(pool.keys)) % 1021]
    pool._write_mla_kv_buffer = store
    return pool


@pytest.fixture
def start_fast(start, monkeypatch, arena):
    """Return a function like `start`, whose result has the `layer`. `edit` may change that."""
    monkeypatch.setattr(model, "is_hopper", lambda device: True)
    monkeypatch.setattr(utils, "get_device_sm", lambda: 90)
    monkeypatch.setattr(rotary_embedding, "_is_cuda", True)  # for a float32 table on a CPU too
    monkeypatch.setattr(counters.BATCHES, "_events", {})

    def with_a_layer(edit, runner):
        runner.model.add_module("attention", attention_layer(runner, arena))
        runner.token_to_kv_pool = filled_pool(runner, arena)
        if edit:
            edit(runner)

    def start_fast(steps=0, edit=None, **flags):
        flags = {"fast": FAST_SWITCHES, "heads": 16, "index_topk": TOP_K, "width": 2600} | flags
        served = start(steps, edit=partial(with_a_layer, edit), device="cuda", **flags)
        served.layer = served.runner.model.attention
        return served

    with torch.no_grad():
        yield start_fast


@pytest.fixture
def route(monkeypatch):
    """Return a function that overrules the costs, which would not let such small batches choose."""
    monkeypatch.setenv("SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD", "0")

    def route(form, split_scores=False, few_rows=False):
        def fastest(batch, shape, ranks, others):
            return next((each for each in others if each.value == form), Attention.GATHERED)

        monkeypatch.setattr(costs, "fastest_attention", fastest)
        monkeypatch.setattr(costs, "MAX_HOST_BOUND_ROWS", 0)
        monkeypatch.setattr(costs, "splitting_scores_wins", lambda *_: split_scores)
        monkeypatch.setattr(paged, "MAX_GROUPS", 128 if few_rows else 0)

    return route


def features():
    return {report["feature"]: report["reason"] for report in runtime.current.status()["features"]}


def counted():
    """Return the status's counts of batches, by stage and kernel."""
    return runtime.current.status()["batches"]


def prefill_batch(served, new, total, padding=0):
    def on_device(values):
        return torch.tensor(values, device=served.pool.device)

    prefix = [whole - own for own, whole in zip(new, total, strict=True)]
    requests = enumerate(zip(prefix, total, strict=True), 1)
    slots = torch.cat([served.pool[row, first:end] for row, (first, end) in requests])
    batch = vars(served.batch(Mode.DECODE, total, None)) | {
        "forward_mode": ForwardMode.EXTEND,
        "seq_lens": on_device(total),
        "req_pool_indices": on_device(range(1, len(new) + 1)),
        "seq_lens_cpu": torch.tensor(total),
        "seq_lens_sum": sum(total),
        "extend_seq_lens": on_device(new).int(),
        "extend_seq_lens_cpu": new,
        "extend_prefix_lens": on_device(prefix).int(),
        "extend_prefix_lens_cpu": prefix,
        "extend_num_tokens": sum(new),
        "input_ids": range(sum(new)),
        "out_cache_loc": torch.nn.functional.pad(slots.long(), (0, padding)),
        "out_cache_loc_is_physical": True,
        "get_max_chunk_capacity": lambda: 2**17,
    }
    unset = ("global_num_tokens_cpu", "dp_padding_mode")
    return SimpleNamespace(**batch, **dict.fromkeys(unset))


@contextlib.contextmanager
def prefilling(served, new, total, padding=0):
    """Yield the target's backend and a batch, as the model's forward pass meets them."""
    backend, batch = served.backends[Mode.DECODE], prefill_batch(served, new, total, padding)
    backend.init_forward_metadata(batch)
    with forward_context(ForwardContext(backend)):
        yield backend, batch


def select_in_prefill(backend, batch, arena):
    """Return the selection as the indexer would get it, and the positions that it should name."""
    metadata = backend.get_indexer_metadata(0, batch)
    starts, _ = metadata.get_indexer_kvcache_range()
    scores = arena.normal(len(starts), batch.seq_lens_sum).to(arena.device)
    picked = metadata.topk_transform(scores, TOP_K, ks=starts)
    return picked, select.select_topk(scores, metadata.get_seqlens_expanded(), TOP_K, starts=starts)


def prepare(layer, batch, hidden, positions=None):
    """Run the layer up to attention, as the decoder layer has it do."""
    if positions is None:
        positions = torch.arange(len(hidden), device=hidden.device)
    latents = layer.fused_qkv_a_proj_with_mqa(hidden)[0]
    context = SimpleNamespace(fetch_qkv_latent=lambda: latents)
    with mock.patch.object(forward_mla, "get_attn_tp_context", lambda: context):
        return layer.forward_absorb_prepare(positions, hidden, batch, None)
