"""An explanation, written for the operator."""

from __future__ import annotations

import textwrap

from tabulate import tabulate

from nsa_plugin.cli.listing import by_reason, section
from nsa_plugin.explain.explanation import Explanation, Graphs
from nsa_plugin.explain.gains import Measured
from nsa_plugin.serving.graphs.plan import MAX_SHARE

_WIDTH = 98
_AFTER_LOADING = (
    "The server also inspects the model's layers, its KV cache and the backend that SGLang builds, "
    "and compiles the kernels. A feature that does not fit those is left to SGLang, and so is all "
    "of the backend under decode context parallelism or a sharded KV cache. A draft model is "
    "judged apart. Whether a batch is split across ranks depends on the link, which is timed at "
    "start-up. Nothing here says that the weights fit the GPUs. Once the server runs, `nsa-plugin "
    "status` shows the outcome."
)
_LOADS = (
    "32K+2K is 2K new tokens on a cached prefix of 32K, and 8x4K is 8 requests of 4K tokens each. "
    "An empty cell was not measured."
)


def render(found: Explanation) -> str:
    card = f"{found.gpu} (assumed)" if found.is_gpu_assumed else found.gpu
    lines = [_headline(found), f"Model: {found.model}. GPU: {card}. SGLang: {found.sglang}."]
    lines += found.notes
    features = found.features
    lines += section("It gets:", features.expected)
    lines += section(
        "It may get these too, which only the loaded model can tell:", features.undecided
    )
    lines += section("It does not get:", by_reason(features.left_to_sglang))
    if found.prefill_graphs:
        lines += _paragraph("Prefill graphs:", _graphs(found.prefill_graphs))
    if found.nearest:
        lines += _gains(found.nearest, found.differences)
    elif found.why_no_gain:
        lines += _paragraph("No published gain applies:", found.why_no_gain)
    if features.expected or features.undecided:
        lines += _paragraph("What only a loaded model can tell:", _AFTER_LOADING)
    return "\n".join(lines)


def _headline(found: Explanation) -> str:
    if found.refusal:
        who = "The plugin" if found.refusal.by_plugin else "SGLang"
        return f"The server would not start. {who} refuses it: {found.refusal.reason}"
    if found.gains_little:
        return "Expect little or no gain: only lesser parts of the fast path would be on."
    if found.features.fast:
        return "The fast path would be on."
    return f"The fast path would be off, so expect no gain: {found.why_off}"


def _graphs(graphs: Graphs) -> str:
    plan = (
        f"The server would capture {len(graphs.sizes)}, of up to {graphs.sizes[-1]:,} tokens. For "
        f"those that it adds, the plugin takes {graphs.reserved_bytes / 2**30:.1f} GiB from each "
        "GPU's KV cache."
    )
    if graphs.is_sized_by_operator:
        return plan
    return f"{plan} If that is over {MAX_SHARE:.0%} of the cache, it captures fewer."


def _gains(measured: Measured, differences: list[str]) -> list[str]:
    method = (
        f"We timed one GPU's share of the server, with random weights, on an {measured.gpu} with "
        f"SGLang {measured.sglang}. Each figure is SGLang's time over the plugin's. Wall time "
        "leaves out the communication between GPUs. Where a figure with links is given, it adds "
        "published NVLink times, and is the one to plan with."
    )
    if differences:
        method += f" Unlike this line, that server had: {'; '.join(differences)}."
    rows = [[each.work, each.load, each.wall, each.with_links, each.gpu] for each in measured.gains]
    headings = ["Work", "Load", "Wall time", "With links", "GPU time"]
    table = tabulate(rows, headings, floatfmt=".2f", disable_numparse=[1])
    legend = ["", *textwrap.wrap(_LOADS, _WIDTH + 2, initial_indent="  ", subsequent_indent="  ")]
    heading = f"Speed-up of the nearest measured deployment, {measured.label}:"
    return [*_paragraph(heading, method), "", textwrap.indent(table, "  "), *legend]


def _paragraph(heading: str, text: str) -> list[str]:
    return section(heading, textwrap.wrap(text, _WIDTH, break_on_hyphens=False))
