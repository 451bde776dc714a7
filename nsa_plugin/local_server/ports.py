"""Loopback ports for servers that start side by side.

SGLang chooses its ports half a minute before it binds them. Meanwhile the ranks of other servers
open hundreds, so a port that was free is often taken by then.
"""

from __future__ import annotations

import contextlib
import random
import socket

BLOCK = 32
_BLOCK_STARTS = range(12000, 22000 - BLOCK, BLOCK)
"""These lie below the ports that Linux hands out, and below those that SGLang picks itself."""


def reserve_port(port: int = 0) -> socket.socket:
    """Hold a port, by default any free one, so that it is not handed out again.

    The socket never listens, which lets the server bind the same port.
    """
    return _bind(port, shared=True)


def reserve_block() -> socket.socket:
    """Claim `BLOCK` consecutive ports, against every process that calls this function.

    The returned socket holds the first port as a lock. The others are free for the caller's use.
    """
    # A seeded test must not make every process try the same blocks in the same order.
    for first in random.SystemRandom().sample(_BLOCK_STARTS, len(_BLOCK_STARTS)):
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            lock = on_failure.enter_context(_bind(first, shared=False))
            for port in range(first + 1, first + BLOCK):
                reserve_port(port).close()
            on_failure.pop_all()
            return lock
    raise OSError(f"no {BLOCK} consecutive ports are free in {_BLOCK_STARTS}")


def _bind(port: int, shared: bool) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        holder = on_failure.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, shared)
        holder.bind(("127.0.0.1", port))
        on_failure.pop_all()
        return holder
