"""Prefill graphs for DeepSeek-V4, which SGLang leaves off because of their memory.

In stock's, the indexer's scores and the tables of slots are as wide as the context limit. Ours
select in the pause that attention makes anyway, so nothing that is captured follows a length.
V4.1 keeps stock's indexer, which has a pause of its own. There ours only attends.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import eager_on_graph
from sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph import (
    get_tc_piecewise_forward_context,
)

from nsa_plugin.serving.feature import Report
from nsa_plugin.serving.stock import changes, flags
from nsa_plugin.serving.stock.batches import MODES
from nsa_plugin.serving.stock.protocols import ForwardBatch, ModelRunner
from nsa_plugin.serving.stock.seam import reads, wraps, writes
from nsa_plugin.serving.v4.attention import attend_into
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.route import FAST, ROUTE, ROUTING
from nsa_plugin.serving.v4.stock import MODEL_MODULE, MODULE

_PAUSE = wraps(
    f"{MODEL_MODULE}.bcg_deepseek_v4_attention_with_output",
    "...",
    "In a prefill graph's pause we select too, and attention writes straight into its result.",
)
_STOCKS_PAUSE = reads(
    f"{MODEL_MODULE}.deepseek_v4_attention_with_output",
    "It is the body of stock's pause, whose steps we follow.",
    mirrored=True,
)
_LIVE_ROWS = reads(
    "sglang.srt.model_executor.forward_batch_info.ForwardBatch."
    "global_num_token_non_padded_cpu|num_token_non_padded_cpu",
    "It counts a layer's rows, which under V4.1's bounded replay are not the batch's new tokens.",
)
_INDEXER_PLANS = writes(
    f"{MODULE}.DSV4Metadata.indexer_metadata", "Our prefill reads none of its plans."
)
_POSITIONS = writes(
    f"{MODULE}.DSV4AttnMetadata.c4_sparse_raw_indices", "Our prefill needs no such table."
)
_WIDE_TABLES = tuple(
    writes(f"{MODULE}.DSV4AttnMetadata.{name}", "A prefill graph lets go of it after its replay.")
    for name in ("page_table", "c128_page_indices")
)
PAUSE_SEAMS = (_PAUSE, _STOCKS_PAUSE, _LIVE_ROWS)
SEAMS = (ROUTING, *PAUSE_SEAMS, _INDEXER_PLANS, _POSITIONS, *_WIDE_TABLES)
_GRAPHS: changes.Mark[PrefillGraphs] = changes.Mark("nsa_plugin_prefill_graphs")


class PrefillGraphs:
    def __init__(self, runner: ModelRunner, select: Callable[..., None] | None = None) -> None:
        """`select` takes the backend, a layer's indexer, its queries' latent and its gates."""
        self.select = select
        self.waiting: tuple[object, ...] = ()
        """The last three of those, from the layer's indexer until its pause."""
        self.replayed: object = None
        """The tables of the graph that ran last."""
        _GRAPHS.put(runner, self)
        changes.wrap(_PAUSE, _pause)
        if select:
            changes.wrap(ROUTING, _build_live_tables)

    def report(self) -> Report:
        absent = (
            "none was captured. With 4 GiB to spare, pass --cuda-graph-backend-prefill breakable"
        )
        return Report.unless("prefill graphs", None if self.replayed else absent)


def pause_obstacle(model: V4Model) -> str | None:
    """Say why a graph's pause could not follow the batch's route."""
    if flags.has_dp_attention(model.flags) or model.flags.enable_two_batch_overlap:
        return "data-parallel attention and two-batch overlap rewrite their batches"
    if model.flags.cuda_graph_config.prefill.backend not in ("disabled", "breakable"):
        return "this kind of prefill graph has no pause"
    return None


def _build_live_tables(
    build: Callable[..., Any], backend: Any, forward_batch: ForwardBatch, **options: Any
) -> object:
    graphs = _GRAPHS.of(backend.model_runner)
    if not (graphs and graphs.select) or forward_batch.forward_mode in MODES:
        return build(backend, forward_batch, **options)
    if options.get("use_prefill_cuda_graph"):
        options["max_seq_len_override"] = int(forward_batch.seq_lens_cpu.max())
        # Otherwise the graph of each size would keep tables of up to 400 MiB.
        for table in _WIDE_TABLES if graphs.replayed else ():
            changes.write(graphs.replayed, table, None)
    metadata = build(backend, forward_batch, **options)
    changes.write(metadata, _INDEXER_PLANS, None)
    changes.write(metadata.core_attn_metadata, _POSITIONS, None)
    return metadata


def _pause(
    stock_pause: Callable[..., None],
    q: torch.Tensor,
    kv: torch.Tensor,
    out: torch.Tensor,
    layer_id: int,
    ratio: int,
    sinks: torch.Tensor,
    save_kv_cache: bool,
) -> None:
    backend, context = get_attn_backend(), get_tc_piecewise_forward_context()
    graphs = _GRAPHS.of(backend.model_runner)
    if graphs is None or context.forward_batch.forward_mode in MODES:
        return stock_pause(q, kv, out, layer_id, ratio, sinks, save_kv_cache)
    if save_kv_cache:
        backend.store_cache(layer_id, kv, context.forward_batch)
    front, graphs.waiting = graphs.waiting, ()
    return _select_and_attend(graphs, backend, layer_id, ratio, q, sinks, out, *front)


@eager_on_graph(True)
def _select_and_attend(
    graphs: PrefillGraphs,
    backend: Any,
    layer_id: int,
    ratio: int,
    q: torch.Tensor,
    sinks: torch.Tensor,
    out: torch.Tensor,
    *front: object,
) -> None:
    """Runs in every replay, on the same tensors. They have rows for the graph's padding too."""
    fast, route = FAST.of(backend.model_runner), ROUTE.of(backend)
    assert fast and route
    graphs.replayed = backend.forward_metadata.core_attn_metadata
    if graphs.select and front:
        graphs.select(backend, *front)
    rows = getattr(get_tc_piecewise_forward_context().forward_batch, _LIVE_ROWS.name)
    attend_into(out, fast.model, backend, route.place, layer_id, ratio, q[:rows], sinks)
