"""The named workloads, and the requests that stand for a workload in a simulation or a test."""

import math
import os
import random
from collections.abc import Sequence
from itertools import accumulate, cycle, islice

from llmserve_planner.errors import LlmserveError
from llmserve_planner.files import user_path
from llmserve_planner.load import Load
from llmserve_planner.trace import Trace, read_trace

# Prompt and output tokens.
WORKLOADS = {
    "chat": (128, 128),
    "essay": (128, 1024),
    "summary": (1024, 128),
    "translation": (1024, 1024),
}
_COUNTED_FOR_EACH_WARM_UP = 4


def workload_trace(workload: str | None, lengths_by_hand: bool) -> Trace | None:
    """What `--workload` names, if that is a file."""
    if workload is None or workload in WORKLOADS:
        return None
    if not os.path.lexists(path := user_path(workload)):
        raise LlmserveError(
            f"{workload!r} is not a workload or a file. Give --workload one of "
            f"{', '.join(WORKLOADS)} or a trace, or use --prompt-tokens and --output-tokens."
        )
    if lengths_by_hand:
        raise LlmserveError(
            "A trace has its own lengths. Leave out --prompt-tokens and --output-tokens."
        )
    return read_trace(path)


def make_load(
    lengths: Sequence[tuple[int, int]],
    count: int,
    *,
    clients: int = 0,
    rate_per_s: float | None = None,
    gaps_s: Sequence[float] = (),
    seed: int = 0,
) -> Load:
    """`count` requests that count, after a warm-up. Lengths and gaps are gone round as needed.

    Without clients, requests arrive at random, or `gaps_s` apart; a rate stretches the gaps.
    """
    if clients:
        return Load(tuple(islice(cycle(lengths), clients + count)), (), clients, clients)
    warm_up = count // _COUNTED_FOR_EACH_WARM_UP if rate_per_s else 0
    total = warm_up + count
    gaps = list(islice(cycle(gaps_s), total - 1))
    if rate_per_s:
        gaps = gaps if any(gaps) else _exponential_gaps(total - 1, seed)
        stretch = len(gaps) / rate_per_s / (sum(gaps) or 1)
        gaps = [gap * stretch for gap in gaps]
    arrivals_s = tuple(accumulate(gaps, initial=0.0))
    return Load(tuple(islice(cycle(lengths), total)), arrivals_s, 0, warm_up)


def _exponential_gaps(count: int, seed: int) -> list[float]:
    """Evenly spaced quantiles, shuffled: a short run then has its fair share of long gaps."""
    gaps = [-math.log((index + 0.5) / count) for index in range(count)]
    random.Random(seed).shuffle(gaps)
    return gaps
