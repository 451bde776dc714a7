"""What docs/deployment.md tells operators to run, for the tests that run it."""

import json
import re
import shlex
from pathlib import Path
from string import Template

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/deployment.md").read_text(encoding="utf-8")
PRODUCTION = dict(re.findall(r"-e (NSA_PLUGIN_\w+)=(\w+)", PAGE))
"""The verifier's variables in the page's launch line."""
GAUGES = re.findall(r"^\| `(nsa_plugin:\w+)` \|", PAGE, re.MULTILINE)


def probe_command(url):
    command = json.loads(re.search(r"^ +command: (.*)", PAGE, re.MULTILINE)[1])
    return [word.replace("localhost:30000", url) for word in command]


def benchmark_arguments(**variables):
    """Return the words after `python3`."""
    line = re.search(r"```sh\npython3 (-m sglang\.benchmark.*?)```", PAGE, re.DOTALL)[1]
    return shlex.split(Template(line.replace("\\\n", " ")).substitute(variables))
