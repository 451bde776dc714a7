"""The metadata calls of one EAGLE round, or of one plain decode, schedules included."""

from dataclasses import replace
from functools import partial

import torch

from benchmarks.timing import gpu_us, host_us
from nsa_plugin.check.standin import model_runner
from nsa_plugin.serving import runtime
from nsa_plugin.serving.families import family_of
from nsa_plugin.serving.stock.batches import graph_batch
from nsa_plugin.serving.stock.drafts import steps_of
from nsa_plugin.settings import Settings
from tests.support.standin_dsa import capture, create_backends

LIVE = 3000


def one_round(calls):
    for backend, batch in calls:
        backend.init_forward_metadata_out_graph(batch)


def measure(batch, steps, fp8, context=163_840, share=True):
    width = context + 72  # SGLang's headroom past the context limit
    pages = torch.randperm((batch + 1) * 49, device="cuda").view(batch + 1, 49, 1)
    pool = torch.zeros(batch + 1, width, dtype=torch.int32, device="cuda")
    pool[:, : 49 * 64] = (pages * 64 + torch.arange(64, device="cuda")).flatten(1)
    lengths = torch.randint(LIVE - 100, LIVE + 100, (batch,), device="cuda")
    requests = torch.randperm(batch, device="cuda") + 1
    settings = replace(Settings.from_env(), share_steps=share, fast=frozenset())
    row = {"batch": batch, "steps": steps, "kv": "fp8" if fp8 else "bf16", "context": context}
    row["shared"] = share
    rounds = []
    with model_runner(pool, steps and steps + 1, fp8=fp8) as runner:
        for name in ("stock", "plugin"):
            is_ours = name == "plugin"
            # A runtime is selected or not for as long as it lives.
            family = family_of(runner.model_config)
            runtime.current = runtime.Runtime(family, settings, None, is_ours)
            backends = create_backends(runner, steps, selected=is_ours)
            for backend in backends.values():
                assert type(backend).__module__.startswith("nsa_plugin") == is_ours
            capture(runner, backends, [batch])
            calls = [(b, graph_batch(mode, lengths, requests)) for mode, b in backends.items()]
            rounds.append(partial(one_round, calls))
            each = [step for backend in backends.values() for step in steps_of(backend)]
            tables = [step.decode_cuda_graph_metadata["page_table"] for step in each]
            row[f"{name}_table_mib"] = round(sum(t.nbytes for t in tables if t is not None) / 2**20)
            row[f"{name}_gpu_us"] = gpu_us(rounds[-1])
        row["stock_host_us"], row["plugin_host_us"] = host_us(*rounds, repeats=31)
    return row


def run():
    return {
        "round": [measure(b, *kind) for kind in ((3, True), (5, False)) for b in (1, 8, 64)],
        "decode": [measure(2**n, 0, fp8) for fp8 in (False, True) for n in range(9)],
        "context": [measure(b, 3, True, limit) for b in (1, 64) for limit in (16_384, 1_048_576)],
        "steps": [measure(64, steps, False) for steps in (2, 3, 5, 7)],
        "unshared": [measure(64, steps, False, share=False) for steps in (3, 4, 7)],
    }
