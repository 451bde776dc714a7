"""Every place where we depend on SGLang's internals is declared, fits, and is in the manual."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from nsa_plugin.serving.dsa.fast import PluginFastBackend
from nsa_plugin.serving.dsa.indexer.front import FusedIndexer
from nsa_plugin.serving.dsa.metadata.backend import PluginDraftBackend
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer

from integration.wiring import seam_records
from nsa_plugin import serving
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.serving.dsa.indexer.topk import RoutedMetadata
from nsa_plugin.serving.stock import seam
from nsa_plugin.serving.v4.backend import PluginV4Backend

DECLARED = seam_records.declared()


def test_every_seam_fits_this_release():
    assert len(DECLARED) > 50
    assert [obstacle for each in DECLARED if (obstacle := each.obstacle())] == []


def test_the_functions_that_we_mirror_have_bodies_that_we_have_read():
    known = json.loads(seam_records.DIGESTS.read_text())
    mirrored = {each.path: seam_records.digest(each) for each in DECLARED if each.mirrored}
    assert mirrored.keys() == known.keys()
    assert [path for path in known if mirrored[path] not in known[path]] == [], seam_records.__doc__


def test_the_manual_lists_them():
    assert seam_records.published() == seam_records.table(), seam_records.__doc__


@pytest.mark.parametrize(
    "cls", [PluginFastBackend, PluginDraftBackend, FusedIndexer, RoutedMetadata, PluginV4Backend]
)
def test_every_override_is_declared(cls):
    ours = [each for each in cls.__mro__ if each.__module__.startswith("nsa_plugin")]
    stock = cls.__mro__[len(ours)]
    methods = {name for each in ours for name, value in vars(each).items() if callable(value)}
    overridden = {name for name in methods if hasattr(stock, name) and not name.startswith("__")}
    declared = (each.locate() for each in DECLARED if each.use is seam.Use.OVERRIDE)
    assert overridden == {name for owner, name in declared if owner is stock}


def test_one_module_makes_every_change():
    changes = re.compile(
        r"setattr|__class__|vars\(\w+\)(\[|\.update)|os\.environ|register_\w+_hook"
    )
    root = Path(serving.__file__).parent
    changers = [path for path in root.rglob("*.py") if changes.search(path.read_text())]
    assert changers == [root / "stock/changes.py"]


@pytest.fixture
def declare(monkeypatch, tmp_path):
    """Return a function from a module's source and a seam's parameters to the seam's obstacle."""
    monkeypatch.setattr(seam, "DECLARED", [])
    monkeypatch.syspath_prepend(tmp_path)

    def declare(source, parameters, use=seam.wraps):
        (tmp_path / "some_release.py").write_text(source)
        try:
            return use("some_release.new|old", parameters, "For a test.").obstacle() or ""
        finally:
            sys.modules.pop("some_release", None)

    return declare


@pytest.mark.parametrize(
    ("source", "parameters", "obstacle"),
    [
        ("def old(a, b): ...", "a, b", None),
        ("def new(b): ...", "a?, b", None),
        ("def new(a, b, c): ...", "a, ...", None),
        ("def new(b, a): ...", "a, b", "takes (b, a), where we know (a, b)"),
        ("def new(a, b, cap=0): ...", "a, b", "takes (a, b, cap)"),
        ("def other(a): ...", "a", "has no some_release.new|old"),
        ("import a_missing_library", "a", "No module named 'a_missing_library'"),
    ],
)
def test_a_seam_is_checked_by_its_parameters(source, parameters, obstacle, declare):
    found = declare(source, parameters)
    assert obstacle in found if obstacle else not found


def test_a_function_that_we_only_call_may_gain_optional_parameters(declare):
    assert not declare("def new(a, b=0): ...", "a", seam.calls)


def test_a_changed_seam_is_named_with_the_flags_unless_the_model_does_not_need_it(
    resolve, monkeypatch
):
    os.environ["NSA_PLUGIN_FAST"] = "1"
    monkeypatch.delattr(Indexer, "_maybe_rotate")
    resolve("--attention-backend nsa_plugin", CONFIGS["glm"])
    with pytest.raises(RuntimeError, match=r"NSA_PLUGIN_FAST needs fused .* no .*_maybe_rotate"):
        resolve("--attention-backend nsa_plugin", CONFIGS["v32"])
