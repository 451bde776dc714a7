"""The probe's fault "window": while that word is switched on, V4's graphs get one wrong slot.

The graphs build their own metadata, so the fault is captured with them, and reads a flag.
"""

import torch


def plant(around, switches):
    with torch.inference_mode(False):
        is_on = torch.zeros((), dtype=torch.int32, device="cuda")

    def build(original, out, batch):
        original(out, batch)
        out.window_slots[0, 1].bitwise_xor_(is_on)

    def replay(original, graph):
        is_on.fill_("window" in switches())
        original(graph)

    around("nsa_plugin.serving.v4.metadata.graph.build_window_metadata", build)
    around("torch.cuda.CUDAGraph.replay", replay)
