"""The layouts that fit in memory, and the batch and step sizes that each can be given."""

from bisect import bisect_left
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
from llmserve_planner.traffic import Traffic

BATCHES = (1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128)
# In order of preference. Longer steps stall the streams; shorter ones pay fixed costs more often.
_STEP_TOKENS = (256, 512, 128, 1024)
_SAME_PACE = 1.03


def _step_sizes(batch: int) -> list[int]:
    return [size for size in _STEP_TOKENS if size >= 2 * batch] or [2 * batch]


def _batches(sizing: Sizing) -> Sequence[int]:
    return [sizing.request.batch] if sizing.request.batch else BATCHES


def _largest_batches(sizing: Sizing, room_bytes: int) -> dict[int, int]:
    batches = _batches(sizing)

    def count_fitting(step: int) -> int:
        def too_large(batch: int) -> bool:
            return 2 * batch > step or not sizing.holds(room_bytes, batch, step)

        return bisect_left(batches, True, key=too_large)

    counts = {step: count_fitting(step) for step in _step_sizes(batches[0])}
    return {step: batches[count - 1] for step, count in counts.items() if count}


@dataclass(frozen=True, eq=False)
class Role:
    """Instances with the same speed and room."""

    seat: Seat
    room_bytes: int
    sizing: Sizing
    largest_batches: dict[int, int]  # for each step size that fits, in order of preference

    def step_sizes(self, batch: int) -> list[int]:
        holds = self.sizing.holds
        return [size for size in _step_sizes(batch) if holds(self.room_bytes, batch, size)]

    @cached_property
    def estimates(self) -> dict[int, Estimate]:
        """For each batch size that fits, smallest first."""
        sizing, estimates = self.sizing, {}
        for batch in _batches(sizing):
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


class Seating:
    """Layouts and their seats, kept for machines that differ only in how much memory they have."""

    def __init__(self, costs: CostModel) -> None:
        self.costs = costs
        self._layouts: dict[int, list[Layout]] = {}
        self._seats: dict[Layout, tuple[list[Seat], list[int]]] = {}

    def layouts(self, sizing: Sizing, processes: int) -> list[Layout]:
        if processes not in self._layouts:
            asked = sizing.request.instances, sizing.request.cores_per_instance
            found = enumerate_layouts(self.costs.machine, sizing.budget, *asked, processes)
            self._layouts[processes] = found
        return self._layouts[processes]

    def context_may_matter(self, useful: Sizing, least: Sizing) -> bool:
        """Whether the layouts seen so far could fit otherwise with the lesser context."""
        batches, pool = _batches(useful), useful.least_kv_tokens(1)
        unaffected = next((b for b in batches if least.least_kv_tokens(b) >= pool), batches[-1])
        low = least.least_bytes(batches[0], min(_step_sizes(batches[0])))
        high = useful.least_bytes(unaffected, max(_step_sizes(unaffected)))
        layouts = (layout for own in self._layouts.values() for layout in own)
        return any(low <= room < high for layout in layouts for room in set(useful.rooms(layout)))

    def seats(self, layout: Layout, traffic: Traffic) -> tuple[list[Seat], list[int]]:
        """The distinct ones, and which of them each instance has."""
        if (known := self._seats.get(layout)) is None:
            crew, kinds = Crew(layout.front_end_processes), dict[Seat, int]()
            seats = seat_instances(self.costs, layout.placements, traffic, crew)
            indices = [kinds.setdefault(seat, len(kinds)) for seat in seats]
            known = self._seats[layout] = list(kinds), indices
        return known


def find_options(
    costs: CostModel, sizing: Sizing, seating: Seating | None = None
) -> Iterator[Option]:
    seating = seating or Seating(costs)
    layouts = seating.layouts(sizing, 1)
    options: list[Option] = []
    if (processes := choose_processes(costs, sizing, layouts)) > 1:
        options += _fitting(seating, sizing, seating.layouts(sizing, processes))
    yield from options or _fitting(seating, sizing, layouts)


def _fitting(seating: Seating, sizing: Sizing, layouts: list[Layout]) -> Iterator[Option]:
    if seating.costs.smt_may_gain:
        layouts = layouts + [layout.with_smt() for layout in layouts]
    for layout in dict.fromkeys(map(sizing.without_full_nodes, layouts)):
        rooms = sizing.rooms(layout)
        largest = {room: _largest_batches(sizing, room) for room in set(rooms)}
        if all(largest.values()):
            seats, kinds = seating.seats(layout, sizing.traffic)
            keys = list(zip(kinds, rooms, strict=True))
            roles = {key: Role(seats[key[0]], key[1], sizing, largest[key[1]]) for key in set(keys)}
            yield Option(layout, [roles[key] for key in keys])
