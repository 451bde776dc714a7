"""Rewrite the manual's tables and chart from docs/results: python -m benchmarks.manual"""

import re
from pathlib import Path

from benchmarks import kernel_tables, published, served_tables, tables
from benchmarks.published import deployment, over_best_stock

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
_BLOCK = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def blocks():
    """Return each table, by the name that marks its place."""
    kernels, pairs = published.kernels(), published.with_second_rivals()
    models = list(map(deployment, published.MODELS))
    served = [*models, *(own for own, _ in pairs)]
    turns = [*served, *map(deployment, published.WITHOUT_GRAPHS)]
    rounds = [*served, deployment("v4.1-no-draft", "V4.1, no draft")]
    return {
        "gains": served_tables.headline(over_best_stock()),
        "first_token": tables.times(models, "fast", tables.FIRST_TOKENS),
        "v4_first_token": served_tables.v4_first_tokens(pairs),
        "rounds": tables.times(rounds, "fast", tables.ROUNDS),
        "turns": tables.times(turns, "fast", tables.TURNS),
        "turn_pace": tables.turn_pace(turns, "fast"),
        "deterministic": served_tables.deterministic(published.deterministic()),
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
        raise ValueError(f"docs/results has no figures for the table of {' and '.join(empty)}")
    return _BLOCK.sub(lambda block: f"{block[1]}{found[block[2]]}\n{block[3]}", text)


if __name__ == "__main__":
    from benchmarks.charts import draw_gains

    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw_gains(over_best_stock(), published.RESULTS / "gains.png")
