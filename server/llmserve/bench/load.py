"""Sends many completions, from a number of clients or on a schedule, and sums up their times."""

import asyncio
import itertools
import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from llmserve.bench.completion import Job, Timing, complete
from llmserve.bench.event_stream import Endpoint, RequestFailed
from llmserve_planner.errors import LlmserveError


@dataclass
class LoadResult:
    """A failed request does not stop a load: overload is one of the things to measure."""

    timings: list[Timing] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def require_success(self) -> "LoadResult":
        if self.failures:
            total = len(self.failures) + len(self.timings)
            raise RequestFailed(
                f"{len(self.failures)} of {total} requests failed; the first: {self.failures[0]}"
            )
        return self

    def ttft_s(self, percentile: float = 50) -> float:
        return float(np.percentile([timing.ttft_s for timing in self._served()], percentile))

    def tpot_s(self, percentile: float = 50) -> float | None:
        times_s = [tpot_s for timing in self._served() if (tpot_s := timing.tpot_s) is not None]
        return float(np.percentile(times_s, percentile)) if times_s else None

    def output_tokens_per_s(self) -> float:
        """From the first request sent to the last token received, so prefill is included."""
        served = self._served()
        began_s = min(timing.sent_s for timing in served)
        ended_s = max(timing.last_token_s for timing in served)
        return sum(timing.output_tokens for timing in served) / (ended_s - began_s)

    def _served(self) -> list[Timing]:
        if not self.timings:
            self.require_success()
            raise LlmserveError("No request was sent, so there is nothing to measure.")
        return self.timings


def random_jobs(
    lengths: Iterable[tuple[int, int]], token_ids: Sequence[int], rng: random.Random
) -> list[Job]:
    """A job for each pair of prompt and output lengths, with nothing for a prefix cache to find."""
    return [Job(rng.choices(token_ids, k=prompt), output) for prompt, output in lengths]


def poisson_arrivals(count: int, requests_per_s: float, rng: random.Random) -> list[float]:
    if not requests_per_s > 0:
        raise LlmserveError(f"The rate must be above zero, not {requests_per_s:g}.")
    return list(itertools.accumulate(rng.expovariate(requests_per_s) for _ in range(count)))


async def run_clients(endpoint: Endpoint, jobs: Iterable[Job], clients: int) -> LoadResult:
    """Each client takes the next job as soon as its last one has ended."""
    if clients < 1:
        raise LlmserveError(f"There must be at least one client, not {clients}.")
    result = LoadResult()
    waiting = iter(jobs)

    async def client() -> None:
        for job in waiting:
            await _send(endpoint, job, result)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(clients):
            tasks.create_task(client())
    return result


async def run_schedule(
    endpoint: Endpoint, jobs: Iterable[Job], arrivals_s: Iterable[float]
) -> LoadResult:
    """Sends each job so many seconds from now, however many are still unanswered."""
    schedule = sorted(zip(arrivals_s, jobs, strict=True), key=lambda entry: entry[0])
    result = LoadResult()
    began_s = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        for arrival_s, job in schedule:
            await asyncio.sleep(began_s + arrival_s - time.monotonic())
            tasks.create_task(_send(endpoint, job, result))
    return result


async def _send(endpoint: Endpoint, job: Job, result: LoadResult) -> None:
    try:
        result.timings.append(await complete(endpoint, job))
    except RequestFailed as error:
        result.failures.append(str(error))
