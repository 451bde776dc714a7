"""The graphs that we add take their memory from the KV pool, through SGLang's own sizing."""

import logging
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from sglang.srt.mem_cache import kv_cache_configurator as stock
from sglang.srt.model_executor.runner import prefill_cuda_graph_runner as runner
from sglang.srt.runtime_context import get_context, get_exec

from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.serving.graphs.default import withdraw_unused_graphs
from nsa_plugin.serving.stock import flags

GIB, TOKEN_BYTES = 2**30, 4096
V4_PRO = CONFIGS["v4"] | {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "compress_ratios": [128, *[128, 4] * 30, 0],
}
LINE = "--attention-backend nsa_plugin --tp-size 8"


@pytest.fixture
def size_pool(resolve_on_h200, monkeypatch):
    """Return a function that gives a worker's KV bytes and graphs, if so many GiB are left."""
    monkeypatch.setattr(
        stock, "get_parallel", MagicMock(return_value=MagicMock(launch_world_size=1)), False
    )
    monkeypatch.setattr(stock, "get_world_group", lambda: MagicMock(world_size=1), False)
    monkeypatch.setattr(
        stock.KVCacheConfigurator,
        "config_from_budget",
        lambda self, budget_bytes: SimpleNamespace(
            max_total_num_tokens=budget_bytes // TOKEN_BYTES
        ),
    )

    def size_pool(gib, line=LINE, then=lambda server_args: None):
        server_args = resolve_on_h200(line, V4_PRO)
        monkeypatch.setattr(stock, "get_available_gpu_memory", lambda *_, **__: gib)
        configurator = MagicMock(
            server_args=server_args, is_draft_worker=False, mambaish_config=None
        )
        configurator.model_config.is_multimodal = False
        configurator._dflash_draft_kv_ring_bytes.return_value = 0
        config = flags.resolved(server_args).cuda_graph_config
        with get_context().override_server_args(cuda_graph_config=config, mem_fraction_static=1.0):
            pool = stock.KVCacheConfigurator._profile_available_bytes(configurator, 140)
            then(server_args)
            graphs = get_exec().graph.cuda_graph_config.prefill
        return pool, graphs.bs if graphs.backend == "breakable" else []

    return size_pool


def test_stocks_pool_is_whole(size_pool):
    assert size_pool(20, "--tp-size 8") == (20 * GIB, [])


def test_the_log_says_what_the_graphs_cost_in_tokens(size_pool, caplog):
    with caplog.at_level(logging.INFO, "nsa_plugin"):
        pool, sizes = size_pool(100)
    assert sizes[-1] == 8192 and 90 * GIB < pool < 98 * GIB
    whole = 100 * GIB // TOKEN_BYTES
    assert (
        f"costs the KV pool {whole - pool // TOKEN_BYTES:,} of its {whole:,} tokens" in caplog.text
    )


def test_a_small_pool_gives_a_tenth_at_most_and_the_largest_graphs_go_first(size_pool):
    largest = []
    for gib in (40, 15, 6, 2):
        pool, sizes = size_pool(gib)
        assert 0.9 * gib * GIB <= pool < gib * GIB
        for length in range(sizes[0], sizes[-1] + 1):
            padded = min(size for size in sizes if size >= length)
            assert padded <= length * runner._MAX_PREFILL_CUDA_GRAPH_PADDING_FACTOR
        assert sizes[0] == 4
        largest.append(sizes[-1])
    assert largest == sorted(set(largest), reverse=True) and largest[1] >= 1024


def test_a_pool_with_no_room_keeps_all_of_it(size_pool):
    assert size_pool(0.125) == (GIB // 8, [])


def test_the_operators_sizes_are_refused_if_they_leave_no_pool(size_pool):
    with pytest.raises(ValueError, match="would leave no memory for the KV cache"):
        size_pool(1, f"{LINE} --cuda-graph-max-bs-prefill 8192")


def test_graphs_go_off_again_if_the_loaded_model_does_not_get_our_backend(size_pool):
    assert size_pool(100, then=lambda args: withdraw_unused_graphs(args, None))[1] == []
