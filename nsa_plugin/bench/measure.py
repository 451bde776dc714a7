"""Start one column's server, confirm what serves, and time every load on it."""

from __future__ import annotations

import os
import shlex
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from nsa_plugin.bench import agreement, collectives, gpu_time, handshake, launcher, trace
from nsa_plugin.bench.loads import Load
from nsa_plugin.bench.plan import Plan
from nsa_plugin.bench.timing import Client
from nsa_plugin.serving.feature import DETERMINISTIC
from nsa_plugin.settings import Settings
from nsa_plugin.testing.server import Server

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
        fill_in(result, column, plan, server, say, stock_scores={})
    return result


def fill_in(
    result: Result,
    column: str,
    plan: Plan,
    server: Server,
    say: Callable[[str], None],
    stock_scores: dict[str, agreement.Scores],
) -> None:
    """Put each figure in `result` and then say it, so that a failure leaves the earlier ones.

    Stock's column fills `stock_scores`, and the others are compared with it.
    """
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
    result["active"] = _confirm(column, state)
    result["kv_gib"] = round(memory["kvcache"] + memory["startup_available"], 2)
    say("the server is up")
    client = Client(server, plan.rank["vocab_size"], plan.prompt_tokens)
    _time_first_tokens(result, client, plan, say)
    _time_rounds(result, client, plan, say)
    if plan.real and (column == "stock" or stock_scores):
        _compare_logprobs(result, column, client, plan, say, stock_scores)
    if plan.gpu_time:  # after the wall times, since launches may stay slower once profiled
        _trace_gpu_times(result, client, plan, say)
    if plan.kernels:
        result["kernels"] = _trace_kernels(client, plan)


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


def _time_first_tokens(
    result: Result, client: Client, plan: Plan, say: Callable[[str], None]
) -> None:
    for load in dict.fromkeys(Load(n, min(t, _WARM_UP_TOKENS)) for n, t in plan.first_tokens):
        client.first_token_ms(load)
    for load in plan.first_tokens:
        name, before = load.name(), _exchanged(client.server.state())
        times = _repeat(partial(client.first_token_ms, load), plan)
        figure = result["first_token_ms"][name] = _figure(times)
        news, state = f"first token at {name}: {figure['median']:,.0f} ms", client.server.state()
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
        say(news)


def _repeat(run: Callable[[], float], plan: Plan) -> list[float]:
    """The host's jitter shows most in short loads, and those are cheap to repeat."""
    times: list[float] = []
    enough = time.monotonic() + plan.min_seconds
    while len(times) < plan.runs or time.monotonic() < enough:
        times.append(run())
    return times


def _exchanged(state: dict[str, Any]) -> dict[str, int]:
    """Return the running totals of the split's collectives. Stock has none."""
    totals = state.get("nsa_plugin", {}).get("ranks") or {}
    return {key: totals.get(key, 0) for key in collectives.COUNTERS}


def _time_rounds(result: Result, client: Client, plan: Plan, say: Callable[[str], None]) -> None:
    for load in plan.rounds:
        name, prompts = load.round_name(), client.cached_prompts(load)
        figure = _figure(_repeat(partial(client.round_ms, prompts), plan))
        result["round_ms"][name] = figure
        say(f"round at {name}: {figure['median']:.2f} ms")


def _compare_logprobs(
    result: Result,
    column: str,
    client: Client,
    plan: Plan,
    say: Callable[[str], None],
    stock_scores: dict[str, agreement.Scores],
) -> None:
    """Score one prompt of each length among the loads."""
    for tokens in dict.fromkeys(load.tokens for load in plan.loads()):
        name, prompt = Load(1, tokens).name(), client.prompt_to_score(tokens)
        if column == "stock":
            stock_scores[name] = agreement.score(client.server, prompt)
        if name in stock_scores:
            scores = agreement.score(client.server, prompt)
            found = result["logprob_distance"][name] = agreement.distances(
                scores, stock_scores[name]
            )
            means = ", ".join(f"{each['mean']:.4f} in {phase}" for phase, each in found.items())
            say(f"log-probabilities at {name} differ from stock's by {means}")


def _trace_gpu_times(
    result: Result, client: Client, plan: Plan, say: Callable[[str], None]
) -> None:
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
