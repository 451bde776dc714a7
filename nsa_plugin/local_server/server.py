"""A real SGLang server on loopback: for the demo, live tests and benchmarks."""

from __future__ import annotations

import contextlib
import http.client
import json
import math
import os
import re
import secrets
import shlex
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from packaging.version import Version

from nsa_plugin.local_server import one_gpu, ports
from nsa_plugin.local_server.parallelism import Parallelism
from nsa_plugin.local_server.published_features import has_fp4_experts
from nsa_plugin.settings import SELECT

FP8 = "--kv-cache-dtype fp8_e4m3"
BF16_DEFAULT = "--kv-cache-dtype bfloat16"
"""On Hopper: FlashAttention 3 for decode, and for the dense prefill of short prompts."""
BF16 = (
    "--kv-cache-dtype bfloat16 "
    "--dsa-prefill-backend flashmla_sparse --dsa-decode-backend flashmla_sparse"
)
TINY = (
    "--skip-server-warmup --random-seed 0 --sampling-backend pytorch --sleep-on-idle "
    "--mem-fraction-static 0.85 --max-total-tokens 65536 --max-running-requests 8 "
    "--cuda-graph-bs-decode 1 4 8 --cuda-graph-backend-prefill disabled"
)
"""What a tiny model's server starts with, unless later flags say otherwise."""
FP4_EXPERTS = "SGLANG_DSV4_FP4_EXPERTS"
"""SGLang takes V4's experts for FP4 unless this is 0 or the weights show otherwise. It does not
read the config's word for it, so a `Server` does."""
_VARIABLES = {
    SELECT: "0",  # the caller's value would turn a server of stock's into ours
    # /health then only tells whether the warm-up is over, and sends no request of its own.
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
}
_DEFAULT_VARIABLES = {
    # After a crash SGLang would otherwise spend up to a minute on dumps before it exits.
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
}
_WORKER_FAILED = "hit an exception"
PATIENCE_SECONDS = 1800
"""A starting server is given up once its log has been silent for this long."""
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
"""Built once: that loads the certificate store, which would count towards a timed request."""


def eagle(steps: int) -> str:
    return (
        f"--speculative-algorithm EAGLE --speculative-eagle-topk 1 "
        f"--speculative-num-steps {steps} --speculative-num-draft-tokens {steps + 1}"
    )


def dp_attention(groups: int) -> str:
    """Return the flags for data-parallel attention, which SGLang 1.0 renamed."""
    if Version(version("sglang")).major >= 1:
        return f"--attn-dp-size {groups}"
    return f"--dp-size {groups} --enable-dp-attention"


def _rendezvous_flags(parallelism: Parallelism, block: int) -> list[str]:
    """Keep the ranks' ports in the server's block. SGLang derives further ones from the address."""
    if parallelism.replicas > 1:  # each needs ports of its own, which only SGLang can choose
        return []
    flags = ["--nccl-port", str(block + 1)]
    if parallelism.ranks > 1:
        flags += ["--dist-init-addr", f"127.0.0.1:{block + 2}"]
    return flags


def _environment(model: Path, changes: Mapping[str, str | None]) -> dict[str, str]:
    config = model / "config.json"
    is_fp4 = config.is_file() and has_fp4_experts(json.loads(config.read_bytes()))
    own = _VARIABLES | {FP4_EXPERTS: str(int(is_fp4))}
    merged = {**_DEFAULT_VARIABLES, **os.environ, **own, **changes}
    return {name: value for name, value in merged.items() if value is not None}


class Server:
    """Starts at once and is waited for on first use, so several can start side by side.

    If the flags ask for more ranks than the host has GPUs, all ranks share the first GPU, and
    `shares_gpu` is true: see `nsa_plugin.local_server.one_gpu`. The server inherits this process's
    variables, with the changes in `env`, where `None` removes one.
    """

    def __init__(
        self,
        model: Path,
        log: Path,
        flags: str,
        env: Mapping[str, str | None] | None = None,
        launcher: Sequence[str] = ("-m", "sglang.launch_server"),
        base_flags: str = TINY,
    ) -> None:
        arguments = shlex.split(f"{base_flags} {flags}")
        parallelism = Parallelism.from_flags(arguments)
        self.shares_gpu = parallelism.must_share_a_gpu()
        if self.shares_gpu:
            launcher = ("-m", one_gpu.__name__, *launcher)
        self.log, self._ready, self._stopped = log, False, False
        # SGLang 1.0.1 profiles, updates weights and releases memory only for the holder of a key.
        self.admin_key = secrets.token_hex(16)
        with contextlib.ExitStack() as held, log.open("w") as output:
            self.port = held.enter_context(ports.reserve_port()).getsockname()[1]
            block = held.enter_context(ports.reserve_block()).getsockname()[1]
            own = f"--admin-api-key {self.admin_key} --host 127.0.0.1 --port {self.port}"
            arguments = [*_rendezvous_flags(parallelism, block), *arguments, *own.split()]
            self.process = subprocess.Popen(
                [sys.executable, *launcher, "--model-path", str(model), *arguments],
                env=_environment(model, env or {}),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            self._ports = held.pop_all()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._stopped:  # afterwards the group's number may be another's
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self._stopped = True
        self.process.wait()
        self._ports.close()

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def wait(self, timeout: float = math.inf) -> None:
        """Return once the server has warmed up. Raise `ChildProcessError` once it cannot.

        A large checkpoint may load for hours, so by default only a silent log ends the wait.
        """
        began = last_news = time.monotonic()
        news = 0
        while not self._ready:
            output, now = self.output(), time.monotonic()
            if self._has_died(output):
                raise ChildProcessError(f"SGLang did not start:\n{self._cause()}")
            # The server also logs our own probes of its health, and those are no progress.
            written = sum(len(line) for line in output.splitlines() if "health" not in line.lower())
            if written > news:
                news, last_news = written, now
            if now - began > timeout:
                raise ChildProcessError(f"SGLang did not start in {timeout} s:\n{self._cause()}")
            if now - last_news > PATIENCE_SECONDS:
                raise ChildProcessError(
                    f"SGLang did not start, and has been silent for {PATIENCE_SECONDS} s:\n"
                    f"{self._cause()}"
                )
            self._ready = self._is_healthy()
            time.sleep(0 if self._ready else 0.1)

    def is_alive(self) -> bool:
        """Say whether a server that has started can still serve."""
        return not self._has_died(self.output()) and self._is_healthy()

    def _has_died(self, output: str) -> bool:
        return self.process.poll() is not None or _WORKER_FAILED in output

    def _is_healthy(self) -> bool:
        try:
            with self._open("/health", None, timeout=5):
                return True
        except (OSError, http.client.HTTPException):
            return False

    def _cause(self) -> str:
        """Return the log's end, and the first worker's error if those of others have buried it."""
        output = self.output()
        end = output[-4000:]
        first = re.search(
            rf"{_WORKER_FAILED}.*?^(?!Traceback)\w[^\n]*\n(?!\n)", output, re.S | re.M
        )
        return end if not first or first[0] in end else f"{first[0][-3000:]}...\n{end}"

    def _open(self, path: str, body: object, timeout: float) -> http.client.HTTPResponse:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.admin_key}"}
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data, headers)
        return _DIRECT.open(request, timeout=timeout)

    def request(self, path: str, body: object = None) -> Any:
        text = b"".join(self.lines(path, body))
        return json.loads(text) if text.startswith((b"{", b"[")) else text.decode()

    def lines(self, path: str, body: object = None) -> Iterator[bytes]:
        """Yield the reply's lines as they arrive."""
        self.wait()
        try:
            with self._open(path, body, timeout=900) as reply:
                yield from reply
        except urllib.error.HTTPError as error:
            refusal = f"{error} {error.read(1000).decode(errors='replace')}"
            raise ChildProcessError(f"{path} failed, {refusal}:\n{self._cause()}") from error
        except (OSError, http.client.HTTPException) as error:
            raise ChildProcessError(f"{path} failed, {error}:\n{self._cause()}") from error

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

    def flush_cache(self) -> None:
        """Empty the prefix cache, as soon as the last batch has drained."""
        self.request("/flush_cache?timeout=60")

    def state(self) -> dict[str, Any]:
        """Return the scheduler's state. The plugin's part is under "nsa_plugin"."""
        return self.states()[0]

    def states(self) -> list[dict[str, Any]]:
        """Return one state for each group of data-parallel attention, from its first rank."""
        return self.request("/server_info")["internal_states"]
