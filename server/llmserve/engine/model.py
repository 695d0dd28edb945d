"""The decoder's forward pass: five kernel calls a layer."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llmserve._kernels import Attention, Batch, Matrix, Rows, Team, kv_record_bytes
from llmserve.engine.architecture import Architecture
from llmserve.engine.arrays import Bytes, Floats, from_bfloat16
from llmserve.engine.packing import rotation_block
from llmserve.engine.weight_file import WeightFile
from llmserve.engine.calibration import X


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes."""

    tokens: Sequence[int]
    position: int  # of the first
    blocks: Sequence[int]
    predictions: int  # logits are wanted after so many of the last tokens


@dataclass(frozen=True)
class _Layer:
    qkv: Matrix
    attention: Attention
    out: Matrix
    gate_up: Matrix
    down: Matrix


class _Buffer:
    def __init__(self, rows: int, width: int) -> None:
        self.array: Floats = _untouched(rows, 4 * width).view(np.float32)
        self.rows = Rows(self.array)


class Model:
    """Owns the KV cache and the activations. Which blocks hold what is the scheduler's business."""

    def __init__(
        self,
        file: WeightFile,
        team: Team,
        kv_cache: str,
        kv_blocks: int,
        step_tokens: int,
        logit_rows: int,
    ) -> None:
        self._file, self._team = file, team
        self._architecture = Architecture(file.about["config"])
        self.shape = shape = self._architecture.shape
        wide = kv_cache == "int16"
        record_bytes = kv_record_bytes(shape.head_dim, wide)
        caches = _untouched(shape.layers, kv_blocks, shape.kv_heads, record_bytes)
        self._layers = [self._layer(index, cache, wide) for index, cache in enumerate(caches)]
        self._embedding = file["embedding"]
        head_weights = "bf16" if file.about["weights"] == "bf16" or "exacthead" in X else "int8"
        self._head = self._matrix("head", shape.vocab, normalised=True, weights=head_weights)

        self._x = _Buffer(step_tokens, shape.hidden)
        self._qkv = _Buffer(step_tokens, shape.q_width + 2 * shape.kv_width)
        self._attended = _Buffer(step_tokens, shape.q_width)
        self._inner = _Buffer(step_tokens, shape.intermediate)
        self._logits = _Buffer(logit_rows, shape.vocab)
        self.logit_rows = logit_rows

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        """Extend the KV cache, and return the final state for each prediction, in order."""
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for chunk in chunks:
            tokens += chunk.tokens
            positions += range(chunk.position, chunk.position + len(chunk.tokens))
            wanted += range(len(tokens) - chunk.predictions, len(tokens))
        batch = Batch(
            [(chunk.position, len(chunk.tokens), chunk.blocks) for chunk in chunks],
            self._architecture.rope.turns(positions),
        )
        count = len(tokens)
        self._x.array[:count] = from_bfloat16(self._embedding[tokens])

        linear, attend = self._team.linear, self._team.attention
        x, qkv, attended, inner = self._x.rows, self._qkv.rows, self._attended.rows, self._inner.rows
        for layer in self._layers:
            linear(layer.qkv, x, qkv, count)
            attend(layer.attention, batch, qkv, attended)
            if layer is self._layers[-1] and len(wanted) < count:
                count = len(wanted)  # the other tokens have left all that they will: their KV
                for buffer in (self._x, self._attended):
                    buffer.array[:count] = buffer.array[wanted]
            linear(layer.out, attended, x, count, add=True)
            linear(layer.gate_up, x, inner, count)
            linear(layer.down, inner, x, count, add=True)
        return self._x.array[:count]

    def logits(self, states: Floats) -> Floats:
        """For at most `logit_rows` states. The next call writes over the result."""
        self._team.linear(self._head, Rows(states), self._logits.rows, len(states))
        return self._logits.array[: len(states)]

    def _layer(self, index: int, cache: Bytes, wide: bool) -> _Layer:
        shape, file = self.shape, self._file
        return _Layer(
            self._matrix(f"{index}.qkv", shape.q_width + 2 * shape.kv_width, normalised=True),
            Attention(
                cache,
                shape.heads,
                wide,
                file[f"{index}.key_scale"],
                file[f"{index}.key_shift"],
                self._architecture.layer_has_rope[index],
                file.get(f"{index}.q_norm"),
                file.get(f"{index}.k_norm"),
                self._architecture.norm_eps,
            ),
            self._matrix(f"{index}.out", shape.hidden),
            self._matrix(f"{index}.gate_up", shape.intermediate, normalised=True, gated=True),
            self._matrix(f"{index}.down", shape.hidden),
        )

    def _matrix(
        self, name: str, outputs: int, normalised: bool = False, gated: bool = False, weights: str = ""
    ) -> Matrix:
        file = self._file
        weights = weights or file.about["weights"]
        return Matrix(
            weights,
            file[f"{name}.weights"],
            outputs,
            file[f"{name}.row_scale"],
            file[f"{name}.bias"],
            file[f"{name}.input_scale"],
            file[f"{name}.input_shift"],
            rotation_block(len(file[f"{name}.input_scale"]), weights),
            self._architecture.norm_eps if normalised else None,
            gated,
        )


def _untouched(*shape: int) -> Bytes:
    """Zeros that start on a page, and take memory only once they are used."""
    memory = mmap.mmap(-1, math.prod(shape), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8).reshape(shape)
