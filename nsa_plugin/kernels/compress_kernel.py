"""The compressor: pool, normalise, rotate and store each closed group, and update the state.

One kernel serves our plans and SGLang's. Its first programs take the groups and the rest the
state writes. A 128-token group is split by channel over several programs, and the last of them
to arrive finishes the row.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from nsa_plugin.checks import FLOAT, check_tensor
from nsa_plugin.kernels.compress_store import store_attention_row, store_indexer_row
from nsa_plugin.kernels.launch import await_previous, chained, launch
from nsa_plugin.kernels.rounding import narrow

RING = tl.constexpr(0)
"""Rows of `CompressPlan`."""
PAGED_DECODE = tl.constexpr(1)
"""SGLang's rows of [length, write slot, earlier page, later page], one for each token."""
PAGED_EXTEND = tl.constexpr(2)
"""SGLang's [length, token + (from state << 16), earlier page, later page] and [token, slot]."""

SPLIT_TILING = {"channels": 32, "warps": 4}
"""What one program takes of a 128-token group."""


@triton.jit
def _read_group(
    plan: tl.tensor,
    row: tl.tensor,
    ring_size: tl.tensor,
    state_rows: tl.tensor,
    PLAN: tl.constexpr,
    RATIO: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """Return closing token, position, tokens from state, their slots, and whether those exist."""
    nth = tl.arange(0, WINDOW)
    if PLAN == RING:
        token, position = tl.load(plan + row * 5), tl.load(plan + row * 5 + 2)
        from_state, base = tl.load(plan + row * 5 + 3), tl.load(plan + row * 5 + 4).to(tl.int64)
        slot = base + tl.maximum(position - WINDOW + 1 + nth, 0) % ring_size
        in_state = (base >= 0) & (base + ring_size <= state_rows)
    else:
        position, packed = tl.load(plan + row * 4) - 1, tl.load(plan + row * 4 + 1)
        earlier, later = tl.load(plan + row * 4 + 2), tl.load(plan + row * 4 + 3)
        if PLAN == PAGED_DECODE:
            token, from_state = row.to(tl.int32), tl.full((), WINDOW - 1, tl.int32)
        else:
            token, from_state = packed & 0xFFFF, (packed >> 16) & 0xFFFF
        if WINDOW == RATIO:
            earlier = later
        slot = tl.where(nth < RATIO, earlier, later).to(tl.int64) * RATIO + nth % RATIO
        pages = state_rows // RATIO
        in_state = (tl.minimum(earlier, later) >= 0) & (tl.maximum(earlier, later) < pages)
        in_state |= from_state == 0
    return token, position, from_state, slot, in_state


@triton.jit
def _read_write(
    plan: tl.tensor, row: tl.tensor, ring_size: tl.tensor, state_rows: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """Return a token and the slot that it goes to, which is negative if there is none."""
    if PLAN == RING:
        token, position = tl.load(plan + row * 5), tl.load(plan + row * 5 + 2)
        base = tl.load(plan + row * 5 + 4).to(tl.int64)
        sound = (position >= 0) & (base >= 0) & (base + ring_size <= state_rows)
        slot = tl.where(sound, base + position % ring_size, -1)
    elif PLAN == PAGED_DECODE:
        token, slot = row, tl.load(plan + row * 4 + 1)
    else:
        token, slot = tl.load(plan + row * 2), tl.load(plan + row * 2 + 1)
    return token.to(tl.int64), slot.to(tl.int64)


@triton.jit
def _pool(
    old: tl.tensor,
    new: tl.tensor,
    bias: tl.tensor,
    is_old: tl.tensor,
    exists: tl.tensor,
    SCORE: tl.constexpr,
) -> tl.tensor:
    """Average a [tokens, channels] tile of kv under the softmax of the scores SCORE further on."""
    if old.dtype == new.dtype:
        source = tl.where(is_old, old, new)
        kv = tl.load(source, exists, other=0).to(tl.float32)
        score = tl.load(source + SCORE, exists, other=0).to(tl.float32)
    else:
        kv = tl.load(old, exists & is_old, other=0).to(tl.float32)
        kv += tl.load(new, exists & ~is_old, other=0).to(tl.float32)
        score = tl.load(old + SCORE, exists & is_old, other=0).to(tl.float32)
        score += tl.load(new + SCORE, exists & ~is_old, other=0).to(tl.float32)
    score = tl.where(exists, score + tl.load(bias).to(tl.float32), float("-inf"))
    weight = tl.exp(score - tl.max(score, 0, keep_dims=True))
    return tl.sum(kv * weight, 0) / tl.sum(weight, 0)


@triton.jit
def _normalise_and_rotate(
    value: tl.tensor, gain: tl.tensor, turn: tl.tensor, eps: tl.tensor, HEAD: tl.constexpr
) -> tl.tensor:
    """`turn` is (cos, sin) interleaved like the value's (real, imaginary) pairs."""
    value *= tl.rsqrt(tl.sum(value * value, 0) / HEAD + eps) * gain
    real, imaginary = tl.split(tl.reshape(value, (HEAD // 2, 2)))
    cos, sin = tl.split(tl.reshape(turn, (HEAD // 2, 2)))
    return tl.reshape(tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos), (HEAD,))


@triton.jit(do_not_specialize=["group_count", "tokens", "state_rows", "positions", "cache_pages"])
def _compress_kernel(
    group_count: tl.tensor,
    groups: tl.tensor,
    writes: tl.tensor,
    kv_score: tl.tensor,
    tokens: tl.tensor,
    state: tl.tensor,
    state_rows: tl.tensor,
    ring_size: tl.tensor,
    ape: tl.tensor,
    norm_weight: tl.tensor,
    freqs: tl.tensor,
    positions: tl.tensor,
    eps: tl.tensor,
    pooled: tl.tensor,
    arrivals: tl.tensor,
    out: tl.tensor,
    out_loc: tl.tensor,
    cache_pages: tl.tensor,
    PAGE_BYTES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PLAN: tl.constexpr,
    RATIO: tl.constexpr,
    WINDOW: tl.constexpr,
    HEAD: tl.constexpr,
    ROPE: tl.constexpr,
    SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    SCORE: tl.constexpr = WINDOW // RATIO * HEAD
    program = tl.program_id(0).to(tl.int64)
    # SGLang's plans are made before the first layer, so they can be read while waiting.
    await_previous(CHAINED and PLAN == RING)
    if program < group_count * SPLITS:
        row = program // SPLITS
        token, position, from_state, slot, sound = _read_group(
            groups, row, ring_size, state_rows, PLAN, RATIO, WINDOW
        )
        await_previous(CHAINED and PLAN != RING)
        first_token = token.to(tl.int64) - WINDOW + 1
        sound &= (
            (position >= 0) & (position % RATIO == RATIO - 1) & (position - RATIO + 1 < positions)
        )
        sound &= (from_state >= 0) & (from_state < WINDOW)
        sound &= (first_token + from_state >= 0) & (token < tokens)
        channel = tl.arange(0, HEAD)
        if sound:
            gain = tl.load(norm_weight + channel).to(tl.float32)
            turns = freqs + (position + 1 - RATIO).to(tl.int64) * ROPE + channel - (HEAD - ROPE)
            turn = tl.load(turns, channel >= HEAD - ROPE, other=0)
            if PLAN != RING:
                location = tl.load(out_loc + token).to(tl.int64)

            nth = tl.arange(0, WINDOW)[:, None]
            part = (program % SPLITS).to(tl.int32) * (HEAD // SPLITS) + tl.arange(0, HEAD // SPLITS)
            column = nth // RATIO * HEAD + part[None, :]
            if PLAN == RING:
                bias = ape + nth % RATIO * SCORE + column
            else:  # SGLang rearranges the bias to [WINDOW, HEAD] when it loads the model.
                bias = ape + nth * HEAD + part[None, :]
            value = _pool(
                state + slot[:, None] * (2 * SCORE) + column,
                kv_score + (first_token + nth) * (2 * SCORE) + column,
                bias,
                nth < from_state,
                (nth >= WINDOW - RATIO) | (position >= RATIO),
                SCORE,
            )

            last = True
            if SPLITS > 1:
                tl.store(pooled + row * HEAD + part, value)
                tl.debug_barrier()
                last = tl.atomic_add(arrivals + row, 1, sem="acq_rel") == SPLITS - 1
            if last:
                if SPLITS > 1:
                    tl.store(arrivals + row, 0)
                    whole = tl.load(pooled + row * HEAD + channel, cache_modifier=".cg")
                else:
                    whole = value
                turn = tl.where(channel >= HEAD - ROPE, turn, 1.0 - channel % 2)
                whole = _normalise_and_rotate(whole, gain, turn, eps, HEAD)
                if PLAN == RING:
                    tl.store(out + row * HEAD + channel, narrow(whole, out.dtype.element_ty))
                else:
                    page = out + location // PAGE_SIZE * PAGE_BYTES
                    in_cache = (location >= 0) & (location // PAGE_SIZE < cache_pages)
                    if HEAD == 128:
                        store_indexer_row(whole, page, location % PAGE_SIZE, in_cache, PAGE_SIZE)
                    else:
                        store_attention_row(whole, page, location % PAGE_SIZE, in_cache, PAGE_SIZE)
        elif PLAN == RING:
            tl.store(out + row * HEAD + channel, 0.0, program % SPLITS == 0)
    else:
        source, target = _read_write(
            writes, program - group_count * SPLITS, ring_size, state_rows, PLAN
        )
        await_previous(CHAINED and PLAN != RING)
        if (source >= 0) & (source < tokens) & (target >= 0) & (target < state_rows):
            columns = tl.arange(0, 2 * SCORE)
            data = tl.load(kv_score + source * (2 * SCORE) + columns)
            if data.dtype != state.dtype.element_ty:
                data = narrow(data.to(tl.float32), state.dtype.element_ty)
            tl.store(state + target * (2 * SCORE) + columns, data)


def check_operands(
    kv_score: torch.Tensor,
    state: torch.Tensor,
    ape: torch.Tensor,
    norm_weight: torch.Tensor,
    freqs_cis: torch.Tensor,
    ratio: int,
    heads: tuple[int, ...],
) -> int:
    """Check what both entry points take, and return the head size."""
    check_tensor("norm_weight", norm_weight, [None], FLOAT)
    head = len(norm_weight)
    if head not in heads:
        raise ValueError(f"norm_weight must have one of the head sizes {heads}, got {head}")
    width = head * (2 if ratio == 4 else 1)
    check_tensor("kv_score", kv_score, [None, 2 * width], FLOAT)
    device = kv_score.device
    check_tensor("norm_weight", norm_weight, [head], FLOAT, device)
    check_tensor("state", state, [None, 2 * width], FLOAT, device)
    check_tensor("ape", ape, [ratio, width], FLOAT, device)
    check_tensor("freqs_cis", freqs_cis, [None, None], (torch.complex64,), device)
    if 2 * freqs_cis.shape[1] > head:
        raise ValueError(f"freqs_cis rotates {2 * freqs_cis.shape[1]} channels of only {head}")
    return head


def launch_compress(
    groups: torch.Tensor,
    writes: torch.Tensor,
    kv_score: torch.Tensor,
    state: torch.Tensor,
    ape: torch.Tensor,
    norm_weight: torch.Tensor,
    freqs_cis: torch.Tensor,
    eps: float,
    *,
    ratio: int,
    disjoint: bool,
    arrivals: torch.Tensor | None,
    **destination: Any,
) -> None:
    """Launch once if the step's reads and writes of the state are disjoint, otherwise twice."""
    head, device = len(norm_weight), kv_score.device
    splits, warps, pooled = 1, head // 128, None
    if ratio == 128:
        splits, warps = head // SPLIT_TILING["channels"], SPLIT_TILING["warps"]
        pooled = torch.empty(len(groups), head, dtype=torch.float32, device=device)
        if arrivals is None:
            arrivals = torch.zeros(len(groups), dtype=torch.int32, device=device)
    both = [(len(groups), len(writes))] if disjoint else [(len(groups), 0), (0, len(writes))]
    for group_count, write_count in both:
        if group_count or write_count:
            launch(
                _compress_kernel,
                (group_count * splits + write_count,),
                device,
                *(group_count, groups, writes, kv_score, len(kv_score), state, len(state)),
                ape=ape,
                norm_weight=norm_weight,
                freqs=torch.view_as_real(freqs_cis),
                positions=len(freqs_cis),
                eps=float(eps),
                pooled=pooled,
                arrivals=arrivals if ratio == 128 else None,
                RATIO=ratio,
                WINDOW=8 if ratio == 4 else 128,
                HEAD=head,
                ROPE=2 * freqs_cis.shape[1],
                SPLITS=splits,
                num_warps=warps,
                **destination,
                **chained(device),
            )
