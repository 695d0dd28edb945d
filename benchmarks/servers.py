"""Starts servers, and lets only one of them run at a time."""

import http.client
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.engines.engine import SERVED_NAME, Launch
from benchmarks.workspace import CannotRun, Workspace, last_words
from llmserve.bench.event_stream import Endpoint

# Servers poll cheaply at this pace, and it is small beside any start.
_POLL_S = 0.02


def physical_cores() -> list[int]:
    """One allowed CPU of each core: second threads slow these engines down."""
    first_of_core: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        first_of_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(first_of_core.values())


class Server:
    def __init__(self, launch: Launch, log: Path, timeout_s: float) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.launch = launch
        self.endpoint = Endpoint(f"http://127.0.0.1:{self._port}", SERVED_NAME, None, timeout_s)
        self.launched_s = time.monotonic()
        self.ready_after_s = 0.0
        self._log = log
        self._family: set[psutil.Process] = set()
        with log.open("w") as output:
            try:
                self.process = psutil.Popen(
                    [*map(str, launch.command), "--port", str(self._port)],
                    env=os.environ | launch.env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    process_group=0,
                )
            except OSError as error:
                raise CannotRun(f"cannot run {launch.command[0]}: {error.strerror}") from error

    def wait_until_ready(self) -> None:
        while not self._healthy():
            if (status := self.process.poll()) is not None:
                raise CannotRun(f"exited with status {status}: {last_words(self._log)}")
            if time.monotonic() - self.launched_s > self.endpoint.timeout_s:
                waited = f"{self.endpoint.timeout_s:g} s"
                raise CannotRun(f"not ready after {waited}: {last_words(self._log)}")
            time.sleep(max(_POLL_S, (time.monotonic() - self.launched_s) / 100))
        self.ready_after_s = time.monotonic() - self.launched_s

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def resident_bytes(self) -> int:
        total = 0
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    def close(self) -> None:
        self.resume()
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired, subprocess.TimeoutExpired):
            self.process.terminate()
            self.process.wait(10)
        self._signal(signal.SIGKILL)
        self.process.wait()

    def _healthy(self) -> bool:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=5)
        with closing(connection), suppress(OSError, http.client.HTTPException):
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    def _processes(self) -> list[psutil.Process]:
        """Children first. They may have process groups of their own, and outlive their parent."""
        with suppress(psutil.NoSuchProcess):
            self._family.update(self.process.children(recursive=True))
        return [*self._family, self.process]

    def _signal(self, number: signal.Signals) -> None:
        # A parent must never be awake while its children are not: it could take them for hung.
        processes = self._processes()
        for process in reversed(processes) if number == signal.SIGSTOP else processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class ServerPool:
    """Keeps idle servers paused while memory allows, since some take minutes to start."""

    def __init__(self, workspace: Workspace, memory_bytes: float, timeout_s: float) -> None:
        self._workspace = workspace
        self._memory_bytes = memory_bytes
        self._timeout_s = timeout_s
        self._servers: dict[str, Server] = {}

    @contextmanager
    def running(self, name: str, launch: Launch, memory_bytes: float) -> Iterator[Server]:
        if name in self._servers and self._servers[name].launch != launch:
            self.stop(name)
        self._make_room(name, memory_bytes)
        try:
            if server := self._servers.get(name):
                server.resume()
            else:
                server = Server(launch, self._workspace.log(name), self._timeout_s)
                self._servers[name] = server
                server.wait_until_ready()
            yield server
        except BaseException:
            self.stop(name)
            raise
        server.pause()

    def stop(self, name: str) -> None:
        if name in self._servers:
            self._servers[name].close()
            del self._servers[name]

    def close(self) -> None:
        for name in list(self._servers):
            self.stop(name)

    def _make_room(self, name: str, memory_bytes: float) -> None:
        idle = {other: server for other, server in self._servers.items() if other != name}
        needed_bytes = memory_bytes + sum(server.resident_bytes() for server in idle.values())
        for other in sorted(idle, key=lambda other: idle[other].ready_after_s):
            if needed_bytes <= self._memory_bytes:
                return
            needed_bytes -= idle[other].resident_bytes()
            self.stop(other)
