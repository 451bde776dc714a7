"""The manual's tables of servers that have more than two columns, or more than one report."""

import dataclasses

from benchmarks.tables import (
    GPU,
    MODELLED,
    MODELLED_TURN,
    ROUND,
    TIMES,
    TURN,
    WALL,
    gain,
    markdown,
    milliseconds,
    spaced,
    with_links,
)
from nsa_plugin.bench.loads import Load

_HEADLINE = {
    "Cold prompt of 8K": ("8K", WALL, MODELLED),
    "Cold prompt of 128K": ("128K", WALL, MODELLED),
    "Turn of 512 on 128K": ("128K+512", TURN, MODELLED_TURN),
    "Turn of 2K on 128K": ("128K+2K", TURN, MODELLED_TURN),
}


def headline(deployments):
    """The decode round is the one with the most tokens that was measured for each model."""
    rows = []
    for each in deployments:
        prefills = [
            with_links(each, "fast", Load.parse(load), *measures)
            for load, *measures in _HEADLINE.values()
        ]
        longest = max(
            each.loads(ROUND), key=lambda load: (load.requests * load.tokens, load.tokens)
        )
        decode = f"{gain(*each.pair(ROUND, 'fast', longest))} at {spaced(longest.round_name())}"
        rows.append([each.label, *prefills, decode])
    return markdown(rows, ["Model", *_HEADLINE, "Decode round"])


def over_faster_stock(deployment, other):
    """Give each load the faster first token of this deployment's stock and the other's."""
    figures = dict(deployment.figures)
    for key, figure in other.figures.items():
        measure, column, _ = key
        if column == "stock" and measure in (WALL, MODELLED) and key in figures:
            figures[key] = min(figures[key], figure)
    return dataclasses.replace(deployment, figures=figures)


def beside_two_rivals(deployment, graphed):
    """Tabulate first tokens. `graphed` is stock's run of the deployment with prefill graphs."""
    rows, best = [], over_faster_stock(deployment, graphed)
    for load in deployment.loads(WALL):
        stock, ours = deployment.pair(WALL, "fast", load)
        rival = graphed.figures[WALL, "stock", load]
        rows.append(
            [
                load.name(),
                *map(milliseconds, (stock, rival, ours)),
                gain(stock, ours),
                gain(*best.pair(WALL, "fast", load)),
                gain(*deployment.pair(GPU, "fast", load)),
            ]
        )
    times = ["Stock", "Stock with graphs", "Fast"]
    return markdown(rows, ["Prompt", *times, "Gain", "Over the faster", "In GPU time"])


def deterministic(deployments):
    rows = []
    for deployment in deployments:
        loads = [(measure, load) for measure in (WALL, ROUND) for load in deployment.loads(measure)]
        for index, (measure, load) in enumerate(loads):
            stock, ours = deployment.pair(measure, "deterministic", load)
            work = f"Round, {spaced(load.round_name())}"
            rows.append(
                [
                    "" if index else deployment.label,
                    f"First token, {load.name()}" if measure == WALL else work,
                    *(milliseconds(each, ",.1f") for each in (stock, ours)),
                    f"{ours.milliseconds / stock.milliseconds:.2f}{TIMES}",
                ]
            )
    return markdown(rows, ["Model", "ms", "Stock", "Deterministic", "Time over stock's"])
