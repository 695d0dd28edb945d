"""How many machines of one size hold a rate: a range that narrows, cheapest evidence first."""

import math
from collections.abc import Iterator

from llmserve_planner.candidates import Candidate
from llmserve_planner.cloud.capacity_answer import Stage
from llmserve_planner.cloud.capacity_size import Size
from llmserve_planner.deployment import RATE, TPOT, TTFT, Bounds
from llmserve_planner.rate_search import RateSearch, searched_rate

MEMORY = "memory"

# Of the rate that the guesses allow. Most machines hold a little over nine tenths of it.
_SHARES_TRIED = (0.94, 0.88, 0.8, 0.7, 0.55, 0.4, 0.2, 0.05, 1e-3)


class Fleet:
    """Each machine gets an equal share of the rate, as random arrivals of its own.

    The counts tried depend on this size alone, so filters never change its answer.
    """

    def __init__(self, size: Size, bounds: Bounds, rate_per_s: float) -> None:
        self.size, self.bounds, self.rate_per_s = size, bounds, rate_per_s
        self.stage: Stage = "bounded"
        self.fewest = 1  # fewer do not hold the rate
        self.enough: int | None = None
        self.choice: Candidate | None = None  # on each of `enough` machines
        self.obstacle: str | None = None  # why no count will do
        self.hoped_per_s = 0.0  # for a machine, by the guesses at its layouts
        self._missed: str | None = None  # by the last count that was simulated in vain
        self._counts: Iterator[int] = iter(())
        ideal = size.hardware.ideal
        if not size.holds_weights:
            self.obstacle = MEMORY
        elif ideal.times.tpot_s > bounds.tpot_s:
            self.obstacle = TPOT
        elif ideal.times.ttft_s > bounds.ttft_s:
            self.obstacle = TTFT
        else:
            self.fewest = self._count(ideal.rate_per_s(bounds.tpot_s))

    @property
    def settled(self) -> bool:
        return self.fewest == self.enough

    @property
    def one_fewer_misses(self) -> str | None:
        """Of a settled fleet."""
        if self.fewest == 1:
            return None
        return self._missed or self.size.ruled_out(self.bounds, self.share_per_s(self.fewest - 1))

    def share_per_s(self, count: int) -> float:
        return searched_rate(self.rate_per_s / count)

    def narrow(self) -> None:
        if self.stage == "bounded":
            self._estimate()
        elif self.enough:
            self._simulate((self.fewest + self.enough) // 2)
        elif count := next((count for count in self._counts if count >= self.fewest), None):
            self._simulate(count)
        else:
            self.obstacle = TPOT if self._missed == TPOT else TTFT

    def _estimate(self) -> None:
        size, self.stage = self.size, "estimated"
        if not size.options:
            self.obstacle = MEMORY
        elif not (hoped_per_s := size.hoped_rate_per_s(self.bounds, self.rate_per_s)):
            self.obstacle = TTFT if size.ceiling_per_s(self.bounds.tpot_s) else TPOT
        else:
            # The ideal's count only orders the work: from here on, the planner's own guesses rule.
            self.hoped_per_s, self.fewest = hoped_per_s, self._count(hoped_per_s)
            self._counts = (self._count(hoped_per_s * share) for share in _SHARES_TRIED)

    def _simulate(self, count: int) -> None:
        """As `Problem` does for `plan`."""
        self.stage, misses = "simulated", set[str]()
        rate_per_s = self.share_per_s(count)
        for options in self.size.option_lists:
            search = RateSearch(options, self.size.hardware.workings, self.bounds, rate_per_s)
            if choice := next(search.meeting(), None):
                self.enough, self.choice = count, choice
                return
            misses.update(why for _, why in search.misses)
        self.fewest = count + 1
        # A batch that is too small misses the TTFT, whichever limit keeps it small.
        missed = next((why for why in (TPOT, RATE, TTFT) if why in misses), None)
        self._missed = missed or self.size.ruled_out(self.bounds, rate_per_s)

    def _count(self, each_per_s: float) -> int:
        return max(1, math.ceil(self.rate_per_s / each_per_s))
