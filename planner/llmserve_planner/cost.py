"""How long a step takes: a roofline, under the bandwidth caps of cores, links and nodes."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from llmserve_planner.layouts import Placement
from llmserve_planner.machine import Core, Machine
from llmserve_planner.memory import Footprint
from llmserve_planner.profiles import HardwareProfile, Profile


@dataclass(frozen=True)
class Resources:
    """What one instance has while all of them run."""

    cores: float  # in fast cores
    read_gb_s: float
    read_limit: str  # the cap that sets `read_gb_s`
    barrier_s: float


# A path to memory: its kind, and which one of that kind.
_Path = tuple[str, Hashable]


def share_machine(
    machine: Machine, placements: Sequence[Placement], profile: Profile
) -> list[Resources]:
    """Each path to memory is shared among the cores that read through it, by their traffic."""
    hardware = profile.hardware
    traffic = [_traffic(machine, place, hardware) for place in placements]
    load: defaultdict[_Path, float] = defaultdict(float)
    for paths in traffic:
        for path, cores in paths.items():
            load[path] += cores
    per_core_gb_s = {path: _capacity_gb_s(machine, path, hardware) / load[path] for path in load}
    users = Counter(core.cpus for place in placements for core in place.cores)  # SMT siblings

    shares = []
    for place, paths in zip(placements, traffic, strict=True):
        # Work is claimed in chunks, so the cores' own links add up. Memory is interleaved evenly,
        # so the slowest node, or the way to it, holds back the whole instance.
        width = len(place.cores)
        caps = {"core": width * min(hardware.core_gb_s, profile.backend.max_core_gb_s)}
        for path, cores in paths.items():
            kind = path[0]
            if kind == "CCD link":
                caps[kind] = caps.get(kind, 0) + cores * per_core_gb_s[path]
            else:
                caps[kind] = min(caps.get(kind, math.inf), width * per_core_gb_s[path])
        limit = min(caps, key=caps.__getitem__)
        speed = sum(
            (hardware.slow_core_share if core.kind else 1) / users[core.cpus]
            for core in place.cores
        )
        # Rounded, so that like instances compare equal.
        shares.append(
            Resources(speed, round(caps[limit], 6), limit, _barrier_s(place.cores, hardware))
        )
    return shares


def _link(core: Core, hardware: HardwareProfile) -> tuple[int, int]:
    return core.socket, (core.l3 or 0) // hardware.l3s_per_link


def _traffic(machine: Machine, place: Placement, hardware: HardwareProfile) -> dict[_Path, float]:
    """How many cores' worth of this instance's reads take each path."""
    paths: defaultdict[_Path, float] = defaultdict(float)
    part = 1 / len(place.memory_nodes)
    for core in place.cores:
        if hardware.link_gb_s:
            paths["CCD link", _link(core, hardware)] += 1
        for node in place.memory_nodes:
            paths["node", node] += part
            if machine.is_remote(core, node):
                paths["socket link", core.socket] += part
    return paths


def _capacity_gb_s(machine: Machine, path: _Path, hardware: HardwareProfile) -> float:
    kind, which = path
    if kind == "CCD link":
        # A virtual machine may show all of a socket's CCDs as one L3.
        cores = [core for core in machine.cores if _link(core, hardware) == which]
        whole_socket = len(cores) == sum(core.socket == cores[0].socket for core in machine.cores)
        links = math.ceil(len(cores) / hardware.link_cores) if whole_socket else 1
        return (hardware.link_gb_s or 0) * links
    if kind == "socket link":
        return hardware.socket_gb_s * hardware.remote_share
    nodes_on = Counter(socket for sockets in machine.node_sockets.values() for socket in sockets)
    own = next(sockets for node, sockets in machine.node_sockets.items() if node == which)
    # A node whose socket is hidden from us counts as half of one.
    return hardware.socket_gb_s * (sum(1 / nodes_on[socket] for socket in own) or 0.5)


def _barrier_s(cores: Sequence[Core], hardware: HardwareProfile) -> float:
    if len({core.socket for core in cores}) > 1:
        hop_s = hardware.cross_socket_barrier_s
    elif len({core.l3 for core in cores}) > 1:
        hop_s = hardware.cross_l3_barrier_s
    else:
        hop_s = hardware.barrier_s
    return hop_s * math.log2(len(cores))


@dataclass(frozen=True)
class StepCost:
    """One instance's step time. Counts may be fractions, to stand for an average step."""

    footprint: Footprint
    resources: Resources

    def seconds(
        self,
        decodes: float,
        decode_context: float,
        prefill_tokens: float = 0,
        prefill_context: float = 0,
        first_tokens: float = 0,
    ) -> float:
        """Contexts are means over the tokens computed. `first_tokens`: prefills that end here."""
        unit = self._unit
        tokens, sampled = decodes + prefill_tokens, decodes + first_tokens
        layers_read_s = unit.layers_read_s * min(unit.all_experts, max(1, tokens))
        layers_s = max(tokens * unit.layers_token_s, layers_read_s)
        head_s = max(sampled * unit.head_token_s, min(1, sampled) * unit.head_read_s)
        attention_s = decodes * decode_context * max(unit.attend_s, unit.kv_read_s)
        attention_s += prefill_tokens * prefill_context * unit.attend_s
        return unit.fixed_s + layers_s + head_s + attention_s + sampled * unit.sample_s

    @cached_property
    def _unit(self) -> "_UnitCosts":
        footprint, resources = self.footprint, self.resources
        shape, backend = footprint.shape, footprint.profile.backend
        gmacs = backend.bf16_gmacs if footprint.weights == "bf16" else backend.int8_gmacs
        mac_s = 1e-9 / (gmacs * resources.cores)
        attention_mac_s = 1e-9 / (backend.attention_gmacs * resources.cores)
        byte_s = 1e-9 / resources.read_gb_s
        layer_s = backend.layer_s + backend.barriers_per_layer * resources.barrier_s
        active_bytes = footprint.layers_bytes(shape.active_experts)
        return _UnitCosts(
            fixed_s=backend.step_s + shape.layers * layer_s,
            layers_token_s=shape.matrix_parameters(shape.active_experts) * mac_s,
            layers_read_s=active_bytes * byte_s,
            all_experts=footprint.layers_bytes(shape.experts) / active_bytes,
            head_token_s=shape.head_parameters * mac_s,
            head_read_s=footprint.head_bytes * byte_s,
            attend_s=2 * shape.layers * shape.q_width * attention_mac_s,
            kv_read_s=footprint.kv_token_bytes * byte_s,
            sample_s=shape.vocab * backend.logit_s / resources.cores,
        )


@dataclass(frozen=True)
class _UnitCosts:
    fixed_s: float  # a step's barriers and bookkeeping
    layers_token_s: float  # one token's arithmetic in the layers' matrices
    layers_read_s: float  # reading the matrices that one token uses
    all_experts: float  # how many times more a large batch reads; 1 for a dense model
    head_token_s: float
    head_read_s: float
    attend_s: float  # one token attending to one position
    kv_read_s: float  # reading one position
    sample_s: float
