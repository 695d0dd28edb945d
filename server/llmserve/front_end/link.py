"""One end of the socket between the launcher and a front-end process."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, cast

from llmserve.instance.wire import Decoder, encode


class Link(asyncio.Protocol):
    """All that is sent in one turn of the event loop, such as a step's outputs, is one frame."""

    def __init__(self) -> None:
        self.writable = asyncio.Event()  # clear while the other side is not reading
        self.writable.set()
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._decoder = Decoder()
        self._unsent: list[object] = []
        self._transport: asyncio.Transport | None = None

    async def open(self, end: socket.socket, on_message: Callable[[Any], None]) -> None:
        self._on_message = on_message
        await self._loop.create_unix_connection(lambda: self, sock=end)

    def send(self, message: object) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(message)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for frame in self._decoder.feed(data):
            for message in frame:
                self._on_message(message)

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)

    def _flush(self) -> None:
        frame, self._unsent = self._unsent, []
        if self._transport and not self._transport.is_closing():
            self._transport.write(encode(frame))
