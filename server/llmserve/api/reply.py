"""Runs a job and sends its reply, for as long as the client stays."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import ExitStack
from typing import Any

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llmserve.api.choice import Choice
from llmserve.api.errors import ApiError, as_api_error, json_response
from llmserve.api.formats import usage_field
from llmserve.api.gateway import Gateway, Stream
from llmserve.api.jobs import Job
from llmserve.api.schemas import StreamOptions
from llmserve_planner.errors import LlmserveError

PING_INTERVAL_S = 5.0  # well under the read timeouts of proxies, which start at about 15 s

_SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]

Running = list[tuple[Choice, Stream]]


class Reply(Response):
    """Opens the job's streams, and closes them however the exchange ends."""

    def __init__(self, job: Job, gateway: Gateway, arrived_s: float) -> None:
        super().__init__()
        self._job = job
        self._gateway = gateway
        self._arrived_s = arrived_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._job
        with ExitStack() as streams:
            # All are submitted before a byte is sent, so that a refusal has its own status.
            running: Running = []
            for choice in job.choices:
                stream = self._gateway.submit(choice.request, self._arrived_s)
                streams.callback(stream.close)
                running.append((choice, stream))
            if job.streaming is not None:
                await _EventSender(job, job.streaming, send).run(running, receive)
                return
            texts: list[list[str]] = [[] for _ in running]
            work = (_collect(choice, stream, texts[choice.index]) for choice, stream in running)
            if not await _run_all(work, until=[_disconnect(receive)]):
                return
        body = job.format.whole(job.choices, ["".join(pieces) for pieces in texts], job.usage())
        await json_response(body, headers={"x-request-id": job.format.id})(scope, receive, send)


class _EventSender:
    """Each choice writes its own events, so a token passes through no queue and makes no task."""

    def __init__(self, job: Job, options: StreamOptions, send: Send) -> None:
        self._job = job
        self._options = options
        self._send = send
        self._quiet = True

    async def run(self, running: Running, receive: Receive) -> None:
        job = self._job
        headers = [*_SSE_HEADERS, (b"x-request-id", job.format.id.encode())]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            work = (self._forward(choice, stream) for choice, stream in running)
            if await _run_all(work, until=[_disconnect(receive), self._ping()]):
                wants_usage = self._options.include_usage
                await self._end(job.format.usage_chunk(job.usage()) if wants_usage else b"")
        except Exception as error:
            # The status has gone out already. SDKs raise on an event that holds `error`.
            await self._end(b"data: %b\n\n" % encode(as_api_error(error).body()))
            if not isinstance(error, LlmserveError):
                raise

    async def _forward(self, choice: Choice, stream: Stream) -> None:
        reply_format = self._job.format
        usage = usage_field(None) if self._options.include_usage else b""
        scored = choice.request.logprobs is not None
        first = True
        async for output in stream:
            text = choice.advance(output)
            if choice.finish_reason:
                stream.close(finished=True)
            elif not (text or scored or first):
                continue
            if self._options.continuous_usage_stats:
                usage = usage_field(self._job.usage())
            events = reply_format.chunk(choice, text, usage)
            if first:  # not sooner, or clients would time the role as the first token
                events = reply_format.opening(choice, usage) + events
                first = False
            self._quiet = False
            await self._send({"type": "http.response.body", "body": events, "more_body": True})
            if choice.finish_reason:
                return
        raise _cut_short()

    async def _ping(self) -> None:
        while True:
            self._quiet = True
            await asyncio.sleep(PING_INTERVAL_S)
            if self._quiet:
                ping = {"type": "http.response.body", "body": b": ping\n\n", "more_body": True}
                await self._send(ping)

    async def _end(self, events: bytes) -> None:
        await self._send({"type": "http.response.body", "body": events + b"data: [DONE]\n\n"})


async def _collect(choice: Choice, stream: Stream, pieces: list[str]) -> None:
    async for output in stream:
        pieces.append(choice.advance(output))
        if choice.finish_reason:
            stream.close(finished=True)
            return
    raise _cut_short()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _run_all(
    work: Iterable[Coroutine[Any, Any, None]], until: list[Coroutine[Any, Any, None]]
) -> bool:
    """Whether all the work ended before any of `until` did. The first failure is raised."""
    unfinished = {asyncio.create_task(each) for each in work}
    watchers = {asyncio.create_task(each) for each in until}
    tasks = unfinished | watchers
    try:
        while unfinished:
            done, _ = await asyncio.wait(unfinished | watchers, return_when=asyncio.FIRST_COMPLETED)
            for error in [task.exception() for task in done]:
                if error:
                    raise error
            if done & watchers:
                return False
            unfinished -= done
        return True
    finally:
        for task in tasks:
            task.cancel()


def _cut_short() -> ApiError:
    message = "The server stopped before the reply was complete. Send the request again."
    return ApiError(message, code="service_unavailable", status=503)
