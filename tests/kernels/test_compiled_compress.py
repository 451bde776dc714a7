"""The compressor under Inductor, with padded and exact plans, and sizes that change."""

import pytest
import torch

from nsa_plugin import compress_attention, plan_compress
from nsa_plugin.check.arena import expect_close
from nsa_plugin.check.cases.compress import random_weights
from nsa_plugin.reference.compress import compress_sequence


@pytest.mark.gpu
@pytest.mark.parametrize("padded", [True, False])
def test_a_step_at_ratio_128_compiles(padded, arena):
    def step(tokens, state, lengths, *weights):
        bound = len(tokens) if padded else None
        plan = plan_compress(lengths, lengths, lengths * 0, 128, num_tokens=bound)
        return compress_attention(tokens, state, plan, *weights)

    torch.compiler.reset()
    compiled, weights = torch.compile(step, fullgraph=padded), random_weights(arena, 128, 512, 300)
    for count in (130, 260, 9):
        tokens, lengths = arena.input("x", arena.normal(count, 1024)), arena.input("n", [count])
        rows = compiled(tokens, tokens.new_zeros(128, 1024), lengths, *weights)
        expect_close("rows", rows[: count // 128], compress_sequence(tokens, *weights), 1e-4)
        assert not rows[count // 128 :].any()
