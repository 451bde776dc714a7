import re
from pathlib import Path

from integration.live.reproducible import DETERMINISTIC


def test_the_manual_launches_deterministic_inference_as_the_tests_do():
    page = (Path(__file__).parents[1] / "docs/reproducible.md").read_text()
    line = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1]
    variables, _, flags = line.replace("\\\n", " ").partition("sglang serve")
    assert not variables
    assert f"--attention-backend nsa_plugin {DETERMINISTIC}" in " ".join(flags.split())
