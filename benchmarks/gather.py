"""Page gathering beside vectorised torch, and sparse decode beside FlashInfer over all pages."""

import flashinfer
import torch

from benchmarks.timing import gpu_us
from nsa_plugin import SparsePagedDecode, gather_kv_pages


def selection(batch, heads, pages, chosen, planes=()):
    with torch.device("cuda"):
        shape = torch.Size([batch, *planes, pages])
        table = torch.randperm(shape.numel(), dtype=torch.int32).view(shape)
        indices = torch.rand(heads, batch, pages).topk(chosen).indices.flatten(1).int()
        return table, torch.full([batch], pages * 64), indices, torch.arange(batch + 1) * chosen


def torch_gather(table, seq_lens, indices, pages, lens):
    """Sort, drop repeats and scatter. It is given equal counts for each request."""
    heads, batch, planes, width = pages.shape
    chosen = indices.view(heads, batch, -1).long()
    chosen = (
        chosen.masked_fill((chosen < 0) | (chosen * 64 >= seq_lens[:, None]), width).sort().values
    )
    first = (chosen < width) & (chosen.diff(prepend=chosen[..., :1] - 1) != 0)
    place = torch.where(first, first.cumsum(-1) - 1, width - 1)[:, :, None]
    source = chosen.clamp(max=width - 1)[:, :, None].expand(-1, -1, planes, -1)
    pages.scatter_(3, place.expand_as(source), table.expand_as(pages).gather(3, source))
    lens.copy_(((seq_lens[:, None] - chosen * 64).clamp(max=64) * first).sum(-1))


def gathering(pages, chosen, batch=64, heads=8):
    table, seq_lens, indices, offsets = selection(batch, heads, pages, chosen, planes=[2])
    ours = gather_kv_pages(table, seq_lens, indices, offsets)
    theirs = [torch.zeros_like(tensor) for tensor in ours]
    row = {"batch": batch, "heads": heads, "pages": pages, "chosen": chosen}
    row["torch_us"] = gpu_us(lambda: torch_gather(table, seq_lens, indices, *theirs))
    row["plugin_us"] = gpu_us(lambda: gather_kv_pages(table, seq_lens, indices, offsets, out=ours))
    assert all(map(torch.equal, ours, theirs))
    return row


def decoding(batch, tokens, heads=8, group=4):
    pages = tokens // 64
    inputs = selection(batch, heads, pages, pages // 16)
    caches = torch.randn(2, batch * pages, heads, 64, 128, dtype=torch.bfloat16, device="cuda")
    query = torch.randn(batch, heads * group, 128, dtype=torch.bfloat16, device="cuda")
    out, row = torch.empty_like(query), {"batch": batch, "tokens": tokens}
    for name, tensor_cores in (("dense_cuda_cores_us", False), ("dense_tensor_cores_us", True)):
        workspace = torch.zeros(2**27, dtype=torch.uint8, device="cuda")
        dense = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "HND", use_tensor_cores=tensor_cores
        )
        indptr = torch.arange(batch + 1, dtype=torch.int32) * pages
        last = torch.full([batch], 64, dtype=torch.int32)
        shape = (heads * group, heads, 128, 64)
        dense.plan(indptr, inputs[0].flatten(), last, *shape, q_data_type=torch.bfloat16)
        row[name] = gpu_us(lambda dense=dense: dense.run(query, tuple(caches), out=out), calls=5)
    sparse = SparsePagedDecode(batch, heads * group, heads, 128, pages, kv_layout="HND")
    row["plugin_us"] = gpu_us(lambda: sparse(query, *caches, *inputs, out=out))
    return row


def run():
    return {
        "gathering": [gathering(2560, 64), gathering(16_384, 64), gathering(16_384, 1024)]
        + [gathering(163_841, chosen, 1, 1) for chosen in (2048, 16_384, 163_840)],
        "decoding": [decoding(8, 65_536), decoding(1, 1_048_576), decoding(64, 8192)],
    }
