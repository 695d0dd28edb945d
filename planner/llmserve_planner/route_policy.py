"""Which instance gets a request. The router runs this, and a simulation can predict with it."""

from collections.abc import Sequence
from typing import NamedTuple


class Candidate(NamedTuple):
    """An instance, as it stands towards one new request."""

    prefill_tokens: int  # this prompt's tokens that the instance has not cached
    queued_tokens: int  # other prompts' tokens that it has yet to compute
    requests: int  # running and waiting
    max_batch: int
    kv_has_room: bool  # for this prompt, after those queued
    prefill_tokens_per_s: float
    step_s: float  # of a step that only decodes
    request_s: float  # from a typical request's first token to its last
    last_chosen: int  # any number that grows with time


def first_token_delay_s(candidate: Candidate) -> float:
    """Estimate the time to first token. It need only be good enough to rank instances."""
    # Every request already there adds a token to the step that this one joins.
    tokens = candidate.prefill_tokens + candidate.queued_tokens + candidate.requests
    delay_s = tokens / candidate.prefill_tokens_per_s
    if not candidate.requests:
        return delay_s
    must_leave = max(
        candidate.requests - candidate.max_batch + 1, 0 if candidate.kv_has_room else 1
    )
    between_departures_s = candidate.request_s / min(candidate.requests, candidate.max_batch)
    return delay_s + candidate.step_s / 2 + must_leave * between_departures_s


def choose_instance(candidates: Sequence[Candidate]) -> int:
    """The index of the one that will give the first token soonest.

    Equals take turns, which spreads conversations over all the caches.
    """
    ranks = [(first_token_delay_s(candidate), candidate.last_chosen) for candidate in candidates]
    return ranks.index(min(ranks))
