"""Which prefills of MiniMax-M3 on 8 ranks, and of Qwen on 4, have their selection split."""

import pytest

from nsa_plugin.serving.block_sparse.costs import split_wins
from nsa_plugin.serving.ranks.costs import Ranks
from nsa_plugin.verify.block_selection import Rule

K = 1024


@pytest.mark.parametrize(
    ("rule", "sharers", "ranks"),
    [(Rule(128, 16, last_blocks=1), 2, 8), (Rule(4, 512, is_pooled=True), 4, 4)],
)
def test_only_a_long_chunk_on_a_fast_link_is_split(rule, sharers, ranks):
    def wins(new, total, slowdown=1):
        return split_wins([new], [total], rule, sharers, Ranks(ranks, slowdown))

    assert wins(8 * K, 128 * K)
    assert not wins(8 * K, 128 * K, slowdown=16)
    assert not wins(8 * K, 8 * K)
    assert not wins(512, 128 * K)
