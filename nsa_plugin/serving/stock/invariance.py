"""SGLang's batch-invariant replacements of torch's operators, which refuse float64."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from nsa_plugin.serving.stock.seam import calls

OPS = "sglang.srt.batch_invariant_ops.batch_invariant_ops"
_REASON = "The verifier needs torch's own operators, and ours must be registered with torch."
_IS_ON = calls(f"{OPS}.is_batch_invariant_mode_enabled", "", _REASON)
_DISABLE = calls(f"{OPS}.disable_batch_invariant_mode", "", _REASON)
_ENABLE = calls(f"{OPS}.enable_batch_invariant_mode", "enable_bmm", _REASON)
SEAMS = (_IS_ON, _DISABLE, _ENABLE)


@contextlib.contextmanager
def torchs_own_operators() -> Iterator[None]:
    """SGLang has such a context too, but on 0.5.17 it does not put its operators back.

    What is put back is what SGLang's module has by then.
    """
    if not _IS_ON():
        yield
        return
    bmm = torch.bmm
    _DISABLE()
    replaces_bmm = torch.bmm is not bmm
    try:
        yield
    finally:
        _ENABLE(enable_bmm=replaces_bmm)


@contextlib.contextmanager
def invariant_operators() -> Iterator[None]:
    """Undo `torchs_own_operators`, for a check that runs some of a deterministic model again."""
    if _IS_ON():
        yield
        return
    _ENABLE(enable_bmm=True)
    try:
        yield
    finally:
        _DISABLE()
