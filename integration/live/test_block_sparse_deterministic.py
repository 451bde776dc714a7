"""With --enable-deterministic-inference, a request to MiniMax-M3 has the same bits every way."""

import pytest

from integration.live.block_sparse_drafts import DSPARK, EAGLE3, dspark_draft, eagle3_draft
from integration.live.block_sparse_oracle import exact_model
from integration.live.block_sparse_servers import EVERY_COUNT_ACCEPTED
from integration.live.conversations import text
from integration.live.oracle import own_and_best_logprobs, served_logprobs
from integration.live.reproducible import DETERMINISTIC
from integration.live.test_deterministic import (
    EXPERT_TILES,
    PROMPTS,
    ROOM,
    active,
    among,
    assert_same_bits,
    prefill_minus_decode,
    serve_real_size,  # noqa: F401 (fixture)
    varying,
    ways,
)
from integration.live.traffic import NO_GRAPHS, PREFILL_GRAPHS, VERIFY, assert_nothing_found
from nsa_plugin.local_server.server import FP8

pytestmark = [pytest.mark.gpu, pytest.mark.sglang("1.0.1")]
FLAGS = (
    f"{DETERMINISTIC} --skip-tokenizer-init --disable-flashinfer-autotune --context-length 32768"
)
"""They name no dense backend, so SGLang takes FlashAttention 3, which then never attends."""
OUR_KERNELS = {"top-k blocks", "attention block_sparse", "attention invariant dense"}
OUR_OPS = {"deterministic inference", "invariant products", "invariant log-softmax", EXPERT_TILES}


def median_error(server, checkpoint):
    """Against transformers, on a prompt that is long enough to need selection."""
    own = text(3000, "scored")
    _, (scored,) = served_logprobs(server, [own], 1)
    ((exact, _),) = own_and_best_logprobs(exact_model(checkpoint).cuda(), [own])
    error = float((scored[: len(exact)] - exact).abs().median())
    print(f"the median error against transformers is {error}")
    return error


def test_the_same_bits_however_a_request_is_served(serve, tiny_model, tmp_path):
    drafts = f"{EAGLE3} {eagle3_draft(tmp_path / 'draft')}"
    first, second = (
        serve("nsa_plugin", f"{FLAGS} {ROOM} {line}", "minimax-m3")
        for line in (f"{drafts} {PREFILL_GRAPHS}", f"{NO_GRAPHS} --chunked-prefill-size 1408")
    )
    assert_same_bits(first, second, PROMPTS)
    assert active(first) >= OUR_OPS
    assert first.state()["nsa_plugin"]["batches"].keys() == OUR_KERNELS
    assert median_error(second, tiny_model("minimax-m3")) < 0.05


def test_the_same_bits_on_two_ranks_with_fp8_kv_and_the_verifier_split_or_not(
    serve, switches, tiny_model
):
    flags = f"{FLAGS} {FP8} --tp-size 2 --cuda-graph-bs-decode 4"
    env = VERIFY | switches.env | {"PROBE_BLOCK_SPARSE": "1"}
    server, own = serve("nsa_plugin", flags, "minimax-m3:16", **env), PROMPTS[1]
    results = {"among 0": among(server, own, 0, reply=6)}
    switches.set("scores")
    results["among 3, split"] = among(server, own, 3, reply=6)
    assert not varying(results)
    assert prefill_minus_decode(server, own, results["among 0"]) == 0
    assert_nothing_found(server)
    status = server.state()["nsa_plugin"]
    assert status["batches"].keys() == OUR_KERNELS | {"scores split"}
    assert status["verified"]["decode"] >= 10
    assert median_error(server, tiny_model("minimax-m3:16")) < 0.2


def test_accepted_drafts_of_m31_have_the_bits_of_a_prefill(serve, tiny_model, tmp_path):
    """A random draft is otherwise always rejected, and only a round's first row would show."""
    drafts = f"{DSPARK} {dspark_draft(tmp_path / 'dspark', tiny_model('minimax-m3.1'))}"
    server = serve("nsa_plugin", f"{FLAGS} {drafts}", "minimax-m3.1", **EVERY_COUNT_ACCEPTED)
    for others in (0, 7):
        assert prefill_minus_decode(server, PROMPTS[1], among(server, PROMPTS[1], others)) == 0
    (reply,) = server.generate(PROMPTS[:1], [24])
    assert reply["meta_info"]["spec_verify_ct"] < 16


def test_a_real_size_rank(serve_real_size):  # noqa: F811
    """It has three dense layers and two sparse ones, which route to 4 of 128 experts."""
    server = serve_real_size("minimax-m3", 5, f"{FLAGS} --chunked-prefill-size 4096")
    for own in PROMPTS:
        results = ways(server, own)
        assert all(-30 < logprob < 0 for logprob, _ in results["among 0"])
        assert not varying(results)
        assert prefill_minus_decode(server, own, results["among 0"]) == 0
    assert active(server) >= OUR_OPS
