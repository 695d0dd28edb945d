"""Seats teams of given sizes on a machine's cores, across as few borders as can be."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llmserve_planner.layouts import Span
from llmserve_planner.machine import Core, Machine, group_by

# Bin packing is hard, but a plan's teams come in two or three sizes, so this is seldom reached.
_MOST_STEPS = 20_000
# Each cost outweighs the one before it on any number of instances that a machine holds.
_WEIGHT = 1024
_SLOW_CORES, _MIXED_KINDS = _WEIGHT**4, _WEIGHT**5


class Team(NamedTuple):
    seats: int
    span: Span  # the widest border that it was planned to cross


def span_of(cores: Sequence[Core], machine: Machine) -> Span:
    if len({machine.home_node(core) for core in cores}) > 1:
        return Span.SOCKETS if len({core.socket for core in cores}) > 1 else Span.NODES
    return Span.L3S if len({(core.socket, core.l3) for core in cores}) > 1 else Span.NONE


@dataclass(eq=False)
class _Region:
    """The machine, its cores of one kind, a socket, a node or an L3: each lies within the last."""

    seats: list[Core]
    span: Span
    kinds: set[int]
    spare: int
    parts: list["_Region"] = field(default_factory=list)
    parent: "_Region | None" = None

    def with_ancestors(self) -> Iterator["_Region"]:
        yield self
        if self.parent:
            yield from self.parent.with_ancestors()

    def take(self, seats: int) -> None:
        for region in self.with_ancestors():
            region.spare -= seats

    def cost(self, team: Team) -> int:
        kinds = _MIXED_KINDS if len(self.kinds) > 1 else _SLOW_CORES * (0 not in self.kinds)
        return kinds + (_WEIGHT ** int(self.span) if self.span > team.span else int(self.span))

    def shape(self) -> tuple[object, ...]:
        """Alike for regions that have the same room for what is yet to come."""
        parts = sorted(part.shape() for part in self.parts)
        return self.spare, self.span, min(self.kinds), max(self.kinds), *parts

    def with_room(self, seats: int) -> Iterator["_Region"]:
        """One of each kind: which of two like regions a team takes makes no difference."""
        if self.spare >= seats:
            yield self
            for first, *_ in group_by(self.parts, _Region.shape).values():
                yield from first.with_room(seats)


def pack(
    teams: Sequence[Team], seats: Sequence[Core], machine: Machine, spread: bool
) -> list[list[Core]]:
    """The seats of each team. A core that is listed twice seats two threads.

    `spread`: where it costs nothing, use every L3 and node, for their bandwidth.
    """
    order = sorted(range(len(teams)), key=lambda index: -teams[index].seats)
    regions = _Search([teams[index] for index in order], _regions(seats, machine)).run(spread)
    free = list(seats)
    seated: list[list[Core]] = [[] for _ in teams]
    # Narrow regions first: a team that may go anywhere in a wide one takes what is left.
    for index, region in sorted(zip(order, regions, strict=True), key=lambda x: len(x[1].seats)):
        seated[index] = _take_seats(region, teams[index].seats, free)
    return seated


def _regions(seats: Sequence[Core], machine: Machine) -> _Region:
    def build(own: list[Core], levels: list[Callable[[Core], Hashable]]) -> _Region:
        region = _Region(own, span_of(own, machine), {core.kind for core in own}, len(own))
        for depth, level in enumerate(levels):
            if len(groups := group_by(own, level)) > 1:
                region.parts = [build(group, levels[depth + 1 :]) for group in groups.values()]
                break
        for part in region.parts:
            part.parent = region
        return region

    # A virtual machine may show many sockets on one node.
    nodes_nest = len({(machine.home_node(core), core.socket) for core in seats}) == len(
        {machine.home_node(core) for core in seats}
    )
    return build(
        list(seats),
        [
            lambda core: core.kind,
            lambda core: core.socket if nodes_nest else None,
            machine.home_node,
            lambda core: (core.socket, core.l3),
        ],
    )


class _Search:
    """Branch and bound, widest team first. Teams fit while no region is overbooked."""

    def __init__(self, teams: list[Team], whole: _Region) -> None:
        self._teams, self._whole = teams, whole
        alone = {t: min(r.cost(t) for r in whole.with_room(t.seats)) for t in set(teams)}
        self._least = [sum(map(alone.__getitem__, teams[i:])) for i in range(len(teams) + 1)]
        self._best: tuple[int, list[_Region]] | None = None

    def run(self, spread: bool) -> list[_Region]:
        self._greedy(spread)
        self._greedy(spread=False)
        self._improve()
        assert self._best
        return self._best[1]

    def _choices(self, team: Team, spread: bool) -> list[_Region]:
        def rank(region: _Region) -> tuple[int, list[float]]:
            path = list(region.with_ancestors())
            if spread:
                return region.cost(team), [-one.spare / len(one.seats) for one in reversed(path)]
            return region.cost(team), [one.spare for one in path]

        return sorted(self._whole.with_room(team.seats), key=rank)

    def _greedy(self, spread: bool) -> None:
        chosen = []
        for team in self._teams:
            chosen.append(self._choices(team, spread)[0])
            chosen[-1].take(team.seats)
        pairs = list(zip(self._teams, chosen, strict=True))
        cost = sum(region.cost(team) for team, region in pairs)
        if self._best is None or cost < self._best[0]:
            self._best = cost, chosen
        for team, region in pairs:
            region.take(-team.seats)

    def _improve(self) -> None:
        reached: dict[tuple[object, ...], int] = {}  # the least cost at which each state was seen

        def place(chosen: list[_Region], cost: int) -> None:
            assert self._best
            index = len(chosen)
            if cost + self._least[index] >= self._best[0] or len(reached) >= _MOST_STEPS:
                return
            if index == len(self._teams):
                self._best = cost, chosen
                return
            if reached.get(state := (index, self._whole.shape()), cost + 1) <= cost:
                return
            reached[state] = cost
            team = self._teams[index]
            for region in self._choices(team, spread=False):
                region.take(team.seats)
                place([*chosen, region], cost + region.cost(team))
                region.take(-team.seats)

        place([], 0)


def _take_seats(region: _Region, count: int, free: list[Core]) -> list[Core]:
    """From as few of the region's parts as hold them, and the fastest."""
    if not region.parts:
        own = set(region.seats)
        taken = [core for core in free if core in own][:count]
        for core in taken:
            free.remove(core)
        return taken
    left = {part: sum(map(set(part.seats).__contains__, free)) for part in region.parts}
    taken = []
    while (needed := count - len(taken)) > 0:
        fastest = min(min(part.kinds) for part in left)
        parts = [part for part in left if min(part.kinds) == fastest]
        holding = [part for part in parts if left[part] >= needed]
        part = min(holding, key=left.__getitem__) if holding else max(parts, key=left.__getitem__)
        taken += _take_seats(part, min(needed, left.pop(part)), free)
    return taken
