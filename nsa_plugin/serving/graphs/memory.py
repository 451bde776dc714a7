"""Take the memory of the graphs that we add out of the KV pool, and say what that costs.

SGLang's memory fraction leaves room for activations and for its own graphs, and an operator who
sets it needs that room too. So the fraction stays as it is, and the pool gets less.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from nsa_plugin.serving.graphs.plan import PLAN, GraphPlan
from nsa_plugin.serving.log import logger
from nsa_plugin.serving.stock import changes, graphs
from nsa_plugin.serving.stock.seam import calls, first_misfit, wraps

_MODULE = "sglang.srt.mem_cache.kv_cache_configurator"
_POOL_BYTES = wraps(
    f"{_MODULE}.KVCacheConfigurator._profile_available_bytes",
    "...",
    "The KV pool gives up the memory of the prefill graphs that we add.",
)
_POOL_SIZES = calls(
    f"{_MODULE}.KVCacheConfigurator.config_from_budget",
    "budget_bytes",
    "It says how many tokens that costs.",
)
SEAMS = (_POOL_BYTES, _POOL_SIZES)


def install() -> None:
    """Every SGLang process runs this, and only workers need that large module."""
    with contextlib.suppress(ImportError):  # the graphs' feature then reports the seam
        changes.once_imported(_MODULE, _hook)


def _hook() -> None:
    if not first_misfit(SEAMS):
        changes.wrap(_POOL_BYTES, _reserve)


def _reserve(measure: Callable[..., int], configurator: Any, *args: Any, **kwargs: Any) -> int:
    """All ranks come to the same sizes, since stock measures the least memory among them."""
    pool_bytes, plan = measure(configurator, *args, **kwargs), PLAN.of(configurator.server_args)
    if plan is None or configurator.is_draft_worker:
        return pool_bytes
    plan.sizes = plan.sizes_within(pool_bytes)
    graphs.set_sizes(graphs.in_worker(), plan.sizes)
    plan.reserved_bytes = plan.added_bytes(plan.sizes)
    if plan.reserved_bytes >= pool_bytes:
        raise ValueError(
            f"nsa_plugin: prefill graphs of up to {plan.sizes[-1]:,} tokens would leave no memory "
            "for the KV cache. Lower --cuda-graph-max-bs-prefill, or leave it out"
        )
    if plan.reserved_bytes:
        with _quietly():
            whole, rest = (
                _POOL_SIZES(configurator, size).max_total_num_tokens
                for size in (pool_bytes, pool_bytes - plan.reserved_bytes)
            )
        plan.kv_tokens = whole - rest
        logger.info(_describe(plan, whole))
    return pool_bytes - plan.reserved_bytes


def _describe(plan: GraphPlan, pool_tokens: int) -> str:
    assert plan.reserved_bytes is not None
    way_back = "--cuda-graph-backend-prefill disabled"
    if plan.stock_sizes:
        way_back = f"--cuda-graph-max-bs-prefill {plan.stock_sizes[-1]}"
    return (
        f"nsa_plugin reserves {plan.reserved_bytes / 2**30:.1f} GiB for {len(plan.sizes)} prefill "
        f"graphs of up to {plan.sizes[-1]:,} tokens. That costs the KV pool {plan.kv_tokens:,} of "
        f"its {pool_tokens:,} tokens ({plan.kv_tokens / pool_tokens:.1%}). To keep SGLang's "
        f"default, pass {way_back}"
    )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Stock logs each pool that it sizes, and these two are never built."""
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(before)
