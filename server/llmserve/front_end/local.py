"""The gateway to a router in this process."""

from collections.abc import Sequence
from typing import Any

from llmserve.instance.backend import Capabilities
from llmserve.instance.messages import Request
from llmserve.router.router import Router
from llmserve.router.stream import Stream


class LocalGateway:
    def __init__(self, router: Router) -> None:
        self._router = router
        self.max_context = router.max_context

    @property
    def capabilities(self) -> Capabilities:
        return self._router.capabilities

    def healthy(self) -> bool:
        return self._router.healthy()

    async def status(self) -> dict[str, Any]:
        return self._router.status()

    async def metrics_text(self) -> bytes:
        return self._router.metrics_text()

    async def submit(self, requests: Sequence[Request], arrived_s: float) -> list[Stream]:
        return self._router.submit(requests, arrived_s)
