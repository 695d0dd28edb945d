"""The text side's refusals of one request."""

from llmserve_planner.errors import LlmserveError


class PromptError(LlmserveError):
    """These messages cannot be made into a prompt for this model."""


class FarTooLong(LlmserveError):
    """Tokenising was given up, because the start of the text is already far over the limit."""

    def __init__(self, limit_tokens: int, counted_tokens: int) -> None:
        super().__init__(
            f"The maximum context length is {limit_tokens} tokens. However, the start of the "
            f"prompt alone has about {counted_tokens} tokens. Shorten it."
        )
