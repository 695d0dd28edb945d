"""The latency targets in force: the user's, and defaults that give way where they must."""

import math

from llmserve_planner.request import PlanRequest
from llmserve_planner.search import Bounds, Option

DEFAULT_TARGETS = Bounds(ttft_s=3.0, tpot_s=0.2)  # five tokens a second is about reading speed
# A default that cannot be met becomes this many times the best possible, leaving room to batch.
_RELAXATION = 2


def given_targets(request: PlanRequest) -> Bounds:
    return Bounds(request.ttft_s or math.inf, request.tpot_s or math.inf)


def best_possible(options: list[Option], bounds: Bounds) -> Bounds:
    """The lowest TTFT, and apart from it the lowest time per token, within `bounds`."""
    bests = []
    for option in options:
        roles = [
            [one.service for one in role.settings if not one.missed(bounds)]
            for role in set(option.roles)
        ]
        if all(roles):
            ttft_s = max(min(service.ttft_p95_s for service in role) for role in roles)
            tpot_s = max(min(service.tpot_s for service in role) for role in roles)
            bests.append(Bounds(ttft_s, tpot_s))
    return Bounds(*map(min, zip(*bests, strict=True)))


def settle_targets(options: list[Option], request: PlanRequest) -> Bounds:
    """Whatever the user's own targets allow, the result allows too."""
    bounds = given_targets(request)
    if request.tpot_s is None:
        best_s = best_possible(options, bounds).tpot_s
        bounds = bounds._replace(tpot_s=_default_or_relaxed(DEFAULT_TARGETS.tpot_s, best_s))
    if request.ttft_s is None:
        best_s = best_possible(options, bounds).ttft_s
        bounds = bounds._replace(ttft_s=_default_or_relaxed(DEFAULT_TARGETS.ttft_s, best_s))
    return bounds


def _default_or_relaxed(default_s: float, best_s: float) -> float:
    if best_s <= default_s or math.isinf(best_s):
        return default_s
    return float(f"{best_s * _RELAXATION:.2g}")
