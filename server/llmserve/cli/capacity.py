"""`llmserve capacity`."""


def capacity() -> None:
    """Say which cloud machines to rent, and how many."""
