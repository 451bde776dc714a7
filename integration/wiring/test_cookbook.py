"""SGLang's own launch lines for DeepSeek and GLM on Hopper, with a tiny model and our flag."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
import sglang
from sglang.srt.arg_groups.overrides import resolved_view

from nsa_plugin.serving.flags import SELECTED
from nsa_plugin.serving.stock import graphs
from nsa_plugin.testing.tiny_architectures import CONFIGS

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


def launch_lines():
    for path in sorted((Path(sglang.__file__).parent / "cli/_commands").glob("*.json")):
        config = next((config for name, config in TINY.items() if name in path.name), None)
        for index, line in enumerate(json.loads(path.read_text()) if config else ()):
            if re.fullmatch(r"h\d+", line["hw"]):
                yield pytest.param(config, line, id=f"{path.stem}-{line['hw']}-{index}")


LINES = list(launch_lines())


def flags_of(line):
    """Return a line's flags, without its model and its address."""
    words = " ".join(shlex.split(line["command"].replace("\\\n", " "))).partition("sglang serve")[2]
    return re.sub(r"--(model-path|host|port) \S+", "", words)


def test_the_cookbook_was_found():
    assert len(LINES) > 30


@pytest.mark.parametrize(("config", "line"), LINES)
def test_a_line_resolves_as_it_does_for_stock(config, line, resolve, monkeypatch):
    monkeypatch.setattr(graphs, "is_hopper", lambda device: True)
    on_a_gpu = "sglang.srt.arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer"
    monkeypatch.setattr(on_a_gpu, lambda: True)
    os.environ.update(line["env"], NSA_PLUGIN_FAST="1")
    stock = resolve(flags_of(line), config)
    ours = resolve(f"{flags_of(line)} --attention-backend nsa_plugin", config)
    assert SELECTED.of(ours)
    for name in COMPARED.split():
        assert getattr(resolved_view(ours), name) == getattr(resolved_view(stock), name), name
