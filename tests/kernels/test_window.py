"""DeepSeek-V4's attention, beyond its conformance cases."""

import pytest
import torch

from nsa_plugin import CacheRows, window_prefill_attention, window_sparse_attention
from nsa_plugin.check.arena import expect_close
from nsa_plugin.check.cases.window import ERROR, Batch, Source
from nsa_plugin.kernels.attention import portable
from nsa_plugin.reference import compress
from nsa_plugin.reference import window as reference

each_op = pytest.mark.parametrize("op", [window_sparse_attention, window_prefill_attention])


@each_op
def test_it_is_torchs_attention_with_a_sink_of_no_value(op, arena):
    """The tokens are read by the compressor's reference, which states the layout apart."""
    q, window, compressed, sinks, scale = inputs = Batch(1, 5).inputs(arena)
    parts = [
        compress.read_cache(rows.cache, rows.slots[0].long(), 512, rows.page_size)[0]
        for rows in (window, compressed)
    ]
    tokens = torch.cat([*parts, parts[0][:1] * 0])
    bias = torch.nn.functional.pad(sinks.double()[:, None], (len(tokens) - 1, 0))
    attention = torch.nn.functional.scaled_dot_product_attention
    expected = attention(q[0].double(), tokens, tokens, bias, scale=scale)[None]
    expect_close("the op", op(*inputs), expected, ERROR)
    expect_close("the reference", reference.window_sparse_attention(*inputs), expected, 1e-12)


def changed(**spoilers):
    return lambda rows: rows._replace(**{n: f(getattr(rows, n)) for n, f in spoilers.items()})


@each_op
@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda q: q[..., :448], "q must have shape"),
        (1, tuple, "window must be a CacheRows"),
        (1, changed(page_size=lambda size: size + 1), "window.page_size must be an integer"),
        (1, changed(cache=lambda cache: cache[:, 8:]), "window.cache must have rows aligned"),
        (1, changed(slots=lambda slots: slots[:1]), "window.slots must have shape"),
        (2, tuple, "compressed must be a CacheRows or None"),
        (2, changed(cache=lambda cache: None), "compressed.cache must be a tensor"),
        (2, changed(slots=torch.Tensor.long), "compressed.slots must be torch.int32"),
        (2, changed(lengths=lambda lengths: lengths[:1]), "compressed.lengths must have shape"),
        (3, lambda sinks: sinks[:2], "sinks must have shape"),
        (4, lambda scale: -scale, "scale must be a number"),
    ],
)
def test_a_bad_argument_is_named(op, index, spoil, message, arena):
    inputs = list(Batch(2, 3, Source(4, 256), Source(4, 64, lengths=(1, 2))).inputs(arena))
    inputs[index] = spoil(inputs[index])
    with pytest.raises(ValueError, match=message):
        op(*inputs)


@each_op
def test_out_may_not_lie_over_a_cache(op, arena):
    inputs = Batch(1, 1).inputs(arena)
    out = inputs[2].cache[0, :1024].view(torch.bfloat16).view(1, 1, 512)
    with pytest.raises(ValueError, match=r"out shares memory with compressed\.cache"):
        op(*inputs, out=out)


@each_op
def test_a_cache_of_no_pages_has_no_tokens(op, arena):
    q, window, compressed, *others = Batch(2, 3).inputs(arena)
    result = op(
        q, window, compressed._replace(cache=compressed.cache.new_empty(0, 37_440)), *others
    )
    expect_close("out", result, reference.window_sparse_attention(q, window, None, *others), ERROR)


@each_op
@pytest.mark.gpu
def test_a_replay_reads_new_sinks_and_lengths(op, arena, captured):
    q, window, compressed, sinks, scale = Batch(3, 8).inputs(arena)
    lengths, sinks, out = window.slots.new_ones(3), sinks.clone(), torch.empty_like(q)
    inputs = (q, window._replace(lengths=lengths), compressed, sinks, scale)
    graph = captured(lambda: op(*inputs, out=out))
    sinks += 2
    lengths += 100
    graph.replay()
    expect_close("out", out, reference.window_sparse_attention(*inputs), ERROR)


@each_op
@pytest.mark.gpu
@pytest.mark.parametrize("heads", [8, 16, 40])
def test_a_full_gpu_is_right_and_gives_the_same_bits_every_time(op, heads, arena):
    count, cache = 3001, torch.zeros(64, 37_440, dtype=torch.uint8, device="cuda")
    reference.write_tokens(cache, 64, torch.arange(4096).cuda(), arena.normal(4096, 512).cuda())
    slots = torch.randint(4096, (count, 320), generator=arena.random).int().cuda()
    lengths = (arena.permutation(count) % 200).cuda()
    window, compressed = (
        CacheRows(cache, 64, part, lengths) for part in slots.split([128, 192], 1)
    )
    q, sinks = arena.normal(count, heads, 512).bfloat16().cuda(), arena.normal(heads).cuda()
    inputs = (q, window, compressed, sinks, 0.1)
    first, *others = (op(*inputs) for _ in range(9))
    expect_close("out", first, reference.window_sparse_attention(*inputs), ERROR)
    assert all(torch.equal(other, first) for other in others)


@pytest.mark.gpu
def test_the_kernel_for_other_gpus(arena):
    inputs = Batch(2, 5, compressed=Source(70, 2, lengths=(70, 9))).inputs(arena)
    portable.window(*inputs, out := torch.empty_like(inputs[0]))
    expect_close("out", out, reference.window_sparse_attention(*inputs), ERROR)
