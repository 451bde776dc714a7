"""GLM-5.3-Flash's sparse layer without a server: SGLang's layer, indexer, pool and hybrid backend.

Torch stands in for the two CUDA kernels of the selection, DeepGEMM's scores and the pooled top-k.
"""

import contextlib
import importlib
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt import utils
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mha
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from sglang.srt.runtime_context import get_parallel

from integration.wiring.scoring import OnADevice, scores
from integration.wiring.served_fast import HIDDEN, INDEX_HEADS, TOP_K, prefill_batch
from nsa_plugin import Mode, counters
from nsa_plugin.check.cases.metadata import shuffled_pool
from nsa_plugin.serving import model
from nsa_plugin.settings import FAST_SWITCHES

LAYER, POOL, PAGE, WIDTH, SCALE = 3, 4, 256, 768, 256**-0.5
COLUMNS = TOP_K + POOL - 1


def sparse_layer(runner, arena):
    config, heads = runner.model_config.hf_config, runner.model_config.num_attention_heads
    vars(config).update(architectures=["Glm5NextForConditionalGeneration"], model_type="glm5_next")
    vars(config).update(index_n_heads=INDEX_HEADS, index_head_dim=128, rms_norm_eps=1e-6)
    vars(config).update(index_kpool_compress=True, index_kpool_always_select_tail=True)
    vars(config).update(index_kpool=POOL, num_hidden_layers=LAYER + 1, hidden_size=HIDDEN)
    vars(runner.model_config).update(qk_nope_head_dim=256, qk_rope_head_dim=0, v_head_dim=256)
    sizes = (HIDDEN, heads, 256, 0, 256, 128, 512)
    with arena.device, get_parallel().override(tp_size=1, tp_rank=0, attn_tp_rank=0):
        layer = DeepseekV2AttentionMLA(
            config, *sizes, reduce_results=False, layer_id=LAYER, skip_rope=True
        )
    for name, weight in layer.named_parameters():
        if "indexer" not in name:
            random = arena.normal(*weight.shape) / weight.shape[-1] ** 0.5
            weight.data = (weight if "norm" in name else random.to(weight)).bfloat16()
    by_head = layer.kv_b_proj.weight.data.unflatten(0, (-1, 512))
    layer.w_kc, layer.w_vc = by_head[:, :256], by_head[:, 256:].contiguous().mT
    layer.current_attention_backend = "dsa"
    return layer


def hybrid_pool(runner, arena):
    """Its `keys` are the layer's rows, and its `index_keys` have small integers, by group."""
    pool = HybridLinearKVPool(
        size=int(runner.req_to_token_pool.req_to_token.max()) // PAGE * PAGE,
        dtype=runner.kv_cache_dtype,
        page_size=PAGE,
        head_num=1,
        head_dim=512,
        full_attention_layer_ids=[LAYER],
        device=str(arena.device),
        mamba_pool=None,
        use_mla=True,
        kv_lora_rank=512,
        qk_rope_head_dim=0,
        use_dsa=True,
        index_head_dim=128,
        kv_cache_dim=512 if runner.kv_cache_dtype == torch.bfloat16 else 528,
        index_kpool=POOL,
        index_kpool_compress=True,
        max_running_requests=runner.max_running_requests,
    )
    pool.keys = pool.get_key_buffer(LAYER)[:, 0]
    pool.keys[:] = arena.normal(*pool.keys.shape).to(pool.keys)

    def store(_, slots, latent, k_rope):
        pool.keys[slots] = latent.flatten(1)

    pool.full_kv_pool._write_mla_kv_buffer = store
    pool.index_keys = small_codes(arena, len(pool.keys) // POOL, 128)
    return pool


def small_codes(arena, *shape):
    return arena.normal(*shape).round().clamp(-2, 2).to(arena.device, torch.float8_e4m3fn)


def gather_index_keys(pool, buf, page_indices, seq_len, k_out, scale_out):
    pages = pool.index_keys.view(torch.uint8).view(-1, PAGE // POOL, 128)
    k_out[:seq_len] = pages[page_indices.long()].flatten(0, 1)[:seq_len]


def selected_positions(group_scores, length):
    """The open group comes last, after any filler."""
    groups = group_scores[: length // POOL].sort(descending=True, stable=True).indices
    tokens = (groups[: TOP_K // POOL, None] * POOL + torch.arange(POOL).to(groups)).flatten()
    positions = groups.new_full((COLUMNS,), -1)
    positions[: len(tokens)] = tokens
    positions[TOP_K : TOP_K + length % POOL] = torch.arange(length - length % POOL, length)
    return positions


def pooled_topk(*, logits, seq_lens, row_starts, page_table, topk_offsets, out_rows, **call):
    result = seq_lens.new_full((out_rows or len(logits), COLUMNS), -1)
    assert torch.equal(call["group_lengths"], seq_lens // POOL)
    for row, length in enumerate(seq_lens.tolist()):
        positions = selected_positions(logits[row, row_starts[row] :], length)
        if page_table is None:
            named = positions + topk_offsets[row]
        else:
            named = page_table[call["page_table_row_index"][row], positions]
        result[row] = named.where(positions >= 0, -1)
    return result


def expand_lengths(new, total, rows, most_new):
    """Stock's kernel for this refuses a CPU's tensors."""
    return (total[:, None] + torch.arange(1 - most_new, 1)).flatten().int()


@pytest.fixture
def start_flash(start, monkeypatch, arena):
    """Return a function like `start`, whose result has the `layer` and the `hybrid` backend."""
    package = "sglang.srt.layers.attention.dsa"  # SGLang 0.5.17 has none of these modules
    indexer, kernels = (
        importlib.import_module(f"{package}.{name}")
        for name in ("dsa_indexer_kpool", "kpool_fp8_index")
    )

    def fp8_mqa_logits(queries, keys, weights, starts, ends, clean_logits):
        return scores(queries.as_subclass(torch.Tensor), keys[0], weights)

    library = SimpleNamespace(fp8_mqa_logits=fp8_mqa_logits, get_num_sms=lambda: 132)
    monkeypatch.setattr(indexer, "deep_gemm", library, raising=False)
    monkeypatch.setattr(kernels, "topk_from_pooled_history_logits", pooled_topk)
    monkeypatch.setattr(kernels, "gather_index_k_scale_prefix_into", gather_index_keys)
    monkeypatch.setattr(model, "is_hopper", lambda device: True)
    monkeypatch.setattr(utils, "get_device_sm", lambda: 90)
    monkeypatch.setattr(forward_mha, "_is_cuda", True)  # so that it uses the cache's methods
    monkeypatch.setattr(counters.BATCHES, "_events", {})
    if arena.device.type == "cpu":
        tensor = torch.tensor
        monkeypatch.setattr(torch, "tensor", lambda *a, pin_memory=False, **k: tensor(*a, **k))
        monkeypatch.setattr(dsa_backend, "seqlens_expand_triton", expand_lengths)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    def as_flash(edit, runner):
        runner.page_size = PAGE
        runner.req_to_token_pool.req_to_token = shuffled_pool(arena, 9, WIDTH, PAGE)
        runner.model.add_module("attention", sparse_layer(runner, arena))
        runner.token_to_kv_pool = hybrid_pool(runner, arena)
        if edit:
            edit(runner)

    def start_flash(steps=0, edit=None, **flags):
        defaults = {"fast": FAST_SWITCHES, "heads": 2, "index_topk": TOP_K, "sizes": ()}
        flags = defaults | {"width": WIDTH, "all_taken": steps < 2} | flags
        served = start(steps, edit=partial(as_flash, edit), device="cuda", **flags)
        served.layer = served.runner.model.attention
        served.target = served.backends[Mode.TARGET_VERIFY if steps else Mode.DECODE]
        served.hybrid = HybridLinearAttnBackend(served.target, mock.MagicMock(), [LAYER])
        return served

    with torch.no_grad():
        yield start_flash


@contextlib.contextmanager
def prefilling_flash(served, new, total, padding=0):
    """Yield a batch, as the model's forward pass meets it."""
    batch = prefill_batch(served, new, total, padding)
    batch.req_pool_indices_cpu = batch.req_pool_indices.cpu()
    with forward_context(ForwardContext(served.hybrid)):
        served.hybrid.init_forward_metadata(batch)
        yield batch


def select_pooled(served, batch, arena, padding=0):
    """Return the indexer's selection for random queries, and the positions that it should name."""
    rows = batch.extend_num_tokens + padding
    queries = small_codes(arena, rows, INDEX_HEADS, 128)
    weights = arena.normal(rows, INDEX_HEADS, 1).round().to(arena.device)
    metadata = served.hybrid.get_indexer_metadata(LAYER, batch)
    select = served.layer.indexer._get_topk_ragged_kpool_plan
    picked = select(batch, LAYER, queries.as_subclass(OnADevice), weights, metadata)

    positions, index_keys = [], served.runner.token_to_kv_pool.index_keys
    lengths = zip(batch.extend_seq_lens_cpu, batch.seq_lens_cpu.tolist(), strict=True)
    for request, (new, total) in enumerate(lengths, 1):
        keys = index_keys.float()[served.pool[request, :total:POOL] // POOL]
        own = slice(len(positions), len(positions) + new)
        by_group = scores(queries[own], keys, weights[own, :, 0])
        positions += map(selected_positions, by_group, range(total - new + 1, total + 1))
    return picked, torch.stack(positions)


def slots_of(served, new, positions):
    requests = torch.arange(1, len(new) + 1).repeat_interleave(torch.tensor(new))
    return served.pool[requests[:, None], positions].where(positions >= 0, -1)
