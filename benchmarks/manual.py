"""Rewrite the manual's tables and chart from docs/results: python -m benchmarks.manual"""

import json
import re
from pathlib import Path

from benchmarks import kernel_tables, served_tables, tables
from nsa_plugin.bench.loads import Load

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs/results"
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
V32_AND_GLM = ("v32", "v32-fp8", "glm-5.3", "glm-5.3-flash")
V4 = ("v4-flash", "v4-flash-tp4", "v4.1")
"""For each of these, stock also ran with prefill graphs."""
WITH_TURNS = ("glm-5.3", "v4-flash")
HEADLINE = [Load.parse(length) for length in ("8K", "32K", "128K")]
_BLOCK = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def deployment(name, label="", column="fast"):
    (found,) = tables.read([f"{label}={RESULTS / name}.json"], column)
    return found


def v4_pairs():
    return [(deployment(name), deployment(f"{name}-stock-graphs")) for name in V4]


def over_best_stock():
    v4 = [served_tables.over_faster_stock(*pair) for pair in v4_pairs()]
    return [*map(deployment, V32_AND_GLM), *v4]


def with_turns():
    """Read each model's NAME-turns.json, and then any further NAME-turns-*.json."""
    files = []
    for name in WITH_TURNS:
        files += [
            *RESULTS.glob(f"{name}-turns.json"),
            *sorted(RESULTS.glob(f"{name}-turns-*.json")),
        ]
    return tables.read([f"={file}" for file in files], "fast")


def blocks():
    """Return each table, by the name that marks its place."""
    measured = json.loads((RESULTS / "results.json").read_bytes())
    kernels = {name: each["results"] for name, each in measured.items()}
    dsa, pro = list(map(deployment, V32_AND_GLM)), deployment("v4-pro")
    others = [(deployment("v4.1-eager"), None), (pro, deployment("v4-pro-stock-graphs"))]
    deterministic = [
        deployment(f"deterministic-{heads}", f"{model}, {heads} heads", "deterministic")
        for model, heads in (("V3.2", 16), ("GLM-5.3", 64))
    ]
    turns, in_graphs = with_turns(), [deployment(f"{name}-turns") for name in WITH_TURNS]
    return {
        "turn_gains": tables.gains(in_graphs, "fast", measures=(tables.TURN, tables.GPU_TURN)),
        "gains": tables.gains(over_best_stock(), "fast", HEADLINE),
        "first_token": tables.times(dsa, "fast", tables.FIRST_TOKENS),
        "v4_first_token": served_tables.v4_first_tokens([*v4_pairs(), *others]),
        "rounds": tables.times([*dsa, *map(deployment, V4), pro], "fast", tables.ROUNDS),
        "turns": tables.times(turns, "fast", tables.TURNS),
        "turn_pace": tables.turn_pace(turns, "fast"),
        "long_rounds": tables.times(turns, "fast", tables.ROUNDS),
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
