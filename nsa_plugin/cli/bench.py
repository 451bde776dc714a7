"""`nsa-plugin bench`: what the plugin would gain on a real-size model, measured on one GPU."""

from __future__ import annotations

import dataclasses
import importlib.util
import json as json_format
import signal
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from nsa_plugin.bench import rank
from nsa_plugin.bench.loads import Load
from nsa_plugin.bench.measure import Plan, Result, measure
from nsa_plugin.bench.models import load_config
from nsa_plugin.bench.table import render
from nsa_plugin.settings import Settings

LEFT_OUT = (
    "the all-reduce between ranks",
    "real routing and selections, since weights and prompts are random",
    "real acceptance, since each round yields one token",
)
_OWN_FLAGS = {
    "bench chooses it": ("model", "model-path", "load-format", "attention-backend", "host", "port"),
    "bench runs one rank, whose share is set by its own --tp": (
        "tp",
        "tp-size",
        "tensor-parallel-size",
        "dp",
        "dp-size",
        "data-parallel-size",
        "pp-size",
        "pipeline-parallel-size",
        "nnodes",
    ),
}


def run(
    model: str,
    tp: int,
    layers: int | None,
    first_token: Sequence[str],
    rounds: Sequence[str],
    runs: int,
    draft_steps: int,
    columns: Sequence[str],
    kernels: bool,
    json: bool,
    sglang_flags: Sequence[str],
) -> int:
    first_loads, round_loads = list(map(Load.parse, first_token)), list(map(Load.parse, rounds))
    _check_flags(sglang_flags)
    Settings.from_env()
    if importlib.util.find_spec("sglang") is None:
        raise ValueError("SGLang is not installed. It is this package's sglang extra")
    whole = load_config(model)
    share = rank.split(whole, tp)
    share = rank.with_layers(share, layers or share["num_hidden_layers"])
    notes = []
    if draft_steps and not share.get("num_nextn_predict_layers"):
        draft_steps = 0
        notes.append("The model has no MTP layer, so a round is one plain decode.")
    plan = Plan(share, first_loads, round_loads, runs, draft_steps, kernels, sglang_flags)
    _check_loads(plan)
    if not torch.cuda.is_available():
        raise ValueError("no GPU is visible, and bench times real servers on one")

    card = torch.cuda.get_device_properties(0)
    fitting = rank.layers_that_fit(share, plan.kv_tokens(), card.total_memory)
    if fitting < share["num_hidden_layers"]:
        notes.append(
            f"Cut to {fitting} layers: {share['num_hidden_layers']} do not fit this GPU's "
            f"{card.total_memory / 2**30:.0f} GiB beside the KV of these loads."
        )
        plan = dataclasses.replace(plan, rank=rank.with_layers(share, fitting))
    for note in notes:
        _say("bench", note)
    report = {
        "model": model,
        "tp": tp,
        "layers": fitting,
        "model_layers": whole["num_hidden_layers"],
        "gpu": card.name,
        "sglang": version("sglang"),
        "flags": plan.flags(),
        "runs": runs,
        "left_out": LEFT_OUT,
        "notes": notes,
        "results": _measure_in_turn(columns, plan),
    }
    print(json_format.dumps(report, indent=2) if json else render(report))
    return 0


def _check_flags(flags: Sequence[str]) -> None:
    given = {flag.partition("=")[0] for flag in flags}
    for reason, names in _OWN_FLAGS.items():
        for name in names:
            if f"--{name}" in given:
                raise ValueError(f"--{name} cannot be passed to SGLang: {reason}")


def _check_loads(plan: Plan) -> None:
    loads, context = (*plan.first_tokens, *plan.rounds), plan.rank["max_position_embeddings"]
    if not loads:
        raise ValueError("there is nothing to time: give --first-token or --rounds a load")
    for load in loads:
        if load.kv_tokens() // load.requests > context:
            raise ValueError(
                f"a prompt of {load.length()} and its reply do not fit the model's context of "
                f"{context:,} tokens: choose loads with --first-token and --rounds"
            )


def _measure_in_turn(columns: Sequence[str], plan: Plan) -> dict[str, Result]:
    # A closed terminal or a plain `kill` then cleans up as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="nsa-plugin-bench-") as scratch:
        model = Path(scratch)
        (model / "config.json").write_text(json_format.dumps(plan.rank))
        return {
            column: measure(column, plan, model, partial(_say, column))
            for column in dict.fromkeys(columns)
        }


def _say(speaker: str, text: str) -> None:
    print(f"{speaker}: {text}", file=sys.stderr, flush=True)
