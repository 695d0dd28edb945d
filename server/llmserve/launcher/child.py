"""A child process that talks over a socket pair and cannot outlive the launcher."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping


class Child:
    """Start it from the main thread: the kernel kills it when the thread that started it ends.

    `command` gets two more arguments, for `llmserve.instance.lifetime.join_launcher`.
    """

    def __init__(
        self, command: list[str], env: Mapping[str, str] | None = None, fds: tuple[int, ...] = ()
    ) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                env=env,
                pass_fds=(theirs.fileno(), *fds),
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                process_group=0,  # so Ctrl-C reaches the launcher alone
            )
        self.pid = self._process.pid

    def kill(self) -> None:
        """Kill it and whatever it has started. It has nothing to save."""
        if self._process.returncode is None:  # not reaped, so the id is still its own
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def reap(self) -> str:
        """Make sure that it is gone, and say how it ended."""
        self.kill()
        code = self._process.wait()
        if code >= 0:
            return f"exited with status {code}"
        if code == -signal.SIGKILL:
            return "was killed (SIGKILL, which the kernel also sends when memory runs out)"
        return f"died of signal {-code} ({signal.strsignal(-code)})"
