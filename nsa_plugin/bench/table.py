"""Bench's report, for a terminal."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tabulate import tabulate

from nsa_plugin.bench.agreement import SCORED_TOKENS, Distance
from nsa_plugin.bench.collectives import Modelled
from nsa_plugin.bench.measure import Figure, Result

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
    lines += [f"Left out: {'; '.join(report['left_out'])}.", *report["notes"]]
    for column, cause in report.get("failures", {}).items():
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
    if any(
        r.get("gpu_first_token_ms") or r.get("gpu_round_ms") for r in report["results"].values()
    ):
        lines.append(
            "GPU time is how long a kernel or a copy was running, in one more run under the "
            "profiler. The rest of the wall time is the host's, or gaps between kernels."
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
    if any(result.get("logprob_distance") for result in report["results"].values()):
        lines.append(
            "Log-probabilities show the mean and the largest distance from stock's, in nats. "
            "Stock's own is that of its second run. Prefill scores a prompt's last "
            f"{SCORED_TOKENS} tokens, and decode the reply while both have the same tokens."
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

    rows, modelled = [], by_load("modelled_first_token_ms")
    gpu_first_tokens, gpu_rounds = by_load("gpu_first_token_ms"), by_load("gpu_round_ms")
    for load, figures in by_load("first_token_ms").items():
        rows.append(row(f"First token, {load}, ms", figures, partial(_time_cell, style=",.0f")))
        if load in gpu_first_tokens:
            cell = partial(_gpu_cell, style=",.0f")
            rows.append(row(f"First token, {load}, GPU time", gpu_first_tokens[load], cell))
        if load in modelled:
            rows.append(row(f"First token, {load}, links modelled", modelled[load], _modelled_cell))
    for load, figures in by_load("round_ms").items():
        rows.append(row(f"Decode round, {load}, ms", figures, partial(_time_cell, style=".2f")))
        if load in gpu_rounds:
            cell = partial(_gpu_cell, style=".2f")
            rows.append(row(f"Decode round, {load}, GPU time", gpu_rounds[load], cell))
    rows.append(["Memory for KV, GiB", *(f"{result['kv_gib']:.2f}" for result in results.values())])
    for load, distances in by_load("logprob_distance").items():
        for phase in ("prefill", "decode"):
            cells = (
                _distance_cell(distances[c].get(phase)) if c in distances else "" for c in results
            )
            rows.append([f"Log-probabilities, {phase} at {load}", *cells])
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
