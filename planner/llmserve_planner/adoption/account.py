"""Tells the user what adoption did to a plan."""

from collections import Counter
from collections.abc import Iterator

from llmserve_planner.adoption.cores import planned_places
from llmserve_planner.adoption.packing import span_of
from llmserve_planner.adoption.record import is_family, recorded_machine
from llmserve_planner.layouts import Span
from llmserve_planner.machine import Machine
from llmserve_planner.plan import Plan, Topology
from llmserve_planner.units import format_count, format_ids, format_seconds

_LISTED_INSTANCES = 8
_BORDERS = {Span.L3S: "L3s", Span.NODES: "NUMA nodes", Span.SOCKETS: "sockets"}


def describe_changes(
    plan: Plan, moved: Plan, adopted: Plan, machine: Machine, alike: bool
) -> Iterator[str]:
    """`moved` is the plan on this machine's cores, before its memory was fitted."""
    assert plan.topology and adopted.topology
    if alike:
        yield f"The plan for {plan.machine} finds the {_shape(adopted.topology)} that it expects."
    else:
        yield (
            f"The plan for {plan.machine} expects {_shape(plan.topology)}, and this machine has "
            f"{_shape(adopted.topology)}."
        )
    if not is_family(machine.processor, plan.topology.cpu_family):
        yield (
            f"The plan is for {_cpu(plan.topology)}, and this machine has {_cpu(adopted.topology)}."
        )
    yield _numbers(plan, adopted)
    yield from _compromises(plan, adopted, recorded_machine(plan.topology), machine)
    yield from _shrinkage(moved, adopted)


def describe_prediction(plan: Plan, adopted: Plan) -> Iterator[str]:
    was, now, targets = plan.predicted, adopted.predicted, adopted.targets
    yield (
        f"Predicted again ({now.basis}): p95 TTFT {format_seconds(now.ttft_p95_s)}, "
        f"{format_seconds(now.tpot_s)} a token and up to {now.max_rate_per_s:.3g} requests a "
        f"second. The plan said {format_seconds(was.ttft_p95_s)}, {format_seconds(was.tpot_s)} "
        f"and {was.max_rate_per_s:.3g}."
    )
    misses = now.ttft_p95_s > (targets.ttft_s or now.ttft_p95_s)
    misses |= now.tpot_s > (targets.tpot_s or now.tpot_s)
    if misses or now.max_rate_per_s < 0.999 * (adopted.workload.rate_per_s or 0):
        yield "That misses the plan's targets. `llmserve plan`, run here, may find a better layout."


def _shape(topology: Topology) -> str:
    groups = topology.groups
    cores = format_count(sum(len(group.cpus) for group in groups), "core")
    nodes = format_count(len({group.node for group in groups}), "NUMA node")
    return f"{cores} in {format_count(len(groups), 'L3 domain')} and {nodes}"


def _cpu(topology: Topology) -> str:
    return topology.cpu_model if topology.cpu_family == "unknown" else topology.cpu_family


def _numbers(plan: Plan, adopted: Plan) -> str:
    def numbers(one: Plan) -> object:
        return [(sorted(i.cpus), i.memory_nodes) for i in one.instances], one.front_end_cpus

    if numbers(plan) == numbers(adopted):
        return "The plan's CPU and node numbers hold here."
    lines = [
        f"instance {index}: CPUs {format_ids(was.cpus)} -> {format_ids(now.cpus)}, "
        f"nodes {format_ids(was.memory_nodes)} -> {format_ids(now.memory_nodes)}"
        for index, (was, now) in enumerate(zip(plan.instances, adopted.instances, strict=True))
    ]
    if len(lines) > _LISTED_INSTANCES:
        lines[_LISTED_INSTANCES - 1 :] = [f"and {len(lines) - _LISTED_INSTANCES + 1} more"]
    if plan.front_end_cpus or adopted.front_end_cpus:
        was, now = (format_ids(one.front_end_cpus) or "shared" for one in (plan, adopted))
        lines.append(f"front end: CPUs {was} -> {now}")
    return "The plan is renumbered:" + "".join(f"\n  {line}" for line in lines)


def _compromises(plan: Plan, adopted: Plan, planned: Machine, machine: Machine) -> Iterator[str]:
    places = planned_places(plan, planned)
    teams = [[machine.core_of[cpu] for cpu in one.cpus] for one in adopted.instances]
    pairs = list(enumerate(zip(places, teams, strict=True)))
    for span, border in _BORDERS.items():
        if wider := [
            i
            for i, (was, now) in pairs
            if span_of(was.cores, planned) < span_of(now, machine) == span
        ]:
            yield f"Across {border} here, for want of a better place: {_instances(wider)}."
    if mixed := [i for i, (_, now) in pairs if len({core.kind for core in now}) > 1]:
        yield f"On both fast and slow cores, for want of enough of one kind: {_instances(mixed)}."
    if pooled := [
        i
        for i, (was, now) in pairs
        if len(was.memory_nodes) == 1
        and not set(adopted.instances[i].memory_nodes) <= set(map(machine.home_node, now))
    ]:
        yield f"With memory on other nodes, as their own have too little: {_instances(pooled)}."
    threads = Counter(core for _, (was, now) in pairs if not was.smt for core in now)
    if doubled := sum(count > 1 for count in threads.values()):
        yield (
            f"There are too few cores, so threads share {format_count(doubled, 'core')} as SMT "
            "siblings, which is much slower."
        )
    if single := [i for i, (was, now) in pairs if was.smt and len(now) == len(set(now))]:
        yield f"With one thread a core, as SMT cannot be used here: {_instances(single)}."
    working = {core for team in teams for core in team}
    kept = {machine.core_of[cpu] for cpu in adopted.front_end_cpus} - working
    reserved = set(plan.front_end_cpus).difference(*(one.cpus for one in plan.instances))
    if len(kept) < len(reserved):
        yield f"Of the front end's {format_count(len(reserved), 'core')}, {len(kept)} can be kept."
    planned_idle = len(planned.cores) - sum(len(place.cores) for place in places) - len(reserved)
    if (
        idle := min(len(machine.cores), machine.max_busy_threads) - len(working | kept)
    ) > planned_idle:
        yield f"The plan leaves {format_count(idle, 'core')} idle. `llmserve plan` here would not."


def _shrinkage(moved: Plan, adopted: Plan) -> Iterator[str]:
    def sizes(plan: Plan) -> dict[str, int]:
        return {
            "KV tokens": sum(one.kv_tokens for one in plan.instances),
            "max_context": plan.max_context,
            "batch slots": sum(one.max_batch for one in plan.instances),
        }

    was, now = sizes(moved), sizes(adopted)
    if cuts := [f"{name} {was[name]:,} -> {now[name]:,}" for name in was if was[name] != now[name]]:
        yield f"Less memory is free than the plan needs, so it is cut: {', '.join(cuts)}."


def _instances(indices: list[int]) -> str:
    return f"instance{'s' * (len(indices) > 1)} {format_ids(indices)}"
