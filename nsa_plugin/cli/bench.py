"""`nsa-plugin bench`: what the plugin gains on a real-size model, on one GPU or on all ranks."""

from __future__ import annotations

import dataclasses
import importlib.util
import json as json_format
import os
import shlex
import signal
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from packaging.version import Version

from nsa_plugin.bench import models, rank, report
from nsa_plugin.bench.columns import measure_in_turn, say
from nsa_plugin.bench.families import family_of
from nsa_plugin.bench.families.family import Config, Family
from nsa_plugin.bench.launch_line import LaunchLine
from nsa_plugin.bench.loads import DEFAULT_LOADS, Load
from nsa_plugin.bench.measure import WITHOUT_FAST_PATH
from nsa_plugin.bench.plan import Plan
from nsa_plugin.bench.prompts import read_tokens
from nsa_plugin.bench.table import render
from nsa_plugin.cli.pasted_line import PastedLine
from nsa_plugin.settings import Settings, expanded, verify_every

_DEFAULT_COLUMNS = ("stock", "fast")
_LEAST_PROMPT_TOKENS = 2**16
"""So much of a prompts file is read even for short loads, so that their runs differ."""
_PAGE_TOKENS = 256
"""The prefix cache keeps whole pages, and every family's page size divides this."""
_CHOSEN_BY_BENCH = ("model-path", "attention-backend", "host", "port")
_PARALLEL_SIZES = (
    "tp-size",
    "tensor-parallel-size",
    "dp-size",
    "data-parallel-size",
    "attn-dp-size",
    "attention-data-parallel-size",
    "pp-size",
    "pipeline-parallel-size",
)


def run(
    model: str,
    tp: int | None,
    layers: int | None,
    first_token: Sequence[str] | None,
    turns: Sequence[str] | None,
    rounds: Sequence[str] | None,
    runs: int,
    draft_steps: int | None,
    columns: Sequence[str] | None,
    kernels: bool,
    json: bool,
    sglang_flags: Sequence[str],
    real: bool = False,
    prompts: Path | None = None,
    stock_flags: str = "",
    output: Path | None = None,
    logs: Path | None = None,
    preload: bool = False,
    gpu_time: bool | None = None,
    min_seconds: int = 0,
    alternate: bool = False,
    real_prefills: bool = False,
) -> int:
    loads = _choose_loads({"--first-token": first_token, "--turns": turns, "--rounds": rounds})
    pasted = PastedLine.read(sglang_flags)
    os.environ.update(pasted.variables)
    line = LaunchLine.read(pasted.flags, real)
    notes = [*pasted.notes, *line.notes]
    model = _choose_model(model, notes)
    tp = _choose_tp(tp, line.tp, real) or models.default_tp(model)
    plan = Plan(
        rank={},
        first_tokens=loads["--first-token"],
        turns=loads["--turns"],
        rounds=loads["--rounds"],
        runs=runs,
        draft_steps=0,
        kernels=kernels,
        extra_flags=line.flags,
        tp=tp,
        real=real,
        checkpoint=_checkpoint(model) if real else None,
        stock_flags=shlex.split(stock_flags),
        min_seconds=min_seconds,
        real_prefills=real_prefills,
    )
    _check_flags(plan)
    if output and (not output.parent.is_dir() or (output.exists() and not output.is_file())):
        raise ValueError(f"--output must be a plain file in a directory that exists: {output}")
    Settings.from_env()
    if importlib.util.find_spec("sglang") is None:
        raise ValueError("SGLang is not installed. It is this package's sglang extra")
    whole = rank.language_model(models.load_config(model))
    _check_release(family_of(whole))
    plan = dataclasses.replace(
        plan,
        backend=_dense_backend(family_of(whole), line.backend),
        ranks_with_one_selection=family_of(whole).ranks_with_one_selection(whole, tp),
    )
    columns = _choose_columns(family_of(whole), columns, real)
    _check_verifier(plan, columns)
    plan = _with_model(plan, whole, models.model_directory(model), layers, notes)
    if draft_steps is None:  # a real deployment has the drafts of its own flags, or none
        draft_steps = 0 if real else models.default_draft_steps(model, whole)
    plan = _with_draft(plan, draft_steps, notes)
    if gpu_time is None:
        gpu_time = plan.family().is_host_bound or bool(plan.turns)
    plan = dataclasses.replace(plan, gpu_time=gpu_time)
    plan = _within_context(plan, notes)
    _check_loads(plan)
    if prompts:
        plan = _with_prompts(plan, prompts, models.model_directory(model))
    if not torch.cuda.is_available():
        raise ValueError("no GPU is visible, and bench times real servers on one")
    is_sized_by_operator = layers and _given(plan.extra_flags, ["max-total-tokens"])
    if not (real or is_sized_by_operator):
        plan = _cut_to_fit(plan, notes)
    if not plan.checkpoint:
        notes += plan.family().differences(whole, plan.rank, 1 if real else tp)
    if alternate:
        _check_room_for_all(plan, columns)
    notes += _caveats(plan, columns, preload, alternate)
    found = report.blank(model, whole, plan, version("sglang"), notes)
    for note in notes:
        say("bench", note)

    _clean_up_on_termination()
    if logs:
        logs.mkdir(parents=True, exist_ok=True)
    save = partial(report.save, found, output)
    try:
        measure_in_turn(found, columns, plan, save, logs, preload, alternate)
    finally:
        if found["results"]:
            print(json_format.dumps(found, indent=2) if json else render(found), flush=True)
    if found["disagreements"]:
        return 1
    return 2 if found["failures"] else 0


def _choose_loads(given: Mapping[str, Sequence[str] | None]) -> dict[str, list[Load]]:
    """Give each flag its loads. Turns and the other kinds do not bring each other's defaults."""
    has_turns = given["--turns"] is not None
    has_others = given["--first-token"] is not None or given["--rounds"] is not None
    chosen = {}
    for flag, texts in given.items():
        if texts is None:
            is_left_out = has_others if flag == "--turns" else has_turns
            texts = [] if is_left_out else DEFAULT_LOADS[flag].split()
        chosen[flag] = list(dict.fromkeys(map(Load.parse, texts)))
        for load in chosen[flag]:
            if load.new and flag != "--turns":
                raise ValueError(f"{load.name()} is a turn: give it to --turns, and not to {flag}")
            if not load.new and flag == "--turns":
                raise ValueError(f"{load.name()} is no turn: add its new tokens, as in 128K+512")
            if load.new == 1:
                raise ValueError(f"{load.name()} is a decode step: a turn has two tokens or more")
            if load.new and load.tokens % _PAGE_TOKENS:
                raise ValueError(
                    f"the prefix of {load.name()} must be a multiple of {_PAGE_TOKENS} tokens, "
                    "since the prefix cache keeps whole pages"
                )
    return chosen


def _choose_model(typed: str, notes: list[str]) -> str:
    """A path that exists is never taken for another spelling of a built-in model."""
    model = typed if expanded(typed).exists() else models.known_name(typed, models.BUILT_IN)
    if model != typed:
        notes.append(f"{typed} is taken for the built-in {model}, which has random weights.")
    return model


def _choose_tp(own: int | None, in_line: int | None, real: bool) -> int | None:
    """With `real`, SGLang's own flag has the last word."""
    if own and in_line and own != in_line and not real:
        raise ValueError(f"--tp is {own}, but the flags after -- ask for {in_line}: give only one")
    return in_line or own


def _dense_backend(family: Family, named: str | None) -> str | None:
    """Return the backend that a launch line names for both columns.

    It may also name that of either column. "nsa" is SGLang's old name for "dsa".
    """
    if {"nsa": "dsa"}.get(named or "", named) in (None, family.backend, "nsa_plugin"):
        return None
    if family.backend:
        raise ValueError(
            f"--attention-backend {named} cannot be passed to SGLang: for {family.name}, bench "
            f"compares {family.backend} with nsa_plugin"
        )
    return named


def _checkpoint(model: str) -> Path | None:
    directory = models.model_directory(model)
    return directory if directory and models.has_weights(directory) else None


def _check_flags(plan: Plan) -> None:
    _refuse(plan.stock_flags, _CHOSEN_BY_BENCH, "bench chooses it")
    _refuse((*plan.extra_flags, *plan.stock_flags), ["nnodes"], "bench runs on one host")
    if not plan.checkpoint:
        _refuse((*plan.extra_flags, *plan.stock_flags), ["load-format"], "bench chooses it")
    if not plan.real:
        reason = "without --real, bench runs one rank, whose share is set by its own --tp"
        _refuse(plan.extra_flags, _PARALLEL_SIZES, reason)
    _refuse(plan.stock_flags, _PARALLEL_SIZES, "every column has the same ranks")
    if plan.turns:
        reason = "turns need the prefix cache"
        _refuse((*plan.extra_flags, *plan.stock_flags), ["disable-radix-cache"], reason)


def _check_verifier(plan: Plan, columns: Sequence[str]) -> None:
    if verify_every() and plan.imitated_ranks() and set(columns) - set(WITHOUT_FAST_PATH):
        raise ValueError(
            "NSA_PLUGIN_VERIFY cannot check a lone rank, for which bench makes up the other ranks' "
            "rows. Pass --real, or set NSA_PLUGIN_FAST to a list of parts without split"
        )


def _refuse(flags: Sequence[str], names: Sequence[str], reason: str) -> None:
    if given := _given(flags, names):
        raise ValueError(f"{given} cannot be passed to SGLang: {reason}")


def _given(flags: Sequence[str], names: Sequence[str]) -> str | None:
    """Return the first flag that has one of these names. SGLang takes any beginning of a name."""
    for flag in flags:
        given = flag.partition("=")[0]
        if len(given) > 2 and any(f"--{name}".startswith(given) for name in names):
            return given
    return None


def _check_release(family: Family) -> None:
    if Version(version("sglang")) < Version(family.oldest_sglang):
        raise ValueError(
            f"{family.name} needs SGLang {family.oldest_sglang} or later, and this is "
            f"{version('sglang')}"
        )


def _choose_columns(family: Family, asked: Sequence[str] | None, real: bool) -> list[str]:
    """Refuse a column that would be stock under another name."""
    columns = list(dict.fromkeys(asked or _DEFAULT_COLUMNS))
    if idle := [column for column in columns if column not in family.columns]:
        raise ValueError(
            f"the plugin has no {' or '.join(idle)} column for {family.name} yet: choose "
            f"--columns from {', '.join(family.columns)}"
        )
    if real:  # the others are compared with it
        columns.sort(key=lambda column: column != "stock")
    return columns


def _with_model(
    plan: Plan, whole: Config, directory: Path | None, layers: int | None, notes: list[str]
) -> Plan:
    """Give the plan the config to serve."""
    if plan.checkpoint and layers:
        raise ValueError("--layers cannot cut a model that is served with its own weights")
    config = whole
    if not plan.checkpoint:
        config, replaced = models.for_random_weights(whole, directory)
        config = family_of(whole).without_extras(config)
        if replaced:
            notes.append(f"FP8 weights stand in for this model's, which are in {replaced}.")
        if plan.real:  # the model's own code is not in the directory that is served
            config = {name: value for name, value in config.items() if name != "auto_map"}
        else:
            config = rank.split(config, plan.tp)
        config = rank.with_layers(config, layers or config["num_hidden_layers"])
    return dataclasses.replace(plan, rank=config)


def _with_draft(plan: Plan, steps: int, notes: list[str]) -> Plan:
    """Give the plan drafts only where they can run."""
    if steps and not plan.family().draft(plan.rank):
        steps = 0
        notes.append("The model has no draft layer, so a round is one plain decode.")
    if steps and plan.parallelism().pipeline > 1:
        steps = 0
        notes.append("Pipeline stages are served without drafts, so a round is one plain decode.")
    return dataclasses.replace(plan, draft_steps=steps)


def _within_context(plan: Plan, notes: list[str]) -> Plan:
    context = plan.rank["max_position_embeddings"]

    def fitted(loads: Sequence[Load]) -> list[Load]:
        for load in loads:
            if (shorter := load.within(context)) != load:
                notes.append(
                    f"{load.name()} leaves no room for a reply, so it is {shorter.name()}."
                )
        return list(dict.fromkeys(load.within(context) for load in loads))

    return dataclasses.replace(
        plan,
        first_tokens=fitted(plan.first_tokens),
        turns=fitted(plan.turns),
        rounds=fitted(plan.rounds),
    )


def _check_loads(plan: Plan) -> None:
    context = plan.rank["max_position_embeddings"]
    if not plan.loads():
        raise ValueError("there is nothing to time: give --first-token, --turns or --rounds a load")
    for load in plan.loads():
        if load.context() > context:
            raise ValueError(
                f"a prompt of {load.length()} and its reply do not fit the model's context of "
                f"{context:,} tokens: choose loads with --first-token, --turns and --rounds"
            )


def _with_prompts(plan: Plan, file: Path, directory: Path | None) -> Plan:
    if not plan.real:
        raise ValueError("--prompts needs --real, since one rank has only part of the vocabulary")
    largest = max(load.requests * (load.tokens + load.new) for load in plan.loads())
    tokens = read_tokens(
        file, directory, plan.rank["vocab_size"], max(largest, _LEAST_PROMPT_TOKENS)
    )
    longest = max(load.tokens + load.new for load in plan.loads())
    if len(tokens) < longest:
        raise ValueError(f"{file} has {len(tokens):,} tokens, and the longest prompt {longest:,}")
    return dataclasses.replace(plan, prompt_tokens=tokens)


def _cut_to_fit(plan: Plan, notes: list[str]) -> Plan:
    card_bytes = torch.cuda.get_device_properties(0).total_memory
    fitting = rank.layers_that_fit(plan.rank, plan.kv_tokens(), card_bytes, plan.has_fp8_kv())
    if fitting < plan.rank["num_hidden_layers"]:
        notes.append(
            f"Cut to {fitting} layers: {plan.rank['num_hidden_layers']} do not fit this GPU's "
            f"{card_bytes / 2**30:.0f} GiB beside the KV of these loads."
        )
    return dataclasses.replace(plan, rank=rank.with_layers(plan.rank, fitting))


def _check_room_for_all(plan: Plan, columns: Sequence[str]) -> None:
    if "--max-total-tokens" not in plan.flags():
        raise ValueError(
            "with --alternate, the first server's cache would fill the GPU: pass "
            "--max-total-tokens after --"
        )
    if not plan.real:
        share = torch.cuda.get_device_properties(0).total_memory // len(columns)
        fitting = rank.layers_that_fit(plan.rank, plan.kv_tokens(), share, plan.has_fp8_kv())
        if fitting < plan.rank["num_hidden_layers"]:
            raise ValueError(f"{len(columns)} servers fit this GPU with --layers {fitting} at most")


def _caveats(plan: Plan, columns: Sequence[str], preload: bool, alternate: bool) -> list[str]:
    notes = []
    if "--config" in plan.extra_flags:
        notes.append(
            "Only SGLang reads the file of --config, so bench does not know of any parallel size "
            "or drafts in it. Give those as flags."
        )
    if plan.parallelism().must_share_a_gpu():
        notes.append(
            f"This host has too few GPUs, so all {plan.parallelism().ranks} ranks took turns on "
            "one. The log-probabilities are real, but the times and the memory mean nothing."
        )
    if plan.real and "stock" not in columns:
        notes.append("Without the stock column, no log-probabilities are compared.")
    if not plan.real and plan.tp > 1 and not plan.link():
        cause = f"we have no published times for {plan.tp} ranks"
        if not plan.family().models_links:
            cause = "this model's later layers may see only the end of a prompt"
        notes.append(f"No links are modelled, since {cause}.")
    if alternate:
        notes.append("The servers took turns, run by run. They shared the GPU's memory.")
    elif preload:
        notes.append("Servers that waited for their turn may have held some of the GPU's memory.")
    return notes


def _clean_up_on_termination() -> None:
    """Make a closed terminal or a plain `kill` clean up as Ctrl-C does."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
