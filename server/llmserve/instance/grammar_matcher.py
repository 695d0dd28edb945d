"""Talks to `grammar_process.py`, for an instance or for the front end's check."""

import contextlib
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_SILENCE_S = 120


class Limits(NamedTuple):
    compile_cpu_s: float
    memory_bytes: int


class State(NamedTuple):
    """What may come next."""

    mask: bytes  # a bit for each token, lowest first
    end: int  # the bit that says that the output may end here; the tokenizer's ids lie below it
    forced: list[int]  # the next few tokens, as far as the grammar leaves no choice


class Failure(NamedTuple):
    cause: str | None  # None if it passed a limit on time or memory


class Matcher:
    """One output's place in its grammar. Its process ends when this is dropped."""

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self._state: State | Failure | None = None

    def advance(self, token: int) -> None:
        """Returns at once. The next state is worked out meanwhile."""
        if isinstance(self.state(), State):
            self._state = None
            with contextlib.suppress(OSError):  # `state` will find it dead
                self._connection.send(token)

    def state(self) -> State | Failure:
        if self._state is None:
            try:
                answer = self._connection.recv()
            except (EOFError, OSError):
                answer = None
            self._state = State(*answer) if isinstance(answer, tuple) else Failure(answer)
        return self._state


class Matchers:
    """Starts its process for the first grammar, and again if that has died. Safe across threads."""

    def __init__(self, model_dir: Path) -> None:
        self._model_dir = model_dir
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._stop = contextlib.ExitStack()
        weakref.finalize(self, self._stop.close)

    def compile(self, grammar: str, earlier_tokens: Sequence[int], limits: Limits) -> Matcher:
        """Waits for the first state. Raises `OSError` if the grammar could not even be tried."""
        connection = self._connect()
        try:
            if not connection.poll(_SILENCE_S):
                self.close()  # so that the next grammar gets a new process
                raise TimeoutError("the process that runs llguidance does not answer")
            connection.recv()
        except EOFError:
            raise ConnectionError("the process that runs llguidance has ended") from None
        connection.send((grammar, list(earlier_tokens), *limits))
        matcher = Matcher(connection)
        matcher.state()
        return matcher

    def close(self) -> None:
        with self._lock:
            self._stop.close()

    def _connect(self) -> "Connection":
        from multiprocessing.connection import Pipe  # slow to import, and seldom needed

        with self._lock:
            if self._running is None or self._running[0].poll() is not None:
                self._stop.close()
                self._running = self._start()
            ours, theirs = Pipe()
            with theirs:
                socket.send_fds(self._running[1], [b"."], [theirs.fileno()])
            return ours

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        script = Path(__file__).with_name("grammar_process.py")
        door, theirs = socket.socketpair()
        self._stop.enter_context(door)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", script, self._model_dir],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
            )
        self._stop.callback(process.wait)
        self._stop.callback(process.kill)
        return process, door
