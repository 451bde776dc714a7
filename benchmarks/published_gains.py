"""Write the gains that `nsa-plugin explain` quotes: python -m benchmarks.published_gains

An installed package has no docs/results, so it carries this digest of them.
"""

import dataclasses
import json
import re

from benchmarks import published, tables
from nsa_plugin.bench import rank
from nsa_plugin.bench.models import BUILT_IN
from nsa_plugin.explain.gains import FILE, Gain, Setup

WORK = {
    "First token": (tables.FIRST_TOKENS.name, tables.WALL, tables.MODELLED, tables.GPU),
    "Turn": (tables.TURNS.name, tables.TURN, tables.MODELLED_TURN, tables.GPU_TURN),
    "Decode round": (tables.ROUNDS.name, tables.ROUND, None, tables.GPU_ROUND),
}
"""How its loads are named, and its measures: wall time, that with links, and GPU time."""


def digest(deployment):
    reports = deployment.reports
    first = reports[0]
    config, flags = BUILT_IN[first["model"]], first["flags"]
    setup = Setup(
        config["model_type"],
        rank.language_model(config)["hidden_size"],
        first["tp"],
        has_prefill_graphs=not re.search("--cuda-graph-backend-prefill[ =]disabled", flags),
        asks_for_fp8_kv=bool(re.search("--kv-cache-dtype[ =]fp8", flags)),
    )
    return {
        "label": deployment.label,
        "setup": dataclasses.asdict(setup),
        "is_full_depth": first["layers"] == first["model_layers"],
        "gpu": first["gpu"],
        "sglang": first["sglang"],
        "active": sorted({name for each in reports for name in each["results"]["fast"]["active"]}),
        "gains": list(map(dataclasses.asdict, _gains(deployment))),
    }


def _gains(deployment):
    for work, (name, *measures) in WORK.items():
        for load in deployment.loads(measures[0]):
            wall, *others = (_gain(*deployment.pair(each, "fast", load)) for each in measures)
            if wall:
                yield Gain(work, name(load), wall, *others)


def _gain(stock, ours):
    return round(stock.milliseconds / ours.milliseconds, 2) if stock and ours else None


def text():
    eager = map(published.deployment, published.WITHOUT_GRAPHS)
    return json.dumps(list(map(digest, [*published.over_best_stock(), *eager])), indent=1) + "\n"


if __name__ == "__main__":
    FILE.write_text(text())
