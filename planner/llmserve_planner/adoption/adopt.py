"""Adoption as a whole: cores, then memory, then whether the prediction still holds."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llmserve_planner.adoption.account import describe_changes, describe_prediction
from llmserve_planner.adoption.cores import Seating, seatings
from llmserve_planner.adoption.pools import fit_memory, smallest
from llmserve_planner.adoption.record import is_family, recorded_machine, topology_of, with_digest
from llmserve_planner.cloud.hardware import offer_profile
from llmserve_planner.cloud.offers import catalogue
from llmserve_planner.errors import LlmserveError
from llmserve_planner.host_check import check_plan, memory_shortfall
from llmserve_planner.machine import Machine
from llmserve_planner.memory import Footprint, memory_budget, memory_use
from llmserve_planner.model_shape import ModelShape
from llmserve_planner.plan import Plan
from llmserve_planner.prediction import digest
from llmserve_planner.profiles import Profile, estimate_profile


@dataclass(frozen=True)
class Adoption:
    plan: Plan  # checked, and in this machine's numbers
    notes: list[str]  # what was done


def adopt_plan(
    plan: Plan,
    config: Mapping[str, Any],
    machine: Machine,
    profile: Profile | None = None,
    converted: bool = False,
) -> Adoption:
    """For a plan with a `machine`. `profile`: a calibration of this machine, if there is one."""
    if plan.topology is None:
        raise LlmserveError(
            f"The plan is for {plan.machine}, and has no topology. Run `llmserve plan --machine` "
            "again; or delete its `machine` line, to use its CPU numbers as they are."
        )
    planned = recorded_machine(plan.topology)
    sizes = profile or estimate_profile(machine.processor, plan.backend)
    footprint = Footprint(ModelShape.from_config(config), sizes, plan.weights, plan.kv_cache)
    seating, moved, fitted = _place(plan, planned, machine, footprint)
    same_cpu = is_family(machine.processor, plan.topology.cpu_family)
    topology = topology_of(machine, plan.topology.cpu_family if same_cpu else "")
    adopted = fitted.model_copy(update={"topology": topology})
    notes = list(describe_changes(plan, moved, adopted, machine, alike=bool(seating.nodes)))

    # The plan's own figures know a small VM's share of its host, which this machine cannot see.
    unedited = plan.predicted.digest == digest(plan, planned)
    as_planned = unedited and same_cpu and seating.nodes and _pace(plan) == _pace(adopted)
    if as_planned and not profile:
        use = memory_use(footprint, adopted.instances, adopted.front_end_processes)
        if fitted != moved:
            adopted = _with_predicted(adopted, memory_bytes=use.total_bytes)
        adopted = check_plan(with_digest(adopted, machine), config, machine, None, converted)
        return Adoption(adopted, notes)

    if (trace := plan.workload.trace) and not os.path.lexists(trace):
        notes.append(f"The plan's trace, {trace}, is not here, so its mean lengths are used.")
        workload = plan.workload.model_copy(update={"trace": None})
        adopted = adopted.model_copy(update={"workload": workload})
    offer = catalogue().get(plan.machine or "")
    if not profile and offer and same_cpu and offer.vcpus == len(machine.cpus):
        profile = offer_profile(offer, plan.backend)
    adopted = check_plan(_with_predicted(adopted, digest=None), config, machine, profile, converted)
    return Adoption(adopted, [*notes, *describe_prediction(plan, adopted)])


def _pace(plan: Plan) -> object:
    """All that bears on its speed, without the numbering. Only a trace uses spare KV blocks."""
    instances = [
        (len(one.cpus), len(one.memory_nodes), one.max_batch, plan.workload.trace and one.kv_tokens)
        for one in plan.instances
    ]
    return instances, len(plan.front_end_cpus), plan.front_end_processes


def _with_predicted(plan: Plan, **figures: object) -> Plan:
    return plan.model_copy(update={"predicted": plan.predicted.model_copy(update=figures)})


def _place(
    plan: Plan, planned: Machine, machine: Machine, footprint: Footprint
) -> tuple[Seating, Plan, Plan]:
    """The first seating and choice of nodes that memory allows: before shrinking, and after."""
    found = list(seatings(plan, planned, machine))
    pooled = any(len(instance.memory_nodes) > 1 for instance in plan.instances)
    tries = [
        (seating, _moved(plan, seating, nodes))
        for choices in zip(*(_node_choices(plan, one, machine) for one in found), strict=True)
        for seating, nodes in zip(found, choices, strict=True)
    ]
    # Sharing memory among nodes is the last resort, unless the plan did so too.
    for seating, moved in tries if pooled else tries[: len(found)]:
        if fit_memory(moved, machine, footprint) == moved:
            return seating, moved, moved
    for seating, moved in tries:
        if fitted := fit_memory(moved, machine, footprint):
            return seating, moved, fitted
    shortfall = memory_shortfall(smallest(tries[-1][1]), machine, footprint, headroom=0)
    raise LlmserveError(
        f"This machine has too little memory for a plan for {plan.machine}, even with the "
        f"smallest useful KV pools. {shortfall} Free some memory, run the plan on {plan.machine}, "
        "or plan for this machine with `llmserve plan`, without --machine."
    )


def _node_choices(plan: Plan, seating: Seating, machine: Machine) -> Iterator[list[list[int]]]:
    """Each instance's memory nodes: its cores' own, then ever more, for fewer copies of weights."""
    cores = [[machine.core_of[cpu] for cpu in cpus] for cpus in seating.cpus]
    own = [{machine.home_node(core) for core in team} for team in cores]
    real = seating.nodes or {}
    yield [
        sorted(map(real.__getitem__, nodes) if real.keys() >= set(nodes) else homes)
        for nodes, homes in zip((one.memory_nodes for one in plan.instances), own, strict=True)
    ]
    yield [
        sorted({machine.home_node(core) for core in machine.cores if core.socket in sockets})
        for sockets in ({core.socket for core in team} for team in cores)
    ]
    budget = memory_budget(machine)
    by_room = sorted(budget.node_bytes, key=lambda node: -budget.node_bytes[node])
    counts = range(1, len(by_room) + 1)
    yield [sorted(max((by_room[:n] for n in counts), key=budget.interleaved_bytes))] * len(cores)


def _moved(plan: Plan, seating: Seating, nodes: list[list[int]]) -> Plan:
    instances = [
        instance.model_copy(update={"cpus": cpus, "memory_nodes": own})
        for instance, cpus, own in zip(plan.instances, seating.cpus, nodes, strict=True)
    ]
    processes = plan.front_end_processes
    own_cores = set(seating.front_end_cpus).difference(*seating.cpus)
    if len(own_cores) < len(set(plan.front_end_cpus).difference(*(i.cpus for i in plan.instances))):
        processes = max(1, min(processes, len(own_cores) - 1))  # the router takes one
    changes = {"front_end_cpus": seating.front_end_cpus, "front_end_processes": processes}
    return plan.model_copy(update={"instances": instances, **changes})
