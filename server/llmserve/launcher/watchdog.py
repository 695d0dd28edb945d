"""Tells a frozen instance from a slow one."""

import asyncio
import contextlib
from collections.abc import Callable

import psutil

CHECK_INTERVAL_S = 1.0
STILL_CHECKS = 10
# A process that keeps busy without finishing a step gets so long, or so many of its longest steps.
LEAST_BUSY_S = 20.0
LEAST_BUSY_S_IF_IT_MAY_COMPILE = 900.0
_STEPS_OF_PATIENCE = 4


class Watchdog:
    """Counts checks and CPU time, never the clock: a suspended machine freezes nobody."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.reports = 0  # its owner counts them

    async def until_stopped(self) -> None:
        """For a start, which may rightly wait for minutes on a disk or on another's compile."""
        stopped = 0
        while stopped < STILL_CHECKS:
            await asyncio.sleep(CHECK_INTERVAL_S)
            with contextlib.suppress(psutil.NoSuchProcess):
                is_stopped = psutil.Process(self._pid).status() == psutil.STATUS_STOPPED
                stopped = stopped + 1 if is_stopped else 0

    async def until_frozen(
        self, ping: Callable[[], None], longest_step_s: Callable[[], float], least_busy_s: float
    ) -> None:
        """`ping` makes even an idle instance report, so that silence means work or a fault."""
        still, busy_s, patience_s, reports, used_s = 0, 0.0, least_busy_s, self.reports, 0.0
        while still < STILL_CHECKS and busy_s < patience_s:
            await asyncio.sleep(CHECK_INTERVAL_S)
            if reports != self.reports:
                still, busy_s, patience_s, reports = 0, 0.0, least_busy_s, self.reports
                continue
            ping()
            with contextlib.suppress(psutil.NoSuchProcess):  # its socket will tell
                process = psutil.Process(self._pid)
                before_s, used_s = used_s, sum(process.cpu_times()[:2])
                still = 0 if used_s > before_s or _has_busy_child(process) else still + 1
                busy_s += min(used_s - before_s, CHECK_INTERVAL_S)
                patience_s = max(patience_s, _STEPS_OF_PATIENCE * longest_step_s())


def _has_busy_child(process: psutil.Process) -> bool:
    """Such as a compiler, for which a back end waits without using any time itself."""
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.status() == psutil.STATUS_RUNNING:
                return True
    return False
