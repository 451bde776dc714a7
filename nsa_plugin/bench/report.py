"""Bench's report as JSON: what was served, what that leaves out, and what went wrong."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from nsa_plugin.bench import agreement
from nsa_plugin.bench.families.family import Config
from nsa_plugin.bench.plan import Plan
from nsa_plugin.bench.result import Result

Report = dict[str, Any]
FAILURE_SEPARATOR = "\n\nAlso failed: "
"""This stands between the causes in a column's entry under "failures"."""


def blank(model: str, whole: Config, plan: Plan, sglang: str, notes: list[str]) -> Report:
    parallelism, link = plan.parallelism(), plan.link()
    return {
        "model": model,
        "tp": parallelism.tensor if plan.real else plan.tp,
        "real": plan.real,
        "ranks": parallelism.ranks,
        "imitated_ranks": plan.imitated_ranks(),
        "link": link and {"name": link.name, "source": link.source},
        "layers": plan.rank["num_hidden_layers"],
        "model_layers": whole["num_hidden_layers"],
        "gpu": torch.cuda.get_device_properties(0).name,
        "gpus": 1 if parallelism.must_share_a_gpu() else parallelism.ranks,
        "sglang": sglang,
        "nsa_plugin": version("nsa-plugin"),
        "flags": plan.flags(),
        "stock_flags": shlex.join(plan.stock_flags),
        "runs": plan.runs,
        "min_seconds": plan.min_seconds,
        "left_out": _left_out(plan),
        "notes": notes,
        "results": {},
        "failures": {},
        "disagreements": [],
    }


def _left_out(plan: Plan) -> list[str]:
    if plan.real:
        made_up = {"weights": not plan.checkpoint, "prompts": not plan.prompt_tokens}
        random = " and ".join(name for name, is_random in made_up.items() if is_random)
        if not random:
            return []
        return [f"typical routing, selections and acceptance, since {random} are random"]
    left_out = [
        "the all-reduce between ranks" + (", except in the modelled times" if plan.link() else ""),
        "real routing and selections, since weights and prompts are random",
        "real acceptance, since each round yields one token",
    ]
    if plan.fills() and (plan.turns or plan.rounds):
        left_out.append("the prefill of long cached prefixes, whose KV imitates one real chunk's")
    return left_out


def disagreements(results: Mapping[str, Result]) -> list[str]:
    """Name each mean distance between log-probabilities that is well past stock's own."""
    return [
        f"{column}, {phase.replace('_', ' ')} at {load}: the log-probabilities differ by "
        f"{found[phase]['mean']:.4f}, and the limit is {result['logprob_limit'][load]:.4f}"
        for column, result in results.items()
        for load, found in result["logprob_distance"].items()
        for phase in agreement.too_far(found, result["logprob_limit"][load])
    ]


def save(report: Report, output: Path | None) -> None:
    """Replace the file in one step, so that a run killed meanwhile leaves the previous report."""
    if output:
        draft = output.with_name(f"{output.name}.partial")
        draft.write_text(json.dumps(report, indent=2))
        draft.replace(output)
