"""DeepSeek-V4 without the fast path. Our compressor rounds otherwise, so answers are close."""

import statistics

import pytest

from integration.live.traffic import NO_FAST_PATH, VERIFY, accepting, answers, prompt
from nsa_plugin.local_server.server import eagle

pytestmark = pytest.mark.gpu
TOLERANCE = 0.02
"""The mean absolute difference in log-probability."""
PROMPTS = [prompt(n, n) for n in (120, 250, 381, 700, 1020, 1500, 3000)]


def run(server):
    """Generate across group boundaries, in padded batches; then score a prompt, in chunks."""
    generated, _ = answers(server, PROMPTS, [16 + 8 * index for index in range(len(PROMPTS))])
    (scored,) = server.generate([prompt(2600, 1)], [1], return_logprob=True, logprob_start_len=0)
    return generated, [entry[0] for entry in scored["meta_info"]["input_token_logprobs"][1:]]


def distances(actual, expected):
    """Return the mean difference in decode and in prefill, and how many decoded tokens agreed."""
    decode = []
    for ours, theirs in zip(actual[0], expected[0], strict=True):
        for (value, token), (stock_value, stock_token) in zip(ours, theirs, strict=True):
            if token != stock_token:
                break
            decode.append(abs(value - stock_value))
    prefill = [abs(a - b) for a, b in zip(actual[1], expected[1], strict=True)]
    means = statistics.mean(decode), statistics.mean(prefill)
    print(f"mean difference {means[0]:.4f} over {len(decode)} decoded, {means[1]:.4f} in prefill")
    return means, len(decode)


def shares_unlike_stock(server):
    """Return the share of cache bytes that differ from stock's, for each kind of call."""
    tallies = server.state()["probe"]["cache_bytes"]
    print("cache bytes written, and unlike stock's:", tallies)
    assert len(tallies) == 6
    return {kind: unlike / written for kind, (written, unlike) in tallies.items()}


@pytest.mark.parametrize(
    ("flags", "env", "kind"),
    [
        pytest.param("", {}, "decode", id="plain"),
        pytest.param(eagle(3), accepting(2), "target_verify", id="eagle"),
    ],
)
def test_tracks_stock_and_a_wrong_bias_layout_does_not(flags, env, kind, serve):
    flags += " --chunked-prefill-size 2048 --max-total-tokens 262144 --skip-tokenizer-init"
    stock = serve("dsv4", flags, "v4", **env)
    env = env | NO_FAST_PATH
    ours = serve("nsa_plugin", flags, "v4", **env, **VERIFY)
    beside = serve("nsa_plugin", flags, "v4", **env, PROBE_BESIDE_STOCK="1")
    wrong = serve("nsa_plugin", flags, "v4", **env, PROBE_BESIDE_STOCK="1", PROBE_FAULT="bias")
    expected = run(stock)
    (near, agreed), (far, _) = distances(run(ours), expected), distances(run(wrong), expected)
    assert max(near) < TOLERANCE < min(far)
    assert agreed > 100

    # The model amplifies rounding, even between two runs of stock. The caches themselves do not.
    run(beside)
    for call, share in shares_unlike_stock(beside).items():
        # An indexer row has 132 bytes, and 4 of them are a float32 scale.
        assert share < (0.02 if call.endswith("head 128") else 0.001), call
    assert min(s for call, s in shares_unlike_stock(wrong).items() if "ratio 4," in call) > 0.5

    state = ours.state()
    print(state["nsa_plugin"])
    assert state["nsa_plugin"]["backends"]["target"].startswith("Plugin")
    assert any(name.endswith("_compress_kernel") for name in state["probe"]["compiles"])
    # The draft layer has no compressor, so one replay of each EAGLE round's three is checked.
    checked = state["nsa_plugin"]["verified"][kind]
    assert checked * (3 if "EAGLE" in flags else 1) == state["probe"]["replays"] > 20
