"""Shrinks a plan's KV pools to the memory that a machine really has."""

from bisect import bisect_left
from collections.abc import Callable

from llmserve_planner.host_check import memory_shortfall
from llmserve_planner.machine import Machine
from llmserve_planner.memory import HEADROOM, Footprint
from llmserve_planner.plan import InstancePlan, Plan
from llmserve_planner.step_policy import KV_BLOCK_TOKENS, whole_blocks

_USEFUL_CONTEXT = 4096  # a machine that cannot hold so much is too small for the plan
_STEPS = 256


def fit_memory(plan: Plan, machine: Machine, footprint: Footprint) -> Plan | None:
    """Gives up spare blocks first, then context, then batch slots. None if that is not enough."""

    def fits(one: Plan, headroom: float = HEADROOM / 2) -> bool:
        # Half of the planner's headroom is for just this: a machine with a little less.
        return memory_shortfall(one, machine, footprint, headroom) is None

    if fits(plan):
        return plan
    for shrink in (_without_spare_blocks, _with_less_context, _with_smaller_batches):
        if fits(shrink(plan, 1.0)):
            return _least_shrunk(plan, shrink, fits)
        plan = shrink(plan, 1.0)
    return plan if fits(plan, headroom=0) else None


def smallest(plan: Plan) -> Plan:
    return _with_smaller_batches(_with_less_context(plan, 1.0), 1.0)


def _least_shrunk(
    plan: Plan, shrink: Callable[[Plan, float], Plan], fits: Callable[[Plan], bool]
) -> Plan:
    step = bisect_left(range(_STEPS), True, key=lambda step: fits(shrink(plan, step / _STEPS)))
    return shrink(plan, step / _STEPS)


def _between(start: int, end: int, part: float) -> int:
    return round(start + (min(start, end) - start) * part)


def _request_tokens(plan: Plan) -> int:
    return whole_blocks(plan.workload.prompt_tokens + plan.workload.output_tokens)


def _needed_tokens(plan: Plan, instance: InstancePlan) -> int:
    return max(whole_blocks(plan.max_context), instance.max_batch * _request_tokens(plan))


def _without_spare_blocks(plan: Plan, part: float) -> Plan:
    def shrunk(one: InstancePlan) -> InstancePlan:
        tokens = _between(one.kv_tokens, _needed_tokens(plan, one), part)
        return one.model_copy(update={"kv_tokens": tokens // KV_BLOCK_TOKENS * KV_BLOCK_TOKENS})

    return plan.model_copy(update={"instances": list(map(shrunk, plan.instances))})


def _with_less_context(plan: Plan, part: float) -> Plan:
    # A context that the batch's own blocks hold costs nothing.
    held = min(one.max_batch for one in plan.instances) * _request_tokens(plan)
    least = max(_USEFUL_CONTEXT, held)
    context = _between(plan.max_context, least, part)
    context = min(context, max(least, context // 1024 * 1024))
    return _without_spare_blocks(plan.model_copy(update={"max_context": context}), 1.0)


def _with_smaller_batches(plan: Plan, part: float) -> Plan:
    slots = max(1, _USEFUL_CONTEXT // _request_tokens(plan))
    instances = [
        one.model_copy(update={"max_batch": _between(one.max_batch, slots, part)})
        for one in plan.instances
    ]
    return _with_less_context(plan.model_copy(update={"instances": instances}), 1.0)
