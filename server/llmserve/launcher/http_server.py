"""Runs the HTTP server beside the instances' supervisors, until a signal ends them."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from fastapi import FastAPI

from llmserve.api.server import Server, make_server
from llmserve.api.settings import HttpSettings
from llmserve.launcher import port
from llmserve.launcher.fleet import Fleet
from llmserve.launcher.supervisor import Supervisor
from llmserve.router.router import Router

_LAST_WORDS_S = 1.0  # for clients to read why their streams have ended


async def run(
    fleet: Fleet,
    router: Router,
    make_app: Callable[[], FastAPI],
    settings: HttpSettings,
    listener: socket.socket,
    show: Callable[[str], Coroutine[Any, Any, None]],
) -> None:
    """Wait for the spawned instances, then serve. `show` gets the URL and runs alongside."""
    supervisors = [Supervisor(fleet, router, index) for index in range(len(router.instances))]
    starting = asyncio.gather(*(supervisor.connect() for supervisor in supervisors))
    _on_signals(lambda number: starting.cancel())
    try:
        await starting
    except asyncio.CancelledError:
        return
    server = make_server(make_app(), settings)
    _on_signals(partial(_stop, server, router, settings.drain_s))
    url = port.listen(listener)
    gc.freeze()  # a full collection of all that is loaded would stall every stream
    async with asyncio.TaskGroup() as group:
        alongside = [group.create_task(supervisor.run()) for supervisor in supervisors]
        alongside.append(group.create_task(show(url)))
        await server.serve([listener])
        for task in alongside:
            task.cancel()


def _on_signals(handle: Callable[[int], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, handle, number)


def _stop(server: Server, router: Router, drain_s: float, number: int) -> None:
    """SIGTERM lets running requests finish. Ctrl-C, or a second signal, ends them now."""
    wait_s = drain_s if number == signal.SIGTERM and not server.should_exit else 0.0
    server.should_exit = True
    loop = asyncio.get_running_loop()
    loop.call_later(wait_s, router.close)
    loop.call_later(wait_s + _LAST_WORDS_S, server.drop_connections)
