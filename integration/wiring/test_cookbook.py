"""SGLang's own launch lines for DeepSeek and GLM on Hopper, with our flag added.

The tiny models stand in for the published ones, and have their features.
"""

import os
import re
import shlex

import pytest
from sglang.srt.arg_groups.overrides import resolved_view

from integration.cookbook import hopper_lines, tensor_parallel_lines
from nsa_plugin.bench.launch_line import LaunchLine
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.serving.flags import SELECTED

pytestmark = pytest.mark.sglang("1.0.1")
DSPARK = {name: value for name, value in CONFIGS["v4.1"].items() if name.startswith("dspark")}
DSPARK["dspark_target_layer_ids"] = [1, 2]
TINY = {
    "DeepSeek-V4.1": CONFIGS["v4.1-flash"],
    "DeepSeek-V4-Flash-Vision": CONFIGS["v4-flash"] | DSPARK | {"vision_config": {"depth": 1}},
    "DeepSeek-V4-Flash": CONFIGS["v4-flash"] | DSPARK,
    "DeepSeek-V4-Pro": CONFIGS["v4-pro"] | DSPARK,
    "GLM-5.3-Flash": CONFIGS["glm-flash"],
    "GLM-5": CONFIGS["glm-5.3"],
}
"""The first name that is part of a model's gives its stand-in."""
LINES, TENSOR_PARALLEL = list(hopper_lines()), tensor_parallel_lines()


def test_the_cookbook_was_found():
    assert len(LINES) > len(TENSOR_PARALLEL) == 34


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.name)
def test_a_line_gets_prefill_graphs_and_is_otherwise_as_for_stock(
    line, resolve_on_h200, monkeypatch
):
    config = next(config for name, config in TINY.items() if name in line.model)
    on_a_gpu = "sglang.srt.arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer"
    monkeypatch.setattr(on_a_gpu, lambda: True)
    os.environ.update(line.env)
    flags = f"{line.flags} --random-seed 0"
    stock = resolved_view(resolve_on_h200(flags, config))
    server_args = resolve_on_h200(f"{flags} --attention-backend nsa_plugin", config)
    assert SELECTED.of(server_args)
    ours, fields = resolved_view(server_args), type(server_args).__struct_fields__
    differing = {name for name in fields if getattr(ours, name) != getattr(stock, name)}
    graphs = ours.cuda_graph_config.prefill
    if line in TENSOR_PARALLEL:
        assert (graphs.backend, graphs.bs[-1]) == ("breakable", 8192)
        differing -= {"cuda_graph_config"}
    assert differing == set()


@pytest.mark.parametrize("line", TENSOR_PARALLEL, ids=lambda line: line.name)
def test_bench_takes_a_pasted_line(line):
    words = shlex.split(f"--model-path {line.model} {line.flags} --port 30000")
    read = LaunchLine.read(words, real=False)
    own = r"--(tp|tp-size|ep|ep-size|attention-backend) \S+"
    assert read.flags == shlex.split(re.sub(own, "", line.flags))
    assert read.tp == int(re.search(r"--tp(?:-size)? (\d+)", line.flags)[1])
