"""Seats teams of given sizes on a machine's cores, across as few borders as can be."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import product
from operator import add, le, mul
from typing import NamedTuple

from llmserve_planner.layouts import Span
from llmserve_planner.machine import Core, Machine, group_by

# The exact search takes the square of this. A planner's teams come in two or three sizes, and have
# far fewer selections; a plan that was edited into many sizes is seated greedily.
_MOST_SELECTIONS = 2_000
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

    def with_room(self, seats: int) -> Iterator["_Region"]:
        if self.spare >= seats:
            yield self
            for part in self.parts:
                yield from part.with_room(seats)


def pack(
    teams: Sequence[Team], seats: Sequence[Core], machine: Machine, spread: bool
) -> list[list[Core]]:
    """The seats of each team. A core that is listed twice seats two threads.

    `spread`: where it costs nothing, use every L3 and node, for their bandwidth.
    """
    order = sorted(range(len(teams)), key=lambda index: -teams[index].seats)
    regions = _choose_regions([teams[index] for index in order], _regions(seats, machine), spread)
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


def _choose_regions(teams: list[Team], whole: _Region, spread: bool) -> list[_Region]:
    """Teams fit as long as no region is overbooked. The widest come first."""

    def cost(regions: list[_Region]) -> int:
        return sum(region.cost(team) for team, region in zip(teams, regions, strict=True))

    least = sum(min(region.cost(team) for region in whole.with_room(team.seats)) for team in teams)
    best = min((_greedy(teams, whole, one) for one in (spread, False)), key=cost)
    counts = Counter(teams)
    if cost(best) == least or math.prod(n + 1 for n in counts.values()) > _MOST_SELECTIONS:
        return best
    _, pairs = _cheapest(whole, counts)[tuple(counts.values())]
    regions = group_by(pairs, lambda pair: pair[0])
    return min(best, [regions[team].pop()[1] for team in teams], key=cost)


def _greedy(teams: list[Team], whole: _Region, spread: bool) -> list[_Region]:
    def rank(team: Team, region: _Region) -> tuple[int, list[float]]:
        path = list(region.with_ancestors())
        if spread:
            return region.cost(team), [-one.spare / len(one.seats) for one in reversed(path)]
        return region.cost(team), [one.spare for one in path]

    chosen = []
    for team in teams:
        chosen.append(min(whole.with_room(team.seats), key=partial(rank, team)))
        chosen[-1].take(team.seats)
    for team, region in zip(teams, chosen, strict=True):
        region.take(-team.seats)
    return chosen


# For each selection, as a count of each kind of team: its least cost, and where each then sits.
_Table = dict[tuple[int, ...], tuple[int, tuple[tuple[Team, _Region], ...]]]


def _cheapest(region: _Region, counts: Counter[Team]) -> _Table:
    """Every selection that the region can hold: those of its parts, and teams across them."""
    most, widths = tuple(counts.values()), [team.seats for team in counts]
    nothing: _Table = {(0,) * len(most): (0, ())}

    def combined(first: _Table, second: _Table) -> _Table:
        table: _Table = {}
        for (one, (cost, pairs)), (other, (more, others)) in product(first.items(), second.items()):
            both = tuple(map(add, one, other))
            if both in table:
                if cost + more < table[both][0]:
                    table[both] = cost + more, pairs + others
            elif all(map(le, both, most)) and sum(map(mul, both, widths)) <= len(region.seats):
                table[both] = cost + more, pairs + others
        return table

    across = [
        {
            tuple(n * (one == team) for one in counts): (
                n * region.cost(team),
                ((team, region),) * n,
            )
            for n in range(min(count, len(region.seats) // team.seats) + 1)
        }
        for team, count in counts.items()
    ]
    return reduce(combined, [*(_cheapest(part, counts) for part in region.parts), *across], nothing)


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
