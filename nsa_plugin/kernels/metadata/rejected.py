"""Clear rejected drafts from the ratio-128 compressor's state, in all layers at once."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from nsa_plugin.kernels.common.checks import FLOAT, INDEX, check_int, check_tensor, claim_outputs
from nsa_plugin.kernels.common.launch import PreparedLaunch, address, launch
from nsa_plugin.kernels.metadata.rows import load_index, pick

BLOCK = tl.constexpr(1024)
MAX_LAYERS = 128


@triton.jit(
    do_not_specialize=[
        "req_pool_indices",
        "pool_step",
        "seq_lens",
        "seq_step",
        "accept_lens",
        "accept_step",
        "draft_tokens",
    ]
)
def _clear_rejected_kernel(
    req_pool_indices: tl.tensor,
    pool_step: tl.tensor,
    seq_lens: tl.tensor,
    seq_step: tl.tensor,
    accept_lens: tl.tensor,
    accept_step: tl.tensor,
    draft_tokens: tl.tensor,
    states: tl.tuple,
    rings: tl.tensor,
    RING: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    request, nth = tl.program_id(0) // draft_tokens, tl.program_id(0) % draft_tokens
    ring = load_index(req_pool_indices, pool_step, request, request >= 0)
    length = tl.maximum(load_index(seq_lens, seq_step, request, request >= 0), 0)
    accepted = load_index(accept_lens, accept_step, request, request >= 0)
    if (nth >= accepted) & (ring >= 0) & (ring < rings):
        row = ring.to(tl.int64) * RING + (length % RING + nth) % RING
        target = pick(states, tl.program_id(1)) + row * CHANNELS
        for block in tl.static_range(0, CHANNELS, BLOCK):
            channel = block + tl.arange(0, BLOCK)
            empty = tl.where(channel < CHANNELS // 2, 0.0, -float("inf"))
            tl.store(target + channel, empty, channel < CHANNELS)


def _fixed_arguments(states: Sequence[torch.Tensor], ring_size: int) -> tuple[Any, ...]:
    check_int("len(states)", len(states), 1, MAX_LAYERS)
    check_int("ring_size", ring_size, 1, 2**16)
    first = states[0]
    check_tensor("states[0]", first, [None, None], FLOAT)
    named = {f"states[{layer}]": state for layer, state in enumerate(states)}
    for name, state in named.items():
        check_tensor(name, state, first.shape, [first.dtype], first.device)
    claim_outputs(named, {})
    return tuple(states), len(first) // ring_size, ring_size, first.shape[1]


def _check_batch(device: torch.device, draft_tokens: int, **vectors: torch.Tensor) -> None:
    check_int("draft_tokens", draft_tokens, 1, 256)
    size = None
    for name, vector in vectors.items():
        check_tensor(name, vector, [size], INDEX, device)
        size = len(vector)


def _step(vector: torch.Tensor) -> int:
    """Return what `load_index` needs to know of a contiguous vector."""
    return 2 + (vector.itemsize == 8)


def clear_rejected_drafts(
    states: Sequence[torch.Tensor],
    req_pool_indices: torch.Tensor,
    seq_lens: torch.Tensor,
    accept_lens: torch.Tensor,
    draft_tokens: int,
    ring_size: int,
) -> None:
    """Give each rejected token's row of state values of 0 and scores of -inf, in one launch.

    Args:
        states: Each layer's [rows, channels]: values, then as many scores. Position p of request r
            has row r * ring_size + p % ring_size.
        req_pool_indices: [batch_size] int32 or int64. A request without a whole ring is skipped.
        seq_lens: [batch_size] int32 or int64 lengths before the drafts, clamped to [0, 2**31).
        accept_lens: [batch_size] int32 or int64: how many of its `draft_tokens` each request keeps.
    """
    fixed, device = _fixed_arguments(states, ring_size), states[0].device
    vectors = {
        "req_pool_indices": req_pool_indices,
        "seq_lens": seq_lens,
        "accept_lens": accept_lens,
    }
    _check_batch(device, draft_tokens, **vectors)
    batch = [each for vector in vectors.values() for each in (vector, _step(vector))]
    if len(seq_lens):
        grid = (len(seq_lens) * draft_tokens, len(states))
        launch(_clear_rejected_kernel, grid, device, *batch, draft_tokens, *fixed)


class PreparedClear:
    """`clear_rejected_drafts` for fixed states, compiled once. A call costs one raw launch."""

    def __init__(self, states: Sequence[torch.Tensor], ring_size: int) -> None:
        fixed, self._device = _fixed_arguments(states, ring_size), states[0].device
        ones = torch.ones(1, dtype=torch.int64, device=self._device)
        nothing_rejected = (*(ones, _step(ones)) * 3, 1)
        grid = (1, len(states))
        self._launch = PreparedLaunch(
            _clear_rejected_kernel, grid, self._device, nothing_rejected, fixed
        )

    def __call__(
        self,
        req_pool_indices: torch.Tensor,
        seq_lens: torch.Tensor,
        accept_lens: torch.Tensor,
        draft_tokens: int,
    ) -> None:
        _check_batch(
            self._device,
            draft_tokens,
            req_pool_indices=req_pool_indices,
            seq_lens=seq_lens,
            accept_lens=accept_lens,
        )
        if size := seq_lens.numel():
            self._launch.run(
                size * draft_tokens,
                address(req_pool_indices),
                _step(req_pool_indices),
                address(seq_lens),
                _step(seq_lens),
                address(accept_lens),
                _step(accept_lens),
                draft_tokens,
            )
