"""What a plan keeps of the machine that it was made for, so that `up` needs no catalogue."""

from llmserve_planner.errors import LlmserveError
from llmserve_planner.families import detect_family, find_family
from llmserve_planner.machine import Core, Machine, Node, Processor, group_by
from llmserve_planner.plan import CoreGroup, Plan, Topology
from llmserve_planner.prediction import digest


def topology_of(machine: Machine, family: str = "") -> Topology:
    detected = detect_family(machine.processor)
    groups = group_by(
        machine.cores, lambda core: (core.socket, machine.home_node(core), core.l3, core.kind)
    )
    return Topology(
        cpu_model=machine.processor.name,
        cpu_family=family or (detected.title if detected else "unknown"),
        groups=[
            CoreGroup(
                socket=socket,
                node=node,
                cpus=[core.cpus[0] for core in cores],
                siblings=[cpu for core in cores for cpu in core.cpus[1:]],
            )
            for (socket, node, *_), cores in groups.items()
        ],
    )


def for_machine(plan: Plan, name: str, machine: Machine, family: str = "") -> Plan:
    """Marks a plan that was made on `machine` as one to be adopted by any machine like it."""
    return with_digest(
        plan.model_copy(update={"machine": name, "topology": topology_of(machine, family)}), machine
    )


def with_digest(plan: Plan, machine: Machine) -> Plan:
    """Vouches that the plan's prediction holds for it as it now stands."""
    predicted = plan.predicted.model_copy(update={"digest": digest(plan, machine)})
    return plan.model_copy(update={"predicted": predicted})


def recorded_machine(topology: Topology) -> Machine:
    """With one thread a core, and memory of unknown size."""
    cores = [
        Core((cpu,), group.socket, l3, group.node)
        for l3, group in enumerate(topology.groups)
        for cpu in group.cpus
    ]
    nodes = [
        Node(node, tuple(core.cpus[0] for core in own), None, None)
        for node, own in group_by(cores, lambda core: core.node or 0).items()
    ]
    return Machine(tuple(cores), tuple(nodes), Processor(topology.cpu_model))


def is_family(processor: Processor, title: str) -> bool:
    """As far as can be told: Axion and Graviton 4 are detected alike, as are all unknown CPUs."""
    try:
        return detect_family(processor) == detect_family(find_family(title).processor())
    except LlmserveError:
        return detect_family(processor) is None
