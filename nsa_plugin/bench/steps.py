"""The steps of a run. Each gives the columns one load's figures, and can fail on its own."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from nsa_plugin.bench import agreement, collectives, timing, trace
from nsa_plugin.bench.client import Client
from nsa_plugin.bench.loads import Load
from nsa_plugin.bench.measure import Column
from nsa_plugin.bench.plan import Plan
from nsa_plugin.bench.result import figure

_WARM_UP_TOKENS = 32768
"""This is long enough for every route of a prefill to have compiled its kernels."""
_TRACED_TURNS = 3
_TRACED_ROUNDS = 12
Run = TypeVar("Run")


class Step(NamedTuple):
    title: str
    load: Load
    run: Callable[[Sequence[Column]], None]
    """It puts each figure in its column's result and then says it."""


class Reference(NamedTuple):
    """What the other columns' log-probabilities are compared with, for one prompt."""

    scores: agreement.Scores
    limit: float


def steps_of(plan: Plan) -> list[Step]:
    """Return the steps in their order. Stock's column must take them before or with the others."""

    def each(title: str, run: Callable[..., None], loads: Sequence[Load]) -> list[Step]:
        name = Load.round_name if "round" in title else Load.name
        return [Step(f"{title} {name(load)}", load, partial(run, plan, load)) for load in loads]

    warm_ups = dict.fromkeys(
        load._replace(tokens=min(load.tokens, _WARM_UP_TOKENS)) for load in plan.first_tokens
    )
    steps = each("warm-up at", _warm_up, list(warm_ups))
    steps += each("first token at", _time_first_token, plan.first_tokens)
    steps += each("turn of", _time_turn, plan.turns)
    steps += each("round at", _time_round, plan.rounds)
    # Launches may stay slower once profiled, so traces come after all wall times. They go
    # backwards, since the last load's prefixes are still cached.
    if plan.gpu_time:
        steps += each("GPU time of a round at", _trace_round, plan.rounds[::-1])
        steps += each("GPU time of a turn of", _trace_turn, plan.turns[::-1])
        steps += each("GPU time to first token at", _trace_first_token, plan.first_tokens)
    if plan.kernels:
        steps += each("kernels of a prefill of", _list_prefill_kernels, plan.first_tokens[:1])
        steps += each("kernels of a turn of", _list_prefill_kernels, plan.turns[:1])
        steps += each("kernels of a round at", _list_round_kernels, plan.rounds[:1])
    if plan.real:  # last, since it empties the prefix cache
        prompts = dict.fromkeys(Load(1, load.tokens + load.new) for load in plan.loads())
        steps += each("log-probabilities at", partial(_compare_logprobs, {}), list(prompts))
    return steps


def _repeat(
    run: Callable[[Client, Load], Run], plan: Plan, load: Load, columns: Sequence[Column]
) -> list[list[Run]]:
    """Let the columns take turns, run by run, and return the runs of each.

    The host's jitter shows most in short loads, and those are cheap to repeat.
    """
    series: list[list[Run]] = [[] for _ in columns]
    enough = time.monotonic() + plan.min_seconds * len(columns)
    while len(series[0]) < plan.runs or time.monotonic() < enough:
        for column, runs in zip(columns, series, strict=True):
            runs.append(run(column.client, load))
    return series


def _warm_up(_plan: Plan, load: Load, columns: Sequence[Column]) -> None:
    for column in columns:
        timing.first_token_ms(column.client, load)


def _time_first_token(plan: Plan, load: Load, columns: Sequence[Column]) -> None:
    name, totals = load.name(), list(map(_exchanged, columns))
    series = _repeat(timing.first_token_ms, plan, load, columns)
    for column, times, before in zip(columns, series, totals, strict=True):
        wall = column.result["first_token_ms"][name] = figure(times)
        news = f"first token at {name}: {wall['median']:,.0f} ms"
        if modelled := _count_links(column, plan, load, times, before):
            column.result["modelled_first_token_ms"][name] = modelled
            news += f", or {modelled['total']:,.0f} with links modelled"
        column.say(news)


def _cache_prefixes(load: Load, columns: Sequence[Column]) -> None:
    for column in columns:
        column.client.cached_prompts(load)
        column.say(f"the prefixes of {load.round_name()} are cached")


def _time_turn(plan: Plan, load: Load, columns: Sequence[Column]) -> None:
    _cache_prefixes(load, columns)
    for column in columns:  # a first turn may compile kernels
        timing.turn(column.client, load)
    name, totals = load.name(), list(map(_exchanged, columns))
    series = _repeat(timing.turn, plan, load, columns)
    for column, turns, before in zip(columns, series, totals, strict=True):
        result, times = column.result, [turn.wall_ms for turn in turns]
        wall = result["turn_ms"][name] = figure(times)
        host = result["turn_host_ms"][name] = figure([turn.host_ms for turn in turns])
        in_graph = result["turn_in_graph"][name] = all(turn.in_graph for turn in turns)
        if modelled := _count_links(column, plan, load, times, before):
            result["modelled_turn_ms"][name] = modelled
        column.say(
            f"turn of {name}: {wall['median']:,.1f} ms, of which the forward pass took the host "
            f"{host['median']:,.1f}, {'in a graph' if in_graph else 'without a graph'}"
        )


def _exchanged(column: Column) -> dict[str, int]:
    """Return the running totals of the split's collectives. Stock has none."""
    totals = column.client.server.state().get("nsa_plugin", {}).get("ranks") or {}
    return {key: totals.get(key, 0) for key in collectives.COUNTERS}


def _count_links(
    column: Column, plan: Plan, load: Load, times: Sequence[float], before: dict[str, int]
) -> collectives.Modelled | None:
    """Record what the split exchanged since `before`, and model the links if the plan has any."""
    each = {key: (total - before[key]) / len(times) for key, total in _exchanged(column).items()}
    if any(each.values()):
        column.result["collectives"][load.name()] = each
    if not (link := plan.link()):
        return None
    computed = Load(load.requests, load.new or load.tokens)
    chunk_tokens = column.client.server.state()["chunked_prefill_size"] or 0
    return collectives.modelled(
        figure(times)["median"],
        collectives.tensor_parallel_seconds(
            link, plan.rank, computed, chunk_tokens, has_draft=plan.draft() == "EAGLE"
        ),
        collectives.split_seconds(link, each),
    )


def _time_round(plan: Plan, load: Load, columns: Sequence[Column]) -> None:
    _cache_prefixes(load, columns)
    name, decode = (
        load.round_name(),
        timing.real_decoding if plan.real else timing.simulated_decoding,
    )
    for column, runs in zip(columns, _repeat(decode, plan, load, columns), strict=True):
        wall = column.result["round_ms"][name] = figure([run.round_ms for run in runs])
        news = f"round at {name}: {wall['median']:.2f} ms"
        if plan.real:
            column.result["token_ms"][name] = figure([run.token_ms for run in runs])
        if accepted := [run.acceptance for run in runs if run.acceptance is not None]:
            acceptance = column.result["acceptance"][name] = round(statistics.fmean(accepted), 3)
            news += f", for {acceptance:.2f} tokens"
        column.say(news)


def _trace_first_token(_plan: Plan, load: Load, columns: Sequence[Column]) -> None:
    for _, client, result, say in columns:
        busy = trace.busy_ms(_traced_prefill(client, load))
        result["gpu_first_token_ms"][load.name()] = round(busy, 3)
        say(f"GPU time to first token at {load.name()}: {busy:,.0f} ms")


def _trace_turn(_plan: Plan, load: Load, columns: Sequence[Column]) -> None:
    name = load.name()
    for _, client, result, say in columns:
        turns = [_traced_prefill(client, load) for _ in range(_TRACED_TURNS)]
        busy = result["gpu_turn_ms"][name] = figure(list(map(trace.busy_ms, turns)))["median"]
        span = result["turn_span_ms"][name] = figure(list(map(trace.span_ms, turns)))["median"]
        say(f"GPU time of a turn of {name}: {busy:,.1f} ms, and {span:,.1f} from first to last")


def _traced_prefill(client: Client, load: Load) -> list[trace.Event]:
    if not load.new:
        return trace.record(client, client.fresh_prompts(load), 1).prefill()
    traced = trace.record(client, client.turn_prompts(load), 1)
    timing.confirm_turn(traced.replies, load)
    return traced.prefill()


def _traced_rounds(client: Client, plan: Plan, load: Load) -> list[list[trace.Event]]:
    tokens = _TRACED_ROUNDS * (4 if plan.real else 1)  # real rounds may yield several tokens
    return trace.record(client, client.cached_prompts(load), tokens).rounds()


def _trace_round(plan: Plan, load: Load, columns: Sequence[Column]) -> None:
    for _, client, result, say in columns:
        times = list(map(trace.busy_ms, _traced_rounds(client, plan, load)))
        busy = result["gpu_round_ms"][load.round_name()] = figure(times)["median"]
        say(f"GPU time of a round at {load.round_name()}: {busy:.2f} ms")


def _list_prefill_kernels(plan: Plan, load: Load, columns: Sequence[Column]) -> None:
    name = f"turn of {load.name()}" if load.new else f"prefill of {load.length()}"
    for _, client, result, say in columns:
        events = _traced_prefill(client, load)
        result["kernels"][name] = trace.by_time(events, plan.rank["num_hidden_layers"])
        say(f"listed the kernels of a {name}")


def _list_round_kernels(plan: Plan, load: Load, columns: Sequence[Column]) -> None:
    name = f"round at {load.round_name()}"
    for _, client, result, say in columns:
        events = trace.largest_graph(_traced_rounds(client, plan, load)[-1])
        result["kernels"][name] = trace.by_time(events, plan.rank["num_hidden_layers"])
        say(f"listed the kernels of a {name}")


def _compare_logprobs(
    references: dict[Load, Reference], _plan: Plan, load: Load, columns: Sequence[Column]
) -> None:
    """Stock's column adds its scores to `references`. Without them there is nothing to compare."""
    for column, client, result, say in columns:
        prompt = client.source.prompt_to_score(load.tokens)
        if column == "stock":
            first = agreement.score(client.server, prompt)
            found = agreement.distances(agreement.score(client.server, prompt), first)
            references[load] = Reference(first, agreement.limit(first, found))
        elif load in references:
            scores = agreement.score(client.server, prompt)
            found = agreement.distances(scores, references[load].scores)
        else:
            continue
        result["logprob_distance"][load.name()] = found
        result["logprob_limit"][load.name()] = references[load].limit
        means = ", ".join(f"{each['mean']:.4f} in {phase}" for phase, each in found.items())
        say(f"log-probabilities at {load.name()} differ by {means.replace('_', ' ')}")
