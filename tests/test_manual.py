import re
from pathlib import Path

import pytest

from benchmarks import manual


def test_the_api_pages_examples_run_as_written():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    examples, names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    for example in examples:
        exec(example, names)
    assert len(examples) == page.count("```") // 2 and "probs" in names


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_of_the_results(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- end -->" in text and manual.filled(text) == text, manual.__doc__
