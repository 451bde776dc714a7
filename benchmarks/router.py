"""Hy4's float32 router beside stock's: time, and error against float64.

"tf32" is stock's with `--enable-tf32-matmul`.
"""

from functools import partial

import torch

from benchmarks.accuracy import relative_error
from benchmarks.timing import cold_us
from nsa_plugin.serving.dsa.router import router_logits

EXPERTS, WIDTH, LAYERS = 256, 6144, 8
ROWS = (128, 256, 512, 1024, 2048, 8192)


def in_torch(precision, hidden, weights):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    logits = hidden.float() @ weights.T
    torch.set_float32_matmul_precision(before)
    return logits


def measure(rows):
    hidden = torch.randn(rows, WIDTH, device="cuda").bfloat16()
    layers = torch.randn(LAYERS, EXPERTS, WIDTH, device="cuda") * WIDTH**-0.5
    expected = hidden.double() @ layers[0].double().T
    products = {
        "stock": partial(in_torch, "highest"),
        "tf32": partial(in_torch, "high"),
        "plugin": router_logits,
    }
    row = {"rows": rows}
    for name, product in products.items():
        row[f"{name}_us"] = cold_us([partial(product, hidden, weights) for weights in layers])
        error = relative_error(product(hidden, layers[0]), expected)
        row[f"{name}_error"] = float(f"{error:.2g}")
    return row


def run():
    return list(map(measure, ROWS))
