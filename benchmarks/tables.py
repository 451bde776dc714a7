"""Print the manual's Markdown tables from the JSON reports of `nsa-plugin bench`.

    python -m benchmarks.tables v32.json glm.json "V3.2, tuned stock=v32-fa3.json"

Reports of one deployment are joined, so its columns and loads may come from separate runs.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Iterable, Sequence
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
MEASURES = (WALL, MODELLED, GPU, ROUND, GPU_ROUND)


class Figure(NamedTuple):
    milliseconds: float
    flags: str


@dataclass
class Deployment:
    label: str
    machine: str
    figures: dict[tuple[Measure, str, Load], Figure] = field(default_factory=dict)
    """The key's middle part is the column."""

    def add(self, report: Report, columns: Iterable[str]) -> None:
        if machine_of(report) != self.machine:
            raise ValueError(f"{self.label} ran on {machine_of(report)}, and on {self.machine}")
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


def times(deployments: Sequence[Deployment], column: str, is_rounds: bool) -> str:
    """Give each load a row, with stock, the column and the gain for each measure that any has."""
    candidates = (ROUND, GPU_ROUND) if is_rounds else (WALL, GPU, MODELLED)
    wall, *others = candidates
    measures = [wall, *(m for m in others if any(d.compares(m, column) for d in deployments))]
    headings = ["Model", "Load" if is_rounds else "Prompt"]
    for measure in measures:
        headings += [f"{name}{measure.heading}" for name in ("Stock", column.title(), "Gain")]
    rows, style = [], ".2f" if is_rounds else ",.0f"
    for deployment in deployments:
        for index, load in enumerate(deployment.loads(wall)):
            name = load.round_name() if is_rounds else load.name()
            row = ["" if index else deployment.label, spaced(name)]
            for measure in measures:
                pair = deployment.pair(measure, column, load)
                row += [milliseconds(each, style) for each in pair]
                row.append(gain(*pair))
            rows.append(row)
    return markdown(rows, headings)


def gains(deployments: Sequence[Deployment], column: str, loads: Sequence[Load] = ()) -> str:
    """Give each deployment one row, with its measured gain and then the modelled one."""
    loads = loads or sorted({load for each in deployments for load in each.loads(WALL)})
    rows = []
    for deployment in (each for each in deployments if each.loads(WALL)):
        row = [deployment.label]
        for load in loads:
            measured, modelled = (gain(*deployment.pair(m, column, load)) for m in (WALL, MODELLED))
            row.append(f"{measured} ({modelled})" if modelled else measured)
        rows.append(row)
    return markdown(rows, ["Model", *(spaced(load.name()) for load in loads)])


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
    return load_name.replace("x", f" {TIMES} ")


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
        "First token, in ms": times(deployments, column, is_rounds=False),
        "Decode round, in ms": times(deployments, column, is_rounds=True),
    }
    if not any(tables.values()):
        parser.error(f"these reports have no figure for stock or {column}")
    for title, table in tables.items():
        if table:
            print(f"{title}:\n\n{table}\n")
    print(provenance(deployments, column))


if __name__ == "__main__":
    main()
