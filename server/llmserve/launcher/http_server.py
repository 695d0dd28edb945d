"""Runs the HTTP server beside the instances' supervisors, until a signal ends them."""

import asyncio
import contextlib
import gc
import signal
import socket
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI

from llmserve.launcher import port
from llmserve.launcher.fleet import Fleet
from llmserve.launcher.supervisor import Supervisor
from llmserve.router.router import Router

DRAIN_S = 25.0  # within the 30 s that Kubernetes allows by default
_LAST_WORDS_S = 1.0  # for clients to read why their streams have ended
_KEEP_ALIVE_S = 75  # longer than clients and proxies keep a connection, so that they close first


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run` handles them

    def drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def run(
    fleet: Fleet,
    router: Router,
    make_app: Callable[[], FastAPI],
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
    server = _Server(
        uvicorn.Config(
            make_app(),
            http="httptools",
            ws="none",
            access_log=False,
            log_config=None,
            server_header=False,
            backlog=port.BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
    )
    _on_signals(partial(_stop, server, router))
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


def _stop(server: _Server, router: Router, number: int) -> None:
    """SIGTERM lets running requests finish. Ctrl-C, or a second signal, ends them now."""
    wait_s = DRAIN_S if number == signal.SIGTERM and not server.should_exit else 0.0
    server.should_exit = True
    loop = asyncio.get_running_loop()
    loop.call_later(wait_s, router.close)
    loop.call_later(wait_s + _LAST_WORDS_S, server.drop_connections)
