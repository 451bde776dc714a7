"""What we read from SGLang's objects, whatever the model family."""

from __future__ import annotations

from typing import Any, Protocol

import torch


class ServerArgs(Protocol):
    model_path: str
    attention_backend: str | None


class PhaseGraphs(Protocol):
    backend: str
    bs: list[int]
    """In prefill, each graph's tokens."""
    max_bs: int | None


class GraphConfig(Protocol):
    prefill: PhaseGraphs
    decode: PhaseGraphs


class ResolvedFlags(Protocol):
    """The flags once SGLang has filled in its defaults and the model's overrides."""

    attention_backend: str
    speculative_algorithm: str | None
    speculative_num_draft_tokens: int | None
    speculative_draft_attention_backend: str | None
    speculative_eagle_topk: int | None
    speculative_adaptive: bool
    speculative_adaptive_config: str | None
    enable_deterministic_inference: bool
    enable_metrics: bool
    device: str
    cuda_graph_config: GraphConfig
    debug_cuda_graph: bool
    chunked_prefill_size: int
    page_size: int
    max_total_tokens: int | None
    enable_return_indexer_topk: bool
    tp_size: int
    dp_size: int
    pp_size: int
    ep_size: int
    attn_cp_size: int
    dcp_size: int
    moe_a2a_backend: str
    enable_lora: bool | None
    lora_paths: object
    enable_two_batch_overlap: bool
    enable_torch_compile: bool
    enable_memory_saver: bool
    enable_hisparse: bool
    enable_nvidia_megakernel: bool
    enable_multi_layer_eagle: bool
    enable_deepseek_v4_fp4_indexer: bool
    quantization: str | None
    kv_cache_dtype: str
    dsa_prefill_backend: str
    dsa_decode_backend: str
    dsa_topk_backend: str
    disaggregation_mode: str


class HfConfig(Protocol):
    architectures: list[str]
    num_hidden_layers: int
    hidden_size: int


class ModelConfig(Protocol):
    hf_config: HfConfig
    hf_text_config: Any
    dtype: torch.dtype
    num_attention_heads: int
    v_head_dim: int
    is_multimodal: bool


class ModelRunner(Protocol):
    server_args: ServerArgs
    model_config: ModelConfig
    model: torch.nn.Module
    device: str
    is_draft_worker: bool


class DraftFactory(Protocol):
    draft_model_runner: ModelRunner


class ForwardMode(Protocol):
    name: str

    def is_idle(self) -> bool: ...
    def is_extend_without_speculative(self) -> bool: ...


class ForwardBatch(Protocol):
    forward_mode: ForwardMode
    batch_size: int
    seq_lens: torch.Tensor
    req_pool_indices: torch.Tensor
    out_cache_loc: torch.Tensor
    seq_lens_cpu: torch.Tensor
    extend_seq_lens: torch.Tensor
    extend_seq_lens_cpu: list[int]
    extend_prefix_lens_cpu: list[int]
    global_num_tokens_cpu: list[int] | None
    spec_info: Any

    def contains_mm_inputs(self) -> bool: ...


class StateReply(Protocol):
    """The scheduler's answer to /server_info."""

    internal_state: dict[str, object]
