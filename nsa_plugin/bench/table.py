"""Bench's report, for a terminal."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from tabulate import tabulate

from nsa_plugin.bench.agreement import SCORED_TOKENS, Distance
from nsa_plugin.bench.collectives import Modelled
from nsa_plugin.bench.report import FAILURE_SEPARATOR
from nsa_plugin.bench.result import Figure, Result

_KERNELS_SHOWN = 30


def render(report: Mapping[str, Any]) -> str:
    results: Mapping[str, Result] = report["results"]
    lines = [_title(report), f"Flags: {report['flags']}"]
    if report.get("stock_flags"):
        lines.append(f"For stock also: {report['stock_flags']}")
    lines += ["", tabulate(_rows(results), ["", *results], disable_numparse=True), ""]
    lines += _legend(report)
    for column, result in results.items():
        if result["active"]:
            lines.append(f"Active in {column}: {', '.join(result['active'])}.")
    if report["left_out"]:
        lines.append(f"Left out: {'; '.join(report['left_out'])}.")
    lines += report["notes"]
    lines += [f"TOO FAR FROM STOCK, {each}." for each in report.get("disagreements", ())]
    for column, causes in report.get("failures", {}).items():
        for cause in causes.split(FAILURE_SEPARATOR):
            lines.append(f"FAILED, {column}: {cause.splitlines()[0]}")
    for column, result in results.items():
        for load, kernels in result["kernels"].items():
            total = sum(kernel["microseconds"] for kernel in kernels)
            rows = [(k["microseconds"], k["launches"], k["kernel"][:90]) for k in kernels]
            lines += ["", f"{column}, {load}: {total:,.1f} µs of kernels in an average layer"]
            lines.append(tabulate(rows[:_KERNELS_SHOWN], ["µs", "launches", "kernel"]))
    return "\n".join(lines)


def _title(report: Mapping[str, Any]) -> str:
    ranks = f"all {report['ranks']} ranks" if report.get("real") else f"one rank of {report['tp']}"
    gpus = report.get("gpus", 1)
    return (
        f"{report['model']}, {ranks}, {report['layers']} of {report['model_layers']} layers, "
        f"on {'one' if gpus == 1 else gpus} {report['gpu']} with SGLang {report['sglang']}"
    )


def _legend(report: Mapping[str, Any]) -> list[str]:
    runs = f"{report['runs']}{' or more' if report.get('min_seconds') else ''}"
    lines = [
        f"Times are the median and range of {runs} runs, then the speed-up over stock.",
        "Memory for KV is the cache plus what is free beside it once graphs are captured.",
    ]
    measured = {key for result in report["results"].values() for key in result if result[key]}
    if measured & {"gpu_first_token_ms", "gpu_turn_ms", "gpu_round_ms"}:
        lines.append(
            "GPU time is how long a kernel or a copy was running, in further runs under the "
            "profiler. The rest of the wall time is the host's, or gaps between kernels."
        )
    if "turn_ms" in measured:
        lines.append(
            "A turn is new tokens on a cached prefix. Its wall time includes HTTP and the prefix "
            "cache. The host's time in the forward pass includes any waits for the GPU there."
        )
    if report.get("imitated_ranks") and report["results"].keys() - {"stock", "plugin"}:
        lines.append(
            "Where the fast path splits rows across ranks, this rank did its true share, with "
            "local copies in place of the collectives."
        )
    if link := report.get("link"):
        lines.append(
            "Modelled times are not measured. They add published times for every collective, "
            f"all-reduces included, over {link['name']}: {link['source']}."
        )
    if "logprob_distance" in measured:
        lines.append(
            "Log-probabilities show the mean and the largest distance from stock's, in nats. "
            "Stock's own is that of its second run. Prefill scores a prompt's last "
            f"{SCORED_TOKENS} tokens, and decode the reply while both have the same tokens. "
            "Decode against prefill compares a server with itself, on its whole reply."
        )
    return lines


def _rows(results: Mapping[str, Result]) -> list[list[str]]:
    """A column that failed has empty cells from there on."""

    def by_load(key: str) -> dict[str, dict[str, Any]]:
        loads: dict[str, dict[str, Any]] = {}
        for column, result in results.items():
            figures: Any = result.get(key, {})
            for load, figure in figures.items():
                loads.setdefault(load, {})[column] = figure
        return loads

    def row(title: str, figures: Mapping[str, Any], cell: Callable[[Any, Any], str]) -> list[str]:
        rivals = {column: figures.get("stock") for column in results if column != "stock"}
        return [title, *(cell(figures[c], rivals.get(c)) if c in figures else "" for c in results)]

    rows = []
    for work, kinds in _ROWS.items():
        for load in by_load(kinds[0].key):
            for key, title, cell in kinds:
                if figures := by_load(key).get(load):
                    rows.append(row(f"{work}, {load}, {title}", figures, cell))
    rows.append(["Memory for KV, GiB", *(f"{result['kv_gib']:.2f}" for result in results.values())])
    for load, distances in by_load("logprob_distance").items():
        for phase in ("prefill", "decode", "decode_against_prefill"):
            cells = (
                _distance_cell(distances[c].get(phase)) if c in distances else "" for c in results
            )
            rows.append([f"Log-probabilities, {phase.replace('_', ' ')} at {load}", *cells])
    return rows


def _time_cell(figure: Figure, stock: Figure | None, style: str) -> str:
    cell = f"{figure['median']:{style}} ({figure['min']:{style}} to {figure['max']:{style}})"
    return f"{cell} {stock['median'] / figure['median']:.3f}x" if stock else cell


def _gpu_cell(milliseconds: float, stock: float | None, style: str) -> str:
    cell = f"{milliseconds:{style}}"
    return f"{cell} {stock / milliseconds:.3f}x" if stock else cell


def _modelled_cell(figure: Modelled, stock: Modelled | None) -> str:
    cell = f"{figure['total']:,.0f} (links {figure['total'] - figure['measured']:,.0f})"
    return f"{cell} {stock['total'] / figure['total']:.3f}x" if stock else cell


def _distance_cell(distance: Distance | None) -> str:
    if distance is None:
        return "no token in common"
    return f"{distance['mean']:.4f}, at most {distance['max']:.4f}, in {distance['tokens']} tokens"


class _Row(NamedTuple):
    key: str
    title: str
    cell: Callable[[Any, Any], str]
    """It is given a column's figure, and stock's if that is its rival."""


_ROWS = {
    "First token": (
        _Row("first_token_ms", "ms", partial(_time_cell, style=",.0f")),
        _Row("gpu_first_token_ms", "GPU time", partial(_gpu_cell, style=",.0f")),
        _Row("modelled_first_token_ms", "links modelled", _modelled_cell),
    ),
    "Turn": (
        _Row("turn_ms", "ms", partial(_time_cell, style=",.1f")),
        _Row("gpu_turn_ms", "GPU time", partial(_gpu_cell, style=",.1f")),
        _Row("turn_span_ms", "first kernel to last", partial(_gpu_cell, style=",.1f")),
        _Row("turn_host_ms", "host in the forward pass", partial(_time_cell, style=",.1f")),
        _Row("turn_in_graph", "in a graph", lambda in_graph, _: "yes" if in_graph else "no"),
        _Row("modelled_turn_ms", "links modelled", _modelled_cell),
    ),
    "Decode round": (
        _Row("round_ms", "ms", partial(_time_cell, style=".2f")),
        _Row("gpu_round_ms", "GPU time", partial(_gpu_cell, style=".2f")),
        _Row("acceptance", "tokens in a round", lambda tokens, _: f"{tokens:.2f}"),
        _Row("token_ms", "ms for a token", partial(_time_cell, style=".2f")),
    ),
}
"""Each load has these rows, where any column has the figure. The first is its wall time."""
