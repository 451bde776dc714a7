"""The deployment page, its Dockerfile and its alert name what the package has."""

import re

from nsa_plugin import counters, settings
from nsa_plugin.cli.pasted_line import PastedLine
from nsa_plugin.explain.cards import CARDS
from tests.support.deployment_page import GAUGES, PAGE, PRODUCTION, ROOT


def test_the_page_lists_every_gauge_and_card():
    assert [f"nsa_plugin:{gauge.name}" for gauge in counters.GAUGES] == GAUGES
    assert re.findall(r"`([ABH]\d+)`", PAGE) == list(CARDS)


def test_the_pages_launch_line_can_be_pasted_into_explain():
    line = PastedLine.read([re.search(r"```sh\n(docker run .*?)```", PAGE, re.DOTALL)[1]])
    assert line.variables == PRODUCTION
    assert line.flags[:2] == ["--model-path", "/models/GLM-5.3"] and line.flags[-1] == "nsa_plugin"


def test_the_alert_is_the_pages_and_reads_our_gauges():
    (rule,) = re.findall(r"expr: (.*)", (ROOT / "deploy/alerts.yml").read_text())
    assert f"```\n{rule}\n```" in PAGE
    assert set() < set(re.findall(r"nsa_plugin:\w+", rule)) <= set(GAUGES)


def test_the_variables_are_ours_and_the_volumes_are_where_the_image_writes(monkeypatch):
    image = (ROOT / "Dockerfile").read_text()
    for name in re.findall(r"NSA_PLUGIN_[A-Z_]+", PAGE + image):
        monkeypatch.setenv(name, "")
    assert settings.misspelt() == []
    mounted, written = re.findall(r"-v \S+:(\S+)", PAGE), re.findall(r"_DIR=(\S+)", image)
    assert len(written) == 3 and all(path.startswith(tuple(mounted)) for path in written)
