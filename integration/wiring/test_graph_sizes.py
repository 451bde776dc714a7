"""The prefill graphs that a server would capture, with and without the fast path."""

import os
import pickle

import pytest

from nsa_plugin.local_server.server import dp_attention
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.serving import log
from nsa_plugin.serving.stock import flags as compat
from nsa_plugin.serving.stock import graphs as graph_sizes


@pytest.fixture
def sizes(resolve, monkeypatch):
    """Return a function from flags to the graphs that a worker sees, with an H200's defaults."""
    monkeypatch.setattr(graph_sizes, "is_hopper", lambda device: True)
    monkeypatch.setattr("sglang.srt.utils.is_cuda", lambda: True)
    log.warn_once.cache_clear()

    def sizes(backend, flags="", fast="1", arch="v32"):
        os.environ["NSA_PLUGIN_FAST"] = fast
        flags = f"--attention-backend {backend} --chunked-prefill-size 8192 {flags}"
        sent = pickle.loads(pickle.dumps(resolve(flags, CONFIGS[arch])))
        graphs = compat.resolved(sent).cuda_graph_config.prefill
        return graphs.backend, graphs.max_bs, graphs.bs

    return sizes


@pytest.mark.parametrize(
    ("flags", "largest"),
    [("", 8192), ("--chunked-prefill-size 4096", 4096), ("--max-total-tokens 6144", 6144)],
)
@pytest.mark.parametrize("arch", ["v32", "glm"])
def test_the_fast_path_gets_graphs_for_a_whole_chunk(arch, flags, largest, sizes, caplog):
    asked = sizes("dsa", f"{flags} --cuda-graph-max-bs-prefill {largest}", arch=arch)
    assert sizes("nsa_plugin", flags, arch=arch) == asked
    assert asked[0] == "breakable"
    is_added = sizes("dsa", flags, arch=arch) != asked
    assert (f"adds prefill graphs of up to {largest:,} tokens" in caplog.text) == is_added


@pytest.mark.parametrize(
    "flags",
    [
        "--cuda-graph-max-bs-prefill 1024",
        "--cuda-graph-bs-prefill 64 512",
        '--cuda-graph-config {"prefill":{"max_bs":512}}',
        "--cuda-graph-backend-prefill disabled",
        "--mem-fraction-static 0.9",
        f"--tp-size 2 {dp_attention(2)}",
        "--pp-size 2",
    ],
)
def test_the_operators_choices_and_parallel_layouts_keep_stocks_graphs(flags, sizes):
    assert sizes("nsa_plugin", flags) == sizes("dsa", flags)


def test_only_fast_prefill_on_hopper_changes_them(sizes, monkeypatch):
    stock = sizes("dsa")
    assert sizes("nsa_plugin", fast="0") == sizes("nsa_plugin", fast="decode,indexer") == stock
    assert sizes("nsa_plugin", arch="v4") == sizes("dsv4", arch="v4")
    monkeypatch.setattr(graph_sizes, "is_hopper", lambda device: False)
    assert sizes("nsa_plugin") == stock
