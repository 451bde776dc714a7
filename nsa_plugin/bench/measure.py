"""Start a column's server, confirm what serves, and time every load on it."""

from __future__ import annotations

import os
import shlex
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from nsa_plugin.bench import agreement, collectives, gpu_time, handshake, launcher, trace
from nsa_plugin.bench.loads import Load
from nsa_plugin.bench.plan import Plan
from nsa_plugin.bench.timing import Client
from nsa_plugin.local_server.server import Server
from nsa_plugin.serving.feature import DETERMINISTIC
from nsa_plugin.settings import Settings

LAUNCHER = ("-m", launcher.__name__)
_WARM_UP_TOKENS = 32768
"""This is long enough for every route of a prefill to have compiled its kernels."""


class Figure(TypedDict):
    median: float
    min: float
    max: float
    mean: float
    """For a cost that only some runs meet, such as a sampling verifier's."""


class Result(TypedDict):
    first_token_ms: dict[str, Figure]
    round_ms: dict[str, Figure]
    gpu_first_token_ms: dict[str, float]
    """How long a kernel or a copy was running, in one more run under the profiler."""
    gpu_round_ms: dict[str, float]
    kv_gib: float
    """The KV cache, and what is free beside it once graphs are captured."""
    active: list[str]
    kernels: dict[str, list[trace.KernelTime]]
    modelled_first_token_ms: dict[str, collectives.Modelled]
    """The measured median, with published times for the collectives that one GPU leaves out."""
    collectives: dict[str, dict[str, float]]
    """What the plugin's split exchanged for one first token, by its own count."""
    logprob_distance: dict[str, dict[str, agreement.Distance]]
    """From stock's first run, by load and phase. For stock, it is that of its second run."""


class Column(NamedTuple):
    """A server that is being measured."""

    name: str
    client: Client
    result: Result
    say: Callable[[str], None]
    """It is called after each new figure is in `result`."""


def empty_result() -> Result:
    return Result(
        first_token_ms={},
        round_ms={},
        gpu_first_token_ms={},
        gpu_round_ms={},
        kv_gib=0,
        active=[],
        kernels={},
        modelled_first_token_ms={},
        collectives={},
        logprob_distance={},
    )


def start(column: str, plan: Plan, scratch: Path, logs: Path, gate: Path | None = None) -> Server:
    """Start a column's server. With a `gate`, it stays off the GPU until that file exists.

    `scratch` holds the config that is served without a checkpoint, and gets temporary files.
    """
    env = _variables(column, plan) | {"TMPDIR": str(scratch), "SGLANG_SIMULATE_ACC_LEN": "1"}
    env[handshake.GATE_VARIABLE] = str(gate or "")
    env[handshake.PAD_VARIABLE] = str(plan.tp) if plan.pads_heads() else ""
    if plan.checkpoint:
        env[handshake.FP4_VARIABLE] = os.environ.get(handshake.FP4_VARIABLE, "")
    flags = "--attention-backend nsa_plugin"
    if column == "stock":
        flags = f"--attention-backend {plan.family().backend} {shlex.join(plan.stock_flags)}"
    if column == "deterministic":
        flags += f" {DETERMINISTIC}"
    model, log = plan.checkpoint or scratch, logs / f"{column}.log"
    return Server(model, log, flags, env, LAUNCHER, base_flags=plan.flags())


def measure(column: str, plan: Plan, model: Path, say: Callable[[str], None]) -> Result:
    """Measure one column alone. `model` holds the config, and gets the log and temporary files."""
    result = empty_result()
    with start(column, plan, model, model) as server:
        fill_in([connect(column, plan, server, result, say)], plan, stock_scores={})
    return result


def connect(
    name: str, plan: Plan, server: Server, result: Result, say: Callable[[str], None]
) -> Column:
    """Wait for a server, and confirm that it is what its column stands for."""
    state = server.state()
    memory = state["memory_usage"]
    if not plan.checkpoint and handshake.FILLED not in server.output():
        raise ChildProcessError("this SGLang did not let bench fill the weights")
    if plan.pads_heads() and handshake.PADDED not in server.output():
        raise ChildProcessError("this SGLang did not let bench pad the heads, as a real rank does")
    if memory["token_capacity"] < plan.kv_tokens():
        raise ValueError(
            f"the KV cache holds {memory['token_capacity']:,} tokens, and the largest load "
            f"needs {plan.kv_tokens():,}: use fewer --layers or smaller loads"
        )
    result["active"] = _confirm(name, state)
    result["kv_gib"] = round(memory["kvcache"] + memory["startup_available"], 2)
    say("the server is up")
    return Column(name, Client(server, plan.rank["vocab_size"], plan.prompt_tokens), result, say)


def fill_in(
    columns: Sequence[Column], plan: Plan, stock_scores: dict[str, agreement.Scores]
) -> None:
    """Put each figure in its result and then say it, so that a failure leaves the earlier ones.

    Several columns take turns, run by run. Stock's fills `stock_scores`, and the others are
    compared with it.
    """
    _time_first_tokens(columns, plan)
    _time_rounds(columns, plan)
    for column in columns:
        if plan.real and (column.name == "stock" or stock_scores):
            _compare_logprobs(column, plan, stock_scores)
        if plan.gpu_time:  # after the wall times, since launches may stay slower once profiled
            _trace_gpu_times(column, plan)
        if plan.kernels:
            column.result["kernels"] = _trace_kernels(column.client, plan)


def _variables(column: str, plan: Plan) -> dict[str, str]:
    """The operator's NSA_PLUGIN_ variables apply to the plugin, and never to stock."""
    if column == "stock":
        return {name: "" for name in os.environ if name.startswith("NSA_PLUGIN_")}
    if column == "plugin":
        return {"NSA_PLUGIN_FAST": "0", "NSA_PLUGIN_IMITATE_RANKS": ""}
    variables = {"NSA_PLUGIN_IMITATE_RANKS": str(plan.imitated_ranks() or "")}
    return variables if Settings.from_env().fast else variables | {"NSA_PLUGIN_FAST": "1"}


def _confirm(column: str, state: dict[str, Any]) -> list[str]:
    """Return the plugin's active features, which must be those that the column stands for."""
    features = state.get("nsa_plugin", {}).get("features", [])
    active = [report["feature"] for report in features if report["active"]]
    is_fast = state.get("nsa_plugin", {}).get("fast", False)
    expected = (column != "stock", column not in ("stock", "plugin"))
    if (bool(active), is_fast) != expected:
        left = "; ".join(f"{r['feature']} ({r['reason']})" for r in features if not r["active"])
        raise ChildProcessError(
            f"the {column} server's status does not match its name. Active: "
            f"{', '.join(active) or 'nothing'}. Left to stock: {left or 'everything'}"
        )
    if any("split across ranks" in name for name in active) and "ranks" not in state["nsa_plugin"]:
        raise ChildProcessError(f"the {column} server splits rows, but counts no collectives")
    return active


def _time_first_tokens(columns: Sequence[Column], plan: Plan) -> None:
    clients = [column.client for column in columns]
    for load in dict.fromkeys(Load(n, min(t, _WARM_UP_TOKENS)) for n, t in plan.first_tokens):
        for client in clients:
            client.first_token_ms(load)
    for load in plan.first_tokens:
        totals = [_exchanged(client.server.state()) for client in clients]
        series = _repeat([partial(client.first_token_ms, load) for client in clients], plan)
        for column, times, before in zip(columns, series, totals, strict=True):
            _record_first_token(column, plan, load, times, before)


def _record_first_token(
    column: Column, plan: Plan, load: Load, times: Sequence[float], before: dict[str, int]
) -> None:
    """`before` is what the split had exchanged before these runs."""
    name, result, state = load.name(), column.result, column.client.server.state()
    figure = result["first_token_ms"][name] = _figure(times)
    news = f"first token at {name}: {figure['median']:,.0f} ms"
    each = {key: (total - before[key]) / len(times) for key, total in _exchanged(state).items()}
    if any(each.values()):
        result["collectives"][name] = each
    if link := plan.link():
        chunk_tokens = state["chunked_prefill_size"] or 0
        modelled = result["modelled_first_token_ms"][name] = collectives.modelled(
            figure["median"],
            collectives.tensor_parallel_seconds(
                link, plan.rank, load, chunk_tokens, has_draft=plan.draft() == "EAGLE"
            ),
            collectives.split_seconds(link, each),
        )
        news += f", or {modelled['total']:,.0f} with links modelled"
    column.say(news)


def _repeat(runs: Sequence[Callable[[], float]], plan: Plan) -> list[list[float]]:
    """Call `runs` in turn, and return the times of each.

    The host's jitter shows most in short loads, and those are cheap to repeat.
    """
    series: list[list[float]] = [[] for _ in runs]
    enough = time.monotonic() + plan.min_seconds * len(runs)
    while len(series[0]) < plan.runs or time.monotonic() < enough:
        for run, times in zip(runs, series, strict=True):
            times.append(run())
    return series


def _exchanged(state: dict[str, Any]) -> dict[str, int]:
    """Return the running totals of the split's collectives. Stock has none."""
    totals = state.get("nsa_plugin", {}).get("ranks") or {}
    return {key: totals.get(key, 0) for key in collectives.COUNTERS}


def _time_rounds(columns: Sequence[Column], plan: Plan) -> None:
    clients = [column.client for column in columns]
    for load in plan.rounds:
        runs = [partial(client.round_ms, client.cached_prompts(load)) for client in clients]
        for column, times in zip(columns, _repeat(runs, plan), strict=True):
            figure = column.result["round_ms"][load.round_name()] = _figure(times)
            column.say(f"round at {load.round_name()}: {figure['median']:.2f} ms")


def _compare_logprobs(
    column: Column, plan: Plan, stock_scores: dict[str, agreement.Scores]
) -> None:
    """Score one prompt of each length among the loads."""
    _, client, result, say = column
    for tokens in dict.fromkeys(load.tokens for load in plan.loads()):
        name, prompt = Load(1, tokens).name(), client.prompt_to_score(tokens)
        if column.name == "stock":
            stock_scores[name] = agreement.score(client.server, prompt)
        if name in stock_scores:
            scores = agreement.score(client.server, prompt)
            found = result["logprob_distance"][name] = agreement.distances(
                scores, stock_scores[name]
            )
            means = ", ".join(f"{each['mean']:.4f} in {phase}" for phase, each in found.items())
            say(f"log-probabilities at {name} differ from stock's by {means}")


def _trace_gpu_times(column: Column, plan: Plan) -> None:
    _, client, result, say = column

    def traced(prompts: list[list[int]]) -> gpu_time.GpuTime:
        return gpu_time.from_trace(trace.record(client.server, prompts, gpu_time.REPLY_TOKENS))

    for load in plan.first_tokens:
        milliseconds = traced(client.fresh_prompts(load)).prefill_ms
        result["gpu_first_token_ms"][load.name()] = milliseconds
        say(f"GPU time to first token at {load.name()}: {milliseconds:,.0f} ms")
    for load in plan.rounds:
        milliseconds = traced(client.cached_prompts(load)).round_ms
        result["gpu_round_ms"][load.round_name()] = milliseconds
        say(f"GPU time of a round at {load.round_name()}: {milliseconds:.2f} ms")


def _trace_kernels(client: Client, plan: Plan) -> dict[str, list[trace.KernelTime]]:
    """Trace the first load of each kind."""
    layers, kernels = plan.rank["num_hidden_layers"], {}
    for load in plan.first_tokens[:1]:
        events = trace.record(client.server, client.fresh_prompts(load), 1)
        kernels[f"prefill of {load.length()}"] = trace.by_time(events, layers)
    for load in plan.rounds[:1]:
        events = trace.record(client.server, client.cached_prompts(load), 8)
        name = f"round at {load.round_name()}"
        kernels[name] = trace.by_time(trace.last_target_replay(events), layers)
    return kernels


def _figure(times: Sequence[float]) -> Figure:
    median, least, most = statistics.median(times), min(times), max(times)
    mean = round(statistics.mean(times), 3)
    return Figure(median=round(median, 3), min=round(least, 3), max=round(most, 3), mean=mean)
