"""Measures how far the native engine's predictions are from a reference's."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from llmserve._kernels import BLOCK_TOKENS, Team
from llmserve.engine.arrays import Floats
from llmserve.engine.model import Chunk, Model
from llmserve.engine.weight_cache import ensure_converted
from llmserve.engine.weight_file import WeightFile
import os


def engine_logits(
    model_dir: Path, weights: str, kv_cache: str, windows: list[list[int]]
) -> Iterator[Floats]:
    """For each window, the logits after each of its tokens, through the KV cache as in serving."""
    longest = max(map(len, windows))
    blocks = range(-(-longest // BLOCK_TOKENS))
    file = WeightFile(ensure_converted(model_dir, weights))
    team = Team([-1] * len(os.sched_getaffinity(0)))
    model = Model(file, team, kv_cache, len(blocks), step_tokens=longest, logit_rows=longest)
    for window in windows:
        yield model.logits(model.forward([Chunk(window, 0, blocks, len(window))])).copy()
