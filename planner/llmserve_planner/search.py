"""Ranks layouts by their estimates, and simulates the best to see which meet the targets."""

from collections.abc import Callable, Iterator
from itertools import islice

from llmserve_planner.candidates import Candidate as Candidate
from llmserve_planner.candidates import Workings
from llmserve_planner.deployment import Bounds
from llmserve_planner.options import Option, Rung
from llmserve_planner.prospects import BORDER_TIE, TIE
from llmserve_planner.rate_search import RateSearch, searched_rate
from llmserve_planner.sizing import Sizing

_ESTIMATE_ERROR = 1.15  # what the estimates put further out than this is not simulated
_FEWEST_SIMULATED = 3  # layouts, so that there are runners-up to show
_MOST_SIMULATED = 10
_QUICK_LAYOUTS = 3


class Search:
    def __init__(self, options: list[Option], sizing: Sizing) -> None:
        self.options, self.sizing = options, sizing
        self._rate_per_s = sizing.request.rate_per_s and searched_rate(sizing.request.rate_per_s)
        self._demand = (self._rate_per_s or 0) * sizing.traffic.output_tokens
        self._candidates: dict[tuple[Rung, int], Candidate] = {}
        self._workings = Workings()

    def meeting(self, bounds: Bounds) -> Iterator[Candidate]:
        """Each promising layout at its best batch size, the most promising first."""
        if self._rate_per_s:
            yield from RateSearch(self.options, self._workings, bounds, self._rate_per_s).meeting()
            return
        ladders = [rungs for option in self.options if (rungs := self.plausible(option, bounds))]
        ladders.sort(key=lambda rungs: -self._first_try(rungs, bounds).estimate.output_tokens_per_s)
        quickest = sorted(ladders, key=lambda rungs: rungs[0].estimate.least_ttft_s)
        best = found = 0.0
        for index, rungs in enumerate(ladders):
            hope = self._first_try(rungs, bounds).estimate.output_tokens_per_s
            if found >= _FEWEST_SIMULATED and hope < best * BORDER_TIE:
                return
            if index >= _MOST_SIMULATED and rungs not in quickest[:_QUICK_LAYOUTS] and found:
                continue
            if candidate := self._climb(rungs, bounds):
                best, found = max(best, candidate.rung.estimate.output_tokens_per_s), found + 1
                yield candidate

    def rank(self, bounds: Bounds) -> list[Candidate]:
        """Those that meet the targets: the choice first, then the rest by capacity."""
        if self._rate_per_s:
            found = list(islice(self.meeting(bounds), _FEWEST_SIMULATED))
            return found[:1] + sorted(found[1:], key=lambda one: -one.capacity_tokens_per_s)
        ranked = sorted(self.meeting(bounds), key=lambda one: -one.capacity_tokens_per_s)
        if not ranked:
            return []
        floor = ranked[0].capacity_tokens_per_s * BORDER_TIE
        near = [one for one in ranked if one.capacity_tokens_per_s >= floor]
        least_reach = min(one.layout.reach for one in near)
        near = [one for one in near if one.layout.reach == least_reach]
        floor = near[0].capacity_tokens_per_s * TIE
        # Of equals, fewer and wider instances answer a light load sooner, and need less memory.
        choice = min(
            (one for one in near if one.capacity_tokens_per_s >= floor),
            key=lambda one: (len(one.layout.placements), one.layout.placements[0].smt),
        )
        return [self._best_step(choice, bounds), *(one for one in ranked if one is not choice)]

    def quickest(self, bounds: Bounds, slowness: Callable[[Bounds], float]) -> Candidate | None:
        """Of those that meet the targets, the one whose TTFT and pace have the least slowness."""

        def hoped(rungs: list[Rung]) -> float:
            return slowness(Bounds(rungs[0].estimate.least_ttft_s, rungs[0].estimate.tpot_s))

        ladders = [rungs for option in self.options if (rungs := self.plausible(option, bounds))]
        tried = [
            self.meeting_at(rung, bounds)
            for rungs in sorted(ladders, key=hoped)[:_QUICK_LAYOUTS]
            # Under a rate, a larger batch shortens the queue and a smaller one keeps the pace.
            for rung in ([self._first_try(rungs, bounds), rungs[0]] if self._demand else rungs[:1])
        ]
        found = [one for one in tried if one] or list(self.meeting(bounds))
        best = min(found, key=lambda one: _slowness_of(one, slowness), default=None)
        return best and self._best_step(best, bounds)

    def nearest(self, bounds: Bounds) -> Candidate:
        """For a fixed layout that misses the targets."""
        candidates = [
            self._candidate(rung, size)
            for option in self.options[:_QUICK_LAYOUTS]
            for rung in option.rungs
            for size in rung.step_sizes
        ]
        return min(
            candidates,
            key=lambda one: _slowness_of(
                one, lambda own: max(own.ttft_s / bounds.ttft_s, own.tpot_s / bounds.tpot_s)
            ),
        )

    def plausible(self, option: Option, bounds: Bounds) -> list[Rung]:
        """The batch sizes that the estimates do not rule out, up to the last that gains."""
        rungs = [
            rung
            for rung in option.rungs
            if rung.estimate.least_ttft_s <= bounds.ttft_s * _ESTIMATE_ERROR
            and rung.estimate.output_tokens_per_s >= self._demand
        ]
        paced = [rung for rung in rungs if rung.estimate.tpot_s <= bounds.tpot_s * _ESTIMATE_ERROR]
        if self._demand:  # the batch is seldom full, so its pace when full rules nothing out
            alone_s = option.roles[0].seat.unit.cost.decode_s[1]
            return rungs if paced or alone_s <= bounds.tpot_s else []
        floor = max((rung.estimate.output_tokens_per_s for rung in paced), default=0) * TIE
        while paced and paced[-1].estimate.output_tokens_per_s < floor:
            paced.pop()
        return paced

    def meeting_at(self, rung: Rung, bounds: Bounds) -> Candidate | None:
        candidates = (self._candidate(rung, size) for size in rung.step_sizes)
        return next((one for one in candidates if not one.missed(bounds)), None)

    def _first_try(self, rungs: list[Rung], bounds: Bounds) -> Rung:
        """The largest that should keep its pace when full, as a burst under a rate will make it."""
        return next(
            (rung for rung in reversed(rungs) if rung.estimate.tpot_s <= bounds.tpot_s), rungs[0]
        )

    def _climb(self, rungs: list[Rung], bounds: Bounds) -> Candidate | None:
        """More busy clients make every time longer."""
        low, high, found = 0, len(rungs) - 1, None
        index = rungs.index(self._first_try(rungs, bounds))
        while low <= high:
            rung = rungs[index]
            if candidate := self.meeting_at(rung, bounds):
                low, found = index + 1, candidate
            else:
                high = index - 1
            index = (low + high + 1) // 2
        return found

    def _best_step(self, choice: Candidate, bounds: Bounds) -> Candidate:
        """Of the step sizes that serve most, the one with the shortest TTFT."""
        tried = (self._candidate(choice.rung, size) for size in choice.rung.step_sizes)
        meeting = [one for one in tried if not one.missed(bounds)]
        floor = max(one.capacity_tokens_per_s for one in meeting) * TIE
        meeting = [one for one in meeting if one.capacity_tokens_per_s >= floor]
        least_s = min(one.promise.ttft_p95_s for one in meeting)
        return next(one for one in meeting if one.promise.ttft_p95_s * TIE <= least_s)

    def _candidate(self, rung: Rung, step_tokens: int) -> Candidate:
        if (rung, step_tokens) not in self._candidates:
            deployment = self._workings.deploy(rung, step_tokens)
            candidate = Candidate(rung, step_tokens, deployment, self._rate_per_s)
            self._candidates[rung, step_tokens] = candidate
        return self._candidates[rung, step_tokens]


def _slowness_of(candidate: Candidate, slowness: Callable[[Bounds], float]) -> float:
    promise = candidate.promise
    return slowness(Bounds(promise.ttft_p95_s, promise.tpot_s))
