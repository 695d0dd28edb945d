"""The layouts that fit in memory, and the batch and step sizes that each can be given."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from llmserve_planner.cost import CostModel
from llmserve_planner.deployment import Seat, seat_instances
from llmserve_planner.estimate import Estimate, estimate
from llmserve_planner.front_end import Crew
from llmserve_planner.front_end_choice import choose_processes
from llmserve_planner.layouts import Layout, enumerate_layouts
from llmserve_planner.plan import InstancePlan
from llmserve_planner.sizing import Sizing

BATCHES = (1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128)
# In order of preference. Longer steps stall the streams; shorter ones pay fixed costs more often.
_STEP_TOKENS = (256, 512, 128, 1024)
_SAME_PACE = 1.03


def _step_sizes(batch: int) -> list[int]:
    return [size for size in _STEP_TOKENS if size >= 2 * batch] or [2 * batch]


@dataclass(frozen=True, eq=False)
class Role:
    """Instances with the same speed and room."""

    seat: Seat
    room_bytes: int
    sizing: Sizing

    def step_sizes(self, batch: int) -> list[int]:
        holds = self.sizing.holds
        return [size for size in _step_sizes(batch) if holds(self.room_bytes, batch, size)]

    @property
    def batches(self) -> Sequence[int]:
        """Those that are wanted, whether they fit or not."""
        return [self.sizing.request.batch] if self.sizing.request.batch else BATCHES

    @cached_property
    def largest_batches(self) -> dict[int, int]:
        """For each step size that fits."""
        largest: dict[int, int] = {}
        for batch in reversed(self.batches):
            if not largest.keys() >= set(_step_sizes(batch)):
                largest = dict.fromkeys(self.step_sizes(batch), batch) | largest
        return largest

    @property
    def steps(self) -> list[int]:
        """The step sizes that fit, in order of preference."""
        return [size for size in _STEP_TOKENS if size in self.largest_batches] or [
            *self.largest_batches
        ]

    @cached_property
    def estimates(self) -> dict[int, Estimate]:
        """For each batch size that fits, smallest first."""
        sizing, estimates = self.sizing, {}
        for batch in self.batches:
            if sizes := self.step_sizes(batch):
                unit = self.seat.sized(batch, sizes[0], sizing.least_kv_tokens(batch))
                estimates[batch] = estimate(unit, sizing.traffic)
        return estimates


@dataclass(frozen=True, eq=False)
class Rung:
    """A batch size for each role of an option. All keep about the pace of the commonest."""

    option: "Option"
    batches: dict[Role, int]  # the commonest role first
    estimate: Estimate  # the sum of the throughputs, and the worst of the times

    @property
    def batch(self) -> int:
        return next(iter(self.batches.values()))

    @property
    def step_sizes(self) -> list[int]:
        return next(iter(self.batches)).step_sizes(self.batch)

    def size_instances(self, step_tokens: int) -> tuple[list[InstancePlan], int]:
        """The instances with their KV pools, and the context that all of them can hold."""
        sizes, context = self.sizes(step_tokens)
        instances = [
            InstancePlan(
                cpus=place.cpus,
                memory_nodes=list(place.memory_nodes),
                max_batch=sizes[role][0],
                step_tokens=sizes[role][1],
                kv_tokens=sizes[role][2],
            )
            for place, role in zip(self.option.layout.placements, self.option.roles, strict=True)
        ]
        return instances, context

    def sizes(self, step_tokens: int) -> tuple[dict[Role, tuple[int, int, int]], int]:
        """Each role's batch, step and KV tokens, and the context."""
        steps = {
            role: min(role.step_sizes(batch), key=lambda size: abs(size - step_tokens))
            for role, batch in self.batches.items()
        }
        context = min(
            role.sizing.longest_context(role.room_bytes, batch, steps[role])
            for role, batch in self.batches.items()
        )
        return {
            role: (batch, step, role.sizing.kv_tokens(role.room_bytes, batch, step, context))
            for (role, batch), step in zip(self.batches.items(), steps.values(), strict=True)
        }, context


@dataclass(frozen=True, eq=False)
class Option:
    layout: Layout
    roles: list[Role]  # one for each instance

    @cached_property
    def counts(self) -> dict[Role, int]:
        """The commonest role first."""
        return dict(Counter(self.roles).most_common())

    @cached_property
    def rungs(self) -> list[Rung]:
        counts = self.counts
        main, *others = counts
        rungs = []
        for batch, pace in main.estimates.items():
            batches = {main: batch} | {role: _keeping(role, pace.tpot_s, batch) for role in others}
            parts = [(counts[role], role.estimates[size]) for role, size in batches.items()]
            whole = Estimate(
                sum(count * part.output_tokens_per_s for count, part in parts),
                max(part.tpot_s for _, part in parts),
                max(part.least_ttft_s for _, part in parts),
            )
            rungs.append(Rung(self, batches, whole))
        return rungs


def _keeping(role: Role, tpot_s: float, batch: int) -> int:
    """The largest batch with which a role keeps this pace, within reason."""
    keeping = (
        size
        for size, own in role.estimates.items()
        if own.tpot_s <= tpot_s * _SAME_PACE and size <= 2 * batch
    )
    return max(keeping, default=min(role.estimates))


def find_options(
    costs: CostModel, sizing: Sizing, seated: dict[Layout, list[Seat]] | None = None
) -> Iterator[Option]:
    """`seated` keeps work for another call with the same costs and traffic."""
    request, seated = sizing.request, {} if seated is None else seated
    asked = costs.machine, sizing.budget, request.instances, request.cores_per_instance
    layouts = enumerate_layouts(*asked)
    options: list[Option] = []
    if (processes := choose_processes(costs, sizing, layouts)) > 1:
        options += _fitting(costs, sizing, enumerate_layouts(*asked, processes), seated)
    yield from options or _fitting(costs, sizing, layouts, seated)


def _fitting(
    costs: CostModel, sizing: Sizing, layouts: list[Layout], seated: dict[Layout, list[Seat]]
) -> Iterator[Option]:
    if costs.smt_may_gain:
        layouts = layouts + [layout.with_smt() for layout in layouts]
    for layout in dict.fromkeys(map(sizing.without_full_nodes, layouts)):
        if (seats := seated.get(layout)) is None:
            crew = Crew(layout.front_end_processes)
            seats = seated[layout] = seat_instances(costs, layout.placements, sizing.traffic, crew)
        keys = list(zip(seats, sizing.rooms(layout), strict=True))
        roles: dict[tuple[Seat, int], Role] = {}
        own = [roles.setdefault(key, Role(*key, sizing)) for key in keys]
        if all(role.largest_batches for role in roles.values()):
            yield Option(layout, own)
