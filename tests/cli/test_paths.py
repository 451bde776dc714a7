"""Paths as operators write them, and commands that they can paste."""

import shlex
from pathlib import Path

import pytest

from nsa_plugin.bench.models import model_directory
from nsa_plugin.cli import _parser, main
from nsa_plugin.settings import Settings
from nsa_plugin.verify.dump import save_dump
from nsa_plugin.verify.report import VerificationError


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "Ada's home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "Ada's home"


def test_a_dump_goes_under_the_home_directory_and_its_command_runs(home, monkeypatch, capsys):
    monkeypatch.setenv("NSA_PLUGIN_DUMP_DIR", "~/my $dumps")
    error = VerificationError("decode", 1, None, "page_table", 3, 4, 5, 6, 1)
    error.dump_path = save_dump(error, Settings.from_env().dump_dir)
    assert list(home.glob("my $dumps/*")) == [error.dump_path]
    assert not Path("~").exists()
    program, *arguments = shlex.split(str(error).partition("Reproduce with: ")[2])
    assert (program, main(arguments)) == ("nsa-plugin", 1)
    assert "page_table[row 3, column 4]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("bench v32 --output=~/x", "output"),
        ("bench v32 --logs=~/x", "logs"),
        ("bench v32 --prompts=~/x", "prompts"),
        ("tiny-model ~/x", "directory"),
        ("replay ~/x", "file"),
    ],
)
def test_every_path_argument_is_expanded(words, name, home):
    assert getattr(_parser().parse_args(words.split()), name) == home / "x"


def test_a_model_is_found_under_the_home_directory(home):
    (home / "model").mkdir(parents=True)
    assert model_directory("~/model") == home / "model"
