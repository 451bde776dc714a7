"""SGLang's own launch lines for DeepSeek and GLM on Hopper, with a tiny model and our flag."""

import os

import pytest
from sglang.srt.arg_groups.overrides import resolved_view

from integration.cookbook import hopper_lines
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.serving.flags import SELECTED
from nsa_plugin.serving.stock import graphs

pytestmark = pytest.mark.sglang("1.0.1")
DSPARK = {name: value for name, value in CONFIGS["v4.1"].items() if name.startswith("dspark")}
TINY = {
    "DeepSeek-V4.1": CONFIGS["v4.1"],
    "DeepSeek-V4": CONFIGS["v4"] | DSPARK | {"dspark_target_layer_ids": [1, 2]},
    "GLM-5.3-Flash": CONFIGS["glm-flash"],
    "GLM-5": CONFIGS["glm-shared"],
}
"""The first name that is part of a model's gives its stand-in."""
COMPARED = "attention_backend page_size kv_cache_dtype speculative_num_draft_tokens tp_size"
LINES = list(hopper_lines())


def test_the_cookbook_was_found():
    assert len(LINES) > 30


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.name)
def test_a_line_resolves_as_it_does_for_stock(line, resolve, monkeypatch):
    config = next(config for name, config in TINY.items() if name in line.model)
    monkeypatch.setattr(graphs, "is_hopper", lambda device: True)
    on_a_gpu = "sglang.srt.arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer"
    monkeypatch.setattr(on_a_gpu, lambda: True)
    os.environ.update(line.env, NSA_PLUGIN_FAST="1")
    stock = resolve(line.flags, config)
    ours = resolve(f"{line.flags} --attention-backend nsa_plugin", config)
    assert SELECTED.of(ours)
    for name in COMPARED.split():
        assert getattr(resolved_view(ours), name) == getattr(resolved_view(stock), name), name
