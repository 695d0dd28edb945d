"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from llmserve.api.api_key import RequireApiKey
from llmserve.api.errors import ApiError, as_api_error, json_response
from llmserve.api.formats import ChatFormat, CompletionFormat
from llmserve.api.gateway import Gateway
from llmserve.api.jobs import Job, JobBuilder
from llmserve.api.parsing import BodyT, check_model, parse_body, read_body
from llmserve.api.prompts import tokenize
from llmserve.api.reply import Reply
from llmserve.api.reply_shape import schema_refusal
from llmserve.api.responses_format import ResponsesFormat
from llmserve.api.responses_request import ResponsesBody, as_chat, errors_in_own_terms
from llmserve.api.schemas import ChatBody, CompletionBody, TokenizeBody
from llmserve.api.settings import HttpSettings
from llmserve.grammar import GrammarChecker, GrammarError
from llmserve.text.model_text import ModelText
from llmserve_planner.errors import LlmserveError

T = TypeVar("T")

# A small body is tokenised on the event loop, where it takes about as long as a change of thread.
# Huge ones take turns on a thread of their own, which bounds their memory and keeps ordinary long
# prompts from queueing behind them.
_SMALL_BODY_BYTES = 4 * 2**10
_HUGE_BODY_BYTES = 256 * 2**10


def create_app(
    gateway: Gateway, text: ModelText, model_name: str, settings: HttpSettings | None = None
) -> FastAPI:
    api_key = settings.api_key if settings else None
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    routes = _Routes(gateway, text, model_name)
    # Plain routes: bodies are parsed by msgspec, so FastAPI's injection would only add time.
    app.add_route("/v1/chat/completions", routes.chat, ["POST"])
    app.add_route("/v1/completions", routes.completion, ["POST"])
    app.add_route("/v1/responses", routes.responses, ["POST"])
    app.add_route("/v1/models", routes.models, ["GET"])
    app.add_route("/v1/models/{model:path}", routes.model, ["GET"])
    app.add_route("/tokenize", routes.tokenize, ["POST"])
    app.add_route("/health", routes.health, ["GET"])
    app.add_route("/metrics", routes.metrics, ["GET"])
    app.add_route("/status", routes.status, ["GET"])
    for kind in (LlmserveError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    if api_key is not None:
        if not api_key.strip():
            raise LlmserveError("The API key is empty. Give a key, or leave the option out.")
        app.add_middleware(RequireApiKey, api_key=api_key)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    return as_api_error(error).response()


class _Routes:
    def __init__(self, gateway: Gateway, text: ModelText, model_name: str) -> None:
        self._gateway = gateway
        self._text = text
        self._model_name = model_name
        self._started = int(time.time())
        self._large_bodies = ThreadPoolExecutor(2, "tokenize")
        self._huge_bodies = ThreadPoolExecutor(1, "tokenize-huge")
        self._grammars = GrammarChecker(text.model_dir)

    async def chat(self, request: Request) -> Response:
        arrived_s = time.monotonic()
        job = await self._prepare(request, ChatBody, self._job_builder().chat)
        await self._check_grammar(job)
        return Reply(ChatFormat(job), self._gateway, arrived_s)

    async def completion(self, request: Request) -> Response:
        arrived_s = time.monotonic()
        job = await self._prepare(request, CompletionBody, self._job_builder().completion)
        return Reply(CompletionFormat(job), self._gateway, arrived_s)

    async def responses(self, request: Request) -> Response:
        arrived_s = time.monotonic()
        builder = self._job_builder()

        def build(body: ResponsesBody) -> ResponsesFormat:
            with errors_in_own_terms():
                return ResponsesFormat(builder.chat(as_chat(body)), body)

        reply_format = await self._prepare(request, ResponsesBody, build)
        with errors_in_own_terms():
            await self._check_grammar(reply_format.job)
        return Reply(reply_format, self._gateway, arrived_s)

    async def tokenize(self, request: Request) -> Response:
        max_context = self._gateway.max_context
        tokens = await self._prepare(
            request, TokenizeBody, lambda body: tokenize(body, self._text, max_context)
        )
        return json_response({"count": len(tokens), "max_model_len": max_context, "tokens": tokens})

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def model(self, request: Request) -> Response:
        check_model(request.path_params["model"], self._model_name)
        return json_response(self._model_card())

    async def health(self, request: Request) -> Response:
        if not self._gateway.healthy():
            message = "No instance is ready. /status gives the state of each."
            raise ApiError(message, code="service_unavailable", status=503)
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        text = await self._gateway.metrics_text()
        return Response(text, media_type="text/plain; version=0.0.4")

    async def status(self, request: Request) -> Response:
        return json_response(await self._gateway.status())

    async def _prepare(
        self, request: Request, schema: type[BodyT], build: Callable[[BodyT], T]
    ) -> T:
        raw = await read_body(request)

        def parse_and_build() -> T:
            try:
                return build(parse_body(raw, schema, self._model_name))
            except RecursionError:
                raise ApiError("The body's JSON is nested too deeply. Flatten it.") from None

        if len(raw) <= _SMALL_BODY_BYTES:
            return parse_and_build()
        threads = self._huge_bodies if len(raw) > _HUGE_BODY_BYTES else self._large_bodies
        return await asyncio.get_running_loop().run_in_executor(threads, parse_and_build)

    async def _check_grammar(self, job: Job) -> None:
        if job.shape.grammar is None:
            return
        try:
            await self._grammars.check(job.shape.grammar)
        except GrammarError as error:
            raise schema_refusal(str(error), job.shape) from None
        except OSError as error:
            message = f"The schema could not be checked ({error}). Send the request again."
            raise ApiError(message, code="service_unavailable", status=503) from error

    def _job_builder(self) -> JobBuilder:
        gateway = self._gateway
        return JobBuilder(self._text, self._model_name, gateway.max_context, gateway.capabilities)

    def _model_card(self) -> dict[str, Any]:
        return {
            "id": self._model_name,
            "object": "model",
            "created": self._started,
            "owned_by": "llmserve",
            "max_model_len": self._gateway.max_context,
        }
