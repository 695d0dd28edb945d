"""Which of the real CPUs each instance of a plan gets, and which the front end."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from llmserve_planner.adoption.packing import Team, pack, span_of
from llmserve_planner.errors import LlmserveError
from llmserve_planner.layouts import Placement
from llmserve_planner.machine import Core, Machine, group_by
from llmserve_planner.plan import Plan
from llmserve_planner.units import format_count, format_ids


@dataclass(frozen=True)
class Seating:
    cpus: list[list[int]]  # of each instance
    front_end_cpus: list[int]
    nodes: dict[int, int] | None = None  # the real node for each planned one, if the two are alike


def planned_places(plan: Plan, planned: Machine) -> list[Placement]:
    """An instance that names any SMT sibling is taken to use all the threads of its cores."""
    assert plan.topology
    siblings = {cpu for group in plan.topology.groups for cpu in group.siblings}
    places = []
    for index, instance in enumerate(plan.instances):
        cores = tuple(planned.core_of[cpu] for cpu in instance.cpus if cpu in planned.core_of)
        others = set(instance.cpus) - planned.core_of.keys()
        if not cores or len(others) % len(cores) or others - siblings:
            raise _unlisted(f"Instance {index}", others - siblings or others)
        places.append(Placement(cores, tuple(instance.memory_nodes), smt=bool(others)))
    if unlisted := set(plan.front_end_cpus) - planned.core_of.keys() - _working(plan):
        raise _unlisted("The front end", unlisted)
    uses = Counter(core for place in places for core in place.cores)
    if shared := [core.cpus[0] for core, count in uses.items() if count > 1]:
        raise LlmserveError(
            f"CPUs {format_ids(shared)} are in more than one instance. Edit the plan, or run "
            "`llmserve plan` again."
        )
    return places


def _unlisted(who: str, cpus: set[int]) -> LlmserveError:
    return LlmserveError(
        f"{who} names CPUs {format_ids(cpus)}, which are not among the cores of the plan's "
        "topology. Use the `cpus` that it lists; or delete the plan's `machine` line, to use this "
        "machine's own numbers."
    )


def _working(plan: Plan) -> set[int]:
    return {cpu for instance in plan.instances for cpu in instance.cpus}


def seatings(plan: Plan, planned: Machine, machine: Machine) -> Iterator[Seating]:
    """The best first. Later ones use fewer nodes, and so fewer copies of the weights."""
    places = planned_places(plan, planned)
    reserved = [planned.core_of[cpu] for cpu in plan.front_end_cpus if cpu not in _working(plan)]
    threads, most = sum(len(place.cores) for place in places), machine.max_busy_threads
    if threads > min(most, len(machine.cpus)):
        raise _too_few_cpus(plan, threads, machine)
    smt = [place.smt and machine.can_use_smt for place in places]
    # An instance needs a core more than the front end does.
    spare = max(0, min(most, len(machine.cores)) - threads)

    def seating(
        seated: list[list[Core]], front_end: Sequence[Core]
    ) -> tuple[list[list[int]], list[int]]:
        unused = {core: iter(core.cpus) for core in machine.cores}
        cpus = [
            sorted(chain(*(c.cpus for c in cores)) if both else (next(unused[c]) for c in cores))
            for cores, both in zip(seated, smt, strict=True)
        ]
        front_end_cpus = sorted(core.cpus[0] for core in front_end)
        if not front_end and most < len(machine.cpus):  # left to float, it would exceed the quota
            front_end_cpus = sorted(chain(*cpus))
        return cpus, front_end_cpus

    if twins := _twins(planned, machine):
        seated = [[twins[core] for core in place.cores] for place in places]
        nodes = {planned.home_node(core): machine.home_node(twin) for core, twin in twins.items()}
        yield Seating(*seating(seated, [twins[core] for core in reserved[:spare]]), nodes)
        return
    seats = _seats(machine, threads)
    smt = [both and len(seats) == len(machine.cores) for both in smt]
    teams = [Team(len(place.cores), span_of(place.cores, planned)) for place in places]
    for spread in (True, False):
        seated = pack(teams, seats, machine, spread)
        taken = set(chain(*seated))
        left = [core for core in reversed(machine.cores) if core not in taken]
        left.sort(key=lambda core: -core.kind)
        yield Seating(*seating(seated, left[: min(spare, len(reserved))]))


def _twins(planned: Machine, machine: Machine) -> dict[Core, Core] | None:
    """The real core for each planned one, if the machines differ in nothing but their numbers."""
    (shape, cores), (real_shape, real_cores) = _in_order(planned), _in_order(machine)
    one_kind = len({core.kind for core in machine.cores}) == 1
    if shape != real_shape or not (
        one_kind or planned.cpus == sorted(c.cpus[0] for c in real_cores)
    ):
        return None
    return dict(zip(cores, real_cores, strict=True))


def _in_order(machine: Machine) -> tuple[object, list[Core]]:
    """Its sockets, nodes and L3s by size alone, and its cores in that order."""
    nodes = group_by(machine.cores, machine.home_node).values()
    by_socket = group_by(nodes, lambda cores: min(core.socket for core in cores)).values()
    sockets = [[sorted(_l3s(cores), key=len) for cores in own] for own in by_socket]

    def sizes(l3s: list[list[Core]]) -> list[int]:
        return list(map(len, l3s))

    sockets = [sorted(own, key=sizes) for own in sockets]
    sockets.sort(key=lambda own: list(map(sizes, own)))
    shape = [list(map(sizes, own)) for own in sockets]
    return shape, [core for own in sockets for l3s in own for l3 in l3s for core in l3]


def _l3s(cores: Sequence[Core]) -> list[list[Core]]:
    return list(group_by(cores, lambda core: (core.socket, core.node, core.l3, core.kind)).values())


def _seats(machine: Machine, threads: int) -> list[Core]:
    """Each core once; and again, from each L3 in turn, only for threads that get no core."""
    siblings = [
        [core for rank in range(1, len(machine.cpus)) for core in l3 if rank < len(core.cpus)]
        for l3 in _l3s(machine.cores)
    ]
    in_turn = [core for turn in zip_longest(*siblings) for core in turn if core]
    seats = [*machine.cores, *in_turn[: max(0, threads - len(machine.cores))]]
    return sorted(seats, key=lambda core: core.cpus)


def _too_few_cpus(plan: Plan, threads: int, machine: Machine) -> LlmserveError:
    has = f"{format_count(len(machine.cpus), 'CPU')} that may be used ({format_ids(machine.cpus)})"
    wider = "widen its cpuset"
    if machine.max_busy_threads < len(machine.cpus):
        has, wider = f"a CPU quota of {machine.cpu_quota:g}", "raise the quota"
    return LlmserveError(
        f"This machine is too small for a plan for {plan.machine}: the instances have "
        f"{format_count(threads, 'thread')}, and it has {has}. Run the plan on {plan.machine}, "
        f"{wider}, or plan for this machine with `llmserve plan`, without --machine."
    )
