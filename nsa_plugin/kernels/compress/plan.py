"""Plan one step of compress attention: which groups close, and which tokens enter the ring."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.common.checks import INDEX, check_int, check_tensor
from nsa_plugin.kernels.common.launch import launch
from nsa_plugin.kernels.common.operators import operator

BLOCK = tl.constexpr(256)
MAX_PROGRAMS = 512
"""Each program reads all the requests before its own, so a bound keeps the cost linear."""


@dataclass(frozen=True, eq=False)
class CompressPlan:
    """One step's work. Every layer with this ratio and ring can use the same plan.

    Both tensors are int32 rows of [token, request, position, tokens taken from state,
    state_base]. A row with position -1 is padding.
    """

    compress: torch.Tensor
    """One row per output row: the token that closes the group."""
    write: torch.Tensor
    """One row per token to store in the ring."""
    ratio: int
    overlap: bool
    ring_size: int
    num_tokens: int = 0
    """The rows that `kv_score` must have."""
    disjoint: bool = False
    """No slot is both read and written in this step, so one launch can do both."""
    positions: int = 0
    """The rows that `freqs_cis` must have, if the host has read the lengths."""
    state_rows: int = 0
    """The rows that `state` must have, if the host has read the bases."""


@triton.jit
def _store_rows(
    plan: tl.tensor, row: tl.tensor, mask: tl.tensor, columns: tl.tuple, zero: tl.tensor
) -> None:
    for column in tl.static_range(5):
        tl.store(plan + row.to(tl.int64) * 5 + column, columns[column] + zero, mask)


@triton.jit
def _load_steps(steps: tl.tuple, request: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Return the requests' lengths, counts of new tokens and state bases, in 64 bits."""
    length = tl.load(steps[0] + request, mask, other=0).to(tl.int64)
    new = tl.load(steps[1] + request, mask, other=0).to(tl.int64)
    base = tl.load(steps[2] + request, mask, other=0).to(tl.int64)
    return length, tl.minimum(tl.maximum(new, 0), 2**31 - 1), base


@triton.jit
def _if_sound(length: tl.tensor, new: tl.tensor, base: tl.tensor, fits: tl.tensor) -> tl.tuple:
    """Return the lengths and counts in 32 bits, and zeros for a request that is left out."""
    sound = fits & (new <= length) & (length < 2**31) & (base >= 0) & (base < 2**31)
    return tl.where(sound, length, 0).to(tl.int32), tl.where(sound, new, 0).to(tl.int32)


@triton.jit(do_not_specialize=["batch_size", "share", "num_tokens", "compress_rows", "write_rows"])
def _plan_kernel(
    seq_lens: tl.tensor,
    extend_lens: tl.tensor,
    state_bases: tl.tensor,
    compress: tl.tensor,
    write: tl.tensor,
    batch_size: tl.tensor,
    share: tl.tensor,
    num_tokens: tl.tensor,
    compress_rows: tl.tensor,
    write_rows: tl.tensor,
    ring_size: tl.tensor,
    RATIO: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """A program counts the rows before its `share` of the requests, and then writes theirs.

    One more program pads both plans.
    """
    steps = (seq_lens, extend_lens, state_bases)
    request = tl.minimum(tl.program_id(0) * share, batch_size)
    end, pads = tl.minimum(request + share, batch_size), request == batch_size
    own_length, own_new, base = _load_steps(steps, request, request < end)
    lane = tl.arange(0, BLOCK)
    zero = tl.zeros_like(lane)
    tokens_through = tl.zeros((), tl.int64)
    first_group, first_write = 0, 0
    start = 0
    while start < request:
        lengths, news, bases = _load_steps(steps, start + lane, start + lane < request)
        fits = tokens_through + tl.cumsum(news, 0) <= num_tokens
        tokens_through += tl.sum(news, 0)
        kept_lengths, kept_news = _if_sound(lengths, news, bases, fits)
        first_group += tl.sum(kept_lengths // RATIO - (kept_lengths - kept_news) // RATIO, 0)
        first_write += tl.sum(tl.minimum(kept_news, ring_size), 0)
        start += BLOCK

    while request < end:
        tokens_through += own_new
        length, new = _if_sound(own_length, own_new, base, tokens_through <= num_tokens)
        prefix = length - new
        token_at_zero = tokens_through.to(tl.int32) - length
        count = length // RATIO - prefix // RATIO
        start = 0
        while start < count:
            position = (prefix // RATIO + start + lane + 1) * RATIO - 1
            from_state = tl.maximum(WINDOW - (position - prefix + 1), 0)
            row = (token_at_zero + position, request, position, from_state, base.to(tl.int32))
            _store_rows(compress, first_group + start + lane, start + lane < count, row, zero)
            start += BLOCK
        first_group += count
        count = tl.minimum(new, ring_size)
        start = 0
        while start < count:
            position = length - count + start + lane
            entry = (token_at_zero + position, request, position, 0, base.to(tl.int32))
            _store_rows(write, first_write + start + lane, start + lane < count, entry, zero)
            start += BLOCK
        first_write += count
        request += 1
        own_length, own_new, base = _load_steps(steps, request, request < end)

    if pads:
        while (first_group < compress_rows) | (first_write < write_rows):
            group, kept = first_group + lane, first_write + lane
            _store_rows(compress, group, group < compress_rows, (0, 0, -1, 0, 0), zero)
            _store_rows(write, kept, kept < write_rows, (0, 0, -1, 0, 0), zero)
            first_group += BLOCK
            first_write += BLOCK


def window_size(ratio: int, overlap: bool) -> int:
    """Return how many tokens one row pools."""
    if (ratio, overlap) not in ((4, True), (128, False)):
        raise ValueError(
            f"ratio must be 4 with overlap or 128 without, got ratio={ratio}, overlap={overlap}"
        )
    return ratio * (1 + overlap)


def plan_compress(
    seq_lens: torch.Tensor,
    extend_lens: torch.Tensor | int,
    state_bases: torch.Tensor,
    ratio: int = 4,
    overlap: bool | None = None,
    ring_size: int | None = None,
    *,
    num_tokens: int | None = None,
    draft_tokens: int = 1,
) -> CompressPlan:
    """Plan a step for `compress_attention`.

    With `num_tokens`, or an integer `extend_lens`, nothing is read back to the host, so the call
    can be captured in a graph. The plan is then padded, and a request with impossible lengths,
    a negative base or tokens past `num_tokens` is left out. Otherwise the lengths are read, the
    plan is exact, and such a request is an error, as are rings that overlap.

    Args:
        seq_lens: [batch_size] int32 or int64 lengths, the new tokens included.
        extend_lens: [batch_size] counts of new tokens, or one count for every request.
        state_bases: [batch_size] first state row of each request's ring.
        ratio: 4 or 128.
        overlap: True at ratio 4 and False at ratio 128, which is the default.
        ring_size: Slots in a ring. The default is the least that `draft_tokens` allows.
        num_tokens: An upper bound on the sum of `extend_lens`.
        draft_tokens: The tokens of a speculative step, all but the first of which may be rolled
            back. The ring must hold a window, and a window plus `draft_tokens` - 2.
    """
    overlap = ratio == 4 if overlap is None else overlap
    window = window_size(ratio, overlap)
    check_int("draft_tokens", draft_tokens, 1)
    least = window + max(draft_tokens - 2, 0)
    ring_size = least if ring_size is None else ring_size
    check_int("ring_size", ring_size, 1)
    if ring_size < least:
        raise ValueError(
            f"ring_size is {ring_size}, but ratio {ratio} with draft_tokens={draft_tokens} "
            f"needs at least {least}"
        )
    check_tensor("seq_lens", seq_lens, [None], INDEX)
    batch_size, device = len(seq_lens), seq_lens.device
    check_tensor("state_bases", state_bases, [batch_size], INDEX, device)
    longest = num_tokens
    if isinstance(extend_lens, int):
        check_int("extend_lens", extend_lens, 0)
        longest = extend_lens
        num_tokens = batch_size * longest if num_tokens is None else num_tokens
        extend_lens = torch.full_like(seq_lens, longest)
    check_tensor("extend_lens", extend_lens, [batch_size], INDEX, device)

    positions = state_rows = 0
    if num_tokens is None or longest is None:
        steps = _read_steps(seq_lens, extend_lens)
        state_rows = _read_rings(state_bases, steps, ring_size)
        closing = [length for length, new in steps if length // ratio > (length - new) // ratio]
        positions = max((length // ratio * ratio - ratio + 1 for length in closing), default=0)
        num_tokens = sum(new for _, new in steps)
        longest = max((new for _, new in steps), default=0)
        compress_rows = sum(length // ratio - (length - new) // ratio for length, new in steps)
        write_rows = sum(min(new, ring_size) for _, new in steps)
    else:
        compress_rows = min(
            num_tokens, num_tokens // ratio + batch_size, batch_size * cdiv(longest, ratio)
        )
        write_rows = min(num_tokens, batch_size * ring_size)
    check_int("num_tokens", num_tokens, 0)

    sizes = (num_tokens, compress_rows, write_rows, ring_size, ratio, window)
    compress, write = _plan_rows(seq_lens, extend_lens, state_bases, *sizes)
    disjoint = longest <= ring_size - window + 1
    return CompressPlan(
        compress, write, ratio, overlap, ring_size, num_tokens, disjoint, positions, state_rows
    )


def _empty_rows(
    seq_lens: torch.Tensor, compress_rows: int, write_rows: int, **_: object
) -> tuple[torch.Tensor, torch.Tensor]:
    compress = seq_lens.new_empty(compress_rows, 5, dtype=torch.int32)
    return compress, compress.new_empty(write_rows, 5)


@operator(_empty_rows, results=2)
def _plan_rows(
    seq_lens: torch.Tensor,
    extend_lens: torch.Tensor,
    state_bases: torch.Tensor,
    num_tokens: int,
    compress_rows: int,
    write_rows: int,
    ring_size: int,
    ratio: int,
    window: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    compress, write = _empty_rows(seq_lens, compress_rows, write_rows)
    batch_size = len(seq_lens)
    share = max(1, cdiv(batch_size, MAX_PROGRAMS))
    launch(
        _plan_kernel,
        (cdiv(batch_size, share) + 1,),
        seq_lens.device,
        seq_lens,
        extend_lens,
        state_bases,
        compress,
        write,
        batch_size,
        share,
        num_tokens,
        compress_rows,
        write_rows,
        ring_size,
        ratio,
        window,
    )
    return compress, write


def _read_steps(seq_lens: torch.Tensor, extend_lens: torch.Tensor) -> list[tuple[int, int]]:
    """Return each request's (length, new tokens), checked on the host."""
    if seq_lens.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError("num_tokens is required while a CUDA graph is being captured")
    steps = list(zip(seq_lens.tolist(), extend_lens.tolist(), strict=True))
    for request, (length, new) in enumerate(steps):
        check_int(f"seq_lens[{request}]", length, 0)
        check_int(f"extend_lens[{request}]", new, 0, length)
    return steps


def _read_rings(state_bases: torch.Tensor, steps: list[tuple[int, int]], ring_size: int) -> int:
    """Check that the rings in use lie apart, and return where the last one ends."""
    bases = state_bases.tolist()
    for request, base in enumerate(bases):
        check_int(f"state_bases[{request}]", base, 0)
    used = sorted(base for base, (_, new) in zip(bases, steps, strict=True) if new)
    for base, following in itertools.pairwise(used):
        if following < base + ring_size:
            raise ValueError(
                f"state_bases {base} and {following} give rings of {ring_size} that overlap"
            )
    return used[-1] + ring_size if used else 0
