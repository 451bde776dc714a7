"""The fast path in real servers: as close to transformers' float32 model as stock is."""

import base64
import re
from collections import defaultdict

import pytest
import torch

from integration.live.mixed import MIXED_CHUNKS, assert_mixed_batches_are_right
from integration.live.oracle import exact_logprobs, served_logprobs
from integration.live.traffic import (
    PREFILL_GRAPHS,
    VERIFY,
    WARN,
    accepting,
    answers,
    assert_nothing_found,
    prompt,
)
from nsa_plugin.local_server.server import BF16_DEFAULT, FP8, eagle
from nsa_plugin.verify.replays import MAX_REPORTS

pytestmark = pytest.mark.gpu
TOP_K, EARLY, REPLY = 2048, 256, 160
SHORT = [prompt(length, length) for length in (40, 90, 130)]
LONG = [prompt(length, length) for length in (3000, 2300, 2600)]
TOGETHER = [prompt(length, length) for length in (1200, 1300)]
"""A batch for a large prefill graph, in which no request passes top-k."""
TRITON_FP8 = "--fp8-gemm-backend triton --moe-runner-backend triton"
"""DeepGEMM would take minutes to compile the tiny shapes."""
MARGIN = 1.25
"""Each stretch's median is of about 500 tokens or more, so chance moves a ratio by up to 8%."""


def errors(server, checkpoint):
    """Return the median error of log-probabilities, for each stretch of the sequences."""
    batches = (SHORT, LONG[:1], LONG[1:])
    served = [served_logprobs(server, prompts, REPLY) for prompts in batches]
    sequences, actual = (
        [own for batch in part for own in batch] for part in zip(*served, strict=True)
    )
    stretches = defaultdict(list)
    for own, exact in zip(actual, exact_logprobs(checkpoint, sequences, "cuda"), strict=True):
        prefill, decode = (own - exact).abs().split([len(own) - REPLY, REPLY])
        if len(prefill) < TOP_K:
            stretches["decode under top-k"].append(decode)
            continue
        stretches["early prefill"].append(prefill[:EARLY])
        stretches["prefill under top-k"].append(prefill[EARLY:TOP_K])
        stretches["prefill past top-k"].append(prefill[TOP_K:])
        stretches["decode past top-k"].append(decode)
    sequences, actual = served_logprobs(server, TOGETHER, 1)
    for own, exact in zip(actual, exact_logprobs(checkpoint, sequences, "cuda"), strict=True):
        stretches["a batch under top-k"].append((own - exact).abs())
    return {name: round(float(torch.cat(parts).median()), 4) for name, parts in stretches.items()}


def worse_than(stock, ours):
    print(f"median errors of stock: {stock}, and ours: {ours}")
    return {name for name in stock if not ours[name] <= MARGIN * stock[name]}


def after_a_prefix_hit(server, tokens):
    """Return the log-probabilities of given tokens, after a cached prefix and from scratch."""
    whole = LONG[0] + prompt(tokens, "more")
    _, (fresh,) = served_logprobs(server, [whole], 1)
    (reply,) = server.generate([whole], [1], return_logprob=True, logprob_start_len=len(LONG[0]))
    assert reply["meta_info"]["cached_tokens"] > TOP_K
    cached = torch.tensor([entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]])
    return cached, fresh[-1 - len(cached) : -1]


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        pytest.param("v32:16", f"{FP8} {eagle(3)} {PREFILL_GRAPHS}", id="v32-fp8-eagle"),
        pytest.param("v32:16:fp8", f"{BF16_DEFAULT} {TRITON_FP8}", id="v32-fp8-weights"),
        pytest.param(
            "glm-shared:8", f"{BF16_DEFAULT} {eagle(3)} {PREFILL_GRAPHS}", id="glm-index-sharing"
        ),
        pytest.param(
            "glm:8",
            f"{FP8} --chunked-prefill-size 1280 {MIXED_CHUNKS} --cuda-graph-bs-decode 1 2",
            id="glm-fp8-mixed-chunks",
        ),
    ],
)
def test_as_right_as_stock(model, flags, serve, switches, tiny_model):
    env = accepting(2) if "EAGLE" in flags else {}
    stock = serve("dsa", flags, model, **env)
    env |= switches.env if MIXED_CHUNKS in flags else {}
    ours = serve("nsa_plugin", flags, model, **env, **VERIFY, **WARN)
    compiled = len(ours.state()["probe"]["compiles"])
    expected = errors(stock, tiny_model(model))
    assert max(expected.values()) < 0.3, "unrelated log-probabilities would differ by about 1"
    assert not worse_than(expected, errors(ours, tiny_model(model)))
    for tokens in (200, 2200):
        before = ours.state()["nsa_plugin"]["batches"]["attention masked"]
        cached, fresh = after_a_prefix_hit(ours, tokens)
        assert (cached - fresh).abs().median() < 2 * expected["prefill past top-k"]
    if PREFILL_GRAPHS in flags:
        # That last prompt was masked twice: whole, and after its prefix in a graph.
        assert ours.state()["nsa_plugin"]["batches"]["attention masked"] == before + 2
        assert re.search(
            r"new-token: 2[23]\d\d, #cached-token: 29\d\d,.*graph: True", ours.output()
        )
    answers(ours, [LONG[0] + prompt(5, "few")], [4])  # too few new tokens for the masked kernel

    state = ours.state()
    status = state["nsa_plugin"]
    print(status["batches"], status["verified"], status["verified_calls"])
    assert min(status["batches"][f"attention {kernel}"] for kernel in ("masked", "gathered")) > 0
    left = {report["feature"] for report in status["features"] if not report["active"]}
    assert ("the draft's masked prefill attention" in left) == ("EAGLE" in flags)
    assert ("masked attention in prefill graphs" in left) == (PREFILL_GRAPHS not in flags)
    assert ("the indexer's projections in prefill graphs" in left) == (PREFILL_GRAPHS not in flags)
    assert ("prefill graph" in status["verified"]) == (
        model.startswith("v32") and PREFILL_GRAPHS in flags
    )
    ops = {"masked attention", "gathered attention", "top-k"}
    ops |= {"index keys", "index queries"} if model.startswith("v32") else set()
    assert status["verified_calls"].keys() == ops
    assert sum(status["verified"].values()) > 100
    assert [name for name in state["probe"]["compiles"][compiled:] if "nsa_plugin" in name] == []
    assert_nothing_found(ours)
    if MIXED_CHUNKS in flags:
        assert_mixed_batches_are_right(ours, switches, tiny_model(model), chunk=1280)


def test_returned_selections_are_stocks_slots_in_every_layer(serve):
    flags = f"{BF16_DEFAULT} --enable-return-indexer-topk"
    stock = serve("dsa", flags, "glm-shared:8")
    ours = serve("nsa_plugin", flags, "glm-shared:8")
    expected, actual = (returned_selections(server, LONG[2]) for server in (stock, ours))
    assert expected[2, :, :4].tolist() == [[64, 65, 66, -1]] * 4
    assert torch.equal(actual[:TOP_K], expected[:TOP_K])
    assert torch.equal(actual[:, 1], actual[:, 0]), "layer 1 shares layer 0's"
    shared = torch.isin(actual[-1, 0], expected[-1, 0]).sum()
    assert shared > 0.98 * TOP_K, "only scores that tie, or nearly, may differ"


def returned_selections(server, tokens):
    (reply,) = server.generate([tokens], [1], return_indexer_topk=True)
    encoded = bytearray(base64.b64decode(reply["meta_info"]["indexer_topk"]))
    return torch.frombuffer(encoded, dtype=torch.int32).view(-1, 4, TOP_K)


def test_one_wrong_slot_or_mask_bit_fails_and_is_reported(serve, tiny_model, tmp_path):
    stock, right = (
        serve("dsa", BF16_DEFAULT, "v32:16"),
        serve("nsa_plugin", BF16_DEFAULT, "v32:16"),
    )
    env = VERIFY | WARN | {"PROBE_FAULT": "selection"}
    wrong = serve("nsa_plugin", f"{BF16_DEFAULT} --enable-metrics", "v32:16", **env)
    sampling = serve("nsa_plugin", BF16_DEFAULT, "v32:16", **env | {"NSA_PLUGIN_VERIFY": "10"})
    answers(wrong, LONG[:1], [1])
    expected = errors(stock, tiny_model("v32:16"))
    assert not worse_than(expected, errors(right, tiny_model("v32:16")))
    # Short prompts meet only the gathering kernel, and long prefills only the masked one.
    failed = worse_than(expected, errors(wrong, tiny_model("v32:16")))
    assert failed >= {"decode under top-k", "early prefill"}

    log = wrong.output()
    for mode in ("prefill", "decode"):
        assert re.search(
            rf"mode {mode}, .* layer \d attention\[row \d+, column (\d+)\].*head \1,", log
        )
    assert re.search(r"Found on rank 0, device 0, GPU NVIDIA .*, sglang \d", log)
    assert log.count("keeps serving") == len(list(tmp_path.glob("*.safetensors"))) == MAX_REPORTS

    status, metrics = wrong.state()["nsa_plugin"], wrong.request("/metrics")

    def metric(name, label=""):
        (line,) = re.findall(rf"^nsa_plugin:{name}_total{{.*{label}.*", metrics, re.MULTILINE)
        assert 'rank="0"' in line
        return float(line.split()[-1])

    assert metric("replays") == wrong.state()["probe"]["replays"]
    assert metric("checks") > metric("mismatches") == status["mismatches"] > MAX_REPORTS
    assert metric("batches", 'kernel="masked"') == 3
    assert metric("batches", 'kernel="gathered"') >= 3 * (REPLY - 1)

    answers(sampling, SHORT[:1], [REPLY])
    assert re.search(r"mode decode, .* layer \d attention\[row 0", sampling.output())
