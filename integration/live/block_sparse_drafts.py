"""Draft models for MiniMax, whose drafts are checkpoints of their own. Each gives its flags."""

import json

import torch
from safetensors.torch import save_file

from nsa_plugin.local_server.published_block_sparse import nested_for_text
from nsa_plugin.local_server.server import eagle
from nsa_plugin.local_server.tiny_architectures import HIDDEN, VOCABULARY
from nsa_plugin.local_server.tiny_block_sparse import tensor_shapes
from nsa_plugin.local_server.tiny_model import read_config
from nsa_plugin.local_server.tiny_shapes import under, weights

EAGLE3 = eagle(3).replace("EAGLE", "EAGLE3")
DSPARK = "--speculative-algorithm DSPARK"
_MARKOV_RANK = 64
_EAGLE3_CONFIG = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "draft_vocab_size": VOCABULARY,
    "max_position_embeddings": 2**20,
    "num_hidden_layers": 1,
    "hidden_size": HIDDEN,
    "intermediate_size": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]},
}


def _written(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return f"--speculative-draft-model-path {folder} --speculative-draft-attention-backend triton"


def eagle3_draft(folder):
    return f"{_written(folder, _EAGLE3_CONFIG)} --speculative-draft-load-format dummy"


def dspark_draft(folder, target):
    """It is one dense layer of the target's kind, and drafts 5 tokens. `target` is a checkpoint.

    Its weights are not SGLang's dummy ones, with which it would repeat one token.
    """
    config = read_config(target)
    layers = config["num_hidden_layers"]
    draft = config | {
        "architectures": ["DSparkMiniMaxDraftModel"],
        "dflash_config": {
            "num_hidden_layers": 1,
            "num_target_layers": layers,
            "target_layer_ids": list(range(layers)),
        },
        "dspark_use_dense_ffn": True,
        "dspark_ffn_hidden_size": config["dense_intermediate_size"],
        "dspark_block_size": 5,
        "dspark_markov_rank": _MARKOV_RANK,
        "dspark_noise_token_id": VOCABULARY - 1,
    }
    flags, random = _written(folder, nested_for_text(draft)), torch.Generator().manual_seed(0)
    tensors = {
        name: (torch.randn(shape, generator=random) * shape[-1] ** -0.5).bfloat16()
        for name, shape in under("language_model.model.dspark", _dspark_shapes(config)).items()
    }
    tensors["language_model.model.dspark.markov_head.markov_w1.weight"] *= 4 * _MARKOV_RANK**0.5
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return flags


def _dspark_shapes(config):
    first = "language_model.model.layers.0."
    layer = {
        name.removeprefix(first): shape
        for name, shape in tensor_shapes(config).items()
        if name.startswith(first) and "index_" not in name
    }
    markov = weights(markov_w1=(VOCABULARY, _MARKOV_RANK), markov_w2=(VOCABULARY, _MARKOV_RANK))
    features = config["num_hidden_layers"] * HIDDEN
    own = weights(fc=(HIDDEN, features), hidden_norm=(HIDDEN,), final_norm=(HIDDEN,))
    return own | under("layers.0.decoder_layer", layer) | under("markov_head", markov)
