"""Prepare the one launch that refreshes a graph's metadata, once its schedules are proven."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from nsa_plugin.kernels.metadata.build import PreparedBuild
from nsa_plugin.metadata import Metadata, Mode, TopkLimits
from nsa_plugin.serving.dsa import stock
from nsa_plugin.serving.dsa.metadata.buffers import as_metadata, indexer_lengths, library_schedules
from nsa_plugin.serving.dsa.protocols import Backend, StockMetadata
from nsa_plugin.serving.log import warn_once
from nsa_plugin.verify.metadata import meaningful

Refresh = Callable[[torch.Tensor, torch.Tensor], None]
"""Takes a replay's `seq_lens` and `req_pool_indices`."""


def prepare_refresh(backend: Backend, metadata: StockMetadata, mode: Mode) -> Refresh:
    """Return the refresh for a `DSAMetadata`, whose contents are undefined until it is called.

    We compute the indexer's schedule and the top-k plan, and keep FlashMLA's as captured. Any of
    the three that differs from its library's on some probe is left to that library.
    """
    out = as_metadata(metadata, mode)
    ones, limits = torch.ones_like(out.cache_seqlens), stock.topk_limits(backend)

    def prepare(target: Metadata) -> PreparedBuild:
        return PreparedBuild(
            target,
            ones,
            ones - 1,
            backend.req_to_token,
            backend.dsa_index_topk,
            length_offset=stock.length_offset(backend),
            topk_limits=limits,
        )

    build = prepare(out)
    differing = _differing_schedules(backend, out, build, limits)
    # Blackwell's verify gives DeepGEMM a [batch, draft tokens] tensor of its own.
    shaped = metadata.paged_mqa_ctx_lens_2d
    if shaped is not None and shaped.data_ptr() == out.seqlens_expanded.data_ptr():
        shaped = None
    if shaped is not None:
        differing.add("indexer_schedule")
    if not differing:
        return build.__call__  # a bound method is quicker to call than an object
    for name in sorted(differing):
        warn_once(f"left to stock: {name}, because this library lays it out differently from ours")
    build = prepare(out.without(differing))

    def refresh(seq_lens: torch.Tensor, req_pool_indices: torch.Tensor) -> None:
        build(seq_lens, req_pool_indices)
        if shaped is not None:
            shaped.copy_(indexer_lengths(backend, out))
        for name, fresh in library_schedules(backend, out, differing).items():
            getattr(out, name).copy_(fresh)

    return refresh


def _differing_schedules(
    backend: Backend, out: Metadata, build: PreparedBuild, limits: TopkLimits
) -> set[str]:
    added = stock.length_offset(backend)
    if out.mode is Mode.TARGET_VERIFY:
        added += out.draft_tokens
    reserved = torch.zeros_like(out.cache_seqlens)
    differing = set()
    for cache_lengths in _probes(out.batch_size, out.rows_per_request, limits):
        build((cache_lengths - added).clamp(min=1).to(reserved.device), reserved)
        for name, fresh in library_schedules(backend, out, out.buffers()).items():
            if not torch.equal(meaningful(name, fresh), meaningful(name, getattr(out, name))):
                differing.add(name)
    return differing


def _probes(batch_size: int, width: int, limits: TopkLimits) -> Iterator[torch.Tensor]:
    """Yield cache lengths: padding, random ones of every size, and both sides of each limit."""
    random = torch.Generator().manual_seed(0)
    for longest in (1, 600, 5000, 50_000, 2**20):
        yield torch.randint(1, longest + 1, (batch_size,), generator=random, device="cpu")
    rows_before = torch.arange(batch_size, device="cpu") * width
    for threshold, most in limits:
        if most < batch_size * width:
            for longer in (most, most + 1):
                yield threshold + (longer - rows_before).clamp(0, width)
