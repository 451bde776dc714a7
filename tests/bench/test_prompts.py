"""A tokenizer of bytes stands in for the model's. integration/ uses a real one."""

import json
import tracemalloc
from types import SimpleNamespace

import pytest

from nsa_plugin.bench import prompts

CHAT = [{"role": "user", "content": "Où?"}, {"role": "assistant", "content": "Ici."}]
SAID = list("Où?\n\nIci.\n\n".encode())


@pytest.fixture
def read(tmp_path, monkeypatch):
    def encode(text, add_special_tokens):
        return SimpleNamespace(ids=list(text.encode()))

    def read(name, text, wanted=10**6, encoding="utf-8", **how):
        (tmp_path / name).write_text(text, encoding, **how)
        return prompts.read_tokens(tmp_path / name, None, 100_000, wanted)

    monkeypatch.setattr(prompts, "_load_tokenizer", lambda _: SimpleNamespace(encode=encode))
    return read


def lines(*records):
    return "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in records)


@pytest.mark.parametrize("how", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
@pytest.mark.parametrize("name", ["a.jsonl", "A.JSON", "a.txt"])
@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("[5,\n17, 3]", [5, 17, 3]),
        ("[5, 17]\n\n[3]\n", [5, 17, 3]),
        ("5 17\n3", [5, 17, 3]),
        (lines({"input_ids": [5, 17], "text": "no"}, {"prompt_token_ids": [3]}), [5, 17, 3]),
        (lines({"id": 1, "messages": CHAT}, {"body": {"messages": CHAT}}), SAID * 2),
        (lines(*CHAT, {"role": "assistant", "content": None, "tool_calls": []}), SAID),
        (json.dumps([CHAT, CHAT], indent=2), SAID * 2),
        (json.dumps([{"conversations": [{"value": "Où?"}, {"value": "Ici."}]}]), SAID),
        (json.dumps(["Où?", "Ici."], indent=2), SAID),
        (lines({"prompt": "Où?"}, {"text": "Ici."}), SAID),
        (lines({"content": [{"type": "image_url"}, {"type": "text", "text": "A"}]}), [65, 10, 10]),
        ('{"text": "\\ud83d"}', list(b"?\n\n")),
    ],
)
def test_ids_and_chats_are_read_under_any_name_and_as_windows_saves_them(
    text, tokens, name, how, read
):
    assert read(name, text, **how) == tokens


@pytest.mark.parametrize("text", ["Où?\nIci.\n", "[1] A note", "{braces}", "1984 was a year"])
def test_a_text_is_read_as_it_stands(text, read):
    assert read("a.txt", text, encoding="utf-8-sig", newline="\r\n") == list(text.encode())


@pytest.mark.parametrize("block", [1, 2, 3, 7])
def test_nothing_is_lost_between_blocks(block, read, monkeypatch):
    monkeypatch.setattr(prompts, "_BLOCK", block)
    assert read("a.json", json.dumps(list(range(990, 1020)))) == list(range(990, 1020))
    assert read("a.json", json.dumps([{"messages": CHAT}] * 3)) == SAID * 3
    with pytest.raises(ValueError, match="line 4 is not JSON"):
        read("a.jsonl", lines(*CHAT, [1]) + "oops\n" + lines(*CHAT))


@pytest.mark.parametrize(
    ("name", "piece"),
    [("a.txt", "word "), ("a.json", "17, "), ("a.jsonl", lines({"messages": CHAT}))],
)
def test_memory_follows_the_prompts_and_not_the_file(name, piece, read, tmp_path):
    read(name, piece * (30_000_000 // len(piece)), wanted=1)
    tracemalloc.start()
    try:
        tokens = prompts.read_tokens(tmp_path / name, None, 256, 100)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(tokens) == 100 and peak < 4 * 2**20


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (f"[5, {entry}]", f"entry 2 is no integer: {entry}")
            for entry in ("17.0", '"17"', "null", "true")
        ),
        ('{"input_ids": ["17"]}', 'entry 1 is no integer: "17"'),
        ("[5, -1]", "has the token -1"),
        ("[5, 007]", "line 1 is not JSON"),
        ('{"text": "a"}\n{"text": "b', "line 2 is not JSON"),
        ('{"question": "a", "type": "b"}', "entry 1 has the fields question, type, and needs one"),
        ('{"messages": [{"said": "a"}]}', "entry 1 has the fields said"),
        ('{"text": 7}', "has 7 where text belongs"),
        pytest.param('{"text": ' + "[" * 100_000, "nested too deeply", id="brackets"),
    ],
)
def test_other_json_is_refused_by_name(text, message, read):
    with pytest.raises(ValueError, match=message):
        read("a.json", text)


def test_a_record_has_a_size_limit(read, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_RECORD", 100_000)
    with pytest.raises(ValueError, match="over 100,000 characters"):
        read("a.json", lines({"text": "a" * 10**6}))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("text", ["Où?", "Café"])
def test_another_encoding_is_named(text, encoding, read):
    with pytest.raises(ValueError, match="save it as UTF-8"):
        read("a.txt", text, encoding=encoding)
