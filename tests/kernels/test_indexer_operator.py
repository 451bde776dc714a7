"""The indexer's front under `torch.compile`."""

import torch

from nsa_plugin.kernels.registry import OPS
from nsa_plugin.kernels.select.indexer import index_queries


def test_index_queries_conforms_when_compiled_into_one_graph(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: index_queries(*x), fullgraph=True, backend="aot_eager")
    for case in OPS["index_queries"].cases():
        case.run(compiled, device)
