"""Fetch /server_info within a deadline. The key goes to that server alone: no proxy or redirect."""

from __future__ import annotations

import http.client
import json
import queue
import threading
from http import HTTPStatus

from nsa_plugin.settings import API_KEY
from nsa_plugin.status.address import Address

MAX_REPLY_BYTES = 2**26
"""A reply has some tens of kilobytes for each data-parallel group."""


def server_info(address: Address, key: str | None, seconds: float) -> object:
    """A socket's own time-out would start again with each byte, and not cover the name's lookup."""
    if key and not (key.isascii() and key.isprintable()):
        raise ValueError("the API key has a character that HTTP cannot carry")
    outcome: queue.SimpleQueue[object] = queue.SimpleQueue()

    def ask() -> None:
        try:
            outcome.put(_ask(address, key, 2 * seconds))
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        reply = outcome.get(timeout=seconds)
    except queue.Empty:
        raise TimeoutError(
            f"{address} did not answer in {seconds:g} s. It may be starting, or busy with a long "
            "batch. To wait longer, pass --timeout"
        ) from None
    if isinstance(reply, Exception):
        raise reply
    return reply


def _ask(address: Address, key: str | None, seconds: float) -> object:
    kind = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
    connection = kind(address.host, address.port, timeout=seconds)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        connection.request("GET", f"{address.prefix}/server_info", headers=headers)
        reply = connection.getresponse()
        if reply.status != HTTPStatus.OK:
            raise ValueError(f"{address} {_refusal(reply, bool(key))}")
        body = reply.read(MAX_REPLY_BYTES + 1)
    except http.client.HTTPException as error:
        raise ConnectionError(f"{address} gave no whole HTTP reply: {error!r:.200}") from error
    except OSError as error:
        raise ConnectionError(f"cannot reach {address}: {error}") from error
    finally:
        connection.close()
    if len(body) > MAX_REPLY_BYTES:
        raise ValueError(f"{address} sent more than {MAX_REPLY_BYTES // 2**20} MiB")
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise ValueError(f"{address} is not an SGLang server: its reply is not JSON") from None


def _refusal(reply: http.client.HTTPResponse, has_key: bool) -> str:
    if reply.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        if has_key:
            return "refused the key. It wants that of the server's --api-key, not the admin key"
        return f"wants a key. Set {API_KEY}, or pass --api-key"
    if reply.status == HTTPStatus.NOT_FOUND:
        return "has no /server_info. Give the address of an SGLang server's first node"
    if location := reply.getheader("Location"):
        return f"redirects to {location!r}. If you trust that address, give it instead"
    return f"answered with HTTP status {reply.status}"
