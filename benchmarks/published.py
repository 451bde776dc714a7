"""Which reports in docs/results make up each published deployment.

The manual's tables and the gains that `nsa-plugin explain` quotes both come from here.
"""

import json
from pathlib import Path

from benchmarks import served_tables, tables

RESULTS = Path(__file__).parents[1] / "docs/results"
MODELS = ("v32", "v32-fp8", "glm-5.3", "glm-5.3-flash", "v4-flash", "v4-flash-tp4", "v4-pro")
GATED = ("hy4", "hy4-flash", "gigachat4")
BLOCK_SPARSE = ("minimax-m3", "qwen3.8-flash-next")
FURTHER_LOADS = {
    "glm-5.3": ("glm-5.3-long-loads",),
    "v4-flash": ("v4-flash-turns",),
    "v4.1": ("v4.1-long-rounds",),
}
"""These reports give a model the loads that its own report lacks."""
ROUNDS_ONLY = {
    "minimax-m3-48-layers": "",
    "v4.1-no-draft": "V4.1, no draft",
    "hy4-drafts": "Hy4, with drafts",
}
"""Each has its label, unless the report's own tells it apart."""
WITHOUT_GRAPHS = ("glm-5.3-turns-eager", "v4-flash-turns-eager")
DETERMINISTIC = {
    "deterministic-16": "V3.2, 16 heads",
    "deterministic-glm-5.3": "GLM-5.3, 8 heads",
    "deterministic-64": "GLM-5.3, 64 heads",
    "deterministic-v4-flash": "V4-Flash, 8 heads",
}


def deployment(name, label="", column="fast"):
    (found,) = tables.read([f"{label}={RESULTS / name}.json"], column)
    for other in map(deployment, FURTHER_LOADS.get(name, ())):
        found.figures = other.figures | found.figures
        found.reports += other.reports
    return found


def v41_and_second_rival():
    """For V4.1, stock ran as it is by default, and again with prefill graphs."""
    return deployment("v4.1"), deployment("v4.1-stock-graphs")


def over_best_stock():
    v41 = served_tables.over_faster_stock(*v41_and_second_rival())
    return [*map(deployment, MODELS), v41, *map(deployment, GATED + BLOCK_SPARSE)]


def deterministic():
    return [deployment(name, label, "deterministic") for name, label in DETERMINISTIC.items()]


def kernels():
    measured = json.loads((RESULTS / "results.json").read_bytes())
    return {name: each["results"] for name, each in measured.items()}
