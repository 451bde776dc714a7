"""Stock's kernels behind our ops' signatures, and as much of a server as they need."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from types import SimpleNamespace

import torch
from sglang.kernels.ops.attention import dsv4
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from sglang.srt.runtime_context import get_context, get_parallel

from nsa_plugin.metadata import Metadata, Mode
from nsa_plugin.serving.dsa.stock import FIELD_NAMES
from nsa_plugin.serving.stock.batches import graph_batch


@contextlib.contextmanager
def model_runner(
    req_to_token: torch.Tensor,
    draft_tokens: int | None = None,
    *,
    fp8: bool = False,
    index_topk: int = 2048,
    heads: int = 64,
    **server_args: object,
) -> Iterator[SimpleNamespace]:
    """Yield as much of a DeepSeek-V3.2 model runner as a DSA backend needs for its metadata."""
    kernel = "flashmla_kv" if fp8 else "flashmla_sparse"
    flags = {
        "attention_backend": "dsa",
        "dsa_prefill_backend": kernel,
        "dsa_decode_backend": kernel,
        "speculative_num_draft_tokens": draft_tokens,
        "speculative_eagle_topk": 1 if draft_tokens else None,
    }
    config = SimpleNamespace(architectures=["DeepseekV32ForCausalLM"], index_topk=index_topk)
    dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
    with (
        get_context().override_server_args(**flags | server_args) as resolved,
        get_parallel().override(attn_tp_size=1, attn_cp_size=1, attn_dcp_size=1, attn_dcp_rank=0),
    ):
        yield SimpleNamespace(
            server_args=resolved,
            device=str(req_to_token.device),
            model=torch.nn.Module(),
            page_size=64,
            kv_cache_dtype=dtype,
            is_draft_worker=False,
            draft_attention_backend=None,
            max_running_requests=len(req_to_token),
            hisparse_coordinator=None,
            runner_ids=None,
            req_to_token_pool=SimpleNamespace(
                req_to_token=req_to_token, size=len(req_to_token), row_width=req_to_token.shape[1]
            ),
            token_to_kv_pool=SimpleNamespace(
                dsa_kv_cache_store_fp8=fp8,
                kv_cache_dim=656 if fp8 else 576,
                kv_scale_ue8m0=False,
                dtype=dtype,
            ),
            model_config=SimpleNamespace(
                hf_config=config,
                hf_text_config=config,
                context_len=req_to_token.shape[1],
                num_attention_heads=heads,
                is_multimodal=False,
                dtype=torch.bfloat16,
                v_head_dim=128,
                qk_nope_head_dim=128,
                qk_rope_head_dim=64,
                kv_lora_rank=512,
            ),
        )


def stock_build_metadata(
    out: Metadata,
    seq_lens: torch.Tensor,
    req_pool_indices: torch.Tensor,
    req_to_token: torch.Tensor,
    index_topk: int,
    extend_lens: None = None,
) -> None:
    """`build_metadata` by stock's fused replay path, which has no ragged form."""
    with model_runner(req_to_token, out.draft_tokens, index_topk=index_topk) as runner:
        backend = DeepseekSparseAttnBackend(runner)
        backend.init_cuda_graph_state(out.batch_size, out.rows)
        batch = graph_batch(out.mode, seq_lens, req_pool_indices)
        backend.init_forward_metadata_out_graph(batch, in_capture=True)
        ours = {FIELD_NAMES[name]: buffer for name, buffer in out.buffers().items()}
        if out.mode is Mode.DECODE:
            ours["dsa_seqlens_expanded"] = out.cache_seqlens  # one tensor to stock
        layout = dataclasses.replace(backend.forward_metadata, **ours)
        backend.decode_cuda_graph_metadata[out.batch_size] = layout
        backend.init_forward_metadata_out_graph(batch)
        out.seqlens_expanded.copy_(layout.dsa_seqlens_expanded)


def stock_compress_into_cache(
    kv_score: torch.Tensor,
    state: torch.Tensor,
    groups: torch.Tensor,
    writes: torch.Tensor | None,
    ape: torch.Tensor,
    norm_weight: torch.Tensor,
    freqs_cis: torch.Tensor,
    out_loc: torch.Tensor,
    cache: torch.Tensor,
    *,
    ratio: int,
    page_size: int,
    eps: float = 1e-6,
    **hints: object,
) -> None:
    """`compress_into_cache` by stock's pooling and norm-RoPE-store kernels."""
    if writes is None:
        plan = dsv4.CompressorDecodePlan(ratio, groups)
    else:
        plan = dsv4.CompressorPrefillPlan(ratio, groups, writes)
    head, pages = len(norm_weight), state.view(-1, ratio, state.shape[1])
    rows = dsv4.compress_forward(
        pages, kv_score, ape.view(-1, head), plan, head_dim=head, compress_ratio=ratio
    )
    dsv4.compress_norm_rope_store(
        rows,
        plan,
        norm_weight=norm_weight,
        norm_eps=eps,
        freq_cis=freqs_cis,
        out_loc=out_loc,
        kvcache=cache,
        page_size=page_size,
    )
