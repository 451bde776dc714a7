"""SGLang's own launch lines for MiniMax and Qwen on Hopper, with our flag added.

Flags resolve without weights, so these have the configs of bench's full-size models.
"""

import os
import re
import shlex

import pytest
from sglang.srt.arg_groups.overrides import resolved_view

from integration.cookbook import block_sparse_lines
from nsa_plugin.bench import models
from nsa_plugin.bench.launch_line import LaunchLine
from nsa_plugin.serving.flags import SELECTED

pytestmark = pytest.mark.sglang("1.0.1")
LINES = block_sparse_lines()


def built_in(line):
    return models.known_name(line.model.removesuffix("-FP8"), models.BUILT_IN)


def test_the_cookbook_has_nine_lines_of_these_four_models():
    assert len(LINES) == 9
    names = {"minimax-m3", "minimax-m3.1", "qwen3.8-flash-next", "qwen4"}
    assert set(map(built_in, LINES)) == names


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.name)
def test_a_line_turns_the_plugin_on_and_is_otherwise_as_for_stock(
    line, resolve_on_h200, monkeypatch
):
    from sglang.srt.runtime_context import override_platform

    on_a_gpu = "sglang.srt.arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer"
    monkeypatch.setattr(on_a_gpu, lambda: True)
    os.environ.update(line.env)
    flags, config = f"{line.flags} --random-seed 0", models.BUILT_IN[built_in(line)]
    with override_platform(is_cuda=True, is_sm90=True):
        stocks_args = resolve_on_h200(flags, config)
        server_args = resolve_on_h200(f"{flags} --attention-backend nsa_plugin", config)
    assert SELECTED.of(server_args) and not SELECTED.of(stocks_args)
    stock, ours = resolved_view(stocks_args), resolved_view(server_args)
    fields = type(server_args).__struct_fields__
    assert {name for name in fields if getattr(ours, name) != getattr(stock, name)} == set()


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.name)
def test_bench_takes_a_pasted_line_and_has_its_ranks_by_default(line):
    words = shlex.split(f"--model-path {line.model} {line.flags} --port 30000")
    read = LaunchLine.read(words, real=False)
    assert read.flags == shlex.split(re.sub(r"--(tp|ep) \S+", "", line.flags))
    assert read.tp == models.default_tp(built_in(line))
