"""Every place where we depend on SGLang's internals is declared, fits, and is in the manual."""

import ast
import importlib
import inspect
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer

from integration.wiring import seam_records
from nsa_plugin import serving
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.serving import fit
from nsa_plugin.serving import flags as serving_flags
from nsa_plugin.serving.dsa.backend import PluginDraftBackend, PluginDsaBackend
from nsa_plugin.serving.dsa.indexer.fused_indexer import FusedIndexer
from nsa_plugin.serving.dsa.indexer.routed import RoutedMetadata
from nsa_plugin.serving.flags import SELECTED
from nsa_plugin.serving.stock import digests, flags, flashmla, release, seam
from nsa_plugin.serving.v4.backend import PluginV4Backend, PluginV4DraftBackend

DECLARED = seam_records.declared()
SOURCES = {path: path.read_text() for path in Path(serving.__file__).parent.rglob("*.py")}
OUR_CLASSES = [
    PluginDsaBackend,
    PluginDraftBackend,
    FusedIndexer,
    RoutedMetadata,
    PluginV4Backend,
    PluginV4DraftBackend,
]
if not release.is_before("1.0.1"):
    from nsa_plugin.serving.block_sparse.minimax.backend import PluginMiniMaxBackend
    from nsa_plugin.serving.block_sparse.qwen import backend as qwen
    from nsa_plugin.serving.block_sparse.qwen.indexer import PluginQwenIndexer
    from nsa_plugin.serving.block_sparse.qwen.reuse import ReusedBlocks

    OUR_CLASSES += [PluginMiniMaxBackend, qwen.PluginQwenBackend, qwen.PluginQwenDraftBackend]
    OUR_CLASSES += [PluginQwenIndexer, ReusedBlocks]


def test_every_seam_fits_this_release():
    """That includes the bodies of the functions that we mirror."""
    unloadable = () if torch.cuda.is_available() else flashmla.SEAMS
    expected = [each for each in DECLARED if not (each.is_too_new() or each in unloadable)]
    assert len(expected) > 150
    assert [misfit for each in expected if (misfit := each.misfit())] == [], seam_records.__doc__
    assert fit.misfits() == []


def test_only_the_functions_that_we_mirror_have_digests():
    assert digests.known().keys() == {each.path for each in DECLARED if each.mirrored}


def test_the_manual_lists_them():
    assert seam_records.published() == seam_records.table(), seam_records.__doc__


@pytest.mark.parametrize("cls", OUR_CLASSES)
def test_every_override_is_declared(cls):
    stock = cls.__base__
    methods = {name for name, value in vars(cls).items() if callable(value)}
    overridden = {name for name in methods if hasattr(stock, name) and not name.startswith("__")}
    declared = set()
    for each in DECLARED:
        if each.use is seam.Use.OVERRIDE and each.exists() and each.owner is stock:
            names = each.path.rpartition(".")[2].split("|")
            declared |= {name for name in names if hasattr(stock, name)}
    assert overridden == declared


@pytest.mark.parametrize("cls", OUR_CLASSES)
def test_our_fields_are_not_stocks(cls):
    def assigned(classes):
        trees = (ast.parse(inspect.getsource(each)) for each in classes)
        nodes = (node for tree in trees for node in ast.walk(tree))
        return {
            node.attr
            for node in nodes
            if isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and getattr(node.value, "id", None) == "self"
        }

    stocks = [each for each in cls.__mro__ if each.__module__.startswith("sglang")]
    ours = assigned([cls])
    assert ours & (assigned(stocks) | set(dir(cls.__base__))) == set()


def test_one_module_makes_every_change():
    changes = re.compile(
        r"setattr|__class__|vars\(\w+\)(\[|\.update)|os\.environ|register_\w+_hook"
    )
    assert [path.name for path, text in SOURCES.items() if changes.search(text)] == ["changes.py"]


def test_sglang_is_reached_only_through_seams():
    """An import that fails could not leave its feature to stock."""
    imports = re.compile(r"^\s*(from|import) sglang\b", re.MULTILINE)
    assert [path for path, text in SOURCES.items() if imports.search(text)] == []


@pytest.fixture
def declare(monkeypatch, tmp_path):
    """Return a function from a module's source and a seam's parameters to the seam's obstacle."""
    monkeypatch.setattr(seam, "DECLARED", [])
    monkeypatch.syspath_prepend(tmp_path)

    def declare(source, parameters, use=seam.wraps):
        (tmp_path / "some_release.py").write_text(source)
        try:
            return use("some_release.new|old", parameters, "For a test.").misfit() or ""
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


def test_a_mirrored_function_must_have_a_body_that_we_have_read(tmp_path, monkeypatch):
    """Both releases have the same signature. The digest is sha256sum's, of the function's text."""
    monkeypatch.setattr(seam, "DECLARED", [])
    monkeypatch.syspath_prepend(tmp_path)
    known = {f"release_{n}.Backend.attend": ["4bba65525454"] for n in (1, 2)}
    monkeypatch.setattr(digests, "known", lambda: known)
    misfits = []
    for n, path in enumerate(known, 1):
        source = f"class Backend:\n    def attend(self, q):\n        return {n} * q\n"
        (tmp_path / f"release_{n}.py").write_text(source)
        importlib.invalidate_caches()
        misfits.append(seam.overrides(path, "q", "For a test.", mirrored=True).misfit())
    assert misfits[0] is None and "changed the body of release_2.Backend.attend" in misfits[1]


def test_check_names_each_feature_that_a_changed_body_costs(monkeypatch):
    changed = {
        path: [] if path.endswith("._forward_fa3") else d for path, d in digests.known().items()
    }
    monkeypatch.setattr(digests, "known", lambda: changed)
    left = {text.partition(" is left to stock")[0] for text in fit.misfits()}
    assert left == {"gathered prefill attention", "decode attention"}


def test_a_moved_seam_stops_only_a_server_that_asked_for_its_feature(resolve, monkeypatch):
    monkeypatch.delattr(Indexer, "_maybe_rotate")
    assert SELECTED.of(resolve("--attention-backend nsa_plugin", CONFIGS["v32"]))
    os.environ["NSA_PLUGIN_FAST"] = "prefill,decode"
    assert SELECTED.of(resolve("--attention-backend nsa_plugin", CONFIGS["v32"]))
    os.environ["NSA_PLUGIN_FAST"] = "1"
    assert SELECTED.of(resolve("--attention-backend nsa_plugin", CONFIGS["glm"]))
    with pytest.raises(RuntimeError, match=r"NSA_PLUGIN_FAST needs fused .* no .*_maybe_rotate"):
        resolve("--attention-backend nsa_plugin", CONFIGS["v32"])


def test_without_a_seam_that_everything_needs_the_server_is_stocks(resolve, monkeypatch, caplog):
    monkeypatch.setattr(seam, "DECLARED", [])
    monkeypatch.setattr(serving_flags, "FOUNDATION", [seam.reads("sglang.srt.gone", "For a test.")])
    server_args = resolve("--attention-backend nsa_plugin")
    assert SELECTED.of(server_args) is False
    assert flags.resolved(server_args).attention_backend == "dsa"
    assert "everything is left to stock" in caplog.text and "sglang.srt.gone" in caplog.text
    os.environ["NSA_PLUGIN_FAST"] = "1"
    with pytest.raises(RuntimeError, match="NSA_PLUGIN_FAST needs nsa_plugin"):
        resolve("--attention-backend nsa_plugin")
