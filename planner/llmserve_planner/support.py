"""Which models each back end can run, judged from the config."""

from collections.abc import Mapping
from typing import Any

from llmserve_planner.errors import LlmserveError
from llmserve_planner.model_shape import ModelShape
from llmserve_planner.plan import BackendName, KvFormat, WeightFormat

_NATIVE_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
_NATIVE_ROPE = ("default", "linear", "llama3", "yarn")


def check_support(
    config: Mapping[str, Any], backend: BackendName, weights: WeightFormat, kv_cache: KvFormat
) -> None:
    if backend == "torch":
        if (weights, kv_cache) != ("bf16", "int16"):
            raise LlmserveError(
                "The torch back end keeps weights and KV in 16 bits. Use bf16 weights and an "
                "int16 KV cache, which are its defaults, or the native back end."
            )
    elif config.get("quantization_config"):
        raise LlmserveError(
            "This model is already quantised, and the native back end quantises for itself. "
            "Use the original model, with --weights int8 or int4."
        )
    elif obstacle := _native_obstacle(config):
        remedy = "Use --backend torch, which runs the causal language models of transformers."
        if config.get("auto_map"):
            remedy += " It never runs code from the model's repository, which this one may need."
        raise LlmserveError(f"The native back end cannot run this model: {obstacle}. {remedy}")


def _native_obstacle(config: Mapping[str, Any]) -> str | None:
    model_type = config.get("model_type")
    if config.get("num_experts_per_tok"):
        return "it is a mixture of experts"
    if model_type not in _NATIVE_TYPES:
        return f"its model_type is {model_type!r}, not one of {', '.join(_NATIVE_TYPES)}"
    shape = ModelShape.from_config(config)
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    scaling = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else rope
    if scaling not in _NATIVE_ROPE:
        return f"its rope scaling is {scaling!r}, not one of {', '.join(_NATIVE_ROPE)}"
    if config.get("hidden_act", "silu") != "silu":
        return f"its activation is {config['hidden_act']!r}, not silu"
    if shape.head_dim % 2 or not 0 < shape.head_dim <= 256:
        return f"its head_dim is {shape.head_dim}, not an even number up to 256"
    window = config.get("sliding_window")
    slides = config.get("use_sliding_window", model_type == "mistral")
    if slides and isinstance(window, int) and window < shape.max_positions:
        return f"it attends through a sliding window of {window} tokens"
    return None
