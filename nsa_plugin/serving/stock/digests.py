"""Digests of the functions of SGLang whose work we do in their place.

mirrored.json has the digest of every body that we have read. Ours never runs for another body.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import json
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_name("mirrored.json")


@functools.cache
def known() -> dict[str, list[str]]:
    return json.loads(FILE.read_text())


def digest(owner: Any, name: str) -> str | None:
    """Read a function of a module or a class from its file, since it may be wrapped by now.

    The result is None if the file does not define it.
    """
    owner = next(each for each in getattr(owner, "__mro__", [owner]) if name in vars(each))
    path = inspect.getsourcefile(owner)
    scoped = f"{owner.__name__}.{name}" if inspect.isclass(owner) else name
    return _digests_in(path).get(scoped) if path else None


@functools.cache
def _digests_in(path: str) -> dict[str, str]:
    """Return the digests of a file's functions and methods."""
    source = Path(path).read_bytes()
    lines, top_level = source.splitlines(), ast.parse(source).body
    scopes = [("", top_level)]
    scopes += [(f"{node.name}.", node.body) for node in top_level if isinstance(node, ast.ClassDef)]
    digests = {}
    for prefix, body in scopes:
        for node in body:
            if isinstance(node, ast.FunctionDef):
                *above, last = lines[node.lineno - 1 : node.end_lineno]
                text = b"\n".join([*above, last[: node.end_col_offset]]).lstrip()
                digests[prefix + node.name] = hashlib.sha256(text).hexdigest()[:12]
    return digests
