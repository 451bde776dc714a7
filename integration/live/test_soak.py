"""A long run under memory pressure, with the verifier on."""

import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from integration.live.traffic import (
    NO_FAST_PATH,
    PREFILL_GRAPHS,
    VERIFY,
    accepting,
    assert_every_replay_verified,
    assert_served_by_plugin,
    prompt,
)
from nsa_plugin.local_server.server import FP8, eagle

pytestmark = pytest.mark.gpu
REPLAYS, LIMIT = 20_000, 4096
REPLAYS_ON_A_SHARED_GPU = 1000
"""Ranks that take turns need milliseconds for each collective."""
EXACT = NO_FAST_PATH | VERIFY
SAMPLED = {"NSA_PLUGIN_VERIFY": "20"}


def wave(server, seed):
    """Send mixed requests that outgrow the KV cache; abort one, and run one into the limit."""
    dice = random.Random(seed)
    lengths = [LIMIT - 200, *(dice.choice([1, 60, 130, 300, 2040]) for _ in range(8))]
    prompts = [prompt(length, f"{seed} {index}") for index, length in enumerate(lengths)]
    with ThreadPoolExecutor(2) as pool:
        victim = pool.submit(server.generate, [prompt(500, seed)], [3000], rid=[f"victim{seed}"])
        replies = dice.sample(range(100, 300) if server.shares_gpu else range(400, 1200), 8)
        rest = pool.submit(server.generate, prompts, [None, *replies])
        time.sleep(0.5)
        server.request("/abort_request", {"rid": f"victim{seed}"})
    facts = [reply["meta_info"] for reply in victim.result() + rest.result()]
    return Counter(
        aborted=sum(fact["finish_reason"]["type"] == "abort" for fact in facts),
        at_limit=sum(f["prompt_tokens"] + f["completion_tokens"] > LIMIT - 16 for f in facts[1:]),
    )


@pytest.mark.parametrize(
    ("model", "env", "ranks"),
    [
        pytest.param("v32", EXACT, 1, id="exact"),
        pytest.param("v32:16", SAMPLED, 1, id="fast"),
        pytest.param("glm-shared:8", SAMPLED, 1, id="fast-glm"),
        pytest.param("v4:16", SAMPLED, 1, id="fast-v4"),
        pytest.param("v32:32", SAMPLED, 2, id="split"),
    ],
)
def test_soak(model, env, ranks, serve, switches):
    is_v4 = model.startswith("v4")  # its window gets a tenth of the cache
    flags = f"{FP8} {eagle(3)} --context-length {LIMIT}"
    flags += (
        " --max-total-tokens 131072 --skip-tokenizer-init" * is_v4 or " --max-total-tokens 6144"
    )
    flags += "" if env is EXACT else f" {PREFILL_GRAPHS}"
    # The scheduler then admits by prompt length alone, so the running requests outgrow the cache.
    overbook = {"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "1"}
    # SGLang 1.0.1 finds room all the same, so retractions are also forced.
    overbook |= {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "199"}
    overbook |= accepting(2) if ranks == 1 else accepting(4) | switches.env
    server = serve("nsa_plugin", f"{flags} --tp-size {ranks}", model, **overbook, **env)
    replays = REPLAYS_ON_A_SHARED_GPU if server.shares_gpu else REPLAYS
    assert_served_by_plugin(server)
    compiled = len(server.state()["probe"]["compiles"])
    events, memory = Counter(), []
    for seed in range(40):
        switches.set("scores masked" if seed % 2 else "scores split")
        events += wave(server, seed)
        probe = server.state()["probe"]
        memory.append(probe["allocated"] / 2**20)
        if probe["replays"] >= replays and seed >= 2:
            break
    events["retractions"] = len(re.findall("#retracted_reqs: [1-9]", server.output()))
    print("Triton compiles after start-up:", probe["compiles"][compiled:])
    print(dict(events), "MiB allocated after each wave:", [round(mib, 1) for mib in memory])
    assert probe["replays"] >= replays
    if env is EXACT:
        assert_every_replay_verified(server, ["draft", "target_verify", "draft_extend"])
    else:
        status = server.state()["nsa_plugin"]
        assert sum(status["verified"].values()) >= replays // 20
        forms = ("union" if is_v4 else "masked", "gathered")
        assert min(status["batches"][f"attention {name}"] for name in forms) > 0
        assert ({"scores split", "attention split"} <= status["batches"].keys()) == (ranks > 1)
    assert min(events[name] for name in ("aborted", "at_limit", "retractions")) > 0
    late = {
        name.rpartition(".")[2] for name in probe["compiles"][compiled:] if "nsa_plugin" in name
    }
    assert late <= {"_compress_kernel"}, (
        "only V4's compressor is compiled on first use, like stock's"
    )
    assert max(memory[1:]) - min(memory[1:]) < 4
