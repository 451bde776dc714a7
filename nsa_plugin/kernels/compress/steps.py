"""The compressor's steps on the device: read a plan row, pool, finish a row, keep a token."""

from typing import NamedTuple

import triton
import triton.language as tl

from nsa_plugin.kernels.common.launch import await_previous
from nsa_plugin.kernels.common.rounding import narrow
from nsa_plugin.kernels.compress.store import store_attention_row, store_indexer_row

RING = tl.constexpr(0)
"""Rows of `CompressPlan`."""
PAGED_DECODE = tl.constexpr(1)
"""SGLang's rows of [length, write slot, earlier page, later page], one for each token."""
PAGED_EXTEND = tl.constexpr(2)
"""SGLang's [length, token + (from state << 16), earlier page, later page] and [token, slot]."""


class Layout(NamedTuple):
    """The plan, and the sizes that its rows must stay within."""

    groups: tl.tensor
    writes: tl.tensor
    ring_size: tl.tensor
    state_rows: tl.tensor
    tokens: tl.tensor
    positions: tl.tensor


class Weights(NamedTuple):
    ape: tl.tensor
    norm_weight: tl.tensor
    freqs: tl.tensor
    eps: tl.tensor


class Target(NamedTuple):
    """Output rows under RING, otherwise a paged cache."""

    out: tl.tensor
    out_loc: tl.tensor
    cache_pages: tl.tensor


class Group(NamedTuple):
    """The tokens of one output row. The first `from_state` of them are in the state."""

    closing_token: tl.tensor
    position: tl.tensor
    from_state: tl.tensor
    earlier: tl.tensor
    """The earlier page, or under RING the ring's first row."""
    later: tl.tensor
    """The later page, or under RING the ring's size."""


@triton.jit
def read_group(
    layout: Layout, row: tl.tensor, PLAN: tl.constexpr, RATIO: tl.constexpr, WINDOW: tl.constexpr
) -> tl.tuple:
    """Return whether a row closes a group inside the tensors, and that `Group`."""
    groups, _, ring_size, state_rows, tokens, positions = layout
    if PLAN == RING:
        token, position = tl.load(groups + row * 5), tl.load(groups + row * 5 + 2)
        from_state, base = tl.load(groups + row * 5 + 3), tl.load(groups + row * 5 + 4)
        sound = (base >= 0) & (base.to(tl.int64) + ring_size <= state_rows)
        group = Group(token, position, from_state, base, ring_size)
    else:
        position, packed = tl.load(groups + row * 4) - 1, tl.load(groups + row * 4 + 1)
        earlier, later = tl.load(groups + row * 4 + 2), tl.load(groups + row * 4 + 3)
        if PLAN == PAGED_DECODE:
            token, from_state = row.to(tl.int32), tl.zeros_like(packed) + (WINDOW - 1)
        else:
            token, from_state = packed & 0xFFFF, (packed >> 16) & 0xFFFF
        if WINDOW == RATIO:
            earlier = later
        sound = (tl.minimum(earlier, later) >= 0) & (
            tl.maximum(earlier, later) < state_rows // RATIO
        )
        sound |= from_state == 0
        group = Group(token, position, from_state, earlier, later)
    sound &= (position >= 0) & (position % RATIO == RATIO - 1) & (position - RATIO + 1 < positions)
    sound &= (from_state >= 0) & (from_state < WINDOW)
    return sound & (token >= WINDOW - 1 - from_state) & (token < tokens), group


@triton.jit
def load_bias(
    ape: tl.tensor,
    channel: tl.tensor,
    PLAN: tl.constexpr,
    RATIO: tl.constexpr,
    WINDOW: tl.constexpr,
    HEAD: tl.constexpr,
) -> tl.tensor:
    nth = tl.arange(0, WINDOW)[:, None]
    if PLAN == RING:  # SGLang has already put the earlier halves first.
        nth = nth % RATIO * (WINDOW // RATIO) + nth // RATIO
    return tl.load(ape + nth * HEAD + channel[None, :]).to(tl.float32)


@triton.jit
def _origins(
    kv_score: tl.tensor,
    state: tl.tensor,
    group: Group,
    nth: tl.tensor,
    PLAN: tl.constexpr,
    RATIO: tl.constexpr,
    WINDOW: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Return where the group would start, were all of it laid out like its old or new nth token."""
    if PLAN == RING:
        base, ring_size = group.earlier.to(tl.int64), group.later
        old = base + tl.maximum(group.position - WINDOW + 1 + nth, 0) % ring_size - nth
    elif WINDOW > RATIO:
        old = tl.where(nth < RATIO, group.earlier, group.later - 1).to(tl.int64) * RATIO
    else:
        old = group.later.to(tl.int64) * RATIO
    return state + old * WIDTH, kv_score + (group.closing_token.to(tl.int64) - WINDOW + 1) * WIDTH


@triton.jit
def _fold(value: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Add the second half of `value` to the first, until SIZE numbers are left.

    A sum of two has no order, so unlike `tl.sum` this does not depend on which threads hold them.
    """
    for _ in tl.static_range(10):
        if value.numel > SIZE:
            value = tl.sum(tl.reshape(value, (2, value.numel // 2)), 0)
    return value


@triton.jit
def pool(
    kv_score: tl.tensor,
    state: tl.tensor,
    group: Group,
    bias: tl.tensor,
    channel: tl.tensor,
    PLAN: tl.constexpr,
    RATIO: tl.constexpr,
    WINDOW: tl.constexpr,
    HEAD: tl.constexpr,
    INVARIANT: tl.constexpr,
) -> tl.tensor:
    """Average some channels of a group's kv under the softmax of their scores."""
    SCORE: tl.constexpr = WINDOW // RATIO * HEAD
    nth = tl.arange(0, WINDOW)[:, None]
    offset = nth * (2 * SCORE) + nth // RATIO * HEAD + channel[None, :]
    old, new = _origins(kv_score, state, group, nth, PLAN, RATIO, WINDOW, 2 * SCORE)
    is_old = nth < group.from_state
    if WINDOW > RATIO:
        exists = (nth >= RATIO) | (group.position >= RATIO)
    else:
        exists = tl.full((WINDOW, 1), 1, tl.int1)
    if old.dtype == new.dtype:
        source = tl.where(is_old, old, new) + offset
        kv = tl.load(source, exists, other=0).to(tl.float32)
        score = tl.load(source + SCORE, exists, other=0).to(tl.float32)
    else:
        kv = tl.load(old + offset, exists & is_old, other=0).to(tl.float32)
        kv += tl.load(new + offset, exists & ~is_old, other=0).to(tl.float32)
        score = tl.load(old + offset + SCORE, exists & is_old, other=0).to(tl.float32)
        score += tl.load(new + offset + SCORE, exists & ~is_old, other=0).to(tl.float32)
    score = tl.where(exists, score + bias, float("-inf"))
    weight = tl.exp2((score - tl.max(score, 0, keep_dims=True)) * 1.4426950408889634)
    if INVARIANT:
        weighted, total = _fold(kv * weight, channel.numel), _fold(weight, channel.numel)
    else:
        weighted, total = tl.split(tl.sum(tl.join(kv * weight, weight), 0))
    return weighted / total


@triton.jit
def load_gain_and_turn(
    weights: Weights,
    position: tl.tensor,
    RATIO: tl.constexpr,
    HEAD: tl.constexpr,
    ROPE: tl.constexpr,
) -> tl.tuple:
    """Return the norm's gain, and (cos, sin) interleaved like a row's (real, imaginary) pairs."""
    channel = tl.arange(0, HEAD)
    turns = weights.freqs + (position + 1 - RATIO).to(tl.int64) * ROPE + channel - (HEAD - ROPE)
    turn = tl.load(turns, channel >= HEAD - ROPE, other=0)
    gain = tl.load(weights.norm_weight + channel).to(tl.float32)
    return gain, tl.where(channel >= HEAD - ROPE, turn, 1.0 - channel % 2)


@triton.jit
def finish(
    value: tl.tensor,
    gain_and_turn: tl.tuple,
    eps: tl.tensor,
    target: Target,
    location: tl.tensor,
    HEAD: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
    INVARIANT: tl.constexpr,
) -> None:
    """Normalise, rotate and store a pooled row: in a cache, or with no PAGE_SIZE as it is."""
    gain, turn = gain_and_turn
    # A plain product would fuse into the sum's first addition, which each lane then rounds in its
    # own way. Triton 3.8 has all lanes store their sum to one address, so they must agree.
    squares = tl.fma(value, value, 0.0)
    if INVARIANT:
        squares = _fold(squares, 2)
    value *= tl.rsqrt(tl.sum(squares, 0) / HEAD + eps) * gain
    real, imaginary = tl.split(tl.reshape(value, (HEAD // 2, 2)))
    cos, sin = tl.split(tl.reshape(turn, (HEAD // 2, 2)))
    value = tl.reshape(tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos), (HEAD,))
    out = target.out
    if PAGE_SIZE == 0:
        tl.store(out + location * HEAD + tl.arange(0, HEAD), narrow(value, out.dtype.element_ty))
    else:
        page = out + location // PAGE_SIZE * PAGE_BYTES
        in_cache = (location >= 0) & (location // PAGE_SIZE < target.cache_pages)
        if HEAD == 128:
            store_indexer_row(value, page, location % PAGE_SIZE, in_cache, PAGE_SIZE)
        else:
            store_attention_row(value, page, location % PAGE_SIZE, in_cache, PAGE_SIZE)


@triton.jit
def keep_token(
    kv_score: tl.tensor,
    state: tl.tensor,
    layout: Layout,
    row: tl.tensor,
    PLAN: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Copy the token of one write row into the state."""
    _, writes, ring_size, state_rows, tokens, _ = layout
    if PLAN == RING:
        token, position = tl.load(writes + row * 5), tl.load(writes + row * 5 + 2)
        base = tl.load(writes + row * 5 + 4).to(tl.int64)
        sound = (position >= 0) & (base >= 0) & (base + ring_size <= state_rows)
        slot = tl.where(sound, base + position % ring_size, -1)
    elif PLAN == PAGED_DECODE:
        token, slot = row, tl.load(writes + row * 4 + 1)
    else:
        token, slot = tl.load(writes + row * 2), tl.load(writes + row * 2 + 1)
    await_previous(PDL)
    if (token >= 0) & (token < tokens) & (slot >= 0) & (slot < state_rows):
        data = tl.load(kv_score + token.to(tl.int64) * WIDTH + tl.arange(0, WIDTH))
        if data.dtype != state.dtype.element_ty:
            data = narrow(data.to(tl.float32), state.dtype.element_ty)
        tl.store(state + slot.to(tl.int64) * WIDTH + tl.arange(0, WIDTH), data)
