"""SGLang's own launch lines for Hopper, which it ships from release 1.0 on."""

import json
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import sglang


class Line(NamedTuple):
    name: str
    model: str
    flags: str
    """They leave out the model and the address."""
    env: dict[str, str]


def hopper_lines(models=("DeepSeek-V4", "GLM-5")):
    """Yield the lines of the models whose names begin with one of these."""
    for path in sorted((Path(sglang.__file__).parent / "cli/_commands").glob("*.json")):
        model = path.stem.rpartition("--")[2]
        is_ours = model.startswith(models)
        for index, line in enumerate(json.loads(path.read_text()) if is_ours else ()):
            if re.fullmatch(r"h\d+", line["hw"]):
                yield Line(f"{path.stem}-{line['hw']}-{index}", model, _flags(line), line["env"])


def tensor_parallel_lines():
    """Return the lines that the plugin speeds up. In the others, each rank has all heads."""
    return [line for line in hopper_lines() if "--attn-dp-size" not in line.flags]


def block_sparse_lines():
    return list(hopper_lines(("MiniMax-M3", "Qwen3.8-Flash-Next", "Qwen4")))


def _flags(line):
    words = " ".join(shlex.split(line["command"].replace("\\\n", " "))).partition("sglang serve")[2]
    return re.sub(r"--(model-path|host|port) \S+", "", words)
