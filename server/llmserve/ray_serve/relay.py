"""Passes HTTP requests to this machine's server, and those that it refuses to other machines."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from urllib.parse import quote

import httpx
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from llmserve.api.errors import ApiError
from llmserve.api.parsing import read_body

NODE_HEADER = b"x-llmserve-node"
MAX_OFFERS = 3  # the least busy machines come first, and a refusal has to be quick
_REFUSALS = (429, 503)
_HEALTH_TIMEOUT_S = 20.0
_OF_ONE_CONNECTION = {b"connection", b"keep-alive", b"transfer-encoding", b"upgrade", b"expect"}
_SET_BY_PROXY = {b"date", b"server", b"x-request-id"}


@dataclass(frozen=True)
class Call:
    """A whole HTTP request, which can be sent again."""

    method: str
    target: bytes
    headers: list[tuple[bytes, bytes]]
    body: bytes = b""


Reply = AsyncGenerator[Message, None]  # the ASGI messages of one response
# Offers a call to a node other than those named. The reply is empty if there is none.
Elsewhere = Callable[[Call, list[str]], Reply]


class Upstream:
    """This machine's server."""

    def __init__(self, url: str, node: str) -> None:
        self.node = node
        self._url = httpx.URL(url)
        # A connection for each request: closing it is how the server learns that a client left.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = httpx.AsyncHTTPTransport(limits=limits, verify=False)  # plain HTTP

    async def reply(self, call: Call) -> Reply:
        try:
            response = await self._send(call)
        except httpx.TransportError:
            message = "This machine's server is not answering. Send the request again."
            refusal = ApiError(message, code="service_unavailable", status=503).response()
            yield self._start(refusal.status_code, refusal.raw_headers)
            yield {"type": "http.response.body", "body": refusal.body}
            return
        # A failure from here on breaks the client's connection, so half a reply never looks whole.
        async with aclosing(response):
            yield self._start(response.status_code, response.headers.raw)
            async for chunk in response.aiter_raw():
                yield {"type": "http.response.body", "body": chunk, "more_body": True}
        yield {"type": "http.response.body", "body": b""}

    async def check_answers(self) -> None:
        """Any status will do: a server that is restarting an instance needs no help."""
        async with asyncio.timeout(_HEALTH_TIMEOUT_S):
            await (await self._send(Call("GET", b"/health", []))).aclose()

    async def _send(self, call: Call) -> httpx.Response:
        url = self._url.copy_with(raw_path=call.target)
        request = httpx.Request(call.method, url, headers=call.headers, content=call.body)
        return await self._transport.handle_async_request(request)

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> Message:
        kept = _without(headers, _OF_ONE_CONNECTION | _SET_BY_PROXY)
        kept.append((NODE_HEADER, self.node.encode()))
        return {"type": "http.response.start", "status": status, "headers": kept}


class Relay:
    """The ASGI application of one replica."""

    def __init__(self, upstream: Upstream, elsewhere: Elsewhere) -> None:
        self._upstream = upstream
        self._elsewhere = elsewhere

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for stage in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{stage}.complete"})
        elif scope["type"] == "http":
            await self._serve(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            call = await _read_call(scope, receive)
        except ApiError as error:
            await error.response()(scope, receive, send)
            return
        async with asyncio.TaskGroup() as group:
            answering = group.create_task(self._answer(call, send))
            leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
            leaving.add_done_callback(lambda _: answering.cancel())
            answering.add_done_callback(lambda _: leaving.cancel())

    async def _answer(self, call: Call, send: Send) -> None:
        refused_by: list[str] = []
        refusal: list[Message] = []
        for _ in range(MAX_OFFERS):
            reply = self._elsewhere(call, refused_by) if refusal else self._upstream.reply(call)
            async with aclosing(reply):
                start = await anext(reply, None)
                if start is None:
                    break
                if start["status"] not in _REFUSALS:
                    await send(start)
                    async for message in reply:
                        await send(message)
                    return
                messages = [start, *[message async for message in reply]]
            refused_by = [*refused_by, dict(start["headers"])[NODE_HEADER].decode()]
            if not refusal or start["status"] == 429:  # "busy" says more than one machine's "down"
                refusal = messages
        for message in refusal:
            await send(message)


async def _read_call(scope: Scope, receive: Receive) -> Call:
    path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"  # Serve's route prefix
    if path == "/metrics":
        raise ApiError(
            "Each scrape of this address would reach another machine. Set machine-host and "
            "machine-port, and scrape every machine there.",
            code="unknown_url",
            status=404,
        )
    query = scope["query_string"]
    target = quote(path).encode() + (b"?" + quote(query, "%&=+").encode() if query else b"")
    headers = _without(scope["headers"], _OF_ONE_CONNECTION | {b"content-length"})
    return Call(scope["method"], target, headers, await read_body(Request(scope, receive)))


def _without(headers: list[tuple[bytes, bytes]], names: set[bytes]) -> list[tuple[bytes, bytes]]:
    return [(name.lower(), value) for name, value in headers if name.lower() not in names]
