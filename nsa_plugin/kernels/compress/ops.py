"""The compressor's two entry points: rows from a ring, and SGLang's caches from its paged state."""

from __future__ import annotations

import torch

from nsa_plugin.kernels.common.checks import (
    FLOAT,
    INDEX,
    INT32,
    check_int,
    check_tensor,
    claim_outputs,
)
from nsa_plugin.kernels.common.operators import operator
from nsa_plugin.kernels.compress.kernel import launch_compress
from nsa_plugin.kernels.compress.plan import CompressPlan, window_size
from nsa_plugin.kernels.compress.steps import PAGED_DECODE, PAGED_EXTEND, RING
from nsa_plugin.kernels.layouts import INDEX_FP8, V4_FP8

TOKEN_BYTES = {cache.channels: cache.token_bytes for cache in (INDEX_FP8, V4_FP8)}
"""A compressed token takes so many bytes of the index or attention cache, by head size."""


def _check_eps(eps: object) -> None:
    if not isinstance(eps, (int, float)) or not 0 <= eps <= 1e6:
        raise ValueError(f"eps must be a number from 0 to 1e6, got {eps!r}")


def _check_operands(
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
    head = norm_weight.shape[0]
    if head not in heads:
        raise ValueError(f"norm_weight must have one of the head sizes {heads}, got {head}")
    width = head * (2 if ratio == 4 else 1)
    check_tensor("kv_score", kv_score, [None, 2 * width], FLOAT)
    device = kv_score.device
    if norm_weight.device != device:
        raise ValueError(f"norm_weight must be on {device}, got {norm_weight.device}")
    check_tensor("state", state, [None, 2 * width], FLOAT, device)
    check_tensor("ape", ape, [ratio, width], FLOAT, device)
    check_tensor("freqs_cis", freqs_cis, [None, None], (torch.complex64,), device)
    if 2 * freqs_cis.shape[1] > head:
        raise ValueError(f"freqs_cis rotates {2 * freqs_cis.shape[1]} channels of only {head}")
    return head


def compress_attention(
    kv_score: torch.Tensor,
    state: torch.Tensor,
    plan: CompressPlan,
    ape: torch.Tensor,
    norm_weight: torch.Tensor,
    freqs_cis: torch.Tensor,
    eps: float = 1e-6,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Pool each group that closes in this step into one row, and keep the new tokens in `state`.

    With head size d (128, 256 or 512), c is 2 with overlap and 1 without. Padding rows of the
    plan give zeros and change no state. A row that points outside the tensors is an error if the
    plan is exact, and otherwise counts as padding.

    Args:
        kv_score: [tokens, 2 * c * d]: each new token's kv, then its scores, packed by request.
        state: [slots, 2 * c * d]: the rings of earlier tokens, updated in place.
        plan: From `plan_compress`.
        ape: [ratio, c * d]: the bias added to the scores, by position in the group.
        norm_weight: [d]: the gain of the RMS norm.
        freqs_cis: [max_position, rope_dim / 2] complex64.
        eps: The norm's epsilon.
        out: [len(plan.compress), d], by default a new tensor of `kv_score`'s dtype.
    """
    if not isinstance(plan, CompressPlan):
        raise ValueError(f"plan must be a CompressPlan, got {type(plan).__name__}")
    _check_eps(eps)
    check_int("plan.ring_size", plan.ring_size, window_size(plan.ratio, plan.overlap))
    head = _check_operands(
        kv_score, state, ape, norm_weight, freqs_cis, plan.ratio, (128, 256, 512)
    )
    check_tensor("plan.compress", plan.compress, [None, 5], INT32, kv_score.device)
    check_tensor("plan.write", plan.write, [None, 5], INT32, kv_score.device)
    if len(kv_score) < plan.num_tokens:
        raise ValueError(f"kv_score has {len(kv_score)} tokens, the plan {plan.num_tokens}")
    if len(state) < plan.ring_size and len(plan.write):
        raise ValueError(f"state has {len(state)} rows, less than one ring of {plan.ring_size}")
    if len(state) < plan.state_rows:
        raise ValueError(
            f"state has {len(state)} rows, but the plan's rings need {plan.state_rows}"
        )
    if len(freqs_cis) < plan.positions:
        raise ValueError(
            f"freqs_cis has {len(freqs_cis)} positions, but the plan needs {plan.positions}"
        )
    if out is not None:
        check_tensor("out", out, [len(plan.compress), head], FLOAT, kv_score.device)
    rows = (plan.compress, plan.write, plan.ring_size, plan.disjoint)
    # Torch 2.11's Inductor cannot lower an operator that mutates and has a complex argument.
    freqs = torch.view_as_real(freqs_cis)
    return _compress_attention(kv_score, state, *rows, ape, norm_weight, freqs, eps, out=out)


def _empty_rows(
    kv_score: torch.Tensor, groups: torch.Tensor, norm_weight: torch.Tensor, **_: object
) -> torch.Tensor:
    return kv_score.new_empty(groups.shape[0], norm_weight.shape[0])


@operator(_empty_rows, mutates=("state",))
def _compress_attention(
    kv_score: torch.Tensor,
    state: torch.Tensor,
    groups: torch.Tensor,
    writes: torch.Tensor,
    ring_size: int,
    disjoint: bool,
    ape: torch.Tensor,
    norm_weight: torch.Tensor,
    freqs: torch.Tensor,
    eps: float,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    if out is None:
        outputs, out = {"state": state}, _empty_rows(kv_score, groups, norm_weight)
    else:
        outputs = {"state": state, "out": out}
    inputs = {"kv_score": kv_score, "ape": ape, "norm_weight": norm_weight, "freqs_cis": freqs}
    claim_outputs(outputs, inputs | {"plan.compress": groups, "plan.write": writes})
    launch_compress(
        groups,
        writes,
        kv_score,
        state,
        ape,
        norm_weight,
        freqs,
        eps,
        layout=RING.value,
        disjoint=disjoint,
        out=out,
        ring_size=ring_size,
    )
    return out


def compress_into_cache(
    kv_score: torch.Tensor,
    state: torch.Tensor,
    groups: torch.Tensor,
    writes: torch.Tensor | None,
    ape: torch.Tensor,
    norm_weight: torch.Tensor,
    freqs_cis: torch.Tensor,
    out_loc: torch.Tensor,
    cache: torch.Tensor,
    *,
    ratio: int,
    page_size: int,
    eps: float = 1e-6,
    disjoint: bool = False,
    mailbox: torch.Tensor | None = None,
    invariant: bool = False,
) -> None:
    """`compress_attention` under SGLang's plans, quantised straight into one of its caches.

    Args:
        groups: [rows, 16] uint8: SGLang's decode plan, or the compress half of its prefill plan.
        writes: [rows, 8] uint8: the write half of a prefill plan. None for decode.
        ape: As SGLang holds it after loading: [window, d] viewed as [ratio, c * d].
        out_loc: [tokens]: the cache slot of the group that each token closes.
        cache: [pages, bytes] uint8. Head size 128 is the indexer's, 512 attention's.
        page_size: Compressed tokens in a page.
        disjoint: No state slot is both read and written. Decode steps always are. The
            caller answers for this: if it is false, rows are pooled from overwritten tokens.
        mailbox: int32 zeros, left as zeros. At ratio 128, d of them for each row of `groups`
            save a launch. Calls that may run at the same time need one each.
        invariant: Sum in a fixed order, so that a row's bits depend on its own tokens alone.
    """
    window_size(ratio, ratio == 4)
    _check_eps(eps)
    head = _check_operands(kv_score, state, ape, norm_weight, freqs_cis, ratio, tuple(TOKEN_BYTES))
    device, tokens = kv_score.device, kv_score.shape[0]
    check_tensor("groups", groups, [None, 16], (torch.uint8,), device)
    if writes is not None:
        check_tensor("writes", writes, [None, 8], (torch.uint8,), device)
    check_tensor("out_loc", out_loc, [None], INDEX, device)
    check_tensor("cache", cache, [None, None], (torch.uint8,), device)
    check_int("page_size", page_size, 1, cache.shape[1] // TOKEN_BYTES[head])
    if cache.shape[1] % 4 or cache.data_ptr() % 4:
        raise ValueError("cache's pages must be aligned to 4 bytes")
    if head == V4_FP8.channels and 2 * freqs_cis.shape[1] != V4_FP8.rope_channels:
        raise ValueError(f"freqs_cis must rotate 64 channels, got {2 * freqs_cis.shape[1]}")
    outputs = {"state": state, "cache": cache}
    if mailbox is not None:
        check_tensor("mailbox", mailbox, [None], INT32, device)
        outputs["mailbox"] = mailbox
    inputs = {"kv_score": kv_score, "ape": ape, "norm_weight": norm_weight, "freqs_cis": freqs_cis}
    claim_outputs(outputs, {**inputs, "groups": groups, "writes": writes, "out_loc": out_loc})
    launch_compress(
        groups.view(torch.int32),
        (groups if writes is None else writes).view(torch.int32),
        kv_score if tokens <= out_loc.shape[0] else kv_score[: len(out_loc)],
        state,
        ape,
        norm_weight,
        torch.view_as_real(freqs_cis),
        eps,
        layout=(PAGED_DECODE if writes is None else PAGED_EXTEND).value,
        disjoint=disjoint or writes is None,
        out=cache,
        out_loc=out_loc,
        page_size=page_size,
        mailbox=mailbox,
        invariant=invariant,
    )
