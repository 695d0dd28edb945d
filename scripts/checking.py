"""How the deployment scripts state what they have seen, and wait for it."""

import time
from collections.abc import Callable
from typing import TypeVar

PATIENCE_S = 300.0

T = TypeVar("T")


class CheckFailed(Exception):
    pass


def require(condition: object, claim: str) -> None:
    if not condition:
        raise CheckFailed(claim)
    print(f"ok    {claim}", flush=True)


def wait_for(what: str, condition: Callable[[], T | None], interval_s: float = 0.1) -> T:
    deadline_s = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        if time.monotonic() > deadline_s:
            raise CheckFailed(f"waited {PATIENCE_S:g} s for {what}")
        time.sleep(interval_s)
    return result
