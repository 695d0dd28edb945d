"""Rounds weights to 4 bits, steering the error away from the inputs' strongest directions.

This is GPTQ's error feedback (Frantar et al., 2022), with the inputs' covariance taken as a few
directions over even noise. That needs little calibration text, and a small part of GPTQ's time.
"""

import numpy as np

from llmserve._kernels import DEPTH_UNIT, INT4_LEVELS
from llmserve.engine.arrays import Bytes, Floats

_LEVELS = np.array(INT4_LEVELS, np.float32)
_LEVELS_SIGMA = 18.3  # the spread of the Gaussian that the levels suit
_GAUSSIAN_ERROR = 0.0095  # the share of its energy that rounding one loses
# The levels are whole numbers, so the borders between them all fall on halves.
_HALVES_EACH_WAY = 2 * max(INT4_LEVELS)
_NEAREST_CODE = np.searchsorted(
    _LEVELS[:-1] + _LEVELS[1:], np.arange(-_HALVES_EACH_WAY, _HALVES_EACH_WAY + 1), side="right"
).astype(np.uint8)

_DIRECTIONS = 32  # more would mostly fit the samples' own noise
_NOISE_MARGIN = 3  # other text has more outside those directions than the samples show
_MOST_MEDIANS = 5  # a first token's size; in full it would leave room for nothing else


class Int4Rounder:
    def __init__(self, samples: Floats) -> None:
        """`samples` are typical inputs, just as the weights will meet them."""
        wide = samples.astype(np.float64)
        norms = np.linalg.norm(wide, axis=1, keepdims=True) + 1e-30
        wide *= np.minimum(1, _MOST_MEDIANS * np.median(norms) / norms)
        strengths, mixtures = np.linalg.eigh(wide @ wide.T)
        directions = mixtures[:, -_DIRECTIONS:].T @ wide
        rest = max(strengths[:-_DIRECTIONS].sum(), 1e-6 * strengths.sum(), 1e-30)
        directions /= np.sqrt(_NOISE_MARGIN * rest / samples.shape[1])

        # For each run of inputs: what its errors add along the directions, and how it should move
        # to do its share, with the runs after it, of cancelling the error so far.
        self._runs: list[tuple[Floats, Floats]] = []
        covariance = np.eye(len(directions))
        for run in np.split(directions, samples.shape[1] // DEPTH_UNIT, axis=1)[::-1]:
            covariance += run @ run.T
            remedy = np.linalg.solve(covariance, run)
            self._runs.insert(0, (run.T.astype(np.float32), remedy.astype(np.float32)))

    def __call__(self, rows: Floats) -> tuple[Bytes, Floats]:
        """The codes, two in a byte as the kernels want them, and each row's scale."""
        step, stretch = _choose_steps(rows)
        codes = np.empty(rows.shape, np.uint8)
        error = np.zeros((len(rows), self._runs[0][0].shape[1]), np.float32)
        for index, (effect, remedy) in enumerate(self._runs):
            columns = slice(index * DEPTH_UNIT, (index + 1) * DEPTH_UNIT)
            exact = rows[:, columns] / step[:, None]
            nearest = _nearest_codes(exact - error @ remedy)
            error += (stretch[:, None] * _LEVELS.take(nearest) - exact) @ effect
            codes[:, columns] = nearest
        quads = codes.view(np.uint32)
        return (quads[:, 0::2] | quads[:, 1::2] << 4).view(np.uint8), step * stretch


def _nearest_codes(steps: Floats) -> Bytes:
    return _NEAREST_CODE.take((2 * steps + _HALVES_EACH_WAY).astype(np.intp), mode="clip")


def _choose_steps(rows: Floats) -> tuple[Floats, Floats]:
    """Each row's step, and the factor that gives it back the length that rounding takes."""
    step = np.sqrt(np.vecdot(rows, rows) / rows.shape[1]) / _LEVELS_SIGMA + np.float32(1e-30)
    loss, stretch = _try_steps(rows, step)
    # A row with one huge weight has one huge block, and wants coarser steps than its spread says.
    uneven = np.flatnonzero(loss > 1.2 * _GAUSSIAN_ERROR)
    for _ in range(12):
        coarser = step[uneven] * np.float32(1.15)
        new_loss, new_stretch = _try_steps(rows[uneven], coarser)
        better = new_loss < loss[uneven]
        uneven = uneven[better]
        step[uneven], loss[uneven] = coarser[better], new_loss[better]
        stretch[uneven] = new_stretch[better]
    return step, stretch


def _try_steps(rows: Floats, step: Floats) -> tuple[Floats, Floats]:
    exact = rows / step[:, None]
    rounded = _LEVELS.take(_nearest_codes(exact))
    agreement = np.vecdot(exact, rounded) + np.float32(1e-30)
    stretch = np.vecdot(exact, exact) / agreement
    return 1 - agreement / (np.vecdot(rounded, rounded) * stretch + np.float32(1e-30)), stretch
