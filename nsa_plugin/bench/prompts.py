"""Read the tokens that the operator wants prompts to be cut from, and no more of the file."""

from __future__ import annotations

import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, TextIO

MAX_RECORD = 2**25
"""The characters of one JSON record. A chat of a million tokens has about an eighth of these."""
_BLOCK = 2**16
"""So many characters are tokenised at once, since that takes about a hundred bytes for each."""
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_STARTS_AS_JSON = re.compile(r'[\s\[]*\{\s*"|\s*\[[\s\[]*(\d+\s*,|")|[\s\d,\[\]]*\Z')
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")
_ID_FIELDS = ("input_ids", "prompt_token_ids", "token_ids")
_TEXT_FIELDS = (
    *("messages", "conversations", "conversation", "body"),  # a chat, or a request that has one
    *("content", "value", "text", "prompt"),
)


def read_tokens(
    file: Path, model_directory: Path | None, vocabulary: int, wanted: int
) -> list[int]:
    """Return the first `wanted` tokens of a text, a chat log or token IDs, or all that it has."""
    tokenizer = cache(partial(_load_tokenizer, model_directory))
    try:
        with file.open(encoding="utf-8-sig") as stream:
            is_json = file.suffix.lower() in _JSON_SUFFIXES
            tokens = list(itertools.islice(_tokens(_blocks(stream), is_json, tokenizer), wanted))
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: save it as UTF-8") from error
    except RecursionError as error:
        raise ValueError(f"{file} cannot be read: its JSON is nested too deeply") from error
    except ValueError as error:
        raise ValueError(f"{file} cannot be read: {error}") from error
    for token in tokens:
        if not 0 <= token < vocabulary:
            raise ValueError(f"{file} has the token {token}, but the model has {vocabulary:,}")
    return tokens


def _blocks(stream: TextIO) -> Iterator[str]:
    """A block ends with a line if it can, so that no word is cut in two."""
    while block := stream.read(_BLOCK):
        yield block + stream.readline(_BLOCK)


def _tokens(blocks: Iterator[str], is_json: bool, tokenizer: Callable[[], Any]) -> Iterator[int]:
    def encode(texts: Iterator[str]) -> Iterator[int]:
        for text in texts:
            yield from tokenizer().encode(text, add_special_tokens=False).ids

    first = next(blocks, "")
    if "\0" in first:
        raise ValueError("it has zero bytes, so it is not UTF-8 text: save it as UTF-8")
    blocks = itertools.chain([first], blocks)
    if not is_json and not _STARTS_AS_JSON.match(first):
        yield from encode(blocks)
        return
    for number, record in enumerate(_records(blocks), 1):
        if isinstance(record, str) and not record.isdecimal():  # quoted IDs are a mistake
            record = {"text": record}
        fields = record if isinstance(record, dict) else {_ID_FIELDS[0]: [record]}
        ids = next((fields[name] for name in _ID_FIELDS if fields.get(name) is not None), None)
        if ids is None:
            for text in _texts(record, number):
                whole = text.encode(errors="replace").decode()  # a log can hold half an emoji
                yield from encode(_blocks(io.StringIO(f"{whole}\n\n")))
            continue
        for token in ids if isinstance(ids, list) else [ids]:
            if type(token) is not int:
                raise ValueError(
                    f"a token ID in entry {number} is no integer: {json.dumps(token)[:40]}"
                )
            yield token


def _records(blocks: Iterator[str]) -> Iterator[Any]:
    """Yield each JSON object, string or number. Lists only group them, as lines do.

    So a list of any size is read one entry at a time.
    """
    decoder, text, start, lines_before, has_more = json.JSONDecoder(), "", 0, 0, True
    while True:
        start = _after_separators(text, start)
        try:
            record, end = decoder.raw_decode(text, start)
            if _after_separators(text, end) == end and (has_more or end < len(text)):
                # This also waits for the rest of a number that a block has cut in two.
                raise json.JSONDecodeError("Expecting a comma or a new line", text, end)
        except json.JSONDecodeError as error:
            if not has_more and start == len(text):
                return
            if not has_more or len(text) - start > MAX_RECORD:
                line, found = lines_before + error.lineno, text[error.pos : error.pos + 20]
                limit = f", or its record has over {MAX_RECORD:,} characters" if has_more else ""
                raise ValueError(
                    f"line {line} is not JSON{limit} ({error.msg}: {found!r})"
                ) from error
            lines_before += text.count("\n", 0, start)
            more = "".join(itertools.islice(blocks, 1 + (len(text) - start) // _BLOCK))
            text, start, has_more = text[start:] + more, 0, bool(more)
        else:
            start = end
            yield record


def _after_separators(text: str, start: int) -> int:
    match = _BETWEEN_RECORDS.match(text, start)
    return match.end() if match else start


def _texts(value: Any, number: int, is_nested: bool = False) -> Iterator[str]:
    """Yield what each message says. Images and tool calls have no text, and are passed over."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, number, True)
    elif not isinstance(value, dict):
        raise ValueError(f"entry {number} has {json.dumps(value)[:40]} where text belongs")
    elif name := next((name for name in _TEXT_FIELDS if value.get(name) is not None), None):
        yield from _texts(value[name], number, True)
    elif "role" not in value and not (is_nested and "type" in value):
        raise ValueError(
            f"entry {number} has the fields {', '.join(value)[:80] or '(none)'}, and needs one of "
            f"{', '.join((*_ID_FIELDS, *_TEXT_FIELDS))}"
        )


def _load_tokenizer(model_directory: Path | None) -> Any:
    if model_directory is None or not (model_directory / "tokenizer.json").is_file():
        raise ValueError(
            "prompts from text need the model's directory, with its tokenizer.json. "
            "Otherwise give --prompts a file of token IDs"
        )
    from tokenizers import Tokenizer  # type: ignore[import-not-found, import-untyped, unused-ignore]

    try:
        tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    except Exception as error:  # the library raises no narrower class
        raise ValueError(f"{model_directory}'s tokenizer.json is damaged: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
