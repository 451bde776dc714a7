"""SGLang's group of the ranks that split a layer's attention heads."""

from __future__ import annotations

from typing import Any

from nsa_plugin.serving.stock.seam import calls

PARALLEL = calls("sglang.srt.runtime_context.get_parallel", "", "It has the groups of ranks.")


def attention_coordinator() -> Any:
    """Return SGLang's object for the group, or None if this rank has all of a batch's heads."""
    parallel = PARALLEL()
    return parallel.attn_tp_group if parallel.attn_tp_size > 1 else None
