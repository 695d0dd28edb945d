"""What a whole set of instances will do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llmserve_planner.cost import StepCost, share_machine
from llmserve_planner.layouts import Placement
from llmserve_planner.machine import Machine
from llmserve_planner.memory import Footprint, memory_use
from llmserve_planner.plan import InstancePlan, Predicted, Workload
from llmserve_planner.queueing import Service, closed_loop, open_loop
from llmserve_planner.request import whole_blocks

_TYPICAL_BATCH = 8


@dataclass(frozen=True)
class Duty:
    """An instance's speed, and its part of the load."""

    cost: StepCost
    workload: Workload
    rate_per_s: float | None
    peers: int

    def serve(self, batch: int, step_tokens: int) -> Service:
        if self.rate_per_s is None:
            return self.saturated(batch, step_tokens)
        return open_loop(self.cost, self.workload, batch, step_tokens, self.rate_per_s, self.peers)

    def saturated(self, batch: int, step_tokens: int) -> Service:
        return closed_loop(self.cost, self.workload, batch, step_tokens)

    def serve_within(self, batch: int, step_tokens: int, kv_tokens: int) -> Service:
        """Clients for which the KV pool has no room wait for another request to end."""
        request_tokens = whole_blocks(self.workload.prompt_tokens + self.workload.output_tokens)
        running = max(1, min(batch, kv_tokens // request_tokens))
        service = self.serve(running, step_tokens)
        if running == batch or self.rate_per_s is not None:
            return service
        wait_s = (batch - running) * self.workload.output_tokens / service.output_tokens_per_s
        return replace(
            service, ttft_s=service.ttft_s + wait_s, ttft_p95_s=service.ttft_p95_s + wait_s
        )

    def bottleneck(self, batch: int, step_tokens: int) -> str:
        """The resource of which a little more would help most."""
        has = self.cost.resources
        better = {
            "compute": replace(has, cores=has.cores * 1.1),
            f"{has.read_limit} bandwidth": replace(has, read_gb_s=has.read_gb_s * 1.1),
            "barriers": replace(has, barrier_s=has.barrier_s / 1.1),
        }

        def request_s(name: str) -> float:
            duty = replace(self, cost=replace(self.cost, resources=better[name]))
            service = duty.serve(batch, step_tokens)
            return service.ttft_s + self.workload.output_tokens * service.tpot_s

        return min(better, key=request_s)


def assign_duties(
    machine: Machine, placements: Sequence[Placement], footprint: Footprint, workload: Workload
) -> list[Duty]:
    """Like instances get the same object. A rate is shared out by speed, as the router does."""
    shares = share_machine(machine, placements, footprint.profile)
    costs = {share: StepCost(footprint, share) for share in set(shares)}
    speeds = {
        share: closed_loop(cost, workload, _TYPICAL_BATCH, 512).output_tokens_per_s
        for share, cost in costs.items()
    }
    rate_per_speed = (workload.rate_per_s or 0) / sum(speeds[share] for share in shares)
    duties = {
        share: Duty(cost, workload, rate_per_speed * speeds[share] or None, len(shares))
        for share, cost in costs.items()
    }
    return [duties[share] for share in shares]


def combine(services: Sequence[Service]) -> Service:
    """Medians are over requests, so faster instances count for more; the tail is the worst's."""
    total = sum(service.output_tokens_per_s for service in services)

    def median(values: list[float]) -> float:
        seen = 0.0
        ranked = sorted(zip(values, services, strict=True), key=lambda pair: pair[0])
        return next(v for v, s in ranked if (seen := seen + s.output_tokens_per_s) >= total / 2)

    return Service(
        ttft_s=median([service.ttft_s for service in services]),
        ttft_p95_s=max(service.ttft_p95_s for service in services),
        tpot_s=median([service.tpot_s for service in services]),
        output_tokens_per_s=total,
        overloaded=any(service.overloaded for service in services),
    )


def predict(
    machine: Machine,
    instances: Sequence[InstancePlan],
    footprint: Footprint,
    workload: Workload,
    max_context: int,
) -> Predicted:
    core_of = {cpu: core for core in machine.cores for cpu in core.cpus}
    placements = [
        Placement(tuple(dict.fromkeys(core_of[cpu] for cpu in one.cpus)), tuple(one.memory_nodes))
        for one in instances
    ]
    duties = assign_duties(machine, placements, footprint, workload)
    service = combine(
        [
            duty.serve_within(one.max_batch, one.step_tokens, one.kv_tokens)
            for duty, one in zip(duties, instances, strict=True)
        ]
    )
    return Predicted(
        ttft_s=_rounded(service.ttft_s),
        ttft_p95_s=_rounded(service.ttft_p95_s),
        tpot_s=_rounded(service.tpot_s),
        output_tokens_per_s=_rounded(service.output_tokens_per_s),
        memory_bytes=memory_use(footprint, instances, max_context).total_bytes,
        basis=footprint.profile.basis,
    )


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
