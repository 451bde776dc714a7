"""Write the directory that SGLang serves when the weights are random."""

from __future__ import annotations

import json
from pathlib import Path

from nsa_plugin.bench.families import family_of
from nsa_plugin.bench.families.family import Config


def write_model(config: Config, directory: Path) -> None:
    """Write the config, and a tokenizer for Engram and the image processor, which read one.

    Prompts are token IDs, so the tokenizer's words only have to differ from each other.
    """
    words = {f"w{token}": token for token in range(config["vocab_size"])}
    files = {"config.json": family_of(config).as_published(config)}
    if config.get("engram_layer_ids") or "image_token_id" in config:
        model = {"type": "WordLevel", "vocab": words, "unk_token": "w2"}
        files["tokenizer.json"] = {"version": "1.0", "added_tokens": [], "model": model}
        files["tokenizer_config.json"] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "w0",
            "eos_token": "w1",
        }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
