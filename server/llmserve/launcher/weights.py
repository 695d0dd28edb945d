"""Keeps one physical copy of the converted weights for each set of NUMA nodes."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llmserve.launcher.memory import memory_policy
from llmserve_planner.errors import LlmserveError
from llmserve_planner.units import format_ids

_NAME = "llmserve-weights"
MAPPED_NAME = f"/memfd:{_NAME}"  # as /proc shows it
_CHUNK_BYTES = 64 << 20


class WeightCopies:
    """The file's page cache lies on whichever node read it first, so each node gets a memfd.

    A memfd does not count against /dev/shm, and vanishes with the last process that holds it.
    The launcher holds them all, so a restarted instance finds its copy in place.
    """

    def __init__(self, path: Path, node_sets: Iterable[list[int]]) -> None:
        self._path = path
        self._fds: dict[frozenset[int], int] = {}
        self._cancelled = threading.Event()
        distinct = {frozenset(nodes) for nodes in node_sets}
        # A memory policy belongs to a thread, so all the nodes can be filled at once.
        with ThreadPoolExecutor(max(1, len(distinct))) as pool:
            try:
                list(pool.map(self._copy, distinct))
            finally:
                self._cancelled.set()

    def for_nodes(self, nodes: list[int]) -> tuple[str, tuple[int, ...]]:
        """The path that an instance should map, and the descriptors that it must inherit."""
        fd = self._fds.get(frozenset(nodes))
        return (str(self._path), ()) if fd is None else (f"/proc/self/fd/{fd}", (fd,))

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.popitem()[1])

    def _copy(self, nodes: frozenset[int]) -> None:
        with memory_policy(sorted(nodes), interleave=len(nodes) > 1) as unbound:
            if unbound:  # a copy that may land anywhere is no better than the file
                return
            try:
                self._fds[nodes] = fd = os.memfd_create(_NAME)
                with self._path.open("rb") as source:
                    while os.sendfile(fd, source.fileno(), None, _CHUNK_BYTES):
                        if self._cancelled.is_set():
                            return
            except OSError as error:
                raise LlmserveError(
                    f"Cannot copy the weights to node {format_ids(sorted(nodes))}: "
                    f"{error.strerror}. Free some memory, or run `llmserve plan` again."
                ) from error
