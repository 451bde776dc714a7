"""Log-probabilities of given tokens: from transformers' model in float32, and from a server."""

import inspect

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from nsa_plugin.local_server.tiny_architectures import EXPERT_WIDTH, EXPERTS
from nsa_plugin.local_server.tiny_model import read_weights

V4_NAMES = {
    "hc_head_": "hc_head.hc_",
    "hc_attn_": "attn_hc.",
    "hc_ffn_": "ffn_hc.",
    "topk.tid2eid": "gate.tid2eid",
    "attn_sink": "sinks",
    ".ape": ".position_bias",
    "compressor.norm": "compressor.kv_norm",
    "indexer.compressor": "indexer",
    "indexer.weights_proj": "indexer.scorer.weights_proj",
    "indexer": "compressor.indexer",
    "q_norm": "q_a_norm",
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "wgate": "gate_proj",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
}
"""Applied in order, these turn SGLang's names for V4's weights into those of transformers."""


def exact_logprobs(checkpoint, sequences, device):
    """Return, for each sequence, the log-probability of every token but its first."""
    return [own for own, _ in exact_and_best_logprobs(checkpoint, sequences, device)]


def exact_and_best_logprobs(checkpoint, sequences, device):
    """Pair each result of `exact_logprobs` with that of the likeliest token at each place."""
    return own_and_best_logprobs(exact_model(checkpoint).to(device), sequences)


@torch.no_grad()
def own_and_best_logprobs(model, sequences):
    device, results = model.device, []
    for sequence in sequences:
        tokens = torch.tensor(sequence, device=device)
        logprobs = model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(1)
        results.append((logprobs.gather(1, tokens[1:, None])[:, 0].cpu(), logprobs.amax(1).cpu()))
        torch.cuda.empty_cache()  # the servers share this GPU
    return results


@torch.no_grad()
def exact_model(checkpoint):
    """Quantised weights keep their values, but no activation is rounded."""
    config = AutoConfig.from_pretrained(checkpoint)
    config.num_experts = config.n_routed_experts
    vars(config).pop("quantization_config", None)
    weights = read_weights(checkpoint)
    if config.model_type == "deepseek_v4":
        config.intermediate_size = EXPERT_WIDTH  # here the two widths are one field
        weights = _as_in_transformers_v4(weights)
    model, loading = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    assert not loading["missing_keys"]
    if getattr(config, "indexer_rope_interleave", False):
        for layer in model.model.layers:
            _pair_neighbours(layer.self_attn.indexer)
    return model


def _as_in_transformers_v4(weights):
    renamed = {}
    for name, tensor in weights.items():
        for ours, theirs in V4_NAMES.items():
            name = name.replace(ours, theirs)
        renamed[name] = tensor
    for first in [name for name in renamed if name.endswith("experts.0.up_proj.weight")]:
        experts = first.removesuffix(".0.up_proj.weight")
        gate, up, down = (
            torch.stack([renamed.pop(f"{experts}.{i}.{part}_proj.weight") for i in range(EXPERTS)])
            for part in ("gate", "up", "down")
        )
        renamed[f"{experts}.gate_up_proj"] = torch.cat([gate, up], 1)
        renamed[f"{experts}.down_proj"] = down
    return renamed


def _pair_neighbours(indexer):
    """GLM's indexer rotates neighbouring channels, but transformers 5.12 pairs i with i + 32.

    Reordering the channels of queries and keys alike gives GLM's scores.
    """
    if indexer is None or "emb_interleave(" in inspect.getsource(type(indexer)):
        return
    order = [*range(0, 64, 2), *range(1, 64, 2), *range(64, 128)]
    for weight in (indexer.wq_b.weight, indexer.wk.weight, *indexer.k_norm.parameters()):
        heads = weight.unflatten(0, (-1, 128))
        heads.copy_(heads[:, order])


def served_logprobs(server, prompts, new_tokens):
    """Return each request's whole sequence, and the log-probabilities of its prompt and reply."""
    server.flush_cache()
    counts = [new_tokens] * len(prompts)
    replies = server.generate(prompts, counts, return_logprob=True, logprob_start_len=0)
    sequences, logprobs = [], []
    for prompt, reply in zip(prompts, replies, strict=True):
        facts = reply["meta_info"]
        entries = facts["input_token_logprobs"][1:] + facts["output_token_logprobs"]
        sequences.append([prompt[0], *(entry[1] for entry in entries)])
        logprobs.append(torch.tensor([entry[0] for entry in entries]))
    return sequences, logprobs
