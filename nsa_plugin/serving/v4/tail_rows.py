"""Under V4.1's bounded replay, the later layers see only the last rows of each request.

Before a prefill graph, stock lists the requests of those rows in a way that waits for the GPU. The
host could then not prepare a prompt's next chunk while this one runs. Stock keeps a list that is
already there, so we make it first.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import overrides, reads, writes
from nsa_plugin.serving.v4.graph_break import AttentionInGraphs
from nsa_plugin.serving.v4.model import V41Model
from nsa_plugin.serving.v4.stock import BACKEND, MODULE, V41_FORM

_REASON = "Under bounded replay, we list a prefill graph's last rows without waiting for the GPU."
_POOL_ROWS, _POSITIONS = (
    writes(f"{MODULE}.DSV4Metadata.{name}", _REASON, **V41_FORM)
    for name in ("low_ratio_req_indices", "low_ratio_pos_i64")
)


class TailRowsInGraphs(Feature[V41Model]):
    name, switch, needs = "bounded replay's rows without a wait", "prefill", (AttentionInGraphs,)
    seams = (
        overrides(f"{BACKEND}.init_forward_metadata_prefill", "...", _REASON, **V41_FORM),
        reads(f"{BACKEND}._build_late_layer_tail_metadata", _REASON, mirrored=True, **V41_FORM),
        _POOL_ROWS,
        _POSITIONS,
    )

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        is_bounded = getattr(launch.flags, "enable_decoder_swa_bounded_replay", False)
        return bool(is_bounded) and launch.has_prefill_graphs and not launch.is_draft

    def list_rows(self, metadata: Any, call: Mapping[str, Any]) -> None:
        """Stock made `metadata` from `call`. Rows of padding count towards the last request."""
        is_tail = call.get("swa_replay_start") is not None and call["use_prefill_cuda_graph"]
        if not is_tail or metadata.low_ratio_req_indices is not None:
            return
        rows, counts = len(call["out_cache_loc"]), call["extend_seq_lens"].clone()
        counts[-1:] += rows - call["num_tokens"]
        pool_rows = call["req_pool_indices"].long().repeat_interleave(counts, output_size=rows)
        changes.write(metadata, _POOL_ROWS, pool_rows)
        changes.write(metadata, _POSITIONS, metadata.core_attn_metadata.positions.long())
