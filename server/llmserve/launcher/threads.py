"""Pins a process's threads, and reads the result back from the kernel."""

import contextlib
import os
from pathlib import Path

from llmserve_planner.errors import LlmserveError
from llmserve_planner.units import format_ids


def thread_masks(pid: int) -> dict[int, set[int]]:
    """The CPUs on which each thread may run, by thread id."""
    masks = {}
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):  # it has just ended
            masks[int(task.name)] = os.sched_getaffinity(int(task.name))
    return masks


def confine(pid: int, cpus: list[int]) -> list[set[int]]:
    """Bring back any thread that could run outside `cpus`. Returns every thread's mask.

    A thread that is bound more narrowly stays so.
    """
    allowed = set(cpus)
    for thread, mask in thread_masks(pid).items():
        if not mask <= allowed:
            with contextlib.suppress(OSError):  # what counts is the mask read back
                os.sched_setaffinity(thread, allowed)
    masks = list(thread_masks(pid).values())
    if outside := set().union(*masks) - allowed:
        raise LlmserveError(
            f"Process {pid} cannot be pinned to CPUs {format_ids(cpus)}: its threads may still run "
            f"on {format_ids(sorted(outside))}. Run `llmserve plan` again on this machine."
        )
    return masks
