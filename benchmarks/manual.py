"""Rewrite the manual's tables and chart from docs/results: python -m benchmarks.manual"""

import json
import re
from pathlib import Path

from benchmarks import kernel_tables, served_tables, tables

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs/results"
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
MODELS = ("v32", "v32-fp8", "glm-5.3", "glm-5.3-flash", "v4-flash")
WITH_SECOND_RIVAL = ("v4-flash-tp4", "v4-pro", "v4.1")
"""For each of these, stock ran as it is by default, and again with prefill graphs."""
FURTHER_LOADS = {
    "glm-5.3": ("glm-5.3-long-prompts", "glm-5.3-long-rounds"),
    "v4-flash": ("v4-flash-turns",),
}
"""These reports give a model the loads that its own report lacks."""
WITHOUT_GRAPHS = ("glm-5.3-turns-eager", "v4-flash-turns-eager")
_BLOCK = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def deployment(name, label="", column="fast"):
    (found,) = tables.read([f"{label}={RESULTS / name}.json"], column)
    for other in FURTHER_LOADS.get(name, ()):
        found.figures = deployment(other).figures | found.figures
    return found


def with_second_rivals():
    return [(deployment(name), deployment(f"{name}-stock-graphs")) for name in WITH_SECOND_RIVAL]


def over_best_stock():
    others = [served_tables.over_faster_stock(*pair) for pair in with_second_rivals()]
    return [*map(deployment, MODELS), *others]


def blocks():
    """Return each table, by the name that marks its place."""
    measured = json.loads((RESULTS / "results.json").read_bytes())
    kernels = {name: each["results"] for name, each in measured.items()}
    models, pairs = list(map(deployment, MODELS)), with_second_rivals()
    served = [*models, *(own for own, _ in pairs)]
    turns = [*served, *map(deployment, WITHOUT_GRAPHS)]
    rounds = [*served, deployment("v4.1-no-draft", "V4.1, no draft")]
    deterministic = [
        deployment(f"deterministic-{heads}", f"{model}, {heads} heads", "deterministic")
        for model, heads in (("V3.2", 16), ("GLM-5.3", 64))
    ]
    return {
        "gains": served_tables.headline(over_best_stock()),
        "first_token": tables.times(models, "fast", tables.FIRST_TOKENS),
        "v4_first_token": served_tables.v4_first_tokens(pairs),
        "rounds": tables.times(rounds, "fast", tables.ROUNDS),
        "turns": tables.times(turns, "fast", tables.TURNS),
        "turn_pace": tables.turn_pace(turns, "fast"),
        "deterministic": served_tables.deterministic(deterministic),
        "decode": kernel_tables.decode(kernels),
        "prefill": kernel_tables.prefill(kernels),
        "invariant": kernel_tables.invariant(kernels),
        "window": kernel_tables.window(kernels),
        "fp4_decode": kernel_tables.fp4_decode(kernels),
        "fp4_prefill": kernel_tables.fp4_prefill(kernels),
        "others": kernel_tables.others(kernels),
    }


def filled(text):
    found = blocks()
    if empty := [block[2] for block in _BLOCK.finditer(text) if not found[block[2]]]:
        raise ValueError(f"{RESULTS} has no figures for the table of {' and '.join(empty)}")
    return _BLOCK.sub(lambda block: f"{block[1]}{found[block[2]]}\n{block[3]}", text)


if __name__ == "__main__":
    from benchmarks.charts import draw_gains

    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw_gains(over_best_stock(), RESULTS / "gains.png")
