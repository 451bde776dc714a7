"""What is known of a server before any weights load, and the conditions that features name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from nsa_plugin.serving.stock import flags, release
from nsa_plugin.serving.stock.protocols import (
    HfConfig,
    ModelConfig,
    ModelRunner,
    ResolvedFlags,
    ServerArgs,
)
from nsa_plugin.settings import FAST_SWITCHES, Settings


@dataclass(frozen=True)
class Launch:
    flags: ResolvedFlags
    model_config: ModelConfig
    settings: Settings
    is_draft: bool = False

    @classmethod
    def of_flags(cls, server_args: ServerArgs, settings: Settings) -> Launch:
        return cls(flags.resolved(server_args), flags.model_config(server_args), settings)

    @classmethod
    def of_runner(cls, runner: ModelRunner, settings: Settings) -> Launch:
        resolved = flags.resolved(runner.server_args)
        return cls(resolved, runner.model_config, settings, runner.is_draft_worker)

    @property
    def config(self) -> HfConfig:
        return self.model_config.hf_config

    @property
    def deterministic(self) -> bool:
        return self.flags.enable_deterministic_inference

    @property
    def has_prefill_graphs(self) -> bool:
        return self.flags.cuda_graph_config.prefill.backend != "disabled"

    @property
    def heads(self) -> int:
        """One rank's attention heads."""
        groups = flags.attention_dp_size(self.flags) * self.flags.attn_cp_size
        return self.model_config.num_attention_heads * groups // self.flags.tp_size

    @property
    def switches(self) -> frozenset[str]:
        """The words of `NSA_PLUGIN_FAST` that are on.

        Deterministic inference needs all our kernels. What changes no bit is on with it too, unless
        the variable has a list without it.
        """
        if not self.deterministic:
            return self.settings.fast
        return (self.settings.fast or frozenset(FAST_SWITCHES)) | {"prefill", "decode", "indexer"}


Conflict = Callable[[Launch], str | None]
"""It gives a reason to leave a feature to stock, if the launch has one."""


def conflict(reason: str, holds: Callable[[Launch], object]) -> Conflict:
    return lambda launch: reason if holds(launch) else None


def variable_on(name: str, reason: str) -> Conflict:
    return conflict(reason, lambda _: flags.is_on(name))


def sglang_before(version: str) -> Conflict:
    return conflict(f"it needs SGLang {version} or newer", lambda _: release.is_before(version))


def not_bfloat16(launch: Launch) -> str | None:
    dtype = launch.model_config.dtype
    return None if dtype == torch.bfloat16 else f"the model runs in {dtype}"


DETERMINISTIC_INFERENCE = conflict(
    "deterministic inference takes one kernel for every batch", lambda launch: launch.deterministic
)
DATA_PARALLEL_ATTENTION = conflict(
    "data-parallel attention pads the ranks' batches",
    lambda launch: flags.attention_dp_size(launch.flags) > 1,
)
TWO_BATCH_OVERLAP = conflict(
    "two-batch overlap", lambda launch: launch.flags.enable_two_batch_overlap
)
CONTEXT_PARALLELISM = conflict("context parallelism", lambda launch: launch.flags.attn_cp_size > 1)
HISPARSE = conflict("HiSparse", lambda launch: launch.flags.enable_hisparse)
UNSEEN_BATCHES = conflict(
    "with --debug-cuda-graph, the metadata glue graph hides which batch is running",
    lambda launch: (
        launch.flags.debug_cuda_graph and flags.is_on("SGLANG_ENABLE_METADATA_GLUE_GRAPH")
    ),
)
"""That graph replays our refresh without its Python, so the eager pass would take an old route."""
LORA = conflict("LoRA", lambda launch: launch.flags.enable_lora or launch.flags.lora_paths)
RETURNED_SELECTIONS = conflict(
    "--enable-return-indexer-topk needs the selection in stock's form",
    lambda launch: launch.flags.enable_return_indexer_topk,
)
