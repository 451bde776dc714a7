"""Tokens a second from real servers on the tiny model, with EAGLE. They take turns."""

import contextlib
import random
import statistics
import tempfile
import time
from pathlib import Path

from integration.traffic import accepting
from nsa_plugin.testing.server import FP8, Server, eagle
from nsa_plugin.testing.tiny_model import write_tiny_model

FLAGS = f"{FP8} {eagle(3)} --max-total-tokens 262144 --max-running-requests 64"
FLAGS += " --cuda-graph-bs-decode 1 8 64"
SERVERS = {
    "stock": ("dsa", "0"),
    "plugin": ("nsa_plugin", "0"),
    "verify_100": ("nsa_plugin", "100"),
    "verify_1": ("nsa_plugin", "1"),
}
PROMPT, NEW_TOKENS, RUNS = 3000, 256, 5


@contextlib.contextmanager
def started():
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        model = write_tiny_model(Path(scratch, "model"))
        servers = {}
        for name, (backend, verify) in SERVERS.items():
            # One token a round on every server, whatever the random draft would have guessed.
            env = {"NSA_PLUGIN_VERIFY": verify} | accepting(1)
            flags = f"--attention-backend {backend} {FLAGS}"
            servers[name] = stack.enter_context(
                Server(model, Path(scratch, f"{name}.log"), flags, env)
            )
        yield servers


def measure(servers, batch):
    dice = random.Random(batch)
    prompts = [[dice.randrange(2, 4096) for _ in range(PROMPT)] for _ in range(batch)]
    rates = {name: [] for name in servers}
    for server in servers.values():
        server.generate(prompts, [16] * batch)  # fills the prefix cache
    for _ in range(RUNS):
        for name, server in servers.items():
            start = time.perf_counter()
            server.generate(prompts, [NEW_TOKENS] * batch)
            rates[name].append(round(batch * NEW_TOKENS / (time.perf_counter() - start)))
    summary = {
        n: {"median": statistics.median(r), "min": min(r), "max": max(r)} for n, r in rates.items()
    }
    return {"batch": batch} | summary


def run():
    with started() as servers:
        for server in servers.values():
            server.wait()
        return [measure(servers, batch) for batch in (1, 8, 64)]
