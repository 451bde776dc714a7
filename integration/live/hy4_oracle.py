"""transformers' Hy4 in float32, from a tiny checkpoint's own files."""

import json

import torch
import transformers

ROTARY = 64


@torch.no_grad()
def exact_model(checkpoint):
    model_class = transformers.HYV4ForCausalLM
    fields = json.loads((checkpoint / "config.json").read_text())
    del fields["model_type"]
    model, loading = model_class.from_pretrained(
        checkpoint,
        config=model_class.config_class(**fields),
        dtype=torch.float32,
        output_loading_info=True,
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    for layer in model.model.layers:
        _pair_neighbours(layer.self_attn)
    return model


def _pair_neighbours(attention):
    """SGLang rotates neighbouring channels of Hy4, but transformers 5.19 pairs i with i + 32.

    Reordering each head's last 64 channels, in queries and keys alike, gives SGLang's scores.
    """
    order = [*range(-ROTARY, 0, 2), *range(1 - ROTARY, 0, 2)]
    weights = [
        attention.q_b_proj.weight.unflatten(0, (attention.num_heads, -1)),
        attention.kv_a_proj_with_mqa.weight[None],
    ]
    if indexer := attention.indexer:
        own = (indexer.wq_b.weight, indexer.wk.weight, *indexer.k_norm.parameters())
        weights += [weight.unflatten(0, (-1, indexer.head_dim)) for weight in own]
    for heads in weights:
        heads[:, -ROTARY:] = heads[:, order]
