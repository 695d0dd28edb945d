"""One streamed HTTP request, at a few microseconds an event.

The load generator often shares cores with the server it measures, and a general HTTP client
spends many times this on each chunk.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import httptools

from llmserve_planner.errors import LlmserveError


class RequestFailed(LlmserveError):
    """A server refused a request, broke off, or answered with something else than was asked."""


@dataclass(frozen=True)
class Endpoint:
    """An OpenAI-compatible server. `url` may end in /v1 or /v1/completions, or in neither."""

    url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    timeout_s: float = 600.0

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or "@" in parts.netloc or parts.query or not _is_one_word(self.url):
            raise LlmserveError(
                f"{self.url!r} is not a server's URL. Give one like http://127.0.0.1:8000/v1."
            )
        if self.api_key and not _is_one_word(self.api_key):
            raise LlmserveError("The API key has a space or a character that HTTP cannot carry.")


def _is_one_word(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text


async def post_completion(
    endpoint: Endpoint, body: bytes, on_event: Callable[[bytes, float], None]
) -> None:
    """Calls `on_event` with each server-sent event's data and its time.monotonic() of arrival."""
    parts = urlsplit(endpoint.url)
    base = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/v1")
    head = [
        f"POST {base}/v1/completions HTTP/1.1",
        f"Host: {parts.netloc}",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
        "Connection: close",
        *([f"Authorization: Bearer {endpoint.api_key}"] if endpoint.api_key else []),
    ]
    secure = parts.scheme == "https"
    response = _Response(on_event)
    try:
        async with asyncio.timeout(endpoint.timeout_s):
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: response, parts.hostname or "", parts.port or (80, 443)[secure], ssl=secure
            )
            try:
                transport.write("\r\n".join(head).encode() + b"\r\n\r\n" + body)
                await response.ended
            finally:
                transport.abort()
    except TimeoutError:
        raise RequestFailed(f"no whole answer within {endpoint.timeout_s:g} s") from None
    except OSError as error:
        raise RequestFailed(f"cannot reach {endpoint.url}: {error}") from error


class EventSplitter:
    """Cuts a byte stream into the data of its server-sent events, dropping comments."""

    def __init__(self) -> None:
        self._unfinished_line = b""
        self._data: list[bytes] = []

    def feed(self, received: bytes) -> list[bytes]:
        *lines, self._unfinished_line = (self._unfinished_line + received).split(b"\n")
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
            elif self._data and line in (b"", b"\r"):
                events.append(b"\n".join(self._data))
                self._data.clear()
        return events


class _Response(asyncio.Protocol):
    def __init__(self, on_event: Callable[[bytes, float], None]) -> None:
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._on_event = on_event
        self._parser = httptools.HttpResponseParser(self)
        self._splitter = EventSplitter()
        self._pieces: list[bytes] = []
        self._status = 0
        self._complete = False

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        self._complete = True

    def data_received(self, data: bytes) -> None:
        arrived_s = time.monotonic()
        try:
            self._parser.feed_data(data)
            if self._status == 200:
                for event in self._splitter.feed(b"".join(self._pieces)):
                    self._on_event(event, arrived_s)
                self._pieces.clear()
        except httptools.HttpParserError as error:
            self._end(RequestFailed(f"the answer is not HTTP: {error}"))
        except Exception as error:  # Raised here, it would reach only the event loop's log.
            self._end(error)
        if self._complete:
            self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._status == 200:
            self._end(None)
        elif self._status:
            reason = b"".join(self._pieces)[:500].decode(errors="replace")
            self._end(RequestFailed(f"HTTP {self._status}: {reason}"))
        else:
            self._end(RequestFailed("the server closed the connection without answering"))

    def _end(self, error: Exception | None) -> None:
        if self.ended.done():
            return
        if error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)
