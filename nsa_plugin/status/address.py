"""Read a server's address as people type it, or paste it from a client's settings."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import quote, urlsplit

_SGLANG_PORT = 30000
_SCHEME_PORTS = {"http": 80, "https": 443}
_ENDPOINT = re.compile(r"/(v1(/.*)?|(get_)?(server|model)_info|generate|health\w*|metrics)$")
"""What comes before one of SGLang's own paths is a proxy's prefix, and is kept."""
_LOOPBACK_FOR = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
"""A server's log shows where it listens, which need not be an address to connect to."""


class Address(NamedTuple):
    scheme: str
    host: str
    port: int
    prefix: str

    @classmethod
    def parse(cls, typed: str) -> Address:
        """Without a scheme, the port defaults to SGLang's. A bare number is a port on this host."""
        text = typed.strip()
        if "@" in text:
            raise ValueError("the URL cannot hold a password. Give the server's key to --api-key")
        has_scheme = "://" in text
        try:
            if not text or re.search(r"[\x00-\x20\x7f]", text):
                raise ValueError("it is empty, or has a space")
            parts = urlsplit(text if has_scheme else f"http://{':' * text.isdecimal()}{text}")
            if parts.scheme not in _SCHEME_PORTS:
                raise ValueError("it must begin with http:// or https://, or with the host")
            if parts.port == 0 or not (parts.hostname or parts.port):
                raise ValueError("it lacks a host, or its port is 0")
        except ValueError as error:
            raise ValueError(f"{typed!r} is not an address like localhost:30000: {error}") from None
        host = parts.hostname or ""
        port = parts.port or (_SCHEME_PORTS[parts.scheme] if has_scheme else _SGLANG_PORT)
        prefix = quote(_ENDPOINT.sub("", parts.path.rstrip("/")), safe="/%:")
        return cls(parts.scheme, _LOOPBACK_FOR.get(host, host), port, prefix)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.prefix}"
