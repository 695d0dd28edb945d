"""Requires the API key."""

import hashlib
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from llmserve.api.errors import ApiError

_OPEN_PATHS = ("/health", "/metrics")  # probes and scrapers carry no key


class RequireApiKey:
    """Pure ASGI, because `BaseHTTPMiddleware` hides a client's disconnect from the route."""

    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app = app
        # Digests are of one length, so the time of a comparison does not tell the key's.
        self._digest = hashlib.sha256(api_key.strip().encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        refusal = ApiError(
            "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
            code="invalid_api_key",
            status=401,
            headers={"WWW-Authenticate": "Bearer"},
        )
        await refusal.response()(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        matches = hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest)
        return matches and scheme.lower() == b"bearer"
