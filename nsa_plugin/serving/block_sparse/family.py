"""MiniMax-M3 and M3.1, and Qwen3.8-Flash-Next and Qwen4. Their other layers stay stock's."""

from __future__ import annotations

from typing import Any, ClassVar

from nsa_plugin.kernels.block_sparse.selection_inputs import BLOCK_TOKENS
from nsa_plugin.serving.block_sparse import stock
from nsa_plugin.serving.block_sparse.minimax import stock as minimax
from nsa_plugin.serving.block_sparse.minimax.deterministic import MiniMaxDeterministic
from nsa_plugin.serving.block_sparse.minimax.model import MiniMaxModel
from nsa_plugin.serving.block_sparse.qwen import stock as qwen
from nsa_plugin.serving.block_sparse.qwen.model import QwenModel
from nsa_plugin.serving.block_sparse.sparse import BlockDecode, BlockPrefill
from nsa_plugin.serving.block_sparse.split import SplitBlocks
from nsa_plugin.serving.family import Family
from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.invariant.expert_tiles import ExpertTiles
from nsa_plugin.serving.invariant.launch import settle
from nsa_plugin.serving.invariant.products import Products
from nsa_plugin.serving.invariant.rows import LogSoftmax
from nsa_plugin.serving.launch import (
    CONTEXT_PARALLELISM,
    HISPARSE,
    TWO_BATCH_OVERLAP,
    UNSEEN_BATCHES,
    Conflict,
    Launch,
    conflict,
    not_bfloat16,
)
from nsa_plugin.serving.log import warn_once
from nsa_plugin.serving.stock import changes, flags
from nsa_plugin.serving.stock.protocols import ModelConfig

_TESTED_DRAFTS = (None, "EAGLE", "EAGLE3", "NEXTN")
_RAGGED_VERIFY = "SGLANG_RAGGED_VERIFY_MODE"


def _untested(launch: Launch) -> str | None:
    """Name what no live test has served with these models."""
    resolved = launch.flags
    drafts = (
        (*_TESTED_DRAFTS, "DSPARK") if stock.is_minimax(launch.model_config) else _TESTED_DRAFTS
    )
    is_data_parallel = flags.attention_dp_size(resolved) > 1
    untested = {
        f"{resolved.speculative_algorithm} drafts": resolved.speculative_algorithm not in drafts,
        "pipeline parallelism": resolved.pp_size > 1,
        "data-parallel attention": is_data_parallel and stock.is_qwen(launch.model_config),
    }
    name = next((name for name, holds in untested.items() if holds), None)
    return name and f"the fast path has not been tested for this model with {name}"


class _BlockSparseFamily(Family):
    backend_names = ()
    stock_is_deterministic = True
    features: ClassVar[tuple[type[Feature], ...]] = (BlockPrefill, BlockDecode, SplitBlocks)
    conflicts: ClassVar[tuple[Conflict, ...]] = (
        _untested,
        not_bfloat16,
        CONTEXT_PARALLELISM,
        conflict("decode context parallelism", lambda launch: launch.flags.dcp_size > 1),
        TWO_BATCH_OVERLAP,
        HISPARSE,
        UNSEEN_BATCHES,
        conflict(
            "only breakable prefill graphs let each batch bring its own lengths",
            lambda launch: (
                launch.flags.cuda_graph_config.prefill.backend not in ("breakable", "disabled")
            ),
        ),
        conflict(
            "the megakernel does not call the attention backend",
            lambda launch: launch.flags.enable_nvidia_megakernel,
        ),
    )

    def runs_under(self, backend_name: str) -> bool:
        """The flags name the dense layers' backend, and stock builds the sparse one in any case."""
        return True

    def check(self, launch: Launch) -> None:
        if misfit := stock.WRAPPER.misfit():  # then no worker will hear of the model, and say so
            warn_once(f"nothing is active, and everything is left to stock: {misfit}")
        super().check(launch)


class MiniMaxFamily(_BlockSparseFamily):
    models, model = "MiniMax-M3 and M3.1", MiniMaxModel
    seams = (*minimax.SEAMS, *stock.SEAMS)
    features = (
        *_BlockSparseFamily.features,
        MiniMaxDeterministic,
        Products,
        ExpertTiles,
        LogSoftmax,
    )
    conflicts = (
        *_BlockSparseFamily.conflicts,
        conflict(
            f"its pages do not hold whole blocks: pass --page-size {BLOCK_TOKENS}",
            lambda launch: launch.flags.page_size % BLOCK_TOKENS,
        ),
        conflict(
            f"every request must verify equally many drafts: set {_RAGGED_VERIFY}=static",
            lambda launch: (
                launch.flags.speculative_algorithm == "DSPARK"
                and flags.variable(_RAGGED_VERIFY) != "static"
            ),
        ),
    )

    def recognises(self, model_config: ModelConfig) -> bool:
        return stock.is_minimax(model_config)

    def check(self, launch: Launch) -> None:
        """Nothing is set for a launch that is refused, since SGLang may then serve it alone."""
        super().check(launch)
        if launch.deterministic:
            settle(launch)

    def foreign(self, backend: Any) -> str | None:
        is_known = type(backend) is minimax.BACKEND_CLASS.get()
        return None if is_known else f"it is a {type(backend).__name__}"

    def take_over(self, backend: Any, model: MiniMaxModel) -> None:
        from nsa_plugin.serving.block_sparse.minimax.backend import PluginMiniMaxBackend

        if model.get(BlockPrefill) or model.get(BlockDecode):
            changes.subclass(backend, PluginMiniMaxBackend).setup(model)


class QwenFamily(_BlockSparseFamily):
    models, model = "Qwen3.8-Flash-Next, Qwen4", QwenModel
    seams, draft_factories = (*qwen.SEAMS, *stock.SEAMS), qwen.DRAFT_FACTORIES
    leaves_determinism_to_stock = True
    conflicts = (
        conflict(
            "deterministic inference runs on SGLang's own kernels for this model",
            lambda launch: launch.deterministic,
        ),
        *_BlockSparseFamily.conflicts,
        conflict(
            "its steps reuse the selection of its prefill, so NSA_PLUGIN_FAST must list both "
            "prefill and decode",
            lambda launch: launch.is_draft and not {"prefill", "decode"} <= launch.switches,
        ),
        conflict(
            "multi-layer EAGLE",
            lambda launch: launch.is_draft and launch.flags.enable_multi_layer_eagle,
        ),
        conflict(
            "the metadata glue graph hides from a breakable decode graph which batch is running",
            lambda launch: (
                launch.flags.cuda_graph_config.decode.backend == "breakable"
                and flags.is_on("SGLANG_ENABLE_METADATA_GLUE_GRAPH")
            ),
        ),
    )

    def recognises(self, model_config: ModelConfig) -> bool:
        return stock.is_qwen(model_config)

    def foreign(self, backend: Any) -> str | None:
        known = (qwen.BACKEND_CLASS.get(), qwen.DRAFT_BACKEND_CLASS.get())
        return None if type(backend) in known else f"it is a {type(backend).__name__}"

    def take_over(self, backend: Any, model: QwenModel) -> None:
        from nsa_plugin.serving.block_sparse.qwen import backend as ours
        from nsa_plugin.serving.block_sparse.qwen.indexer import PluginQwenIndexer

        if not (model.get(BlockPrefill) or model.get(BlockDecode)):
            return
        for indexer in model.indexers:
            changes.subclass(indexer, PluginQwenIndexer)
        if type(backend) is qwen.DRAFT_BACKEND_CLASS.get():
            changes.subclass(backend, ours.PluginQwenDraftBackend)
            for number, step in enumerate(backend.attn_backends):
                changes.subclass(step, ours.PluginQwenBackend).setup(model, number)
        else:
            changes.subclass(backend, ours.PluginQwenBackend).setup(model, None)
