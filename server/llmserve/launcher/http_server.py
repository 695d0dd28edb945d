"""Runs the front end beside the instances' supervisors, until a signal ends them."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from llmserve.api.settings import HttpSettings
from llmserve.launcher import port
from llmserve.launcher.fleet import Fleet
from llmserve.launcher.supervisor import Supervisor
from llmserve.router.router import Router

_LAST_WORDS_S = 1.0  # for clients to read why their streams have ended


class FrontEnd(Protocol):
    """HTTP and text, in this process or in several others."""

    async def load(self) -> None:
        """Do what needs no instance."""

    async def start(self) -> None:
        """Get ready for connections, now that the instances are."""

    async def serve(self, listener: socket.socket) -> None:
        """Return once drained."""

    def drain(self) -> None:
        """Close the port, and each connection as soon as it is idle."""

    def drop_connections(self) -> None: ...

    def status(self) -> dict[str, Any]: ...

    def close(self) -> None:
        """Leave no process behind. The event loop may have ended."""


async def run(
    fleet: Fleet,
    router: Router,
    front_end: FrontEnd,
    settings: HttpSettings,
    listener: socket.socket,
    show: Callable[[str], Coroutine[Any, Any, None]],
    early_signals: list[int],
) -> None:
    """Wait for the spawned instances, then serve. `show` gets the URL and runs alongside.

    `early_signals` holds those that came before the event loop could take them.
    """
    loop = asyncio.get_running_loop()
    supervisors = [Supervisor(fleet, router, index) for index in range(len(router.instances))]
    starting = loop.create_task(_start(front_end, supervisors))
    stopping = False

    def stop(number: int) -> None:
        """SIGTERM lets running requests finish. Ctrl-C, or a second signal, ends them now."""
        nonlocal stopping
        wait_s = settings.drain_s if number == signal.SIGTERM and not stopping else 0.0
        stopping = True
        if not starting.cancel():
            front_end.drain()
            loop.call_later(wait_s, router.close)
            loop.call_later(wait_s + _LAST_WORDS_S, front_end.drop_connections)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop, number)
    if early_signals:
        starting.cancel()
    try:
        await starting
    except asyncio.CancelledError:
        return
    url = port.listen(listener, settings.scheme)
    gc.freeze()  # a full collection of all that is loaded would stall every stream
    async with asyncio.TaskGroup() as group:
        alongside = [group.create_task(supervisor.run()) for supervisor in supervisors]
        alongside.append(group.create_task(show(url)))
        await front_end.serve(listener)
        for task in alongside:
            task.cancel()


async def _start(front_end: FrontEnd, supervisors: list[Supervisor]) -> None:
    await asyncio.gather(front_end.load(), *(supervisor.connect() for supervisor in supervisors))
    await front_end.start()
