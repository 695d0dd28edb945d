"""`llmserve status`."""


def status() -> None:
    """Show how a running server does."""
