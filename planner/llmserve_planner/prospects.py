"""Which layouts are worth simulating under a rate, and in what order."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from llmserve_planner.cost import StepCost
from llmserve_planner.deployment import Bounds, rate_margin
from llmserve_planner.options import Option, Role
from llmserve_planner.queueing import queued_ttft_p95_s, steady_rate_per_s
from llmserve_planner.simulated_instance import Unit

TIE = 0.98  # smaller differences are below what the cost model can tell
BORDER_TIE = 0.96  # crossing a border must gain more than this, as its cost is the least certain
# Random arrivals hold about 0.8 to 0.97 of the steady rate. A lucky median may pass it a little.
STEADY_ERROR = 1.02
_QUEUE_SHORTFALL = 1.25  # the least by which decodes lengthen a queue of prompts, as a rule


@dataclass
class Hopes:
    """The best that layouts can promise, margin included. They are kept, for one traffic."""

    _rates_per_s: dict[tuple[Unit, int, int, float], float] = field(default_factory=dict)
    _ttfts_s: dict[tuple[StepCost, int, float], float] = field(default_factory=dict)

    def ceilings_by_step(self, role: Role, tpot_s: float) -> dict[int, float]:
        """What one instance can promise at most with each step size, in requests a second."""
        margin, rates = rate_margin(role.seat.unit.spread), {}
        for step, batch in role.largest_batches.items():
            if (key := (role.seat.unit, batch, step, tpot_s)) not in self._rates_per_s:
                unit = role.seat.sized(batch, step, 0)
                self._rates_per_s[key] = steady_rate_per_s(
                    unit, role.sizing.traffic, tpot_s / margin
                )
            rates[step] = self._rates_per_s[key] * STEADY_ERROR / margin
        return rates

    def ceiling_per_s(self, option: Option, tpot_s: float) -> float:
        counts = option.counts.items()
        return sum(
            count * max(self.ceilings_by_step(role, tpot_s).values()) for role, count in counts
        )

    def ttft_p95_s(self, option: Option, rate_per_s: float) -> float:
        """As if every instance were as quick as the quickest."""
        role = max(option.counts, key=lambda one: one.seat.resources.cores)
        cost, margin = role.seat.unit.cost, rate_margin(role.seat.unit.spread)
        if (key := (cost, len(option.roles), rate_per_s * margin)) not in self._ttfts_s:
            self._ttfts_s[key] = margin * queued_ttft_p95_s(role.sizing.traffic, *key)
        return self._ttfts_s[key]


class Prospects:
    """The layouts that the guesses do not rule out. Each is handed out once."""

    def __init__(
        self, options: list[Option], hopes: Hopes, bounds: Bounds, rate_per_s: float
    ) -> None:
        self._ceilings: dict[Option, float] = {}
        self.strain: dict[Option, float] = {}  # 1: just at the rate's or the TTFT's limit
        for option in options:
            if (ceiling := hopes.ceiling_per_s(option, bounds.tpot_s)) < rate_per_s:
                continue
            if (lateness := hopes.ttft_p95_s(option, rate_per_s) / bounds.ttft_s) <= 1:
                self._ceilings[option] = ceiling
                self.strain[option] = max(rate_per_s / ceiling, lateness * _QUEUE_SHORTFALL)

    def __bool__(self) -> bool:
        return bool(self._ceilings)

    def take_roomiest(self) -> Option:
        """The one that can take most. Of equals, the nearest knit and the fewest instances."""
        near = list(self._within(BORDER_TIE, list(self._ceilings)))
        least_reach = min(one.layout.reach for one in near)
        near = [one for one in near if one.layout.reach == least_reach]
        choice = min(
            self._within(TIE, near), key=lambda one: (len(one.roles), one.layout.placements[0].smt)
        )
        del self._ceilings[choice]
        return choice

    def take_safest(self) -> Option:
        choice = min(self._ceilings, key=self.strain.__getitem__)
        del self._ceilings[choice]
        return choice

    def _within(self, tie: float, options: list[Option]) -> Iterator[Option]:
        floor = max(self._ceilings[one] for one in options) * tie
        return (one for one in options if self._ceilings[one] >= floor)
