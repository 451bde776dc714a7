"""DeepSeek-V4's replay metadata in real servers, with stock's attention and with ours."""

import json
import re
import statistics

import pytest

from integration.live.traffic import (
    NO_FAST_PATH,
    VERIFY,
    accepting,
    answers,
    assert_every_replay_verified,
    prompt,
)
from nsa_plugin.local_server.server import eagle
from tests.processes import python

pytestmark = [pytest.mark.gpu, pytest.mark.sglang("0.5.23")]
FLAGS = "--chunked-prefill-size 2048 --max-total-tokens 262144 --skip-tokenizer-init"
ONLY_METADATA = {"NSA_PLUGIN_FAST": "metadata"}
PROMPTS = [prompt(n, n) for n in (3, 120, 250, 381, 700, 1020, 2300)]
ROUND = {"draft", "target_verify", "draft_extend"}
DSPARK_CONFIG = {
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4, 0],
    "dspark_block_size": 5,
    "dspark_noise_token_id": 4095,
    "dspark_target_layer_ids": [1, 2],
    "dspark_markov_rank": 256,
}


def one_by_one(server):
    """A request alone meets the same kernels in every server. These cross a group and a page."""
    return [answers(server, [tokens], [24])[0][0] for tokens in PROMPTS[:4]]


def differences(actual, expected):
    """Yield those of the log-probabilities, for as long as a request's tokens agree."""
    for ours, theirs in zip(actual, expected, strict=True):
        for (value, token), (other_value, other_token) in zip(ours, theirs, strict=True):
            if token != other_token:
                break
            yield abs(value - other_value)


def together(server):
    """The requests end at different times, so most batches are padded."""
    answers(server, PROMPTS, [16 + 8 * index for index in range(len(PROMPTS))])


def assert_ours_and_verified(server, kinds):
    state = server.state()
    status = state["nsa_plugin"]
    print(status)
    assert status["mismatches"] == status["broken_checks"] == 0
    assert_every_replay_verified(server, kinds)
    assert status["batches"]["metadata fused"] == state["probe"]["replays"]
    assert ("clearing rejected drafts" in status["verified_calls"]) == (kinds == ROUND)


@pytest.mark.parametrize(
    ("flags", "env", "kinds"),
    [
        pytest.param("", {}, {"decode"}, id="plain"),
        pytest.param(eagle(3), accepting(2), ROUND, id="eagle"),
    ],
)
def test_answers_are_unchanged_and_a_wrong_entry_is_named(flags, env, kinds, serve, switches):
    flags = f"{FLAGS} {flags}"
    fault = switches.env | {"PROBE_FAULT": "window", "NSA_PLUGIN_ON_MISMATCH": "warn"}
    without = serve("nsa_plugin", flags, "v4", **env, **NO_FAST_PATH)
    ours = serve("nsa_plugin", flags, "v4", **env, **ONLY_METADATA, **VERIFY, **fault)
    apart = list(differences(one_by_one(ours), one_by_one(without)))
    print(f"{len(apart)} tokens agree, and their log-probabilities to {max(apart):.2g}")
    together(ours)
    assert_ours_and_verified(ours, kinds)

    switches.set("window")
    answers(ours, PROMPTS[1:2], [8])
    report = r"window_slots\[row 0, column 1\] .* 1 entry differs. .* replay (\S+)"
    for mode in {"decode"} | kinds - {"draft"}:
        found = re.search(rf"mode {mode}, batch size 1, draft step \w+: {report}", ours.output())
        assert found, mode
    replayed = python("-m", "nsa_plugin", "replay", found[1], CUDA_VISIBLE_DEVICES="")
    assert "kernel is right" in replayed.stdout, replayed.stderr
    # The compressor's last bits follow scheduling, and the model amplifies them.
    assert len(apart) > 64 and statistics.mean(apart) < 0.01


def test_with_our_attention_every_replay_is_verified(serve):
    ours = serve("nsa_plugin", f"{FLAGS} {eagle(3)}", "v4:16", **accepting(3), **VERIFY)
    together(ours)
    assert_ours_and_verified(ours, ROUND)
    assert "attention stock" not in ours.state()["nsa_plugin"]["batches"]


def test_dsparks_verify_step_is_ours_and_its_draft_is_named(serve):
    flags = f"{FLAGS} --speculative-algorithm DSPARK --load-format dummy"
    flags += f" --json-model-override-args '{json.dumps(DSPARK_CONFIG)}'"
    ours = serve("nsa_plugin", flags, "v4", **ONLY_METADATA, **VERIFY)
    together(ours)
    status = ours.state()["nsa_plugin"]
    print(status)
    assert status["verified"]["target_verify"] == status["batches"]["metadata fused"] > 8
    left = {report["feature"] for report in status["features"] if not report["active"]}
    assert "the draft's fused replay metadata" in left
