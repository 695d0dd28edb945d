"""Reads a request's body and checks it against a schema."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from llmserve.api.errors import ApiError, client_left
from llmserve.api.json_shape import check_shape
from llmserve.api.limits import MAX_BODY_BYTES
from llmserve.api.schemas import Body
from llmserve.api.unsupported import refuse_unsupported

BodyT = TypeVar("BodyT", bound=Body)

_FAULTY_FIELD = re.compile(r"at `\$\.(.+)`$|missing required field `(\w+)`$")


async def read_body(request: Request, on_growth: Callable[[int], None] | None = None) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            _check_size(len(body))
            if on_growth:
                on_growth(len(body))
    except ClientDisconnect:
        raise client_left() from None
    return bytes(body)


def parse_body(raw: bytes, schema: type[BodyT], model_name: str) -> BodyT:
    # Null means the default.
    fields = {name: value for name, value in _json_object(raw).items() if value is not None}
    refuse_unsupported(fields, honoured=schema.__struct_fields__)
    try:
        body = msgspec.convert(fields, schema)
    except msgspec.ValidationError as error:
        field = _FAULTY_FIELD.search(str(error))
        param = (field[1] or field[2]) if field else None
        raise ApiError(f"Invalid request: {str(error).replace('`$.', '`')}.", param) from None
    if body.model:
        check_model(body.model, model_name)
    return body


def check_model(asked: str, model_name: str) -> None:
    if asked != model_name:
        raise ApiError(
            f"The model `{asked[:200]}` is not served here. Ask for `{model_name}`, "
            "or start the server with --served-model-name.",
            "model",
            "model_not_found",
            status=404,
        )


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise ApiError(
            f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB. Send less at a time.",
            code="request_too_large",
            status=413,
        )


def _json_object(raw: bytes) -> dict[str, Any]:
    # msgspec refuses NaN, infinities and lone surrogates, so none of them gets any further.
    try:
        if (encoding := json.detect_encoding(raw)) != "utf-8":
            raw = raw.decode(encoding).encode()
        check_shape(raw)
        fields = msgspec.json.decode(raw)
    except UnicodeDecodeError:
        raise ApiError("The body is not Unicode text. Send it as UTF-8.") from None
    except msgspec.DecodeError as error:
        raise ApiError(
            f"The body is not valid JSON ({error}). "
            "Send one JSON object, with finite numbers and no lone surrogates."
        ) from None
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object.")
    return fields
