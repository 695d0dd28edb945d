"""An offer set against a model and a traffic: its layouts, and guesses at what they hold."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from llmserve_planner.candidates import Workings
from llmserve_planner.cloud.capacity_bound import Ideal
from llmserve_planner.cloud.hardware import offer_machine, offer_profile
from llmserve_planner.cloud.offers import Offer
from llmserve_planner.cost import CostModel
from llmserve_planner.deployment import RATE, TPOT, TTFT, Bounds, Seat, rate_margin
from llmserve_planner.layouts import Layout
from llmserve_planner.memory import Budget, memory_budget
from llmserve_planner.options import Option, find_options
from llmserve_planner.problem import Problem
from llmserve_planner.queueing import lone_tpot_s
from llmserve_planner.request import PlanRequest
from llmserve_planner.sizing import Sizing
from llmserve_planner.traffic import Traffic

_IDLE_SHARE = 1e-3  # of a layout's steady rate: at this, requests hardly ever meet
_PRECISION = 1.02


@dataclass(eq=False)
class Hardware:
    """What sizes share if they differ only in memory or price."""

    costs: CostModel
    ideal: Ideal
    workings: Workings = field(default_factory=Workings)
    seated: dict[Layout, list[Seat]] = field(default_factory=dict)


@dataclass(eq=False)
class Size:
    offer: Offer
    hardware: Hardware
    budget: Budget
    _sizings: list[Sizing]  # of any machine, for their traffic and contexts

    @property
    def traffic(self) -> Traffic:
        return self._sizings[0].traffic

    @property
    def holds_weights(self) -> bool:
        footprint = self.hardware.costs.footprint
        return max(footprint.weights_bytes, footprint.conversion_bytes) <= self.budget.total_bytes

    @cached_property
    def options(self) -> list[Option]:
        """All that `plan` may try."""
        return [option for options in self.option_lists() for option in options]

    def option_lists(self) -> Iterator[list[Option]]:
        """With a useful context; then with the least, if that makes room for something new."""
        yield self._first_options
        if self._later_options:
            yield self._later_options

    def ceiling_per_s(self, tpot_s: float) -> float:
        hopes = self.hardware.workings.hopes
        return max((hopes.ceiling_per_s(option, tpot_s) for option in self.options), default=0.0)

    def hoped_rate_per_s(self, bounds: Bounds, asked_per_s: float) -> float:
        """Above this, the planner's guesses rule every layout out. 0 if they do so even idle."""
        hopes = self.hardware.workings.hopes
        ceilings = {option: hopes.ceiling_per_s(option, bounds.tpot_s) for option in self.options}
        best = 0.0
        for option in sorted(ceilings, key=ceilings.__getitem__, reverse=True):
            if (high := ceilings[option]) <= best:
                break
            if hopes.ttft_p95_s(option, high) <= bounds.ttft_s:
                return high
            low = best or min(high * _IDLE_SHARE, asked_per_s)
            if hopes.ttft_p95_s(option, low) > bounds.ttft_s:
                continue
            while high > low * _PRECISION:
                middle = math.sqrt(low * high)
                late = hopes.ttft_p95_s(option, middle) > bounds.ttft_s
                low, high = (low, middle) if late else (middle, high)
            best = high
        return best

    def ruled_out(self, bounds: Bounds, rate_per_s: float) -> str:
        """The limit for which the guesses refuse a rate."""
        if self.ceiling_per_s(bounds.tpot_s) >= rate_per_s:
            return TTFT
        return TPOT if self.ceiling_per_s(math.inf) >= rate_per_s else RATE

    def idle_times(self) -> Iterator[Bounds]:
        """What each layout could promise with next to no load."""
        for option in self.options:
            unit = next(iter(option.counts)).seat.unit
            ttft_s = self.hardware.workings.hopes.ttft_p95_s(option, 1e-9)
            yield Bounds(ttft_s, lone_tpot_s(unit, self.traffic) * rate_margin(unit.spread))

    @cached_property
    def _first_options(self) -> list[Option]:
        return self._find_options(self._sizings[0])

    @cached_property
    def _later_options(self) -> list[Option]:
        first = self._first_options
        if len(self._sizings) == 1 or (first and all(map(_has_room_to_spare, first))):
            return []
        later = self._find_options(self._sizings[1])
        return later if _batches(later) != _batches(first) else []

    def _find_options(self, sizing: Sizing) -> list[Option]:
        costs = self.hardware.costs
        own = replace(sizing, footprint=costs.footprint, budget=self.budget)
        return list(find_options(costs, own, self.hardware.seated)) if self.holds_weights else []


def make_sizes(
    request: PlanRequest, config: Mapping[str, Any], offers: Iterable[Offer]
) -> list[Size]:
    sizes: list[Size] = []
    shared: dict[Hashable, Hardware] = {}
    first: Problem | None = None
    for offer in offers:
        machine, profile = offer_machine(offer), offer_profile(offer, request.backend)
        first = first or Problem(request, config, machine, profile, trace=request.trace)
        key = offer.name if offer.captured_machine else (machine.cores, profile)
        if key not in shared:
            costs = CostModel(machine, replace(first.costs.footprint, profile=profile))
            shared[key] = Hardware(costs, Ideal(costs, first.sizings[0].traffic))
        sizes.append(Size(offer, shared[key], memory_budget(machine), first.sizings))
    return sizes


def _has_room_to_spare(option: Option) -> bool:
    """Then no layout is a near miss either: from one to the next, instances at most double."""
    role = next(iter(option.counts))
    return role.sizing.holds(role.room_bytes // 2, role.batches[-1], 512)


def _batches(options: list[Option]) -> list[int]:
    return [max(next(iter(option.counts)).largest_batches.values()) for option in options]
