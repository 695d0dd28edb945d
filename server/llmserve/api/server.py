"""The HTTP server around the app."""

import contextlib
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from llmserve.api.settings import HttpSettings
from llmserve.launcher import port

_KEEP_ALIVE_S = 75  # longer than clients and proxies keep a connection, so that they close first


class Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the launcher handles them

    def drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def make_server(app: ASGIApp, settings: HttpSettings) -> Server:
    return Server(
        uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            access_log=False,
            log_config=None,
            server_header=False,
            backlog=port.BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
    )
