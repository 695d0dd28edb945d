"""The root of the exception tree."""


class LlmserveError(Exception):
    """A refusal. Its message names the cause and the remedy, and is shown without a traceback."""
