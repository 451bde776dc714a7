import re
from pathlib import Path


def test_the_api_pages_examples_run_as_written():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    examples, names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    for example in examples:
        exec(example, names)
    assert len(examples) == page.count("```") // 2 and "probs" in names
