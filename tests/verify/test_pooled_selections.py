"""Another rank's selection from pooled keys is judged by its scores, since ties fall by chance."""

import pytest
import torch

from nsa_plugin.verify.attention import compare_pooled_selections
from nsa_plugin.verify.report import Place

SLOTS = torch.arange(100, 107)
SCORES = torch.tensor([2.0, 2, 1, 1, 1, 1, torch.inf])
"""Three groups of two tokens, of which the last two tie, and one token of the open group."""


@pytest.mark.parametrize(
    ("theirs", "differs"),
    [
        pytest.param([102, 103, 100, 101, -1, 106], False, id="another order"),
        pytest.param([100, 101, 104, 105, 106, -1], False, id="the other side of a tie"),
        pytest.param([102, 103, 104, 105, 106, -1], True, id="a worse group"),
        pytest.param([100, 101, 102, 103, -1, -1], True, id="no open group"),
        pytest.param([100, 101, 102, 203, 106, -1], True, id="another request's slot"),
    ],
)
def test_only_order_and_ties_may_differ(theirs, differs):
    selections = torch.tensor([[100, 101, 102, 103, 106, -1]]), torch.tensor([theirs])
    comparison = compare_pooled_selections(Place("prefill", 1), "", [SLOTS], [SCORES], *selections)
    assert bool(comparison.differs) == differs
