"""SGLang's launch lines with our flag added, on two ranks of tiny models.

`tiny_lines` has all else that differs from the lines as they are written.
"""

import base64
import io
import random
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import add

import pytest
import torch
from PIL import Image

from integration.live.conversations import distances, hold_conversations, text
from integration.live.oracle import exact_logprobs, served_logprobs
from integration.live.tiny_lines import on_two_ranks, published_line
from integration.live.traffic import (
    VERIFY,
    answers,
    assert_nothing_found,
    assert_served_by_plugin,
    prefill_batches,
    prompt,
)
from nsa_plugin.local_server.tiny_architectures import IMAGE_TOKEN

pytestmark = [pytest.mark.gpu, pytest.mark.sglang("1.0.1")]
OUR_FLAG = "--attention-backend nsa_plugin"
"""It comes last, since a line may name stock's backend and the later flag wins."""
CLOSE = 0.3
"""Unrelated log-probabilities would differ by about 1."""
MARGIN = 1.3
"""The replies have about 480 tokens, so chance moves a ratio of medians by about 8%."""


def serve_both(serve, kind):
    """Stock is only the yardstick for rounding, so it is spared the draft and prefill graphs."""
    flags, env, tiny = published_line(kind)
    print(flags)
    ours = serve("nsa_plugin", f"{flags} {OUR_FLAG}", tiny, base_flags="", **env, **VERIFY)
    plain = re.sub(r"--speculative-\S+ \S+", "", flags) + " --cuda-graph-backend-prefill disabled"
    stock = serve("dsa" if kind.startswith("glm") else "dsv4", plain, tiny, base_flags="", **env)
    return ours, stock


def converse_with_both(ours, stock):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(hold_conversations, (ours, stock)))


def assert_turns_ran_in_graphs(server, conversations, largest=8192):
    status, batches = server.state()["nsa_plugin"], prefill_batches(server)
    recomputed = sorted(count for own in conversations for count in own.recomputed)
    print(status, *batches, f"of their histories, turns recomputed {recomputed}", sep="\n")
    assert_served_by_plugin(server)
    assert_nothing_found(server)
    # Outside a graph, as in a draft's prefill, stock attends densely to GLM's short requests.
    short = sum(max(map(add, batch.cached, batch.new)) <= 2048 for batch in batches)
    may_be_stocks = short if status["backends"]["target"] == "PluginDsaBackend" else 0
    assert status["batches"]["attention gathered"]
    assert status["batches"].get("attention stock", 0) <= may_be_stocks
    assert recomputed[len(recomputed) * 3 // 4] <= 512, "the cache keeps pages of up to 256 tokens"
    assert all(batch.in_graph for batch in batches if sum(batch.new) <= largest)
    assert any(batch.in_graph and min(batch.cached) and batch.others_decoding for batch in batches)


@pytest.mark.parametrize("kind", ["glm-5.3", "v4-flash", "v4-pro"])
def test_conversations_are_as_near_to_transformers_as_stocks(kind, serve, tiny_model):
    ours, stock = serve_both(serve, kind)
    held = converse_with_both(ours, stock)
    oracle = partial(exact_logprobs, tiny_model(published_line(kind)[2]), device="cuda")
    actual, expected = (distances(conversations, oracle) for conversations in held)
    print(f"the median errors against transformers are {actual}, and stock's {expected}")
    assert_turns_ran_in_graphs(ours, held[0])
    assert {name for name in expected if not actual[name] <= MARGIN * expected[name]} == set()
    assert max(actual.values()) < CLOSE


def picture(seed):
    """Return a PNG of a few large patches of colour, in base64."""
    patches = Image.frombytes("RGB", (2, 2), random.Random(seed).randbytes(12))
    file = io.BytesIO()
    patches.resize((112, 112), Image.Resampling.NEAREST).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def after_pictures(server, seeds):
    """Return the log-probabilities of the same 64 tokens, after prompts with a picture each."""
    server.flush_cache()
    prompts = [[*text(30, f"{i} before"), IMAGE_TOKEN, *text(3, i)] for i in range(len(seeds))]
    wanted = {"return_logprob": True, "token_ids_logprob": list(range(2, 66))}
    pictures = [[picture(seed)] for seed in seeds]
    replies = server.generate(prompts, [1] * len(prompts), image_data=pictures, **wanted)
    entries = [reply["meta_info"]["output_token_ids_logprobs"][0] for reply in replies]
    return torch.tensor([[entry[0] for entry in own] for own in entries])


def test_v41s_conversations_and_pictures_are_near_to_stocks(serve):
    """transformers has no V4.1. So stock scores every conversation again, as one prompt."""
    ours, stock = serve_both(serve, "v4.1")
    held = converse_with_both(ours, stock)

    def by_stock(sequences):
        return served_logprobs(stock, sequences, 1)[1]

    actual, rounding = (distances(conversations, by_stock) for conversations in held)
    print(f"the median distances from stock's prefill are {actual}, and stock's own {rounding}")
    # Under bounded replay, stock's graphs hold the scores of 128 prompt tokens for each place.
    assert_turns_ran_in_graphs(ours, held[0], largest=8 * 128)
    limit = max(0.1, 1.5 * rounding["replies"])
    assert max(actual.values()) < min(limit, CLOSE)

    earlier, seeds = len(prefill_batches(ours)), range(8)
    served, expected = after_pictures(ours, seeds), after_pictures(stock, seeds)
    apart = (served - expected).abs().median()
    from_others = (served - after_pictures(stock, seeds[::-1])).abs().median()
    answers(ours, [text(300, "after the pictures")], [4])
    *with_pictures, without = prefill_batches(ours)[earlier:]
    print(f"after pictures, apart by {apart:.4f}, and by {from_others:.4f} from other pictures")
    print(*with_pictures, without, sep="\n")
    assert with_pictures and all(b.has_image and not b.in_graph for b in with_pictures)
    assert without.in_graph
    assert apart < min(1.5 * limit, CLOSE) and from_others > 2 * apart
    assert_nothing_found(ours)


OTHER_KINDS = {
    "glm-data-parallel": ("GLM-5.3", "--attn-dp-size", "glm-shared"),
    "glm-flash": ("GLM-5.3-Flash", "--speculative-num-steps 5", "glm-flash:16"),
}
PROMPTS, REPLY = [prompt(length, length) for length in (90, 700, 2600, 3000)], 32


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_a_line_of_another_kind_serves(kind, serve, tiny_model):
    """These have bf16 weights, no DeepEP, and the usual flags of a tiny model's server."""
    model, part, tiny = OTHER_KINDS[kind]
    flags, env = on_two_ranks(model, part, dropped=("moe-a2a-backend", "mem-fraction-static"))
    flags += f" --cuda-graph-bs-decode 4 --skip-tokenizer-init {OUR_FLAG}"
    flags += " --max-mamba-cache-size 128" * (kind == "glm-flash")
    server = serve("nsa_plugin", flags, tiny, **env, **VERIFY)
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
    if kind != "glm-flash":
        wholes = [own + [t for _, t in pairs] for own, pairs in zip(PROMPTS, replies, strict=True)]
        exact = [own[-REPLY:] for own in exact_logprobs(tiny_model(tiny), wholes, "cuda")]
        error = float((served - torch.stack(exact)).abs().median())
        print(f"the median error against transformers is {error:.4f}")
        assert error < CLOSE
