"""The seams of the replay metadata that more than one module uses."""

from nsa_plugin.serving.dsa.stock import BACKEND
from nsa_plugin.serving.stock.seam import calls, overrides

REFRESH = overrides(
    f"{BACKEND}.init_forward_metadata_out_graph",
    "forward_batch, in_capture",
    "One launch refreshes a graph's metadata. The verifier wraps it too.",
)
INDEXER_SCHEDULE = calls(
    f"{BACKEND}._refresh_paged_mqa_schedule_metadata",
    "metadata, seqlens_32_2d",
    "It asks DeepGEMM for the indexer's schedule.",
)
