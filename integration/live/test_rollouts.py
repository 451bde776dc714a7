"""What RL frameworks do to a server between rollouts leaves it with a fresh server's bits."""

import os
from pathlib import Path

import pytest
import torch
from cuda.pathfinder import load_nvidia_dynamic_lib

from integration.live.altered import with_sinks
from integration.live.reproducible import DETERMINISTIC, EARLIER_VARIABLES
from integration.live.traffic import PREFILL_GRAPHS, VERIFY, accepting, answers, prompt
from nsa_plugin.local_server.server import BF16_DEFAULT, FP8, eagle

pytestmark = pytest.mark.gpu
FRAMEWORK = (
    "-c",
    "import sys; from sglang.srt.server_args import prepare_server_args; "
    "from sglang.srt.entrypoints.http_server import launch_server; "
    "launch_server(prepare_server_args(sys.argv[1:]))",
)
"""Like a framework, it builds the arguments and launches without loading plugins."""
PROMPTS, REPLY = [prompt(length, length) for length in (90, 700, 3000)], 24
HOST_CACHE = (
    "--enable-hierarchical-cache --hicache-ratio 4 --max-total-tokens 8192 "
    "--hicache-io-backend direct --hicache-mem-layout layer_first"
)
"""Direct copies need no kernel to be compiled."""


def rollouts(server, prompts=PROMPTS):
    """Three requests replay a graph for more, whose padding reads rows that no request owns."""
    server.flush_cache()
    return answers(server, prompts, [REPLY] * len(prompts))[0]


def update_weights(server, checkpoint):
    assert server.request("/update_weights_from_disk", {"model_path": str(checkpoint)})["success"]


def weights_checksum(server):
    return server.request("/weights_checker", {"action": "checksum"})["per_engine_checksum"]


def memory_saver_variables():
    """Workers preload the memory saver before torch can tell them where CUDA's runtime is."""
    runtime = Path(load_nvidia_dynamic_lib("cudart").abs_path).parent
    path = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(runtime)]))
    return {"LD_LIBRARY_PATH": path, "SGLANG_MEMORY_SAVER_CUDA_GRAPH": "1"}


def differing(results, expected):
    """Return, for each result that is not `expected`, the first step at which each reply parts."""
    return {
        name: [
            next((step for step in range(REPLY) if own[step] != theirs[step]), None)
            for own, theirs in zip(replies, expected, strict=True)
        ]
        for name, replies in results.items()
        if replies != expected
    }


def assert_our_attention(server, form="gathered"):
    batches = server.state()["nsa_plugin"]["batches"]
    print(batches)
    assert batches[f"attention {form}"] > 0


@pytest.mark.parametrize(
    ("model", "flags", "env"),
    [
        pytest.param(
            "v32", f"{DETERMINISTIC} {BF16_DEFAULT}", EARLIER_VARIABLES, id="deterministic"
        ),
        pytest.param(
            "glm-shared:8",
            f"{BF16_DEFAULT} {eagle(3)} {PREFILL_GRAPHS}",
            accepting(2),
            id="fast",
            marks=pytest.mark.sglang("1.0.1"),  # 0.5.17 cannot release prefill graphs
        ),
    ],
)
def test_new_weights_and_released_memory(model, flags, env, serve, tiny_model):
    trained = tiny_model(model, seed=1)
    in_a_job = env | memory_saver_variables() | {"NSA_PLUGIN_SELECT": "1"}
    server = serve("dsa", f"{flags} --enable-memory-saver", model, FRAMEWORK, **in_a_job)
    fresh = serve("nsa_plugin", flags, trained, **env)
    old, expected = rollouts(server), rollouts(fresh)
    assert all(own != theirs for own, theirs in zip(old, expected, strict=True))

    update_weights(server, trained)
    results = {"updated": rollouts(server), "fresh, again": rollouts(fresh)}
    print(f"before the release: {differing(results, expected)}")
    server.flush_cache()
    loaded = weights_checksum(server)
    server.request("/release_memory_occupation", {})
    server.request("/resume_memory_occupation", {"tags": ["weights"]})
    resumed = weights_checksum(server)
    update_weights(server, trained)
    server.request("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})
    results["released and resumed"] = rollouts(server)
    assert not differing(results, expected)
    assert resumed != loaded, "the release must have lost the weights"
    assert_our_attention(server, "parts" if DETERMINISTIC in flags else "gathered")


def test_two_ranks_of_v4_replay_with_new_sinks(serve, tiny_model, tmp_path):
    moved = with_sinks(tiny_model("v4:32"), tmp_path / "moved", lambda _: torch.linspace(-2, 6, 32))
    flags = "--tp-size 2 --max-total-tokens 262144 --skip-tokenizer-init --cuda-graph-bs-decode 8"
    server, fresh = (serve("nsa_plugin", flags, model) for model in ("v4:32", moved))
    prompts = [prompt(length, length) for length in (3, 100, 700)]  # stock's top-k varies by run
    old, expected = rollouts(server, prompts), rollouts(fresh, prompts)
    assert all(own != theirs for own, theirs in zip(old, expected, strict=True))

    update_weights(server, moved)
    replays = server.state()["probe"]["replays"]
    results = {"updated": rollouts(server, prompts), "fresh, again": rollouts(fresh, prompts)}
    assert not differing(results, expected)
    assert server.state()["probe"]["replays"] >= replays + REPLY - 1
    assert_our_attention(server)


def after_a_prefix(server, prefix, more, evict):
    """Return the reply to `prefix + more`, once the prefix is cached on the GPU or on the host."""
    server.flush_cache()
    server.generate([prefix], [1])
    for index in range(4 if evict else 0):
        server.generate([prompt(3000, f"evicting {index}")], [1])
    replies, (facts,) = answers(server, [prefix + more], [REPLY])
    assert facts["cached_tokens_details"]["host" if evict else "device"] >= len(prefix) - 128
    return replies


@pytest.mark.parametrize(
    ("model", "flags", "env"),
    [
        pytest.param("v32", f"{DETERMINISTIC} {FP8}", VERIFY, id="deterministic"),
        pytest.param("v32:16", f"{FP8} {PREFILL_GRAPHS}", {}, id="fast"),
    ],
)
def test_a_prefix_from_the_hierarchical_cache(model, flags, env, serve):
    """The fast path rounds by batch, so there the fresh server has the same prefix on its GPU."""
    server, prefix = serve("nsa_plugin", f"{flags} {HOST_CACHE}", model, **env), PROMPTS[2]
    suffixes = [prompt(length, "more") for length in (5, 2200)]
    if DETERMINISTIC in flags:
        expected = [rollouts(server, [prefix + more])[0] for more in suffixes]
    else:
        expected = [after_a_prefix(server, prefix, more, evict=False)[0] for more in suffixes]
    returned = [after_a_prefix(server, prefix, more, evict=True)[0] for more in suffixes]
    assert not differing({"from the host": returned}, expected)
    status = server.state()["nsa_plugin"]
    if DETERMINISTIC in flags:
        assert status["verified_calls"]["parts attention"] > 0 == status["mismatches"]
    else:
        assert min(status["batches"][f"attention {form}"] for form in ("gathered", "masked")) > 0
