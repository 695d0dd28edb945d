"""An answer in words, as the terminal, the report and refusals share them."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from llmserve_planner.cloud.capacity_answer import Answer, PassedOver, Reason, Rental
from llmserve_planner.deployment import RATE, TPOT
from llmserve_planner.machine import group_by
from llmserve_planner.plan import Targets
from llmserve_planner.units import format_count, format_seconds

_EXAMPLES = 2


def usd(amount: float) -> str:
    if 0 < amount < 0.1:
        return f"${amount:.{1 - math.floor(math.log10(amount))}f}"
    return f"${amount:,.2f}" if amount < 100 else f"${amount:,.0f}"


def per_second(tokens: float) -> str:
    return f"{tokens:,.0f}" if tokens >= 100 else f"{tokens:.3g}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.005 else "<1%"


def basis(option: Rental) -> str:
    return "predicted from its profile" if option.basis == "measured" else "estimated"


def rental(option: Rental) -> str:
    return f"{option.count:,} x {option.machine}"


def layout(option: Rental) -> str:
    """Such as "4x7-8, batch 32"."""
    own = option.layout
    cores, batch = (
        "-".join(map(str, sorted({sizes[0], sizes[-1]})))
        for sizes in (own.cores_per_instance, own.max_batch)
    )
    return f"{own.instances}x{cores}{' SMT' * own.smt}, batch {batch}"


def limit(option: Rental) -> str:
    missed = {RATE: "rate", TPOT: "TPOT"}.get(option.limit or "", option.limit)
    return f"{missed}; {option.bound_by}" if missed else option.bound_by


def span(option: Rental, figure: Literal["count", "usd_per_hour", "usd_per_million_tokens"]) -> str:
    """A figure's error range."""
    show = "{:,}".format if figure == "count" else usd
    low, high = getattr(option.if_faster, figure), getattr(option.if_slower, figure)
    if high is None:
        return f"{show(low)}+"
    return show(low) if low == high else f"{show(low)}-{show(high).lstrip('$')}"


def question(answer: Answer) -> Iterator[str]:
    workload, targets = answer.workload, answer.targets
    rate = f"{workload.rate_per_s:,g} request{'s' * (workload.rate_per_s != 1)} a second"
    formats = f"{answer.weights} weights, {answer.kv_cache} KV"
    yield f"{answer.model}: {formats}, {answer.backend} back end"
    yield (
        f"{rate}, {'a trace averaging ' * bool(workload.trace)}"
        f"{format_count(workload.prompt_tokens, 'token')} in and {workload.output_tokens:,} out: "
        f"{per_second(answer.options[0].predicted.output_tokens_per_s)} output tokens a second"
    )
    yield (
        f"p95 TTFT within {format_seconds(targets.ttft_s or 0)}, "
        f"time per token within {format_seconds(targets.tpot_s or 0)}"
        + f", at {answer.headroom * 100:g}% more than that rate" * bool(answer.headroom)
        + f", with {format_count(answer.spare, 'spare machine')} lost" * bool(answer.spare)
    )


def legend(answer: Answer) -> Iterator[str]:
    yield (
        "A million tokens are output tokens at the asked rate, and pay for their prompts too. "
        "A layout is instances x cores on each machine. The limit is what one machine fewer would "
        "miss, and the resource that binds."
    )
    ranked = list(enumerate(answer.options, 1))
    groups = group_by(ranked, lambda pair: (pair[1].if_slower.speed, pair[1].error_reason))
    for group in groups.values():
        option = group[0][1]
        which = f" of {', '.join(str(rank) for rank, _ in group)}" * (len(groups) > 1)
        yield (
            f"The error range{which} is the count and cost at {option.if_slower.speed:g} to "
            f"{option.if_faster.speed:g} times the predicted speed. {option.error_reason}"
        )
    if any(option.if_slower.count is None for option in answer.options):
        yield "+: at the slow end, no count of that machine meets the targets."


def passed_over(others: Sequence[PassedOver], targets: Targets) -> dict[Reason, str]:
    """A line for each reason, which starts with its number of sizes."""
    causes: dict[Reason, str] = {
        "CPU": "a CPU on which this back end does not run",
        "memory": "too little memory",
        "time per token": f"over {format_seconds(targets.tpot_s or 0)} a token, at any count",
        "TTFT": f"a p95 TTFT over {format_seconds(targets.ttft_s or 0)}, at any count",
        "no price": "no price, which --machines can give",
    }
    groups, lines = group_by(others, lambda other: other.reason), {}
    for reason, cause in causes.items():
        if group := groups.get(reason):
            names = " and ".join(other.machine for other in group[-_EXAMPLES:])
            lines[reason] = (
                f"{len(group)}: {cause} ({'such as ' * (len(group) > _EXAMPLES)}{names})"
            )
    if dearer := groups.get("dearer"):
        simulated = sum(other.stage == "simulated" for other in dearer)
        nearest = min(dearer, key=lambda other: other.least_usd_per_hour or 0)
        lines["dearer"] = (
            f"{len(dearer)}: no cheaper, if they hold at all ({simulated} simulated, "
            f"{len(dearer) - simulated} only bounded). The next is {nearest.machine}, at "
            f"{usd(nearest.least_usd_per_hour or 0)} an hour or more"
        )
    return lines
