"""The registry is the one list of ops, so nothing that is written elsewhere may be missing."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

import nsa_plugin
from nsa_plugin.kernels.registry import OPS, all_cases, device_kernels
from tests.processes import python

PACKAGE = Path(nsa_plugin.__file__).parent
MANUAL = (Path(__file__).parents[2] / "docs/api.md").read_text()


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_an_op_has_cases_and_is_in_the_manual(op):
    assert op.cases()
    assert op.name in MANUAL


def test_every_case_belongs_to_a_registered_op():
    modules = [
        import_module(f"nsa_plugin.check.cases.{path.stem}")
        for path in (PACKAGE / "check/cases").glob("[!_]*.py")
    ]
    assert sum(len(getattr(module, "CASES", ())) for module in modules) == len(all_cases())


def test_every_device_kernel_is_registered():
    sources = "".join(path.read_text() for path in (PACKAGE / "kernels").rglob("*.py"))
    sources += "".join(path.read_text() for path in (PACKAGE / "kernels").rglob("*.cu*"))
    names = re.findall(r"(?:def (?=_)|__launch_bounds__\(.*\)\s)(\w+_kernel)\(", sources)
    assert sorted(names) == device_kernels()


def test_every_op_is_exported_or_listed_as_the_servers_own():
    own = re.search(r"The server's own ops are under `[\w.]+`:(.*?)\n\n", MANUAL, re.DOTALL)[1]
    assert set(OPS) - set(nsa_plugin.__all__) == set(re.findall(r"`(\w+)`", own))
    for name in set(OPS) & set(nsa_plugin.__all__):
        assert getattr(nsa_plugin, name) is OPS[name].kernel()


def test_the_manual_shows_every_export_and_no_other():
    assert set(re.findall(r"\bnsa\.(\w+)", MANUAL)) <= set(nsa_plugin.__all__)
    for name in nsa_plugin.__all__:
        assert getattr(nsa_plugin, name).__name__ in re.findall(r"\w+", MANUAL)


def test_importing_the_package_imports_no_kernel():
    loaded = python("-c", "import sys, nsa_plugin; print(*sys.modules)").stdout.split()
    packages = {"nsa_plugin", "torch", "triton"}
    assert [name for name in loaded if name.split(".")[0] in packages] == ["nsa_plugin"]


def test_type_checkers_see_every_export():
    nodes = ast.walk(ast.parse((PACKAGE / "__init__.py").read_text()))
    names = {node.asname for node in nodes if isinstance(node, ast.alias) and node.asname}
    assert names == set(nsa_plugin.__all__)
