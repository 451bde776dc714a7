"""Everything that differs between SGLang releases, and the seams that must exist in each."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import torch
from packaging.version import Version

SGLANG = Version(version("sglang"))
OLDEST = Version("0.5.17")
RUN = (OLDEST, Version("0.5.23"))
"""The releases that the live-server tests have run on."""

_RECENT = Version("0.5.23") <= SGLANG

DSA = "sglang.srt.layers.attention.dsa_backend"
DSA_BACKEND = f"{DSA}.DeepseekSparseAttnBackend"
V4_BACKEND = "sglang.srt.layers.attention.deepseek_v4_backend.DeepseekV4AttnBackend"
DRAFT_FACTORIES = tuple(
    f"sglang.srt.speculative.draft_utils.DraftBackendFactory._create_dsa_{phase}_backend"
    for phase in ("decode", "prefill")
)
GRAPH_BACKENDS = tuple(
    f"sglang.srt.model_executor.runner_backend.{module}_cuda_graph_backend.{name}CudaGraphBackend"
    for module, name in (
        ("full", "Full"),
        ("breakable", "Breakable"),
        ("tc_piecewise", "TcPiecewise"),
    )
)
SERVER_INFO = "sglang.srt.managers.scheduler.Scheduler.get_internal_state"
SAMPLERS = (
    "sglang.srt.layers.sampler.Sampler.forward",
    "sglang.srt.speculative.eagle_worker_v2.renorm_draft_probs",
    "sglang.srt.speculative.eagle_worker_v2.sample_draft_proposal",
)
SEAMS = (
    *(
        f"{DSA_BACKEND}.{method}"
        for method in (
            *("init_cuda_graph_state", "init_forward_metadata_out_graph"),
            *("_build_paged_mqa_schedule_2d_ctx_lens", "_refresh_paged_mqa_schedule_metadata"),
            *("_build_topk_v2_plan", "_compute_flashmla_metadata"),
            *("_get_fused_topk_page_table", "get_topk_transform_method"),
        )
    ),
    f"{DSA}.DeepseekSparseAttnMultiStepBackend.init_forward_metadata_out_graph",
    *(
        f"{V4_BACKEND}.{method}"
        for method in (
            *("forward_unified", "forward_core_compressor", "forward_indexer_compressor"),
            *("_forward_compress_all_in_one", "_get_paged_compress_metadata"),
        )
    ),
    *DRAFT_FACTORIES,
    *(f"{backend}.{method}" for backend in GRAPH_BACKENDS for method in ("capture_one", "replay")),
    SERVER_INFO,
    *SAMPLERS,
)

FIELD_NAMES = {
    "cache_seqlens": "cache_seqlens_int32",
    "cu_seqlens_k": "cu_seqlens_k",
    "seqlens_expanded": "dsa_seqlens_expanded",
    "sparse_seqlens": "dsa_cache_seqlens_int32",
    "sparse_cu_seqlens_k": "dsa_cu_seqlens_k",
    "page_table": "real_page_table",
    "token_table": "page_table_1",
    "indexer_schedule": "paged_mqa_schedule_metadata",
    "topk_plan": "topk_v2_plan",
}
"""`Metadata`'s fields as `DSAMetadata` names them."""

TOPK_LIMITS = (
    (65536, 30),
    (98304, 45 if _RECENT else 48),
    (131072, 60),
    (196608, 80),
    (262144, 112),
    (393216, 128),
)
"""The top-k planner's thresholds on Hopper."""

OWN_CHAIN = "dsa_draft_attends_to_own_chain"
"""The model option under which each draft step is a token longer than the last (1.0.1)."""

MAX_V4_DRAFT_TOKENS = 9 if _RECENT else 4


def require_supported() -> None:
    if SGLANG < OLDEST:
        raise RuntimeError(f"nsa_plugin needs SGLang {OLDEST} or newer, but {SGLANG} is installed")


def require_seams() -> None:
    """Stop with the name of the first seam that this SGLang lacks."""
    for seam in SEAMS:
        try:
            pkgutil.resolve_name(seam)
        except (ImportError, AttributeError) as error:
            raise RuntimeError(f"nsa_plugin cannot run on SGLang {SGLANG}: no {seam}") from error
    fields = pkgutil.resolve_name(f"{DSA}.DSAMetadata").__dataclass_fields__
    for name in (*FIELD_NAMES.values(), "flashmla_metadata", "paged_mqa_ctx_lens_2d"):
        if name not in fields:
            raise RuntimeError(f"nsa_plugin cannot run on SGLang {SGLANG}: no DSAMetadata.{name}")


def require_v4_draft_depth(draft_tokens: int | None) -> None:
    if (draft_tokens or 0) > MAX_V4_DRAFT_TOKENS:
        reason = (
            "a deeper draft overwrites tokens that the same step reads from the 16-slot ring"
            if _RECENT
            else "its planner keeps only the last 4 draft tokens, so a rollback would lose state"
        )
        raise ValueError(
            f"--speculative-num-draft-tokens is {draft_tokens}, but nsa_plugin serves DeepSeek-V4 "
            f"on SGLang {SGLANG} with at most {MAX_V4_DRAFT_TOKENS}: {reason}"
        )


def resolver() -> str:
    """Return the method that turns the operator's flags into the server's configuration."""
    path = "sglang.srt.server_args.ServerArgs"
    deferred = hasattr(pkgutil.resolve_name(path), "resolve_once")
    return f"{path}.{'resolve_once' if deferred else '__post_init__'}"


def hf_config(server_args: Any) -> Any:
    if hasattr(server_args, "get_model_config"):
        return server_args.get_model_config().hf_config
    from sglang.srt.arg_groups.model_override_base import model_config_of

    return model_config_of(server_args).hf_config


def draft_factory(runner: Any, steps: int) -> Any:
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    return DraftBackendFactory(*(() if _RECENT else (runner.server_args,)), runner, 1, steps)


def backend_in(created: Any) -> Any:
    """Return the backend from a draft factory's result, which may be (name, backend)."""
    return created[1] if isinstance(created, tuple) else created


def page_size(backend: Any) -> int:
    return getattr(backend, "physical_page_size", None) or backend.real_page_size


def length_offset(backend: Any) -> int:
    """Return the tokens that a draft step adds to every length under `OWN_CHAIN`."""
    return getattr(backend, "draft_decode_len", 0)


@functools.cache
def uses_topk_plan(rows: int, device: torch.device) -> bool:
    """From 0.5.23 on, the plan of a small or very large batch is neither written nor read."""
    if not _RECENT or device.type != "cuda":
        return True
    from sglang.kernels.ops.attention.dsv4.topk import plan_topk_v2

    lengths = torch.ones(rows, dtype=torch.int32, device=device)
    return bool(plan_topk_v2(lengths, out=lengths.new_zeros(rows + 1, 2))[0, 0])


def uses_glue_graph() -> bool:
    from sglang.srt.environ import envs

    switch = getattr(envs, "SGLANG_ENABLE_METADATA_GLUE_GRAPH", None)
    return switch is not None and switch.get()


def foreign_layout(backend: Any) -> str | None:
    """Name the feature, if any, under which a DSA backend's metadata is not what we build."""
    runner_ids = getattr(backend, "runner_ids", None)
    features = {
        "ROCm": torch.version.hip is not None,
        "pooled index keys": getattr(backend, "dsa_index_kpool", 1) > 1,
        "decode context parallelism": (
            max(getattr(backend, "dcp_size", 1), getattr(backend, "attn_dcp_size", 1)) > 1
            or getattr(backend, "dsa_shards_index_k", False)
        ),
        "a sharded KV cache": getattr(backend, "_kv_shard_pool", None) is not None,
        "translated KV page ids": runner_ids is not None and runner_ids.reads_are_translated,
    }
    return next((name for name, present in features.items() if present), None)


@contextlib.contextmanager
def without_tables(backend: Any) -> Iterator[None]:
    """Show stock a context of no tokens, so that the tables which it allocates are empty."""
    empty = {"req_to_token": backend.req_to_token[:, :0], "max_kv_len": 0}
    saved = {name: getattr(backend, name) for name in empty if name in vars(backend)}
    vars(backend).update({name: empty[name] for name in saved})
    try:
        yield
    finally:
        vars(backend).update(saved)


def foreign_store(call: dict[str, Any]) -> str | None:
    """Name the cache format, if any, that a V4 compressor call needs and we do not write."""
    layout = getattr(call.get("kv_layout"), "value", "v4")
    formats = {
        "the FP4 indexer cache": call.get("use_fp4_indexer"),
        "the bf16 cache": call.get("bf16_store"),
        "the two-buffer FP8 cache": call.get("fp8_2buff"),
        f"the {layout} cache layout": layout != "v4",
    }
    return next((name for name, needed in formats.items() if needed), None)
