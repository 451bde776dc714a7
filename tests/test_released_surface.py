"""What 0.1.0 and commit e8b432a offered keeps working.

Each of them wrote its own files in data/. integration/test_status.py pins /server_info's part.
"""

import json
from pathlib import Path

import pytest

from nsa_plugin.settings import Settings
from nsa_plugin.verify.dump import load_dump
from nsa_plugin.verify.reproduce import reproduce
from tests.processes import python
from tests.released_surface import describe, flags, report_keys, settings

DATA = Path(__file__).parent / "data"
RELEASES = {
    release: json.loads((DATA / f"surface-{release}.json").read_text())
    for release in ("0.1.0", "e8b432a")
}


@pytest.mark.parametrize("release", RELEASES)
def test_a_name_stays_and_gains_only_optional_parameters(release):
    for path, released in RELEASES[release]["names"].items():
        now = describe(path)
        if isinstance(released, list):
            assert now[: len(released)] == released, path
            assert all("=" in added for added in now[len(released) :]), path
        else:
            assert now == released, path


@pytest.mark.parametrize("release", RELEASES)
def test_a_command_keeps_its_flags(release):
    for command, released in RELEASES[release]["commands"].items():
        assert set(released) <= set(flags(command)), command


@pytest.mark.parametrize("command", RELEASES["e8b432a"]["reports"])
def test_a_json_report_keeps_its_keys(command):
    """These include every key of 0.1.0's one report, which is `check`'s."""
    assert set(RELEASES["e8b432a"]["reports"][command]) <= set(report_keys(command))


@pytest.mark.parametrize("assignment", RELEASES["e8b432a"]["settings"])
def test_a_variable_keeps_its_meaning(assignment):
    released, now = RELEASES["e8b432a"]["settings"][assignment], settings(assignment)
    if assignment == "NSA_PLUGIN_FAST=1":  # this means every part, and parts may be added
        now["fast"] = [part for part in now["fast"] if part in released["fast"]]
    assert {name: now[name] for name in released} == released


def test_settings_keep_the_order_of_their_fields(monkeypatch, tmp_path):
    variables = {"VERIFY": "7", "SHARE_STEPS": "off", "FUSED_SOFTMAX": "1", "DUMP_DIR": tmp_path}
    for name, value in variables.items():
        monkeypatch.setenv(f"NSA_PLUGIN_{name}", str(value))
    assert Settings.from_env() == Settings(7, False, True, tmp_path)


@pytest.mark.parametrize(
    ("name", "origin"), [("v1", {}), ("e8b432a", {"rank": "3", "GPU": "NVIDIA H100"})]
)
def test_an_old_dump_opens_and_is_reproduced(name, origin, device):
    dump = load_dump(DATA / f"dump-{name}.safetensors")
    assert (dump.field, dump.row, dump.column, dump.origin) == ("page_table", 3, 4, origin)
    assert dump.evidence.tensors.keys() == {"seq_lens", "slots", "expected", "actual"}
    if device.type == "cpu":
        result = reproduce(dump)
        assert (result.error.expected, result.error.actual) == (dump.expected, dump.expected + 7)
        assert result.kernel_is_right


def test_the_public_api_imports_neither_sglang_nor_flashinfer():
    code = (
        "import sys; from nsa_plugin import *; print({'sglang', 'flashinfer'} & set(sys.modules))"
    )
    assert python("-c", code).stdout == "set()\n"
