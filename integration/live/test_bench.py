"""`nsa-plugin bench` with real servers."""

import json
import subprocess
import sys

import pytest

from nsa_plugin.bench.handshake import PADDED
from nsa_plugin.local_server.server import TINY
from nsa_plugin.local_server.tiny_model import write_tiny_model

pytestmark = pytest.mark.gpu


def bench(arguments):
    command = [sys.executable, "-m", "nsa_plugin", "bench", "--json", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    return json.loads(result.stdout)


def test_real_ranks_are_timed_and_the_fast_path_is_near_stock(tmp_path):
    model = write_tiny_model(tmp_path / "model", heads=32)
    (tmp_path / "text").write_text("Squares: " + " ".join(str(i * i) for i in range(4000)))
    loads = f"--prompts {tmp_path}/text --first-token 9000 --rounds 2x3000 --runs 1"
    loads += " --turns 2K+300 --draft-steps 3"
    report = bench(f"--real {model} --tp 2 --preload {loads} -- {TINY}")
    print({column: result["logprob_distance"] for column, result in report["results"].items()})
    assert report["ranks"] == 2
    for result in report["results"].values():
        assert result["first_token_ms"]["9000"]["median"] > 0
        assert result["round_ms"]["2x3000"]["median"] > 0
        assert result["logprob_distance"].keys() == {"9000", "2348", "3000"}
        assert result["turn_ms"].keys() == {"2K+300"} and 1 <= result["acceptance"]["2x3000"] <= 4
    # Unrelated log-probabilities of this model are about 1.1 apart.
    for distances in report["results"]["fast"]["logprob_distance"].values():
        assert 0 < distances["prefill"]["mean"] < 0.3


def test_a_shallow_rank_is_served_timed_and_traced():
    loads = "--layers 4 --first-token 8K 32K --rounds 1x8K 8x3000 --runs 2 --kernels --preload"
    flags = "--max-total-tokens 65536 --mem-fraction-static 0.9 --cuda-graph-bs-prefill 64 2048"
    stock, plugin, fast = bench(f"v32 {loads} --columns stock plugin fast -- {flags}")[
        "results"
    ].values()
    assert fast["collectives"]["32K"]["all_gathers"] > 0 and not stock["collectives"]
    assert fast["modelled_first_token_ms"]["32K"]["split"] > 0
    assert "fused replay metadata" in plugin["active"] and not stock["active"]
    assert plugin["round_ms"].keys() == {"1x8K", "8x3000"}
    for kernels in plugin["kernels"].values():
        assert any("mqa_logits" in kernel["kernel"] for kernel in kernels)
    traced = {kernel["kernel"] for kernels in fast["kernels"].values() for kernel in kernels}
    assert traced >= {"masked_kernel", "sparse_mla_kernel", "topk_kernel", "_index_keys_kernel"}


def test_a_shallow_rank_of_v4_is_padded_and_has_gpu_times(tmp_path):
    """Small chunks mean few prefill graphs, which the fast path turns on by itself."""
    flags = "--chunked-prefill-size 256 --moe-runner-backend marlin"
    loads = f"--tp 4 --layers 4 --first-token 3K --rounds 1x3K --runs 2 --logs {tmp_path} --preload"
    results = bench(f"v4-flash {loads} -- {flags}")["results"]
    assert list(results) == ["stock", "fast"]
    assert {"prefill attention", "prefill graphs"} <= {*results["fast"]["active"]}
    for column, result in results.items():
        assert (tmp_path / f"{column}.log").read_text().count(f"{PADDED} 64") == 2  # and the draft
        assert result["gpu_first_token_ms"]["3K"] > result["gpu_round_ms"]["1x3K"] > 0


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("glm-5.3", "--max-total-tokens 262144 --cuda-graph-bs-prefill 512 1024"),
        ("v4-flash", "--moe-runner-backend marlin"),
    ],
)
def test_turns_and_rounds_run_on_filled_prefixes(model, flags):
    """bench itself fails a turn that misses its prefix."""
    loads = "--layers 4 --turns 32K+512 2x20K+256 --rounds 4x32K --runs 1 --preload"
    results = bench(f"{model} {loads} -- {flags}")["results"]
    assert results["fast"]["turn_in_graph"] == {"32K+512": True, "2x20K+256": True}
    for result in results.values():
        assert result["turn_span_ms"]["32K+512"] >= result["gpu_turn_ms"]["32K+512"] > 0
        assert result["turn_ms"]["32K+512"]["median"] > result["turn_host_ms"]["32K+512"]["median"]
        assert result["gpu_round_ms"]["4x32K"] > 0
