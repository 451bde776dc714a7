"""Print the manual's Markdown tables from the JSON reports of `nsa-plugin bench`.

    python -m benchmarks.tables v32.json glm.json "V3.2, tuned stock=v32-fa3.json"

Reports of one deployment are joined, so its columns and loads may come from separate runs.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from nsa_plugin.bench.families.family import COLUMNS
from nsa_plugin.bench.loads import Load

Report = dict[str, Any]

TIMES = "\N{MULTIPLICATION SIGN}"
MODEL_NAMES = {
    "v32": "V3.2",
    "glm": "GLM-5",
    "glm-5.3": "GLM-5.3",
    "glm-5.3-flash": "GLM-5.3-Flash",
    "v4-flash": "V4-Flash",
    "v4-pro": "V4-Pro",
    "v4.1": "V4.1",
    "hy4": "Hy4",
    "hy4-flash": "Hy4-flash",
    "gigachat4": "GigaChat4",
    "minimax-m3": "MiniMax-M3",
    "qwen3.8-flash-next": "Qwen3.8-Flash-Next",
}


class Measure(NamedTuple):
    """One kind of figure in a column's result."""

    key: str
    part: str | None
    """This picks the number, where a figure has several."""
    heading: str


WALL = Measure("first_token_ms", "median", "")
MODELLED = Measure("modelled_first_token_ms", "total", ", links modelled")
GPU = Measure("gpu_first_token_ms", None, ", GPU time")
ROUND = Measure("round_ms", "median", "")
GPU_ROUND = Measure("gpu_round_ms", None, ", GPU time")
TURN = Measure("turn_ms", "median", "")
MODELLED_TURN = Measure("modelled_turn_ms", "total", ", links modelled")
GPU_TURN = Measure("gpu_turn_ms", None, ", GPU time")
SPAN = Measure("turn_span_ms", None, "")
HOST = Measure("turn_host_ms", "median", "")
IN_GRAPH = Measure("turn_in_graph", None, "")
"""This one's figure is no time, but true or false."""
MEASURES = (
    WALL,
    MODELLED,
    GPU,
    ROUND,
    GPU_ROUND,
    TURN,
    MODELLED_TURN,
    GPU_TURN,
    SPAN,
    HOST,
    IN_GRAPH,
)


class Work(NamedTuple):
    """One kind of load, as a table shows it."""

    heading: str
    measures: tuple[Measure, ...]
    """The first is the wall time."""
    name: Callable[[Load], str]
    style: str


FIRST_TOKENS = Work("Prompt", (WALL, GPU, MODELLED), Load.name, ",.0f")
TURNS = Work("Cached + new tokens", (TURN, GPU_TURN), Load.name, ",.0f")
ROUNDS = Work("Load", (ROUND, GPU_ROUND), Load.round_name, ".2f")


class Figure(NamedTuple):
    milliseconds: float
    flags: str


@dataclass
class Deployment:
    label: str
    machine: str
    figures: dict[tuple[Measure, str, Load], Figure] = field(default_factory=dict)
    """The key's middle part is the column."""
    reports: list[Report] = field(default_factory=list)

    def add(self, report: Report, columns: Iterable[str]) -> None:
        if machine_of(report) != self.machine:
            raise ValueError(f"{self.label} ran on {machine_of(report)}, and on {self.machine}")
        self.reports.append(report)
        for column in columns:
            for measure in MEASURES:
                for name, figure in report["results"].get(column, {}).get(measure.key, {}).items():
                    key = measure, column, Load.parse(name)
                    if key in self.figures:
                        raise ValueError(
                            f"{self.label} already has a figure for {column} at {name}: leave one "
                            "report out, or give it rows of its own as LABEL=FILE"
                        )
                    value = figure[measure.part] if measure.part else figure
                    self.figures[key] = Figure(value, report["flags"])

    def loads(self, measure: Measure) -> list[Load]:
        return sorted({load for kind, _, load in self.figures if kind == measure})

    def compares(self, measure: Measure, column: str) -> bool:
        """Whether it has any figure of this kind for both stock and the column."""
        return any(all(self.pair(measure, column, load)) for load in self.loads(measure))

    def pair(
        self, measure: Measure, column: str, load: Load
    ) -> tuple[Figure | None, Figure | None]:
        """Return stock's figure and the column's."""
        return self.figures.get((measure, "stock", load)), self.figures.get((measure, column, load))


def machine_of(report: Report) -> str:
    return f"{report['gpu']} with SGLang {report['sglang']}"


def label_of(report: Report) -> str:
    """Name the model, and each way in which it is not a whole rank of 8 with the default cache."""
    model: str = report["model"]
    parts = [MODEL_NAMES.get(model, model)]
    if dtypes := re.findall(r"--kv-cache-dtype[ =](\S+)", report["flags"]):
        parts.append("FP8 KV" if dtypes[-1].startswith("fp8") else f"{dtypes[-1]} KV")
    if report["tp"] != 8:
        parts.append(f"TP {report['tp']}")
    if report.get("real"):
        parts.append("all ranks")
    if report["layers"] != report["model_layers"]:
        parts.append(f"{report['layers']} of {report['model_layers']} layers")
    if re.search("--cuda-graph-backend-prefill[ =]disabled", report["flags"]):
        parts.append("no graphs")
    return ", ".join(parts)


def read(sources: Sequence[str], column: str) -> list[Deployment]:
    """Read each FILE or LABEL=FILE, which holds a report or a list of them."""
    deployments: dict[str, Deployment] = {}
    for source in sources:
        given, _, file = source.rpartition("=")
        try:
            content = json.loads(Path(file).read_bytes())
            for report in content if isinstance(content, list) else [content]:
                label = given or label_of(report)
                deployment = deployments.setdefault(label, Deployment(label, machine_of(report)))
                deployment.add(report, ("stock", column))
                for name in report.get("failures", {}).keys() & {"stock", column}:
                    print(f"{file}: the {name} column was not finished", file=sys.stderr)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{file} is not a report of nsa-plugin bench: {error!r}") from error
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from error
    return list(deployments.values())


def milliseconds(figure: Figure | None, style: str = ",.0f") -> str:
    return format(figure.milliseconds, style) if figure else ""


def gain(stock: Figure | None, ours: Figure | None) -> str:
    return ratio(stock.milliseconds, ours.milliseconds) if stock and ours else ""


def ratio(stock: float, ours: float) -> str:
    """Losses are in bold."""
    speed_up = round(stock / ours, 2)
    return f"{speed_up:.2f}{TIMES}" if speed_up >= 1 else f"**{speed_up:.2f}{TIMES}**"


def times(deployments: Sequence[Deployment], column: str, work: Work) -> str:
    """Give each load a row, with stock, the column and the gain for each measure that any has."""
    wall, *others = work.measures
    measures = [wall, *(m for m in others if any(d.compares(m, column) for d in deployments))]
    headings = ["Model", work.heading]
    for measure in measures:
        headings += [f"{name}{measure.heading}" for name in ("Stock", column.title(), "Gain")]
    rows = []
    for deployment in deployments:
        for index, load in enumerate(deployment.loads(wall)):
            row = ["" if index else deployment.label, spaced(work.name(load))]
            for measure in measures:
                pair = deployment.pair(measure, column, load)
                row += [milliseconds(each, work.style) for each in pair]
                row.append(gain(*pair))
            rows.append(row)
    return markdown(rows, headings)


def turn_pace(deployments: Sequence[Deployment], column: str) -> str:
    """Show how far the host holds each turn back, for stock and then for the column."""
    rows = []
    for deployment in deployments:
        for index, load in enumerate(deployment.loads(TURN)):
            graphs, hosts, spans, gpus = (
                deployment.pair(measure, column, load)
                for measure in (IN_GRAPH, HOST, SPAN, GPU_TURN)
            )
            rows.append(
                [
                    "" if index else deployment.label,
                    spaced(load.name()),
                    _both(each and ("yes" if each.milliseconds else "no") for each in graphs),
                    _both(map(milliseconds, hosts)),
                    gain(*hosts),
                    _both(map(milliseconds, spans)),
                    _both(
                        span and gpu and f"{span.milliseconds / gpu.milliseconds:.2f}"
                        for span, gpu in zip(spans, gpus, strict=True)
                    ),
                ]
            )
    headings = ["In a graph", "Host in the forward pass", "Gain, host", "First kernel to last"]
    return markdown(rows, ["Model", TURNS.heading, *headings, "That over GPU time"])


def _both(cells: Iterable[str | None]) -> str:
    pair = list(cells)
    return " → ".join(cell or "none" for cell in pair) if any(pair) else ""


def gains(deployments: Sequence[Deployment], column: str) -> str:
    """Give each deployment one row, with its gain to first token at each length."""
    loads = sorted({load for each in deployments for load in each.loads(WALL)})
    rows = [
        [each.label, *(with_links(each, column, load, WALL, MODELLED) for load in loads)]
        for each in deployments
        if each.loads(WALL)
    ]
    return markdown(rows, ["Model", *(spaced(load.name()) for load in loads)])


def with_links(
    deployment: Deployment, column: str, load: Load, measured: Measure, modelled: Measure
) -> str:
    """Return the measured gain, and in brackets the one with links modelled, if there is one."""
    first, second = (gain(*deployment.pair(each, column, load)) for each in (measured, modelled))
    return f"{first} ({second})" if second else first


def provenance(deployments: Sequence[Deployment], column: str) -> str:
    """Say where the figures are from, and which pairs were not served alike."""
    machines: dict[str, list[str]] = {}
    for deployment in deployments:
        machines.setdefault(deployment.machine, []).append(deployment.label)
    lines = [f"Measured on {machine}: {'; '.join(labels)}." for machine, labels in machines.items()]
    for deployment in deployments:
        pairs = [deployment.pair(measure, column, load) for measure, _, load in deployment.figures]
        if any(stock and ours and stock.flags != ours.flags for stock, ours in pairs):
            lines.append(f"For {deployment.label}, stock and {column} had different flags.")
    return "\n".join(lines)


def spaced(load_name: str) -> str:
    return load_name.replace("x", f" {TIMES} ").replace("+", " + ")


def markdown(rows: list[list[str]], headings: list[str]) -> str:
    return tabulate(rows, headings, tablefmt="github", disable_numparse=True) if rows else ""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.tables",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sources", nargs="+", metavar="[LABEL=]FILE")
    parser.add_argument(
        "--column", choices=COLUMNS[1:], default="fast", help="stock's rival; default: fast"
    )
    arguments = parser.parse_args(argv)
    column = arguments.column
    try:
        deployments = read(arguments.sources, column)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    tables = {
        "Gain to first token, and in brackets with links modelled": gains(deployments, column),
        "First token, in ms": times(deployments, column, FIRST_TOKENS),
        "Turn, in ms": times(deployments, column, TURNS),
        f"The host's share of a turn, in ms, stock → {column}": turn_pace(deployments, column),
        "Decode round, in ms": times(deployments, column, ROUNDS),
    }
    if not any(tables.values()):
        parser.error(f"these reports have no figure for stock or {column}")
    for title, table in tables.items():
        if table:
            print(f"{title}:\n\n{table}\n")
    print(provenance(deployments, column))


if __name__ == "__main__":
    main()
