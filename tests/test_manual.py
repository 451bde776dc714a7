import re
from pathlib import Path

import pytest

from benchmarks import manual
from nsa_plugin import kernels
from nsa_plugin.kernels.metadata.v4_buffers import WindowLayout
from nsa_plugin.kernels.metadata.v4_metadata import check_layout
from nsa_plugin.metadata import Mode

DOCS = Path(__file__).parents[1] / "docs"


def test_the_api_pages_examples_run_as_written():
    page = (DOCS / "api.md").read_text()
    examples, names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    for example in examples:
        exec(example, names)
    assert len(examples) == page.count("```") // 2 and "probs" in names


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_of_the_results(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- end -->" in text and manual.filled(text) == text, manual.__doc__


def test_the_servers_own_ops_import_from_where_the_api_page_says():
    listed = (DOCS / "api.md").read_text().partition("are under `nsa_plugin.kernels`:")[2]
    names = re.findall(r"`(\w+)`", listed.partition(".")[0])
    assert len(names) >= 11 and [getattr(kernels, name).__name__ for name in names] == names
    assert not hasattr(kernels, "no_such_op")


def test_v4s_metadata_takes_the_context_that_the_manual_states():
    assert "| A context of 2²⁵ tokens" in (DOCS / "compatibility.md").read_text(encoding="utf-8")
    check_layout(WindowLayout(Mode.DECODE, pages=2**25 // 256))
    with pytest.raises(ValueError, match="pages"):
        check_layout(WindowLayout(Mode.DECODE, pages=2**25 // 256 + 1))
