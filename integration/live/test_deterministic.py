"""With --enable-deterministic-inference, a request's bits depend on nothing but the request."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from integration.live.oracle import served_logprobs
from integration.live.reproducible import DETERMINISTIC
from integration.live.traffic import NO_GRAPHS, PREFILL_GRAPHS, VERIFY, answers, prompt
from nsa_plugin.bench import models, rank
from nsa_plugin.bench.measure import LAUNCHER
from nsa_plugin.bench.model_files import write_model
from nsa_plugin.local_server.server import BF16_DEFAULT, FP8, Server, dp_attention, eagle

pytestmark = pytest.mark.gpu
ROOM = "--max-running-requests 33 --cuda-graph-bs-decode 1 8 33"
PROMPTS, REPLY = [prompt(length, length) for length in (300, 3000, 20_000)], 24
ROUNDING = 0.2
"""Unrelated log-probabilities of these random models are about 1 apart."""
EVERY_MODELS_OPS = {"invariant products", "invariant norms", "invariant log-softmax"}
EXPERT_TILES = "experts' tiles that follow the batch"


def among(server, own, others, reply=REPLY):
    crowd = [prompt(37 + 211 * index % 900, index) for index in range(others)]
    lengths = [max(reply + 9 - index % 20, 1) for index in range(others)]
    half = others // 2
    server.flush_cache()
    batch = ([*crowd[:half], own, *crowd[half:]], [*lengths[:half], reply, *lengths[half:]])
    return answers(server, *batch)[0][half]


def ways(server, own):
    """Return the (log-probability, token) pairs of one request, by how it was served."""
    results = {f"among {others}": among(server, own, others) for others in (32, 7, 0)}
    (results["from a cached prefix"],), (facts,) = answers(server, [own], [REPLY])
    assert facts["cached_tokens"] >= len(own) - 128
    return results | {"again": among(server, own, 0)}


def varying(results):
    return [way for way, pairs in results.items() if pairs != results["among 0"]]


def active(server):
    features = server.state()["nsa_plugin"]["features"]
    return {report["feature"] for report in features if report["active"]}


def prefill_minus_decode(server, own, pairs=None):
    """Generate, then score the same tokens as a prompt. Training with RL compares these."""
    pairs = pairs or among(server, own, 0)
    _, (scored,) = served_logprobs(server, [own + [token for _, token in pairs]], 1)
    decoded = scored.new_tensor([logprob for logprob, _ in pairs])
    return float((scored[-len(pairs) - 1 : -1] - decoded).abs().max())


@pytest.mark.parametrize(
    ("model", "kv"), [("v32:16", BF16_DEFAULT), ("glm-shared:8", FP8), ("v32", FP8)]
)
def test_the_same_bits_however_a_request_is_served(model, kv, serve):
    flags = f"{DETERMINISTIC} {kv} {ROOM}"
    first = serve("nsa_plugin", f"{flags} {eagle(3)} {PREFILL_GRAPHS}", model, PROBE_STREAMS="1")
    second = serve("nsa_plugin", f"{flags} {NO_GRAPHS} --chunked-prefill-size 1344", model)
    assert_same_bits(first, second, PROMPTS)
    assert active(first) >= {*EVERY_MODELS_OPS, EXPERT_TILES}
    state = first.state()
    assert "attention stock" not in state["nsa_plugin"]["batches"]
    assert state["nsa_plugin"]["batches"]["scores paged"], "the turns on a cached prefix"
    # These need graphs and drafts, which only the first server has.
    only_there = {"the indexer beside attention's queries", "draft rows scored in pairs"}
    assert active(first) - active(second) >= only_there
    assert state["probe"]["forked"] > state["probe"]["in line"] == 0


@pytest.fixture
def serve_real_size(tmp_path):
    """Return a function that starts some layers of one rank of eight, in the published formats."""
    servers = []
    with contextlib.ExitStack() as stack:

        def start(model, layers, flags, **changes):
            config = rank.language_model(models.load_config(model)) | changes
            if not servers:
                write_model(rank.with_layers(rank.split(config, 8), layers), tmp_path)
            flags += f" --attention-backend nsa_plugin --load-format dummy {ROOM}"
            log = tmp_path / f"{model}-real-size-{len(servers)}.log"
            servers.append(Server(tmp_path, log, f"{flags} --skip-tokenizer-init", {}, LAUNCHER))
            return stack.enter_context(servers[-1])

        yield start


def assert_same_bits(first, second, prompts):
    """Serve each prompt in every way on two servers, and also score the reply as a prompt."""
    varied, gaps = {}, {}
    for own in prompts:
        with ThreadPoolExecutor(2) as pool:
            results, plain = pool.map(ways, (first, second), (own, own))
        results |= {f"{way}, on the plain server": pairs for way, pairs in plain.items()}
        varied[len(own)], pairs = varying(results), results["among 0"]
        gaps[len(own)] = [prefill_minus_decode(server, own, pairs) for server in (first, second)]
        print(f"varied {varied}, and prefill differs from decode by {gaps}", flush=True)
        assert all(-30 < logprob < 0 for logprob, _ in pairs)
    assert not any(varied.values())
    assert not any(map(any, gaps.values()))


def test_a_real_size_rank_with_fp8_weights_and_a_control_without_the_flag(serve_real_size):
    lines = (f"{eagle(3)} {PREFILL_GRAPHS}", f"{NO_GRAPHS} --chunked-prefill-size 1344")
    first, second = (serve_real_size("v32", 4, f"{DETERMINISTIC} {line}") for line in lines)
    control = serve_real_size("v32", 4, NO_GRAPHS)
    assert_same_bits(first, second, PROMPTS)
    assert active(first) >= {*EVERY_MODELS_OPS, EXPERT_TILES}
    assert varying({f"among {n}": among(control, PROMPTS[1], n) for n in (0, 7)})
    ours, usual = (served_logprobs(server, PROMPTS[:1], 1)[1][0] for server in (first, control))
    distance = float((ours - usual).abs().median())
    print(f"the median distance from the control's log-probabilities is {distance}")
    assert distance < ROUNDING


@pytest.mark.parametrize(
    ("ranks", "model"),
    [
        pytest.param("--tp-size 2 --ep-size 2", "v32:32:fp8", id="fp8-experts-dealt-to-2"),
        pytest.param("--tp-size 4", "glm-shared:32", id="4"),
    ],
)
def test_the_same_bits_on_several_ranks_with_the_verifier_split_or_not(
    ranks, model, serve, switches
):
    """Only from three ranks on does the all-reduce have an order that could change."""
    flags = f"{DETERMINISTIC} {BF16_DEFAULT} {ranks} --cuda-graph-bs-decode 1 4"
    server = serve("nsa_plugin", flags, model, **VERIFY, **switches.env)
    own, results = PROMPTS[1], {}
    results["among 0"] = among(server, own, 0, reply=6)
    switches.set("scores")
    results["among 3, split"] = among(server, own, 3, reply=6)
    assert not varying(results)
    assert prefill_minus_decode(server, own, results["among 0"]) == 0
    status = server.state()["nsa_plugin"]
    assert status["batches"]["scores split"] >= 2 and status["verified"]["decode"] >= 10
    assert status["verified_calls"]["other ranks' selection"] > 0
    assert status["mismatches"] == status["broken_checks"] == 0


def test_the_same_bits_under_data_parallel_attention(serve):
    """A rank has all 64 heads, as in RL recipes. A lone request leaves the other rank idle."""
    flags = f"{DETERMINISTIC} {FP8} --tp-size 2 {dp_attention(2)} --cuda-graph-bs-decode 2 4"
    server = serve("nsa_plugin", flags, "glm-shared", **VERIFY)
    results = {f"among {n}": among(server, PROMPTS[1], n, reply=6) for n in (0, 3)}
    assert not varying(results)
    assert prefill_minus_decode(server, PROMPTS[1], results["among 0"]) == 0
    for status in (state["nsa_plugin"] for state in server.states()):
        assert status["verified_calls"]["parts attention"] > 0
        assert status["mismatches"] == status["broken_checks"] == 0
