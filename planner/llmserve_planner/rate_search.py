"""Finds layouts that hold a rate within the targets, in few simulations."""

from collections.abc import Iterator

from llmserve_planner.candidates import Candidate, Workings
from llmserve_planner.deployment import TPOT, TTFT, Bounds, rate_margin
from llmserve_planner.options import Option, Rung
from llmserve_planner.prospects import TIE, Prospects

_BATCHES_TRIED = 3  # for each layout and step size
_WIDEST_BATCH = 3  # times the first try: a larger one would fill only at a hopeless pace
_FEWEST_FAILURES = 2  # layouts that must miss before the search gives up
_MOST_FAILURES = 5
_LIKELY = 0.8  # below this strain, a layout is expected to hold


def searched_rate(rate_per_s: float) -> float:
    """A simulation near its limit may turn on the last digit, and 5/3 should plan as 1.667 does."""
    return float(f"{rate_per_s:.4g}")


class RateSearch:
    def __init__(
        self, options: list[Option], workings: Workings, bounds: Bounds, rate_per_s: float
    ) -> None:
        self._workings, self._bounds, self._rate_per_s = workings, bounds, rate_per_s
        self.prospects = Prospects(options, workings.hopes, bounds, rate_per_s)
        self.misses: list[tuple[Candidate, str]] = []  # each that was tried in vain, and why

    def meeting(self) -> Iterator[Candidate]:
        """The choice, and then runners-up."""
        prospects, failures, failed = self.prospects, 0, False
        while prospects and failures < _MOST_FAILURES:
            option = prospects.take_safest() if failed else prospects.take_roomiest()
            if failed and failures >= _FEWEST_FAILURES and prospects.strain[option] > _LIKELY:
                return
            candidate = self._fit(option)
            failed = candidate is None
            failures += failed
            if candidate:
                yield candidate

    def _fit(self, option: Option) -> Candidate | None:
        role = next(iter(option.counts))
        ceilings = self._workings.hopes.ceilings_by_step(role, self._bounds.tpot_s)
        best = max(ceilings.values())
        share = self._rate_per_s / self._workings.hopes.ceiling_per_s(option, self._bounds.tpot_s)

        def preferred(least_per_s: float) -> int:
            return next(size for size in ceilings if ceilings[size] >= least_per_s)

        # The usual step size, unless the rate is near its limit and another's is higher.
        step, tried = preferred(best * min(TIE, share / _LIKELY)), len(self.misses)
        if candidate := self._climb(option, step):
            return candidate
        last, missed = self.misses[-1]
        usual, long_prompt = preferred(0), role.sizing.traffic.long_prompt_tokens
        if any(why == TPOT for _, why in self.misses[tried:]):
            # The guess may have the wrong step size where a prompt takes several.
            other = usual if step != usual and long_prompt > usual else preferred(best * TIE)
            return self._climb(option, other) if other != step else None
        # Longer steps read the weights less often for a prompt, and allow more slots.
        rung = option.rungs[-1] if last.rung.batch == role.largest_batches[step] else last.rung
        longest = max(rung.step_sizes)
        splits = long_prompt + rung.batch > step
        return self._try(rung, longest) if missed == TTFT and splits and longest > step else None

    def _climb(self, option: Option, step_tokens: int) -> Candidate | None:
        """More slots shorten the TTFT, and fewer keep the pace."""
        role = next(iter(option.counts))
        rungs = [rung for rung in option.rungs if rung.batch <= role.largest_batches[step_tokens]]
        demand = self._rate_per_s * role.sizing.traffic.output_tokens
        rungs = [one for one in rungs if one.estimate.output_tokens_per_s >= demand] or rungs[-1:]
        index = self._first_batch(rungs, demand * rate_margin(role.seat.unit.spread))
        low, high = 0, sum(rung.batch <= _WIDEST_BATCH * rungs[index].batch for rung in rungs) - 1
        for attempt in range(_BATCHES_TRIED):
            if candidate := self._try(rungs[index], step_tokens):
                return candidate
            too_slow = self.misses[-1][1] == TPOT
            low, high = (low, index - 1) if too_slow else (index + 1, high)
            if low > high:
                break
            # If the largest does not shorten the queue enough, no other will.
            index = (low + high + 1) // 2 if too_slow or attempt else high
        return None

    def _first_batch(self, rungs: list[Rung], tokens_per_s: float) -> int:
        """The largest that keeps its pace when a burst fills it, if that carries the rate."""
        paced = sum(rung.estimate.tpot_s <= self._bounds.tpot_s for rung in rungs) - 1
        short = sum(rung.estimate.output_tokens_per_s < tokens_per_s for rung in rungs)
        return min(max(paced, short), len(rungs) - 1)

    def _try(self, rung: Rung, step_tokens: int) -> Candidate | None:
        step_tokens = min(rung.step_sizes, key=lambda size: abs(size - step_tokens))
        deployment = self._workings.deploy(rung, step_tokens)
        candidate = Candidate(rung, step_tokens, deployment, self._rate_per_s)
        if missed := candidate.missed(self._bounds):
            self.misses.append((candidate, missed))
            return None
        return candidate
