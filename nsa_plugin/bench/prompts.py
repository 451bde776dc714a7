"""Read the tokens that the operator wants prompts to be cut from."""

from __future__ import annotations

import json
from pathlib import Path


def read_tokens(file: Path, model_directory: Path | None, vocabulary: int) -> list[int]:
    """Read a .json file as a list of token IDs, and any other as text for the model's tokenizer."""
    is_json = file.suffix.lower() == ".json"
    try:
        text = file.read_text(encoding="utf-8-sig")
        tokens = json.loads(text) if is_json else None
    except ValueError as error:
        raise ValueError(f"{file} cannot be read: {error}") from error
    if not is_json:
        tokens = _tokenize(text, model_directory)
    if not isinstance(tokens, list):
        raise ValueError(f"{file} must hold one list of token IDs")
    for number, token in enumerate(tokens, 1):
        if type(token) is not int:
            raise ValueError(
                f"{file} must hold one list of token IDs, but entry {number} is no integer: "
                f"{json.dumps(token)[:40]}"
            )
        if not 0 <= token < vocabulary:
            raise ValueError(f"{file} has the token {token}, but the model has {vocabulary:,}")
    return tokens


def _tokenize(text: str, model_directory: Path | None) -> list[int]:
    if model_directory is None or not (model_directory / "tokenizer.json").is_file():
        raise ValueError(
            "prompts from text need the model's directory, with its tokenizer.json. "
            "Otherwise give --prompts a .json file with a list of token IDs"
        )
    from tokenizers import Tokenizer  # type: ignore[import-not-found, import-untyped, unused-ignore]

    try:
        tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    except Exception as error:  # the library raises no narrower class
        raise ValueError(f"{model_directory}'s tokenizer.json cannot be read: {error}") from error
    tokenizer.no_truncation()
    return tokenizer.encode(text, add_special_tokens=False).ids
