"""Tries every layout with every batch and step size, and ranks those that meet the targets."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from llmserve_planner.layouts import Layout, enumerate_layouts
from llmserve_planner.machine import Machine
from llmserve_planner.plan import InstancePlan
from llmserve_planner.prediction import Duty, assign_duties, combine
from llmserve_planner.queueing import Service
from llmserve_planner.sizing import Sizing

_BATCHES = (1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128)
# In order of preference. 512 keeps the kernels near their peak on a prompt longer than planned.
_STEP_TOKENS = (512, 256, 1024, 128)
_TIE = 0.98  # smaller differences are below what the cost model can tell
_BORDER_TIE = 0.95  # crossing a border must gain more than this, as its cost is the least certain


class Bounds(NamedTuple):
    """The targets in force."""

    ttft_s: float = math.inf
    tpot_s: float = math.inf


@dataclass(frozen=True)
class Setting:
    batch: int
    step_tokens: int
    service: Service  # under the planned load
    saturated: Service  # with every slot full

    def missed(self, bounds: Bounds) -> str | None:
        if self.service.overloaded:
            return "request rate"
        if self.service.tpot_s > bounds.tpot_s:
            return "time per token"
        return "TTFT" if self.service.ttft_p95_s > bounds.ttft_s else None


@dataclass(frozen=True, eq=False)
class Role:
    """Instances with the same speed and room, and the settings that fit in that room."""

    duty: Duty
    room_bytes: int
    settings: list[Setting]

    def choose(self, bounds: Bounds) -> Setting | None:
        meeting = [setting for setting in self.settings if not setting.missed(bounds)]
        # Under a rate, a burst fills the batch: prefer one that keeps its pace even then.
        steady = [setting for setting in meeting if setting.saturated.tpot_s <= bounds.tpot_s]
        if not steady:
            return min(meeting, key=lambda setting: setting.batch, default=None)
        best = max(setting.saturated.output_tokens_per_s for setting in steady)
        tied = [one for one in steady if one.saturated.output_tokens_per_s >= best * _TIE]
        return max(tied, key=lambda setting: setting.batch)


@dataclass(frozen=True)
class Option:
    """A layout that fits in memory."""

    layout: Layout
    roles: list[Role]  # one for each instance

    @property
    def capacity_tokens_per_s(self) -> float:
        """With no regard for latency."""
        return sum(
            count * max(setting.saturated.output_tokens_per_s for setting in role.settings)
            for role, count in Counter(self.roles).items()
        )

    def meets(self, bounds: Bounds) -> bool:
        return all(
            any(not setting.missed(bounds) for setting in role.settings) for role in set(self.roles)
        )


@dataclass(frozen=True)
class Candidate:
    """An option with its settings chosen."""

    option: Option
    settings: list[Setting]
    service: Service
    missed: str | None  # a target that no setting meets
    limit: str  # what keeps the batch from growing
    bottleneck: str

    @property
    def layout(self) -> Layout:
        return self.option.layout

    @property
    def capacity_tokens_per_s(self) -> float:
        return sum(setting.saturated.output_tokens_per_s for setting in self.settings)


def find_options(machine: Machine, sizing: Sizing) -> Iterator[Option]:
    request = sizing.request
    layouts = enumerate_layouts(
        machine, sizing.budget, request.instances, request.cores_per_instance
    )
    sizes = [
        (batch, step_tokens)
        for batch in ([request.batch] if request.batch else _BATCHES)
        for step_tokens in [size for size in _STEP_TOKENS if size >= 2 * batch] or [2 * batch]
    ]
    for layout in dict.fromkeys(map(sizing.without_full_nodes, layouts)):
        rooms = sizing.rooms(layout)
        fitting = {room: [one for one in sizes if sizing.holds(room, *one)] for room in set(rooms)}
        if not all(fitting.values()):
            continue
        duties = assign_duties(machine, layout.placements, sizing.footprint, sizing.workload)
        keys = list(zip(duties, rooms, strict=True))
        roles = {
            (duty, room): Role(duty, room, [_setting(sizing, duty, *one) for one in fitting[room]])
            for duty, room in set(keys)
        }
        yield Option(layout, [roles[key] for key in keys])


def _setting(sizing: Sizing, duty: Duty, batch: int, step_tokens: int) -> Setting:
    service = duty.serve_within(batch, step_tokens, sizing.least_kv_tokens(batch))
    return Setting(batch, step_tokens, service, duty.saturated(batch, step_tokens))


def rank(options: list[Option], bounds: Bounds, sizing: Sizing) -> list[Candidate]:
    """The choice first, then the rest that meet the targets by throughput, then the others."""
    candidates = sorted(
        (_settle(option, bounds, sizing) for option in options),
        key=lambda one: (
            bool(one.missed),
            -round(one.service.output_tokens_per_s, 3),
            -one.capacity_tokens_per_s,
        ),
    )
    leader = candidates[0]
    floor = leader.service.output_tokens_per_s * _BORDER_TIE
    near = [
        one
        for one in candidates
        if bool(one.missed) == bool(leader.missed) and one.service.output_tokens_per_s >= floor
    ]
    least_reach = min(one.layout.reach for one in near)
    near = [one for one in near if one.layout.reach == least_reach]
    floor = max(one.capacity_tokens_per_s for one in near) * _TIE
    # Of equals, fewer and wider instances answer a light load sooner, and need less memory.
    choice = min(
        (one for one in near if one.capacity_tokens_per_s >= floor),
        key=lambda one: len(one.settings),
    )
    return [choice, *(one for one in candidates if one is not choice)]


def _settle(option: Option, bounds: Bounds, sizing: Sizing) -> Candidate:
    counts = Counter(option.roles)
    chosen = {role: role.choose(bounds) or _nearest(role, bounds) for role in counts}
    missed = next(filter(None, (setting.missed(bounds) for setting in chosen.values())), None)
    main = counts.most_common(1)[0][0]
    settings = [chosen[role] for role in option.roles]
    return Candidate(
        option=option,
        settings=settings,
        service=combine([setting.service for setting in settings]),
        missed=missed,
        limit=missed or _limit(main, chosen[main], bounds, sizing),
        bottleneck=main.duty.bottleneck(chosen[main].batch, chosen[main].step_tokens),
    )


def _nearest(role: Role, bounds: Bounds) -> Setting:
    def distance(setting: Setting) -> tuple[bool, float]:
        service = setting.service
        if service.overloaded:
            return True, -service.output_tokens_per_s
        return False, max(service.ttft_p95_s / bounds.ttft_s, service.tpot_s / bounds.tpot_s)

    return min(role.settings, key=distance)


def _limit(role: Role, chosen: Setting, bounds: Bounds, sizing: Sizing) -> str:
    if sizing.request.batch:
        return "--batch"
    if larger := next((one for one in role.settings if one.batch > chosen.batch), None):
        too_slow = larger.saturated.tpot_s > bounds.tpot_s
        return larger.missed(bounds) or ("time per token" if too_slow else "no gain")
    if chosen.batch == _BATCHES[-1]:
        return "largest batch"
    return "--kv-tokens" if sizing.request.kv_tokens else "memory"


def size_instances(candidate: Candidate, sizing: Sizing) -> tuple[list[InstancePlan], int]:
    """The instances with their KV pools, and the context that all of them can hold."""
    sizes = [
        (role.room_bytes, setting.batch, setting.step_tokens)
        for role, setting in zip(candidate.option.roles, candidate.settings, strict=True)
    ]
    context = min(sizing.longest_context(*size) for size in set(sizes))
    instances = [
        InstancePlan(
            cpus=sorted(core.cpus[0] for core in place.cores),
            memory_nodes=list(place.memory_nodes),
            max_batch=batch,
            step_tokens=step_tokens,
            kv_tokens=sizing.kv_tokens(room, batch, step_tokens, context),
        )
        for place, (room, batch, step_tokens) in zip(
            candidate.layout.placements, sizes, strict=True
        )
    ]
    return instances, context
