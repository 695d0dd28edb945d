"""A replica's own `llmserve up`: a child process that cannot outlive it."""

import asyncio
import contextlib
import os
import re
import signal
import sys
from collections import deque
from collections.abc import Sequence

from llmserve.instance.lifetime import join_launcher
from llmserve.launcher.child import Child
from llmserve_planner.errors import LlmserveError

_READY = re.compile(r"Ready at (http://\S+)/v1")
_LAST_LINES = 8  # enough for a refusal with its remedies
_STOP_S = 5.0  # Ray has drained the replica by then


class LocalServer:
    """Make it on a thread that lasts, such as an event loop's: it is killed when that ends."""

    def __init__(self, up_arguments: Sequence[str]) -> None:
        self._child = Child([sys.executable, "-P", "-u", "-m", __name__, *up_arguments])
        self._url: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._ending = asyncio.create_task(self._follow())

    async def url(self) -> str:
        """Waits while it plans and loads, which has no time limit."""
        await asyncio.wait([self._url, self._ending], return_when=asyncio.FIRST_COMPLETED)
        self.check_running()
        return self._url.result()

    def check_running(self) -> None:
        if self._ending.done():
            lines = "\n".join(self._last_lines)
            raise LlmserveError(f"`llmserve up` {self._ending.result()}. It last said:\n{lines}")

    async def stop(self) -> None:
        if not self._ending.done():
            os.kill(self._child.pid, signal.SIGTERM)
            await asyncio.wait([self._ending], timeout=_STOP_S)
            self._child.kill()
        await self._ending

    async def _follow(self) -> str:
        """Copy its output to ours, which Ray collects. Returns how it ended."""
        reader, writer = await asyncio.open_unix_connection(sock=self._child.socket)
        with contextlib.closing(writer):
            unfinished = b""
            while data := await reader.read(2**16):
                *lines, unfinished = (unfinished + data).split(b"\n")
                for line in lines:
                    self._on_line(line.decode(errors="replace"))
        return self._child.reap()

    def _on_line(self, line: str) -> None:
        self._last_lines.append(line)
        if not self._url.done() and (ready := _READY.search(line)):
            self._url.set_result(ready[1])
        with contextlib.suppress(OSError):  # a full log disk must not stop the service
            print(line, flush=True)


def _run_up() -> None:
    from llmserve.cli.main import main

    *up_arguments, socket_fd, replica_pid = sys.argv[1:]
    _channel = join_launcher(int(socket_fd), int(replica_pid))
    for output in (sys.stdout, sys.stderr):
        os.dup2(int(socket_fd), output.fileno())
    # The old object remembers a file that could seek, and a socket cannot.
    sys.stdout = os.fdopen(sys.stdout.fileno(), "w", buffering=1, encoding="utf-8", closefd=False)
    sys.argv = ["llmserve", "up", *up_arguments]
    main()


if __name__ == "__main__":
    _run_up()
