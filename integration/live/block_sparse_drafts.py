"""Draft models for MiniMax, whose drafts are checkpoints of their own. Each gives its flags."""

import json

from nsa_plugin.local_server.server import eagle
from nsa_plugin.local_server.tiny_architectures import HIDDEN, VOCABULARY

EAGLE3 = eagle(3).replace("EAGLE", "EAGLE3")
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
