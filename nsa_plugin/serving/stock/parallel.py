"""SGLang's group of the ranks that split a layer's attention heads."""

from __future__ import annotations

import functools
from typing import Any

from nsa_plugin.serving.ranks.group import Group, LocalCopies


def attention_group(imitated_ranks: int) -> Group | None:
    """Return the group, or None if this rank has all of a batch's heads."""
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    if imitated_ranks > 1:
        if parallel.attn_tp_size > 1:
            raise ValueError("NSA_PLUGIN_IMITATE_RANKS is for one rank, but the server has more")
        return _imitation(imitated_ranks)
    return _group_of(parallel.attn_tp_group) if parallel.attn_tp_size > 1 else None


_imitation = functools.cache(LocalCopies)


@functools.cache
def _group_of(coordinator: Any) -> Group:
    """The target and the draft then share one."""
    return Group(coordinator.device_group, coordinator.cpu_group)
