"""Attend to the 16 pages whose mean key best matches the query. Needs a GPU and FlashInfer."""

import torch

from nsa_plugin import SparsePagedDecode

batch, kv_heads, group, head_dim, pages, page_size, top = 2, 8, 4, 128, 256, 64, 16
with torch.device("cuda"):
    query = torch.randn(batch, kv_heads * group, head_dim).bfloat16()
    keys, values = torch.randn(2, batch * pages, page_size, kv_heads, head_dim).bfloat16()
    page_table = torch.randperm(batch * pages, dtype=torch.int32).view(batch, pages)
    seq_lens = torch.full([batch], pages * page_size)
    offsets = torch.arange(batch + 1) * top

# Any selection will do. This one is [kv_heads, batch * top].
grouped = query.view(batch, kv_heads, group, head_dim)
scores = torch.einsum("bhgd,bphd->hbp", grouped, keys.mean(1)[page_table])
indices = scores.topk(top).indices.flatten(1)

decode = SparsePagedDecode(batch, kv_heads * group, kv_heads, head_dim, pages, page_size)
out = decode(query, keys, values, page_table, seq_lens, indices, offsets)

# The same for request 0 and KV head 0, in plain torch.
chosen = page_table[0, indices[0, :top]]
logits = grouped[0, 0].float() @ keys[chosen, :, 0].flatten(0, 1).float().T / head_dim**0.5
expected = logits.softmax(-1) @ values[chosen, :, 0].flatten(0, 1).float()
print(f"Relative error: {(out[0, :group] - expected).norm() / expected.norm():.1e}")
