"""With --enable-deterministic-inference, a request to DeepSeek-V4 has the same bits every way."""

import pytest

from integration.live.reproducible import DETERMINISTIC, VARIABLES
from integration.live.test_deterministic import ROOM, among, prefill_minus_decode, varying, ways
from integration.live.traffic import NO_GRAPHS, PREFILL_GRAPHS, VERIFY, prompt
from nsa_plugin.local_server.server import eagle

pytestmark = [pytest.mark.gpu, pytest.mark.sglang("0.5.23")]
FLAGS = "--max-total-tokens 524288 --skip-tokenizer-init"
PROMPTS = [prompt(length, length) for length in (300, 2900, 20_000)]


def test_the_same_bits_however_a_request_is_served_and_not_without_the_flag(serve):
    flags = f"{FLAGS} {ROOM}"
    lines = (f"{eagle(3)} {PREFILL_GRAPHS}", f"{NO_GRAPHS} --chunked-prefill-size 1280")
    first, second = (
        serve("nsa_plugin", f"{DETERMINISTIC} {flags} {line}", "v4:16", **VARIABLES)
        for line in lines
    )
    control = serve("nsa_plugin", flags, "v4:16")
    varied, gaps = {}, {}
    for own in PROMPTS:
        plain = {f"{way}, on the plain server": pairs for way, pairs in ways(second, own).items()}
        varied[len(own)] = varying(ways(first, own) | plain)
        gaps[len(own)] = [prefill_minus_decode(server, own) for server in (first, second)]
    print(f"varied {varied}, and prefill differs from decode by {gaps}")
    assert not any(varied.values())
    assert not any(map(any, gaps.values()))
    batches = first.state()["nsa_plugin"]["batches"]
    ours = {"attention gathered", "compressor fused", "metadata fused", "top-k exact"}
    assert batches.keys() == ours | {"scores paged"}
    assert varying({f"among {n}": among(control, PROMPTS[1], n) for n in (0, 7)})


def test_the_same_bits_on_two_ranks_with_the_verifier_split_or_not(serve, switches):
    flags = f"{DETERMINISTIC} {FLAGS} --tp-size 2 --cuda-graph-bs-decode 1 4"
    env = VARIABLES | VERIFY | switches.env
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
