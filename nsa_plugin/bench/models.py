"""Find the config of a built-in model or of the operator's, and weights that bench can make."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection
from pathlib import Path

from nsa_plugin.bench import fields
from nsa_plugin.bench.families import FAMILIES, family_of
from nsa_plugin.bench.families.family import FP8_WEIGHTS, Config
from nsa_plugin.local_server.published_features import has_fp4_experts
from nsa_plugin.local_server.server import FP4_EXPERTS
from nsa_plugin.settings import expanded

_FORMAT_KEYS = (
    "moe_quant_algo",
    "routed_experts_quant_method",
    "expert_dtype",
    "quant_algo",
    "quant_method",
)
"""These name a checkpoint's quantisation. Those of the experts, most of its bytes, come first."""
_SGLANG_ON, _SGLANG_OFF = ("1", "true", "yes", "y"), ("0", "false", "no", "n")

BUILT_IN = {name: config for family in FAMILIES for name, config in family.published.items()}
_SAME_SHAPE = {
    "v32exp": "v32",
    "glm5": "glm",
    "glm52": "glm53",
    "v41flash": "v41",
    "m31flash": "m31",
    "qwen435ba3b": "qwen4",
}
_NO_PART_OF_A_NAME = re.compile(
    r"^(deepseek-ai/|zai-org/|minimaxai/|qwen/)?(deepseek|minimax)?|[-_. ]"
)
_COOKBOOK_TP = {"qwen3.8-flash-next": 4, "qwen4": 1}
_USUAL_TP = 8


def known_name(typed: str, names: Collection[str]) -> str:
    """Return the one of `names` that `typed` spells, as "zai-org/GLM-5.3" does, or else `typed`."""

    def letters(name: str) -> str:
        bare = _NO_PART_OF_A_NAME.sub("", name.lower())
        return re.sub(r"(?<=v41flash)1017$|^(glm.*)fp8$", r"\1", bare)  # what the presets are

    by_letters, wanted = {letters(name): name for name in names}, letters(typed)
    return by_letters.get(wanted) or by_letters.get(_SAME_SHAPE.get(wanted, ""), typed)


def default_tp(model: str) -> int:
    """Return how many ranks serve a model in SGLang's cookbook."""
    return _COOKBOOK_TP.get(model, _USUAL_TP)


def default_draft_steps(model: str, config: Config) -> int:
    """Return DSPARK's block size, or else EAGLE's steps in SGLang's low-latency recipe."""
    return config.get("dspark_block_size") or (5 if model in ("glm-5.3", "glm-5.3-flash") else 3)


def model_directory(model: str) -> Path | None:
    """Return the directory that holds a model's config.json, unless it is built in."""
    path = expanded(model)
    if model in BUILT_IN or not (path.is_dir() or path.name == "config.json"):
        return None
    return (path if path.is_dir() else path.parent).absolute()


def has_weights(directory: Path) -> bool:
    return any(directory.glob("*.safetensors")) or any(directory.glob("pytorch_model*.bin"))


def for_random_weights(config: Config, directory: Path | None) -> tuple[Config, str | None]:
    """Return a config whose weights bench can make, and the quantisation that FP8 replaced."""
    quantisation = _quantisation(config, directory)
    if not quantisation:
        return config, None
    stated = {"expert_dtype": config.get("expert_dtype")} | quantisation
    named = [str(stated[key]) for key in _FORMAT_KEYS if stated.get(key)]
    makeable = ("fp8", "fp4") if _makes_fp4_experts(config) else ("fp8",)
    foreign = next((name for name in named if name.lower() not in makeable), None)
    is_native = quantisation.get("quant_method") == "fp8" and "quantization_config" in config
    if is_native and not foreign:
        return config, None
    dropped = ("compression_config", "expert_dtype")
    kept = {name: value for name, value in config.items() if name not in dropped}
    replaced = foreign or ("another FP8 layout" if named else "a format with no name")
    return kept | {"quantization_config": FP8_WEIGHTS}, replaced


def _makes_fp4_experts(config: Config) -> bool:
    """The operator can ask for FP8 experts with SGLang's own variable."""
    text = os.environ.get(FP4_EXPERTS, "").lower() or "1"
    if text not in (*_SGLANG_ON, *_SGLANG_OFF):
        raise ValueError(f"{FP4_EXPERTS}={text!r} is not understood: use 0 or 1")
    return text in _SGLANG_ON and family_of(config).has_fp4_experts and has_fp4_experts(config)


def _quantisation(config: Config, directory: Path | None) -> Config:
    """Look where SGLang does: in the config, and then in the file that ModelOpt writes."""
    for name in ("quantization_config", "compression_config"):
        if quantisation := fields.optional_object(config, name):
            return quantisation
    if directory is None or not (path := directory / "hf_quant_config.json").is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes())["quantization"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f'{path} has no "quantization" that can be read: {error}') from error


def load_config(model: str) -> Config:
    """Return a built-in model's config, or that of a model directory or config.json."""
    if model in BUILT_IN:
        return BUILT_IN[model]
    path = expanded(model)
    path = path / "config.json" if path.is_dir() else path
    if not path.is_file():
        raise ValueError(
            f"there is no {path}: MODEL is {', '.join(BUILT_IN)}, a model directory or its "
            "config.json"
        )
    from transformers import PretrainedConfig

    try:
        config, _unused = PretrainedConfig.get_config_dict(path, local_files_only=True)
    except (OSError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not a model config: {error.__context__ or error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a model config: it holds a {type(config).__name__}")
    return config
