"""Find a directory with a model's config on this machine. Nothing is ever downloaded."""

from __future__ import annotations

import json
from pathlib import Path

from nsa_plugin.bench import models
from nsa_plugin.settings import expanded


def config_directory(model: str, scratch: Path, notes: list[str]) -> Path:
    """A path comes first, then Hugging Face's cache, and then a built-in model of the last name."""
    path = expanded(model)
    if directory := local_directory(model):
        models.load_config(str(directory))  # it says what is wrong with the file
        return directory
    if path.is_file():
        config = models.load_config(str(path.absolute()))
    elif (name := models.known_name(path.name, models.BUILT_IN)) in models.BUILT_IN:
        config = models.BUILT_IN[name]
        if name != model:
            notes.append(f"{model} is not on this machine, so the built-in {name} stands for it.")
    else:
        raise ValueError(
            f"{model} is not on this machine, and nothing is downloaded. Before the --, give "
            f"--model the path of its config.json, or one of {', '.join(models.BUILT_IN)}"
        )
    (scratch / "config.json").write_text(json.dumps(config))
    return scratch


def local_directory(model: str) -> Path | None:
    """Return the model's own directory, if this machine has it."""
    from huggingface_hub import try_to_load_from_cache

    path = expanded(model)
    if path.is_dir() or (path.is_file() and path.name == "config.json"):
        return (path if path.is_dir() else path.parent).absolute()
    try:
        cached = try_to_load_from_cache(model, "config.json")
    except ValueError:  # it is no repository's name
        return None
    return Path(cached).parent if isinstance(cached, str) else None
