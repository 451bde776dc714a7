"""transformers' MiniMax-M3 and Qwen, in float32, from a tiny checkpoint's own files."""

import copy
import json
from types import MethodType

import torch
import transformers

FP4_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
NOT_IN_A_CHECKPOINT = (
    "vision_tower",
    "multi_modal_projector",
    "visual",
    "ple_embedding.ngram_heads",
    "layer_multipliers",
)
"""The vision encoders never run, and the constants of Qwen's hashes follow from the config."""


def exact_model(checkpoint):
    fields = json.loads((checkpoint / "config.json").read_text())
    kind = fields.pop("model_type")
    if kind == "minimax_m3_vl":
        return _loaded(transformers.MiniMaxM3SparseForConditionalGeneration, checkpoint, fields)
    model = _loaded(transformers.Qwen4ExpForConditionalGeneration, checkpoint, fields)
    transformers.AttentionInterface.register("on_fp4", _attend_on_fp4)
    for attention in sparse_attentions(model):
        attention.indexer.forward = MethodType(_select_for_all_rows, attention.indexer)
        if kind != "qwen4_exp":  # transformers has no Qwen4, which differs in this alone
            attention.config = copy.copy(attention.config)
            attention.config._attn_implementation = "on_fp4"
    return model


def sparse_attentions(model):
    return [module for module in model.modules() if getattr(module, "indexer", None)]


def _loaded(model_class, checkpoint, fields):
    model, loading = model_class.from_pretrained(
        checkpoint,
        config=model_class.config_class(**fields),
        dtype=torch.float32,
        output_loading_info=True,
    )
    missing = loading["missing_keys"]
    assert [key for key in missing if not any(part in key for part in NOT_IN_A_CHECKPOINT)] == []
    assert [key for key in loading["unexpected_keys"] if not key.startswith("mtp.")] == []
    return model


def _select_for_all_rows(indexer, hidden, rotation, mask, cache):
    """transformers selects row by row, which takes minutes here. A test compares the two."""
    from transformers.models.qwen4_exp.modeling_qwen4_exp import apply_rotary_pos_emb as rotate

    (cos, sin), size, rows = rotation, indexer.compress_ratio, hidden.shape[1]
    whole, heads = rows // size * size, indexer.index_qk_proj(hidden).unflatten(2, (-1, 128))
    queries = rotate(indexer.q_layernorm(heads[:, :, :-1]), None, cos, sin, 2)[0]
    keys = indexer.k_layernorm(heads[:, :whole, -1:].unflatten(1, (-1, size)).mean(2))
    keys = rotate(keys, None, cos[:, :whole:size], sin[:, :whole:size], 2)[0, :, 0]
    scores = (queries @ keys.T).relu().sum(1)

    places = torch.arange(rows, device=hidden.device)
    first_of_tail = (places[:, None] + 1) // size * size
    scores.masked_fill_(places[:whole:size] >= first_of_tail, -1)
    best = scores.topk(min(indexer.block_topk, len(keys))).indices
    chosen = scores.new_zeros(rows, len(keys) + 1, dtype=torch.bool).scatter_(1, best, True)
    return mask & (chosen[:, places // size] | (places >= first_of_tail))


def _attend_on_fp4(module, queries, keys, values, *args, **kwargs):
    attend = transformers.AttentionInterface()["sdpa"]
    return attend(module, queries, _on_fp4(keys), _on_fp4(values), *args, **kwargs)


def _on_fp4(tensor):
    """Every 16 channels share a scale in FP8, which puts the largest of them at about 6."""
    groups, sizes = tensor.unflatten(-1, (-1, 16)), tensor.new_tensor(FP4_SIZES)
    scales = (groups.abs().amax(-1, keepdim=True) / 6).clamp(2**-9, 448)
    scales = scales.to(torch.float8_e4m3fn).to(tensor.dtype)
    nearest = torch.bucketize((groups.abs() / scales).contiguous(), (sizes[:-1] + sizes[1:]) / 2)
    return (sizes[nearest] * groups.sign() * scales).flatten(-2)
