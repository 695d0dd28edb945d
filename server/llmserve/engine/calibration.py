"""A little text, run in float32 during conversion, to learn each input channel's usual size.

It only decides how weights and activations are rounded: in exact arithmetic it cancels out.
"""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from llmserve.engine.architecture import Architecture
from llmserve.engine.arrays import Floats

_PASSAGE_TOKENS = 256
# No channel counts as smaller than this share of the typical one: other text may use it more.
_SMALLEST_SHARE = 0.25
import os
X = os.environ.get("X", "").split(",")


@dataclass(frozen=True)
class Balance:
    """Inputs are rounded as (x - shift) * scale, and what they multiply is divided by scale."""

    shift: Floats
    scale: Floats


def balance(inputs: Floats, partner_rms: Floats) -> Balance:
    """Centre each channel, and share its size evenly between the two sides of the product.

    After a rotation, the rounding error grows with the product of the two sides' norms,
    and this makes that product the smallest.
    """
    shift = inputs.mean(axis=0) * ("nomean" not in X)
    spread = _floored(_rms(inputs - shift, axis=0))
    scale = np.sqrt(_floored(partner_rms) / spread)
    if "nosmooth" in X: scale[:] = 1
    return Balance(shift, scale / scale.mean())


def _floored(sizes: Floats) -> Floats:
    return np.hypot(sizes, np.float32(_SMALLEST_SHARE * np.median(sizes) + 1e-12))


def _rms(values: Floats, axis: int | tuple[int, ...]) -> Floats:
    rms: Floats = np.sqrt(np.square(values).mean(axis=axis))
    return rms


def normalise(x: Floats, eps: float) -> Floats:
    normalised: Floats = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + np.float32(eps))
    return normalised


class Calibration:
    def __init__(self, model_dir: Path, architecture: Architecture) -> None:
        self._architecture = architecture
        passages = _passages(model_dir, architecture.shape.vocab)
        self.tokens = [token for passage in passages for token in passage]
        positions = np.concatenate([np.arange(len(passage)) for passage in passages])
        self._turns = architecture.rope.turns(positions.tolist())[:, None]
        back = np.arange(len(positions))[:, None] - np.arange(len(positions))
        self._hidden = (back < 0) | (back > positions[:, None])
        # A text's first token has activations thousands of times the usual, unlike any other.
        self.typical = positions > (0 if "first" not in X else -1)

    def attend(
        self, layer: int, qkv: Floats, query_norm: Floats | None, key_norm: Floats | None
    ) -> tuple[Floats, Balance]:
        """Attention's output, and the balance of keys against queries, [KV head][head_dim]."""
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
        query_rms, key_rms = (_rms(x.reshape(pairs), axis=(0, 2)) for x in (queries, keys))
        scale = np.tile(np.sqrt(_floored(query_rms) / _floored(key_rms)), 2)
        if "nokey" in X: scale[:] = 1
        return out.reshape(len(qkv), -1), Balance(keys.mean(0) * ("keymean" in X), scale * signs(shape.head_dim))

    def _positioned(self, layer: int, heads: Floats, norm: Floats | None) -> Floats:
        if norm is not None:
            heads = normalise(heads, self._architecture.norm_eps) * norm
        if not self._architecture.layer_has_rope[layer]:
            return heads
        low, high = np.split(heads, 2, axis=2)
        cosines, sines = np.split(self._turns, 2, axis=2)
        return np.concatenate((low * cosines - high * sines, high * cosines + low * sines), axis=2)


def signs(count: int) -> Floats:
    """Fixed, random-looking signs. Without them a rotation gathers a common offset in one place."""
    return np.random.default_rng(count).choice(np.array([-1, 1], np.float32), count)


def _passages(model_dir: Path, vocab: int) -> list[list[int]]:
    texts = (files(__package__) / "calibration.txt").read_text("utf-8").split("\n=====\n")
    if (model_dir / "tokenizer.json").is_file():
        tokenizer = Tokenizer.from_str((model_dir / "tokenizer.json").read_text("utf-8-sig"))
        tokenizer.no_padding()
        passages = [tokenizer.encode(text).ids for text in texts]
    else:
        passages = [list(text.encode()) for text in texts]
    return [[token % vocab for token in passage[:_PASSAGE_TOKENS]] for passage in passages]
