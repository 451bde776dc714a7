"""Bench's report, for a terminal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

from nsa_plugin.bench.measure import Figure, Result

_KERNELS_SHOWN = 30


def render(report: Mapping[str, Any]) -> str:
    results: Mapping[str, Result] = report["results"]
    depth = f"{report['layers']} of {report['model_layers']} layers"
    lines = [
        f"{report['model']}, one rank of {report['tp']}, {depth}, on one {report['gpu']} "
        f"with SGLang {report['sglang']}",
        f"Flags: {report['flags']}",
        "",
        tabulate(_rows(results), ["", *results], disable_numparse=True),
        "",
        f"Times are the median and range of {report['runs']} runs, then the speed-up over stock.",
        "Memory for KV is the cache plus what is free beside it once graphs are captured.",
    ]
    for column, result in results.items():
        if result["active"]:
            lines.append(f"Active in {column}: {', '.join(result['active'])}.")
    lines += [f"Left out: {'; '.join(report['left_out'])}.", *report["notes"]]
    for column, result in results.items():
        for load, kernels in result["kernels"].items():
            total = sum(kernel["microseconds"] for kernel in kernels)
            rows = [(k["microseconds"], k["launches"], k["kernel"][:90]) for k in kernels]
            lines += ["", f"{column}, {load}: {total:,.1f} µs of kernels in an average layer"]
            lines.append(tabulate(rows[:_KERNELS_SHOWN], ["µs", "launches", "kernel"]))
    return "\n".join(lines)


def _rows(results: Mapping[str, Result]) -> list[list[str]]:
    first, rows = next(iter(results.values())), []
    for load in first["first_token_ms"]:
        figures = {column: result["first_token_ms"][load] for column, result in results.items()}
        rows.append([f"First token, {load}, ms", *_cells(figures, ",.0f")])
    for load in first["round_ms"]:
        figures = {column: result["round_ms"][load] for column, result in results.items()}
        rows.append([f"Decode round, {load}, ms", *_cells(figures, ".2f")])
    rows.append(["Memory for KV, GiB", *(f"{result['kv_gib']:.2f}" for result in results.values())])
    return rows


def _cells(figures: Mapping[str, Figure], style: str) -> list[str]:
    cells = []
    for column, figure in figures.items():
        cell = f"{figure['median']:{style}} ({figure['min']:{style}} to {figure['max']:{style}})"
        if column != "stock" and "stock" in figures:
            cell += f" {figures['stock']['median'] / figure['median']:.3f}x"
        cells.append(cell)
    return cells
