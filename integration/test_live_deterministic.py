"""With --enable-deterministic-inference, a request's bits depend on nothing but the request."""

import json

import pytest

from integration.oracle import served_logprobs
from integration.traffic import FAST, PREFILL_GRAPHS, answers, flush, prompt
from nsa_plugin.bench import models, rank
from nsa_plugin.bench.measure import LAUNCHER
from nsa_plugin.serving.dsa import seams
from nsa_plugin.testing.server import BF16_DEFAULT, FP8, Server, eagle

pytestmark = pytest.mark.gpu
FLAG = "--enable-deterministic-inference"
ROOM = "--max-running-requests 33 --cuda-graph-bs-decode 1 8 33"
NO_GRAPHS = "--disable-cuda-graph --chunked-prefill-size 1344"
TRITON_GEMMS = {"SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_DEEPGEMM": "0"}
"""DeepGEMM's would take minutes to compile."""
PROMPTS, REPLY = [prompt(length, length) for length in (300, 3000, 20_000)], 24


def among(server, own, others):
    crowd = [prompt(37 + 211 * index % 900, index) for index in range(others)]
    lengths = [REPLY + 9 - index % 20 for index in range(others)]
    half = others // 2
    flush(server)
    batch = ([*crowd[:half], own, *crowd[half:]], [*lengths[:half], REPLY, *lengths[half:]])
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


def prefill_minus_decode(server, own):
    """Generate, then score the same tokens as a prompt. Training with RL compares these."""
    pairs = among(server, own, 0)
    _, (scored,) = served_logprobs(server, [own + [token for _, token in pairs]], 1)
    decoded = scored.new_tensor([logprob for logprob, _ in pairs])
    return float((scored[-REPLY - 1 : -1] - decoded).abs().max())


@pytest.mark.parametrize(
    ("model", "kv"), [("v32:16", BF16_DEFAULT), ("glm-shared:8", FP8), ("v32", FP8)]
)
def test_the_same_bits_however_a_request_is_served(model, kv, serve):
    flags = f"{FLAG} {kv} {ROOM}"
    probed = TRITON_GEMMS | {"PROBE_STREAMS": "1"}
    first = serve("nsa_plugin", f"{flags} {eagle(3)} {PREFILL_GRAPHS}", model, **probed)
    second = serve("nsa_plugin", f"{flags} {NO_GRAPHS}", model, **TRITON_GEMMS)
    varied, gaps = {}, {}
    for own in PROMPTS:
        plain = {f"{way}, on the plain server": pairs for way, pairs in ways(second, own).items()}
        varied[len(own)] = varying(ways(first, own) | plain)
        gaps[len(own)] = prefill_minus_decode(first, own)
    print(f"{model}: varied {varied}, and prefill differs from decode by {gaps}")
    assert not any(varied.values())
    assert not any(gaps.values())
    state = first.state()
    assert "attention stock" not in state["nsa_plugin"]["batches"]
    # These need graphs and drafts, which only the first server has.
    assert active(first) - active(second) >= {seams.OVERLAP.name, seams.PAIRED_SCORES.name}
    assert state["probe"]["forked"] > state["probe"]["in line"] == 0


def test_a_real_size_rank_with_fp8_weights_and_a_control_without_the_flag(tmp_path):
    config = rank.with_layers(rank.split(models.load_config("v32"), 8), 4)
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = f"--attention-backend nsa_plugin --load-format dummy --skip-tokenizer-init {ROOM}"
    with (
        Server(tmp_path, tmp_path / "on.log", f"{flags} {FLAG}", TRITON_GEMMS, LAUNCHER) as on,
        Server(tmp_path, tmp_path / "off.log", flags, FAST, LAUNCHER) as off,
    ):
        assert varying({f"among {n}": among(off, PROMPTS[1], n) for n in (0, 7)})
        varied = {len(own): varying(ways(on, own)) for own in PROMPTS}
        print(f"varied {varied}, prefill minus decode {prefill_minus_decode(on, PROMPTS[1])}")
        assert not any(varied.values())
