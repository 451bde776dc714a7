"""Launch lines as operators have them: in runbooks, scripts, unit files and containers."""

import shlex
import subprocess

import pytest

from nsa_plugin.cli import main
from nsa_plugin.cli.pasted_line import PastedLine

FLAGS = ["--model-path", "/m/GLM 5", "--tp", "8", "--extra", '{"a": "#1; $b"}']
TYPED = shlex.join(FLAGS)
SCRIPT = """#!/bin/bash
set -euo pipefail
# Don't change this without a test.
MODEL="/m/GLM 5"; MORE="--ep 2"
A=1
export A B="${NOT_SET:-x y}"
C=$A sglang serve \\
  --model-path "$MODEL" \\
  --tp ${TP:-8} $MORE \\
  --extra '{"a":
 "#1; $b"}' 2>&1 </dev/null | cat  # the log
"""


@pytest.mark.parametrize("is_quoted", [False, True])
@pytest.mark.parametrize(
    ("line", "variables"),
    [
        (TYPED, {}),
        (f"$ /opt/bin/sglang serve {shlex.join(FLAGS[1:])}", {}),
        (f"sglang serve --model-type llm {TYPED} --dry-run", {}),
        (f"nohup uv run python3.12 -u -m sglang.launch_server {TYPED}", {}),
        (f"A=1 b='x y' sglang serve {TYPED}", {"A": "1", "b": "x y"}),
        (f"env A=1 sglang serve {TYPED}", {"A": "1"}),
        (f"sglang serve \\ {shlex.join(FLAGS[:2])} \\  {shlex.join(FLAGS[2:])}", {}),
        (f"sglang serve {TYPED}".replace("--tp ", "--tp\N{NO-BREAK SPACE}"), {}),
        (
            f"docker run --ulimit memlock=-1 -e A=1 --env=B=2 -eC= -v /m:/m i sglang serve {TYPED}",
            {"A": "1", "B": "2", "C": ""},
        ),
        (f"docker run i bash -c {shlex.quote(f'A=1 sglang serve {TYPED}')}", {"A": "1"}),
    ],
)
def test_every_form_of_a_line_gives_its_flags_and_variables(line, variables, is_quoted):
    found = PastedLine.read([line] if is_quoted else shlex.split(line))
    assert (found.variables, found.flags) == (variables, FLAGS)


@pytest.mark.parametrize("saved", [SCRIPT, "\ufeff" + SCRIPT.replace("\\\n", "\\ \r\n")])
def test_a_script_is_read_as_bash_reads_it(saved, monkeypatch):
    for name in ("TP", "NOT_SET", "MODEL"):
        monkeypatch.delenv(name, raising=False)
    stand_in = """sglang() { printf '%s\\0' "$A" "$B" "$C" "${@:2}"; }\n"""
    printed = subprocess.check_output(["bash", "-c", stand_in + SCRIPT], text=True)
    found = PastedLine.read([saved])
    assert [*map(found.variables.get, "ABC"), *found.flags] == printed.split("\0")[:-1]
    assert "MODEL" not in found.variables  # it is not exported, so the server would not see it


def test_the_notes_name_variables_and_never_their_values():
    notes = PastedLine.read(shlex.split("docker run -e HF_TOKEN=secret i sglang serve")).notes
    assert notes[0] == "The line sets HF_TOKEN." and "container is left out" in notes[1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sglang serve --tp $NOT_SET", "uses $NOT_SET, which is not set"),
        ("sglang serve --tp $(nproc)", "only a shell can work out"),
        ('sglang serve "$@"', "only a shell can work out"),
        ("source env.sh && sglang serve", "the command 'source'"),
        ("set -a; A=1; sglang serve", "the command 'set'"),
        ("if true; then A=1; fi; sglang serve", "the command 'if'"),
        ("sglang serve --model-path 'a", "a ' that nothing closes"),
        ("sglang serve --model-path a\n  --tp 8", "ends before --tp"),
        ("# sglang serve", "no command that starts SGLang"),
        ("docker run --env-file f i sglang serve", "--env-file is not read"),
        ("vllm", "neither a flag of SGLang nor its command"),
    ],
)
def test_what_cannot_be_known_is_refused_before_sglang_is_needed(line, words, capsys):
    assert main(["explain", "--", line]) == 2
    assert words in capsys.readouterr().err


def test_a_line_without_its_dashes_gets_advice(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", "sglang", "serve", "--tp", "8"])
    assert "go after a lone --" in capsys.readouterr().err
