"""A real SGLang server on loopback: for the demo, live tests and benchmarks."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

FP8 = "--kv-cache-dtype fp8_e4m3"
BF16_DEFAULT = "--kv-cache-dtype bfloat16"
"""On Hopper: FlashAttention 3 for decode, and for the dense prefill of short prompts."""
BF16 = (
    "--kv-cache-dtype bfloat16 "
    "--dsa-prefill-backend flashmla_sparse --dsa-decode-backend flashmla_sparse"
)
TINY = (
    "--skip-server-warmup --random-seed 0 --sampling-backend pytorch "
    "--mem-fraction-static 0.85 --max-total-tokens 65536 --max-running-requests 8 "
    "--cuda-graph-bs-decode 1 4 8 --cuda-graph-backend-prefill disabled"
)
"""What a tiny model's server starts with, unless later flags say otherwise."""
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
"""Built once: that loads the certificate store, which would count towards a timed request."""


def eagle(steps: int) -> str:
    return (
        f"--speculative-algorithm EAGLE --speculative-eagle-topk 1 "
        f"--speculative-num-steps {steps} --speculative-num-draft-tokens {steps + 1}"
    )


def _reserve_port() -> socket.socket:
    """Hold a free port, so that it is not handed out again in the minute that a start takes.

    The socket never listens, which lets the server bind the same port.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class Server:
    """Starts at once and is waited for on first use, so several can start side by side."""

    def __init__(
        self,
        model: Path,
        log: Path,
        flags: str,
        env: Mapping[str, str] | None = None,
        launcher: Sequence[str] = ("-m", "sglang.launch_server"),
        base_flags: str = TINY,
    ) -> None:
        self.log, self._holder, self._ready = log, _reserve_port(), False
        self.port = self._holder.getsockname()[1]
        arguments = shlex.split(f"{base_flags} {flags} --host 127.0.0.1 --port {self.port}")
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, *launcher, "--model-path", str(model), *arguments],
                env={**os.environ, "SGLANG_DSV4_FP4_EXPERTS": "0", **(env or {})},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._holder.close()

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def wait(self, timeout: float = 1800) -> None:
        deadline = time.monotonic() + timeout
        while not self._ready:
            # SGLang says that it is ready before it binds the port, and even if that fails.
            self._ready = all(line in self.output() for line in ("fired up", "Uvicorn running"))
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise ChildProcessError(f"SGLang did not start:\n{self.output()[-4000:]}")
            time.sleep(0.2)

    def request(self, path: str, body: object = None) -> Any:
        text = b"".join(self.lines(path, body))
        return json.loads(text) if text.startswith((b"{", b"[")) else text.decode()

    def lines(self, path: str, body: object = None) -> Iterator[bytes]:
        """Yield the reply's lines as they arrive."""
        self.wait()
        data = None if body is None else json.dumps(body).encode()
        url, headers = f"http://127.0.0.1:{self.port}{path}", {"Content-Type": "application/json"}
        try:
            with _DIRECT.open(urllib.request.Request(url, data, headers), timeout=900) as reply:
                yield from reply
        except (OSError, http.client.HTTPException) as error:
            raise ChildProcessError(f"{path} failed, {error}:\n{self.output()[-4000:]}") from error

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        new_tokens: Sequence[int],
        temperature: float = 0,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Send one batch, which the scheduler receives whole."""
        sampling = {"temperature": temperature, "ignore_eos": True}
        each = [sampling | {"max_new_tokens": count} for count in new_tokens]
        return self.request("/generate", {"input_ids": prompts, "sampling_params": each, **options})

    def state(self) -> dict[str, Any]:
        """Return the scheduler's state. The plugin's part is under "nsa_plugin"."""
        return self.request("/server_info")["internal_states"][0]
