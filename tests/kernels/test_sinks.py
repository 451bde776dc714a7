"""What the conformance cases do not show of gathered and masked attention's sinks."""

import math

import pytest
import torch

from nsa_plugin.check.arena import CheckFailure, expect_close
from nsa_plugin.kernels.registry import OPS
from nsa_plugin.reference import attention
from tests.kernels.calls import CALLS

BOTH = pytest.mark.parametrize("op", ["sparse_mla_attention", "masked_attention"])


@BOTH
def test_a_sink_as_heavy_as_all_tokens_halves_the_result(op, arena):
    """Queries of zero give each of a row's n tokens a weight of 1."""
    kernel, (q, *others), *_ = CALLS[op](arena)
    if op == "sparse_mla_attention":
        others[0], tokens = others[0] * 0, 40
    else:
        tokens = 8  # the first request's rows have that many, and only they are judged
    sinks = torch.full(q.shape[1:2], math.log(tokens), device=q.device)
    whole = getattr(attention, op)(q * 0, *others)
    for attend in (kernel, getattr(attention, op)):
        expect_close("the result", attend(q * 0, *others, sinks=sinks)[:2], whole[:2] / 2, 7e-3)


@BOTH
def test_bad_sinks_are_refused_by_name(op, arena):
    kernel, arguments, *_ = CALLS[op](arena)
    good = torch.zeros(arguments[0].shape[1], device=arena.device)
    for bad in (good[1:], good.bfloat16(), good.repeat(2)[::2], good[None], 0.0):
        with pytest.raises(ValueError, match=r"^sinks must"):
            kernel(*arguments, sinks=bad)


@BOTH
@pytest.mark.parametrize(
    "misread", [lambda sinks: None, lambda sinks: sinks.roll(1), lambda sinks: sinks * math.log(2)]
)
def test_the_cases_notice_misread_sinks(op, misread, device):
    def kernel(*arguments, sinks, **options):
        return getattr(attention, op)(*arguments, sinks=misread(sinks), **options).bfloat16()

    case = next(case for case in OPS[op].cases() if case.name.startswith("sinks"))
    with pytest.raises(CheckFailure, match="the result"):
        case.run(kernel, device)
