"""What V4-Flash launches for one EAGLE round's metadata and rejected drafts, or for one decode.

GPU time covers the launches inside graphs and outside, and host time those outside. FlashMLA's
schedule belongs to stock's attention, and is left out.
"""

from dataclasses import replace
from functools import partial

import torch

from benchmarks.timing import gpu_us, host_us
from nsa_plugin.serving import runtime
from nsa_plugin.serving.families import family_of
from nsa_plugin.settings import Settings
from tests.support.standin_v4 import GraphRunner, base_runner, create_backends, v4_runner

RATIOS = (4, *[128] * 20)
"""Layers at ratio 4 share all of their metadata, so one stands for Flash's 21."""


def outside_graphs(calls, clear):
    for runner, batch in calls:
        runner.backend.init_forward_metadata_out_graph(batch)
    clear()


def whole_round(calls, clear):
    for runner, batch in calls:
        runner.backend.on_after_cuda_graph_warmup()  # or stock would take its last step for built
        runner.backend.init_forward_metadata_out_graph(batch)
        runner.backend.init_forward_metadata_in_graph(runner.static_batch(batch.batch_size))
    clear()


def measure(batch, steps, live=8192, context=2**20):
    pages = live // 256 + 1
    starts = torch.randperm((batch + 1) * pages, device="cuda").view(batch + 1, pages, 1) * 256
    table = torch.zeros(batch + 1, context + 264, dtype=torch.int32, device="cuda")
    table[:, : pages * 256] = (starts + torch.arange(256, device="cuda")).flatten(1)
    mapping = torch.arange((batch + 1) * pages * 256, device="cuda")
    lengths = torch.randint(live - 100, live + 100, (batch,), device="cuda")
    requests, accepted = torch.randperm(batch, device="cuda") + 1, torch.ones_like(lengths).int()
    row, on_host = {"batch": batch, "steps": steps, "live": live, "context": context}, []
    settings = replace(Settings.from_env(), fast=frozenset(["metadata"]))
    with base_runner(table, steps) as base:
        for name, selected in (("stock", False), ("plugin", True)):
            target, draft = v4_runner(base, RATIOS, mapping), v4_runner(base, (0,), mapping)
            family = family_of(target.model_config)
            runtime.current = runtime.Runtime(family, settings, None, selected)
            calls = []
            for mode, backend in create_backends(target, draft, steps, selected).items():
                runner = GraphRunner(backend, mode, [batch])
                slots = mapping[: batch * runner.new_slots]
                calls.append((runner, runner.load(batch, lengths, requests, slots)))
            active = {report.feature for report in runtime.current.reports() if report.active}
            assert ("fused replay metadata" in active) == selected
            clear = target.token_to_kv_pool.clear_unaccepted_c128_draft_states
            clear = partial(clear, requests, lengths, accepted, steps + 1) if steps else tuple
            row[f"{name}_gpu_us"] = gpu_us(partial(whole_round, calls, clear), calls=5)
            on_host.append(partial(outside_graphs, calls, clear))
        row["stock_host_us"], row["plugin_host_us"] = host_us(*on_host, repeats=15)
    return row


def run():
    return {
        "round": [measure(batch, 3) for batch in (1, 8, 64)],
        "decode": [measure(batch, 0) for batch in (1, 8, 64)],
        "context": [measure(1, 3, context=16_384), measure(1, 3, live=1_000_000)],
    }
