"""Why the router turns a request away."""

from llmserve_planner.errors import LlmserveError


class Unavailable(LlmserveError):
    """No instance can take a request now."""


class Overloaded(LlmserveError):
    """Too much work is queued already. It should have cleared after `retry_after_s`."""

    def __init__(self, message: str, retry_after_s: float) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s
