"""A transformers causal language model, run on sequences that come and go."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.utils import logging

from llmserve_planner.errors import LlmserveError

# The name varies with the model and the version. A model with none recomputes its whole context.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass(eq=False)
class Context:
    """A sequence's tokens, and the model's memory of the first `computed` of them."""

    tokens: list[int]
    computed: int = 0
    cache: Any = None  # None while it is a row of the decode batch

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


def load_model(model_dir: str) -> Any:
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            model_dir,
            dtype=torch.bfloat16,
            use_safetensors=True,  # the other formats are pickles
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
        )
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise LlmserveError(
            f"the model in {model_dir} needs code of its own, which llmserve never runs. "
            "Upgrade transformers, which may know it by now, or choose another model."
        ) from error
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):  # transformers has filled them at random
        raise LlmserveError(
            f"the checkpoint in {model_dir} lacks {len(missing)} of the model's tensors, such as "
            f"{missing[0]}. Download the model again."
        )
    return model


class TorchModel:
    """Prefills run one at a time. Decodes run together, as rows of one left-padded cache.

    A model whose memory is not plain keys and values (a recurrent one, say) cannot be padded:
    `batches` is then false, and its sequences take turns.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), "")
        self.vocab_size: int = model.get_input_embeddings().num_embeddings
        self._rows: list[Context] = []
        self._row_cache: Any = None
        self.batches = False
        probe = Context([0])
        self.extend(probe, 1)
        self.batches = "position_ids" in self._arguments and _is_keys_and_values(probe.cache)

    def extend(self, context: Context, count: int, all_logits: bool = False) -> torch.Tensor:
        """Compute `count` more tokens of one sequence. Returns the last one's logits, or all."""
        start = context.computed if context.cache is not None else 0
        context.computed += count
        if self.batches and context.cache is None:
            context.cache = DynamicCache()  # full layers, even under a sliding window: they pad
        inputs = {self._cache_name: context.cache} if context.cache is not None else {}
        if not all_logits and "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = 1
        ids = torch.tensor([context.tokens[start : context.computed]])
        result = self._model(input_ids=ids, use_cache=True, **inputs)
        context.cache = result.get(self._cache_name)
        logits: torch.Tensor = result.logits[0, -count if all_logits else -1 :]
        return logits

    def decode(self, contexts: list[Context]) -> torch.Tensor:
        """Compute one more token of each sequence. Returns a row of logits for each."""
        if not self.batches:
            return torch.cat([self.extend(context, 1) for context in contexts])
        self._regroup(contexts)
        positions = torch.tensor([[context.computed] for context in contexts])
        width = int(positions.max())
        result = self._model(
            input_ids=torch.tensor([[context.tokens[context.computed]] for context in contexts]),
            position_ids=positions,
            attention_mask=(torch.arange(width + 1) >= width - positions).long(),
            use_cache=True,
            **{self._cache_name: self._row_cache},
        )
        for context in contexts:
            context.computed += 1
        logits: torch.Tensor = result.logits[:, -1]
        return logits

    def forget(self, context: Context) -> None:
        """Drop what has been computed for a sequence."""
        if context in self._rows:
            self._regroup([row for row in self._rows if row is not context])
        context.computed, context.cache = 0, None

    def _regroup(self, rows: list[Context]) -> None:
        """Make `rows` the decode batch. Each is in it already, or brings its own cache."""
        if rows == self._rows:
            return
        width = max((row.computed for row in rows), default=0)
        sources = [
            (self._row_cache, self._rows.index(row)) if row.cache is None else (row.cache, 0)
            for row in rows
        ]

        def gather(layer: int, part: str) -> torch.Tensor:
            padded = []
            for row, (cache, index) in zip(rows, sources, strict=True):
                states = getattr(cache.layers[layer], part)[index, :, -row.computed :]
                padded.append(torch.nn.functional.pad(states, (0, 0, width - row.computed, 0)))
            return torch.stack(padded)

        merged = DynamicCache()
        for layer in range(len(sources[0][0].layers) if rows else 0):
            merged.update(gather(layer, "keys"), gather(layer, "values"), layer)
            for cache, _ in sources:  # at once, so that only one layer is ever held twice
                cache.layers[layer].keys = cache.layers[layer].values = None
        for row in rows:
            row.cache = None
        self._rows, self._row_cache = list(rows), merged


def _is_keys_and_values(cache: Any) -> bool:
    layers: list[Any] = cache.layers if type(cache) is DynamicCache else []
    plain = (DynamicLayer, DynamicSlidingWindowLayer)
    return bool(layers) and all(type(layer) in plain and layer.is_initialized for layer in layers)
