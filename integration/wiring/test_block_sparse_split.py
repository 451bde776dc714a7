"""Ranks that would repeat a selection share its rows. Here they take turns in one process."""

import pytest
import torch

from integration.wiring.served_blocks import (
    MiniMaxLayer,
    QwenLayer,
    assert_close,
    prefix_of,
    worst_error,
)
from nsa_plugin import VerificationError, counters
from nsa_plugin.serving.block_sparse.split import SplitBlocks
from nsa_plugin.serving.ranks.imitation import LocalCopies

pytestmark = pytest.mark.sglang("1.0.1")


class Waiting(Exception):
    pass


class Rank(LocalCopies):
    """It leaves its share in `shares`, and gives up if any other's is still missing."""

    def __init__(self, rank, shares):
        super().__init__(len(shares))
        self.rank, self.shares = rank, shares

    def _all_gather(self, whole, share):
        self.shares[self.rank] = share
        if any(each is None for each in self.shares):
            raise Waiting
        torch.cat(self.shares, out=whole)


@pytest.fixture(autouse=True)
def always_split(monkeypatch):
    monkeypatch.setattr(SplitBlocks, "wins", lambda self, batch: True)


def leave_shares(layers, spans):
    for layer in layers:
        with pytest.raises(Waiting):
            layer.run(spans)


def test_each_pair_of_minimaxs_ranks_shares_its_own_selection(start_blocks, watcher):
    shares, spans = [None] * 4, [(1, 636, 642), (2, 510, 513)]
    layers = [
        start_blocks(
            MiniMaxLayer, rank=Rank(n, shares), seed=n // 2, kv_heads=1, sparse_num_index_heads=2
        )
        for n in range(4)
    ]
    for layer in layers:
        layer.store(1, 636)
        layer.store(2, 510)
    leave_shares(layers[:-1], spans)
    for layer in (layers[3], layers[0]):
        assert_close(layer.run(spans), layer.expected(spans))
    assert {share.shape for share in shares} == {(8, MiniMaxLayer.TOP_K)}
    assert watcher.verifier.verified_calls["other ranks' selection"] == 2

    shares[1] = shares[3]  # from the other pair
    with pytest.raises(VerificationError, match="selection of another rank"):
        layers[0].run(spans)
    watcher.verifier.stop_on_mismatch = False
    assert worst_error(layers[0].run(spans), layers[0].expected(spans)) > 0.05


def test_all_of_qwens_ranks_share_one_selection(start_blocks):
    shares, spans = [None] * 2, [(1, 120, 127), (2, 60, 62)]
    layers = []
    for n in range(2):
        stock = start_blocks(QwenLayer, selected=False, rank=Rank(n, shares), kv_heads=1)
        layers.append(start_blocks(QwenLayer, rank=Rank(n, shares), kv_heads=1))
        prefix_of((stock, layers[-1]), [120, 60])
    assert not torch.equal(layers[0].slots, layers[1].slots)
    leave_shares(layers[:1], spans)
    assert_close(layers[1].run(spans), stock.run(spans))
    assert counters.BATCHES.counts["scores", "split"] == 1


def test_ranks_with_index_heads_of_their_own_do_not_split(start_blocks):
    layer = start_blocks(MiniMaxLayer, rank=LocalCopies(2), kv_heads=1, sparse_num_index_heads=2)
    assert SplitBlocks.name not in [report.feature for report in layer.runtime.reports()]


def test_bench_imitates_one_rank_with_its_share_of_the_rows(start_blocks):
    """Rank 0's own rows are true, and the others are made up."""
    group, spans = LocalCopies(2), [(1, 632, 640)]
    layer = start_blocks(MiniMaxLayer, rank=group, kv_heads=1, verify=False)
    layer.store(1, 632)
    mixed = layer.run(spans)
    assert_close(mixed[:4], layer.expected(spans)[:4])
    assert mixed.isfinite().all() and group.report()["all_gather_bytes"] == 8 * layer.TOP_K * 4
