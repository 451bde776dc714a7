"""The prefill graphs that a server's flags give, with the fast path and without."""

import os

import pytest
from sglang.srt.layers.attention.dsv4.indexer import C4Indexer

from nsa_plugin.local_server.server import dp_attention
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.serving.graphs import default
from nsa_plugin.serving.graphs.plan import PLAN
from nsa_plugin.serving.stock import flags, release

OURS = "--attention-backend nsa_plugin"
V4 = "--tp-size 8"


@pytest.fixture
def graphs(resolve_on_h200):
    def graphs(line, arch="v32"):
        found = flags.resolved(resolve_on_h200(line, CONFIGS[arch])).cuda_graph_config.prefill
        return found.backend, found.max_bs, found.bs

    return graphs


@pytest.mark.parametrize(
    ("line", "largest"),
    [
        ("", 8192),
        ("--mem-fraction-static 0.9", 8192),
        ("--chunked-prefill-size 4096", 4096),
        ("--max-total-tokens 6144", 6144),
    ],
)
@pytest.mark.parametrize("arch", ["v32", "glm", "v4"])
def test_the_flag_alone_gives_graphs_for_a_whole_chunk(arch, line, largest, graphs):
    asked = f"--cuda-graph-backend-prefill breakable --cuda-graph-max-bs-prefill {largest}"
    expected = graphs(f"{V4} {line} {asked}", arch)
    assert graphs(f"{OURS} {V4} {line}", arch) == expected
    assert expected[:2] == ("breakable", largest)


@pytest.mark.sglang("0.5.23")
def test_deterministic_inference_gets_them_too(graphs):
    assert graphs(f"{OURS} {V4} --enable-deterministic-inference", "v4")[:2] == ("breakable", 8192)


@pytest.mark.parametrize(
    "line",
    [
        "--cuda-graph-max-bs-prefill 1024",
        "--cuda-graph-bs-prefill 64 512",
        '--cuda-graph-config {"prefill":{"max_bs":512}}',
        "--cuda-graph-backend-prefill disabled",
        f"--tp-size 2 {dp_attention(2)}",
        "--pp-size 2",
    ],
)
def test_the_operators_choices_and_parallel_layouts_keep_stocks_graphs(line, graphs):
    assert graphs(f"{OURS} {line}") == graphs(line)


@pytest.mark.parametrize(
    "line",
    [
        "--debug-tensor-dump-output-folder dumps",
        "--msprobe-dump-config dumps.json",
        "--disable-prefill-cuda-graph",
        '--cuda-graph-config {"prefill":{"backend":"disabled"}}',
        "--chunked-prefill-size -1",
        "--enable-memory-saver",
        "--enable-return-indexer-topk",
        "--dsa-topk-backend torch",
        "--tp-size 2",
        dp_attention(8),
    ],
)
def test_v4_has_none_where_stock_or_a_feature_has_a_reason(line, graphs):
    found = graphs(f"{OURS} {V4} {line}", "v4")
    assert found == graphs(f"{V4} {line}", "v4") and found[0] == "disabled"


def test_v4s_graphs_stop_at_8192_tokens_under_a_larger_chunk(graphs):
    line = f"{V4} --chunked-prefill-size 16384"
    asked = "--cuda-graph-backend-prefill breakable --cuda-graph-max-bs-prefill 8192"
    found = graphs(f"{OURS} {line}", "v4")
    assert found == graphs(f"{line} {asked}", "v4")
    assert (found[0], max(found[2])) == ("breakable", 8192)


def test_v4_keeps_the_operators_sizes(resolve_on_h200):
    plan = PLAN.of(resolve_on_h200(f"{OURS} {V4} --cuda-graph-bs-prefill 64 9000", CONFIGS["v4"]))
    assert plan.sizes_within(0) == [64, 9000]


@pytest.mark.parametrize("arch", ["v32", "v4"])
def test_only_fast_prefill_on_hopper_changes_them(arch, graphs, monkeypatch):
    stock = graphs(V4, arch)
    for switches in ("0", "decode,indexer"):
        os.environ["NSA_PLUGIN_FAST"] = switches
        assert graphs(f"{OURS} {V4}", arch) == stock
    del os.environ["NSA_PLUGIN_FAST"]
    monkeypatch.setattr(default, "is_hopper", lambda device: False)
    assert graphs(f"{OURS} {V4}", arch) == stock


def test_v4_has_none_over_stocks_indexer(graphs, monkeypatch):
    os.environ["NSA_PLUGIN_FAST"] = "prefill"
    assert graphs(f"{OURS} {V4}", "v4")[0] == "disabled"
    del os.environ["NSA_PLUGIN_FAST"]
    monkeypatch.delattr(C4Indexer, "compute_q")
    assert graphs(f"{OURS} {V4}", "v4")[0] == "disabled"


@pytest.mark.sglang("0.5.23")
@pytest.mark.parametrize("line", ["", "--speculative-algorithm DSPARK"])
def test_v41_gets_graphs_on_the_release_where_they_ran(line, graphs):
    kind, largest, _ = graphs(f"{OURS} {V4} {line}", "v4.1")
    assert (kind, largest) == ("disabled" if release.is_before("1.0.1") else "breakable", 8192)
