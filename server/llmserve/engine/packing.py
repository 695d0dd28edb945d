"""Balances, rotates and rounds rows of weights, and lays them out in the kernels' panels."""

from functools import cache

import numpy as np

from llmserve._kernels import DEPTH_UNIT, INT4_LEVELS, LANE_NORM, MAX_ROTATION, PANEL
from llmserve.engine.arrays import Bytes, Floats, round_up, to_bfloat16

_LEVELS = np.array(INT4_LEVELS, np.float32)
# The levels are whole numbers, so the borders between them all fall on halves.
_HALVES_EACH_WAY = 2 * max(INT4_LEVELS)
_NEAREST_CODE = np.searchsorted(
    _LEVELS[:-1] + _LEVELS[1:], np.arange(-_HALVES_EACH_WAY, _HALVES_EACH_WAY + 1), side="right"
).astype(np.uint8)
_LEVELS_SIGMA = 18.3  # the spread of the Gaussian that the levels suit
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
    return signs * scale / scale.mean()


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


def pack(rows: Floats, weights: str) -> tuple[Bytes, Floats]:
    """The panels that hold `rows`, and each row's scale. Both axes are padded with zeros."""
    outputs, inputs = rows.shape
    if outputs % PANEL or inputs % DEPTH_UNIT:
        rows = np.pad(rows, ((0, -outputs % PANEL), (0, -inputs % DEPTH_UNIT)))
    if weights == "bf16":
        return _interleave(to_bfloat16(rows).view(np.uint8)), np.ones(len(rows), np.float32)
    block = rotation_block(inputs, weights)
    codes, scale = (round_int8 if weights == "int8" else _round_int4)(rotate(rows, block))
    return _interleave(codes), scale / np.float32(block)


def unpack_int8(panels: Bytes, row_scale: Floats, rows: list[int]) -> Floats:
    """Some of the rows that were packed, as nearly as they can be recovered."""
    panel, slot = np.divmod(rows, PANEL)
    codes = panels.view(np.uint32).reshape(len(panels), -1, PANEL)[panel, :, slot].view(np.uint8)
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


def _round_int4(rows: Floats) -> tuple[Bytes, Floats]:
    energy = np.vecdot(rows, rows)
    step = np.sqrt(energy / rows.shape[1]) / _LEVELS_SIGMA + _TINY
    halves = rows * (2 / step)[:, None] + _HALVES_EACH_WAY
    codes = _NEAREST_CODE[halves.clip(0, 2 * _HALVES_EACH_WAY).astype(np.uint8)]
    # Rounding shrinks a row along itself; this scale gives it its full length back.
    scale = energy / (np.vecdot(rows, _LEVELS[codes]) + _TINY)
    quads = codes.view(np.uint32)
    return (quads[:, 0::2] | quads[:, 1::2] << 4).view(np.uint8), scale


def _interleave(codes: Bytes) -> Bytes:
    """[row][bytes] to [panel][bytes / 4][row in panel][4]."""
    quads = codes.view(np.uint32).reshape(len(codes) // PANEL, PANEL, -1)
    return quads.transpose(0, 2, 1).reshape(len(quads), -1).view(np.uint8)
