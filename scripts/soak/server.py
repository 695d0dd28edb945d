"""What the soak reads from the server, and the faults that it causes there."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from llmserve.bench.event_stream import Endpoint, get
from scripts.checking import CheckFailed

Status = dict[str, Any]

_PATIENCE_S = 120.0
_PAUSE_S = 3.0  # too short to be a freeze


@dataclass(frozen=True)
class Usage:
    """Of some processes together."""

    private_bytes: int
    open_files: int

    @classmethod
    def of(cls, processes: list[psutil.Process]) -> "Usage":
        sizes = [process.memory_info() for process in processes]
        private_bytes = sum(size.rss - size.shared for size in sizes)
        return cls(private_bytes, sum(process.num_fds() for process in processes))


@dataclass(frozen=True)
class Rest:
    """The server with no request in it."""

    kv_usage: float
    front_end: Usage
    last_instance: Usage
    last_pid: int


class Watched:
    def __init__(self, endpoint: Endpoint, launcher: psutil.Process, rng: random.Random) -> None:
        self.faults: Counter[str] = Counter()
        self.noticed_after_s: list[float] = []
        self._endpoint, self._launcher, self._rng = endpoint, launcher, rng

    async def status(self) -> Status:
        status: Status = json.loads(await get(self._endpoint, "/status"))
        return status

    async def until(self, what: str, condition: Callable[[Status], object]) -> Status:
        deadline_s = time.monotonic() + _PATIENCE_S
        while not condition(status := await self.status()):
            if time.monotonic() > deadline_s:
                raise CheckFailed(f"waited {_PATIENCE_S:g} s for {what}")
            await asyncio.sleep(0.1)
        return status

    async def at_rest(self) -> Rest:
        await asyncio.sleep(1)  # for clients' last aborts, and for freed memory to be given back
        status = await self.until("the last request", lambda s: not s["running"] + s["waiting"])
        instances = {one["pid"]: psutil.Process(one["pid"]) for one in status["instances"]}
        others = [child for child in self._launcher.children() if child.pid not in instances]
        *_, last = instances.values()
        return Rest(
            max(one["kv_usage"] for one in status["instances"]),
            Usage.of([self._launcher, *others]),
            Usage.of([last, *last.children()]),
            last.pid,
        )

    async def cause_fault(self, spare_last: bool) -> None:
        """Returns once the server has recovered."""
        pids = [one["pid"] for one in (await self.status())["instances"]]
        index = self._rng.randrange(len(pids) - spare_last)
        kinds = ["kill", "kill", "freeze", "pause", "kill again while it starts"]
        kind = self._rng.choice(kinds if spare_last else [*kinds, "kill all", "kill all"])
        self.faults[kind] += 1
        victims = pids if kind == "kill all" else [pids[index]]
        began_s, process = time.monotonic(), psutil.Process(pids[index])
        if kind in ("freeze", "pause"):
            process.suspend()
        else:
            for pid in victims:
                psutil.Process(pid).kill()
        if kind == "pause":
            await asyncio.sleep(_PAUSE_S)
            process.resume()
            return
        await self.until("the fault to be seen", lambda s: not set(victims) & set(_pids(s)))
        if kind == "freeze":
            self.noticed_after_s.append(time.monotonic() - began_s)
        if kind == "kill again while it starts":
            pid = _pids(await self.until("a restart", lambda s: _pids(s)[index]))[index]
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
            await self.until("the fault to be seen", lambda s: _pids(s)[index] != pid)
        await self.until("recovery", lambda s: all(i["state"] == "ready" for i in s["instances"]))


def _pids(status: Status) -> list[int]:
    return [one["pid"] for one in status["instances"]]
