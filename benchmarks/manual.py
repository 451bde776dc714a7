"""Rewrite the manual's tables and chart from docs/results: python -m benchmarks.manual"""

import json
import re
from pathlib import Path

from benchmarks import kernel_tables, tables
from nsa_plugin.bench.loads import Load

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs/results"
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
V32_AND_GLM = ("v32", "v32-fp8", "glm-5.3", "glm-5.3-flash")
V4 = ("v4-flash-tp4", "v4.1")
HEADLINE = [Load.parse(length) for length in ("8K", "32K", "128K")]
_BLOCK = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def deployments(names):
    return tables.read([str(RESULTS / f"{name}.json") for name in names], "fast")


def blocks():
    """Return each table, by the name that marks its place."""
    measured = json.loads((RESULTS / "results.json").read_bytes())
    kernels = {name: each["results"] for name, each in measured.items()}
    dsa, v4 = deployments(V32_AND_GLM), deployments(V4)
    return {
        "gains": tables.gains([*dsa, *v4], "fast", HEADLINE),
        "first_token": tables.times(dsa, "fast", is_rounds=False),
        "v4_first_token": tables.times(v4, "fast", is_rounds=False),
        "rounds": tables.times([*dsa, *v4], "fast", is_rounds=True),
        "decode": kernel_tables.decode(kernels),
        "prefill": kernel_tables.prefill(kernels),
        "invariant": kernel_tables.invariant(kernels),
        "window": kernel_tables.window(kernels),
        "others": kernel_tables.others(kernels),
    }


def filled(text):
    found = blocks()
    return _BLOCK.sub(lambda block: f"{block[1]}{found[block[2]]}\n{block[3]}", text)


if __name__ == "__main__":
    from benchmarks.charts import draw_gains

    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw_gains(deployments((*V32_AND_GLM, *V4)), RESULTS / "gains.png")
