"""Where stock builds these models' sparse backends. Every SGLang process imports this module."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.factories import Serve, role_of
from nsa_plugin.serving.stock.protocols import ForwardBatch, ModelConfig, ModelRunner
from nsa_plugin.serving.stock.seam import Seam, reads, wraps

FORM: dict[str, Any] = {"since": "1.0.1", "differs_before": True}
"""Options for the family's seams, which earlier releases were still reshaping."""
_SETUP = "sglang.srt.model_executor.model_runner_components.attention_backend_setup"
WRAPPER = wraps(
    f"{_SETUP}.attn_backend_wrapper",
    "runner, full_attn_backend",
    "It builds a block-sparse model's backend, beside whichever dense one the flags name.",
)
_OUTPUT = reads(
    "sglang.srt.model_executor.forward_batch_info.ForwardBatch._attn_output",
    "In a prefill graph's break, attention writes straight into it.",
    optional=True,
)
SEAMS = (WRAPPER, _OUTPUT)


def output_place(forward_batch: ForwardBatch) -> torch.Tensor | None:
    return getattr(forward_batch, "_attn_output", None)


def is_minimax(model_config: ModelConfig) -> bool:
    return _architecture(model_config).startswith("MiniMaxM3Sparse")


def is_qwen(model_config: ModelConfig) -> bool:
    """Without an indexer, the same architecture attends to everything."""
    is_qwen4 = _architecture(model_config).startswith("Qwen4Exp")
    return is_qwen4 and getattr(model_config.hf_text_config, "indexer_n_heads", None) is not None


def _architecture(model_config: ModelConfig) -> str:
    return (model_config.hf_config.architectures or [""])[0]


def build_hybrid(
    serve: Serve, stock_build: Callable[..., object], runner: ModelRunner, full_attn_backend: Any
) -> object:
    """Return what stock builds. For one of our models, `serve` gets the sparse backend in it."""
    if not (is_minimax(runner.model_config) or is_qwen(runner.model_config)):
        return stock_build(runner, full_attn_backend)
    hybrid = None

    def build() -> object:
        nonlocal hybrid
        hybrid = stock_build(runner, full_attn_backend)
        return getattr(hybrid, "sparse", getattr(hybrid, "full_attn_backend", hybrid))

    serve(build, runner, role_of(runner))
    return hybrid


@dataclass(frozen=True)
class HybridWrapper:
    """It builds a backend that routes each layer to a sparse backend, or a dense or linear one."""

    seam: Seam = WRAPPER

    def hook(self, serve: Serve) -> None:
        def wrap() -> None:
            if not self.seam.misfit():  # resolving the flags then says so
                changes.wrap(self.seam, partial(build_hybrid, serve))

        with contextlib.suppress(ImportError):  # only workers need that large module
            changes.once_imported(_SETUP, wrap)


FACTORIES = (HybridWrapper(),)
