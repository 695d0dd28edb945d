"""What the config says about a decoder, beyond its dimensions."""

from collections.abc import Mapping
from typing import Any

from llmserve.engine.rope import Rope
from llmserve_planner.model_shape import ModelShape


class Architecture:
    """Biases and per-head norms are not here: a checkpoint shows them by having the tensors."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.shape = ModelShape.from_config(config)
        self.norm_eps = float(config.get("rms_norm_eps", 1e-6))
        bos_token = config.get("bos_token_id")
        self.bos_token: int | None = bos_token if bos_token in range(self.shape.vocab) else None
        self.rope = Rope(config, self.shape)
        self.layer_has_rope = [True] * self.shape.layers
        if self.shape.model_type == "smollm3":
            interval = config.get("no_rope_layer_interval", 4)
            by_interval = [(layer + 1) % interval for layer in range(self.shape.layers)]
            # Despite its name, the list has a 1 where a layer does use RoPE.
            self.layer_has_rope = [bool(use) for use in config.get("no_rope_layers") or by_interval]
