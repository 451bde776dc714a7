"""DeepSeek-V4 with V4-Pro's top-k of 1,024, on two ranks of 16 heads, and its mixed batches.

Halving the top-k moves a tiny model's log-probabilities hardly more than rounding does. But
rounding is unrelated to that move. So the judge takes the difference between transformers' results
with 1,024 and with 512, and measures how much of it the server's results contain.
"""

import pytest

from integration.live.altered import with_config
from integration.live.mixed import MIXED_CHUNKS, assert_mixed_batches_are_right
from integration.live.oracle import exact_logprobs, served_logprobs
from integration.live.traffic import (
    NO_GRAPHS,
    VERIFY,
    WARN,
    assert_nothing_found,
    prefill_batches,
    prompt,
)

pytestmark = pytest.mark.gpu
CHUNK = 2048
FLAGS = (
    f"--tp-size 2 --chunked-prefill-size {CHUNK} --max-total-tokens 262144 --skip-tokenizer-init "
    f"--cuda-graph-bs-decode 8 {MIXED_CHUNKS}"
)
GRAPH = f"--cuda-graph-backend-prefill breakable --cuda-graph-bs-prefill {CHUNK}"
PROMPTS, REPLY = [prompt(5600, seed) for seed in range(2)], 16
PAST_TOP_K = 4 * 1024
"""From here on a row has more compressed tokens than it may select."""
LEAST_SHARE = 0.6
"""Chance moves a share by about 0.03. Rounding also draws it a little towards one half."""


def share_of_the_difference(served, exact, halved):
    """Return the slope of a fit: 1 for results that follow `exact`, and 0 for `halved`'s."""
    along = across = 0
    for own, right, wrong in zip(served, exact, halved, strict=True):
        # A token that is routed to another expert is an outlier, which must not decide the fit.
        difference = (right - wrong)[PAST_TOP_K:]
        weights = difference.clamp(-0.1, 0.1)
        along += (weights * (own[: len(wrong)] - wrong)[PAST_TOP_K:]).sum()
        across += (weights * difference).sum()
    return round(float(along / across), 3)


def test_all_1024_tokens_are_attended_to_and_mixed_batches_are_right(
    serve, switches, tiny_model, tmp_path
):
    top_512 = tiny_model("v4:32")
    top_1024 = with_config(top_512, tmp_path / "top-1024", index_topk=1024)
    server = serve("nsa_plugin", f"{FLAGS} {GRAPH}", top_1024, **VERIFY, **WARN, **switches.env)
    with serve("nsa_plugin", f"{FLAGS} {NO_GRAPHS}", top_512) as selecting_half:
        sequences, whole = served_logprobs(server, PROMPTS, REPLY)
        _, half = served_logprobs(selecting_half, sequences, 1)
    switches.set("scores")
    _, split = served_logprobs(server, sequences, 1)
    switches.set("")
    exact, halved = (exact_logprobs(model, sequences, "cuda") for model in (top_1024, top_512))
    *right, wrong = (share_of_the_difference(own, exact, halved) for own in (whole, split, half))
    status = server.state()["nsa_plugin"]
    print(f"the shares are {right} whole and split, and {wrong} with a top-k of 512", status)
    assert wrong < LEAST_SHARE < min(right)
    assert {"top-k", "other ranks' selection"} <= status["verified_calls"].keys()
    assert_nothing_found(server)

    assert_mixed_batches_are_right(server, switches, top_1024, CHUNK)
    assert any(batch.is_mixed and batch.in_graph for batch in prefill_batches(server))

    # One slot of 1,024 is beyond any judge of the model's output, but not beyond the verifier.
    before = server.state()["nsa_plugin"]["mismatches"]
    switches.set("late-slot")
    served_logprobs(server, PROMPTS[:1], 1)
    assert server.state()["nsa_plugin"]["mismatches"] > before
