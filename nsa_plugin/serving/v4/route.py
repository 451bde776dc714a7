"""Which kernels serve a prefill of DeepSeek-V4, decided once from its lengths on the host."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nsa_plugin.serving.feature import FastPath
from nsa_plugin.serving.route import WORK, Work
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.batches import MODES, place_of
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import wraps
from nsa_plugin.serving.v4 import costs
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.stock import BACKEND
from nsa_plugin.verify.report import Place

ROUTING = wraps(
    f"{BACKEND}._build_forward_metadata",
    "forward_batch, max_seq_len_override, use_prefill_cuda_graph, ...",
    "A prefill's route is made here, and a graph's tables get the width of the live requests.",
)
FAST: changes.Mark[FastPath[V4Model]] = changes.Mark("nsa_plugin_fast")
"""On a model's runner, which all of its backends know."""


@dataclass(frozen=True)
class Route:
    """Every rank of a group comes to the same one, or their collectives would not match."""

    place: Place
    new: tuple[int, ...]
    """Each request's new tokens, which are the batch's rows."""
    total: tuple[int, ...]
    """Each request's tokens, with its prefix."""
    union: frozenset[int]
    """The ratios at which neighbouring rows share enough tokens to attend together."""
    needs_scores: bool
    """Whether any row has more index keys than top-k."""
    split_indexer: bool
    """Whether each rank selects for only its share of the rows."""


ROUTE: changes.Mark[Route] = changes.Mark("nsa_plugin_route")
"""On a backend, for its latest prefill."""


def make_route(batch: ForwardBatch, fast: FastPath[V4Model]) -> Route:
    """A data-parallel rank's batch that only poses as a prefill may lack these lengths."""
    model, new = fast.model, tuple(batch.extend_seq_lens_cpu or ())
    total = () if batch.seq_lens_cpu is None else tuple(batch.seq_lens_cpu.tolist())
    longest = max(total, default=0)
    selecting = {r for r in (1, 2, 4) if costs.bands_win(model.heads, longest // r, model.top_k)}
    needs_scores = longest // costs.INDEXED_RATIO > model.top_k
    may_split = needs_scores and any(each.part == "split" for each in fast.active.values())
    return Route(
        place_of(batch),
        new,
        total,
        union=frozenset(() if model.deterministic else {0, 128} | selecting),
        needs_scores=needs_scores,
        split_indexer=may_split
        and costs.splitting_scores_wins(new, total, model.top_k, model.index_heads, model.ranks()),
    )


def install() -> None:
    changes.wrap(ROUTING, _route)


def _route(
    build: Callable[..., object], backend: Any, forward_batch: ForwardBatch, **options: Any
) -> object:
    fast = FAST.of(backend.model_runner)
    if fast and forward_batch.forward_mode not in MODES:
        ROUTE.put(backend, make_route(forward_batch, fast))
        WORK.put(backend, Work(is_graph=False))  # a graph's pauses launch our kernels eagerly
    return build(backend, forward_batch, **options)


def launched(backend: object, part: str, kernel: str) -> None:
    if work := WORK.of(backend):
        work.launched(part, kernel)
