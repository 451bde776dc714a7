"""Rewrite the table in docs/cookbook.md from `explain`: python -m benchmarks.cookbook

It needs SGLang 1.0.1, which ships the cookbook, and no GPU.
"""

import importlib.util
import json
import os
import re
import shlex
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks.tables import markdown, ratio
from nsa_plugin.bench.models import BUILT_IN, known_name
from nsa_plugin.cli.explain import offline_and_quiet
from nsa_plugin.cli.listing import by_reason

PAGE = Path(__file__).parents[1] / "docs/cookbook.md"
SPARSE = re.compile(
    r"DeepSeek-V4|GLM-5|Hy4|GigaChat4|MiniMax-M3|Qwen3\.8-Flash-Next|Qwen4|dots3|ERNIE-5\.5|"
    r"Unlimited-OCR-2"
)
"""The names of the cookbook's models with sparse attention begin so."""
UNSERVED = {
    "dots3": {
        "architectures": ["Dots3NoteForCausalLM"],
        "model_type": "dots3_note",
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "ERNIE": {
        "architectures": ["Ernie5_5_MoeForCausalLM"],
        "model_type": "ernie5_5_moe",
        "compress_ratios": [128, -2],
    },
    "Unlimited": {
        "architectures": ["UnlimitedOCRV2ForCausalLM"],
        "sparse_attention_config": {"sparse_block_size": 64},
    },
}
"""These have no built-in config, and their architecture alone decides. So two layers of V3.2 stand
for each, with the fields that SGLang needs to resolve the line."""
DSPARK_DRAFT = {
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128799,
    "dspark_markov_rank": 256,
    "dspark_target_layer_ids": [1, 2],
}
"""Later checkpoints add such a draft to the shape of a built-in model."""
CAVEATS = {
    "Hy4-FP8": "This row is for the language model under Hy4-preview's architecture. The published "
    "checkpoint appears to have another, with vision, which SGLang 1.0.1 cannot load.",
    "DFLY": "SGLang 1.0.1 fails to start a DFLY draft, with or without the plugin.",
}
"""A line gets the note under its model's name, or under one of its words."""
LOADS = {
    "First token, 8K": ("First token", "8K"),
    "First token, 128K": ("First token", "128K"),
    "Turn": ("Turn", "128K+2K"),
    "Decode": ("Decode round", "1x8K"),
}
_BLOCK = re.compile(r"(<!-- cookbook -->\n).*?(<!-- end -->)", re.DOTALL)


class Line(NamedTuple):
    model: str
    gpu: str
    recipe: str
    words: list[str]


def sparse_lines():
    folder = Path(importlib.util.find_spec("sglang").origin).parent / "cli/_commands"
    by_model = {path.stem.rpartition("--")[2]: path for path in folder.glob("*.json")}
    for model in sorted(filter(SPARSE.match, by_model), key=str.lower):
        for line in json.loads(by_model[model].read_bytes()):
            if re.fullmatch(r"h\d+", line["hw"]):
                words = shlex.split(line["command"].replace("\\\n", " "), comments=True)
                yield Line(model, line["hw"].upper(), line.get("mode") or "", words)


def config_for(line):
    """Return the built-in model that the longest beginning of the name spells, if there is one."""
    parts = line.model.split("-")
    names = (known_name("-".join(parts[:end]), BUILT_IN) for end in range(len(parts), 0, -1))
    config = next((BUILT_IN[name] for name in names if name in BUILT_IN), None)
    if config is None:
        own = next((each for name, each in UNSERVED.items() if line.model.startswith(name)), None)
        if own is None:
            return None
        config = BUILT_IN["v32"] | {"num_hidden_layers": 2} | own
    if "DSPARK" in line.words and "dspark_block_size" not in config.get("text_config", config):
        config = config | DSPARK_DRAFT
    return config | {"vision_config": {"depth": 1}} if "Vision" in line.model else config


def explained(line):
    """Return None for a model without a config here."""
    from nsa_plugin.explain.explanation import explain

    if (config := config_for(line)) is None:
        return None
    usual = {name: text for name, text in os.environ.items() if not name.startswith("NSA_PLUGIN")}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, usual, clear=True):
        Path(folder, "config.json").write_text(json.dumps(config))
        found = explain(line.words, folder, line.gpu)
    if found.refusal and not found.refusal.by_plugin:
        raise ValueError(
            f"the config that stands for {line.model} is wrong: {found.refusal.reason}"
        )
    return found


def table(lines):
    """Return the table, and below it the notes that its rows refer to."""
    rows, notes, previous = [], {}, None
    for line in lines:
        found = explained(line)
        own = _notes(found) + [CAVEATS[key] for key in (line.model, *line.words) if key in CAVEATS]
        numbers = sorted(notes.setdefault(note, len(notes) + 1) for note in own)
        model, previous = "" if line.model == previous else line.model, line.model
        place = [model, line.gpu, line.recipe, _parallelism(line)]
        rows.append([*place, _outcome(found), *_gains(found), ", ".join(map(str, numbers))])
    headings = ["Model", "GPU", "Recipe", "Ranks", "Fast path", *LOADS, "Measured on", "Notes"]
    return "\n".join([markdown(rows, headings), "", *(f"{n}. {note}" for note, n in notes.items())])


def _parallelism(line):
    sizes = {"TP": r"--tp(?:-size)? (\d+)", "DP": r"--attn-dp-size (\d+)"}
    found = {name: re.search(flag, " ".join(line.words)) for name, flag in sizes.items()}
    return ", ".join(f"{name} {size[1]}" for name, size in found.items() if size)


def _outcome(found):
    if found is None or found.refusal:
        return "Refused" if found else "Unknown"
    if found.gains_little:
        return "Little or no gain"
    return "On" if found.features.fast else "Off"


def _gains(found):
    if not (found and found.nearest):
        return [""] * (len(LOADS) + 1)
    by_load = {(each.work, each.load): each for each in found.nearest.gains}
    cells = []
    for gain in map(by_load.get, LOADS.values()):
        with_links = f" ({ratio(gain.with_links, 1)})" if gain and gain.with_links else ""
        cells.append(f"{ratio(gain.wall, 1)}{with_links}" if gain else "")
    return [*cells, found.nearest.label]


def _notes(found):
    if found is None:
        return ["The package has no config for this model. Run `explain` with its `config.json`."]
    if found.refusal:
        if "does not serve" in found.refusal.reason:
            return [
                "The plugin does not serve this model. With its flag, the server does not start."
            ]
        return [f"The server does not start: {found.refusal.reason}."]
    if not found.features.fast:
        return [f"The fast path is off: {found.why_off}."]
    notes = [found.why_no_gain] if found.why_no_gain else []
    if found.differences:
        notes.append(f"Unlike this line, the measured server had: {'; '.join(found.differences)}.")
    return notes + [f"SGLang keeps: {each}." for each in by_reason(found.features.left_to_sglang)]


def filled(text):
    return _BLOCK.sub(lambda block: f"{block[1]}{table(sparse_lines())}\n{block[2]}", text)


if __name__ == "__main__":
    with offline_and_quiet():
        PAGE.write_text(filled(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
