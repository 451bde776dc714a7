"""Write the gains that `nsa-plugin explain` quotes: python -m benchmarks.published_gains

An installed package has no docs/results, so it carries this digest of them.
"""

import dataclasses
import json
import re
from collections import defaultdict
from pathlib import Path

from benchmarks.tables import label_of
from nsa_plugin.bench import rank
from nsa_plugin.bench.loads import Load
from nsa_plugin.bench.models import BUILT_IN
from nsa_plugin.explain.gains import FILE, Setup

RESULTS = Path(__file__).parents[1] / "docs/results"
WORK = {"first_token": "First token", "turn": "Turn", "round": "Decode round"}


def reports_in(directory):
    """Yield bench's reports of built-in models, apart from those of deterministic inference."""
    for path in sorted(directory.glob("*.json"), key=lambda path: path.stem):
        content = json.loads(path.read_bytes())
        for report in content if isinstance(content, list) else [content]:
            if report.get("model") in BUILT_IN and "deterministic" not in report["results"]:
                yield report


def deployments(reports):
    by_label = defaultdict(list)
    for report in reports:
        by_label[label_of(report)].append(report)
    found = []
    for label, own in by_label.items():
        compared = [each for each in own if {"stock", "fast"} <= each["results"].keys()]
        rivals = [each["results"]["stock"] for each in own if each["results"].keys() == {"stock"}]
        if gains := _gains(compared, rivals):
            found.append({"label": label, **_description(compared), "gains": gains})
    return found


def _description(reports):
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
        "setup": dataclasses.asdict(setup),
        "is_full_depth": first["layers"] == first["model_layers"],
        "gpu": first["gpu"],
        "sglang": first["sglang"],
        "active": sorted({name for each in reports for name in each["results"]["fast"]["active"]}),
    }


def _gains(reports, rivals):
    """A rival is stock with other flags. As in the manual, the faster first token counts."""
    gains = []
    for work, title in WORK.items():
        by_load = {}
        for report in reports:
            stock, ours = report["results"]["stock"], report["results"]["fast"]
            others = rivals if work == "first_token" else []
            for load in ours.get(f"{work}_ms", {}).keys() & stock.get(f"{work}_ms", {}).keys():
                figures = {
                    "wall": _gain(stock, others, ours, f"{work}_ms", load, "median"),
                    "with_links": _gain(stock, others, ours, f"modelled_{work}_ms", load, "total"),
                    "gpu": _gain(stock, [], ours, f"gpu_{work}_ms", load),
                }
                by_load.setdefault(load, {"work": title, "load": load, **figures})
        gains += [by_load[load] for load in sorted(by_load, key=Load.parse)]
    return gains


def _gain(stock, rivals, ours, key, load, part=None):
    def time(result):
        figure = result.get(key, {}).get(load)
        return figure[part] if figure and part else figure

    if not (time(stock) and time(ours)):
        return None
    return round(min(filter(None, map(time, [stock, *rivals]))) / time(ours), 2)


def text():
    return json.dumps(deployments(reports_in(RESULTS)), indent=1) + "\n"


if __name__ == "__main__":
    FILE.write_text(text())
