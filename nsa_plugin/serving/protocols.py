"""What we read from SGLang's objects, whatever the model family."""

from __future__ import annotations

from typing import Protocol

import torch


class ServerArgs(Protocol):
    model_path: str
    speculative_draft_attention_backend: str | None


class ResolvedFlags(Protocol):
    """The flags once SGLang has filled in its defaults and the model's overrides."""

    attention_backend: str
    speculative_num_draft_tokens: int | None


class HfConfig(Protocol):
    architectures: list[str]
    num_hidden_layers: int


class ModelConfig(Protocol):
    hf_config: HfConfig


class ModelRunner(Protocol):
    server_args: ServerArgs
    model_config: ModelConfig
    is_draft_worker: bool


class DraftFactory(Protocol):
    draft_model_runner: ModelRunner

    def create_decode_backend(self) -> object: ...
    def create_draft_extend_backend(self) -> object: ...


class ForwardMode(Protocol):
    def is_target_verify(self) -> bool: ...


class ForwardBatch(Protocol):
    forward_mode: ForwardMode
    batch_size: int
    seq_lens: torch.Tensor
    req_pool_indices: torch.Tensor


class StateReply(Protocol):
    """The scheduler's answer to /server_info."""

    internal_state: dict[str, object]
