"""With --enable-deterministic-inference, a request to V4 or V4.1 has the same bits every way."""

import pytest

from integration.live.conversations import text
from integration.live.oracle import exact_logprobs, served_logprobs
from integration.live.reproducible import DETERMINISTIC
from integration.live.test_cookbook import CLOSE
from integration.live.test_deterministic import (
    EVERY_MODELS_OPS,
    ROOM,
    active,
    among,
    assert_same_bits,
    prefill_minus_decode,
    serve_real_size,  # noqa: F401 (fixture)
    varying,
)
from integration.live.traffic import NO_GRAPHS, PREFILL_GRAPHS, VERIFY, assert_nothing_found, prompt
from nsa_plugin.local_server.server import eagle

pytestmark = [pytest.mark.gpu, pytest.mark.sglang("0.5.23")]
FLAGS = "--max-total-tokens 524288 --skip-tokenizer-init"
PLAIN = f"{NO_GRAPHS} --chunked-prefill-size 1280"
DSPARK = "--speculative-algorithm DSPARK --speculative-dspark-block-size 5"
PROMPTS = [prompt(length, length) for length in (300, 2900, 20_000)]


def test_the_same_bits_however_a_request_is_served_and_not_without_the_flag(serve):
    flags = f"{FLAGS} {ROOM}"
    lines = (f"{eagle(3)} {PREFILL_GRAPHS}", PLAIN)
    first, second = (
        serve("nsa_plugin", f"{DETERMINISTIC} {flags} {line}", "v4:16") for line in lines
    )
    control = serve("nsa_plugin", flags, "v4:16")
    assert_same_bits(first, second, PROMPTS)
    batches = first.state()["nsa_plugin"]["batches"]
    ours = {"attention gathered", "compressor fused", "metadata fused", "top-k exact"}
    assert batches.keys() == ours | {"scores paged"}
    assert varying({f"among {n}": among(control, PROMPTS[1], n) for n in (0, 7)})


@pytest.mark.parametrize(
    ("model", "layers", "drafts"),
    [
        pytest.param("v4-flash", 4, eagle(3), id="v4-flash"),
        pytest.param("v4.1", 5, DSPARK, id="v4.1", marks=pytest.mark.sglang("1.0.1")),
    ],
)
def test_a_real_size_rank_with_fp4_experts(model, layers, drafts, serve_real_size):  # noqa: F811
    """The flags name no runner for the experts. V4.1 is cut down to fit twice on a GPU."""
    cut = {"engram_vocab_size": 8000, "n_routed_experts": 128} if model == "v4.1" else {}
    first, second = (
        serve_real_size(model, layers, f"{DETERMINISTIC} {FLAGS} {line}", **cut)
        for line in (f"{drafts} {PREFILL_GRAPHS}", PLAIN)
    )
    assert_same_bits(first, second, PROMPTS)
    assert active(first) >= {*EVERY_MODELS_OPS, "invariant FP4 experts"}


@pytest.mark.parametrize(
    ("model", "more"),
    [
        pytest.param("v4-flash:16", "--fp8-gemm-backend triton", id="v4-flash"),
        pytest.param("v4.1-flash:16", "--ep-size 2", id="v4.1", marks=pytest.mark.sglang("1.0.1")),
    ],
)
def test_the_published_formats_on_two_ranks(model, more, serve, switches, tiny_model):
    """V4 divides each expert between the ranks, and V4.1 deals whole ones, as their recipes do."""
    flags = f"{DETERMINISTIC} {FLAGS} --tp-size 2 --cuda-graph-bs-decode 4 {more}"
    server, own = serve("nsa_plugin", flags, model, **VERIFY, **switches.env), text(2900, "own")
    results = {"among 0": among(server, own, 0, reply=6)}
    switches.set("scores")
    results["among 3, split"] = among(server, own, 3, reply=6)
    assert not varying(results)
    assert prefill_minus_decode(server, own, results["among 0"]) == 0
    assert_nothing_found(server)
    assert server.state()["nsa_plugin"]["batches"]["scores split"]
    assert "limits NCCL to one channel" in server.output()
    if model.startswith("v4-flash"):  # transformers has no V4.1
        _, (scored,) = served_logprobs(server, [own[:300]], 1)
        (exact,) = exact_logprobs(tiny_model(model), [own[:300]], "cuda")
        error = float((scored[:299] - exact).abs().median())
        print(f"the median error against transformers is {error}")
        assert error < CLOSE


def test_the_same_bits_on_two_ranks_with_the_verifier_split_or_not(serve, switches):
    flags = f"{DETERMINISTIC} {FLAGS} --tp-size 2 --cuda-graph-bs-decode 1 4"
    env = VERIFY | switches.env
    server, own, results = serve("nsa_plugin", flags, "v4:32", **env), PROMPTS[1], {}
    results["among 0"] = among(server, own, 0, reply=6)
    switches.set("scores")
    results["among 3, split"] = among(server, own, 3, reply=6)
    assert not varying(results)
    assert prefill_minus_decode(server, own, results["among 0"]) == 0
    status = server.state()["nsa_plugin"]
    assert status["batches"]["scores split"] >= 2 and status["verified"]["decode"] >= 10
    assert status["verified_calls"]["other ranks' selection"] > 0
    assert status["mismatches"] == status["broken_checks"] == 0
