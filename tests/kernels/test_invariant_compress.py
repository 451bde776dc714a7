"""With `invariant`, a compressed row has the same bits however its tokens arrive."""

from functools import partial

import pytest
import torch

from nsa_plugin import compress_attention, plan_compress
from nsa_plugin.check.cases.compress import random_weights
from nsa_plugin.kernels.compress import kernel, ops


def in_chunks(tokens, weights, ratio, chunk):
    """Return one request's rows in float32, which shows the bits that a cache would round away."""
    state, rows = tokens.new_zeros(256, tokens.shape[1]), []
    for first in range(0, len(tokens), chunk):
        new = tokens[first : first + chunk]
        lengths = torch.tensor([[first + len(new)], [len(new)], [0]], device=tokens.device)
        rows.append(compress_attention(new, state, plan_compress(*lengths, ratio), *weights))
    return torch.cat(rows)


@pytest.mark.gpu
@pytest.mark.parametrize(("ratio", "head"), [(4, 128), (4, 512), (128, 512)])
def test_chunks_and_a_late_team_change_no_bit(ratio, head, arena, monkeypatch):
    tokens = arena.normal(8192, head * (4 if ratio == 4 else 2)).to(arena.device)
    weights = random_weights(arena, ratio, head, len(tokens))

    def ways():
        results = [in_chunks(tokens, weights, ratio, chunk) for chunk in (8192, 333)]
        with monkeypatch.context() as impatient:
            impatient.setattr(kernel, "PATIENCE", 0)
            return [*results, in_chunks(tokens, weights, ratio, 8192)]

    usual = ways()
    monkeypatch.setattr(ops, "launch_compress", partial(kernel.launch_compress, invariant=True))
    first, *others = ways()
    assert all(torch.equal(first, other) for other in others)
    torch.testing.assert_close(first, usual[0], rtol=1e-4, atol=1e-4)
    assert head == 128 or not all(torch.equal(usual[0], other) for other in usual[1:])
