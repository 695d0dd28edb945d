"""The text side's refusal of one request."""

from llmserve_planner.errors import LlmserveError


class PromptError(LlmserveError):
    """These messages cannot be made into a prompt for this model."""
