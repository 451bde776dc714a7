"""Start a column's server, and confirm that it is what the column stands for."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from nsa_plugin.bench import handshake, launcher
from nsa_plugin.bench.client import Client, Source
from nsa_plugin.bench.plan import Plan
from nsa_plugin.bench.result import Result
from nsa_plugin.local_server.server import FP4_EXPERTS, Server
from nsa_plugin.settings import SELECT, Settings

LAUNCHER = ("-m", launcher.__name__)
WITHOUT_FAST_PATH = ("stock", "plugin")


class Column(NamedTuple):
    """A server that is being measured."""

    name: str
    client: Client
    result: Result
    say: Callable[[str], None]
    """It is called after each new figure is in `result`."""


def start(column: str, plan: Plan, scratch: Path, logs: Path, gate: Path | None = None) -> Server:
    """Start a column's server. With a `gate`, it stays off the GPU until that file exists.

    `scratch` holds the config that is served without a checkpoint, and gets temporary files.
    """
    imitated = 0 if column in WITHOUT_FAST_PATH else plan.imitated_ranks()
    env = _plugin_variables(column) | _sglang_variables(plan)
    env |= {
        "TMPDIR": str(scratch),
        handshake.GATE_VARIABLE: str(gate or ""),
        handshake.PAD_VARIABLE: str(plan.tp) if plan.pads_heads() else "",
        handshake.IMITATE_VARIABLE: str(imitated or ""),
        handshake.BATCHES_VARIABLE: str(_batches_file(column, scratch)),
    }
    _batches_file(column, scratch).unlink(missing_ok=True)
    backend = plan.family().backend if column == "stock" else "nsa_plugin"
    flags = f"--attention-backend {backend}" if backend and not plan.backend else ""
    if column == "stock":
        flags += f" {shlex.join(plan.stock_flags)}"
    elif plan.backend:  # that flag is taken, so the variable turns the plugin on
        env[SELECT] = "1"
    if column == "deterministic":
        flags += " --enable-deterministic-inference"
    model, log = plan.checkpoint or scratch, logs / f"{column}.log"
    return Server(model, log, flags, env, LAUNCHER, base_flags=plan.flags())


def _batches_file(column: str, scratch: Path) -> Path:
    return scratch / f"{column}.batches"


def _plugin_variables(column: str) -> dict[str, str | None]:
    """The operator's NSA_PLUGIN_ variables apply to the plugin, and never to stock."""
    if column == "stock":
        return {name: None for name in os.environ if name.startswith("NSA_PLUGIN_")}
    if column == "plugin":
        return {"NSA_PLUGIN_FAST": "0"}
    return {} if Settings.from_env().fast else {"NSA_PLUGIN_FAST": None}


def _sglang_variables(plan: Plan) -> dict[str, str | None]:
    variables: dict[str, str | None] = {
        # Random drafts are never accepted, and this makes sure of it. -1 turns the simulation off.
        "SGLANG_SIMULATE_ACC_LEN": "-1" if plan.real else "1",
        # Later releases do this by default. Without it, each long prefix would evict the sliding
        # windows of the earlier ones, and so make them useless.
        "SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS": "1",
    }
    if plan.checkpoint:  # where the variable is not set, SGLang asks the checkpoint
        variables[FP4_EXPERTS] = os.environ.get(FP4_EXPERTS) or None
    return variables


def connect(
    name: str, plan: Plan, server: Server, scratch: Path, result: Result, say: Callable[[str], None]
) -> Column:
    """Wait for a server, and confirm that it is what its column stands for."""
    state = server.state()
    memory = state["memory_usage"]
    if not plan.checkpoint and handshake.FILLED not in server.output():
        raise ChildProcessError("this SGLang did not let bench fill the weights")
    if plan.pads_heads() and handshake.PADDED not in server.output():
        raise ChildProcessError("this SGLang did not let bench pad the heads, as a real rank does")
    result["active"] = _confirm(name, state)
    result["kv_gib"] = round(memory["kvcache"] + memory["startup_available"], 2)
    say(f"the server is up, with room for {memory['token_capacity']:,} tokens")
    image = plan.rank.get("image_token_id")
    words = [token for token in range(2, plan.rank["vocab_size"]) if token != image]
    source = Source(words, plan.prompt_tokens)
    client = Client(server, source, _batches_file(name, scratch), plan.fills())
    return Column(name, client, result, say)


def _confirm(column: str, state: dict[str, Any]) -> list[str]:
    """Return the plugin's active features, which must be those that the column stands for."""
    features = state.get("nsa_plugin", {}).get("features", [])
    active = [report["feature"] for report in features if report["active"]]
    is_fast = state.get("nsa_plugin", {}).get("fast", False)
    if (bool(active), is_fast) != (column != "stock", column not in WITHOUT_FAST_PATH):
        left = "; ".join(f"{r['feature']} ({r['reason']})" for r in features if not r["active"])
        raise ChildProcessError(
            f"the {column} server's status does not match its name. Active: "
            f"{', '.join(active) or 'nothing'}. Left to stock: {left or 'everything'}"
        )
    if any("split across ranks" in name for name in active) and "ranks" not in state["nsa_plugin"]:
        raise ChildProcessError(f"the {column} server splits rows, but counts no collectives")
    return active
