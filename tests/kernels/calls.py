"""One small call of each public op that returns tensors, with its reference's result."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import nsa_plugin
from nsa_plugin.check.arena import expect_close, expect_equal
from nsa_plugin.check.cases.block_selection import BATCHES, POOLED_BATCHES
from nsa_plugin.check.cases.block_sparse_attention import QWEN
from nsa_plugin.check.cases.block_sparse_attention import Batch as BlockSparse
from nsa_plugin.check.cases.compress import random_weights
from nsa_plugin.check.cases.fp4_scores import Requests
from nsa_plugin.check.cases.masked import Prefill, Request
from nsa_plugin.check.cases.select import SELECTIONS
from nsa_plugin.check.cases.sparse_mla import Gather
from nsa_plugin.check.cases.window import Batch
from nsa_plugin.reference import (
    attention,
    block_selection,
    block_sparse_attention,
    compress,
    fp4_scores,
    select,
    window,
)


class Call(NamedTuple):
    op: Callable
    arguments: tuple
    expected: object
    takes_out: bool = True

    def judge(self, result):
        for actual, expected in zip(as_tuple(result), as_tuple(self.expected), strict=True):
            if expected.is_floating_point():
                expect_close("the result", actual, expected, 7e-3)
            else:
                expect_equal("the result", actual, expected)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def _with_twin(name, twin, *arguments):
    return Call(getattr(nsa_plugin, name), arguments, twin(*arguments))


def _softmax(name, *results):
    def make(arena):
        x = arena.input("x", arena.normal(3, 300))
        expected = tuple(getattr(torch, result)(x.double(), 1) for result in results)
        return Call(getattr(nsa_plugin, name), (x,), expected, takes_out=False)

    return make


def _compress(arena):
    weights, tokens = random_weights(arena, 4, 128, 20), arena.input("tokens", arena.normal(9, 512))
    state, lengths = torch.zeros_like(tokens), arena.input("lengths", [9])
    plan = nsa_plugin.plan_compress(lengths, lengths, lengths * 0)
    expected = compress.compress_sequence(tokens, *weights)
    return Call(nsa_plugin.compress_attention, (tokens, state, plan, *weights), expected)


def _slots(arena):
    table = arena.input("table", arena.permutation(12).view(3, 4))
    tokens = arena.input("tokens", arena.permutation(300)[:60].view(3, 20) - 5)
    return _with_twin("gather_kv_slots", select.gather_kv_slots, table, tokens)


def _topk(arena):
    scores, lengths = arena.input("scores", arena.normal(3, 200)), [200, 5, 90]
    return _with_twin(
        "select_topk", select.select_topk, scores, arena.input("n", lengths, torch.int32), 16
    )


def _fp4_scores(arena):
    """Each row sees its whole table, so that every score is specified."""
    inputs = Requests([[2**30] * 2] * 2).inputs(arena)
    return _with_twin("fp4_index_scores", fp4_scores.fp4_index_scores, *inputs)


def _block_sparse(arena):
    named = BlockSparse(QWEN._replace(selected=5), [(2, 70)]).arguments(arena)
    names = ("q", "k_cache", "v_cache", "blocks", "page_table", "cu_rows", "seq_lens", "scale")

    def op(*arguments, out=None):
        return nsa_plugin.block_sparse_attention(*arguments, block_size=4, page_size=64, out=out)

    expected = block_sparse_attention.block_sparse_attention(**named)
    return Call(op, tuple(named[name] for name in names), expected)


def _selection(batch):
    def make(arena):
        named = batch.inputs(arena)
        expected = getattr(block_selection, batch.op)(**named)
        tensors = tuple(named.pop(name) for name in list(named)[:5])
        return Call(partial(getattr(nsa_plugin, batch.op), **named), tensors, expected)

    return make


CALLS = {
    "softmax": _softmax("softmax", "softmax"),
    "log_softmax": _softmax("log_softmax", "log_softmax"),
    "softmax_and_logsoftmax": _softmax("softmax_and_logsoftmax", "softmax", "log_softmax"),
    "compress_attention": _compress,
    "gather_kv_slots": _slots,
    "gather_kv_pages": lambda arena: _with_twin(
        "gather_kv_pages", select.gather_kv_pages, *SELECTIONS["odd indices"].inputs(arena)
    ),
    "select_topk": _topk,
    "fp4_index_scores": _fp4_scores,
    "block_sparse_attention": _block_sparse,
    "select_blocks": _selection(BATCHES["more first and last blocks"]),
    "select_pooled_blocks": _selection(POOLED_BATCHES["few blocks of many"]),
    "sparse_mla_attention": lambda arena: _with_twin(
        "sparse_mla_attention",
        attention.sparse_mla_attention,
        *Gather(2, 3, 40).inputs(arena, True),
        0.1,
    ),
    "window_sparse_attention": lambda arena: _with_twin(
        "window_sparse_attention", window.window_sparse_attention, *Batch(2, 3).inputs(arena)
    ),
    "window_prefill_attention": lambda arena: _with_twin(
        "window_prefill_attention", window.window_sparse_attention, *Batch(2, 3).inputs(arena)
    ),
    "masked_attention": lambda arena: _with_twin(
        "masked_attention",
        attention.masked_attention,
        *Prefill([Request(6, 20), Request(3, 3)], 8).inputs(arena, (192, 128)),
        0.1,
    ),
}
