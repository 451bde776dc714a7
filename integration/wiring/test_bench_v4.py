"""Bench's ranks of DeepSeek-V4, against what SGLang makes of the whole model."""

import json
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.runtime_context import get_context, get_parallel

from nsa_plugin.bench import models, rank
from nsa_plugin.bench.families import family_of
from nsa_plugin.bench.loads import Load
from nsa_plugin.bench.padding import pad_heads
from nsa_plugin.bench.plan import Plan

MODELS = [
    name
    for name in ("v4-flash", "v4-pro", "v4.1")
    if Version(version("sglang")) >= Version(family_of(models.BUILT_IN[name]).oldest_sglang)
]


def whole_config(name):
    config, _replaced = models.for_random_weights(models.BUILT_IN[name], None)
    return family_of(config).without_extras(config)


@pytest.mark.parametrize("name", MODELS)
def test_the_flags_resolve_to_stocks_backend_and_the_models_draft(name, resolve, monkeypatch):
    from sglang.srt.arg_groups.overrides import resolved_view

    monkeypatch.setenv("SGLANG_DSV4_FP4_EXPERTS", "0")
    config = rank.with_layers(rank.split(whole_config(name), 8), 6)
    steps = models.default_draft_steps(name, config)
    plan = Plan(config, [Load(1, 8192)], [Load(8, 8192)], 1, steps, False, [], tp=8)
    flags = resolved_view(resolve(plan.flags(), config))
    assert flags.attention_backend == plan.family().backend
    draft = ("DSPARK", 6) if name == "v4.1" else ("EAGLE", 4)
    assert (flags.speculative_algorithm, flags.speculative_num_draft_tokens) == draft


def attention(config, tp, directory):
    """Build stock's attention for a layer with no compressed cache, as the first of `tp` ranks."""
    from sglang.srt.models.deepseek_v4 import MqaAttentionBase

    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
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
