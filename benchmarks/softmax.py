"""Softmax over DeepSeek's vocabulary, in float32, beside torch and FlashInfer."""

import flashinfer
import torch

import nsa_plugin
from benchmarks.timing import gpu_us, host_us, share_of_copy

WIDTH = 129_280


def measure(rows):
    x = torch.randn(rows, WIDTH, device="cuda") * 3
    calls = {
        "torch": lambda: torch.softmax(x, -1),
        "flashinfer": lambda: flashinfer.sampling.softmax(x),
        "plugin": lambda: nsa_plugin.softmax(x),
        "torch_both": lambda: (torch.softmax(x, -1), torch.log_softmax(x, -1)),
        "plugin_both": lambda: nsa_plugin.softmax_and_logsoftmax(x),
    }
    row = {"rows": rows}
    row |= {f"{name}_us": gpu_us(call, 20 if rows < 100 else 2) for name, call in calls.items()}
    row["plugin_share"] = share_of_copy(2 * x.nbytes, row["plugin_us"])
    if rows == 1:
        names = ("torch", "flashinfer", "plugin")
        for name, time in zip(names, host_us(*map(calls.get, names)), strict=True):
            row[f"{name}_host_us"] = time
    return row


def run():
    return [measure(rows) for rows in (1, 8, 64, 512, 4096)]
