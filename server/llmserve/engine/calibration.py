"""A little text, run in float32 during conversion, to learn each input channel's usual size.

It only decides how weights and activations are rounded: in exact arithmetic it cancels out.
There are several passages, and some lone tokens, because a text's first token matters most.
Its activations are thousands of times the usual, and all later tokens attend to it.
"""

import json
from importlib.resources import files
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from llmserve.engine.architecture import Architecture
from llmserve.engine.arrays import Floats
from llmserve.engine.packing import balancing_scale
from llmserve_planner.errors import LlmserveError

_PASSAGE_TOKENS = 256
_LONE_TOKENS = 8


def normalise(x: Floats, eps: float) -> Floats:
    normalised: Floats = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + np.float32(eps))
    return normalised


class Calibration:
    def __init__(self, model_dir: Path, architecture: Architecture) -> None:
        self._architecture = architecture
        passages = _passages(model_dir, architecture.shape.vocab)
        if architecture.bos_token is not None and passages[1][0] != architecture.bos_token:
            passages[1].insert(0, architecture.bos_token)  # as a chat template would
        passages += [[token] for token in passages[0][5::20][:_LONE_TOKENS]]
        self.tokens = [token for passage in passages for token in passage]
        positions = np.concatenate([np.arange(len(passage)) for passage in passages])
        self._turns = architecture.rope.turns(positions.tolist())[:, None]
        back = np.arange(len(positions))[:, None] - np.arange(len(positions))
        self._hidden = (back < 0) | (back > positions[:, None])

    def attend(
        self, layer: int, qkv: Floats, query_norm: Floats | None, key_norm: Floats | None
    ) -> tuple[Floats, Floats]:
        """Attention's output, and each KV head's scale to balance its keys against queries."""
        shape = self._architecture.shape
        heads = qkv.reshape(len(qkv), -1, shape.head_dim)
        queries, keys, values = np.split(heads, [shape.heads, shape.heads + shape.kv_heads], axis=1)
        queries = self._positioned(layer, queries, query_norm)
        keys = self._positioned(layer, keys, key_norm)

        out = np.empty_like(queries)
        group = shape.heads // shape.kv_heads
        for head in range(shape.heads):
            scores = queries[:, head] @ keys[:, head // group].T / shape.head_dim**0.5
            scores[self._hidden] = -np.inf
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            weights[weights < 1e-20] = 0  # subnormal numbers would slow the product a hundredfold
            out[:, head] = weights @ values[:, head // group] / weights.sum(axis=1, keepdims=True)

        # Later positions turn each pair of channels through every angle, so a pair shares a size.
        pairs = (len(qkv), shape.kv_heads, -1, shape.head_dim // 2)
        sizes = (np.sqrt(np.square(x.reshape(pairs)).mean(axis=(0, 2))) for x in (keys, queries))
        return out.reshape(len(qkv), -1), balancing_scale(*(np.tile(size, 2) for size in sizes))

    def _positioned(self, layer: int, heads: Floats, norm: Floats | None) -> Floats:
        if norm is not None:
            heads = normalise(heads, self._architecture.norm_eps) * norm
        if not self._architecture.layer_has_rope[layer]:
            return heads
        low, high = np.split(heads, 2, axis=2)
        cosines, sines = np.split(self._turns, 2, axis=2)
        return np.concatenate((low * cosines - high * sines, high * cosines + low * sines), axis=2)


def _passages(model_dir: Path, vocab: int) -> list[list[int]]:
    texts = (files(__package__) / "calibration.txt").read_text("utf-8").split("\n=====\n")
    if (model_dir / "tokenizer.json").is_file():
        tokenizer = _read_tokenizer(model_dir / "tokenizer.json")
        passages = [tokenizer.encode(text).ids for text in texts]
    else:
        passages = [list(text.encode()) for text in texts]
    return [[token % vocab for token in passage[:_PASSAGE_TOKENS]] for passage in passages]


def _read_tokenizer(path: Path) -> Tokenizer:
    raw = path.read_bytes()
    try:
        tokenizer = Tokenizer.from_str(raw.decode(json.detect_encoding(raw)))
    except Exception as error:  # the library raises nothing narrower
        raise LlmserveError(f"{path} is damaged ({error}). Download the model again.") from None
    tokenizer.no_padding()
    return tokenizer
