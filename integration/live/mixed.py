"""Batches in which some requests decode while another's prompt is prefilled.

SGLang forms them only while no request asks for log-probabilities. So the greedy tokens are scored
afterwards, by their regret: how much less likely transformers finds them than its own best token.
"""

import torch

from integration.live.oracle import exact_and_best_logprobs
from integration.live.traffic import assert_nothing_found, prefill_batches, prompt

MIXED_CHUNKS = "--enable-mixed-chunk"
DECODING = [prompt(length, f"mixed {length}") for length in (2300, 2100, 500, 200, 30)]
"""Their lengths stay apart, so the length of a batch's row tells whose it is."""
CHUNKS, REPLY = 20, 28
MOST_REGRET = 0.5
"""Rounding turns only near ties, and the regret of an unrelated token is about 3.6."""


def regrets(server, checkpoint, chunk):
    """Return each request's median regret over the tokens that came from mixed batches."""
    server.flush_cache()
    earlier = len(prefill_batches(server))
    others = [prompt(2 * chunk, f"prefilled {index}") for index in range(CHUNKS // 2)]
    replies = server.generate(DECODING + others, [REPLY] * len(DECODING) + [1] * len(others))
    mixed = [batch for batch in prefill_batches(server)[earlier:] if batch.is_mixed]
    rows = [pair for batch in mixed for pair in zip(batch.cached, batch.new, strict=True)]
    places = {cached for cached, new in rows if new == 1}

    wholes = [own + replies[i]["output_ids"][-REPLY:] for i, own in enumerate(DECODING)]
    scores, medians = exact_and_best_logprobs(checkpoint, wholes, "cuda"), []
    for own, (exact, best) in zip(DECODING, scores, strict=True):
        own_places = sorted(places & set(range(len(own), len(exact))))
        assert len(own_places) >= CHUNKS // 2, f"{len(mixed)} mixed batches had the rows {rows}"
        medians.append(round(float((best - exact)[torch.tensor(own_places)].median()), 3))
    graphs = sum(batch.in_graph for batch in mixed)
    print(f"{len(mixed)} mixed batches, {graphs} in graphs, gave tokens with the regrets {medians}")
    return medians


def assert_mixed_batches_are_right(server, switches, checkpoint, chunk):
    """The server mixes chunks of `chunk` tokens, and its verifier only warns."""
    assert max(regrets(server, checkpoint, chunk)) < MOST_REGRET
    assert_nothing_found(server)
    switches.set("row")
    assert max(regrets(server, checkpoint, chunk)) > MOST_REGRET
    switches.set("")
