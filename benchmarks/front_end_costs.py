"""The CPU time of a request, a step's report and a token, in each of the front end's processes."""

import random
from collections.abc import Sequence

import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks.burst import random_jobs, send_together
from benchmarks.servers import Server

PROMPT_TOKENS = 128
# Streams at once, tokens in each, and rounds. Each load is mostly one of the three costs.
_LOADS = ((1, 1, 400), (2, 512, 2), (24, 512, 2))
_ONE = "one process"

Costs = dict[str, NDArray[np.float64]]  # for each part: a request's, a report's and a token's


async def measure_costs(server: Server, words: Sequence[int], repeats: int) -> Costs:
    launcher = server.process
    http = [child for child in launcher.children() if "llmserve.front_end" in child.cmdline()]
    parts: dict[str, list[psutil.Process]] = (
        {"router": [launcher], "http": http} if http else {_ONE: [launcher]}
    )
    rng = random.Random(0)
    await send_together(server.endpoint, random_jobs([(PROMPT_TOKENS, 8)] * 8, words, rng))
    runs = [await _measure(server, parts, words, rng) for _ in range(repeats)]
    for name, processes in parts.items():
        print(f"{name}: {processes[0].memory_info().rss / 1e6:.0f} MB resident")
    return {name: np.median([run[name] for run in runs], axis=0) for name in parts}


def print_costs(costs: Costs) -> None:
    """With the shares that `split_front_end` in configs/engine.yaml holds."""
    for name, own_s in costs.items():
        rows = zip(("request", "report", "token"), own_s, own_s / costs[_ONE], strict=True)
        shown = (
            f"{what} {1e6 * time_s:,.0f} us (share {share:.2f})" for what, time_s, share in rows
        )
        print(f"{name}: {', '.join(shown)}")


async def _measure(
    server: Server, parts: dict[str, list[psutil.Process]], words: Sequence[int], rng: random.Random
) -> Costs:
    """Three loads give three equations for each part."""
    counts: dict[str, list[list[float]]] = {name: [] for name in parts}
    busy_s: dict[str, list[float]] = {name: [] for name in parts}
    for streams, tokens, rounds in _LOADS:
        before_s = {name: _cpu_s(processes) for name, processes in parts.items()}
        chunks = 0
        for _ in range(rounds):
            jobs = random_jobs([(PROMPT_TOKENS, tokens)] * streams, words, rng)
            chunks += sum(timing.chunks for timing in await send_together(server.endpoint, jobs))
        for name, processes in parts.items():
            busy_s[name].append(_cpu_s(processes) - before_s[name])
            # A process that falls behind takes several steps at once, and pays for one.
            steps = chunks / streams
            counts[name].append([streams * rounds, steps * min(streams, len(processes)), chunks])
    return {name: np.linalg.solve(counts[name], busy_s[name]).astype(np.float64) for name in parts}


def _cpu_s(processes: list[psutil.Process]) -> float:
    return float(sum(sum(process.cpu_times()[:2]) for process in processes))
