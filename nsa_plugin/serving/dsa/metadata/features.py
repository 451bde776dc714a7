"""The seams of the replay metadata. They are read before its backends are imported."""

from nsa_plugin.serving.dsa.stock import BACKEND, FIELD_NAMES, METADATA, MODULE
from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.stock import drafts
from nsa_plugin.serving.stock.seam import calls, overrides, reads, wraps, writes

_DRAFT_BACKEND = f"{MODULE}.DeepseekSparseAttnMultiStepBackend"
_SCHEDULES = "Our schedules are compared with the library's when a graph is captured."
_FACTORY = "The draft's backends are built without asking the registry."

EAGER_METADATA = overrides(
    f"{BACKEND}.init_forward_metadata", "forward_batch", "A batch outside decode graphs is counted."
)
REFRESH = overrides(
    f"{BACKEND}.init_forward_metadata_out_graph",
    "forward_batch, in_capture",
    "One launch refreshes a graph's metadata. The verifier wraps it too.",
)
NO_TOKEN_TABLE = writes(
    f"{BACKEND}.dsa_drop_wide_page_table", "Graphs keep a table of pages, and none of tokens."
)
TOKEN_TABLE = writes(
    f"{BACKEND}.req_to_token", "Stock sees it empty while it allocates its graphs' tables."
)
MAX_CONTEXT = writes(
    f"{BACKEND}.max_kv_len|req_to_token", "Newer releases size those tables by this instead."
)
OWN_SCHEDULE = writes(
    f"{METADATA}.flashmla_metadata", "Each graph gets its own FlashMLA schedule, filled once."
)
FUSED_TOPK = writes(
    f"{BACKEND}.use_fused_topk", "It is set for a call whose positions we have turned into slots."
)
INDEXER_SCHEDULE = calls(
    f"{BACKEND}._refresh_paged_mqa_schedule_metadata",
    "metadata, seqlens_32_2d",
    "It asks DeepGEMM for the indexer's schedule.",
)
ATTENTION_CALLS = tuple(
    overrides(
        f"{BACKEND}.{name}",
        "q, k, v, layer, forward_batch, ...",
        "It tells us the layer and the batch, which stock does not pass on.",
    )
    for name in ("forward_decode", "forward_extend")
)
COUNTING = (EAGER_METADATA, REFRESH, *ATTENTION_CALLS)
"""What every backend of ours overrides, with our metadata or without."""
DRAFT_FACTORIES = {
    "draft": wraps(f"{drafts.FACTORY}._create_dsa_decode_backend", "", _FACTORY),
    "draft_extend": wraps(f"{drafts.FACTORY}._create_dsa_prefill_backend", "", _FACTORY),
}

REPLAY_METADATA = Feature(
    "fused replay metadata",
    (
        *COUNTING,
        NO_TOKEN_TABLE,
        TOKEN_TABLE,
        MAX_CONTEXT,
        OWN_SCHEDULE,
        overrides(
            f"{BACKEND}.init_cuda_graph_state",
            "max_bs, max_num_tokens",
            "It allocates the graphs' buffers, without the token table.",
        ),
        reads(
            f"{BACKEND}._apply_cuda_graph_metadata",
            "It is stock's refresh, whose results ours must equal.",
            mirrored=True,
        ),
        calls(
            f"{BACKEND}._build_paged_mqa_schedule_2d_ctx_lens",
            "forward_mode, cache_seqlens_int32, seqlens_expanded, batch_size",
            _SCHEDULES,
        ),
        INDEXER_SCHEDULE,
        calls(f"{BACKEND}._build_topk_v2_plan", "seqlens_expanded", _SCHEDULES),
        calls(f"{BACKEND}._compute_flashmla_metadata", "cache_seqlens, seq_len_q", _SCHEDULES),
        *(
            reads(f"{METADATA}.{field}", "It is one of the buffers that we fill.")
            for field in (*FIELD_NAMES.values(), "paged_mqa_ctx_lens_2d")
        ),
        reads(f"{MODULE}.DSAFlashMLAMetadata", "It holds FlashMLA's schedule."),
    ),
)
DRAFT_METADATA = Feature(
    "the draft's replay metadata",
    (
        *DRAFT_FACTORIES.values(),
        overrides(
            f"{_DRAFT_BACKEND}.init_cuda_graph_state",
            "max_bs, max_num_tokens",
            "Draft steps share one set of buffers.",
            mirrored=True,
        ),
        overrides(
            f"{_DRAFT_BACKEND}.init_forward_metadata_out_graph",
            "forward_batch, in_capture",
            "One launch refreshes them for all steps.",
            mirrored=True,
        ),
    ),
)
SLOT_GATHERING = Feature(
    "slots gathered through the page table",
    (
        FUSED_TOPK,
        overrides(
            f"{BACKEND}._get_fused_topk_page_table", "topk_indices", "Those slots pass unchanged."
        ),
    ),
)
