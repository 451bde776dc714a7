"""What 0.1.0 released keeps working. integration/test_status.py pins /server_info's part."""

import json
from pathlib import Path

from nsa_plugin.cli import main
from nsa_plugin.settings import Settings
from nsa_plugin.verify.dump import load_dump
from tests.processes import python
from tests.released_surface import describe, flags

DATA = Path(__file__).parent / "data"
RELEASED = json.loads((DATA / "surface-0.1.0.json").read_text())


def test_what_was_released_keeps_working(capsys, monkeypatch, tmp_path):
    for path, released in RELEASED["names"].items():
        now = describe(path)
        if isinstance(released, list):
            assert now[: len(released)] == released, path
            assert all("=" in added for added in now[len(released) :]), path
        else:
            assert now == released, path
    for command, released in RELEASED["commands"].items():
        assert set(released) <= set(flags(command))

    assert main(["check", "--json", "--op", "gather_kv_slots"]) == 0
    report = json.loads(capsys.readouterr().out)
    keys = "versions gpu device sglang_sees_plugin problems not_run results passed"
    assert set(keys.split()) <= report.keys()
    assert {"op", "kernel", "cases", "failures"} <= report["results"][0].keys()

    variables = {"VERIFY": "7", "SHARE_STEPS": "off", "FUSED_SOFTMAX": "1", "DUMP_DIR": tmp_path}
    for name, value in variables.items():
        monkeypatch.setenv(f"NSA_PLUGIN_{name}", str(value))
    assert Settings.from_env() == Settings(7, False, True, tmp_path)

    dump = load_dump(DATA / "dump-v1.safetensors")
    assert (dump.field, dump.row, dump.column) == ("page_table", 3, 4)
    assert dump.evidence.tensors.keys() == {"seq_lens", "slots", "expected", "actual"}


def test_the_public_api_imports_neither_sglang_nor_flashinfer():
    code = (
        "import sys; from nsa_plugin import *; print({'sglang', 'flashinfer'} & set(sys.modules))"
    )
    assert python("-c", code).stdout == "set()\n"
