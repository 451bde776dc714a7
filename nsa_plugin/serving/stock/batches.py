"""SGLang's forward modes and batches, in our terms."""

from __future__ import annotations

from types import SimpleNamespace

import torch

from nsa_plugin.metadata import Mode
from nsa_plugin.serving.stock.protocols import ForwardBatch, ForwardMode
from nsa_plugin.serving.stock.seam import reads
from nsa_plugin.verify.report import Place

_NAMES = {
    Mode.DECODE: "DECODE",
    Mode.TARGET_VERIFY: "TARGET_VERIFY",
    Mode.DRAFT_EXTEND: "DRAFT_EXTEND_V2",
}
_MODES = {name: mode for mode, name in _NAMES.items()} | {"IDLE": Mode.DECODE}
_FORWARD_MODES = {
    name: reads(
        f"sglang.srt.model_executor.forward_batch_info.ForwardMode.{name}",
        "Decode graphs serve this mode.",
    )
    for name in _MODES
}
SEAMS = tuple(_FORWARD_MODES.values())


def decode_mode(batch: ForwardBatch) -> Mode | None:
    """Return the batch's mode if decode graphs serve it. Every other batch is a prefill."""
    return _MODES.get(batch.forward_mode.name)


def is_prefill(forward_mode: ForwardMode | None) -> bool:
    return forward_mode is None or forward_mode.name not in _MODES


def forward_mode_of(mode: Mode) -> ForwardMode:
    return _FORWARD_MODES[_NAMES[mode]].get()


def graph_batch(
    mode: Mode, seq_lens: torch.Tensor, req_pool_indices: torch.Tensor, size: int | None = None
) -> ForwardBatch:
    """Return a batch as SGLang's graph runners pass it, with no CPU copy of the lengths."""
    return SimpleNamespace(
        batch_size=len(seq_lens) if size is None else size,
        forward_mode=forward_mode_of(mode),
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
    mode = decode_mode(batch)
    return Place(mode.value if mode else "prefill", batch.batch_size, draft_step)
