"""One of SGLang's launch lines of each kind, served with the fast path on a tiny model."""

import re

import pytest
import torch

from integration.cookbook import hopper_lines
from integration.live.oracle import exact_logprobs
from integration.live.traffic import FAST, VERIFY, answers, prompt

pytestmark = [pytest.mark.gpu, pytest.mark.sglang("1.0.1")]
KINDS = {
    "v4-eagle": ("DeepSeek-V4-Flash", "--speculative-num-steps 3", "v4:32"),
    "v4.1": ("DeepSeek-V4.1-Flash-1214", "--enable-decoder-swa-bounded-replay", "v4.1:16"),
    "glm-eagle": ("GLM-5.3", "--speculative-num-steps 5", "glm-shared:16"),
    "glm-data-parallel": ("GLM-5.3", "--attn-dp-size", "glm-shared"),
    "glm-flash": ("GLM-5.3-Flash", "--speculative-num-steps 5", "glm-flash:16"),
}
"""A model, a part of its line, and the tiny model that gives each of two ranks as many heads."""
FOR_THE_REAL_MODEL = (
    "moe-runner-backend|flashinfer-mxfp4-moe-precision|moe-a2a-backend|reasoning-parser|"
    "tool-call-parser|mem-fraction-static|max-running-requests|cuda-graph-max-bs-decode"
)
"""These are for quantised experts, a chat format, and a GPU for each rank."""
SMALL = "--cuda-graph-bs-decode 4 --skip-tokenizer-init"
ROOM = {"v4": "--max-total-tokens 262144", "glm-flash": "--max-mamba-cache-size 128"}
PROMPTS, REPLY = [prompt(length, length) for length in (90, 700, 2600, 3000)], 32
IN_TRANSFORMERS = ("v4:", "glm-shared")


def cut_down(kind):
    """Return the flags and variables of a kind's line, for two ranks of a tiny model."""
    model, part, tiny = KINDS[kind]
    line = next(line for line in hopper_lines() if line.model == model and part in line.flags)
    flags = re.sub(rf"--({FOR_THE_REAL_MODEL}) \S+", "", line.flags)
    flags = re.sub(r"(--(tp|tp-size|ep-size|attn-dp-size)) \d+", r"\1 2", flags)
    room = [more for name, more in ROOM.items() if tiny.startswith(name)]
    return " ".join([*flags.split(), SMALL, *room]), line.env


@pytest.mark.parametrize("kind", KINDS)
def test_a_line_serves(kind, serve, tiny_model):
    """Prompts ask for no log-probabilities, under which V4.1 would not bound its replay."""
    (flags, env), tiny = cut_down(kind), KINDS[kind][2]
    flags += " --attention-backend nsa_plugin"  # a line may name stock's, and the later one wins
    server = serve("nsa_plugin", flags, tiny, **env, **FAST, **VERIFY)
    replies, _ = answers(server, PROMPTS, [REPLY] * len(PROMPTS))
    statuses = [state["nsa_plugin"] for state in server.states()]
    print(flags, statuses)
    for status in statuses:
        assert status["backends"]["target"].startswith("Plugin") and status["fast"]
        assert status["mismatches"] == status["broken_checks"] == 0
        assert sum(status["verified"].values()) > 0
        # Under data-parallel attention a rank has all 64 heads, where stock's kernel is faster.
        assert ("attention gathered" in status["batches"]) == ("attn-dp" not in flags)

    served = torch.tensor([[logprob for logprob, _ in pairs] for pairs in replies])
    assert served.isfinite().all()
    if tiny.startswith(IN_TRANSFORMERS):
        wholes = [own + [t for _, t in pairs] for own, pairs in zip(PROMPTS, replies, strict=True)]
        exact = [own[-REPLY:] for own in exact_logprobs(tiny_model(tiny), wholes, "cuda")]
        error = float((served - torch.stack(exact)).abs().median())
        print(f"the median error against transformers is {error:.4f}")
        assert error < 0.3, "unrelated log-probabilities would differ by about 1"
