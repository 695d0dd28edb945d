"""An offer as the planner sees any machine: its topology, its speeds, and how sure those are."""

from dataclasses import dataclass, replace
from functools import lru_cache

from llmserve_planner.calibrated import measured_profile
from llmserve_planner.catalog import load_config
from llmserve_planner.cloud.offers import Offer
from llmserve_planner.families import CpuFamily, detect_family, find_family
from llmserve_planner.machine import Core, Machine, Node, Processor
from llmserve_planner.plan import BackendName
from llmserve_planner.profiles import Profile, estimate_profile

# Assumed: what the firmware, the kernel and an idle system keep of the memory that is sold.
_SYSTEM_SHARE = 0.04
_SYSTEM_BYTES = 400 * 2**20


@lru_cache(maxsize=1024)
def offer_machine(offer: Offer) -> Machine:
    """Freshly booted. First threads are numbered before their siblings, as Linux mostly does."""
    if offer.captured_machine:
        return offer.captured_machine
    count = offer.cores
    cores = tuple(
        Core(
            cpus=tuple(range(index, count * offer.threads_per_core, count)),
            socket=index * offer.sockets // count,
            l3=index * offer.l3_domains // count,
            node=index * offer.numa_nodes // count,
        )
        for index in range(count)
    )
    memory_bytes = int(offer.memory_gib * 2**30)
    free_bytes = max(0, int(memory_bytes * (1 - _SYSTEM_SHARE)) - _SYSTEM_BYTES)
    nodes = tuple(
        Node(
            id=node,
            cpus=tuple(sorted(cpu for core in cores if core.node == node for cpu in core.cpus)),
            memory_bytes=memory_bytes // offer.numa_nodes,
            free_bytes=free_bytes // offer.numa_nodes,
        )
        for node in range(offer.numa_nodes)
    )
    return Machine(cores, nodes, _processor(offer), free_bytes=free_bytes)


def offer_profile(offer: Offer, backend: BackendName) -> Profile:
    """A calibration of another back end still gives the bandwidths."""
    seen, family = offer.calibration, offer_family(offer)
    if seen and seen.backend == backend:
        return measured_profile(seen)
    profile = estimate_profile(_processor(offer), backend, family)
    if seen:
        return replace(profile, hardware=measured_profile(seen).hardware)
    if family is None:
        return profile
    clock = ((offer.host and offer.host.ghz) or family.ghz) / family.ghz
    rates = profile.backend
    return replace(
        profile,
        hardware=replace(profile.hardware, socket_gb_s=_socket_gb_s(offer, family)),
        backend=replace(
            rates,
            int8_gmacs=rates.int8_gmacs * clock,
            bf16_gmacs=rates.bf16_gmacs * clock,
            attention_gmacs=rates.attention_gmacs * clock,
        ),
    )


def offer_family(offer: Offer) -> CpuFamily | None:
    """None only for a captured machine with a CPU that the tables lack."""
    if not offer.captured_machine:
        return find_family(offer.family)
    return detect_family(offer.captured_machine.processor)


def has_amx(offer: Offer) -> bool:
    return "amx_int8" in (_processor(offer).flags or ())


def _processor(offer: Offer) -> Processor:
    if offer.captured_machine:
        return offer.captured_machine.processor
    return find_family(offer.family).processor(offer.cpu_model)


def _socket_gb_s(offer: Offer, family: CpuFamily) -> float:
    """What the offer can read on each of its sockets."""
    host = offer.host
    whole_gb_s = (host and host.socket_gb_s) or family.socket_gb_s
    if offer.memory_channels or offer.memory_mt_s:
        transfers = (offer.memory_channels or family.channels) * (offer.memory_mt_s or family.mt_s)
        whole_gb_s = family.socket_gb_s * transfers / (family.channels * family.mt_s)
    if host is None:
        return whole_gb_s
    # It reaches only the channels of its own nodes, and competes for them with other tenants.
    nodes_share = min(1.0, offer.numa_nodes / offer.sockets / host.nodes)
    own = offer.cores / offer.sockets
    others = max(0.0, host.cores * nodes_share - own)
    load: float = load_config("cloud_hosts")["neighbour_load"]
    return whole_gb_s * nodes_share * own / (own + load * others)


@dataclass(frozen=True)
class ErrorRange:
    """The real speed is likely to lie between `low` and `high` times the predicted one."""

    low: float
    high: float
    measured: bool  # whether the back end was calibrated on this very machine
    reason: str  # a sentence for the user


def error_range(offer: Offer, backend: BackendName) -> ErrorRange:
    if offer.calibration and offer.calibration.backend == backend:
        return ErrorRange(0.85, 1.15, True, "Calibrated on this machine.")
    return ErrorRange(0.65, 1.35, False, "Estimated.")
