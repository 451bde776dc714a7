"""Bench's ranks of DeepSeek-V4, against what SGLang makes of the whole model."""

from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.runtime_context import get_context, get_parallel

from integration.wiring.served_v4 import kv_pool
from nsa_plugin.bench import caches, models, rank
from nsa_plugin.bench.families import family_of
from nsa_plugin.bench.loads import Load
from nsa_plugin.bench.model_files import write_model
from nsa_plugin.bench.padding import pad_heads
from nsa_plugin.bench.plan import Plan

WHOLE = {
    name: rank.language_model(models.BUILT_IN[name]) for name in ("v4-flash", "v4-pro", "v4.1")
}
MODELS = [
    name
    for name, config in WHOLE.items()
    if Version(version("sglang")) >= Version(family_of(config).oldest_sglang)
]


def whole_config(name):
    config, _replaced = models.for_random_weights(WHOLE[name], None)
    return family_of(config).without_extras(config)


@pytest.mark.parametrize("name", MODELS)
def test_the_flags_resolve_to_stocks_backend_and_the_models_draft(name, resolve):
    from sglang.srt.arg_groups.overrides import resolved_view

    config = rank.with_layers(rank.split(whole_config(name), 8), 6)
    steps = models.default_draft_steps(name, config)
    plan = Plan(config, [Load(1, 8192)], [Load(8, 8192)], 1, steps, False, [], tp=8)
    flags = resolved_view(resolve(plan.flags(), plan.family().as_published(config)))
    assert flags.attention_backend == plan.family().backend
    draft = ("DSPARK", 6) if name == "v4.1" else ("EAGLE", 4)
    assert (flags.speculative_algorithm, flags.speculative_num_draft_tokens) == draft


def attention(config, tp, directory):
    """Build stock's attention for a layer with no compressed cache, as the first of `tp` ranks."""
    from sglang.srt.models.deepseek_v4 import MqaAttentionBase

    directory.mkdir()
    write_model(config, directory)
    hf_config = ModelConfig(str(directory)).hf_config
    sizes = {"tp_size": tp, "attn_tp_size": tp, "moe_tp_size": tp, "tp_rank": 0, "attn_tp_rank": 0}
    group = SimpleNamespace(world_size=tp, rank_in_group=0)
    layout = get_parallel().override(**sizes, tp_group=group, attn_tp_group=group)
    with get_context().override_server_args(), layout, torch.device("meta"):
        return MqaAttentionBase(hf_config, 0, None, "", compress_ratio=0, wo_a_fp8=False)


@pytest.mark.parametrize("name", MODELS)
def test_attention_has_the_weights_and_the_padding_of_a_true_rank(name, tmp_path):
    whole = whole_config(name)
    true = attention(whole, 8, tmp_path / "whole")
    lone = attention(rank.split(whole, 8), 1, tmp_path / "rank")
    assert len(lone._local_attn_sink()) == true.n_local_heads < 64
    assert pad_heads(lone, 8) == len(true._local_attn_sink()) == 64
    if hasattr(true, "_kernel_num_heads"):
        assert lone._kernel_num_heads(4) == true._kernel_num_heads(4) == 64
        assert lone.attn_tp_size == 1  # or its output would await an all-reduce
    else:
        assert lone.attn_tp_size == true.attn_tp_size
    shapes = [
        {key: value.shape for key, value in layer.named_parameters() if key != "attn_sink"}
        for layer in (lone, true)
    ]
    assert shapes[0] == shapes[1] and "wo_a.weight" in shapes[0]


@pytest.mark.sglang("1.0.1")
def test_sglang_builds_engram_and_the_image_processor_from_benchs_files(resolve, tmp_path):
    from sglang.srt.hf_transformers.processor import get_processor
    from sglang.srt.hf_transformers.tokenizer import get_tokenizer
    from sglang.srt.layers.engram import EngramHasher, EngramLayout

    write_model(rank.with_layers(rank.split(whole_config("v4.1"), 8), 10), tmp_path)
    model = ModelConfig(str(tmp_path))
    config, layout = model.hf_config, EngramLayout.from_config(model.hf_config)
    assert model.is_multimodal and config.vision_n_layers == 32
    assert [layout.column_bounds(index)[-1] for index in (0, 1)] == list(layout.num_embeddings)
    tokenizer = get_tokenizer(str(tmp_path), tokenizer_backend="huggingface")
    hasher = EngramHasher(layout, tokenizer, 2, config.engram_compressed_vocab_size)
    assert len(hasher.token_map) == model.vocab_size
    assert get_processor(str(tmp_path)).convert_ids_to_tokens(config.image_token_id)


def test_a_fill_takes_a_drafts_pool_which_has_no_index_keys():
    with get_context().override_server_args():
        pool = kv_pool("cpu")
    (window, *_others) = pool.swa_kv_pool.kv_buffer
    window[2:6].random_(1, 256)
    caches.spread(pool, is_draft=True)
    assert len(window.unique(dim=0)) == len(window)


def test_a_fill_leaves_no_page_of_v4s_pool_empty_and_no_state_undefined():
    with get_context().override_server_args():
        pool = kv_pool("cpu")
    pools = (pool.swa_kv_pool, pool.c4_kv_pool, pool.c128_kv_pool)
    buffers = [buffer for each in pools for buffer in each.kv_buffer]
    buffers += pool.c4_indexer_kv_pool.index_k_with_scale_buffer
    with pytest.raises(RuntimeError, match="pass --real-prefills"):
        caches.spread(pool, is_draft=False)
    for buffer in buffers:
        buffer[2:6].random_(1, 256)
    states = [
        pools[1].kv_score_buffer.kv_score
        for pools in (pool.compress_state_pools, pool.indexer_compress_state_pools)
    ]
    for state in states:
        state[:-1] = torch.nan
    caches.spread(pool, is_draft=False)
    assert all(len(buffer.unique(dim=0)) == len(buffer) for buffer in buffers)
    assert all(state[:-1].isfinite().all() and state[-1].isinf().any() for state in states)
