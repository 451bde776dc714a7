"""Rewrite the manual's tables and chart from docs/results: python -m benchmarks.manual"""

import re
from pathlib import Path

from benchmarks import kernel_tables, published, served_tables, tables
from benchmarks.published import deployment, over_best_stock

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md", ROOT / "docs/kernel-benchmarks.md")
_BLOCK = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def blocks():
    """Return each table, by the name that marks its place."""
    kernels, (v41, graphed_v41) = published.kernels(), published.v41_and_second_rival()
    models = list(map(deployment, published.MODELS))
    gated = list(map(deployment, published.GATED))
    block_sparse = list(map(deployment, published.BLOCK_SPARSE))
    served = [*models, v41, *gated, *block_sparse]
    turns = [*served, *map(deployment, published.WITHOUT_GRAPHS)]
    further = [deployment(name, label) for name, label in published.ROUNDS_ONLY.items()]
    return {
        "gains": served_tables.headline(over_best_stock()),
        "first_token": tables.times(models, "fast", tables.FIRST_TOKENS),
        "v41_first_token": served_tables.beside_two_rivals(v41, graphed_v41),
        "gated_first_token": tables.times(gated, "fast", tables.FIRST_TOKENS),
        "block_sparse_first_token": tables.times(block_sparse, "fast", tables.FIRST_TOKENS),
        "rounds": tables.times([*served, *further], "fast", tables.ROUNDS),
        "turns": tables.times(turns, "fast", tables.TURNS),
        "turn_pace": tables.turn_pace(turns, "fast"),
        "deterministic": served_tables.deterministic(published.deterministic()),
        "decode": kernel_tables.decode(kernels),
        "prefill": kernel_tables.prefill(kernels),
        "invariant": kernel_tables.invariant(kernels),
        "invariant_ops": kernel_tables.invariant_ops(kernels),
        "window": kernel_tables.window(kernels),
        "fp4_decode": kernel_tables.fp4_decode(kernels),
        "fp4_prefill": kernel_tables.fp4_prefill(kernels),
        "block_sparse_prefill": kernel_tables.block_sparse_prefill(kernels),
        "block_sparse_decode": kernel_tables.block_sparse_decode(kernels),
        "block_selection_prefill": kernel_tables.block_selection_prefill(kernels),
        "block_selection_decode": kernel_tables.block_selection_decode(kernels),
        "router": kernel_tables.router(kernels),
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
