"""Start one server on a rank's model, confirm what serves, and time every load on it."""

from __future__ import annotations

import os
import shlex
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from nsa_plugin.bench import launcher, trace
from nsa_plugin.bench.loads import Load
from nsa_plugin.bench.models import Config
from nsa_plugin.bench.timing import Client
from nsa_plugin.serving.adapter import DETERMINISTIC
from nsa_plugin.serving.dsa.seams import FAST_FEATURES
from nsa_plugin.settings import Settings
from nsa_plugin.testing.server import Server, eagle

LAUNCHER = ("-m", launcher.__name__)
_WARM_UP_TOKENS = 16384
"""Two chunks, so that a chunk with a prefix has compiled its kernels too."""


@dataclass(frozen=True)
class Plan:
    rank: Config
    first_tokens: Sequence[Load]
    rounds: Sequence[Load]
    runs: int
    draft_steps: int
    kernels: bool
    extra_flags: Sequence[str]

    def kv_tokens(self) -> int:
        return max(load.kv_tokens() for load in (*self.first_tokens, *self.rounds))

    def flags(self) -> str:
        """Return what every server gets. Decode graphs are captured for the loads alone."""
        sizes = sorted({1, *(load.requests for load in (*self.first_tokens, *self.rounds))})
        flags = [
            "--load-format dummy --skip-tokenizer-init --skip-server-warmup --random-seed 0",
            f"--watchdog-timeout 1800 --max-running-requests {max(sizes)}",
            f"--cuda-graph-bs-decode {' '.join(map(str, sizes))}",
        ]
        if self.draft_steps:
            flags.append(eagle(self.draft_steps))
        return " ".join([*flags, *map(shlex.quote, self.extra_flags)])


class Figure(TypedDict):
    median: float
    min: float
    max: float
    mean: float
    """For a cost that only some runs meet, such as a sampling verifier's."""


class Result(TypedDict):
    first_token_ms: dict[str, Figure]
    round_ms: dict[str, Figure]
    kv_gib: float
    """The KV cache, and what is free beside it once graphs are captured."""
    active: list[str]
    kernels: dict[str, list[trace.KernelTime]]


def measure(column: str, plan: Plan, model: Path, say: Callable[[str], None]) -> Result:
    """`model` holds the rank's config, and gets the server's log and temporary files."""
    backend = "dsa" if column == "stock" else "nsa_plugin"
    env = _variables(column) | {"TMPDIR": str(model), "SGLANG_SIMULATE_ACC_LEN": "1"}
    flags, log = f"--attention-backend {backend}", model / f"{column}.log"
    if column == "deterministic":
        flags += f" {DETERMINISTIC}"
    say("starting SGLang. A first start compiles its kernels for some minutes")
    with Server(model, log, flags, env, LAUNCHER, base_flags=plan.flags()) as server:
        state = server.state()
        memory = state["memory_usage"]
        if launcher.FILLED not in server.output():
            raise ChildProcessError("this SGLang did not let bench fill the weights")
        if memory["token_capacity"] < plan.kv_tokens():
            raise ValueError(
                f"the KV cache holds {memory['token_capacity']:,} tokens, and the largest load "
                f"needs {plan.kv_tokens():,}: use fewer --layers or smaller loads"
            )
        active = _confirm(column, state)
        client = Client(server, plan.rank["vocab_size"])
        return Result(
            first_token_ms=_time_first_tokens(client, plan, say),
            round_ms=_time_rounds(client, plan, say),
            kv_gib=round(memory["kvcache"] + memory["startup_available"], 2),
            active=active,
            kernels=_trace_kernels(client, plan) if plan.kernels else {},
        )


def _variables(column: str) -> dict[str, str]:
    """The operator's NSA_PLUGIN_ variables apply to the plugin, and never to stock."""
    if column == "stock":
        return {name: "" for name in os.environ if name.startswith("NSA_PLUGIN_")}
    if column == "plugin":
        return {"NSA_PLUGIN_FAST": "0"}
    return {} if Settings.from_env().fast else {"NSA_PLUGIN_FAST": "1"}


def _confirm(column: str, state: dict[str, Any]) -> list[str]:
    """Return the plugin's active features, which must be those that the column stands for."""
    features = state.get("nsa_plugin", {}).get("features", [])
    active = [report["feature"] for report in features if report["active"]]
    is_fast = any(feature.name in active for feature in FAST_FEATURES)
    expected = (column != "stock", column not in ("stock", "plugin"))
    if (bool(active), is_fast) != expected:
        left = "; ".join(f"{r['feature']} ({r['reason']})" for r in features if not r["active"])
        raise ChildProcessError(
            f"the {column} server's status does not match its name. Active: "
            f"{', '.join(active) or 'nothing'}. Left to stock: {left or 'everything'}"
        )
    return active


def _time_first_tokens(client: Client, plan: Plan, say: Callable[[str], None]) -> dict[str, Figure]:
    figures = {}
    for load in dict.fromkeys(Load(n, min(t, _WARM_UP_TOKENS)) for n, t in plan.first_tokens):
        client.first_token_ms(load)
    for load in plan.first_tokens:
        name = load.length() if load.requests == 1 else f"{load.requests}x{load.length()}"
        figures[name] = _figure([client.first_token_ms(load) for _ in range(plan.runs)])
        say(f"first token at {name}: {figures[name]['median']:,.0f} ms")
    return figures


def _time_rounds(client: Client, plan: Plan, say: Callable[[str], None]) -> dict[str, Figure]:
    figures = {}
    for load in plan.rounds:
        name, prompts = f"{load.requests}x{load.length()}", client.cached_prompts(load)
        figures[name] = _figure([client.round_ms(prompts) for _ in range(plan.runs)])
        say(f"round at {name}: {figures[name]['median']:.2f} ms")
    return figures


def _trace_kernels(client: Client, plan: Plan) -> dict[str, list[trace.KernelTime]]:
    """Trace the first load of each kind."""
    layers, kernels = plan.rank["num_hidden_layers"], {}
    for load in plan.first_tokens[:1]:
        events = trace.record(client.server, client.fresh_prompts(load), 1)
        kernels[f"prefill of {load.length()}"] = trace.by_time(events, layers)
    for load in plan.rounds[:1]:
        events = trace.record(client.server, client.cached_prompts(load), 8)
        name = f"round at {load.requests}x{load.length()}"
        kernels[name] = trace.by_time(trace.last_target_replay(events), layers)
    return kernels


def _figure(times: Sequence[float]) -> Figure:
    median, least, most = statistics.median(times), min(times), max(times)
    mean = round(statistics.mean(times), 3)
    return Figure(median=round(median, 3), min=round(least, 3), max=round(most, 3), mean=mean)
