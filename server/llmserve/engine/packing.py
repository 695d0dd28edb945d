"""Balances, rotates and rounds rows of weights, and lays them out in the kernels' strips."""

from collections.abc import Callable
from functools import cache

import numpy as np

from llmserve._kernels import DEPTH_UNIT, LANE_NORM, MAX_ROTATION, PANEL, STRIP
from llmserve.engine.arrays import Bytes, Floats, round_up, to_bfloat16
from llmserve.engine.int4 import Int4Rounder

_TINY = np.float32(1e-30)
# No channel counts as smaller than this share of the typical one: other text may use it more.
_SMALLEST_SHARE = 0.25


def balancing_scale(sizes: Floats, partner_sizes: Floats) -> Floats:
    """What to multiply one side of a dot product by, and divide the other by, for each channel.

    After a rotation, the rounding error grows with the product of the two sides' norms, which is
    least when each channel is as large on both. The signs are fixed but look random: without them
    the rotation would gather whatever the channels have in common in one place.
    """
    scale = np.sqrt(_floored(partner_sizes) / _floored(sizes))
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), scale.shape)
    signed: Floats = signs * scale / scale.mean()
    return signed


def _floored(sizes: Floats) -> Floats:
    return np.hypot(sizes, np.float32(_SMALLEST_SHARE * np.median(sizes) + 1e-12))


def rotation_block(inputs: int, weights: str) -> int:
    depth = round_up(inputs, DEPTH_UNIT)
    return 1 if weights == "bf16" else min(MAX_ROTATION, depth & -depth)


@cache
def _hadamard(block: int) -> Floats:
    indices = np.arange(block)
    signs: Floats = np.where(np.bitwise_count(indices[:, None] & indices) % 2, -1, 1).astype("f4")
    return signs


def rotate(rows: Floats, block: int) -> Floats:
    """Apply the kernels' Hadamard transform. Doing so twice multiplies by `block`."""
    return (rows.reshape(-1, block) @ _hadamard(block)).reshape(rows.shape)


class Packer:
    """Packs the rows of one matrix. `samples` are typical inputs, which guide int4's rounding."""

    def __init__(self, weights: str, samples: Floats) -> None:
        self._weights = weights
        self._block = rotation_block(samples.shape[1], weights)
        self._round: Callable[[Floats], tuple[Bytes, Floats]] = round_int8
        if weights == "int4":
            self._round = Int4Rounder(rotate(_padded(samples, 1), self._block))

    def __call__(self, rows: Floats) -> tuple[Bytes, Floats]:
        """The strips that hold `rows`, and each row's scale."""
        rows = _padded(rows, PANEL)
        if self._weights == "bf16":
            return _interleave(to_bfloat16(rows).view(np.uint8)), np.ones(len(rows), np.float32)
        codes, scale = self._round(rotate(rows, self._block))
        return _interleave(codes), scale / np.float32(self._block)


def _padded(rows: Floats, row_unit: int) -> Floats:
    extra = (-len(rows) % row_unit, -rows.shape[1] % DEPTH_UNIT)
    return np.pad(rows, ((0, extra[0]), (0, extra[1]))) if any(extra) else rows


def unpack_int8(strips: Bytes, row_scale: Floats, rows: list[int]) -> Floats:
    """Some of the rows that were packed, as nearly as they can be recovered."""
    strip, slot = np.divmod(rows, STRIP)
    codes = strips.view(np.uint32).reshape(len(strips), -1, STRIP)[strip, :, slot].view(np.uint8)
    # Whole numbers add exactly in any order, so the result is the same in any batch.
    rotated = rotate(codes - np.float32(128), rotation_block(codes.shape[1], "int8"))
    return rotated * row_scale[rows, None]


def round_int8(rows: Floats) -> tuple[Bytes, Floats]:
    squares = np.square(rows)
    lane_norms = np.sqrt((squares.reshape(-1, DEPTH_UNIT) @ _lanes()).reshape(len(rows), -1).max(1))
    # Rounding a lane's 16 weights adds at most 2 to its norm.
    scale = np.maximum(np.sqrt(squares.max(1)) / 127, lane_norms / (LANE_NORM - 2)) + _TINY
    steps = np.divide(rows, scale[:, None], out=squares)
    steps += 128.5
    return steps.astype(np.uint8), scale


@cache
def _lanes() -> Floats:
    """Which of two 16-bit lanes each of 32 inputs is added up in."""
    return np.eye(2, dtype=np.float32)[np.arange(DEPTH_UNIT) // 2 % 2]


def _interleave(codes: Bytes) -> Bytes:
    """[row][bytes] to [strip][bytes / 4][row in strip][4]."""
    quads = codes.view(np.uint32).reshape(len(codes) // STRIP, STRIP, -1)
    return quads.transpose(0, 2, 1).reshape(len(quads), -1).view(np.uint8)
