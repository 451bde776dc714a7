"""SGLang's forward modes and batches, in our terms."""

from __future__ import annotations

from types import SimpleNamespace

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from nsa_plugin.metadata import Mode
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.verify.report import Place

FORWARD_MODES = {
    Mode.DECODE: ForwardMode.DECODE,
    Mode.TARGET_VERIFY: ForwardMode.TARGET_VERIFY,
    Mode.DRAFT_EXTEND: ForwardMode.DRAFT_EXTEND_V2,
}
MODES = {theirs: ours for ours, theirs in FORWARD_MODES.items()} | {ForwardMode.IDLE: Mode.DECODE}
"""The modes that decode graphs serve. Every other is a prefill."""


def graph_batch(
    mode: Mode, seq_lens: torch.Tensor, req_pool_indices: torch.Tensor, size: int | None = None
) -> ForwardBatch:
    """Return a batch as SGLang's graph runners pass it, with no CPU copy of the lengths."""
    return SimpleNamespace(
        batch_size=len(seq_lens) if size is None else size,
        forward_mode=FORWARD_MODES[mode],
        seq_lens=seq_lens,
        req_pool_indices=req_pool_indices,
        seq_lens_cpu=None,
        seq_lens_sum=None,
        spec_info=None,
        encoder_lens=None,
        out_cache_loc=None,
        ragged_verify_layout=None,
    )


def place_of(batch: ForwardBatch, draft_step: int | None = None) -> Place:
    mode = MODES.get(batch.forward_mode)
    return Place(mode.value if mode else "prefill", batch.batch_size, draft_step)
