"""From a request, a model's config and a machine to a plan."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llmserve_planner.errors import LlmserveError
from llmserve_planner.layouts import SHARED_FRONT_END_CORES
from llmserve_planner.machine import Machine
from llmserve_planner.memory import Budget, Footprint, MemoryUse, memory_use
from llmserve_planner.plan import Plan, Targets
from llmserve_planner.prediction import predict
from llmserve_planner.problem import Problem
from llmserve_planner.profiles import Profile, estimate_profile
from llmserve_planner.remedies import Remedy, find_remedies
from llmserve_planner.request import PlanRequest
from llmserve_planner.search import Bounds, Candidate, rank, size_instances
from llmserve_planner.targets import DEFAULT_TARGETS, settle_targets
from llmserve_planner.units import format_bytes, format_count, format_seconds


class NothingFitsError(LlmserveError):
    def __init__(self, obstacle: str, remedies: list[Remedy]) -> None:
        advice = "".join(f"\n  {remedy}" for remedy in remedies)
        super().__init__(
            f"{obstacle} The nearest that would work:{advice}"
            if remedies
            else f"{obstacle} Free some memory, or use a larger machine."
        )
        self.remedies = remedies


@dataclass(frozen=True)
class Outcome:
    """A plan, and the reasons for it."""

    plan: Plan
    candidates: list[Candidate]  # the plan's first
    footprint: Footprint
    memory: MemoryUse
    budget: Budget
    notes: list[str]


def make_plan(
    request: PlanRequest,
    config: Mapping[str, Any],
    machine: Machine,
    profile: Profile | None = None,
    converted: bool = False,
) -> Outcome:
    """`config` is the model's config.json. `converted`: its weights are in the cache already."""
    profile = profile or estimate_profile(machine.processor, request.backend)
    problem = Problem(request, config, machine, profile, converted)
    sizing, options = problem.fit
    if not problem.acceptable(options):
        raise NothingFitsError(problem.obstacle(), find_remedies(problem))
    bounds = settle_targets(options, request)
    candidates = rank(options, bounds, sizing)

    instances, context = size_instances(candidates[0], sizing)
    front_end_cpus = sorted(core.cpus[0] for core in candidates[0].layout.front_end)
    if not front_end_cpus and machine.max_busy_threads < len(machine.cpus):
        # Left to float, the front end would be one more busy thread than the quota pays for.
        front_end_cpus = sorted(cpu for instance in instances for cpu in instance.cpus)
    native = request.backend == "native"
    plan = Plan(
        model=request.model,
        backend=request.backend,
        backend_python=request.backend_python,
        weights=request.weight_format,
        kv_cache=request.kv_format,
        max_context=context,
        prefix_cache=request.prefix_cache and native,
        speculation=request.speculation and native,
        front_end_cpus=front_end_cpus,
        workload=sizing.workload,
        targets=Targets(ttft_s=bounds.ttft_s, tpot_s=bounds.tpot_s),
        instances=instances,
        predicted=predict(machine, instances, sizing.footprint, sizing.workload, context),
    )
    notes = [*_target_notes(request, bounds, candidates[0]), *_machine_notes(problem, plan)]
    memory = memory_use(sizing.footprint, instances, context)
    return Outcome(plan, candidates, sizing.footprint, memory, sizing.budget, notes)


def _target_notes(request: PlanRequest, bounds: Bounds, choice: Candidate) -> Iterator[str]:
    service = choice.service
    if service.overloaded:
        yield (
            f"This layout cannot keep up with {request.rate_per_s:g} requests a second. "
            "The prediction is for a full batch, and leaves out a queue that grows without end."
        )
    for name, given_s, default_s, target_s, predicted_s in zip(
        ("p95 TTFT", "time per token"),
        (request.ttft_s, request.tpot_s),
        DEFAULT_TARGETS,
        bounds,
        (service.ttft_p95_s, service.tpot_s),
        strict=True,
    ):
        if predicted_s > target_s:
            yield f"The fixed layout misses the target of {format_seconds(target_s)} for {name}."
        elif given_s is None and target_s > default_s:
            yield (
                f"The default target for {name}, {format_seconds(default_s)}, cannot be met here, "
                f"so it was relaxed to {format_seconds(target_s)}."
            )


def _machine_notes(problem: Problem, plan: Plan) -> Iterator[str]:
    machine, request, (sizing, _) = problem.machine, problem.request, problem.fit
    if plan.max_context < request.longest_context(sizing.footprint.shape.max_positions):
        yield (
            f"Memory limits the context to {plan.max_context:,} of the model's "
            f"{sizing.footprint.shape.max_positions:,} tokens. --max-context asks for more."
        )
    if sizing.budget.assumed:
        yield f"Memory sizes are unknown, so the budget is {sizing.budget.source}. See --memory."
    elif request.memory_bytes and sizing.budget.source != "--memory":
        yield f"--memory {format_bytes(request.memory_bytes)} is more than is free."
    if machine.max_busy_threads < len(machine.cores):
        threads = format_count(machine.max_busy_threads, "busy thread")
        yield f"The CPU quota of {machine.cpu_quota:g} allows {threads}."
    working = {cpu for instance in plan.instances for cpu in instance.cpus}
    if len(working) > SHARED_FRONT_END_CORES and working >= set(plan.front_end_cpus):
        yield "The flags leave no core for the front end, which will slow the instances."
    if machine.processor.flags is None:
        yield "The CPU's instruction sets are unknown, so AVX2 is assumed."
    streamed = problem.profile.front_end.tokens_per_s
    if plan.predicted.output_tokens_per_s > streamed:
        yield (
            f"The front end streams about {streamed:,.0f} tokens a second, "
            "so it will bind before the instances do."
        )
