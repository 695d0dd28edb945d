"""Refuses JSON of an absurd shape before it is parsed, which nothing can interrupt."""

from itertools import accumulate

from llmserve.api.errors import ApiError
from llmserve.api.limits import MAX_CONTAINERS, MAX_NESTING

_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = {ord("["): 1, ord("]"): -1}


def check_shape(source: bytes) -> None:
    if source.count(b"[") + source.count(b"{") <= MAX_NESTING:  # nearly every body
        return
    brackets = _brackets(source)
    depths = accumulate(_STEPS[bracket] for bracket in brackets[: 2 * MAX_CONTAINERS])
    if max(depths, default=0) > MAX_NESTING:
        raise ApiError(f"The body's JSON is nested too deeply: over {MAX_NESTING}. Flatten it.")
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise ApiError(
            f"The body has over {MAX_CONTAINERS:,} arrays and objects. Send less at a time."
        )


def _brackets(source: bytes) -> bytes:
    """Those outside strings, all made square. Each pass runs in C."""
    unescaped = source.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_AS_BRACKETS, _ALL_BUT_MARKS).replace(b'""', b"")
    return b"".join(marks.split(b'"')[::2])
