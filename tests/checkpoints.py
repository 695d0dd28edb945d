"""Random Llama checkpoints, written without torch so that tests start quickly."""

import json

import numpy as np
from safetensors.numpy import save_file

TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 49152,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_random_llama(folder, seed=0, **overrides):
    config = TINY | overrides
    rng = np.random.default_rng(seed)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    q_width = config["num_attention_heads"] * head_dim
    kv_width = config["num_key_value_heads"] * head_dim

    def matrix(rows, columns):
        return rng.standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)

    def norm():
        return rng.uniform(0.5, 1.5, hidden).astype(np.float32)

    tensors = {"model.embed_tokens": 2 * matrix(config["vocab_size"], hidden), "model.norm": norm()}
    if not config["tie_word_embeddings"]:
        tensors["lm_head"] = 2 * matrix(config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(q_width, hidden),
            "self_attn.k_proj": matrix(kv_width, hidden),
            "self_attn.v_proj": matrix(kv_width, hidden),
            "self_attn.o_proj": matrix(hidden, q_width),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(inner, hidden),
            "mlp.up_proj": matrix(inner, hidden),
            "mlp.down_proj": matrix(hidden, inner),
        }
        tensors |= {f"model.layers.{index}.{name}": value for name, value in layer.items()}
    folder.mkdir(exist_ok=True)
    save_file(
        {f"{name}.weight": value for name, value in tensors.items()},
        folder / "model.safetensors",
        metadata={"format": "pt"},
    )
    (folder / "config.json").write_text(json.dumps(config))
    return folder
